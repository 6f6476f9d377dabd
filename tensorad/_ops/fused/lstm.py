"""The elementwise part of one LSTM step.

The operands are the input's and the hidden state's shares of the gates, (batch, 4 * hidden) in the
order input, forget, candidate, output, and the cell state, (batch, hidden). The results are the
new hidden state, the new cell state and the activated gates, from which the adjoint works.

`sigmoid(z)` is `(1 + tanh(z / 2)) / 2`, so on the CPU one pass of `tanh` activates all four.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import isfinite
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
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


def gathered(g: dict[int, Any]) -> tuple[list[Any], str]:
    """Return those of the two states' cotangents that are not zero, and their letters: "h", "c"."""
    numbers = [number for number in (0, 1) if number in g]
    return [g[number] for number in numbers], "".join(["hc"[number] for number in numbers])


def spelled_out(cotangents: Sequence[Any], given: str) -> tuple[Any, Any]:
    """Undo `gathered`: return the hidden and the cell state's cotangent, or None for each."""
    return cotangents[0] if "h" in given else None, cotangents[-1] if "c" in given else None


def _cotangents(gates: Any, cell: Any, new: Any, d_hidden: Any, d_new: Any) -> list[Any]:
    """Return the cotangents of the gates' sum and of the cell state."""
    enter, forget, candidate, leave = gates_of(gates, 4)
    if d_hidden is None:
        d_leave = scale(0.0, leave)
    else:
        squashed = tanh(new)
        d_leave = scale(d_hidden, squashed)
        d_new = total(d_new, scale(d_hidden, leave * (1 - squashed * squashed)))
    d_gates = joined([*[scale(d_new, other) for other in (candidate, cell, enter)], d_leave], 1)
    return [scale(d_gates, _slopes(gates)), scale(d_new, forget)]


def tangents_of(gates: Any, cell: Any, new: Any, of_gates: Any, of_cell: Any) -> tuple[Any, ...]:
    """Return the tangents of a step's results, given those of the gates' sum and the cell state."""
    enter, forget, candidate, leave = gates_of(gates, 4)
    squashed, of_hidden = tanh(new), None
    of_new = None if of_cell is None else scale(of_cell, forget)
    if of_gates is not None:
        of_gates = scale(of_gates, _slopes(gates))
        *parts, of_leave = gates_of(of_gates, 4)
        of_new = total(of_new, *map(scale, parts, (candidate, cell, enter)))
        of_hidden = scale(of_leave, squashed)
    return total(of_hidden, scale(of_new, leave * (1 - squashed * squashed))), of_new, of_gates


def _apart(gates: Array) -> Array:
    """Return a view that has the four gates along its first axis. `gates` is in C order."""
    return gates.reshape(len(gates), 4, gates.shape[1] // 4).swapaxes(0, 1)


def _step_numpy(out: Sequence[Array], of_input: Array, of_hidden: Array, cell: Array) -> None:
    (hidden, new, gates), (radius, middle, _) = out, _ranges(cell.shape[1], cell.dtype)
    np.add(of_input, of_hidden, gates)
    gates *= radius
    np.tanh(gates, gates)
    gates *= radius
    gates += middle
    enter, forget, candidate, leave = _apart(gates)
    np.multiply(forget, cell, new)
    new += np.multiply(enter, candidate, hidden)
    np.multiply(np.tanh(new, hidden), leave, hidden)


def _step_back_numpy(
    out: Sequence[Array], gates: Array, cell: Array, new: Array, *cotangents: Array
) -> None:
    (d_gates, d_cell), (d_hidden, d_more, d_new) = out, cotangents
    enter, forget, candidate, leave = _apart(gates)
    d_enter, d_forget, d_candidate, d_leave = _apart(d_gates)
    if d_hidden is None or d_more is None:
        d_hidden = d_more if d_hidden is None else d_hidden
    else:
        d_hidden = np.add(d_hidden, d_more, empty_like(cell))
    if d_hidden is None:
        d_leave[...], d_state = 0, d_new
    else:
        d_state = np.tanh(new, empty_like(cell))
        np.multiply(d_hidden, d_state, d_leave)
        np.subtract(d_hidden, np.multiply(d_leave, d_state, d_state), d_state)
        d_state *= leave
        if d_new is not None:
            d_state += d_new
    np.multiply(d_state, candidate, d_enter)
    np.multiply(d_state, cell, d_forget)
    np.multiply(d_state, enter, d_candidate)
    work = empty_like(gates)
    d_gates *= np.subtract(1, gates, work)
    d_gates *= np.subtract(gates, _ranges(cell.shape[1], cell.dtype)[2], work)
    if isfinite(np.vdot(d_gates, d_gates)):
        np.multiply(d_state, forget, d_cell)
    else:  # zero times anything must be zero
        with RAW:
            d_gates[...], d_cell[...] = _cotangents(gates, cell, new, d_hidden, d_new)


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


def step(backend: Backend, out: Sequence[Array], *operands: Array) -> None:
    """Write the results of `lstm_cell`. The gates may overwrite either of their shares."""
    if backend is CPU:
        _step_numpy(out, *operands)
    else:
        _launch(backend, "lstm_cell", (out[2], *operands[:2]), (*out[:2], operands[2]))


def step_back(backend: Backend, out: Sequence[Array], gates: Array, *states: Array) -> None:
    """Write the results of `lstm_cell_adjoint`.

    The states are the old and the new cell state, two terms of the hidden state's cotangent, and
    the new cell state's cotangent, which the old one's may overwrite. A cotangent may be None.
    """
    if backend is CPU:
        _step_back_numpy(out, gates, *states)
    else:
        _launch(backend, "lstm_cell_adjoint", (out[0], gates), (out[1], *states))


def _write_adjoint(backend: Backend, out: Sequence[Array], *operands: Array, given: str) -> None:
    d_hidden, d_new = spelled_out(operands[3:], given)
    step_back(backend, out, *operands[:3], d_hidden, None, d_new)


class Written(Fused):
    """A fused op whose one fast form, `write(backend, out, *operands)`, serves both devices."""

    def __init__(self, name: str, composite: Any, infer: Any, write: Any, outputs: int) -> None:
        def on_cpu(*operands: Array, **params: Any) -> list[Array]:
            out = [CPU.empty(*spec) for spec in infer(*operands, **params)]
            write(CPU, out, *operands, **params)
            return out

        super().__init__(name, composite, infer, on_cpu, write, outputs)


class _Cell(Written):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 2, _CELL, _GATES

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        d_gates = d_cell = None
        cotangents, given = gathered(g)
        if given:
            values = saved[_GATES], saved[2], saved[_CELL]
            d_gates, d_cell = lstm_cell_adjoint(*values, *cotangents, given=given)
        if 2 in g:  # only a higher derivative has one
            d_gates = total(d_gates, scale(g[2], _slopes(saved[_GATES])))
        return [d_gates, d_gates, d_cell]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return tangents_of(saved[_GATES], saved[2], saved[_CELL], total(*tangents[:2]), tangents[2])


lstm_cell = _Cell(
    "lstm_cell",
    _cell,
    lambda of_input, of_hidden, cell: tuple([(x.shape, x.dtype) for x in (cell, cell, of_input)]),
    step,
    outputs=3,
)
lstm_cell_adjoint = Written(
    "lstm_cell_adjoint",
    lambda gates, cell, new, *g, given: _cotangents(gates, cell, new, *spelled_out(g, given)),
    lambda gates, cell, *others, given: ((gates.shape, gates.dtype), (cell.shape, cell.dtype)),
    _write_adjoint,
    outputs=2,
)
