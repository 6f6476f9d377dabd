"""Functions with a derivative rule of the user's own.

The function runs on arguments that have no derivative, so its ops are compiled and batched as
usual. Its results then pass through one `Attach` op, whose derivative is the rule. A rule for one
mode serves the other too, by transposition.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any, NoReturn

from tensorad._autodiff.arguments import check_callable, conformed, shielded
from tensorad._autodiff.attach import Rules, attach, transposed
from tensorad._autodiff.graph import spec_of
from tensorad._autodiff.holder import Holder, as_tensors, has_derivative, stopped, tensors_of
from tensorad._core.mode import no_grad
from tensorad._core.protocols import would_lose_derivative
from tensorad._core.registry import LIBRARY_STATE
from tensorad._core.tensor import Tensor
from tensorad._core.tree import paths
from tensorad._ops.families import filled


def _pair(name: str, what: str, returned: Any, form: str) -> tuple[Any, Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError(f"{name}: {what} returned a {type(returned).__name__}, expected {form}.")
    return returned[0], returned[1]


def draws_so_far() -> list[int]:
    """Return something that changes with each draw from the library's random state."""
    return [state._version for state in LIBRARY_STATE]


def refuse_second_draw(name: str) -> NoReturn:
    """Raise because a function that draws random numbers would have to be run again."""
    raise RuntimeError(
        f"{name}: a higher derivative runs the function again, which would draw other random "
        "numbers. Draw them outside, and pass them as an argument."
    )


class Custom:
    """A function whose derivative comes from `defvjp`, from `defjvp` or from both."""

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        check_callable(type(self).__name__, fun)
        self.__name__ = getattr(fun, "__name__", type(fun).__name__)
        self.__qualname__ = getattr(fun, "__qualname__", self.__name__)
        self.__doc__, self.__module__ = fun.__doc__, getattr(fun, "__module__", __name__)
        self._fun, self._nondiff = fun, tuple(map(operator.index, nondiff_argnums))
        self._fwd: Any = None
        self._bwd: Any = None
        self._jvp: Any = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._fun

    @property
    def _name(self) -> str:
        return f"{type(self).__name__} {self.__name__}"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{self._name}>"

    def __reduce__(self) -> str:
        """Pickle by name and copy by reference, as for a function."""
        return self.__qualname__

    def _define_vjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        check_callable("defvjp", fwd)
        check_callable("defvjp", bwd)
        self._fwd, self._bwd = fwd, bwd

    def _define_jvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        check_callable("defjvp", rule)
        self._jvp = rule
        return rule

    def _evaluate(self, *args: Any) -> Any:
        return self._fun(*args)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = _positional(self._name, self._fun, args, kwargs)
        if not has_derivative(args):
            return self._evaluate(*map(shielded, args))
        return _Call(self, args).result


