"""Every way to take the derivative of a function of one number."""

import numpy as np

import tensorad as ta


def by_vmap(f):
    return lambda x: ta.vmap(lambda v: ta.jvp(f, (x,), (v,))[1])(np.array([3.0, 1.0]))[1]


MODES = {
    "reverse": ta.grad,
    "forward": lambda f: lambda x: ta.jvp(f, (x,), (1.0,))[1],
    "taylor": lambda f: lambda x: ta.derivatives(f, x, 2)[1],
    "sweep": lambda f: ta.jacobian(f, mode="forward"),
    "vmap": by_vmap,
    "checkpoint": lambda f: ta.grad(ta.checkpoint(f)),
}
