"""Sparse Jacobians and Hessians.

Finding the pattern, colouring it and sweeping are one compiled function. Its recording holds the
pattern and the colours as constants, so a later call runs the sweeps alone, under the same guards
as any replay: a new branch, shape, index array or captured value finds the pattern again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import Chosen, Inputs, check_callable
from tensorad._autodiff.graph import Graph, spec_of
from tensorad._autodiff.jacobians import Sweep, chunks, places_of, swept
from tensorad._autodiff.sparsity import pattern_of
from tensorad._autodiff.transforms import gradient_of
from tensorad._backend.cpu import CPU
from tensorad._backend.layout import contiguous
from tensorad._compiler.entry import compile
from tensorad._core.mode import current_mode, no_grad
from tensorad._core.node import Node
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import constant
from tensorad._ops.families import filled
from tensorad._ops.gather import gather
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import joined
from tensorad._ops.views import reshaped
from tensorad._toolbox.colouring import colouring_of, count_of


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else joined(parts, axis)


def _compressed(
    graph: Graph, sweep: Sweep, colours: np.ndarray, near: list[Node], far: list[Node], like: Node
) -> list[Tensor]:
    """Sweep from `near` to `far` once for each colour. Return the results as vectors."""
    vectors = []
    for run in chunks(count_of(colours), graph):
        size, seeds = len(run), []
        for at, node in zip(places_of(near), near):
            own = constant(colours[at.start : at.stop], node.backend)
            ones = own == np.arange(run.start, run.stop, dtype=colours.dtype)[:, None]
            seeds.append(reshaped(cast(ones, node.dtype), (size, *node.shape)))
        parts = [
            filled(0, (size, prod(node.shape)), like)
            if part is None
            else reshaped(cast(part, like.dtype).to(like.backend.name), (size, prod(node.shape)))
            for part, node in zip(swept(sweep, seeds, size), far)
        ]
        vectors.append(reshaped(rows := _joined(parts, 1), (rows.size,)))
    return vectors


def _in_csr_form(name: str, f: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Return the entries of the Jacobian, their columns, where each row starts, and its width."""
    with no_grad():
        function, arguments = Chosen(name, 0).split(f, args, kwargs)
        graph = Graph(name, function, Inputs(name, arguments))
        inputs, outputs = graph.inputs, list(map(spec_of, graph.outputs))
        if not inputs:
            raise ValueError(f"{name}: argument 0 holds no array to differentiate in.")
        starts, columns = pattern_of(name, graph)
        width = places_of(inputs)[-1].stop
        colouring = colouring_of(starts, columns, width, graph.prefers_reverse())
        dtype = np.result_type(np.float32, *[node.dtype for node in inputs])  # SciPy has no float16
        like = Node(inputs[0].op, (), {}, (), dtype, inputs[0].backend)
        vectors = _compressed(graph, graph.push, colouring.of_columns, inputs, outputs, like)
        vectors += _compressed(graph, graph.pull, colouring.of_rows, outputs, inputs, like)
        entries = filled(0, (0,), like)
        if vectors:
            results, places = _joined(vectors, 0), constant(colouring.places, like.backend)
            entries = gather(results, places, layout=contiguous(results.shape))
        index = np.int32 if max(columns.size, width, starts.size) < 2**31 else np.int64
        return entries, *[constant(part.astype(index), CPU) for part in (columns, starts)], width


def _handed_over(tensor: Tensor) -> np.ndarray:
    """Return the value of a tensor that is about to be dropped, with no copy if it is the only."""
    is_own = tensor._backend is CPU and not current_mode().readers
    return tensor._array if is_own and CPU.is_exclusive(tensor._array) else tensor.numpy()


def _sparse(name: str, f: Callable[..., Any], model: Callable[..., Any]) -> Callable[..., Any]:
    whole: Any = functools.partial(_in_csr_form, name, f)
    whole.__name__ = f"{name} of {getattr(model, '__name__', type(model).__name__)}"
    compiled = compile(whole)

    @functools.wraps(model, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        from scipy.sparse import csr_array

        if current_mode().in_transform:
            raise TypeError(
                f"{name}: gives a SciPy array, so it cannot be inside another transform. Use "
                "ta.jacobian, ta.hessian, ta.jvp or ta.hvp there."
            )
        *parts, width = compiled(*args, **kwargs)
        return csr_array(tuple(map(_handed_over, parts)), shape=(parts[2].size - 1, width))

    vars(transformed).update(stats=compiled.stats)
    return transformed


def sparse_jacobian(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that gives the Jacobian of `f` as a `scipy.sparse.csr_array`.

    It is taken in the first argument, and has a row for each element of the result, in C order.
    The pattern comes from the operations, so an entry that is zero only at this point is stored.
    The first call finds and colours it, and compiles the sweeps. Keep the function, and later calls
    replay those. It has the `stats` of a compiled function.

    Examples
    --------
    >>> matrix = ta.sparse_jacobian(lambda x: x[1:] * x[:-1])(np.array([1.0, 0.0, 3.0]))
    >>> matrix.nnz, matrix.toarray().tolist()
    (4, [[0.0, 1.0, 0.0], [0.0, 3.0, 0.0]])
    """
    check_callable("sparse_jacobian", f)
    return _sparse("sparse_jacobian", f, f)


def sparse_hessian(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that gives the Hessian of the scalar `f`; see `sparse_jacobian`.

    Examples
    --------
    >>> ta.sparse_hessian(lambda x: (x**3).sum())(np.array([1.0, 2.0])).toarray().tolist()
    [[6.0, 0.0], [0.0, 12.0]]
    """
    both = gradient_of("sparse_hessian", f)
    return _sparse("sparse_hessian", lambda *args, **kwargs: both(*args, **kwargs)[1], f)
