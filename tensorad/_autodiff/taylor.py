"""Taylor mode: each value carries the coefficients of its power series in t.

A linear op acts on each coefficient, a product is a Cauchy product, and a quotient solves one. Any
other op needs nothing but its forward rule, because y' = rule(x', x, y) holds for whole series:
coefficient k of y follows from coefficient k - 1 of the right side, which needs only coefficients
of y that are already known. So the rule runs once, on series that are extended in step with y.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import count
from math import factorial
from typing import Any, NamedTuple

from tensorad._autodiff.arguments import Inputs, check_callable
from tensorad._autodiff.forward import Rule, carry, own
from tensorad._core.level import Level
from tensorad._core.node import Node
from tensorad._core.op import OPS, OUTPUT, Op
from tensorad._core.tensor import Tensor, lowered, snapshot
from tensorad._core.tree import unflatten
from tensorad._ops.families import filled, total
from tensorad._ops.pointwise import Elementwise, cast, scale, spread_over

Term = Tensor | None
Steps = Iterator[Sequence[Term]]
"""Gives the next coefficient of each result of an op."""

_PLAIN_POWERS = range(2, 9)  # cheaper as products than through their rule


class _Pending(NamedTuple):
    """An op inside a rule. Series are known by the ids of their lists of terms."""

    extend: Callable[[], None]
    reads: list[int]
    makes: list[int]


class Series(NamedTuple):
    """The mark of a value."""

    terms: list[Term]
    """The coefficients of t, t**2 and so on, as far as they are known. None is zero."""

    pending: list[_Pending] | None = None
    """Inside a rule, what extends each of that rule's series by one term, in order."""


class Taylor(Level):
    """Marks each value with its series, up to `order`."""

    def __init__(self, order: int) -> None:
        super().__init__()
        self._order = order

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[Any]:
        given: list[Series | None] = list(map(self.mark_of, operands))
        if op.name == "power" and type(n := operands[1]) in (int, float) and n in _PLAIN_POWERS:
            base = self.mark(lowered(operands[0], self), given[0])
            return [self.mark_of(reduce(operator.mul, [base] * int(n)))]

        rule = Rule(self, op, operands, params, results)
        pending = next((s.pending for s in given if s and s.pending is not None), None)
        terms = [series and series.terms for series in given]
        made = [Series([], pending) for _ in results]
        if op.overwrites and pending is None and terms[0] is not None:
            terms[0] = list(map(own, terms[0]))
            self.unmark(operands[0])
        del given
        if not rule.varying:
            steps = _linear(rule, terms, is_shared=pending is not None)
        elif op.bilinear:
            steps = _product(rule, *terms)
        elif op.name == "divide":
            steps = _quotient(rule, terms[0], terms[1], made[0].terms)
        else:
            steps = self._by_rule(rule, terms, [series.terms for series in made])

        def extend() -> None:
            for series, term in zip(made, next(steps)):
                series.terms.append(term)

        if pending is not None:
            pending.append(_Pending(extend, list(map(id, terms)), [id(s.terms) for s in made]))
            return [s if r.dtype.kind in "fc" else None for s, r in zip(made, results)]
        for _ in range(self._order):
            extend()
        return [series if any(t is not None for t in series.terms) else None for series in made]

    def _by_rule(self, rule: Rule, given: list[Any], made: list[list[Term]]) -> Steps:
        pending: list[_Pending] = []
        rates = [None if terms is None else Series([], pending) for terms in given]
        tangents = [
            rate and self.mark(_first_term(terms, spec, rule.node), rate)
            for rate, terms, spec in zip(rates, given, rule.node.inputs)
        ]
        marks = [
            [None if t is None else Series(t, pending) for t in group] for group in (given, made)
        ]
        try:
            pushed = rule.push(tangents, rule.marked(self, *marks))
            yield [lowered(result, self) for result in pushed]
            slopes = list(map(self.mark_of, pushed))
            pending[:] = _needed(pending, slopes)
            for k in count(2):
                for rate, terms in zip(rates, given):
                    if rate is not None:
                        rate.terms.append(_times(terms[k - 1], k))
                for step in pending:
                    step.extend()
                yield [slope and _times(slope.terms[k - 2], 1 / k) for slope in slopes]
        finally:
            pending.clear()  # its entries refer back to it


