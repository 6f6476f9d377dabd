"""Views, constants, types and arguments, written as a NumPy user would write them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._core.node import Node
from tensorad._core.tensor import Tensor

_MOST_INLINE = 8  # elements of a constant


def _joined(items: Iterable[Any]) -> str:
    return ", ".join(map(str, items))


def type_text(node: Node) -> str:
    """Return a value's dtype and shape, and its device unless that is the CPU."""
    device = "" if node.backend is CPU else f"@{node.backend.name}"
    return f"{node.dtype}{list(node.shape)}{device}"


def argument_text(leaf: Any) -> str:
    """Return what a recording relies on in an argument, in words."""
    if isinstance(leaf, Tensor):
        kind = "tensor" if type(leaf) is Tensor else type(leaf).__name__
        kind = kind if leaf._view is None else "view"
        grad = " that requires a gradient" * leaf.requires_grad
        return f"a {leaf.dtype}{list(leaf.shape)} {kind} on {leaf.device}{grad}"
    if isinstance(leaf, np.ndarray):
        return f"a {leaf.dtype}{list(leaf.shape)} array"
    return (
        f"a {type(leaf).__name__}" if isinstance(leaf, float | np.floating) else reprlib.repr(leaf)
    )


def constant_text(value: np.ndarray) -> str:
    """Return a small or uniform constant in full, and of any other only the type."""

    def nested(part: Any) -> str:
        return f"[{_joined(map(nested, part))}]" if part.ndim else str(part[()])

    if 0 < value.size <= _MOST_INLINE:
        return nested(value)
    if value.size and value.tobytes() == value.flat[0].tobytes() * value.size:
        return f"full({value.shape}, {value.flat[0]!s})"
    return f"constant({value.dtype}{list(value.shape)})"


def _slice(start: int, count: int, step: int, size: int) -> str:
    """Return the slice that takes `count` of `size` elements, without what goes without saying."""
    stop = start + (count - 1) * step + (1 if step > 0 else -1)
    first = "" if start == (0 if step > 0 else size - 1) else start
    last = stop if 0 <= start + count * step < size else ""
    return f"{first}:{last}" + ("" if step == 1 else f":{step}")


def _indexed(name: str, base: Shape, layout: Layout) -> str | None:
    """Return the view as integers, slices and new axes and then a transpose, if it is that."""
    places = contiguous(base).strides
    starts = [layout.offset // place % size for place, size in zip(places, base)]
    moving: dict[int, int] = {}  # the axis of the base that each longer axis of the view walks
    slices: dict[int, str] = {}
    for axis, (count, stride) in enumerate(zip(layout.shape, layout.strides)):
        if count > 1:
            along = next(a for a, place in enumerate(places) if place <= abs(stride))
            step, rest = divmod(stride, places[along])
            if rest or along in slices or not 0 <= starts[along] + (count - 1) * step < base[along]:
                return None
            moving[axis], slices[along] = along, _slice(starts[along], count, step, base[along])

    # Unit axes stay where they are in the view, and the longer ones come in the base's order.
    in_order = iter(sorted(slices))
    axes = [next(in_order) if axis in moving else None for axis in range(len(layout.shape))]
    parts, done = [], 0
    for source in axes:
        if source is not None:
            parts += [*map(str, starts[done:source]), slices[source]]
            done = source + 1
        elif done < len(base) and done not in slices:
            parts.append(_slice(starts[done], 1, 1, base[done]))
            done += 1
        else:
            parts.append("None")
    parts += map(str, starts[done:])
    while parts and parts[-1] == ":":
        parts.pop()
    order = [axes.index(moving[axis]) if axis in moving else axis for axis in range(len(axes))]
    return (f"{name}[{_joined(parts)}]" if parts else name) + _transposed(order)


def _transposed(order: list[int]) -> str:
    plain = sorted(order)
    if order == plain:
        return ""
    if order == plain[::-1]:
        return ".T"
    return ".mT" if order == plain[:-2] + plain[:-3:-1] else f".transpose({_joined(order)})"


def _reshaped(name: str, shape: Shape) -> str:
    return f"{name}.reshape({_joined(shape) or ()})"


def view_text(name: str, base: Shape, layout: Layout) -> str:
    """Return a NumPy expression for `layout` of the array `name`, whose shape is `base`.

    A layout has forgotten how it was taken, so this is one way to take it.
    """
    shape, strides, offset = layout
    if 0 in shape:
        return name if shape == base else _reshaped(f"{name}.ravel()[:0]", shape)
    if layout.repeats:
        once = [1 if stride == 0 else size for size, stride in zip(shape, strides)]
        first = next((axis for axis, size in enumerate(once) if size > 1), len(once))
        inner = view_text(name, base, Layout(tuple(once[first:]), strides[first:], offset))
        return f"broadcast_to({inner}, {shape})"
    if (text := _indexed(name, base, layout)) is not None:
        return text
    if len(base) == 2 and layout == ((min(base),), (base[1] + 1,), 0):
        return f"{name}.diagonal()"
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    if layout.is_contiguous:
        order.sort()
    stored = layout.permuted(order)
    # Before the reshape, it may have been whole rows of the base, or any slice of it.
    rows = [base[axis:] for axis in range(len(base)) if prod(base[axis:]) == prod(shape)]
    counts, steps = zip(*stored.runs())
    sliced = Layout(counts, steps, offset)
    candidates = [(name, base, sliced), (f"{name}.ravel()", (prod(base),), sliced)]
    if rows and stored.is_contiguous:
        candidates.insert(0, (name, base, contiguous(rows[0])._replace(offset=offset)))
    for candidate in candidates:
        if (text := _indexed(*candidate)) is not None:
            text = text if candidate[2].shape == stored.shape else _reshaped(text, stored.shape)
            return text + _transposed([order.index(axis) for axis in range(len(shape))])
    return f"strided({name}, shape={shape}, strides={strides}, offset={offset})"
