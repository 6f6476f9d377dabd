"""The elementwise part of one LSTM step.

The operands are the input's and the hidden state's shares of the gates, (batch, 4 * hidden) in the
order input, forget, candidate, output, and the cell state, (batch, hidden). The results are the
new hidden state, the new cell state and the activated gates, from which the adjoint works.

`sigmoid(z)` is `(1 + tanh(z / 2)) / 2`, so on the CPU one pass of `tanh` activates all four.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Layout
from tensorad._backend.protocol import Array, Backend
from tensorad._core.mode import RAW
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT
from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import tanh
from tensorad._ops.families import total
from tensorad._ops.fused.base import Fused, empty_like
from tensorad._ops.fused.grids import by_elements, launch, pack_width, require
from tensorad._ops.pointwise import scale
from tensorad._ops.shape import joined
from tensorad._ops.views import view

_CELL, _GATES = OUTPUT - 1, OUTPUT - 2


def gates_of(x: Any, count: int) -> list[Any]:
    """Return the `count` gates that lie side by side in each row of `x`."""
    rows, size = x.shape[0], x.shape[1] // count
    return [
        view(x, layout=Layout((rows, size), (count * size, 1), gate * size))
        for gate in range(count)
    ]


@lru_cache(maxsize=64)
def _ranges(size: int, dtype: DType) -> tuple[np.ndarray, ...]:
    """Return the radius, the middle and the lower end of the range of each gate's activation."""
    table = [[0.5, 0.5, 1, 0.5], [0.5, 0.5, 0, 0.5], [0, 0, -1, 0]]
    return tuple([np.repeat(np.array(row, dtype), size) for row in table])


def _cell(of_input: Tensor, of_hidden: Tensor, cell: Tensor) -> Any:
    radius, middle, _ = _ranges(cell.shape[1], cell.dtype)
    gates = tanh((of_input + of_hidden) * radius) * radius + middle
    enter, forget, candidate, leave = gates_of(gates, 4)
    new = forget * cell + enter * candidate
    return leave * tanh(new), new, gates


