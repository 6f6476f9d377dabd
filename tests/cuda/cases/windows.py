from functools import partial
from math import ceil, floor

import numpy as np

from tensorad._ops.fused import avg_pool, columns, max_pool
from tensorad._ops.fused.windows import UNIT, Axis, sizes_of, windows_of
from tests.cuda.case import Case, normal


def _taps(axis, window):
    """Return the places of a window's taps, some of which may lie beyond the ends."""
    if not axis.kernel:
        low, high = [at * axis.size / axis.windows for at in (window, window + 1)]
        return np.arange(floor(low), ceil(high))
    return window * axis.stride - axis.padding + axis.dilation * np.arange(axis.kernel)


def _windows(axes):
    """Yield each window's taps as indices in the flat plane, which are -1 beyond the ends."""
    for window in np.ndindex(windows_of(axes)):
        row, column = np.ix_(*map(_taps, axes, window))
        is_inside = (row >= 0) & (row < axes[0].size) & (column >= 0) & (column < axes[1].size)
        yield np.where(is_inside, row * axes[1].size + column, -1).ravel()


def _flat(x):
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def columns_case(is_adjoint, lead, axes, merged, dtype):
    places, params = (
        np.array(list(_windows(axes))).T,
        {"lead": lead, "axes": axes, "merged": merged},
    )
    x, exact_x = normal(0, (*lead, *sizes_of(axes)), dtype)
    g, exact_g = normal(1, (*lead, *places.shape), dtype)

    def stored(taps):
        rows, windows = lead[1] * len(places), places.shape[1]
        if merged:
            return taps.transpose(1, 2, 0, 3).reshape(rows, lead[0] * windows)
        return taps.reshape(lead[0], rows, windows)

    if not is_adjoint:
        taps = np.where(places < 0, 0, _flat(exact_x)[..., places])
        return Case(columns.unfold, (x,), params, (stored(taps),))
    sums = np.zeros(x.shape)
    np.add.at(_flat(sums), (..., places), np.where(places < 0, 0, exact_g))
    return Case(columns.fold, (stored(g),), params, (sums,), (), len(places))


def max_pool_case(is_adjoint, lead, axes, dtype):
    x = normal(0, (*lead, *sizes_of(axes)), dtype)[0].round()  # with many ties
    g, exact_g = normal(1, (*lead, *windows_of(axes)), dtype)
    inside = [places[places >= 0] for places in _windows(axes)]
    indices = np.stack([places[_flat(x)[..., places].argmax(-1)] for places in inside], -1)
    if not is_adjoint:
        results = np.take_along_axis(_flat(x), indices, -1), indices
        return Case(max_pool.max_pool, (x,), {"axes": axes}, [r.reshape(g.shape) for r in results])
    sums = np.zeros(x.shape)
    np.add.at(_flat(sums), (*np.indices(indices.shape)[:2], indices), _flat(exact_g))
    operands = g, indices.reshape(g.shape)
    return Case(max_pool.max_pool_adjoint, operands, {"axes": axes}, (sums,), (), 4)


def avg_pool_case(is_adjoint, lead, axes, dtype):
    x, exact_x = normal(0, (*lead, *sizes_of(axes)), dtype)
    g, exact_g = normal(1, (*lead, *windows_of(axes)), dtype)
    members = np.array([np.isin(np.arange(_flat(x).shape[2]), at) for at in _windows(axes)])
    weights = members / members.sum(1, keepdims=True)
    params = {"axes": axes, "divisor": 0, "counts_padding": False}
    if is_adjoint:
        expected = (_flat(exact_g) @ weights).reshape(x.shape)
        return Case(avg_pool.avg_pool_adjoint, (g,), params, (expected,))
    return Case(avg_pool.avg_pool, (x,), params, ((_flat(exact_x) @ weights.T).reshape(g.shape),))


# Several blocks with a ragged last one; windows that overlap, leave gaps and hang over the ends;
# and windows that two lanes, and a whole warp, share.
_EMPTY = (0, 2), (Axis(3, 2, 2), Axis(3, 2, 2))
_PADDED = (3, 4), (Axis(7, 4, 3, 2, 1), Axis(11, 4, 2, 3, 1))
_DILATED = (2, 3), (Axis(6, 4, 3, 1, 1, 2), Axis(9, 3, 3, 2, 1, 3))
_SEQUENCE = (2, 2), (UNIT, Axis(40, 8, 17, 4, 3))
_ADAPTIVE = (2, 1), (Axis(3, 5, 0), Axis(11, 4, 0))
_WHOLE = (3, 3), (Axis(17, 1, 17, 17), Axis(37, 2, 0))

_KINDS = [
    (("unfold", "fold"), columns_case, {
        "empty": (*_EMPTY, False), "padded": (*_PADDED, False), "merged": (*_DILATED, True),
    }),
    (("max_pool", "max_pool_adjoint"), max_pool_case, {
        "empty": _EMPTY, "padded": _PADDED, "dilated": _DILATED, "adaptive": _ADAPTIVE,
        "whole": _WHOLE,
    }),
    (("avg_pool", "avg_pool_adjoint"), avg_pool_case, {
        "empty": _EMPTY, "padded": _PADDED, "sequence": _SEQUENCE, "adaptive": _ADAPTIVE,
        "whole": _WHOLE,
    }),
]  # fmt: skip

CASES = {
    f"{kernel}-{name}": partial(make, is_adjoint, *arguments)
    for kernels, make, variants in _KINDS
    for is_adjoint, kernel in enumerate(kernels)
    for name, arguments in variants.items()
}
