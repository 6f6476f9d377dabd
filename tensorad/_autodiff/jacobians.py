"""Dense Jacobians and Hessians: one recording, swept in batches of directions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import ArgNums, Chosen, Inputs, check_callable, fill
from tensorad._autodiff.batching import together
from tensorad._autodiff.graph import Graph, Seeds, spec_of
from tensorad._backend.protocol import Backend
from tensorad._core.handle import ARRAY
from tensorad._core.mode import current_mode
from tensorad._core.node import Node, nbytes
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import unflatten
from tensorad._ops.creation import constant, zeros
from tensorad._ops.pointwise import cast
from tensorad._ops.views import permuted, reshaped

SWEEP_BYTES = 1 << 26
"""How many bytes of tangents or cotangents one batched sweep may hold."""

Sweep = Callable[[Seeds], Sequence[Tensor | None]]


def examples_around() -> int:
    """Return how many examples the enclosing `vmap` calls run at once."""
    return max(prod([level.size for level in current_mode().batches]), 1)


def refuse_if_too_large(name: str, what: str, needed: int, backend: Backend, remedy: str) -> None:
    """Raise MemoryError if the bytes `needed` for each example could never fit on the device."""
    needed *= examples_around()
    if needed > SWEEP_BYTES and needed > (capacity := backend.capacity()):
        raise MemoryError(
            f"{name}: {what} would take {needed / 1e9:,.1f} GB, but {backend.name} has "
            f"{capacity / 1e9:,.1f} GB. {remedy}"
        )


def chunks(count: int, graph: Graph) -> Iterator[range]:
    """Split `count` directions into runs of about one length, each of which fits one sweep."""
    most = max(SWEEP_BYTES // max(graph.width() * examples_around(), 1), 1)
    runs = -(-count // most)
    return (range(count * run // runs, count * (run + 1) // runs) for run in range(runs))


def swept(sweep: Sweep, seeds: Seeds, size: int) -> list[Tensor | None]:
    """Return what `sweep` gives for each of `size` directions, along a first axis."""
    if size > 1:
        return together(size, sweep, seeds, [seed is not None for seed in seeds])
    results = sweep([None if seed is None else reshaped(seed, seed.shape[1:]) for seed in seeds])
    return [None if part is None else reshaped(part, (1, *part.shape)) for part in results]


def unit_vectors(run: range, places: range, like: Node) -> Tensor:
    """Return the part of each unit vector in `run` that lies in a value with these `places`."""
    rows, columns = (constant(np.arange(r.start, r.stop), like.backend) for r in (run, places))
    ones = cast(reshaped(rows, (len(run), 1)) == columns, like.dtype)
    return reshaped(ones, (len(run), *like.shape))


def places_of(nodes: Sequence[Node]) -> list[range]:
    """Return where the elements of each value lie, when all are laid end to end."""
    places, start = [], 0
    for node in nodes:
        places.append(range(start, start := start + prod(node.shape)))
    return places


def _blocks(graph: Graph, is_forward: bool) -> dict[tuple[int, int], Tensor]:
    """Return each block that is not zero as a matrix, by the numbers of its output and input."""
    sources = graph.inputs if is_forward else list(map(spec_of, graph.outputs))
    places, blocks = places_of(sources), {}
    for run in chunks(places[-1].stop if places else 0, graph):
        shared = [range(max(run.start, at.start), min(run.stop, at.stop)) for at in places]
        seeds = [
            unit_vectors(run, at, source) if both else None
            for both, at, source in zip(shared, places, sources)
        ]
        for far, batch in enumerate(
            swept(graph.push if is_forward else graph.pull, seeds, len(run))
        ):
            for near, (both, at) in enumerate(zip(shared, places)):
                if batch is None or not both:
                    continue
                key = (far, near) if is_forward else (near, far)
                rows = reshaped(batch, (len(run), prod(batch.shape[1:])))
                rows = rows[both.start - run.start : both.stop - run.start]
                if both == at:
                    blocks[key] = permuted(rows, (1, 0)) if is_forward else snapshot(rows)
                    continue
                if key not in blocks:
                    shape = (rows.shape[1], len(at)) if is_forward else (len(at), rows.shape[1])
                    blocks[key] = zeros(shape, rows.dtype, device=rows.device)
                target = blocks[key].T if is_forward else blocks[key]
                target[both.start - at.start : both.stop - at.start] = rows
    return blocks


def _jacobian(
    name: str, f: Callable[..., Any], argnums: ArgNums, mode: str, has_aux: bool
) -> Callable[..., Any]:
    check_callable(name, f)
    chosen = Chosen(name, argnums)

    @functools.wraps(f, updated=())
    def transformed(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        function, arguments = chosen.split(f, args, kwargs)
        inputs = Inputs(name, arguments)
        graph = Graph(name, function, inputs, has_aux)
        rows = sum(output.size for output in graph.outputs)
        columns = sum(prod(node.shape) for node in graph.inputs)
        for node in graph.inputs[:1]:
            refuse_if_too_large(
                name,
                f"the dense result, {rows:,} by {columns:,},",
                rows * sum(map(nbytes, graph.inputs)),
                node.backend,
                "Use ta.sparse_jacobian or ta.sparse_hessian, or products with it: ta.jvp, ta.vjp "
                "or ta.hvp.",
            )
        is_shorter = columns < rows or (columns == rows and name == "hessian")
        blocks = _blocks(
            graph,
            mode == "forward" or (mode == "auto" and is_shorter and not graph.prefers_reverse()),
        )

        def block(row: int, column: int) -> Tensor:
            node = graph.inputs[column]
            shape, device = graph.outputs[row].shape + node.shape, node.backend.name
            if (row, column) not in blocks:
                return zeros(shape, node.dtype, device=device)
            matrix = cast(blocks.pop((row, column)), node.dtype).to(device)
            return snapshot(reshaped(matrix, shape), ARRAY)

        trees = [
            chosen.packed(inputs.trees([block(row, at) for at in range(len(graph.inputs))]))
            for row in range(len(graph.outputs))
        ]
        result = fill(name, out, unflatten(graph.structure, trees))
        return (result, graph.aux) if has_aux else result

    return transformed


def jacobian(
    f: Callable[..., Any], argnums: ArgNums = 0, mode: str = "auto", has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the Jacobian of `f`, with shape `out.shape + in.shape`.

    `f` runs once. Its recording is then swept for many directions at a time, in chunks that bound
    the memory. A result that could never fit in memory raises `MemoryError` before any sweep.

    Parameters
    ----------
    f : callable
        Returns floating tensors, or containers of them.
    argnums : int or sequence of int
        The positional arguments to differentiate in, as for `grad`.
    mode : {"auto", "forward", "reverse"}
        Forward mode takes a direction for each input element, and reverse mode one for each output
        element. "auto" takes the fewer, but reverse mode if a rule from `defvjp` is all that a
        function has.
    has_aux : bool
        Whether `f` returns `(result, extra)`. The function then gives `(jacobian, extra)`.

    Returns
    -------
    callable
        Takes the arguments of `f`, and optionally `out=`, arrays to fill. Its result has the
        structure of the output, with the structure of the arguments at each leaf.

    Examples
    --------
    >>> ta.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
    tensor([[4., 0.],
            [3., 2.]])
    """
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f'jacobian: mode is {mode!r}, expected "auto", "forward" or "reverse".')
    return _jacobian("jacobian", f, argnums, mode, has_aux)


def hessian(
    f: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the Hessian of `f`, with shape `out.shape + 2 * in.shape`.

    It is the Jacobian of the Jacobian, and takes what `jacobian` takes, `out=` too.

    Examples
    --------
    >>> ta.hessian(lambda x: x[0] ** 2 * x[1])(np.array([2.0, 3.0]))
    tensor([[6., 4.],
            [4., 0.]])
    """
    first = _jacobian("hessian", f, argnums, "auto", has_aux)
    return _jacobian("hessian", first, argnums, "auto", has_aux)
