"""Higher derivatives of what a user's function computed on arguments that had no derivative.

A first derivative uses the values from the call, and never runs the function again. Only if those
values are differentiated in their turn is it run once more, and it must then give them again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from tensorad._autodiff.arguments import Inputs
from tensorad._autodiff.attach import Rules, attach
from tensorad._autodiff.forward import Tangents, carry
from tensorad._autodiff.graph import Graph
from tensorad._autodiff.holder import has_derivative, stopped
from tensorad._core.mode import Reader, current_mode, switch
from tensorad._core.protocols import whole_batch
from tensorad._core.tensor import Tensor
from tensorad._ops.elementwise import where

Values = Sequence[Tensor | None]


def is_same(old: Tensor, new: Tensor) -> bool:
    """Compare the arrays themselves. Python state is guarded, so a replay need not compare."""
    if old.shape != new.shape:
        return False
    with switch(grad=False):  # each is then batched wherever either is
        pair = [whole_batch(where(flag, old, new)) for flag in (True, False)]
    a, b = (x._backend.to_host(x._array) for x in pair)
    if a.dtype.kind not in "fc":
        return bool((a == b).all())
    margin = float(np.finfo(a.dtype).eps) ** 0.5
    size = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, margin, margin * size / 100, equal_nan=True)


def check_same(name: str, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    """Raise unless a second run has given what the first did."""
    if len(old) != len(new) or not all(map(is_same, old, new)):
        raise _changed(name)


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name}: this derivative has to run it again, but it reads or gives other values than "
        "before. Pass what changes, such as a loop's variable or random draws, as an argument."
    )


class Captured:
    """The numbers that some functions capture. A change need not show in what they give, at 0."""

    def __init__(self, *functions: Any) -> None:
        self._functions = [f for f in functions if isinstance(f, FunctionType)]
        self._numbers = self._now()

    def _now(self) -> list[str]:
        values = []
        for f in self._functions:
            values += [f.__globals__.get(name) for name in f.__code__.co_names]
            for cell in f.__closure__ or ():
                with suppress(ValueError):  # it is not assigned
                    values.append(cell.cell_contents)
        return [repr(value) for value in values if isinstance(value, int | float | np.number)]

    def check(self, name: str) -> None:
        """Raise if one of them has changed."""
        if self._now() != self._numbers:
            raise _changed(name)


def with_derivative(
    name: str, values: Values, arguments: list[Tensor], again: Callable[[list[Tensor]], Values]
) -> list[Any]:
    """Return `values`, which `again(arguments)` gave, with their derivative in the arguments."""
    floating = [at for at, argument in enumerate(arguments) if argument.dtype.kind in "fc"]

    def checked(given: list[Tensor], old: list[Tensor]) -> tuple[Callable[..., Any], Inputs]:
        def run(varied: list[Tensor]) -> list[Tensor]:
            changed = dict(zip(floating, varied))
            new = again([changed.get(*pair) for pair in enumerate(given)])
            check_same(name, old, found := [value for value in new if value is not None])
            return found

        return run, Inputs(name, {"argument": [given[at] for at in floating]}, "fc")

    def pull(given: list[Tensor], old: list[Tensor], seeds: list[Tensor]) -> Values:
        graph = Graph(name, *checked(given, old), kinds="fciub")
        parts = dict(zip(floating, graph.pull(seeds, is_last=True)))
        return [parts.get(at) for at in range(len(given))]

    def push(given: list[Tensor], old: list[Tensor], seeds: list[Tensor]) -> Values:
        tangents = [seeds[at] for at in floating]
        return carry(name, Tangents(), *checked(given, old), tangents, kinds="fciub").marks

    return _attached(name, Rules(pull, push), values, arguments)


def without_derivative(name: str, values: Values, sources: list[Tensor], why: str) -> list[Any]:
    """Return `values`, which depend on `sources`, such that differentiating them raises."""

    def refuse(*given: Any) -> NoReturn:
        raise TypeError(
            f"{name}: its rule uses {why}, so it has no higher derivative. Write the rule in "
            "tensor ops, and in primitives that have rules of their own."
        )

    return _attached(name, Rules(refuse, refuse), values, sources)


def _attached(name: str, rules: Rules, values: Values, arguments: list[Tensor]) -> list[Any]:
    if not has_derivative(arguments):
        return list(values)
    places = [at for at, value in enumerate(values) if value is not None]
    constants = stopped([values[at] for at in places])
    made = dict(zip(places, attach(name, rules, constants, arguments, constants)))
    return [made.get(at) for at in range(len(values))]


class _Exits(Reader):
    def __init__(self, found: list[str], only_derivatives: bool) -> None:
        self._found, self._only_derivatives = found, only_derivatives

    def read(self, *op: Any) -> None:
        pass

    def escaped(self, tensor: Tensor, how: str) -> None:
        if tensor._has_derivative() if self._only_derivatives else tensor.dtype.kind in "fc":
            self._found.append(how)


@contextmanager
def exits(only_derivatives: bool) -> Iterator[list[str]]:
    """List the calls in a block, such as `numpy()`, that take a value out of a tensor."""
    found: list[str] = []
    with switch(readers=(*current_mode().readers, _Exits(found, only_derivatives))):
        yield found
