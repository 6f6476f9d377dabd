"""`vmap`: a function of one example, run on a batch.

The function sees tensors with one example's shape. Their own elements are never computed or read.
Their marks hold the whole batch, along a first axis, and each op runs on that in their place.
"""

from __future__ import annotations

import functools
import gc
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tensorad._autodiff.arguments import check_callable, is_array_like, shielded
from tensorad._backend.protocol import Array
from tensorad._core.dispatch import common_backend
from tensorad._core.handle import ARRAY
from tensorad._core.level import Level
from tensorad._core.mode import current_mode, switch
from tensorad._core.op import Op
from tensorad._core.tensor import Tensor, lowered, snapshot, wrap
from tensorad._core.tree import Structure, flatten, leaves_along, paths, unflatten
from tensorad._ops.creation import as_tensor, convert
from tensorad._ops.families import examples, repeated, stacked
from tensorad._ops.shape import one_axis
from tensorad._ops.views import permuted


class BatchRead(TypeError):
    """Python asked for the value of a tensor that differs by example."""


class BatchWrite(RuntimeError):
    """A value that differs by example was written to a tensor that outlives the batch."""


class Batch(Level):
    """Runs each op on `size` examples at once."""

    batches = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.has_refused = size, False
        self._blanks: dict[Any, Array] = {}  # one buffer serves all examples of a shape
        self._entered: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[Any]:
        op.infer(*operands, **params)  # so that an error speaks of one example's shapes
        values = list(map(self.mark_of, operands))
        batched = [value is not None for value in values]
        values = [lowered(x, self) if v is None else v for x, v in zip(operands, values)]
        if op.overwrites and batched[0]:
            values[0] = snapshot(values[0])
            self.unmark(operands[0])
        batches = op.batch(self.size, values, batched, **params)
        return list(map(self.example_of, [batches] if op.outputs == 1 else batches))

    def example_of(self, batch: Tensor) -> Tensor:
        """Return the tensor that stands for each example along the first axis of `batch`."""
        key = batch.shape[1:], batch.dtype, batch._backend
        if key not in self._blanks:
            self._blanks[key] = batch._backend.empty(*key[:2])
        return self.mark(wrap(self._blanks[key], batch._backend), batch)

    def batch_of(self, tensor: Tensor) -> Tensor:
        """Return the value of `tensor` in every example."""
        tensor._value()
        if (level := tensor._batch()) and not level.running:
            level.escaped("vmap")
        batch = self.mark_of(tensor)
        return repeated(lowered(tensor, self), self.size) if batch is None else batch

    def escaped(self, how: str) -> None:
        if not self.running:
            raise RuntimeError(
                f"vmap: {how} met a tensor that stood for one example of a vmap that has ended. "
                "Return such a tensor from the mapped function. Do not store it, or capture it in "
                "a custom rule."
            )
        self.has_refused = True
        raise BatchRead(
            f"vmap: this tensor differs by example, so {how} has no one value to go by. Use "
            "ta.where in place of a branch or a mask, and read values from the result of vmap."
        )

    def enters(self, tensor: Tensor) -> None:
        entered, key = self._entered, id(tensor)
        if key not in entered:
            old = lowered(tensor, self)
            old._node = tensor._node
            entered[key] = weakref.ref(tensor, lambda _: entered.pop(key, None)), old

    def __exit__(self, failure: Any, *exception: Any) -> None:
        """Undo, and refuse, the writes of batched values to tensors that outlive the call."""
        super().__exit__()
        self._blanks.clear()
        if self._entered and failure is None:
            gc.collect()  # a recursive helper may hold its own tensors in a cycle
        survivors = [(alive(), old) for alive, old in list(self._entered.values())]
        self._entered.clear()
        for tensor, old in survivors:
            if tensor is not None:
                tensor._replace(old._array)
                tensor._node, tensor._marks = old._node, old._marks
        if survivors and failure is None:
            self.has_refused = True
            raise BatchWrite(
                "vmap: the function wrote a value that differs by example into a tensor that "
                "outlives the call, which has been put back as it was. Return the value instead."
            )


def together(
    size: int,
    f: Callable[..., Sequence[Any]],
    values: Sequence[Any],
    batched: Sequence[bool],
    varies_draws: bool = False,
) -> list[Any]:
    """Return the batch of each result of `f(values)`, for a sweep or a rule. None stays None.

    If `f` reads a value out, as a user's rule on NumPy arrays does, or keeps one in a workspace,
    it is run on one example after another.
    """
    level = Batch(size)
    batches = current_mode().batches + (level,) * varies_draws
    try:
        with level, switch(in_transform=True, batches=batches):
            inputs = [level.example_of(x) if flag else x for x, flag in zip(values, batched)]
            results = [None if r is None else level.batch_of(r) for r in f(inputs)]
            del inputs
        return results
    except (BatchRead, BatchWrite):
        if not level.has_refused or not size:
            raise
    columns = zip(*[f(each) for each in examples(size, values, batched)])
    return [None if column[0] is None else stacked(column) for column in columns]


def _is_axis(value: Any) -> bool:
    return value is None or hasattr(value, "__index__")


