"""Convolution of (images, channels, height, width) arrays, and its two adjoints.

Each is a matrix product with the unfolded windows. Eager mode and CUDA run that product as it is,
and keep the columns for the weight's gradient. For a plan on the CPU each is one op, whose native
form builds no columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import Spec
from tensorad._core.tensor import Tensor
from tensorad._ops.families import Bilinear
from tensorad._ops.fused.base import by_composite, is_for_cpu_plan
from tensorad._ops.fused.columns import columns_shape, fold, unfold
from tensorad._ops.fused.windows import Axes, Axis, sizes_of, windows_of
from tensorad._ops.matmul import matmul_op
from tensorad._ops.pointwise import summed
from tensorad._ops.views import permuted, reshaped, view

_FEWEST_WINDOWS = 64  # of an image that is worth a product of its own


class _Product:
    """How a convolution's product is laid out, between the columns and the channels at each window.

    There is one for each image where images are large: the result is then in order as it is. For
    small images, a gradient of the weight for each would outweigh them, so they are `merged`. So
    are groups on a GPU, since cuBLAS takes a stack of matrices along one axis only.
    """

    def __init__(self, like: Tensor, weight_shape: Shape, axes: Axes, groups: int) -> None:
        images, on_cpu = len(like), like._backend is CPU
        self._images, self._groups, self._windows = images, groups, prod(windows_of(axes))
        self._height, self._width = weight_shape[0] // groups, prod(weight_shape[1:])
        is_small = self._windows < max(2 * min(self._height, self._width), _FEWEST_WINDOWS)
        self._merged = images > 1 and (is_small or (groups > 1 and not on_cpu))
        is_pointwise = all(axis == Axis(axis.size, axis.size, 1) for axis in axes)
        self._unfolds = self._merged or not is_pointwise
        lead = images, weight_shape[1] * groups
        self._how: dict[str, Any] = {"lead": lead, "axes": axes, "merged": self._merged}

    def _stack(self, rows: int, columns: int) -> Shape:
        return (rows, columns) if self._groups == 1 else (self._groups, rows, columns)

    def _matrices(self, x: Any, rows: int) -> Any:
        if self._merged:
            return reshaped(x, self._stack(rows, self._images * self._windows))
        return reshaped(x, (self._images, *self._stack(rows, self._windows)))

    def _weights(self, weight: Any) -> Any:
        return reshaped(weight, self._stack(self._height, self._width))

    def _columns(self, x: Any) -> Any:
        return self._matrices(unfold(x, **self._how) if self._unfolds else x, self._width)

    def _channels(self, y: Any) -> Any:
        return self._matrices(permuted(y, _swapped(y.shape)) if self._merged else y, self._height)

    def forward(self, x: Any, weight: Any, shape: Shape) -> Any:
        """Return the convolution, which has that shape."""
        result = matmul_op(self._weights(weight), self._columns(x), transposed=False)
        if not self._merged:
            return reshaped(result, shape)
        stored = contiguous((shape[1], shape[0], *shape[2:]))
        return view(result, layout=stored.permuted(_swapped(shape)))

    def to_input(self, y: Any, weight: Any, shape: Shape) -> Any:
        """Return the transposed convolution, which has that shape."""
        columns = matmul_op(self._weights(weight).mT, self._channels(y), transposed=False)
        if self._unfolds:
            columns = fold(reshaped(columns, columns_shape(**self._how)), **self._how)
        return reshaped(columns, shape)

    def to_weight(self, y: Any, x: Any, shape: Shape) -> Any:
        """Return the cotangent of the weight, which has that shape."""
        result = matmul_op(self._channels(y), self._columns(x), transposed=True)
        return reshaped(result if self._merged else summed(result, (0,), keepdims=False), shape)


def _swapped(shape: Shape) -> Shape:
    return (1, 0, *range(2, len(shape)))


class _Convolution(Bilinear):
    """One of the three ways to get the input, the weight or the result from the other two."""

    fused = True

    def __init__(self, name: str, method: Callable[..., Any], shape: Callable[..., Shape]) -> None:
        super().__init__(name)
        self._method, self._shape = method, shape
        self.composite = self._definition

    def infer(self, a: Array, b: Array, axes: Axes, groups: int) -> Spec:
        return self._shape(a.shape, b.shape, axes, groups), a.dtype

    def _definition(self, a: Any, b: Any, axes: Axes, groups: int) -> Any:
        shape = self._shape(a.shape, b.shape, axes, groups)
        product = _Product(a, shape if self is convolution_to_weight else b.shape, axes, groups)
        return self._method(product, a, b, shape)

    def compute(self, backend: Backend, out: Array, a: Array, b: Array, **params: Any) -> None:
        backend.xp.copyto(out, by_composite(self, backend, a, b, **params))

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        how = node.params
        if self is convolution:
            return [
                inputs[0] and convolution_to_input(g, saved[1], **how),
                inputs[1] and convolution_to_weight(g, saved[0], **how),
            ]
        if self is convolution_to_input:
            return [
                inputs[0] and convolution(g, saved[1], **how),
                inputs[1] and convolution_to_weight(saved[0], g, **how),
            ]
        return [
            inputs[0] and convolution(saved[1], g, **how),
            inputs[1] and convolution_to_input(saved[0], g, **how),
        ]


convolution = _Convolution(
    "convolution", _Product.forward, lambda x, w, axes, groups: (x[0], w[0], *windows_of(axes))
)
convolution_to_input = _Convolution(
    "convolution_to_input",
    _Product.to_input,
    lambda y, w, axes, groups: (y[0], w[1] * groups, *sizes_of(axes)),
)
convolution_to_weight = _Convolution(
    "convolution_to_weight",
    _Product.to_weight,
    lambda y, x, axes, groups: (y[1], x[1] // groups, axes[0].kernel, axes[1].kernel),
)


def _whole(op: _Convolution, x: Tensor, weight: Tensor, axes: Axes, groups: int) -> Any:
    weight = reshaped(weight, (*weight.shape[:2], axes[0].kernel, axes[1].kernel))
    return op(x, weight, axes=axes, groups=groups)


def convolve(x: Tensor, weight: Tensor, axes: Axes, groups: int, shape: Shape) -> Any:
    """Return the convolution of the images `x`, in that shape."""
    if is_for_cpu_plan(x):
        return reshaped(_whole(convolution, x, weight, axes, groups), shape)
    return _Product(x, weight.shape, axes, groups).forward(x, weight, shape)


def convolve_transposed(x: Tensor, weight: Tensor, axes: Axes, groups: int, shape: Shape) -> Any:
    """Return the transposed convolution of the images `x`, in that shape."""
    if is_for_cpu_plan(x):
        return reshaped(_whole(convolution_to_input, x, weight, axes, groups), shape)
    return _Product(x, weight.shape, axes, groups).to_input(x, weight, shape)
