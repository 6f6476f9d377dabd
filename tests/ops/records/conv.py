"""Convolution and pooling, against sliding windows in NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tensorad.nn.functional as F
from tensorad._ops.fused.convolution import convolution
from tensorad._ops.fused.windows import Axis
from tests.ops.record import FLOATS, Record


def _windows(x, kernel, fill):
    """Return the windows of images framed by one element, two apart along the width."""
    if x.ndim != 4:
        raise ValueError("not a batch of images")
    framed = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return sliding_window_view(framed, kernel, (2, 3))[:, :, :, ::2]


def _convolution(x, weight):
    windows = _windows(x.astype(float), weight.shape[2:], 0)
    return np.einsum("nchwij,ocij->nohw", windows, weight).astype(x.dtype)


def _whole_convolution(x, weight):
    """The op that `conv2d` is when it is recorded for a plan."""
    axes = [
        Axis(size, (size + 2 - taps) // stride + 1, taps, stride, 1)
        for size, taps, stride in zip(x.shape[2:], weight.shape[2:], (1, 2))
    ]
    return convolution(x, weight, axes=tuple(axes), groups=1)


def _average(x):
    return _windows(x.astype(float), (2, 3), 0).mean((4, 5)).astype(x.dtype)


IMAGES = [[(2, 1, 2, 4)], [(0, 1, 2, 2)], [(4,)]]
FILTERED = [
    [(2, 1, 2, 3), (2, 1, 2, 3)],
    [(0, 1, 2, 2), (1, 1, 2, 2)],
    [(1, 1, 1, 1), (1, 1, 4, 1)],
]

RECORDS = [
    Record("conv2d", lambda x, w: F.conv2d(x, w, None, (1, 2), 1), _convolution, FILTERED, FLOATS),
    Record("convolution", _whole_convolution, _convolution, FILTERED[:1], ["float64"]),
    Record("max_pool2d", lambda x: F.max_pool2d(x, (2, 3), (1, 2), 1),
           lambda x: _windows(x, (2, 3), -np.inf).max((4, 5)), IMAGES, FLOATS),
    Record("avg_pool2d", lambda x: F.avg_pool2d(x, (2, 3), (1, 2), 1), _average, IMAGES, FLOATS),
]  # fmt: skip