def _slopes(gates: Any) -> Any:
    """Return the derivative of each gate's activation, from its value."""
    return (1 - gates) * (gates - _ranges(gates.shape[1] // 4, gates.dtype)[2])


def _cell_adjoint(gates: Any, cell: Any, new: Any, *cotangents: Any, given: str) -> list[Any]:
    """Return the cotangents of the gates' sum and of the cell state.

    `given` names those that are not zero: "h" for the hidden state's, "c" for the cell state's.
    """
    enter, forget, candidate, leave = gates_of(gates, 4)
    d_new = cotangents[-1] if "c" in given else None
    if "h" in given:
        squashed = tanh(new)
        d_leave = scale(cotangents[0], squashed)
        d_new = total(d_new, scale(cotangents[0], leave * (1 - squashed * squashed)))
    else:
        d_leave = scale(0.0, leave)
    d_gates = joined([*[scale(d_new, other) for other in (candidate, cell, enter)], d_leave], 1)
    return [scale(d_gates, _slopes(gates)), scale(d_new, forget)]


def _apart(gates: Array) -> Array:
    """Return a view that has the four gates along its first axis. `gates` is in C order."""
    return gates.reshape(len(gates), 4, gates.shape[1] // 4).swapaxes(0, 1)


def _cell_numpy(of_input: Array, of_hidden: Array, cell: Array) -> list[Array]:
    radius, middle, _ = _ranges(cell.shape[1], cell.dtype)
    gates = np.add(of_input, of_hidden, empty_like(of_input))
    gates *= radius
    np.tanh(gates, gates)
    gates *= radius
    gates += middle
    enter, forget, candidate, leave = _apart(gates)
    new, hidden = np.multiply(forget, cell, empty_like(cell)), empty_like(cell)
    new += np.multiply(enter, candidate, hidden)
    return [np.multiply(np.tanh(new, hidden), leave, hidden), new, gates]


def _cell_adjoint_numpy(
    gates: Array, cell: Array, new: Array, *cotangents: Array, given: str
) -> list[Array]:
    d_gates, d_new = empty_like(gates), empty_like(cell)
    enter, forget, candidate, leave = _apart(gates)
    d_enter, d_forget, d_candidate, d_leave = _apart(d_gates)
    if "h" in given:
        np.multiply(cotangents[0], np.tanh(new, d_new), d_leave)
        np.subtract(cotangents[0], np.multiply(d_leave, d_new, d_new), d_new)
        d_new *= leave
        if "c" in given:
            d_new += cotangents[1]
    else:
        d_leave[...], d_new[...] = 0, cotangents[0]
    np.multiply(d_new, candidate, d_enter)
    np.multiply(d_new, cell, d_forget)
    np.multiply(d_new, enter, d_candidate)
    work = empty_like(gates)
    d_gates *= np.subtract(1, gates, work)
    d_gates *= np.subtract(gates, _ranges(cell.shape[1], cell.dtype)[2], work)
    if not np.isfinite(np.vdot(d_gates, d_gates)):  # zero times anything must be zero
        with RAW:
            return _cell_adjoint(gates, cell, new, *cotangents, given=given)
    return [d_gates, np.multiply(d_new, forget, d_new)]


def _launch(
    backend: Backend, name: str, gates: Sequence[Array], states: Sequence[Array | None]
) -> None:
    """Launch a kernel that takes the arrays shaped like the gates, and then the others."""
    given = [state for state in states if state is not None]
    rows, size = given[0].shape
    require(name, (rows, 4 * size), *gates)
    require(name, (rows, size), *given)
    if rows and size:
        width = pack_width(size, *gates, *given)
        plan = by_elements(rows * size // width)
        launch(backend, "lstm.cu", name, gates[0].dtype, *plan, *gates, *states, rows, size, width)


def _cell_cuda(backend: Backend, out: Sequence[Array], *operands: Array) -> None:
    _launch(backend, "lstm_cell", (out[2], *operands[:2]), (*out[:2], operands[2]))


def _cell_adjoint_cuda(
    backend: Backend, out: Sequence[Array], *operands: Array, given: str
) -> None:
    gates, cell, new, *cotangents = operands
    states = out[1], cell, new, *map(dict(zip(given, cotangents)).get, "hc")
    _launch(backend, "lstm_cell_adjoint", (out[0], gates), states)


class _Cell(Fused):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 2, _CELL, _GATES

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        d_gates = d_cell = None
        if states := [number for number in (0, 1) if number in g]:
            given, cotangents = "".join(["hc"[n] for n in states]), [g[n] for n in states]
            values = saved[_GATES], saved[2], saved[_CELL]
            d_gates, d_cell = lstm_cell_adjoint(*values, *cotangents, given=given)
        if 2 in g:  # only a higher derivative has one
            d_gates = total(d_gates, scale(g[2], _slopes(saved[_GATES])))
        return [d_gates, d_gates, d_cell]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        enter, forget, candidate, leave = gates_of(saved[_GATES], 4)
        squashed, of_gates, of_hidden = tanh(saved[_CELL]), total(*tangents[:2]), None
        of_new = None if tangents[2] is None else scale(tangents[2], forget)
        if of_gates is not None:
            of_gates = scale(of_gates, _slopes(saved[_GATES]))
            *parts, of_leave = gates_of(of_gates, 4)
            of_new = total(of_new, *map(scale, parts, (candidate, saved[2], enter)))
            of_hidden = scale(of_leave, squashed)
        return total(of_hidden, scale(of_new, leave * (1 - squashed * squashed))), of_new, of_gates


lstm_cell = _Cell(
    "lstm_cell",
    _cell,
    lambda of_input, of_hidden, cell: tuple([(x.shape, x.dtype) for x in (cell, cell, of_input)]),
    _cell_numpy,
    _cell_cuda,
    outputs=3,
)
lstm_cell_adjoint = Fused(
    "lstm_cell_adjoint",
    _cell_adjoint,
    lambda gates, cell, *others, given: ((gates.shape, gates.dtype), (cell.shape, cell.dtype)),
    _cell_adjoint_numpy,
    _cell_adjoint_cuda,
    outputs=2,
)
