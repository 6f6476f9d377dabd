"""Times `odeint` and a leapfrog trajectory beside JAX, after checking that the values agree.

    python benchmarks/science.py

The engines take short turns in one process, and the figures are medians. An error is measured from
the peer's result at tight tolerances, as a share of its largest value.
"""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from derivatives import per_call
from jax.experimental.ode import odeint as jax_odeint
from scipy.integrate import solve_ivp

import tensorad as ta

TURNS = 15
USUAL, TIGHT = {"rtol": 1e-6, "atol": 1e-9}, {"rtol": 1e-11, "atol": 1e-13}
rng = np.random.default_rng(0)


def predators(xp, y, t, p):
    return xp.stack([(p[0] - p[1] * y[1]) * y[0], (p[2] * y[0] - p[3]) * y[1]])


def network(xp, y, t, p):
    return xp.tanh(y @ p[0]) @ p[1]


def rod(xp, y, t, k):
    return k * (xp.roll(y, 1) - 2 * y + xp.roll(y, -1)) + y * (1 - y)


def weights(*shapes):
    return [rng.normal(size=shape) / shape[0] ** 0.5 for shape in shapes]


EQUATIONS = {
    "Lotka-Volterra": (predators, np.ones(2), np.linspace(0, 10, 21), np.array([1.5, 1, 1, 3])),
    "2-32-2 network, batch 16": (
        network, rng.normal(size=(16, 2)), np.linspace(0, 2, 11), weights((2, 32), (32, 2)),
    ),
    "16-128-16 network, batch 256": (
        network, rng.normal(size=(256, 16)), np.linspace(0, 2, 3), weights((16, 128), (128, 16)),
    ),
    "reaction-diffusion, 10,000 points": (
        rod, rng.uniform(size=10_000), np.linspace(0, 2, 3), rng.uniform(1, 2, 10_000),
    ),
}  # fmt: skip


def gradient_engines(f, y0, t, p, tolerances):
    def ours(p):
        return (ta.integrate.odeint(lambda *a: f(ta, *a), y0, t, (p,), **tolerances) ** 2).sum()

    def theirs(p):
        return (jax_odeint(lambda *a: f(jnp, *a), y0, t, p, **tolerances) ** 2).sum()

    eager, jitted = ta.grad(ours), jax.jit(jax.grad(theirs))
    compiled, own = ta.compile(eager), jax.tree.map(ta.tensor, p)
    placed = jax.device_put(p)
    return {
        "JAX": lambda: jax.block_until_ready(jitted(placed)),
        "compiled": lambda: compiled(own),
        "eager": lambda: eager(own),
    }


def solution_engines(f, y0, t, p, tolerances):
    def theirs():
        return solve_ivp(lambda t, y: f(np, y, t, p), t[[0, -1]], y0, t_eval=t, **tolerances).y.T

    def ours():
        return ta.integrate.odeint(lambda *a: f(ta, *a), y0, t, (p,), **tolerances)

    return {"SciPy": theirs, "compiled": ta.compile(ours), "eager": ours}


def leapfrog_engines(x, y, tolerances, leaps=25):
    start = np.zeros(x.shape[1])

    def trajectory(xp, grad, repeat, w, p):
        slope = grad(lambda w: (xp.logaddexp(0, x @ w) - y * (x @ w)).sum() + w @ w / 2)

        def leap(w, p, g):
            w = w + 0.02 * (p := p - 0.01 * g)
            return w, p - 0.01 * (g := slope(w)), g

        return repeat(leap, (w, p, slope(w)))[0]

    def loop(leap, state):
        for _ in range(leaps):
            state = leap(*state)
        return state

    def scan(leap, state):
        return jax.lax.fori_loop(0, leaps, lambda _, state: leap(*state), state)

    compiled = ta.compile(lambda w: trajectory(ta, ta.grad, loop, w, w + 1))
    jitted = jax.jit(lambda w: trajectory(jnp, jax.grad, scan, w, w + 1))
    return {"JAX": lambda: jitted(start).block_until_ready(), "compiled": lambda: compiled(start)}


def flat(tree):
    return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree)])


def report(name, build, *problem):
    engines, (peer, exact) = build(*problem, USUAL), next(iter(build(*problem, TIGHT).items()))
    expected = flat(exact())
    errors = {
        e: abs(flat(call()) - expected).max() / abs(expected).max() for e, call in engines.items()
    }
    if not all(error < 1e-4 for engine, error in errors.items() if engine != peer):
        raise SystemExit(f"{name}: the errors are {errors}")
    turns = [[per_call(call) for call in engines.values()] for _ in range(TURNS)]
    times = dict(zip(engines, map(statistics.median, zip(*turns))))
    print(name)
    for engine, seconds in times.items():
        speed = times[peer] / seconds
        print(f"  {engine:9}{1e3 * seconds:8.3g} ms {speed:6.2f}x  error {errors[engine]:.0e}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    report("Lotka-Volterra, solution", solution_engines, *EQUATIONS["Lotka-Volterra"])
    for name, equation in EQUATIONS.items():
        report(f"{name}, gradient", gradient_engines, *equation)
    tumours = rng.normal(size=(569, 31)), rng.integers(2, size=569) * 1.0  # as in examples/hmc.py
    report("25 leapfrog steps", leapfrog_engines, *tumours)
