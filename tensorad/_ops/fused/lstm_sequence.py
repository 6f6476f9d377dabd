"""An LSTM over a whole sequence.

As one op it takes a product and a kernel for each step, in either direction, which write where the
results belong; and the weight's cotangent is one product over all steps.

The operands are the input's share of the gates, (steps, batch, 4 * hidden), the first hidden and
cell state, and the hidden state's weight. The results are all hidden states, the last cell state,
and all cell states and activated gates. As in `norms.py`, the last two carry no derivative and
serve only the fast adjoint: the rules that can be differentiated find them again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

from tensorad._backend.layout import Layout, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import stop_gradient
from tensorad._ops.families import total
from tensorad._ops.fused import lstm
from tensorad._ops.fused.grids import require
from tensorad._ops.matmul import matmul_op
from tensorad._ops.shape import joined
from tensorad._ops.views import reshaped, view


def at_step(sequence: Any, step: int) -> Any:
    """Return one matrix of a sequence. It is no view handle."""
    _, rows, columns = sequence.shape
    return view(sequence, layout=Layout((rows, columns), (columns, 1), step * rows * columns))


def each_step(sequence: Any, reverse: bool = False) -> Iterator[Any]:
    """Go over the matrices of a sequence. None, for zeros, gives None for ever."""
    if sequence is None:
        return repeat(None)
    ordered = view(sequence, layout=contiguous(sequence.shape))  # in C order once, not every step
    return map(partial(at_step, ordered), range(len(ordered))[:: -1 if reverse else 1])


def as_sequence(matrices: Sequence[Any]) -> Any:
    """Return the matrices, stacked."""
    return reshaped(joined(matrices, 0), (len(matrices), *matrices[0].shape))


def _steps(shares: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> Iterator[Any]:
    """Yield the hidden state, the cell state and the gates after each step."""
    for share in each_step(shares):
        of_hidden = matmul_op(hidden, weight, transposed=True)
        hidden, cell, gates = lstm.lstm_cell(share, of_hidden, cell)
        yield hidden, cell, gates


def _sequence(*operands: Tensor) -> Any:
    hiddens, cells, gates = zip(*_steps(*operands))
    return as_sequence(hiddens), cells[-1], *stop_gradient((as_sequence(cells), as_sequence(gates)))


def _sequence_adjoint(*operands: Tensor, given: str) -> Any:
    """Return the cotangents of the first three operands.

    The operands are those of `lstm_sequence`, its last two results, and the cotangents `given`.
    """
    _, cells, gates = zip(*_steps(*operands[:4]))
    cells, weight = (operands[2], *cells), operands[3]
    (d_outputs, d_cell), d_hidden, d_shares = lstm.spelled_out(operands[6:], given), None, []
    for step, d_output in zip(reversed(range(len(gates))), each_step(d_outputs, reverse=True)):
        d_hidden = total(d_output, d_hidden)
        found = {number: g for number, g in enumerate((d_hidden, d_cell)) if g is not None}
        cotangents, letters = lstm.gathered(found)
        values = gates[step], *cells[step : step + 2]
        d_gates, d_cell = lstm.lstm_cell_adjoint(*values, *cotangents, given=letters)
        d_hidden = matmul_op(d_gates, weight, transposed=False)
        d_shares.append(d_gates)
    return as_sequence(d_shares[::-1]), d_hidden, d_cell


def _specs(shares: Array, hidden: Array, cell: Array, weight: Array) -> tuple[Spec, ...]:
    states = (shares.shape[0], *cell.shape)
    return tuple([(shape, shares.dtype) for shape in (states, cell.shape, states, shares.shape)])


def _check(name: str, gates: Array, hidden: Array, weight: Array) -> None:
    """Raise unless the arrays of each step's product fit. The kernels check their own."""
    rows, size = hidden.shape
    require(name, (len(gates), rows, 4 * size), gates)
    require(name, (4 * size, size), weight)


def _write(backend: Backend, out: Sequence[Array], *operands: Array) -> None:
    (hiddens, last, cells, gates), (shares, hidden, cell, weight) = out, operands
    _check("lstm_sequence", gates, hidden, weight)
    for step in range(len(shares)):
        results = hiddens[step], cells[step], gates[step]
        matmul_op.compute(backend, results[2], hidden, weight, transposed=True)
        lstm.step(backend, results, shares[step], results[2], cell)
        hidden, cell, _ = results
    backend.xp.copyto(last, cell)


def _write_adjoint(backend: Backend, out: Sequence[Array], *operands: Array, given: str) -> None:
    (d_shares, d_hidden, d_cell), (_, _, first, weight, cells, gates) = out, operands[:6]
    _check("lstm_sequence_adjoint", d_shares, d_hidden, weight)
    (d_outputs, d_new), d_more = lstm.spelled_out(operands[6:], given), None
    for step in reversed(range(len(gates))):
        d_gates, d_output = d_shares[step], None if d_outputs is None else d_outputs[step]
        values = gates[step], cells[step - 1] if step else first, cells[step]
        lstm.step_back(backend, (d_gates, d_cell), *values, d_output, d_more, d_new)
        matmul_op.compute(backend, d_hidden, d_gates, weight, transposed=False)
        d_more, d_new = d_hidden, d_cell


class _Sequence(lstm.Written):
    differentiable = True

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, 1, 2, 3, OUTPUT - 2, OUTPUT - 3, OUTPUT

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        cotangents, given = lstm.gathered(g)
        if not given:
            return [None] * 4
        *values, hiddens = [saved[position] for position in self.saves(tuple(inputs))]
        parts = list(lstm_sequence_adjoint(*values, *cotangents, given=given))
        if inputs[3] is None:
            return [*parts, None]
        steps, rows, size = hiddens.shape
        earlier = view(hiddens, layout=Layout(((steps - 1) * rows, size), (size, 1)))
        d_gates = reshaped(parts[0], (steps * rows, 4 * size))
        return [*parts, matmul_op(d_gates.mT, joined([values[1], earlier], 0), transposed=False)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        shares, hidden, cell, weight = [saved[position] for position in range(4)]
        (of_shares, of_hidden, of_cell, of_weight), of_hiddens = tangents, []
        steps = _steps(shares, hidden, cell, weight)
        for (output, new, gates), of_share in zip(steps, each_step(of_shares)):
            of_gates = total(
                of_share,
                None if of_hidden is None else matmul_op(of_hidden, weight, transposed=True),
                None if of_weight is None else matmul_op(hidden, of_weight, transposed=True),
            )
            of_hidden, of_cell, _ = lstm.tangents_of(gates, cell, new, of_gates, of_cell)
            hidden, cell = output, new
            of_hiddens.append(of_hidden)
        return as_sequence(of_hiddens), of_cell, None, None


lstm_sequence = _Sequence("lstm_sequence", _sequence, _specs, _write, outputs=4)
lstm_sequence_adjoint = lstm.Written(
    "lstm_sequence_adjoint",
    _sequence_adjoint,
    lambda *operands, given: tuple([(x.shape, x.dtype) for x in operands[:3]]),
    _write_adjoint,
    outputs=3,
)
