"""Recurrent layers, and their cells."""

from __future__ import annotations

import warnings
from typing import Any

from tensorad._backend.device import DeviceLike
from tensorad._backend.layout import Shape
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import zeros
from tensorad._ops.shape import joined
from tensorad._ops.views import permuted, reshaped
from tensorad.nn import init
from tensorad.nn._arguments import (
    checked_probability,
    checked_size,
    floating_operands,
)
from tensorad.nn._functions.dropout import dropout as dropped
from tensorad.nn._functions.recurrent import KINDS, State, Weights, all_steps, one_step
from tensorad.nn._module import Module, new_parameter

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]


def _plain_mode(name: str, nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"{name}: nonlinearity is {nonlinearity!r}, expected 'tanh' or 'relu'.")
    return f"RNN_{nonlinearity.upper()}"


def _checked_flag(name: str, argument: str, value: Any) -> bool:
    """Return `value` as a bool. Anything but 0 or 1 is likely an argument out of place."""
    if value not in (False, True):
        raise TypeError(f"{name}: {argument} is {value!r}, expected True or False.")
    return bool(value)


class _Recurrent(Module):
    """What layers and cells share: their weights, and the checks of their input and state."""

    proj_size = 0

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        name = type(self).__name__
        self.mode, self.bias = mode, _checked_flag(name, "bias", bias)
        self.input_size = checked_size(name, "input_size", input_size)
        self.hidden_size = checked_size(name, "hidden_size", hidden_size, 1)

    def _state_sizes(self) -> Shape:
        hidden = self.proj_size or self.hidden_size
        return (hidden, self.hidden_size) if self.mode == "LSTM" else (hidden,)

    def _shapes(self, features: int) -> Weights:
        """Return the shape of each parameter for an input of that many features, or None."""
        rows = KINDS[self.mode].gates * self.hidden_size
        bias = (rows,) if self.bias else None
        projection = (self.proj_size, self.hidden_size) if self.proj_size else None
        return Weights((rows, features), (rows, self._state_sizes()[0]), bias, bias, projection)

    def _add_weights(self, suffix: str, features: int, device: Any, dtype: Any) -> None:
        for key, shape in self._shapes(features)._asdict().items():
            if shape is not None:
                setattr(
                    self, key + suffix, new_parameter(type(self).__name__, shape, device, dtype)
                )

    def _weights(self, suffix: str, features: int, x: Tensor) -> Weights:
        """Return one set of parameters, in the dtype of `x`. They may have been replaced."""
        name, shapes = type(self).__name__, self._shapes(features)
        found = [getattr(self, key + suffix, None) for key in Weights._fields]
        _, *weights = floating_operands(name, x, *found)
        for key, weight, shape in zip(Weights._fields, weights, shapes):
            if weight is not None and shape is not None and weight.shape != shape:
                raise ValueError(
                    f"{name}: {key}{suffix} has shape {weight.shape}, expected {shape}."
                )
        return Weights(*weights)

    def _input(self, input: Any, weight: Tensor, ndim: int, axes: str) -> Tensor:
        """Return the input as a tensor like `weight`. With a batch it has `ndim` axes."""
        name = type(self).__name__
        if hasattr(input, "batch_sizes"):
            raise NotImplementedError(
                f"{name}: a PackedSequence is not supported. Pad the sequences at their ends, and "
                "mask the loss."
            )
        _, x = floating_operands(name, weight, input)
        if x.ndim not in (ndim - 1, ndim) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{name}: got an input of shape {x.shape}, expected ({axes}, {self.input_size}), "
                "or that without the batch axis."
            )
        return x

    def _initial(self, hx: Any, x: Tensor, leading: Shape) -> State:
        """Return the parts of the state `hx`, or zeros. Each has the axes `leading`, and a size."""
        name, shapes = type(self).__name__, [(*leading, size) for size in self._state_sizes()]
        if hx is None:
            return tuple([zeros(shape, x.dtype, device=x.device) for shape in shapes])
        if self.mode != "LSTM":
            hx = (hx,)
        elif not isinstance(hx, tuple | list) or len(hx) != 2 or any(v is None for v in hx):
            raise TypeError(f"{name}: hx must be a pair of tensors, (hidden state, cell state).")
        _, *state = floating_operands(name, x, *hx)
        for kind, part, shape in zip(("hidden", "cell"), state, shapes):
            if part.shape != shape:
                raise ValueError(
                    f"{name}: the {kind} state has shape {part.shape}, expected {shape} for an "
                    f"input of shape {x.shape}."
                )
        return tuple(state)

    def _settings(self, **defaults: Any) -> str:
        values = {key: getattr(self, key, default) for key, default in defaults.items()}
        changed = [f"{key}={value}" for key, value in values.items() if value != defaults[key]]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    def reset_parameters(self) -> None:
        """Draw every parameter afresh, uniform within `1 / sqrt(hidden_size)` of zero."""
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)


