"""Equations for the tests, and their solutions by SciPy."""

import numpy as np
from scipy.integrate import solve_ivp

from tensorad.integrate import odeint

RATES, START, TIMES = (
    np.array([1.5, 1.0, 0.8, 2.0]),
    np.array([1.0, 2.0]),
    np.array([0.2, 0.7, 1.5]),
)
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def predators(y, t, p):
    """Lotka-Volterra with a seasonal birth rate, so that the time matters."""
    return [(p[0] + np.sin(t)) * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]]


def branching(f):
    """Return `f` behind a branch on the time, which makes the adaptive solver go op by op."""
    return lambda y, t, *args: f(y, t, *args) if t > -1e9 else None


SOLVERS = {
    "compiled": lambda f, *given, **options: odeint(f, *given, **TIGHT | options),
    "stepwise": lambda f, *given, **options: odeint(
        branching(f), *given, **{"rtol": 1e-8} | options
    ),
    "rk4": lambda f, *given, **options: odeint(f, *given, method="rk4", step_size=0.02, **options),
}


def by_scipy(f, y0, t, *args):
    def rates(t, y):
        return f(y, t, *args)

    solution = solve_ivp(rates, (t[0], t[-1]), y0, "DOP853", t, rtol=1e-13, atol=1e-13)
    return solution.y.T


def differences(f, x, h=1e-5):
    """Return the Jacobian of a NumPy function of a vector, by central differences."""
    return np.stack([(f(x + d) - f(x - d)) / (2 * h) for d in h * np.eye(len(x))], axis=-1)


def packed(solve):
    """Return the solution of `predators` as a function of one vector: start, times and rates."""
    return lambda x: solve(predators, x[:2], x[2:5], (x[5:],))


PACKED = np.concatenate([START, TIMES, RATES])
reference = packed(lambda f, y0, t, args: by_scipy(f, y0, t, *args))
