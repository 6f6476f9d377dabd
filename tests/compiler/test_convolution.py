"""Convolution and pooling compile to native code, and to little of it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn
from tests.nn.peers import draws
from tests.nn.test_convolution import varied_network


def kernels_of(function, x):
    """Return the name of the code that runs each kind of step of a replay."""
    function(x)
    with ta.profile() as profile:
        function(x)
    return [row.name.split(":")[0] for row in profile.rows if row.kind == "kernel"]


def test_a_training_step_calls_no_library(c_compiler):
    model = varied_network(nn, F)

    @ta.compile
    def step(x):
        model.zero_grad()
        ta.sin(model(x)).sum().backward()

    kernels = kernels_of(step, ta.tensor(draws(2, 2, 10, 9), ta.float32))
    assert kernels and "numpy" not in kernels


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.conv2d(x, ta.ones((2, 2, 11, 11)), padding=5), (2, 2, 12, 12)),
        (lambda x: F.conv1d(x, ta.ones((2, 2, 101)), padding="same"), (2, 2, 120)),
        (lambda x: F.max_pool1d(x, 101, 1, 50) + F.avg_pool1d(x, 101, 1, 50), (2, 2, 120)),
    ],
    ids=["conv2d", "conv1d", "pooling"],
)
def test_the_taps_of_a_large_kernel_share_their_code(function, shape, c_compiler):
    gradient, x = ta.grad(lambda x: ta.sin(function(x)).sum()), draws(*shape)
    compiled = ta.compile(gradient, backend="native")
    assert len(set(kernels_of(compiled, x))) < 25
    assert_allclose(compiled(x).numpy(), gradient(x).numpy(), atol=1e-10)


def test_images_that_need_no_gradient_get_none():
    layer = nn.Conv2d(1, 2, 3)
    tape = ta.record(lambda x: layer(x).sum().backward(), np.ones((2, 1, 4, 4)))
    names = [node.op.name for node in tape if node.op.name.startswith("convolution")]
    assert names == ["convolution", "convolution_to_weight"]
