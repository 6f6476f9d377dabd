"""The decorators that give a function a derivative rule of the user's own, or none."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from tensorad._autodiff.arguments import check_callable, shielded
from tensorad._autodiff.custom_call import Call, free_of_captures
from tensorad._autodiff.holder import has_derivative, stopped, tensors_of
from tensorad._autodiff.transpose import seeds_among
from tensorad._core.mode import no_grad


class Custom:
    """A function whose derivative comes from `defvjp`, from `defjvp` or from both."""

    _has_ops = True  # whether the function is written in tensor ops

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
            return free_of_captures(self._name, self._evaluate(*map(shielded, args)))
        if self._bwd is None and (seeds := seeds_among(tensors_of(args))):
            # A linear function's rule calls the function itself, whose transpose that cannot give.
            if self._jvp is None or not self._has_ops:
                raise seeds.refuse(f"calls {self._name}, which has no rule from defvjp")
            return self._evaluate(*map(shielded, args))
        return Call(self, args).result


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


class custom_vjp(Custom):
    """Give a function a reverse-mode rule of your own, with `defvjp`, as in JAX.

    Forward mode uses the transpose of `bwd`, if that is linear. Higher derivatives differentiate
    `fwd` and `bwd`.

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