def _positional(
    name: str, fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Return all the arguments by position, defaults too, since that is how rules take them."""
    if not kwargs and not getattr(fun, "__defaults__", None):
        return args
    try:
        bound = inspect.signature(fun).bind(*args, **kwargs)
    except ValueError:  # it has no signature
        raise TypeError(f"{name}: takes positional arguments only.") from None
    bound.apply_defaults()
    if not bound.kwargs.keys().isdisjoint(kwargs):
        raise TypeError(
            f"{name}: its rules take arguments by position, so none may be keyword-only."
        )
    return bound.args


class _Call:
    """One call through which a derivative is taken. `result` carries its rules."""

    def __init__(self, function: Custom, args: tuple[Any, ...]) -> None:
        self._name = name = function._name
        self._fwd, self._bwd, self._jvp = function._fwd, function._bwd, function._jvp
        if any(not -len(args) <= at < len(args) for at in function._nondiff):
            raise TypeError(f"{name}: nondiff_argnums does not fit {len(args)} argument(s).")
        fixed = sorted({at % len(args) for at in function._nondiff})
        self._fixed = {at: shielded(args[at]) for at in fixed}
        if any(would_lose_derivative(t) for t in tensors_of(list(self._fixed.values()))):
            raise TypeError(
                f"{name}: an argument in nondiff_argnums is being differentiated. Take it out of "
                "nondiff_argnums, or pass ta.stop_gradient of it."
            )
        varied = tuple([value for at, value in enumerate(args) if at not in fixed])
        varied = as_tensors(name, varied, tensors_of(args))
        self._arguments, arguments = Holder(varied), tensors_of(varied)

        draws, given = draws_so_far(), self._merged(stopped(varied))
        output, residuals = (
            self._forward(given) if self._fwd else (function._evaluate(*given), None)
        )
        output = as_tensors(name, output, arguments)
        self._draws = draws != draws_so_far()
        if any(map(would_lose_derivative, tensors_of((output, residuals)))):
            raise TypeError(
                f"{name}: it captures a tensor that is being differentiated, which its rule cannot "
                "account for. Pass that tensor as an argument, or capture ta.stop_gradient of it."
            )
        self._output, self._residuals = Holder(output), Holder(residuals)
        self._specs = list(map(spec_of, tensors_of(output)))
        # A residual such as a closure may hide tensors, which `vmap` cannot batch.
        self._hides = any(map(callable, self._residuals.others)) and any(
            argument._batch() for argument in arguments
        )
        rules = Rules(self._pull, self._push)
        made = attach(name, rules, tensors_of(stopped(output)), arguments, tensors_of(residuals))
        self._made: list[Tensor] = made

    @property
    def result(self) -> Any:
        """Give the result, once. The rules must not hold it, or its node would hold itself."""
        made, self._made = self._made, []
        return self._output.tree(made)

    def _merged(self, varied: Sequence[Any]) -> list[Any]:
        args = list(varied)
        for at, value in self._fixed.items():
            args.insert(at, value)
        return args

    def _forward(self, args: Sequence[Any]) -> tuple[Any, Any]:
        return _pair(self._name, "fwd", self._fwd(*args), "(result, residuals)")

    def _residuals_for(self, arguments: list[Tensor], residuals: list[Tensor]) -> Any:
        """Return the residuals: made again if their own derivatives are needed."""
        if not self._hides and not any(map(would_lose_derivative, arguments)):
            return self._residuals.tree(residuals)
        if self._draws:
            refuse_second_draw(self._name)
        return self._forward(self._merged(self._arguments.tree(arguments)))[1]

    def _by_bwd(self, arguments: list[Tensor], residuals: Any, seeds: list[Tensor]) -> list[Any]:
        returned = self._bwd(*self._fixed.values(), residuals, self._output.derivative(seeds))
        structure: Any = self._arguments.structure
        if not isinstance(returned, tuple | list) or len(returned) != len(structure[2]):
            got = f"{len(returned)} values" if isinstance(returned, tuple | list) else "no tuple"
            raise TypeError(
                f"{self._name}: bwd returned {got}, but must return a tuple of "
                f"{len(structure[2])}: a cotangent, or None, for each argument."
            )
        models, parts = iter(self._arguments.leaves(arguments)), []
        numbers = [n for n in range(len(returned) + len(self._fixed)) if n not in self._fixed]
        for number, tree, shape in zip(numbers, returned, structure[2]):
            of, own = f"argument {number}", [next(models) for _ in paths(shape, "")]
            parts += conformed(self._name, f"bwd's cotangent for {of}", tree, of, shape, own)
        return self._arguments.pick(parts)

    def _by_jvp(self, arguments: list[Tensor], seeds: list[Tensor]) -> list[Any]:
        primals, tangents = self._arguments.tree(arguments), self._arguments.derivative(seeds)
        returned = self._jvp(*self._fixed.values(), primals, tangents)
        _, tangent = _pair(self._name, "the jvp rule", returned, "(result, tangent)")
        models = self._output.leaves([filled(0, spec.shape, spec) for spec in self._specs])
        label, structure = "the jvp rule's tangent", self._output.structure
        return self._output.pick(
            conformed(self._name, label, tangent, "the result", structure, models)
        )

    def _refuse_if_no_rule(self) -> None:
        if self._bwd is None and self._jvp is None:
            raise TypeError(
                f"{self._name}: a derivative is taken through it, but it has no rule. Give it one "
                "with .defvjp or .defjvp, or wrap it in ta.skip."
            )

    def _pull(self, arguments: list[Tensor], residuals: list[Tensor], seeds: list[Tensor]) -> Any:
        self._refuse_if_no_rule()
        if self._bwd is not None:
            return self._by_bwd(arguments, self._residuals_for(arguments, residuals), seeds)
        rule, remedy = partial(self._by_jvp, arguments), "Reverse mode needs a rule from defvjp."
        return transposed(self._name, rule, list(map(spec_of, arguments)), seeds, remedy)

    def _push(self, arguments: list[Tensor], residuals: list[Tensor], seeds: list[Tensor]) -> Any:
        self._refuse_if_no_rule()
        if self._jvp is not None:
            return self._by_jvp(arguments, seeds)
        rule = partial(self._by_bwd, arguments, self._residuals_for(arguments, residuals))
        remedy = "Forward mode needs a rule from defjvp."
        return transposed(self._name, rule, self._specs, seeds, remedy)


class custom_vjp(Custom):
    """Give a function a reverse-mode rule of your own, with `defvjp`, as in JAX.

    Forward mode uses the transpose of `bwd`. Higher derivatives differentiate `fwd` and `bwd`.

    Parameters
    ----------
    fun : callable
        It must take as an argument every tensor that is being differentiated.
    nondiff_argnums : sequence of int
        Arguments that have no cotangent. `bwd` gets them first.

    Examples
    --------
    >>> @ta.custom_vjp
    ... def clipped(x):
    ...     return x
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (ta.clip(g, -1, 1),))
    >>> ta.grad(lambda x: 5 * clipped(x))(2.0)
    tensor(1.)
    """

    __module__ = "tensorad"

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Set the rule.

        `fwd(*args)` returns `(result, residuals)`. `bwd(residuals, cotangent)` returns a tuple with
        the cotangent of each argument, or None for zero.
        """
        self._define_vjp(fwd, bwd)


