"""Linear maps as modules."""

from __future__ import annotations

from typing import Any

from tensorad._backend.device import DeviceLike
from tensorad._core.tensor import Tensor
from tensorad.nn import init
from tensorad.nn._arguments import checked_size
from tensorad.nn._functions.linear import linear
from tensorad.nn._module import Module, new_parameter

__all__ = ["Linear"]


class Linear(Module):
    """The map `x @ weight.T + bias`, over the last axis of `x`.

    Both start uniform within `1 / sqrt(in_features)` of zero. The layer holds float32 unless
    given `dtype`, and casts its input to that.

    Examples
    --------
    >>> nn.Linear(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features = checked_size("Linear", "in_features", in_features)
        self.out_features = checked_size("Linear", "out_features", out_features)
        self.weight = new_parameter("Linear", (self.out_features, self.in_features), device, dtype)
        self.bias = new_parameter("Linear", (self.out_features,), device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias afresh."""
        bound = self.in_features**-0.5 if self.in_features else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def forward(self, input: Any) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


_LINEAR_FORWARD = Linear.forward


def is_plain_linear(layer: Module) -> bool:
    """Whether `activated_linear` may stand in for `layer`: a `Linear` that is left as it came."""
    return type(layer) is Linear and layer._only_runs(_LINEAR_FORWARD)