def _axes(option: str, axes: Any, structure: Structure, of: str) -> list[Any]:
    """Return the axis, or None, that `axes` gives each leaf."""
    found = leaves_along(structure, axes, covers=_is_axis)
    if found is None or not all(map(_is_axis, found)):
        raise ValueError(
            f"vmap: {option} is {axes!r}, which does not fit {of}. It must be an integer, None, or "
            "a container of those with one entry for each entry there."
        )
    return [None if axis is None else operator.index(axis) for axis in found]


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x if source == destination else permuted(x, order)


def _batches(arguments: list[tuple[str, Any, Any]]) -> dict[str, Tensor]:
    """Return each leaf that has an axis as a batch, by its path, once all have one size."""
    mapped = {
        path: (leaf, axis)
        for label, tree, axes in arguments
        for leaves, structure in [flatten(tree)]
        for path, leaf, axis in zip(
            paths(structure, label), leaves, _axes("in_axes", axes, structure, label)
        )
        if axis is not None and leaf is not None
    }
    if not mapped:
        raise ValueError("vmap: no argument is mapped. Give one an integer in in_axes.")
    tensors = [leaf for leaf, _ in mapped.values() if isinstance(leaf, Tensor)]
    backend, batches = common_backend("vmap", tensors[:1]), {}
    for path, (leaf, axis) in mapped.items():
        value = convert("vmap", leaf, None, backend) if is_array_like(leaf) else None
        if value is None or not -value.ndim <= axis < value.ndim:
            got = f"is a {type(leaf).__name__}" if value is None else f"has shape {value.shape}"
            raise ValueError(
                f"vmap: {path} {got}, so it has no axis {axis}. Give it None in in_axes."
            )
        batches[path] = _moved(snapshot(value), axis % value.ndim, 0)
    if len({len(batch) for batch in batches.values()}) > 1:
        sizes = [f"{path} has {len(b)} along axis {mapped[path][1]}" for path, b in batches.items()]
        raise ValueError(f"vmap: the mapped axes must have one size, but {', and '.join(sizes)}.")
    return batches


def _example(level: Batch, label: str, tree: Any, batches: dict[str, Tensor]) -> Any:
    """Return an argument as the function gets it."""
    leaves, structure = flatten(tree)
    found = [batches.get(path) for path in paths(structure, label)]
    if all(batch is None for batch in found):
        return shielded(tree)
    pairs = zip(leaves, found)
    return unflatten(
        structure, [shielded(x) if b is None else level.example_of(b) for x, b in pairs]
    )


def _gathered(level: Batch, output: Any, out_axes: Any) -> Any:
    """Return the function's result with the examples along `out_axes`."""
    leaves, structure = flatten(output)
    axes, results = _axes("out_axes", out_axes, structure, "the function's result"), []
    for leaf, axis, path in zip(leaves, axes, paths(structure, "the function's result")):
        if leaf is None or (axis is None and not isinstance(leaf, Tensor)):
            results.append(leaf)
            continue
        if not is_array_like(leaf):
            raise TypeError(
                f"vmap: {path} is a {type(leaf).__name__}, which cannot be stacked. Give it None "
                "in out_axes."
            )
        tensor = as_tensor("vmap", leaf, *leaves)
        tensor._value()
        if axis is not None:
            axis = one_axis(f"vmap: out_axes of {path}", axis, tensor.ndim + 1)
            results.append(snapshot(_moved(level.batch_of(tensor), 0, axis), ARRAY))
        elif level.mark_of(tensor) is None:
            results.append(snapshot(tensor))
        else:
            raise ValueError(f"vmap: out_axes is None for {path}, but that differs by example.")
    return unflatten(structure, results)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return a function that applies `f` to every example of a batch, with one pass of `f`.

    Random draws differ by example. A branch on a value that differs by example raises, as does
    reading one out. Writes to the arguments stay in the call.

    Parameters
    ----------
    f : callable
        A function of one example.
    in_axes : int, None or tuple
        The axis that holds the examples, or None for a value that all share. A tuple has an entry
        for each positional argument, which may be a container like that argument. Keyword
        arguments are mapped along axis 0.
    out_axes : int, None or container
        Where the examples go in the result.

    Examples
    --------
    >>> ta.vmap(ta.grad(lambda w, x: (w * x) ** 2), in_axes=(None, 0))(1.0, np.array([1.0, 2.0]))
    tensor([2., 8.])
    """
    check_callable("vmap", f)

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = [in_axes] * len(args) if _is_axis(in_axes) else in_axes
        if not isinstance(axes, tuple | list) or len(axes) != len(args):
            raise ValueError(
                f"vmap: in_axes is {in_axes!r}, but got {len(args)} positional argument(s). Give "
                "one integer, or a tuple with an entry for each."
            )
        arguments = [(f"argument {at}", *pair) for at, pair in enumerate(zip(args, axes))]
        arguments += [(f"argument {key}", value, 0) for key, value in kwargs.items()]
        batches = _batches(arguments)
        level = Batch(len(next(iter(batches.values()))))

        def call() -> Any:
            given = [_example(level, label, tree, batches) for label, tree, _ in arguments]
            output = f(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
            return _gathered(level, output, out_axes)

        with level, switch(in_transform=True, batches=(*current_mode().batches, level)):
            return call()

    return mapped