def _needed(steps: list[_Pending], results: list[Series | None]) -> list[_Pending]:
    """Return the steps that lead to `results`. A user's rule also computes the value."""
    wanted, kept = {id(series.terms) for series in results if series}, []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.makes):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _first_term(terms: list[Term], spec: Any, node: Node) -> Tensor:
    if terms[0] is not None:
        return snapshot(terms[0])
    return filled(0, spec.shape, Node(node.op, (), {}, spec.shape, spec.dtype, node.backend))


def _times(term: Term, factor: float) -> Term:
    return term if term is None or factor == 1 else term * factor


def _linear(rule: Rule, given: list[Any], is_shared: bool) -> Steps:
    for k in count():
        tangents = [terms and terms[k] for terms in given]
        if rule.node.op.overwrites and is_shared:
            tangents[0] = own(tangents[0])
        yield rule.push(tangents)


def _convolved(times: Callable[..., Tensor], left: Sequence[Term], right: Sequence[Term]) -> Term:
    """Return the sum of the products of `left` with `right` reversed."""
    pairs = zip(left, reversed(right))
    return total(*[times(a, b) for a, b in pairs if a is not None and b is not None])


def _product(rule: Rule, left: Any, right: Any) -> Steps:
    op, params = rule.node.op, rule.node.params
    is_elementwise = isinstance(op, Elementwise)
    times = scale if is_elementwise else lambda a, b: op(a, b, **params)
    for k in count(1):
        a, b = [rule.saved[0], *left[:k]], [rule.saved[1], *right[:k]]
        if is_elementwise and left is right:  # a square has each product twice
            half = (k + 1) // 2
            middle = None if k % 2 else _convolved(times, [a[half]], [a[half]])
            yield [total(_times(_convolved(times, a[:half], a[-half:]), 2), middle)]
        else:
            yield [_convolved(times, a, b)]


def _quotient(rule: Rule, top: Any, bottom: Any, made: list[Term]) -> Steps:
    reciprocal = 1 / cast(rule.saved[1], rule.node.dtype)
    for k in count(1):
        known = _convolved(scale, [rule.saved[OUTPUT], *made], bottom[:k])
        rest = total(top and top[k - 1], None if known is None else OPS["negative"](known))
        yield [None if rest is None else spread_over(scale(rest, reciprocal), rule.node)]


def derivatives(f: Callable[..., Any], x: Any, order: int, direction: Any = None) -> list[Any]:
    """Return `[f(x), f'(x), ..., f^(order)(x)]` along `direction`, by Taylor mode.

    Entry k is the k-th derivative of `f(x + t * direction)` in t, at 0. The cost is a polynomial
    in the order, about its square for most functions, where nested `jvp` calls double it each time.

    Parameters
    ----------
    f : callable
        A function of one argument. Both that and its result may be containers.
    x : array_like or container
        Where to expand.
    order : int
        The highest derivative.
    direction : optional
        Like `x`. By default all ones, which gives the derivatives at each point if `f` treats
        the points in `x` separately.

    Examples
    --------
    >>> ta.derivatives(lambda x: x**3, 2.0, 3)
    [tensor(8.), tensor(12.), tensor(12.), tensor(6.)]
    """
    name = "derivatives"
    check_callable(name, f)
    if not hasattr(order, "__index__"):
        raise TypeError(f"{name}: order is {order!r}, expected an integer.")
    if (order := operator.index(order)) < 0:
        raise ValueError(f"{name}: order is {order}, but must not be negative.")
    inputs = Inputs(name, {"x": x})
    if direction is None:
        firsts = [filled(1, tensor.shape, tensor) for tensor in inputs.tensors]
    else:
        firsts = inputs.directions(name, {"direction": direction})
    marks = [Series([first, *[None] * (order - 1)]) if order else None for first in firsts]
    carried = carry(name, Taylor(order), f, inputs, marks)
    return [unflatten(carried.structure, carried.values)] + [
        carried.tree([s and _times_factorial(s.terms[k - 1], k) for s in carried.marks])
        for k in range(1, order + 1)
    ]


def _times_factorial(term: Term, k: int) -> Term:
    """Multiply by k!, in steps if the dtype cannot hold that."""
    if term is None or k < 9:
        return _times(term, factorial(k))
    return reduce(_times, range(9, k + 1), _times_factorial(term, 8))