class custom_jvp(Custom):
    """Give a function a forward-mode rule of your own, with `defjvp`, as in JAX.

    Reverse mode uses its transpose, and higher derivatives differentiate it.

    Parameters
    ----------
    fun : callable
        It must take as an argument every tensor that is being differentiated.
    nondiff_argnums : sequence of int
        Arguments that have no tangent. The rule gets them first.

    Examples
    --------
    >>> @ta.custom_jvp
    ... def softplus(x):
    ...     return ta.log1p(ta.exp(x))
    >>> @softplus.defjvp
    ... def _(primals, tangents):
    ...     return softplus(*primals), tangents[0] / (1 + ta.exp(-primals[0]))
    >>> ta.grad(softplus)(0.0)
    tensor(0.5)
    """

    __module__ = "tensorad"

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Set the rule, and return it.

        `rule(primals, tangents)` returns `(result, tangent)`, and is linear in the tangents.
        """
        return self._define_jvp(rule)


def skip(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function like `f` through which no derivative flows.

    It is still batched by `vmap`, and computed afresh when a compiled function replays.

    Examples
    --------
    >>> norm = ta.skip(lambda x: abs(x).max())
    >>> ta.grad(lambda x: (x / norm(x)).sum())(np.array([1.0, 4.0]))
    tensor([0.25, 0.25])
    """
    check_callable("skip", f)

    @functools.wraps(f, updated=())
    def skipped(*args: Any, **kwargs: Any) -> Any:
        with no_grad():
            return stopped(f(*args, **kwargs))

    return skipped
