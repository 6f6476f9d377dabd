"""Random programs, as data that Hypothesis can shrink, and the interpreter that runs them.

A statement is a kind and three numbers, which choose among whatever fits at that point. It takes
its operands from a pool of values, latest first, and adds its result to the pool.
"""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import tensorad as ta
import tensorad.numpy as tnp

GRADIENTS = 3  # the first arguments are floating, and the first results are their gradients
FORMS = ("host", "jvp", "vmap", "checkpoint")  # "host" is passed NumPy arrays and a float

# These give the same bits in every executor. The others go through `Machine.rounded`.
EXACT_UNARY = [
    lambda x: -x, abs, ta.sqrt, ta.square, ta.floor, ta.sign, ta.isnan, ta.isfinite, ta.logical_not,
    ta.stop_gradient, ta.copy, ta.zeros_like, ta.ones_like, lambda x: x**2, lambda x: x**0.5,
    lambda x: 1 / x, lambda x: x * 0, lambda x: x * 1, lambda x: x + 0.5, lambda x: 3 - x,
    lambda x: x * np.inf, lambda x: x > 0, lambda x: x.astype("f4"), lambda x: x.astype("f8"),
    lambda x: x.astype(bool), lambda x: ta.clip(ta.nan_to_num(x), -9, 9).astype("i4"),
]  # fmt: skip
ROUNDED_UNARY = [ta.exp, ta.log, ta.tanh, ta.sin, ta.log1p, lambda x: x**3, lambda x: x**1.5]
EXACT_BINARY = [
    ta.add, ta.subtract, ta.multiply, ta.divide, ta.add, ta.multiply, ta.less, ta.equal,
    ta.floor_divide, ta.remainder, ta.logical_and, ta.bitwise_xor, ta.right_shift,
    lambda x, y: ta.where(x > 0, x, y),
]  # fmt: skip
ROUNDED_BINARY = [ta.maximum, ta.minimum, ta.power, ta.hypot, ta.logaddexp]  # or pick either zero
REDUCTIONS = [ta.sum, ta.sum, ta.mean, ta.max, ta.min, ta.prod, ta.argmax, ta.any, ta.cumsum]
VIEWS = [
    lambda x: x.T, lambda x: x[::-1], lambda x: x[..., ::2], lambda x: x[1:], lambda x: x[..., :1],
    lambda x: x[-1], lambda x: x[..., 0], lambda x: x[:0], lambda x: x[None],
    lambda x: x.reshape(-1), lambda x: x.reshape(x.shape[::-1]), lambda x: x.diagonal(),
    lambda x: ta.broadcast_to(x, (3, *x.shape)), lambda x: ta.broadcast_to(x[:1], x.shape),
    lambda x: ta.broadcast_to(x[..., -1:], x.shape),
]  # fmt: skip
KEYS = [
    ..., 0, -1, np.s_[1:], np.s_[::-1], np.s_[..., ::2], np.s_[..., -1], (0, -1), [0, -1, 0],
    np.s_[..., [-1, 0]],
]  # fmt: skip


def pick(options, number):
    return options[number % len(options)]


def broadcasts(one, other):
    return all(len(set(sizes) - {1}) <= 1 for sizes in zip(one[::-1], other[::-1]))


def fits(shape, target):
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))


