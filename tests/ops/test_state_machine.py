"""Random sequences of views, writes and ops, beside NumPy, with freed buffers full of NaN.

Each statement runs on tensors and on complex NumPy arrays. The arrays start at x + ih·d for a tiny
h, so their real parts are the values and their imaginary parts the exact derivatives along d.
"""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import tensorad as ta

STEP = 1e-30
SHAPE = (3, 4)
picks = st.integers(0, 1000)


class Program(RuleBasedStateMachine):
    @initialize(seed=picks)
    def start(self, seed):
        self.rng = np.random.default_rng(seed)
        x, self.direction = self.rng.normal(size=(2, *SHAPE))
        self.leaf = ta.tensor(x, requires_grad=True)
        shadow = x + 1j * STEP * self.direction
        self.pairs = [(self.leaf * 1, shadow * 1), (ta.zeros(SHAPE), np.zeros(SHAPE, complex))]
        self.loss = (self.leaf.sum(), shadow.sum())
        self.scratch = np.zeros(())  # a NumPy buffer that the program keeps overwriting

    def pick(self, number):
        return self.pairs[number % len(self.pairs)]

    def keep(self, ours, theirs):
        # A tensor that is no view counts as C-ordered, so NumPy's new arrays are made so too.
        is_view = any(np.may_share_memory(theirs, other) for _, other in self.pairs)
        if np.ndim(theirs):
            self.pairs.append((ours, theirs if is_view else np.ascontiguousarray(theirs)))

    def key(self, data, shape):
        kinds = [
            hnp.basic_indices(shape, allow_newaxis=True),
            hnp.arrays(bool, shape[:1]),
            hnp.arrays(bool, shape),
        ]
        if all(shape):
            kinds.append(
                hnp.integer_array_indices(
                    shape, result_shape=hnp.array_shapes(max_dims=2, max_side=3)
                )
            )
            kinds.append(st.lists(st.integers(-shape[0], shape[0] - 1), min_size=1, max_size=4))
        return data.draw(st.one_of(kinds))

    def operand(self, number, shape):
        """Return a value of `shape`: a view of some array if one fits, so that writes overlap."""
        fitting = [pair for pair in self.pairs if pair[1].shape == shape]
        if fitting:
            return fitting[number % len(fitting)]
        ours, theirs = self.pick(number)
        if not theirs.size:
            return 1.5, 1.5
        places = self.rng.integers(theirs.size, size=shape)
        return ours.ravel()[places], theirs.ravel()[places]

    @rule(number=picks, data=st.data())
    def index(self, number, data):
        ours, theirs = self.pick(number)
        key = self.key(data, theirs.shape)
        self.keep(ours[key], theirs[key])

    @rule(
        number=picks,
        how=st.sampled_from(
            [np.transpose, np.ravel, np.flip, np.copy, lambda a: a.reshape(1, a.size)]
        ),
    )
    def rearrange(self, number, how):
        self.keep(*map(how, self.pick(number)))

    @rule(
        first=picks,
        second=picks,
        how=st.sampled_from([np.add, np.multiply, lambda a, b: np.sin(a) - b]),
    )
    def compute(self, first, second, how):
        ours, theirs = self.pick(first)
        other = self.operand(second, theirs.shape)
        self.keep(how(ours, other[0]), how(theirs, other[1]))

    @rule(
        first=picks,
        second=picks,
        data=st.data(),
        how=st.sampled_from(["=", "+=", "*=", "at", "out"]),
    )
    def write(self, first, second, data, how):
        target = self.pick(first)
        key = self.key(data, target[1].shape) if how != "out" else ...
        for array, value in zip(target, self.operand(second, np.shape(target[1][key]))):
            if how == "=":
                # NumPy leaves open what an overlapping write through a mask or index array reads.
                array[key] = np.copy(value) if isinstance(value, np.ndarray) else value
            elif how == "+=":
                array[key] += value
            elif how == "*=":
                array[key] *= np.cos(value)
            elif how == "at":
                np.add.at(array, key, np.copy(value) if isinstance(value, np.ndarray) else value)
            else:
                np.subtract(value, array, out=array)

    @rule(number=picks)
    def use(self, number):
        self.scratch[...] = self.rng.normal()
        parts = [(np.sin(array) * self.scratch).sum() for array in self.pick(number)]
        self.loss = tuple(total + part for total, part in zip(self.loss, parts))

    @rule(number=picks)
    def forget(self, number):
        if len(self.pairs) > 2:
            del self.pairs[number % len(self.pairs)]

    @invariant()
    def values_are_numpys(self):
        for ours, theirs in self.pairs:
            np.testing.assert_allclose(ours.numpy(), theirs.real, 1e-9, 1e-12, strict=True)

    def teardown(self):
        if hasattr(self, "pairs"):
            for number in range(len(self.pairs)):
                self.use(number)
            ours, theirs = self.loss
            ours.backward()
            slope = np.vdot(self.leaf.grad.numpy(), self.direction)
            assert slope == pytest.approx(theirs.imag / STEP, rel=1e-8, abs=1e-9)


def test_values_and_gradients_are_numpys(device, poisoned_pool):
    options = settings(
        max_examples=150 if device == "cpu" else 15,
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Program, settings=options)