class _Layers(_Recurrent):
    weight_ih_l0: Tensor

    def __init__(
        self,
        mode: str,
        sizes: tuple[int, int, int, int],
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        device: DeviceLike | None,
        dtype: Any,
    ) -> None:
        name, (input_size, hidden_size, num_layers, proj_size) = type(self).__name__, sizes
        super().__init__(mode, input_size, hidden_size, bias)
        self.num_layers = checked_size(name, "num_layers", num_layers, 1)
        self.batch_first = _checked_flag(name, "batch_first", batch_first)
        self.dropout = checked_probability(name, "dropout", dropout)
        self.bidirectional = _checked_flag(name, "bidirectional", bidirectional)
        self.proj_size = checked_size(name, "proj_size", proj_size)
        if self.proj_size >= self.hidden_size:
            raise ValueError(
                f"{name}: proj_size is {proj_size}, but must be below hidden_size, {hidden_size}."
            )
        if self.dropout and self.num_layers == 1:
            message = f"{name}: dropout acts between layers, so it does nothing with num_layers=1."
            warnings.warn(message, stacklevel=3)
        features = self.input_size
        for layer in range(self.num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, features, device, dtype)
            features = (1 + self.bidirectional) * self._state_sizes()[0]
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        """Return how the names of a layer's parameters end, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each direction of each layer."""
        return [
            [getattr(self, key + suffix) for key in Weights._fields if hasattr(self, key + suffix)]
            for layer in range(self.num_layers)
            for suffix in self._suffixes(layer)
        ]

    def flatten_parameters(self) -> None:
        """Do nothing: no kernel needs the parameters in one buffer."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Tensor, Any]:
        """Return the last layer's hidden state at every step, and the final state of all layers."""
        axes = "batch, steps" if self.batch_first else "steps, batch"
        given = self._input(input, self.weight_ih_l0, 3, axes)
        is_batched, count = given.ndim == 3, self.num_layers * (1 + self.bidirectional)
        x = given if is_batched else reshaped(given, (len(given), 1, self.input_size))
        if is_batched and self.batch_first:
            x = permuted(x, (1, 0, 2))
        steps, batch, _ = x.shape
        if not steps:
            raise ValueError(
                f"{type(self).__name__}: an input of shape {given.shape} has no steps, but a "
                "sequence needs at least one."
            )
        initial = self._initial(hx, given, (count, batch) if is_batched else (count,))
        starts = [reshaped(part, (count, batch, part.shape[-1])) for part in initial]
        ends: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = dropped(x, self.dropout, self.training)
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                weights = self._weights(suffix, x.shape[2], x)
                start = tuple([part[len(ends)] for part in starts])
                output, end = all_steps(self.mode, x[::-1] if reverse else x, start, weights)
                outputs.append(output[::-1] if reverse else output)
                ends.append(end)
            x = joined(outputs, 2) if self.bidirectional else outputs[0]
        if not is_batched:
            x = reshaped(x, (steps, x.shape[2]))
        elif self.batch_first:
            x = permuted(x, (1, 0, 2))
        final = [reshaped(joined(parts, 0), like.shape) for like, *parts in zip(initial, *ends)]
        return x, tuple(final) if self.mode == "LSTM" else final[0]

    def extra_repr(self) -> str:
        return self._settings(
            proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )


