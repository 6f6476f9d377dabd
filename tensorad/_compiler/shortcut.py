"""A plan's usual call as straight-line Python.

A small step runs for some tens of microseconds, and the loops in `Arguments` and `Plan` would add
half as much again. So the case in which nothing has changed since the last replay is written out:
one long condition, the native call, and the results. A shortcut decides nothing of its own. If any
part of the condition fails, it leaves the call to the general path.

Every object is bound to a generated name, so nothing that a user wrote reaches the source.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from sys import getrefcount
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.device import current_backend
from tensorad._compiler.arguments import Arguments
from tensorad._compiler.plan import HELD_ONCE, MISS, UNTOUCHED, Plan
from tensorad._compiler.recording import Handle
from tensorad._core.handle import WEAK
from tensorad._core.mode import Mode
from tensorad._core.tensor import Tensor, wrap
from tensorad._core.tree import unflatten

Shortcut = Callable[[Mode, tuple[Any, ...]], Any]
"""Takes the mode and the positional arguments, and returns the result or MISS."""

_MOST_ARGUMENTS = 12
_MOST_GUARDS = 2000  # beyond this, compiling the condition takes longer than it is likely to save


def _is_simple(plan: Plan, arguments: Arguments) -> bool:
    """Whether the call only reads its flat arguments on the CPU, and returns new tensors."""
    effects, args = plan.effects, arguments.args
    tensors = [value for value in arguments.inputs if isinstance(value, Tensor)]
    return (
        arguments.structure is None
        and len(args) <= _MOST_ARGUMENTS
        and len(arguments.inputs) == sum(type(arg) in (Tensor, np.ndarray, float) for arg in args)
        and all(t._node is None and id(t) not in plan.environment.tensors for t in tensors)
        and len(plan.environment) + len(plan.versions) <= _MOST_GUARDS
        and not effects.grads_found
        and all(
            slot in effects.captured_slots for slot in [*effects.written, *dict(effects.grads_set)]
        )
        and all(h.view is None and h.slot >= len(effects.inputs) for h in effects.handles())
        and all(node.backend is CPU for node in effects.inputs)
        and all(made.backend is CPU and made.kind != WEAK for made in plan.made)
    )


def make_shortcut(plan: Plan, arguments: Arguments, mode: Mode) -> Shortcut | None:
    """Return the shortcut for calls like the one that `plan` has just served, if there is one."""
    if not _is_simple(plan, arguments):
        return None
    names: dict[str, Any] = {"MISS": MISS, "CPU": CPU, "count": getrefcount, "wrap": wrap}

    def name(value: Any) -> str:
        names[key := f"g{len(names)}"] = value
        return key

    effects, args = plan.effects, [f"a{number}" for number in range(len(arguments.args))]
    conditions = [
        f"mode.grad is {name(mode.grad)}",
        f"{name(current_backend)}() is {name(current_backend())}",
    ]
    arrays = []
    for arg, value in zip(args, arguments.args):
        conditions += _conditions_on(arg, value, plan, name)
        if type(value) is float:
            arrays.append(f"{name(np.array)}({arg})")
        elif type(value) in (Tensor, np.ndarray):
            arrays.append(arg if type(value) is np.ndarray else f"{arg}._array")
    shareable = [
        arg for arg, value in zip(args, arguments.args) if type(value) in (Tensor, np.ndarray)
    ]
    conditions += [f"{first} is not {second}" for first, second in combinations(shareable, 2)]
    conditions += plan.environment.conditions(name)
    versions = name(plan.versions)
    conditions += [f"{name(t)}._version == {versions}[{at}]" for at, t in enumerate(plan.watched)]
    conditions += [f"count({name(tensor)}._array) == {HELD_ONCE}" for tensor in plan.state]
    arrays += [f"{name(tensor)}._array" for tensor in effects.captured]

    before, after = [], []
    for slot, made in enumerate(plan.made, len(effects.inputs)):
        fresh = (
            f"t{slot} = wrap(CPU.empty({name(made.shape)}, {name(made.dtype)}), CPU, {made.kind})"
        )
        arrays.append(f"t{slot}._array")
        if made.owner is None:
            before.append(fresh)
            continue
        grad = f"{name(made.owner)}._grad"
        before += [
            f"if {grad} is not None and {grad}._version == {UNTOUCHED} and count({grad}) == "
            f"{HELD_ONCE} and count({grad}._array) == {HELD_ONCE}: t{slot} = {grad}",
            f"else: {fresh}; t{slot}._version = {UNTOUCHED}",
        ]
    for owner, handle in effects.grads_set:
        tensor = effects.captured[effects.captured_slots.index(owner)]
        after.append(f"{name(tensor)}._grad = {handle and f't{handle.slot}'}")
    results = [f"t{leaf.slot}" if type(leaf) is Handle else name(leaf) for leaf in effects.results]
    tree = f"{name(unflatten)}({name(effects.structure)}, [{', '.join(results)}])"

    body = [
        "try:",
        f"    [{', '.join(args)}] = args",
        f"    if not ({' and '.join(conditions)}): return MISS",
        "except Exception: return MISS",
        *before,
        f"if not {name(plan.executor.run)}([{', '.join(arrays)}]): return MISS",
        *after,
        f"return {results[0] if effects.structure is None else tree}",
    ]
    exec(compile("\n    ".join(["def shortcut(mode, args):", *body]), "<replay>", "exec"), names)
    return names.pop("shortcut")  # left in its own globals, it would be a reference cycle


def _conditions_on(arg: str, value: Any, plan: Plan, name: Callable[[Any], str]) -> list[str]:
    """Return the conditions under which the argument called `arg` is as good as `value`."""
    if type(value) not in (Tensor, np.ndarray, float):
        return [f"{arg} is {name(value)}"]
    conditions, array = [f"type({arg}) is {name(type(value))}"], arg
    if type(value) is float:
        return conditions
    if type(value) is Tensor:
        array = f"{arg}._array"
        conditions += [
            f"{arg}._node is None and {arg}._kind == {value._kind} and {arg}._backend is CPU",
            f"id({arg}) not in {name(plan.environment.tensors)}",
            f"{arg}._view is None"
            if value._view is None
            else f"id({arg}._view.root) not in {name(plan.state_ids)}",
        ]
    like = f"{array}.shape == {name(value.shape)} and {array}.dtype is {name(value.dtype)}"
    return [*conditions, like, f"{array}.flags.carray"]
