"""`Tensor.backward`, `grad` and `requires_grad`."""

import numpy as np
import pytest

import tensorad as ta


@pytest.fixture
def x(device):
    return ta.tensor([1.0, 2.0], requires_grad=True)


def test_gradients_accumulate_into_the_same_tensor(x):
    (x * x).sum().backward()
    held, kept = x.grad, x.grad.copy()
    x.sum().backward()
    assert x.grad is held and not held.requires_grad
    assert (held.tolist(), kept.tolist()) == ([3, 5], [2, 4])


def test_gradients_share_nothing_with_each_other_or_the_seed(x):
    y, seed = ta.tensor([0.0, 0.0], requires_grad=True), ta.tensor([3.0, 4.0])
    (x + y).backward(seed)
    x.grad[0] = 0
    x.backward(seed)
    assert (x.grad.tolist(), y.grad.tolist(), seed.tolist()) == ([3, 8], [3, 4], [3, 4])


@pytest.mark.parametrize("f", [lambda x: (x * x).sum(), ta.sum])
def test_second_time_raises_unless_the_graph_was_retained(x, f):
    loss = f(x)
    loss.backward(retain_graph=True)
    once = x.grad.numpy()
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()
    np.testing.assert_array_equal(x.grad.numpy(), 2 * once)


def test_a_spent_part_of_a_graph_raises_and_changes_nothing(x):
    shared = x * x
    shared.sum().backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        (shared + x).sum().backward()
    assert x.grad.tolist() == [2, 4]


def test_leaves_that_share_a_gradient_both_add_to_it(x):
    y = ta.tensor([0.0, 0.0], requires_grad=True)
    x.grad = y.grad = ta.zeros(2)
    (x + 2 * y).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_create_graph(x):
    (x**3).sum().backward(create_graph=True)
    slope, x.grad = x.grad, None
    (slope**2).sum().backward()
    assert x.grad.tolist() == [36, 36 * 8]


def test_create_graph_differentiates_the_seed(x):
    seed = ta.tensor([5.0, 7.0], requires_grad=True)
    (x * x).backward(seed, create_graph=True)
    x.grad.sum().backward()
    assert seed.grad.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: (x * 2).backward(), ValueError, "needs one element"),
        (lambda x: (x * 2).backward([1.0]), ValueError, r"expected \(2,\)"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "requires_grad=True"),
        (lambda x: ta.no_grad()(ta.sum)(x).backward(), RuntimeError, "no_grad"),
        (lambda x: (x * 2).requires_grad_(False), RuntimeError, "detach"),
        (lambda x: setattr(x, "grad", ta.ones(3)), ValueError, "shape"),
        (lambda x: setattr(x, "grad", ta.ones(2, ta.float32)), TypeError, "dtype"),
    ],
)
def test_misuse(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)
    assert x.grad is None


def test_a_step_function_gives_zeros(x):
    ta.floor(x).sum().backward()
    assert x.grad.tolist() == [0, 0]


def test_freezing_and_unfreezing(x):
    y = ta.tensor(2.0, requires_grad=True)
    (x.requires_grad_(False) * y).sum().backward()
    assert x.grad is None and y.grad.item() == 3
    x.requires_grad = True
    (x * y).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_backward_under_no_grad_and_through_a_view_kept_across_steps(x):
    tail = x[1:]
    for _ in range(2):
        loss = (tail * tail).sum()
        with ta.no_grad():
            loss.backward()
    assert x.grad.tolist() == [0, 8]
