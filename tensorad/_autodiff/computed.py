"""`autograd.grad`: gradients of tensors that have already been computed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from tensorad._autodiff.arguments import zeros_like
from tensorad._autodiff.backward import seed_for
from tensorad._autodiff.batching import vmap
from tensorad._autodiff.graph import descendants
from tensorad._autodiff.reverse import by_serial, is_spent, spent_error, sweep
from tensorad._core.handle import ARRAY
from tensorad._core.mode import GRAD, current_mode
from tensorad._core.node import PICK, SPENT, Node, ancestors
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import stop_gradient
from tensorad._ops.families import total
from tensorad._ops.views import root_of, view


def _as_tensors(label: str, given: Any) -> list[Tensor]:
    tensors = (
        [given] if isinstance(given, Tensor) or not isinstance(given, Iterable) else list(given)
    )
    for at, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"grad: {label}[{at}] is a {type(tensor).__name__}, expected a tensor.")
        if not tensor.requires_grad:
            raise RuntimeError(
                f"grad: {label}[{at}] does not require a gradient. Set requires_grad=True on the "
                "inputs, and compute the outputs from them outside ta.no_grad()."
            )
        tensor._touch()
    if not tensors:
        raise ValueError(f"grad: {label} is empty.")
    return tensors


def _nodes_of(tensor: Tensor, at: int, nodes: dict[Node, None]) -> list[Node]:
    """Return those of `nodes` that stand for the value of `tensor`, or of its base."""
    if tensor._view is not None and tensor._view.layout.repeats:
        raise ValueError(f"grad: inputs[{at}] is a broadcast view. Use a .copy() of it throughout.")
    node: Any = root_of(tensor)._node
    if node.op is not PICK:
        return [node] if node in nodes else []
    return [n for n in nodes if n.op is PICK and (n.inputs, n.params) == (node.inputs, node.params)]


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Return the gradients of `outputs` in `inputs`, as PyTorch does. No `grad` attribute changes.

    A view is the elements of its base, so its gradient counts every use of those elements.

    Parameters
    ----------
    outputs, inputs : Tensor or sequence of Tensor
        An input may be any tensor that the outputs were computed from.
    grad_outputs : optional
        The cotangent of each output. One with a single element needs none.
    retain_graph : bool, optional
        Keep the saved values for another pass. By default, the same as `create_graph`.
    create_graph : bool
        Record the backward pass, so that the gradients can be differentiated.
    only_inputs : bool
        Has no effect, as in PyTorch.
    allow_unused, materialize_grads : bool
        Give None, or zeros, for an input that the outputs do not use. By default that raises.
    is_grads_batched : bool
        Whether `grad_outputs` hold several cotangents along a first axis, as the results then do.

    Examples
    --------
    >>> x = ta.tensor([1.0, 2.0], requires_grad=True)
    >>> (slope,) = ta.autograd.grad((x**3).sum(), x, create_graph=True)
    >>> ta.autograd.grad(slope.sum(), x)
    (tensor([ 6., 12.]),)
    """
    is_single = isinstance(outputs, Tensor) and not isinstance(grad_outputs, tuple | list)
    outputs, inputs = _as_tensors("outputs", outputs), _as_tensors("inputs", inputs)
    if grad_outputs is None or is_single or isinstance(grad_outputs, Tensor):
        grad_outputs = [grad_outputs] * (len(outputs) if grad_outputs is None else 1)
    if len(grad_outputs) != len(outputs):
        raise ValueError(f"grad: got {len(grad_outputs)} grad_outputs for {len(outputs)} outputs.")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True needs allow_unused to be True or None.")
    roots: list[Any] = [output._node for output in outputs]
    starts: list[Any] = [root_of(tensor)._node for tensor in inputs]
    since = min((node.inputs[0] if node.op is PICK else node).serial for node in starts)
    nodes = sorted(ancestors(roots, since), key=by_serial)
    if any(node.op.name == "entry" for node in nodes):  # its ancestors may differ in a replay
        for reader in current_mode().readers:
            reader.escaped(outputs[0], "autograd.grad through a graph begun outside it")
    known = dict.fromkeys(nodes)
    targets = [_nodes_of(tensor, at, known) for at, tensor in enumerate(inputs)]
    if is_spent(nodes) and (not all(targets) or _hides_a_path(nodes, targets)):
        raise spent_error("grad")
    if not (all(targets) or allow_unused or materialize_grads):
        raise RuntimeError(
            f"grad: the outputs were not computed from inputs[{targets.index([])}], or it has been "
            "written to since. Pass allow_unused=True to get None for it."
        )
    wanted = {node for group in targets for node in group}
    ours = descendants(nodes, wanted)
    path = [node for node in reversed(nodes) if not ours.isdisjoint(node.inputs)]
    keep = create_graph if retain_graph is None else retain_graph

    def gradients(*cotangents: Any) -> tuple[Any, ...]:
        seeds: dict[Node, Tensor] = {}
        for output, root, given in zip(outputs, roots, cotangents):
            seed = seed_for("grad", "grad_outputs", output, given, create_graph)
            seeds[root] = total(seeds.get(root), seed)
        found = sweep(
            seeds, path, only=ours, also=wanted, create_graph=create_graph,
            retire=None if keep else SPENT,
        )  # fmt: skip
        return tuple(
            _gradient_in(tensor, total(*map(found.get, group)), create_graph)
            if group or materialize_grads
            else None
            for tensor, group in zip(inputs, targets)
        )

    with GRAD[True] if create_graph else nullcontext():
        return (vmap(gradients) if is_grads_batched else gradients)(*grad_outputs)


def _hides_a_path(nodes: Sequence[Node], targets: list[list[Node]]) -> bool:
    """Whether a spent node, which has forgotten its inputs, may have come from a target."""
    earliest = min(node.serial for group in targets for node in group)
    return any(node.op is SPENT and node.serial > earliest for node in nodes)


def _gradient_in(tensor: Tensor, of_base: Tensor | None, create_graph: bool) -> Tensor:
    if of_base is None:
        return zeros_like(tensor)
    part = of_base if tensor._view is None else view(of_base, layout=tensor._view.layout)
    return snapshot(part if create_graph else stop_gradient(part), ARRAY)
