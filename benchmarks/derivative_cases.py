"""The cases of `derivatives.py`, in each framework.

An engine returns the call to time, a function from its result to NumPy arrays (or to None, for a
yardstick that computes something else), and any figures that it has measured itself.
"""

import resource
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    engines: dict
    reference: str
    """The engine whose values the others must have."""
    targets: Callable
    """From the engines' figures to (what, value, "at most" or "at least", target) rows."""


def tensorad():
    import tensorad as ta

    warnings.simplefilter("error", ta.CompileWarning)  # never time a fallback by mistake
    return ta


def jax_and_numpy():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax, jax.numpy


def arrays(result):
    parts = result if isinstance(result, tuple | list) else [result]
    return [
        np.array(np.asarray(part.detach() if hasattr(part, "detach") else part)) for part in parts
    ]


def yardstick(result):
    return None


def ratio(figures, first, second, key="seconds"):
    return figures[first][key] / figures[second][key]


def speed_against(peer, target):
    return lambda figures: [
        (f"times the speed of {peer}", ratio(figures, peer, "tensorad"), "at least", target)
    ]


def random(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


# The gradient of a sum of products, into the caller's arrays

A, B = random(100, 100), random(100, 100, seed=1)


def products(a, b):
    return (a.T @ b + a @ b.T).sum()


def products_tensorad():
    ta = tensorad()
    gradient, out = ta.compile(ta.grad(products, (0, 1))), (np.empty_like(A), np.empty_like(B))
    call = partial(gradient, A, B, out=out)
    for _ in range(3):
        call()
    before = ta.memory.stats()
    tracemalloc.start()
    call()
    peak, after = tracemalloc.get_traced_memory()[1], ta.memory.stats()
    tracemalloc.stop()
    loans = after.allocations + after.reuses - before.allocations - before.reuses
    return call, arrays, {"buffers": loans + peak // A.nbytes, "bytes allocated": peak}


def products_jax():
    jax, _ = jax_and_numpy()
    gradient = jax.jit(jax.grad(products, (0, 1)))
    return lambda: jax.block_until_ready(gradient(A, B)), arrays, {}


def products_torch():
    import torch

    leaves = [torch.tensor(x, requires_grad=True) for x in (A, B)]
    return lambda: torch.autograd.grad(products(*leaves), leaves), arrays, {}


def products_targets(figures):
    return [
        (
            "times the function's time",
            ratio(figures, "tensorad", "the function in NumPy"),
            "at most",
            3,
        ),
        ("buffers allocated", figures["tensorad"]["buffers"], "at most", 0),
    ]


# The gradient of Rosenbrock's function, from NumPy input to NumPy output

POINT = random(100)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def rosenbrock_loop(x):
    total = 0.0
    for i in range(len(x) - 1):
        total += 100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2
    return total


def gradient_case(f):
    def ours():
        ta = tensorad()
        gradient = ta.compile(ta.grad(f))
        return lambda: gradient(POINT).numpy(), arrays, {}

    def by_jax():
        jax, _ = jax_and_numpy()
        gradient = jax.jit(jax.grad(f))
        return lambda: np.asarray(gradient(POINT)), arrays, {}

    def by_torch():
        import torch

        def gradient():
            x = torch.from_numpy(POINT).requires_grad_()
            return torch.autograd.grad(f(x), x)[0].numpy()

        return gradient, arrays, {}

    engines = {"tensorad": ours, "jax.jit": by_jax, "pytorch": by_torch}
    return Case(engines, "jax.jit", speed_against("jax.jit", 2))


# Tanh networks in float32. Every engine takes the weights as arguments, as a training step would.


def weights(*widths):
    return [
        np.float32(part)
        for seed, (m, n) in enumerate(pairwise(widths))
        for part in (random(m, n, seed=seed) * (3 / m) ** 0.5, random(n, seed=seed + 9))
    ]


def network(tanh, params, x):
    for weight, bias in zip(params[:-2:2], params[1:-2:2]):
        x = tanh(x @ weight + bias)
    return (x @ params[-2] + params[-1])[..., 0]


LINE = np.float32(random(256, 1)), *weights(1, 32, 32, 1)
CLOUD = np.float32(random(64, 50)), *weights(50, 128, 128, 1)


def taylor_tensorad(order):
    ta = tensorad()
    series = ta.compile(lambda x, *p: ta.derivatives(partial(network, ta.tanh, p), x, order))
    return partial(series, *map(ta.tensor, LINE)), arrays, {}


def taylor_jax():
    jax, jnp = jax_and_numpy()
    from jax.experimental.jet import jet

    @jax.jit
    def series(x, *params):
        terms = [jnp.ones_like(x), *[jnp.zeros_like(x)] * 7]
        value, rest = jet(partial(network, jnp.tanh, params), (x,), (terms,))
        return [value, *rest]

    given = jax.device_put(LINE)
    return lambda: jax.block_until_ready(series(*given)), arrays, {}


def taylor_torch():
    import torch

    x, *params = map(torch.tensor, LINE)
    x.requires_grad_()

    def series():
        found = [network(torch.tanh, params, x)]
        for k in range(8):
            found.append(torch.autograd.grad(found[-1].sum(), x, create_graph=k < 7)[0][:, 0])
        return found

    return series, arrays, {}


def taylor_targets(figures):
    growth = ratio(figures, "tensorad", "tensorad, order 4")
    return [
        *speed_against("jax jet", 1)(figures),
        ("order 8 against order 4", growth, "at most", 5),
    ]


def laplacian_tensorad():
    ta = tensorad()
    trace = ta.compile(lambda x, *p: ta.vmap(ta.laplacian(partial(network, ta.tanh, p)))(x))
    return partial(trace, *map(ta.tensor, CLOUD)), arrays, {}


def laplacian_jax():
    jax, jnp = jax_and_numpy()

    @jax.jit
    def trace(x, *params):
        hessian = jax.hessian(partial(network, jnp.tanh, params))
        return jax.vmap(lambda point: jnp.trace(hessian(point)))(x)

    given = jax.device_put(CLOUD)
    return lambda: trace(*given).block_until_ready(), arrays, {}


def laplacian_torch():
    import torch

    x, *params = map(torch.tensor, CLOUD)
    hessian = torch.func.hessian(partial(network, torch.tanh, params))
    return partial(torch.vmap(lambda point: torch.trace(hessian(point))), x), arrays, {}


# Sparse matrices. Neither peer has them, so they give one product with the matrix, as the check.


def stencil(u):
    """The residual of the Bratu problem inside a square, by the five-point stencil."""
    xp = u.__array_namespace__() if hasattr(u, "__array_namespace__") else None
    inside = u[1:-1, 1:-1]
    source = inside.exp() if xp is None else xp.exp(inside)
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inside + 1e-4 * source


def sparse_case(f, shape, is_hessian):
    x, v = random(*shape), random(*shape, seed=1)
    scalar = f if is_hessian else lambda x: (f(x) ** 2).sum()

    def ours():
        ta, start = tensorad(), time.perf_counter()
        matrix = (ta.sparse_hessian if is_hessian else ta.sparse_jacobian)(f)
        matrix(x)
        figures = {
            "first call, s": time.perf_counter() - start,
            "process, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        }
        return partial(matrix, x), lambda result: [result @ v.ravel()], figures

    def gradient():
        ta = tensorad()
        return partial(ta.compile(ta.grad(scalar)), x), yardstick, {}

    def by_jax():
        jax, _ = jax_and_numpy()
        product = jax.jit(lambda x, v: jax.jvp(jax.grad(f) if is_hessian else f, (x,), (v,))[1])
        return lambda: np.asarray(product(x, v)).ravel(), arrays, {}

    def by_torch():
        import torch

        g, pair = torch.func.grad(f) if is_hessian else f, [(torch.tensor(a),) for a in (x, v)]
        return lambda: torch.func.jvp(g, *pair)[1].ravel(), arrays, {}

    def targets(figures):
        return [
            ("first call, s", figures["tensorad"]["first call, s"], "at most", 10),
            ("memory of the process, GB", figures["tensorad"]["process, GB"], "at most", 1),
            ("times one gradient", ratio(figures, "tensorad", "one gradient"), "at most", 30),
        ]

    engines = {"tensorad": ours, "one gradient": gradient}
    engines |= {"jax.jit, one product": by_jax, "pytorch, one product": by_torch}
    return Case(engines, "jax.jit, one product", targets)


# A loop of 1,000 steps, in 25 blocks

STATE, STEPS, BLOCK = random(20_000), 1000, 40


def advanced(tanh, x, steps=BLOCK):
    for _ in range(steps):
        x = x + 0.001 * tanh(x) * x
    return x


def loop(block, x):
    for _ in range(STEPS // BLOCK):
        x = block(x)
    return x.sum()


def loop_tensorad(is_checkpointed, is_compiled):
    ta = tensorad()
    block = partial(advanced, ta.tanh)
    gradient = ta.grad(partial(loop, ta.checkpoint(block) if is_checkpointed else block))
    if is_compiled:
        gradient = ta.compile(gradient)
        ta.memory.release()
    tracemalloc.start()  # this counts nodes and plans too, and a compiled function's recording
    for _ in range(1 + is_compiled):
        gradient(STATE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return partial(gradient, STATE), arrays, {"peak, MB": peak / 1e6}


def loop_jax():
    jax, jnp = jax_and_numpy()

    def repeated(body, count, x):
        return jax.lax.scan(lambda x, _: (body(x), None), x, length=count)[0]

    block = jax.checkpoint(partial(repeated, partial(advanced, jnp.tanh, steps=1), BLOCK))
    gradient = jax.jit(jax.grad(lambda x: repeated(block, STEPS // BLOCK, x).sum()))
    return lambda: np.asarray(gradient(STATE)), arrays, {}


def loop_torch():
    import torch
    from torch.utils.checkpoint import checkpoint

    block = partial(checkpoint, partial(advanced, torch.tanh), use_reentrant=False)
    x = torch.tensor(STATE, requires_grad=True)
    return lambda: torch.autograd.grad(loop(block, x), x), arrays, {}


def loop_targets(figures):
    return [
        (
            f"share of the peak, {how}",
            ratio(figures, how, f"{how}, saving all", "peak, MB"),
            "at most",
            0.2,
        )
        for how in ("compiled", "eager")
    ]


CASES = {
    "products": Case(
        {
            "tensorad": products_tensorad,
            "the function in NumPy": lambda: (partial(products, A, B), yardstick, {}),
            "jax.jit": products_jax,
            "pytorch": products_torch,
        },
        "jax.jit",
        products_targets,
    ),
    "rosenbrock": gradient_case(rosenbrock),
    "rosenbrock-loop": gradient_case(rosenbrock_loop),
    "taylor": Case(
        {
            "tensorad": partial(taylor_tensorad, 8),
            "tensorad, order 4": partial(taylor_tensorad, 4),
            "jax jet": taylor_jax,
            "pytorch, nested": taylor_torch,
        },
        "jax jet",
        taylor_targets,
    ),
    "laplacian": Case(
        {"tensorad": laplacian_tensorad, "jax.jit": laplacian_jax, "pytorch": laplacian_torch},
        "jax.jit",
        speed_against("jax.jit", 2),
    ),
    "sparse-hessian": sparse_case(rosenbrock, (100_000,), is_hessian=True),
    "sparse-jacobian": sparse_case(stencil, (258, 258), is_hessian=False),
    "checkpoint": Case(
        {
            "compiled": partial(loop_tensorad, True, True),
            "compiled, saving all": partial(loop_tensorad, False, True),
            "eager": partial(loop_tensorad, True, False),
            "eager, saving all": partial(loop_tensorad, False, False),
            "jax.jit": loop_jax,
            "pytorch": loop_torch,
        },
        "jax.jit",
        loop_targets,
    ),
}
