"""`odeint`: checks the arguments and picks a solver, which is imported when it is first needed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf
from typing import Any

from tensorad._autodiff.arguments import check_callable
from tensorad._compiler.stats import CompileStats

_stats = CompileStats()


def _amount(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"odeint: {name} is {value!r}, expected one number.") from None
    if not 0 <= number < inf:
        raise ValueError(f"odeint: {name} is {number}, but must be finite and not negative.")
    return number


def odeint(
    f: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple[Any, ...] = (),
    method: str = "dopri5",
    rtol: float = 1e-6,
    atol: float = 1e-9,
    max_steps: int = 100_000,
    *,
    step_size: float | None = None,
) -> Any:
    """Solve dy/dt = f(y, t, *args), and return the states at the times `t`.

    The result is differentiable, to any order, in `y0`, `t`, `args` and the tensors that `f`
    captures. `odeint.stats` counts the adaptive solves that compiled a step, that reused one, and
    that ran op by op, and gives the reasons for those.

    Parameters
    ----------
    f : callable
        Returns the rate of change, with the structure and shapes of `y0`. It gets the time as a
        0-d tensor. "dopri5" compiles what `f` does, so it must depend on no hidden state, and its
        side effects happen only a few times a solve.
    y0 : array_like, or a container of them
        The state at `t[0]`. A list of numbers is one array.
    t : array_like
        One or more times, rising or falling.
    args : tuple
        Further arguments of `f`.
    method : {"dopri5", "rk4"}
        Adaptive Dormand-Prince of order 5, or classical Runge-Kutta with fixed steps.
    rtol, atol : float
        "dopri5" keeps each step's error near `atol + rtol * abs(y)`.
    max_steps : int
        The most steps to try, over all of `t`.
    step_size : float
        For "rk4". Each interval of `t` is cut into the fewest equal steps that are no longer.

    Returns
    -------
    Tensor, or a container like `y0`
        The states, along a new first axis.

    Raises
    ------
    RuntimeError
        With the time reached, if the system is stiff or its solution diverges.

    Examples
    --------
    >>> def last(rate):
    ...     return ta.integrate.odeint(lambda y, t: -rate * y, 1.0, [0.0, 2.0])[-1]
    >>> print("{:.5f} {:.5f}".format(*ta.value_and_grad(last)(0.5)))
    0.36788 -0.73576
    """
    from tensorad.integrate._equation import Equation

    check_callable("odeint", f)
    if not isinstance(args, tuple | list):
        raise TypeError(f"odeint: args is a {type(args).__name__}, expected a tuple: args=(x,).")
    if method not in ("dopri5", "rk4"):
        raise ValueError(f'odeint: method is {method!r}, expected "dopri5" or "rk4".')
    if (step_size is None) == (method == "rk4"):
        raise ValueError('odeint: method "rk4" needs step_size=, and "dopri5" takes none.')
    if not hasattr(max_steps, "__index__"):
        raise TypeError(f"odeint: max_steps is {max_steps!r}, expected an integer.")
    if (max_steps := operator.index(max_steps)) < 1:
        raise ValueError(f"odeint: max_steps is {max_steps}, but must be at least 1.")
    rtol, atol = _amount("rtol", rtol), _amount("atol", atol)
    if rtol == atol == 0:
        raise ValueError("odeint: rtol and atol are both 0, which no step can meet.")

    equation = Equation(f, y0, t, args)
    if step_size is not None:
        from tensorad.integrate._rk4 import solve_fixed

        if not (step_size := _amount("step_size", step_size)):
            raise ValueError("odeint: step_size is 0, but must be positive.")
        return equation.tree(solve_fixed(equation, step_size, max_steps))

    from tensorad.integrate._adaptive import solve_adaptive
    from tensorad.integrate._control import Settings

    return equation.tree(solve_adaptive(equation, Settings(rtol, atol, max_steps), _stats))


vars(odeint).update(stats=_stats)
