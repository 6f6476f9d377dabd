"""Finite differences, the oracle for derivatives."""

import numpy as np


def slope(f, args, directions, step=1e-5):
    """Return the derivative of `f` along `directions`, with an error of the order of step**4."""

    def at(distance):
        return np.asarray(f(*[np.array(x + distance * d) for x, d in zip(args, directions)]))

    return (8 * (at(step) - at(-step)) - (at(2 * step) - at(-2 * step))) / (12 * step)


def gradients(f, args):
    """Return the gradient of the scalar function `f` in each argument, element by element."""
    results = [np.zeros(np.shape(x)) for x in args]
    for position, result in enumerate(results):
        for index in np.ndindex(result.shape):
            directions = [np.zeros(np.shape(x)) for x in args]
            directions[position][index] = 1
            result[index] = slope(f, args, directions)
    return results
