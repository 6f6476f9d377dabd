"""`grad` and `value_and_grad`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorad._autodiff.reverse import by_serial, is_spent, spent_error, sweep, unit_seed, zeros_for
from tensorad._core.dispatch import apply
from tensorad._core.handle import COMPUTED, WEAK
from tensorad._core.mode import current_mode, switch
from tensorad._core.node import ARGUMENT, CLOSED, LEAF, Marker, Node, ancestors, next_serial
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import Structure, flatten, unflatten
from tensorad._ops.creation import as_tensor, convert, identity, stop_gradient

ArgNums = int | Sequence[int]


def _fresh_input(name: str, leaf: Any, position: int) -> tuple[Tensor, Node, Node | None]:
    """Return a new handle to an argument, its own new node, and the caller's node behind it.

    A transform differentiates with respect to its own nodes alone, so nested transforms cannot
    confuse their perturbations, and writes to the handle never reach the caller.
    """
    if not isinstance(leaf, Tensor | np.ndarray | np.generic | float | int) and not hasattr(
        leaf, "__array__"
    ):
        raise TypeError(
            f"{name}: argument {position} holds a {type(leaf).__name__}, but only tensors, arrays "
            "and floats, or containers of them, can be differentiated. Leave it out of argnums."
        )
    source = convert(name, leaf, None, None)
    if source.dtype.kind != "f":
        raise TypeError(
            f"{name}: argument {position} has dtype {source.dtype}, but only real floating values "
            "can be differentiated. Pass floats, such as 1.0 for 1, or leave it out of argnums."
        )
    handle: Tensor = apply(identity, source)
    is_number = isinstance(leaf, float | np.generic)
    handle._kind = WEAK if type(leaf) is float else COMPUTED if is_number else source._kind
    outer = None if handle._node is None else source._node
    handle._node = Node(ARGUMENT, (), {}, handle.shape, handle.dtype, handle._backend)
    return handle, handle._node, outer


def _shielded(value: Any) -> Any:
    """Return an argument that is not differentiated, such that writes to it stay in the call.

    Lists, dicts and other objects pass as they are: the function may be meant to change them.
    """
    if isinstance(value, Tensor):
        return value if value._is_leaf() else snapshot(value, value._kind)
    if isinstance(value, np.ndarray):
        return value.copy(order="K") if value.flags.writeable else value
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(_shielded, value))
    return value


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
            "must return one real floating number. Reduce it, with .sum() for example."
        )
    return value


def _is_open(node: Node) -> bool:
    """Whether a derivative might flow on from `node`, which is at the edge of a transform."""
    return node.op in (LEAF, ARGUMENT) or not isinstance(node.op, Marker)


def _descendants(nodes: Sequence[Node], sources: set[Node]) -> set[Node]:
    """Return `sources` and those of `nodes`, earliest first, that depend on one of them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _differentiate(
    name: str,
    f: Callable[..., Any],
    positions: Sequence[int],
    has_aux: bool,
    args: list[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, list[Any]]:
    """Return what `f` returns, and its gradient in each of the arguments at `positions`."""
    mode, start = current_mode(), next_serial()
    inputs: dict[Node, Node | None] = {}  # ours, each with the caller's behind it
    trees: list[tuple[Structure, list[Node]]] = []
    args = [arg if at in positions else _shielded(arg) for at, arg in enumerate(args)]
    kwargs = {key: _shielded(value) for key, value in kwargs.items()}
    for position in positions:
        leaves, structure = flatten(args[position])
        fresh = [_fresh_input(name, leaf, position) for leaf in leaves]
        args[position] = unflatten(structure, [handle for handle, _, _ in fresh])
        inputs.update({node: outer for _, node, outer in fresh})
        trees.append((structure, [node for _, node, _ in fresh]))
        del fresh

    try:
        with switch(grad=True, in_transform=True):
            output = f(*args, **kwargs)
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(f"{name}: with has_aux=True the function must return (number, extra).")
        value = _scalar_output(name, output[0] if has_aux else output)
        extras, extra_structure = flatten(output[1] if has_aux else ())
        results = [value, *extras]
        tensors = [result for result in results if isinstance(result, Tensor)]
        for tensor in tensors:
            tensor._touch()

        nodes = ancestors([t._node for t in tensors if t._node is not None], since=start)
        nodes.sort(key=by_serial)
        if is_spent([node for node in nodes if node.serial > start]):
            raise spent_error(name)
        ours = _descendants(nodes, set(inputs))
        # The results stay differentiable in whatever else differentiable the function read.
        edge = [n for n in nodes if n.serial < start or n.op is LEAF]
        outside = {n for n in edge if _is_open(n)} | {n for n in inputs if inputs[n] is not None}
        still_open = _descendants(nodes, outside) if mode.grad else set()

        found: dict[Node, Tensor] = {}
        if value._node in ours:
            assert value._node is not None
            create_graph = value._node in still_open
            found = sweep(
                value._node,
                unit_seed(value),
                [node for node in reversed(nodes) if node in ours],
                only=ours,
                create_graph=create_graph,
                retire=None if still_open else CLOSED,
            )
    finally:
        for node, outer in inputs.items():
            if outer is None:
                node.retire(CLOSED)
            else:
                node.op, node.inputs = identity, (outer,)

    def handed_back(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        result = snapshot(result) if result._node in still_open else stop_gradient(result)
        result._kind = COMPUTED
        return result

    value, *extras = map(handed_back, results)
    gradients = [
        unflatten(structure, [found[n] if n in found else zeros_for(n) for n in members])
        for structure, members in trees
    ]
    return (value, unflatten(extra_structure, extras)) if has_aux else value, gradients


def _fill(name: str, out: Any, gradient: Any) -> Any:
    """Write `gradient` into the arrays or tensors of `out`, once all are known to fit."""
    targets, structure = flatten(out)
    parts, expected = flatten(gradient)
    if structure != expected:
        raise ValueError(f"{name}: out= must have the structure of the differentiated arguments.")
    for target, part in zip(targets, parts):
        if not isinstance(target, Tensor | np.ndarray) or target.dtype.kind != "f":
            raise TypeError(f"{name}: out= must hold floating NumPy arrays or tensors.")
        if target.shape != part.shape:
            raise ValueError(f"{name}: out= has shape {target.shape}, expected {part.shape}.")
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise ValueError(f"{name}: out= holds a read-only array. Pass a copy.")
    for target, part in zip(targets, parts):
        target[...] = part if isinstance(target, Tensor) else np.asarray(part)
    return out


def _transform(
    name: str, f: Callable[..., Any], argnums: ArgNums, has_aux: bool
) -> Callable[..., tuple[Any, Any]]:
    if not callable(f):
        raise TypeError(f"{name}: got {type(f).__name__}, expected a function.")
    asked = tuple(argnums) if isinstance(argnums, Iterable) else (operator.index(argnums),)
    is_single = not isinstance(argnums, Iterable)

    def transformed(*args: Any, out: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        if any(not -len(args) <= position < len(args) for position in asked):
            raise TypeError(
                f"{name}: argnums is {argnums}, but got {len(args)} positional argument(s)."
            )
        positions = [position % len(args) for position in asked]
        if len(set(positions)) < len(positions):
            raise ValueError(f"{name}: argnums {argnums} names one argument twice.")
        value, gradients = _differentiate(name, f, positions, has_aux, list(args), kwargs)
        gradient = gradients[0] if is_single else tuple(gradients)
        return value, gradient if out is None else _fill(name, out, gradient)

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
    return functools.wraps(f, updated=())(_transform("value_and_grad", f, argnums, has_aux))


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
    both = _transform("grad", f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient
