"""`grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorad._autodiff.arguments import (
    ArgNums,
    Chosen,
    Inputs,
    check_callable,
    conformed,
    fill,
    split_aux,
)
from tensorad._autodiff.graph import Graph, Seeds
from tensorad._autodiff.reverse import unit_seed, zeros_for
from tensorad._core.tensor import Tensor
from tensorad._core.tree import unflatten
from tensorad._ops.creation import as_tensor


def _scalar_output(name: str, output: Any) -> Tensor:
    if isinstance(output, tuple | list | dict) or output is None:
        raise TypeError(
            f"{name}: the function returned a {type(output).__name__}, but must return one "
            "number. To return more beside it, return (number, extra) and pass has_aux=True."
        )
    value = as_tensor(name, output)
    if value.shape or value.dtype.kind != "f":
        raise TypeError(
            f"{name}: the function returned shape {value.shape} and dtype {value.dtype}, but "
            "must return one real floating number. Reduce it, with .sum() for example, or use "
            "ta.jacobian."
        )
    return value


def _pulled(graph: Graph, cotangents: Seeds, is_last: bool) -> list[Tensor]:
    parts = graph.pull(cotangents, is_last)
    return [zeros_for(node) if part is None else part for node, part in zip(graph.inputs, parts)]


def gradient_of(
    name: str, f: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Implement `value_and_grad`, on behalf of the transform `name`."""
    check_callable(name, f)
    chosen = Chosen(name, argnums)

    def checked(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        output, aux = split_aux(name, f(*args, **kwargs), has_aux)
        return _scalar_output(name, output), aux

    def transformed(*args: Any, out: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        function, arguments = chosen.split(checked, args, kwargs)
        inputs = Inputs(name, arguments)
        graph = Graph(name, function, inputs, has_aux=True)
        (value,) = graph.outputs
        gradient = chosen.packed(inputs.trees(_pulled(graph, [unit_seed(value)], is_last=True)))
        return (value, graph.aux) if has_aux else value, fill(name, out, gradient)

    return transformed


def value_and_grad(
    f: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives both the value of `f` and its gradient; see `grad`.

    With `has_aux` it gives `((value, extra), gradient)`.

    Examples
    --------
    >>> ta.value_and_grad(lambda x: x**3)(2.0)
    (tensor(8.), tensor(12.))
    """
    return functools.wraps(f, updated=())(gradient_of("value_and_grad", f, argnums, has_aux))


def grad(f: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Return a function that gives the gradient of `f`.

    Parameters
    ----------
    f : callable
        Returns one real number. It may loop, branch, recurse and assign.
    argnums : int or sequence of int
        The positional arguments to differentiate in. Each is a tensor, an array or a float, or
        tuples, lists, dicts, namedtuples and dataclasses of them.
    has_aux : bool
        Whether `f` returns `(number, extra)`. The result is then `(gradient, extra)`.

    Returns
    -------
    callable
        Takes the arguments of `f`, and optionally `out=`, arrays to fill with the gradient. The
        gradient has the structure, shapes and dtypes of the arguments, and stays differentiable
        in any tensor that `f` read and that requires a gradient.

    Examples
    --------
    >>> ta.grad(ta.grad(lambda x: x**3))(2.0)
    tensor(12.)
    """
    both = gradient_of("grad", f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `f(*primals)`, and the function that multiplies a cotangent by its Jacobian.

    That function takes a cotangent like the result, and gives a tuple with one for each primal. It
    may be called any number of times, and holds the saved values for as long as it lives. With
    `has_aux`, `f` returns `(result, extra)`, and `extra` comes third.

    Examples
    --------
    >>> y, pullback = ta.vjp(lambda a, b: a * b, np.array([1.0, 2.0]), 3.0)
    >>> pullback(np.array([1.0, 10.0]))
    (tensor([ 3., 30.]), tensor(21.))
    """
    check_callable("vjp", f)
    inputs = Inputs("vjp", {f"primal {at}": primal for at, primal in enumerate(primals)})
    graph = Graph("vjp", f, inputs, has_aux, kinds="fiub")
    graph.keep()

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = conformed(
            "vjp", "the cotangent", cotangent, "the result", graph.structure, graph.outputs
        )
        return tuple(inputs.trees(_pulled(graph, seeds, is_last=False)))

    result = unflatten(graph.structure, graph.outputs)
    return (result, pullback, graph.aux) if has_aux else (result, pullback)
