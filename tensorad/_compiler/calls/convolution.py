"""The calls of kernels/cpu/convolution.c: what the lanes are, and how the work is divided."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from tensorad._backend.layout import Layout, contiguous
from tensorad._compiler.calls.call import LINE_BYTES, SMALLEST_SHARED, Call
from tensorad._ops.fused.grids import pieces
from tensorad._ops.fused.windows import Axes, Axis, sizes_of, windows_of

_PATCH_BYTES, _MOST_TAPS, _MOST_WINDOWS = 1 << 18, 8192, 256
_IMAGES, _GROUPS, _OUTPUTS = range(3)
_FEWEST_WINDOWS = 12  # in a patch, to make up for reading the weight
_FEWEST_IN_ALL = 128
_SMALL_WEIGHT = 4096  # elements, which cost little to read for each image
_MOST_PHASES = 16
_PARTS = 32
_PARTIAL_BYTES = 1 << 21  # of all slices' gradients of the weight, if there are several


class _Run(NamedTuple):
    """A count, and its step through the input, the weight and the result."""

    size: int
    x: int
    w: int
    y: int


class _Side(NamedTuple):
    """An axis of the plane, its steps as in `_Run`, and where it starts in `w` and `y`."""

    axis: Axis
    steps: tuple[int, int, int]
    starts: tuple[int, int] = (0, 0)


def _runs(x: Layout, w: Layout, y: Layout, groups: int, is_adjoint: bool = False) -> list[_Run]:
    """Return the images, the groups, and the outputs and the inputs of a group."""
    outputs, inputs = y.shape[1] // groups, x.shape[1] // groups
    w_output, w_input = w.strides[1::-1] if is_adjoint else w.strides[:2]
    w_group = w.shape[0] // groups * w.strides[0]
    return [
        _Run(x.shape[0], x.strides[0], 0, y.strides[0]),
        _Run(groups, inputs * x.strides[1], w_group, outputs * y.strides[1]),
        _Run(outputs, 0, w_output, y.strides[1]),
        _Run(inputs, x.strides[1], w_input, 0),
    ]


def _sides(x: Layout, w: Layout, y: Layout, axes: Axes) -> list[_Side]:
    return list(map(_Side, axes, zip(x.strides[2:], w.strides[2:], y.strides[2:])))


def _patch(axes: list[Axis], room: int) -> tuple[list[int], int] | None:
    """Return a patch's windows along each axis, and its plane, which takes at most `room`."""
    down, across = axes
    patch = [max(_MOST_WINDOWS // across.windows, 1), _MOST_WINDOWS]
    fewest = min(_FEWEST_WINDOWS, down.windows * across.windows)
    while True:
        patch = [pieces(a.windows, pieces(a.windows, size)) for a, size in zip(axes, patch)]
        plane = prod([max(a._replace(windows=size).extent, 1) for a, size in zip(axes, patch)])
        plane += plane % 64 == 0 and 17  # or the channels would crowd into few sets of the cache
        if prod(patch) < fewest:
            return None
        if plane <= room:
            return patch, plane
        if patch == [1, 1]:
            return None
        longer = int(patch[1] > patch[0])
        patch[longer] = patch[longer] * 3 // 4


def _sizes(
    runs: list[_Run], sides: list[_Side], itemsize: int, limit: float,
    finds_weight: bool = False, skips_padding: bool = False,
) -> tuple[list[int], int] | None:  # fmt: skip
    """Return the `Sizes` of one call and its scratch, unless its waste is beyond `limit`."""
    line, axes, inputs = LINE_BYTES // itemsize, [side.axis for side in sides], runs[3].size
    taps, windows = inputs * axes[0].kernel * axes[1].kernel, prod(windows_of(axes))
    cycles = prod([run.size for run in runs[:3]]) * windows * (taps + 4) // line

    def waste(along: int) -> float:
        """Estimate the time over that of the arithmetic alone.

        Lines in the patch take longer to load, the more so if they overflow the first cache, and
        the input has to be turned into them.
        """
        turning = 4 * inputs * axes[0].stride * axes[1].stride / (max(taps, 1) * runs[2].size)
        idle = pieces(runs[along].size, line) * line / runs[along].size
        return idle if along == _OUTPUTS else idle * ((1.5 if inputs <= 8 else 3) + turning)

    for along in sorted((_OUTPUTS, _GROUPS, _IMAGES), key=waste):
        unit = itemsize if along == _OUTPUTS else LINE_BYTES
        if fit := _patch(axes, _PATCH_BYTES // (unit * inputs)):
            break
    if not fit or taps > _MOST_TAPS:
        return None
    if waste(along) > limit and cycles * waste(along) > SMALLEST_SHARED:
        return None
    (patch, plane), lanes, runs = fit, runs[along], runs.copy()
    runs[along] = _Run(pieces(lanes.size, line), *[step * line for step in lanes[1:]])
    images, groups, outputs = [run.size for run in runs[:3]]
    scratch, is_large = groups * outputs * max(taps, 1) * line, cycles >= SMALLEST_SHARED
    parts = pieces(_PARTS, groups) if is_large else 1
    slices = min(images * prod(map(pieces, windows_of(axes), patch)), parts)
    if finds_weight:
        slices = max(min(slices, _PARTIAL_BYTES // (scratch * itemsize)), 1)
        scratch *= slices
    sizes = [field for run in (*runs[:3], lanes, runs[3]) for field in run]
    for side, size in zip(sides, patch):
        sizes += *side.axis, size, *side.steps
    sizes += along, plane, slices, min(outputs, pieces(parts, 2 * slices)), is_large
    sizes += *map(sum, zip(*[side.starts for side in sides])), skips_padding
    return sizes, scratch


def _limit(w: Layout, axes: Axes, groups: int, itemsize: int) -> float:
    """Estimate the waste of the composite, whose columns serve all outputs of a group."""
    copying = 1 if axes[1].stride == 1 else 1.5  # cycles for an element
    return min(1.1 + copying * LINE_BYTES / itemsize * groups / w.shape[0], 8)


def _suits(images: int, w: Layout, axes: Axes) -> bool:
    """Whether the windows repay packing the weight, and reading it for each image."""
    windows = prod(windows_of(axes))
    is_enough = windows >= _FEWEST_WINDOWS and images * windows >= _FEWEST_IN_ALL
    return is_enough or prod(w.shape) <= _SMALL_WEIGHT


def _single(
    x: Layout, w: Layout, y: Layout, itemsize: int, axes: Axes, groups: int, finds_weight: bool
) -> Call | None:
    limit = _limit(w, axes, groups, itemsize)
    found = _sizes(_runs(x, w, y, groups), _sides(x, w, y, axes), itemsize, limit, finds_weight)
    if found is None or not _suits(x.shape[0], w, axes):
        return None
    return Call("ta_convolve_to_weight" if finds_weight else "ta_convolve", [found[0]], found[1])


def forward(x: Layout, w: Layout, *, itemsize: int, axes: Axes, groups: int) -> Call | None:
    """Return the call for `convolution`."""
    y = contiguous((x.shape[0], w.shape[0], *windows_of(axes)))
    return _single(x, w, y, itemsize, axes, groups, finds_weight=False)


def to_weight(y: Layout, x: Layout, *, itemsize: int, axes: Axes, groups: int) -> Call | None:
    """Return the call for `convolution_to_weight`."""
    w = contiguous((y.shape[1], x.shape[1] // groups, axes[0].kernel, axes[1].kernel))
    return _single(x, w, y, itemsize, axes, groups, finds_weight=True)


def _phases(side: _Side) -> Iterator[_Side]:
    """Yield the convolutions of the cotangent that give every `stride`th element of the input.

    Each takes the taps that reach those elements, backwards. It may have none.
    """
    (size, windows, kernel, stride, padding, dilation), (x, w, y), _ = side
    common = gcd(stride, dilation)
    for phase in range(min(stride, size)):
        taps = [t for t in range(kernel) if (phase + padding - t * dilation) % stride == 0]
        last, count = taps[-1] if taps else 0, pieces(size - phase, stride)
        margin = (last * dilation - padding - phase) // stride
        axis = Axis(windows, count, len(taps), 1, margin, dilation // common)
        yield _Side(axis, (x, -w * stride // common, y * stride), (last * w, phase * y))


def to_input(g: Layout, w: Layout, *, itemsize: int, axes: Axes, groups: int) -> Call | None:
    """Return the calls for `convolution_to_input`."""
    if axes[0].stride * axes[1].stride > _MOST_PHASES or not _suits(g.shape[0], w, axes):
        return None
    out = contiguous((g.shape[0], w.shape[1] * groups, *sizes_of(axes)))
    runs, calls = _runs(g, w, out, groups, is_adjoint=True), []
    limit = _limit(w, axes, groups, itemsize)
    for sides in product(*map(_phases, _sides(g, w, out, axes))):
        if (found := _sizes(runs, list(sides), itemsize, limit, skips_padding=True)) is None:
            return None
        calls.append(found)
    return Call("ta_convolve", [sizes for sizes, _ in calls], max(size for _, size in calls))