class Machine:
    """Runs statements. `rounded` sees each result that executors may round differently."""

    def __init__(self, pool, rounded):
        self.pool, self.rounded = list(pool), rounded

    def run(self, statement):
        kind, first, second, variant = statement
        result = KINDS[kind](self, pick(self.pool[::-1], first), second, variant)
        if result is not None:
            self.pool.append(result)

    def partner(self, number, suits):
        return pick([value for value in self.pool[::-1] if suits(value)], number)

    def unary(self, x, _, variant):
        return pick(EXACT_UNARY, variant)(x)

    def function(self, x, _, variant):
        return self.rounded(pick(ROUNDED_UNARY, variant)(x))

    def binary(self, x, second, variant):
        y = self.partner(second, lambda y: broadcasts(x.shape, y.shape))
        f = pick(EXACT_BINARY + ROUNDED_BINARY, variant)
        return self.rounded(f(x, y)) if f in ROUNDED_BINARY else f(x, y)

    def reduce(self, x, second, variant):
        axis = pick([None, *range(x.ndim)], second)
        return self.rounded(pick(REDUCTIONS, variant)(x, axis=axis))

    def product(self, x, second, variant):
        def turned(y):
            return y.mT if variant % 2 and y.ndim > 1 else y

        y = self.partner(second, lambda y: y.ndim and turned(y).shape[-2:][0] == x.shape[-1])
        return self.rounded(x @ turned(y))

    def view(self, x, _, variant):
        return pick(VIEWS, variant)(x)

    def gather(self, x, second, variant):
        """The indices come from the data, and some data put them out of range."""
        index = self.partner(second, lambda y: y.dtype.kind == "i" and y.ndim < 3)
        return pick([lambda: x[index], lambda: x[..., index], lambda: x[x > 0]], variant)()

    def write(self, x, second, variant):
        key, how = pick(KEYS, variant), variant // len(KEYS) % 4
        shape = np.empty(x.shape)[key].shape
        y = self.partner(
            second, lambda y: fits(y.shape, shape) and np.can_cast(y.dtype, x.dtype, "same_kind")
        )
        if how == 0:
            x[key] += y
        elif how == 1:
            x[key] *= y
        else:
            x[key] = y

    def scatter(self, x, second, variant):
        if variant % 3 == 0:
            x[x < 0] = 2
            return
        index = self.partner(second, lambda y: y.dtype.kind == "i" and y.ndim < 3)
        if variant % 3 == 1:
            x[index] = x[index][::-1] if index.ndim else 1
        elif x.dtype.itemsize > 1:  # CuPy has no such addition
            tnp.add.at(x, index, x[0])

    def branch(self, x, _, variant):
        first = x.reshape(-1)[0]
        if variant % 2:
            return x * 2 if first > 0 else x - 1
        return x + int(ta.sign(ta.stop_gradient(first) * 1.0))  # NaN is a ValueError

    def loop(self, x, _, variant):
        y = x * 1.0
        if variant % 3 == 0:  # longer than one kernel may be
            for step in range(12):
                y = abs(y * 0.5 - x) + step
            return y
        flat = y.ravel().copy()
        for i in range(1, min(len(flat), 16)):
            if variant % 3 == 1:
                flat[i] = flat[i - 1] * 0.5 + flat[i]
            else:  # with other sizes in every turn
                flat[:i] += flat[1 : i + 1] * 0.25
        return flat.reshape(x.shape)


KINDS = {
    name: getattr(Machine, name)
    for name in ("unary", "function", "binary", "reduce", "product", "view", "gather", "write",
                 "scatter", "branch", "loop")
}  # fmt: skip
_WEIGHTS = {"binary": 5, "unary": 3, "view": 3, "write": 3, "reduce": 2, "product": 2}


