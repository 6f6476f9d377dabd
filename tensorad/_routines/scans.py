"""Running sums and products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorad._backend.layout import contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.node import Node
from tensorad._core.op import OUTPUT, Op, Spec
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import as_tensor, full
from tensorad._ops.families import Linear, Stacked, filled, total
from tensorad._ops.pointwise import scale
from tensorad._ops.reduction import widened
from tensorad._ops.shape import joined, refuse_out
from tensorad._ops.views import view
from tensorad._routines.operands import cut, resized, with_axis

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum"]


def sliced(x: Any, axis: int, part: slice) -> Any:
    """Return the value of a slice of `x` along `axis`. Rules may call it."""
    layout, taken = contiguous(x.shape), range(x.shape[axis])[part]
    stride = layout.strides[axis]
    return view(
        x,
        layout=layout._replace(
            shape=resized(x.shape, axis, len(taken)),
            strides=resized(layout.strides, axis, stride * taken.step),
            offset=stride * taken.start if taken else 0,
        ),
    )


FIRST, BUT_FIRST, BUT_LAST = slice(1), slice(1, None), slice(-1)
BACKWARDS = slice(None, None, -1)


class _Scan(Stacked):
    """The running fold along `axis`, in the operand's dtype."""

    differentiable = True

    def infer(self, x: Array, axis: int) -> Spec:
        return x.shape, x.dtype

    def compute(self, backend: Backend, out: Array, x: Array, axis: int) -> None:
        if out.size:
            getattr(backend.xp, self.name)(x, axis, out.dtype, out)


class _RunningSum(_Scan, Linear):
    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        axis = node.params["axis"]
        return [sliced(self(sliced(g, axis, BACKWARDS), axis=axis), axis, BACKWARDS)]


class _RunningProduct(_Scan):
    """Its rule has no division, so derivatives of every order are right at zeros."""

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return 0, OUTPUT

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        axis = node.params["axis"]
        after = _recurrence(sliced(saved[0], axis, BUT_FIRST), g, axis=axis, backwards=True)
        rest = scale(sliced(after, axis, BUT_FIRST), sliced(saved[OUTPUT], axis, BUT_LAST))
        return [joined([sliced(after, axis, FIRST), rest], axis)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        (tangent,), axis = tangents, node.params["axis"]
        rest = scale(sliced(tangent, axis, BUT_FIRST), sliced(saved[OUTPUT], axis, BUT_LAST))
        terms = joined([sliced(tangent, axis, FIRST), rest], axis)
        return _recurrence(sliced(saved[0], axis, BUT_FIRST), terms, axis=axis, backwards=False)


class _Recurrence(Stacked):
    """`y[i] = terms[i] + links[i - 1] * y[i - 1]`, or its transpose, which runs `backwards`.

    It takes log2(n) passes, each of which doubles the reach of the links.
    """

    differentiable = True

    def infer(self, links: Array, terms: Array, axis: int, backwards: bool) -> Spec:
        return terms.shape, terms.dtype

    def compute(
        self, backend: Backend, out: Array, links: Array, terms: Array, axis: int, backwards: bool
    ) -> None:
        backend.xp.copyto(out, terms)
        reach = 1
        while links.size:
            early, late = cut(out, axis, 0, -reach), cut(out, axis, reach)
            source, target = (late, early) if backwards else (early, late)
            backend.xp.add(target, scale.evaluate(backend, links, source), out=target)
            links = scale.evaluate(backend, cut(links, axis, reach), cut(links, axis, 0, -reach))
            reach *= 2

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        return (0, OUTPUT) if tracked[0] else (0,)

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        axis, backwards = node.params["axis"], node.params["backwards"]
        part = self(saved[0], g, axis=axis, backwards=not backwards)
        source, target = (BUT_FIRST, BUT_LAST) if backwards else (BUT_LAST, BUT_FIRST)
        links = inputs[0] and scale(sliced(part, axis, target), sliced(saved[OUTPUT], axis, source))
        return [links, inputs[1] and part]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        (of_links, terms), axis, backwards = tangents, node.params["axis"], node.params["backwards"]
        if of_links is not None:
            linked = sliced(saved[OUTPUT], axis, BUT_FIRST if backwards else BUT_LAST)
            end = filled(0, resized(node.shape, axis, min(node.shape[axis], 1)), node)
            parts = [end, scale(of_links, linked)]
            terms = total(terms, joined(parts[::-1] if backwards else parts, axis))
        return self(saved[0], terms, **node.params)


_running_sum = _RunningSum("cumsum")
_running_product = _RunningProduct("cumprod")
_recurrence = _Recurrence("recurrence")


def _scan(name: str, op: Op, x: Any, axis: int | None, dtype: Any, first: int | None) -> Tensor:
    x, axis = with_axis(name, widened(name, as_tensor(name, x), dtype), axis)
    result: Tensor = op(x, axis=axis)
    if first is None:
        return result
    return joined([full(resized(x.shape, axis, 1), first, x.dtype, device=x.device), result], axis)


def _needs_axis(name: str, x: Any, axis: int | None) -> Tensor:
    x = as_tensor(name, x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: shape {x.shape} has several axes. Choose one with axis=.")
    return x


@numpy_function
def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None, out: None = None) -> Tensor:
    """Return the running sum along `axis`, or of the flattened array.

    Examples
    --------
    >>> ta.cumsum([1, 2, 3])
    tensor([1, 3, 6])
    """
    refuse_out("cumsum", out)
    return _scan("cumsum", _running_sum, x, axis, dtype, None)


@numpy_function
def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None, out: None = None) -> Tensor:
    """Return the running product along `axis`. Its derivatives are right where factors are zero.

    Examples
    --------
    >>> ta.grad(lambda x: ta.cumprod(x).sum())(np.array([2.0, 0.0, 5.0]))
    tensor([ 1., 12.,  0.])
    """
    refuse_out("cumprod", out)
    return _scan("cumprod", _running_product, x, axis, dtype, None)


@numpy_function
def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the running sum along `axis`, after a leading 0 if `include_initial`."""
    x = _needs_axis("cumulative_sum", x, axis)
    return _scan("cumulative_sum", _running_sum, x, axis, dtype, 0 if include_initial else None)


@numpy_function
def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the running product along `axis`, after a leading 1 if `include_initial`."""
    x, first = _needs_axis("cumulative_prod", x, axis), 1 if include_initial else None
    return _scan("cumulative_prod", _running_product, x, axis, dtype, first)
