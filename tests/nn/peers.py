"""Compares a layer or a function with PyTorch's."""

import numpy as np
from numpy.testing import assert_allclose

import tensorad as ta
from tests.tools import installed_torch


def draws(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def _leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in _leaves(part)]
    return [] if result is None else [result]


def _orders(xp, function, inputs, params):
    """Return the results, their gradients, and the gradients of those. `xp` is either library."""
    results = _leaves(function(*inputs))
    varied = [x for x in (*inputs, *params) if getattr(x, "requires_grad", False)]
    found, values = list(results), [y for y in results if y.requires_grad]
    for _ in range(2):
        loss = sum((xp.sin(y * (0.5 + 0.25 * n))).sum() for n, y in enumerate(values))
        values = xp.autograd.grad(
            loss, varied, create_graph=True, allow_unused=True, materialize_grads=True
        )
        found += values
    return [value.detach() for value in found]


def _once(function, inputs, params):
    """Return the results and their gradients by `backward`, which takes the fused adjoints."""
    results = _leaves(function(*inputs))
    varied = [x for x in (*inputs, *params) if getattr(x, "requires_grad", False)]
    for x in varied:
        x.grad = None
    values = [y for y in results if y.requires_grad]
    sum(ta.sin(y * (0.5 + 0.25 * n)).sum() for n, y in enumerate(values)).backward()
    grads = [ta.zeros_like(x) if x.grad is None else x.grad for x in varied]
    return [value.detach() for value in results + grads]


def _tensors(xp, arrays):
    return [
        xp.tensor(x, requires_grad=x.dtype.kind == "f") if isinstance(x, np.ndarray) else x
        for x in arrays
    ]


def _assert_same(ours, theirs, context):
    for number, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        actual, expected = actual.numpy(), expected.numpy()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (context, number)
        size = np.nan_to_num(abs(expected.astype(float)), posinf=0).max(initial=1)
        assert_allclose(actual, expected, 1e-9, 1e-11 * size, err_msg=f"{context}, value {number}")


def check_against_pytorch(make, *arrays, compiled=True):
    """Check values and two orders of gradients in float64, and then one order compiled.

    `make(nn, F)` builds the module or function from either library. A module is given PyTorch's
    weights, and must end each call with PyTorch's buffers. Floating arrays are differentiated.
    """
    torch = installed_torch()
    torch.manual_seed(0)
    ours, theirs = make(ta.nn, ta.nn.functional), make(torch.nn, torch.nn.functional)
    params = peers = ()
    is_module = isinstance(theirs, torch.nn.Module)
    if is_module:
        theirs.double()
        for peer in theirs.parameters():  # no weight of exactly 0 or 1 may hide a fault
            peer.data += 0.1 * torch.randn_like(peer)
        state = {key: value.numpy() for key, value in theirs.state_dict().items()}
        assert list(ours.to(ta.float64).state_dict()) == list(state)
        ours.load_state_dict(state)
        params, peers = list(ours.parameters()), list(theirs.parameters())

    def compare(run, context):
        expected = _orders(torch, theirs, _tensors(torch, arrays), peers)
        actual = run(*_tensors(ta, arrays))
        _assert_same(actual, expected[: len(actual)], context)
        if is_module:
            _assert_same(ours.buffers(), theirs.buffers(), f"{context}, buffers")

    def step(*inputs):
        return _once(ours, inputs, params)

    compare(lambda *inputs: _orders(ta, ours, inputs, params), "two orders")
    compare(step, "backward")
    if compiled:
        replayed = ta.compile(step)
        compare(replayed, "recording")
        arrays = [0.9 * x if getattr(x, "dtype", None) == np.float64 else x for x in arrays]
        compare(replayed, "replay")
        assert replayed.stats.replays == 1
