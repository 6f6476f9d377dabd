"""Activations as modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorad._backend.device import DeviceLike
from tensorad._core.tensor import Tensor
from tensorad.nn._arguments import checked_size, refuse_unsupported
from tensorad.nn._functions import activations as functions
from tensorad.nn._module import Module, new_parameter
from tensorad.nn.init import constant_

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softplus", "Softsign",
    "Tanh",
]  # fmt: skip


class _Activation(Module):
    """Calls `_function` with the input, and then the attributes that `_settings` names."""

    _function: Callable[..., Tensor]
    _settings: tuple[str, ...] = ()

    def _keep(self, *values: Any) -> None:
        """Start the module, with a value for each of its settings."""
        Module.__init__(self)
        for name, value in zip(self._settings, values, strict=True):
            setattr(self, name, value)

    def forward(self, input: Any) -> Tensor:
        return type(self)._function(input, *[getattr(self, name) for name in self._settings])

    def extra_repr(self) -> str:
        shown = {name: getattr(self, name) for name in self._settings}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if value is not False)


class _InPlace(_Activation):
    _settings: tuple[str, ...] = ("inplace",)
    inplace: bool

    def __init__(self, inplace: bool = False) -> None:
        self._keep(inplace)


class _Exponential(_Activation):
    _settings = ("alpha", "inplace")

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self._keep(alpha, inplace)


class ReLU(_InPlace):
    """The activation `max(x, 0)`."""

    _function = functions.relu


class ReLU6(_InPlace):
    """The activation `min(max(x, 0), 6)`."""

    _function = functions.relu6


class SELU(_InPlace):
    """The activation `1.0507 * elu(x, 1.6733)`."""

    _function = functions.selu


class SiLU(_InPlace):
    """The activation `x * sigmoid(x)`."""

    _function = functions.silu


class Mish(_InPlace):
    """The activation `x * tanh(softplus(x))`."""

    _function = functions.mish


class Hardsigmoid(_InPlace):
    """The activation `relu6(x + 3) / 6`."""

    _function = functions.hardsigmoid


class Hardswish(_InPlace):
    """The activation `x * hardsigmoid(x)`."""

    _function = functions.hardswish


class ELU(_Exponential):
    """The activation that is `x` above 0, and `alpha * (exp(x) - 1)` below."""

    _function = functions.elu


class CELU(_Exponential):
    """The activation that is `x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""

    _function = functions.celu


class Tanh(_Activation):
    """The activation `tanh(x)`."""

    _function = functions.tanh


class Sigmoid(_Activation):
    """The activation `1 / (1 + exp(-x))`."""

    _function = functions.sigmoid


class LogSigmoid(_Activation):
    """The activation `log(sigmoid(x))`."""

    _function = functions.logsigmoid


class Softsign(_Activation):
    """The activation `x / (1 + abs(x))`."""

    _function = functions.softsign


class LeakyReLU(_Activation):
    """The activation that is `x` above 0, and `negative_slope * x` below."""

    _function, _settings = functions.leaky_relu, ("negative_slope", "inplace")

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self._keep(negative_slope, inplace)


class Hardtanh(_Activation):
    """The activation `min(max(x, min_val), max_val)`."""

    _function, _settings = functions.hardtanh, ("min_val", "max_val", "inplace")

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: None = None,
        max_value: None = None,
    ) -> None:
        refuse_unsupported("Hardtanh", min_value=(min_value, None), max_value=(max_value, None))
        functions.check_range("Hardtanh", min_val, max_val)
        self._keep(min_val, max_val, inplace)


class Softplus(_Activation):
    """The activation `log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`."""

    _function, _settings = functions.softplus, ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self._keep(beta, threshold)


class GELU(_Activation):
    """The activation `x` times the standard normal distribution function, or its "tanh" form.

    Examples
    --------
    >>> nn.GELU()(ta.tensor([0.0, 2.0]))
    tensor([0.        , 1.95449974])
    """

    _function, _settings = functions.gelu, ("approximate",)
    approximate: str

    def __init__(self, approximate: str = "none") -> None:
        functions.gelu_form("GELU", approximate)
        self._keep(approximate)


class GLU(_Activation):
    """The first half of `x` along `dim`, times the sigmoid of the second half."""

    _function, _settings = functions.glu, ("dim",)

    def __init__(self, dim: int = -1) -> None:
        self._keep(dim)


class PReLU(Module):
    """`LeakyReLU` with a trained slope, or one for each channel (axis 1). They start at `init`.

    Examples
    --------
    >>> nn.PReLU()([-2.0, 3.0]).tolist()
    [-0.5, 3.0]
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_parameters = checked_size("PReLU", "num_parameters", num_parameters)
        self.init = init
        self.weight = new_parameter("PReLU", (self.num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Any) -> Tensor:
        return functions.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


_FUSED: dict[type, str] = {ReLU: "relu", Tanh: "tanh", SiLU: "silu", GELU: "gelu"}
_STOCK_FORWARD = _Activation.forward


def fused_name(layer: Module) -> str | None:
    """Return what `activated_linear` calls this activation, or None if it cannot stand in for it.

    It cannot for a subclass, nor for a layer whose `forward` is replaced or hooked.
    """
    name = _FUSED.get(type(layer))
    if not name or not layer._only_runs(_STOCK_FORWARD):
        return None
    return functions.gelu_form("GELU", layer.approximate) if type(layer) is GELU else name