class RNN(_Layers):
    """Layers of `h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`, or of `relu`.

    `output, h = layer(input, hx)` takes (steps, batch, input_size), with the first two swapped if
    `batch_first`, or with no batch axis. The state is (layers * directions, batch, hidden_size)
    either way, and starts as zeros unless given. `dropout` acts between layers.

    Examples
    --------
    >>> output, h = nn.RNN(3, 4, num_layers=2)(np.ones((7, 5, 3)))
    >>> output.shape, h.shape
    ((7, 5, 4), (2, 5, 4))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        mode, sizes = _plain_mode("RNN", nonlinearity), (input_size, hidden_size, num_layers, 0)
        super().__init__(mode, sizes, bias, batch_first, dropout, bidirectional, device, dtype)
        self.nonlinearity = nonlinearity


class LSTM(_Layers):
    """Layers of long short-term memory. Shapes are as for `RNN`, and the state is a pair (h, c).

    The weights' rows are those of the input, forget, candidate and output gates. With `proj_size`,
    one more product takes each hidden state down to that size.

    Examples
    --------
    >>> output, (h, c) = nn.LSTM(3, 4, batch_first=True, bidirectional=True)(np.ones((5, 7, 3)))
    >>> output.shape, h.shape
    ((5, 7, 8), (2, 5, 4))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers, proj_size
        super().__init__("LSTM", sizes, bias, batch_first, dropout, bidirectional, device, dtype)


class GRU(_Layers):
    """Layers of gated recurrent units. Shapes are as for `RNN`.

    The weights' rows are those of the reset, update and candidate gates. As in PyTorch, the reset
    gate scales the hidden state's share after its product and its bias.

    Examples
    --------
    >>> output, h = nn.GRU(3, 4)(np.ones((7, 3)))
    >>> output.shape, h.shape
    ((7, 4), (1, 4))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers, 0
        super().__init__("GRU", sizes, bias, batch_first, dropout, bidirectional, device, dtype)


class _Cell(_Recurrent):
    mode: str
    weight_ih: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        self._add_weights("", self.input_size, device, dtype)
        if not bias:
            self.bias_ih = self.bias_hh = None
        self.reset_parameters()

    def forward(self, input: Any, hx: Any = None) -> Any:
        """Return the state after one step."""
        x = self._input(input, self.weight_ih, 2, "batch")
        state, weights = self._initial(hx, x, x.shape[:-1]), self._weights("", x.shape[-1], x)
        if x.ndim == 2:
            state = one_step(self.mode, x, state, weights)
        else:
            row, *rows = [reshaped(part, (1, part.size)) for part in (x, *state)]
            state = one_step(self.mode, row, tuple(rows), weights)
            state = tuple([reshaped(part, (part.size,)) for part in state])
        return state if self.mode == "LSTM" else state[0]

    def extra_repr(self) -> str:
        return self._settings(bias=True, nonlinearity="tanh")


class RNNCell(_Cell):
    """One step of an `RNN`: `h = cell(input, h)`, for (batch, input_size) or (input_size,).

    Examples
    --------
    >>> nn.RNNCell(3, 4)(np.ones((5, 3))).shape
    (5, 4)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        self.mode, self.nonlinearity = _plain_mode("RNNCell", nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTMCell(_Cell):
    """One step of an `LSTM`: `h, c = cell(input, (h, c))`.

    Examples
    --------
    >>> h, c = nn.LSTMCell(3, 4)(np.ones((5, 3)))
    >>> c.shape
    (5, 4)
    """

    mode = "LSTM"


class GRUCell(_Cell):
    """One step of a `GRU`: `h = cell(input, h)`.

    Examples
    --------
    >>> nn.GRUCell(3, 4)(np.ones(3)).shape
    (4,)
    """

    mode = "GRU"
