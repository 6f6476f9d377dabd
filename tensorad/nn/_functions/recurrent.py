"""One direction of one recurrent layer, over a sequence. The callers check the arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import relu, tanh
from tensorad._ops.fused.lstm import gates_of, lstm_cell
from tensorad._ops.fused.lstm_sequence import as_sequence, at_step, each_step, lstm_sequence
from tensorad._ops.matmul import times_matrix
from tensorad.nn._functions.activations import sigmoid
from tensorad.nn._functions.linear import linear

State = tuple[Tensor, ...]
"""The hidden state and, in an LSTM, the cell state. Each is (batch, size)."""


class Weights(NamedTuple):
    """The parameters of one direction of one layer, under PyTorch's names and in its order."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any = None
    bias_hh: Any = None
    weight_hr: Any = None


def _tanh_step(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    return (tanh(of_input + of_hidden),)


def _relu_step(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    return (relu(of_input + of_hidden),)


def _lstm_step(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    hidden, cell, _ = lstm_cell(of_input, of_hidden, state[1])
    return hidden, cell


def _gru_step(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    inputs, hiddens = gates_of(of_input, 3), gates_of(of_hidden, 3)
    reset, update = sigmoid(inputs[0] + hiddens[0]), sigmoid(inputs[1] + hiddens[1])
    candidate = tanh(inputs[2] + reset * hiddens[2])
    return (candidate + update * (state[0] - candidate),)


class Kind(NamedTuple):
    """A kind of cell."""

    gates: int
    step: Callable[[Tensor, Tensor, State], State]
    """The new state, from the input's and the hidden state's shares of the gates, and the old."""


KINDS = {
    "RNN_TANH": Kind(1, _tanh_step),
    "RNN_RELU": Kind(1, _relu_step),
    "LSTM": Kind(4, _lstm_step),
    "GRU": Kind(3, _gru_step),
}


def _input_share(mode: str, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor | None]:
    """Return the input's share of the gates, and the bias that is left for the hidden state's.

    Only a GRU does more with the shares than add them, so the others take both biases here.
    """
    bias, rest = weights.bias_ih, weights.bias_hh
    if mode != "GRU" and bias is not None and rest is not None:
        bias, rest = bias + rest, None
    return linear(x, weights.weight_ih, bias), rest


def _advance(mode: str, share: Tensor, state: State, weights: Weights, bias: Any) -> State:
    state = KINDS[mode].step(share, linear(state[0], weights.weight_hh, bias), state)
    if weights.weight_hr is None:
        return state
    return times_matrix(state[0], weights.weight_hr, transposed=True), *state[1:]


def one_step(mode: str, x: Tensor, state: State, weights: Weights) -> State:
    """Return the state after an input of shape (batch, features)."""
    share, bias = _input_share(mode, x, weights)
    return _advance(mode, share, state, weights, bias)


def all_steps(mode: str, x: Tensor, state: State, weights: Weights) -> tuple[Tensor, State]:
    """Return every hidden state for an input of shape (steps, batch, features), and the last state.

    One product serves the inputs of all steps. A step reads its own rows of that, and their
    cotangent is added in place, so both passes are linear in the number of steps.
    """
    shares, bias = _input_share(mode, x, weights)
    if mode == "LSTM" and weights.weight_hr is None and bias is None:
        outputs, cell, _, _ = lstm_sequence(shares, *state, weights.weight_hh)
        return outputs, (at_step(outputs, len(x) - 1), cell)
    hiddens = []
    for share in each_step(shares):
        state = _advance(mode, share, state, weights, bias)
        hiddens.append(state[0])
    return as_sequence(hiddens), state