class Program(NamedTuple):
    """Statements, the shape and dtype of each argument, and the seed of their values."""

    statements: list
    specs: list
    seed: int
    tolerance: float = 0.0
    """How far results may differ, as a part of their largest element. `pruned` sets it."""
    form: str = "plain"
    """One of FORMS, or "plain": tensors for arguments, and `grad` for the derivatives."""

    def arguments(self, call):
        """Return the arrays for a call. Those of later calls hold more that is awkward."""
        rng, arrays = np.random.default_rng([self.seed, call]), []
        for shape, dtype in self.specs:
            if np.dtype(dtype).kind == "f":
                awkward = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
                plain = rng.integers(-12, 13, shape) / 4
                values = np.where(rng.random(shape) < 0.1 * call, awkward, plain)
            else:
                values = rng.integers(-1 - call * call // 2, 1 + call, shape)
            arrays.append(np.asarray(values).astype(dtype))
        return [0.5 + call, *arrays] if self.form == "host" else arrays

    def function(self, rounded=lambda x: x):
        """Return a function that may write its arguments, and gives values and gradients."""
        statements, form = self.statements, self.form

        def results(arguments):
            machine = Machine(arguments, rounded)
            for statement in statements:
                machine.run(statement)
            return machine.pool[::-1][::3]  # the rest may be fused away, or overwritten

        def loss(floats, others):
            values = results([x.copy() for x in (*floats, *others)])
            total = floats[0].sum()
            for number, value in enumerate(values):
                weights = 1 + np.arange(value.size).reshape(value.shape) % 3
                total = total + (value * weights if number % 2 else value).sum()
            return total

        def derivatives(floats, others):
            if form == "jvp":
                directions = [ta.ones_like(x) * (1 + n) for n, x in enumerate(floats)]
                _, slope = ta.jvp(lambda floats: loss(floats, others), (floats,), (directions,))
                return [slope] * GRADIENTS
            if form == "vmap":
                batch = [ta.stack([x, 1 - x]) for x in floats]
                return ta.vmap(ta.grad(lambda floats: loss(floats, others)))(batch)
            return ta.grad(ta.checkpoint(loss) if form == "checkpoint" else loss)(floats, others)

        def function(*arguments):
            before = [x.copy() for x in arguments]
            values = [value.copy() for value in results(arguments)]
            return [*derivatives(before[:GRADIENTS], before[GRADIENTS:]), *values]

        def on_host(rate, first, *rest):
            first[...] *= 1 - rate / 2
            return function(ta.asarray(first) * rate, *map(ta.asarray, rest))

        return on_host if form == "host" else function

    def pruned(self):
        """Return the program without the statements that the first call could not run."""
        arrays = self.arguments(0)
        if self.form == "host":
            rate, first, *rest = arrays
            arrays = [first * (1 - rate / 2) * rate, *rest]
        machine, kept = Machine(map(ta.tensor, arrays), lambda x: x), []
        for statement in self.statements:
            try:
                with np.errstate(all="ignore"):
                    machine.run(statement)
            except (ValueError, TypeError, IndexError, ZeroDivisionError):
                continue
            if max(value.size for value in machine.pool) > 5000:
                break
            kept.append(statement)
        is_narrow = any(value.dtype in ("f2", "f4") for value in machine.pool)
        return self._replace(statements=kept, tolerance=2e-5 if is_narrow else 1e-12)


@st.composite
def programs(draw, form="plain"):
    """Draw a program that its first call can run to the end."""
    sizes = st.sampled_from([3, 4, 2, 19, 5, 3, 1, 0])
    rows, columns = draw(sizes), draw(sizes)
    shapes = st.sampled_from(
        [(rows, columns), (columns,), (rows, 1), (), (columns, columns), (2, rows, columns)]
    )
    floats = st.sampled_from(["f8", "f4", "f8"])
    specs = [((rows, columns), draw(floats))] + [(draw(shapes), draw(floats)) for _ in range(2)]
    specs.append((draw(shapes), draw(st.sampled_from(["?", "i4", "u1", "i1"]))))
    specs.append((draw(st.sampled_from([(columns,), (), (3,)])), "i8"))
    kinds = st.sampled_from([kind for kind in KINDS for _ in range(_WEIGHTS.get(kind, 1))])
    near, variant = st.sampled_from([0, 1, 0, *range(2, 12)]), st.sampled_from(range(520))
    length = draw(st.sampled_from([1, 4, 12, 24, 24, 40, 40]))
    statements = draw(st.lists(st.tuples(kinds, near, near, variant), min_size=length, max_size=40))
    if form == "vmap":  # no path, count or index may depend on the example
        statements = [s for s in statements if s[0] not in ("branch", "gather", "scatter")]
    return Program(statements, specs, draw(st.integers(0, 2**16)), form=form).pruned()
