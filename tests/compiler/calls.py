"""Cases for the hand-written C of fused ops. Eager mode, which runs none of it, is the oracle."""

from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import tensorad as ta
import tensorad.nn.functional as F


class Case(NamedTuple):
    """A function of arrays of these shapes."""

    function: object
    shapes: list


def _convolution(x, w, *options, function=F.conv2d):
    return Case(lambda x, w: function(x, w, None, *options), [x, w])


def _attention(q, keys, values, mask=None, causal=False):
    *stack, _, width = q
    shapes = [q, (*stack, keys, width), (*stack, keys, values)]
    return Case(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, is_causal=causal), shapes)


def _pool(x, *options):
    return Case(lambda x: F.max_pool2d(ta.round(x).detach() + (x - x.detach()), *options), [x])


def _heads(x):
    q, k, v = [x[:, :, n].swapaxes(1, 2) for n in range(3)]
    return F.scaled_dot_product_attention(q, k[:, :1], v[..., ::-1], is_causal=True).swapaxes(1, 2)


def _seen(*shape):
    return np.random.default_rng(0).random(shape) < 0.6


# The options of a convolution are its stride, padding, dilation and groups.
CASES = {
    "convolution": [
        _convolution((3, 29, 19, 17), (31, 29, 3, 3), 1, 1),  # several patches, lines and threads
        _convolution((2, 1, 9, 11), (16, 1, 5, 2), (2, 3), (4, 0)),  # phases without a tap
        _convolution((2, 4, 13, 12), (18, 2, 3, 3), 2, 1, (2, 3), 2),
        _convolution((2, 19, 7, 9), (19, 1, 3, 3), 1, 1, 1, 19),  # the lanes are groups
        _convolution((1, 16, 11, 10), (32, 1, 3, 2), 2, 1, 1, 16),
        _convolution((17, 3, 6, 5), (2, 3, 2, 3), 1, "same"),  # the lanes are images
        _convolution((1, 300, 17, 16), (16, 300, 1, 1)),  # a patch that has to shrink
        _convolution((1, 2, 1, 1), (3, 2, 1, 1), 1, 3),
        _convolution((2, 3, 601), (9, 3, 7), 2, 3, 2, function=F.conv1d),
        _convolution((2, 6, 5, 4), (6, 5, 4, 3), 2, 1, 1, 2, function=F.conv_transpose2d),
        Case(
            lambda x, w: F.conv2d(x.transpose(0, 3, 1, 2)[:, :, ::-2], w.T).mT,
            [(2, 11, 8, 6), (2, 3, 6, 17)],
        ),
    ],
    "max_pool": [
        _pool((5, 17, 28, 30), 2),
        _pool((2, 3, 11, 9), 3, 2, 1, 1, True),
        _pool((1, 1, 9, 12), (2, 3), 1, 1, (3, 2)),
        _pool((1, 2, 1, 2500), (1, 9), (1, 5), (0, 4)),  # several chunks of a row
        Case(lambda x, b: F.max_pool2d(F.relu(x + b), 3, 2), [(2, 3, 7, 8), (3, 1, 1)]),
        Case(lambda x: F.max_pool2d(x.transpose(0, 3, 1, 2)[:, 1:], 2).mT, [(2, 6, 7, 20)]),
    ],
    "layer_norm": [
        Case(lambda x, w, b: F.layer_norm(x, 101, w, b), [(331, 101), (101,), (101,)]),
        Case(lambda x, w: F.rms_norm(x.T, 19, w[::-2]).T, [(19, 6), (38,)]),
        Case(lambda x: F.layer_norm(x, (4, 4)), [(3, 4, 4)]),
    ],
    "attention": [
        _attention((3, 3, 90, 16), 90, 16, causal=True),
        _attention((9, 3), 7, 21),
        _attention((2, 37, 35), 18, 1, causal=True),
        _attention((1, 18, 8), 41, 8, _seen(18, 1), causal=True),  # some queries see no key
        _attention((2, 1, 2, 9, 4), 6, 5, _seen(2, 1, 1, 1, 6)),
        _attention((2, 20, 4), 9, 5, _seen(2, 20, 9)),
        Case(_heads, [(2, 19, 3, 2, 6)]),
    ],
}


def results(case, *arrays):
    """Return a case's value, and the gradients for the cotangent that comes last."""
    value, pullback = ta.vjp(case.function, *arrays[:-1])
    return [value, *pullback(arrays[-1])]


def draw(case, dtype):
    """Return operands and a cotangent."""
    generator = np.random.default_rng(1)
    arrays = [generator.standard_normal(shape).astype(dtype) for shape in case.shapes]
    shape = case.function(*map(ta.tensor, arrays)).shape
    return [*arrays, generator.standard_normal(shape).astype(dtype)]


def compiled(cases):
    """Return one function, and so one build, from the arrays of each case to its results."""
    return ta.compile(
        lambda inputs: [results(case, *arrays) for case, arrays in zip(cases, inputs)],
        backend="native",
    )


def compare(cases, function, inputs):
    """Check a replay against eager mode in float64."""
    tensors = [list(map(ta.tensor, arrays)) for arrays in inputs]
    with np.errstate(all="ignore"):
        function(tensors)
        for number, (case, arrays, found) in enumerate(zip(cases, inputs, function(tensors))):
            wanted = results(case, *[ta.tensor(array, ta.float64) for array in arrays])
            for got, want in zip(found, wanted, strict=True):
                got, want = got.numpy(), want.numpy()
                scale = np.abs(want[np.isfinite(want)]).max(initial=1)
                tolerance = 30 * np.finfo(got.dtype).eps * scale
                assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=f"case {number}")


def check_calls(family, dtype):
    """Check the cases of a family, and return the compiled function and what it was given."""
    cases = CASES[family]
    function, inputs = compiled(cases), [draw(case, dtype) for case in cases]
    compare(cases, function, inputs)
    return function, inputs
