"""One differentiated call of a function that has a rule of the user's own.

The function runs on arguments that have no derivative, so its ops are compiled and batched as
usual. Its results then pass through one `Attach` op, whose derivative is the rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import conformed, is_array_like
from tensorad._autodiff.attach import Rules, attach
from tensorad._autodiff.graph import spec_of
from tensorad._autodiff.holder import Holder, as_tensors, has_derivative, stopped, tensors_of
from tensorad._autodiff.rerun import (
    Captured,
    check_same,
    exits,
    with_derivative,
    without_derivative,
)
from tensorad._autodiff.transpose import NotTransposable, Transpose, probe
from tensorad._core.protocols import would_lose_derivative
from tensorad._core.tensor import Tensor
from tensorad._core.tree import paths
from tensorad._ops.families import filled


def _pair(name: str, what: str, returned: Any, form: str) -> tuple[Any, Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError(f"{name}: {what} returned a {type(returned).__name__}, expected {form}.")
    return returned[0], returned[1]


def free_of_captures(name: str, result: Any) -> Any:
    """Return what a function gave for arguments with no derivative, unless it has one."""
    if has_derivative(result) and any(map(would_lose_derivative, tensors_of(result))):
        raise TypeError(
            f"{name}: it captures a tensor that is being differentiated, which its rule cannot "
            "account for. Pass that tensor as an argument, or capture ta.stop_gradient of it."
        )
    return result


def _is_in_graph(tensor: Tensor) -> bool:
    """Whether a backward pass may come for the value, or for a batch that it stands for."""
    while tensor._node is None and (level := tensor._batch()):
        tensor = level.mark_of(tensor)
    return tensor._node is not None


class Call:
    """One call through which a derivative is taken. `result` carries its rules.

    `fwd`, or a jvp rule that is to be transposed, runs now, since what it reads may change.
    """

    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        self._name = name = function._name
        self._fwd, self._bwd, self._jvp = function._fwd, function._bwd, function._jvp
        if any(not -len(args) <= at < len(args) for at in function._nondiff):
            raise TypeError(f"{name}: nondiff_argnums does not fit {len(args)} argument(s).")
        self._fixed = fixed = sorted({at % len(args) for at in function._nondiff})
        self._varied = [at for at in range(len(args)) if at not in fixed]
        if any(map(would_lose_derivative, tensors_of([args[at] for at in fixed]))):
            raise TypeError(
                f"{name}: an argument in nondiff_argnums is being differentiated. Take it out of "
                "nondiff_argnums, or pass ta.stop_gradient of it."
            )
        beside = tensors_of(args)
        args = tuple(
            [x if at in fixed else as_tensors(name, x, beside) for at, x in enumerate(args)]
        )
        self._arguments, arguments = Holder(args), tensors_of(args)
        constants = stopped(arguments)

        self._exits: list[str] = []
        self._captured = Captured()
        if self._fwd is None:
            output, residuals = function._evaluate(*self._arguments.tree(constants)), None
        else:
            with exits(only_derivatives=False) as self._exits:
                output, residuals = self._forward(constants)
        output = as_tensors(name, free_of_captures(name, (output, residuals))[0], arguments)
        self._output, self._residuals = Holder(output), Holder(residuals)
        results, kept = stopped(tensors_of(output)), tensors_of(residuals)
        self._specs = list(map(spec_of, results))
        self._is_batched = any(argument._batch() for argument in arguments)
        self._hides = any(map(_may_hold_tensors, self._residuals.others))
        if not (self._hides or any(map(is_array_like, self._residuals.others))):
            self._exits = []  # nothing that it took out of a tensor reaches `bwd`
        self._transpose: Transpose | None = None
        is_probed = not self._bwd and bool(self._jvp) and any(map(_is_in_graph, arguments))
        if self._hides:
            kept += results
        elif is_probed:
            try:
                transpose = self._transposed_jvp(constants)
                self._transpose, kept = None if self._is_batched else transpose, transpose.results
            except NotTransposable:  # it is an error only if a backward pass does come
                kept = self._probed(constants)
            free_of_captures(name, kept)
        rules = Rules(self._pull, self._push, is_reverse_only=self._jvp is None)
        self._checks = False  # whether the jvp rule, if it runs now, may have changed
        self._made = attach(name, rules, results, arguments, kept)
        self._checks = is_probed
        self._captured = Captured(function._fun, self._fwd or self._jvp)

    @property
    def result(self) -> Any:
        """Give the result, once. The rules must not hold it, or its node would hold itself."""
        made, self._made = self._made, []
        return self._output.tree(made)

    def _apart(self, tree: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """Return the entries for the arguments that have no derivative, and for the others."""
        return [tree[at] for at in self._fixed], tuple([tree[at] for at in self._varied])

    def _forward(self, arguments: list[Tensor]) -> tuple[Any, Any]:
        self._captured.check(self._name)
        returned = self._fwd(*self._arguments.tree(arguments))
        return _pair(self._name, "fwd", returned, "(result, residuals)")

    def _residuals_again(self, arguments: list[Tensor]) -> list[Any]:
        with exits(only_derivatives=True) as found:
            residuals = tensors_of(self._forward(arguments)[1])
        return (
            without_derivative(self._name, residuals, arguments, found[0]) if found else residuals
        )

    def _residuals_for(self, arguments: list[Tensor], kept: list[Tensor]) -> Any:
        """Return the residuals, with any derivative that they have in the arguments."""
        if not self._hides:
            kept = with_derivative(self._name, kept, arguments, self._residuals_again)
        elif self._is_batched or has_derivative(arguments):
            with exits(only_derivatives=True) as found:
                output, residuals = self._forward(arguments)
            self._exits = self._exits or found
            results = tensors_of(as_tensors(self._name, output, arguments))
            check_same(self._name, kept, tensors_of(residuals) + results)
            return residuals
        return self._residuals.tree(kept)

    def _by_bwd(self, arguments: list[Tensor], residuals: Any, seeds: list[Tensor]) -> list[Any]:
        fixed, _ = self._apart(self._arguments.tree(arguments))
        with exits(only_derivatives=True) as found:
            returned = self._bwd(*fixed, residuals, self._output.derivative(seeds))
        if not isinstance(returned, tuple | list) or len(returned) != len(self._varied):
            got = f"{len(returned)} values" if isinstance(returned, tuple | list) else "no tuple"
            raise TypeError(
                f"{self._name}: bwd returned {got}, but must return a tuple of "
                f"{len(self._varied)}: a cotangent, or None, for each argument."
            )
        structure: Any = self._arguments.structure
        models, given, parts = iter(self._arguments.leaves(arguments)), iter(returned), []
        for number, shape in enumerate(structure[2]):
            of, own = f"argument {number}", [next(models) for _ in paths(shape, "")]
            if number in self._fixed:
                parts += [None] * len(own)
            else:
                parts += conformed(
                    self._name, f"bwd's cotangent for {of}", next(given), of, shape, own
                )
        parts = self._arguments.pick(parts)
        if found := found + self._exits:
            return without_derivative(self._name, parts, arguments + seeds, found[0])
        return parts

    def _by_jvp(self, arguments: list[Tensor], seeds: list[Tensor]) -> list[Any]:
        self._captured.check(self._name)
        fixed, primals = self._apart(self._arguments.tree(arguments))
        with exits(only_derivatives=True) as found:
            returned = self._jvp(*fixed, primals, self._apart(self._arguments.derivative(seeds))[1])
        _, tangent = _pair(self._name, "the jvp rule", returned, "(result, tangent)")
        models = self._output.leaves([filled(0, spec.shape, spec) for spec in self._specs])
        label, structure = "the jvp rule's tangent", self._output.structure
        parts = conformed(self._name, label, tangent, "the result", structure, models)
        parts = self._output.pick(parts)
        return (
            without_derivative(self._name, parts, arguments + seeds, found[0]) if found else parts
        )

    def _transposed_jvp(self, arguments: list[Tensor]) -> Transpose:
        remedy = "Reverse mode needs a rule from defvjp."
        specs = list(map(spec_of, arguments))
        return Transpose(self._name, partial(self._by_jvp, arguments), specs, remedy)

    def _probed(self, arguments: list[Tensor]) -> list[Tensor]:
        """Return what the jvp rule gives for fixed seeds, to tell whether it has changed."""
        tangents = self._by_jvp(stopped(arguments), [probe(spec_of(x)) for x in arguments])
        return [tangent for tangent in tangents if tangent is not None]

    def _refuse_if_no_rule(self) -> None:
        if self._bwd is None and self._jvp is None:
            raise TypeError(
                f"{self._name}: a derivative is taken through it, but it has no rule. Give it one "
                "with .defvjp or .defjvp."
            )

    def _pull(self, arguments: list[Tensor], kept: list[Tensor], seeds: list[Tensor]) -> Any:
        self._refuse_if_no_rule()
        if self._bwd is not None:
            return self._by_bwd(arguments, self._residuals_for(arguments, kept), seeds)
        count = len(arguments)

        def again(given: list[Tensor]) -> list[Any]:
            transpose = self._transposed_jvp(given[:count])
            return [*transpose(given[count:]), *transpose.results]

        if self._transpose is None:  # its own was of the examples of a vmap, which has ended
            values = again(arguments + seeds)
            check_same(self._name, kept, values[count:])
        else:
            values = [*self._transpose(seeds), *kept]
            if has_derivative(arguments):
                values = with_derivative(self._name, values, arguments + seeds, again)
        return values[:count]

    def _push(self, arguments: list[Tensor], kept: list[Tensor], seeds: list[Tensor]) -> Any:
        self._refuse_if_no_rule()
        if self._jvp is not None:
            if self._checks:
                check_same(self._name, kept, self._probed(arguments))
            return self._by_jvp(arguments, seeds)
        rule = partial(self._by_bwd, arguments, self._residuals_for(arguments, kept))
        return Transpose(self._name, rule, self._specs, "Forward mode needs a rule from defjvp.")(
            seeds
        )


def _may_hold_tensors(leaf: Any) -> bool:
    """Whether a residual, such as a closure, may hold tensors that cannot be taken out of it."""
    return not (is_array_like(leaf) or isinstance(leaf, str | type | np.dtype | slice | None))
