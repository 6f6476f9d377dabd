"""What an optimiser of flat vectors needs."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import is_array_like
from tensorad._autodiff.transforms import gradient_of
from tensorad._compiler.entry import compile
from tensorad._core.handle import ARRAY, COMPUTED
from tensorad._core.mode import no_grad
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import flatten_values, paths, unflatten
from tensorad._ops.creation import as_tensor, zeros
from tensorad._ops.pointwise import cast, real_of
from tensorad._ops.shape import concatenate


def ravel_tree(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """Return the leaves of `tree` as one vector, and the function that makes such a tree of one.

    Both directions differentiate. A dict's entries come in the order of their keys, as in JAX. The
    vector has the leaves' common dtype. `unravel` gives each leaf its own dtype again, unless all
    had the same: then they take the dtype of its argument.

    Examples
    --------
    >>> vector, unravel = ta.ravel_tree({"w": np.ones((1, 2)), "b": 3.0})
    >>> vector
    tensor([3., 1., 1.])
    >>> unravel(2 * vector)
    {'b': tensor(6.), 'w': tensor([[2., 2.]])}
    """
    leaves, structure = flatten_values(tree, sort=True)
    for leaf, path in zip(leaves, paths(structure, "tree")):
        if not is_array_like(leaf):
            raise TypeError(f"ravel_tree: {path} is a {type(leaf).__name__}, expected an array.")
    tensors = [as_tensor("ravel_tree", leaf, *leaves) for leaf in leaves]
    shapes, dtypes = [t.shape for t in tensors], [t.dtype for t in tensors]
    starts, is_mixed = list(accumulate(map(prod, shapes), initial=0)), len(set(dtypes)) > 1

    def unravel(vector: Any) -> Any:
        vector = as_tensor("unravel", vector)
        if vector.shape != (starts[-1],):
            raise ValueError(f"unravel: got shape {vector.shape}, expected {(starts[-1],)}.")
        parts = [vector[a:b].reshape(shape) for a, b, shape in zip(starts, starts[1:], shapes)]
        if is_mixed:
            parts = [cast(p if d.kind == "c" else real_of(p), d) for p, d in zip(parts, dtypes)]
        return unflatten(structure, [snapshot(p, ARRAY if p.shape else COMPUTED) for p in parts])

    return concatenate(tensors, axis=None) if tensors else zeros(0), unravel


def scipy_objective(f: Callable[..., Any]) -> Callable[..., tuple[float, np.ndarray]]:
    """Return `f` and its gradient, compiled, for `scipy.optimize.minimize(..., jac=True)`.

    The function takes `x` and any further arguments of `f`, and gives a float and a float64 NumPy
    array. It has the `stats` of a compiled function. For a container of parameters, see
    `ravel_tree`.

    Examples
    --------
    >>> from scipy.optimize import minimize
    >>> objective = ta.scipy_objective(lambda x: ((x - [1, 2]) ** 2).sum())
    >>> minimize(objective, [0, 0], jac=True).x.round(6)
    array([1., 2.])
    """
    both = gradient_of("scipy_objective", f)

    def value_and_gradient(x: Any, *args: Any) -> Any:
        with no_grad():
            return both(x, *args)

    value_and_gradient.__name__ = getattr(f, "__name__", type(f).__name__)  # for warnings
    compiled = compile(value_and_gradient)

    def objective(x: Any, *args: Any) -> tuple[float, np.ndarray]:
        value, gradient = compiled(np.asarray(x, np.float64), *args)
        return value.item(), gradient.numpy()

    vars(objective).update(stats=compiled.stats)
    return objective
