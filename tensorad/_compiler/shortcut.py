"""A plan's usual call as straight-line Python.

A small step runs for some microseconds, and the loops in `Arguments` and `Plan` would take several
times as long. So the case in which nothing has changed since the last replay is written out: the
arguments taken apart, one long condition, the native call, and the results. A shortcut decides
nothing of its own. If any part of the condition fails, it leaves the call to the general path.

Every object is bound to a generated name, so nothing that a user wrote reaches the source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import combinations
from sys import getrefcount
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.device import current_backend
from tensorad._backend.protocol import Backend
from tensorad._compiler.arguments import Arguments, is_float, is_handle, standing
from tensorad._compiler.effects import Handle
from tensorad._compiler.environment import is_plain
from tensorad._compiler.plan import HELD_ONCE, MISS, UNTOUCHED, Plan
from tensorad._core.handle import WEAK, View
from tensorad._core.mode import Mode
from tensorad._core.tensor import Tensor, wrap
from tensorad._core.tree import Structure, unflatten
from tensorad._ops.views import attach

Shortcut = Callable[[Mode, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the mode, the arguments and the keywords, and returns the result or MISS."""

_MOST_TERMS = 2000  # beyond this, compiling the source takes longer than it is likely to save
_MOST_PAIRED = 4  # so many objects are told apart faster in pairs than by a set


def _is_simple(plan: Plan, arguments: Arguments) -> bool:
    """Whether the call needs no stand-in."""
    effects, inputs = plan.effects, arguments.inputs
    handled = {slot for slot, _ in effects.grads_set + effects.grads_found} | plan.stood_in
    terms = len(plan.environment) + len(plan.watched) + len(arguments.leaves) + len(plan.made)
    return (
        terms + len(effects.results) <= _MOST_TERMS
        and all(is_handle(inputs[slot]) for slot in handled if slot < len(inputs))
        and not any(hasattr(value, "__dict__") for value in inputs)
    )


def _overlap(written: list[np.ndarray], arrays: list[np.ndarray]) -> bool:
    return any(a is not b and np.may_share_memory(a, b) for a in written for b in arrays)


def _ids(names: list[str]) -> str:
    return f"{{{', '.join(f'id({name})' for name in names)}}}"


def _is_ordered(array: str, backend: Backend, is_written: bool = True) -> str:
    """Return the condition that an executor can take `array` as it is."""
    if backend is not CPU:
        return f"{array}.flags.c_contiguous"
    if is_written:
        return f"{array}.flags.carray"
    return f"({array}.flags.carray or {array}.flags.c_contiguous and {array}.flags.aligned)"


class _Writer:
    """Writes one shortcut. `tensors` and `arrays` hold an expression for each slot."""

    def __init__(self, plan: Plan, arguments: Arguments) -> None:
        self._plan, self._arguments = plan, arguments
        self.names: dict[str, Any] = {"MISS": MISS, "count": getrefcount, "wrap": wrap}
        self._known: dict[int, str] = {}
        self._checks: list[str] = []
        self._leaves: list[str] = []
        self._containers: list[str] = []
        self._tensors: list[str] = []
        self._arrays: list[str] = []

    def _name(self, value: Any) -> str:
        """Return the one name of an object: past 128 names, each load takes two instructions."""
        key = self._known.setdefault(id(value), f"g{len(self.names)}")
        self.names[key] = value
        return key

    def _is_unshared(self, array: str, backend: Backend) -> str:
        """Return the condition that nothing else holds an array that was once its holder's own."""
        if backend is CPU:
            return f"count({array}) == {HELD_ONCE}"
        return f"{self._name(backend)}.is_exclusive({array})"

    def _at_home(self, array: str) -> str:
        """Return the expression for a NumPy array on the plan's device."""
        home = self._plan.home
        return array if home is CPU else f"{self._name(home)}.from_host({array})"

    def _require(self, *conditions: str) -> None:
        if conditions:
            self._checks.append(f"if not ({' and '.join(conditions)}): return MISS")

    def source(self, mode: Mode) -> str:
        """Return the source of a function called `shortcut`."""
        plan, name = self._plan, self._name
        self._take_arguments_apart()
        self._check_leaves()
        self._check_aliasing()
        self._require(
            f"mode.grad is {name(mode.grad)}",
            f"{name(current_backend)}() is {name(current_backend())}",
            *plan.environment.conditions(name),
        )
        self._check_captured()
        self._check_grads()
        lines = ["try:", *[f"    {check}" for check in self._checks]]
        lines += ["except Exception: return MISS", *self._before()]
        lines.append(f"if not {name(plan.executor.run)}([{', '.join(self._arrays)}]): return MISS")
        after = list(self._after())
        if plan.effects.assigned:  # all of them or none, as in `Plan`
            indented = [f"    {line}" for line in after]
            again = ["except KeyboardInterrupt:", *indented[:-1], "    raise"]
            after = ["try:", *indented, *again]
        lines += after
        if plan.locks:
            held = ", ".join(f"{name(lock)}.current" for lock in plan.locks)
            lines = [f"with {held}:", *[f"    {line}" for line in lines]]
        return "\n    ".join(["def shortcut(mode, args, kwargs):", *lines])

    def _take_arguments_apart(self) -> None:
        arguments = self._arguments
        flat = (tuple, None, (None,) * len(arguments.args)), (dict, (), ())
        parts: Any = flat if arguments.structure is None else arguments.structure[2]
        args, kwargs, *values = parts
        self._require(f"len(args) == {len(args[2])}")  # an exception would be a slow way to miss
        self._open("args", args)
        self._open("kwargs", kwargs)
        self._check_containers()
        for number, (variable, structure) in enumerate(zip(arguments.variables, values)):
            self._checks.append(f"v{number} = {self._name(variable.get)}()")
            self._take_apart(f"v{number}", structure)

    def _take_apart(self, tree: str, structure: Structure) -> None:
        if structure is None:
            self._leaves.append(tree)
        else:
            self._require(f"type({tree}) is {self._name(structure[0])}")
            self._containers.append(tree)
            self._open(tree, structure)

    def _open(self, tree: str, structure: Any) -> None:
        kind, keys, children = structure
        parts = [f"{tree}_{number}" for number in range(len(children))]
        if keys is None:
            items = tree
        elif issubclass(kind, dict):
            self._require(f"[*{tree}] == {self._name(list(keys))}" if keys else f"not {tree}")
            if any(type(key) is not str for key in keys):  # 1 equals 1.0 and True
                kinds = self._name(list(map(type, keys)))
                self._require(f"[*map(type, {tree})] == {kinds}")
            items = f"{tree}.values()" if keys else ""
        else:  # a dataclass, which must have no attribute beyond its fields
            self._require(f"{self._name(set(keys))}.issuperset(getattr({tree}, '__dict__', ()))")
            items = f"[{', '.join(f'getattr({tree}, {self._name(key)})' for key in keys)}]"
        if items:
            self._checks.append(f"[{', '.join(parts)}] = {items}")
        for part, child in zip(parts, children):
            self._take_apart(part, child)

    def _check_containers(self) -> None:
        """Require the same containers to be, or not to be, ones that the function can name."""
        named = self._plan.environment.containers
        kinds = set(named.values())
        for tree, value in zip(self._containers, self._arguments.containers(), strict=True):
            if id(value) in named:
                self._require(f"id({tree}) == {id(value)}")
            elif type(value) in kinds:
                self._require(f"id({tree}) not in {self._name(named)}")

    def _check_leaves(self) -> None:
        """Require each leaf to be as good as the one in hand, and note the inputs among them."""
        inputs, name = self._arguments.inputs, self._name
        seen: dict[int, str] = {}
        for leaf, value in zip(self._leaves, self._arguments.leaves):
            slot = len(self._tensors)
            if id(value) in seen:
                self._require(f"{leaf} is {seen[id(value)]}")
            elif slot < len(inputs) and value is inputs[slot]:
                self._require(f"type({leaf}) is {name(type(value))}")
                self._tensors.append(leaf)
                if is_float(value):
                    self._arrays.append(self._at_home(f"{name(np.array)}({leaf})"))
                else:
                    seen[id(value)] = leaf
                    self._check_array(leaf, value, slot in self._plan.written)
            elif type(value) in (int, str):
                self._require(f"type({leaf}) is {name(type(value))} and {leaf} == {name(value)}")
            elif is_plain(value):
                self._require(f"{leaf} is {name(value)}")
            else:  # the environment guards the id, and we must not keep the object alive
                self._require(f"id({leaf}) == {id(value)}")

    def _check_array(self, leaf: str, value: Any, is_written: bool) -> None:
        plan, name, array = self._plan, self._name, leaf
        if isinstance(value, Tensor):
            array, captured = f"{leaf}._array", plan.environment.tensors
            self._require(
                f"{leaf}._node is None"
                if value._node is None
                else f"{name(standing)}({leaf}._node) is {name(standing(value._node))}",
                *([] if value.shape else [f"{leaf}._kind == {value._kind}"]),
                f"{leaf}._backend is {name(value._backend)} and not {leaf}._marks",
                f"{leaf} is {name(value)}"
                if id(value) in captured
                else f"id({leaf}) not in {name(captured)}",
                f"{leaf}._view is None"
                if value._view is None
                else f"id({leaf}._view.root) not in {name(plan.state_ids)}",
            )
        like = f"{array}.shape == {name(value.shape)} and {array}.dtype == {name(value.dtype)}"
        is_tensor = isinstance(value, Tensor)
        self._require(like, _is_ordered(array, value._backend if is_tensor else CPU, is_written))
        self._arrays.append(array if is_tensor else self._at_home(array))

    def _check_aliasing(self) -> None:
        """Require that no two inputs are one, and that no write to one could reach another."""
        plan, name = self._plan, self._name
        inputs = dict(zip(self._tensors, self._arguments.inputs))
        written = [self._tensors[slot] for slot in sorted(plan.written) if slot < len(inputs)]
        arrays = [leaf for leaf, value in inputs.items() if type(value) is np.ndarray]
        tensors = {leaf: value for leaf, value in inputs.items() if isinstance(value, Tensor)}
        for alike in (arrays, list(tensors)):
            if len(alike) > _MOST_PAIRED:
                self._require(f"len({_ids(alike)}) == {len(alike)}")
            else:
                self._require(*[f"{a} is not {b}" for a, b in combinations(alike, 2)])
        views = [leaf for leaf, value in tensors.items() if value._view is not None]
        self._require(
            *[f"{v}._view.root is not {w}" for v in views for w in written if w in tensors]
        )
        if targets := ", ".join(leaf for leaf in written if leaf in arrays):
            owning = " and ".join(f"{leaf}.base is None" for leaf in arrays)
            self._require(f"{owning} or not {name(_overlap)}([{targets}], [{', '.join(arrays)}])")
            for held in map(name, plan.environment.arrays):
                shares = name(np.may_share_memory)
                self._require(*[f"not {shares}({w}, {held})" for w in written if w in arrays])

    def _check_captured(self) -> None:
        plan, name = self._plan, self._name
        versions = ", ".join(f"{name(tensor)}._version" for tensor in plan.watched)
        self._require(f"[{versions}] == {name(plan.versions)} or {name(plan.check_captured)}()")
        self._require(*[self._is_unshared(f"{name(t)}._array", t._backend) for t in plan.state])
        self._tensors += map(name, plan.effects.captured)
        self._arrays += [f"{tensor}._array" for tensor in self._tensors[len(self._arrays) :]]

    def _check_grads(self) -> None:
        """Require the gradients that the function reads to be there, or not, as they were."""
        plan, name, grads = self._plan, self._name, []
        for slot, was_there in plan.effects.grads_found:
            if not was_there:
                self._require(f"{self._tensors[slot]}._grad is None")
                continue
            grad, like = f"d{slot}", plan.effects.inputs[slot]
            self._checks.append(f"{grad} = {self._tensors[slot]}._grad")
            self._require(
                f"{grad}._node is None and {grad}._view is None",
                f"{grad}._backend is {name(like.backend)}",
                f"{grad}._array.shape == {name(like.shape)}",
                _is_ordered(f"{grad}._array", like.backend),
                f"{grad}._array.dtype == {name(like.dtype)}",
                f"id({grad}) not in {name(plan.environment.tensors)}",
            )
            grads.append(grad)
        if grads:
            roots = [
                leaf if value._view is None else f"{leaf}._view.root"
                for leaf, value in zip(self._tensors, self._arguments.inputs)
                if isinstance(value, Tensor)
            ]
            self._require(f"len({_ids(grads)}.difference({_ids(roots)})) == {len(grads)}")
        self._tensors += grads
        self._arrays += [f"{grad}._array" for grad in grads]

    def _before(self) -> Iterator[str]:
        """Yield the lines that provide the buffers to be written."""
        plan, name = self._plan, self._name
        yield from [f"{self._tensors[slot]}._own()" for slot in plan.written & plan.stood_in]
        handled = {handle.slot for handle in plan.effects.handles()}
        for slot, made in enumerate(plan.made, len(self._tensors)):
            is_small, backend = np.prod(made.shape) < made.backend.small, name(made.backend)
            empty = name(np.empty) if is_small else f"{backend}.empty"
            array = f"{empty}({name(made.shape)}, {name(made.dtype)})"
            self._tensors.append(f"t{slot}")
            self._arrays.append(f"t{slot}._array" if slot in handled else f"t{slot}")
            fresh = f"t{slot} = " + (
                f"wrap({array}, {backend}, {made.kind})" if slot in handled else array
            )
            if made.owner is None:
                yield fresh if made.node is None else f"{fresh}; t{slot}._node = {name(made.node)}"
                continue
            grad = f"{name(made.owner)}._grad"
            unshared = self._is_unshared(f"{grad}._array", made.backend)
            yield (
                f"if {grad} is not None and {grad}._version == {UNTOUCHED} and count({grad}) == "
                f"{HELD_ONCE} and {unshared}: t{slot} = {grad}"
            )
            yield f"else: {fresh}; t{slot}._version = {UNTOUCHED}"

    def _after(self) -> Iterator[str]:
        """Yield the lines that leave the results where the function would."""
        effects, name = self._plan.effects, self._name
        yield from [f"t{slot}._make_leaf()" for slot in effects.leaves]
        if effects.graph is not None:
            slots = f"[{', '.join(self._tensors)}], [{', '.join(self._arrays)}]"
            yield f"{name(effects.graph.attach)}({slots})"
        for slot, handle in effects.grads_set:
            yield f"{self._tensors[slot]}._grad = {self._leaf(handle)}"
        for variable, leaves, structure in effects.assigned:
            yield f"{name(variable.set)}({self._tree(iter(leaves), structure)})"
        yield f"return {self._tree(iter(effects.results), effects.structure)}"

    def _leaf(self, leaf: Any) -> str:
        if type(leaf) is not Handle:
            return self._name(leaf)
        tensor, plan, name = self._tensors[leaf.slot], self._plan, self._name
        if leaf.view is not None:
            return f"{name(attach)}({name(View)}({tensor}, *{name(leaf.view)}))"
        made = leaf.slot - len(plan.effects.inputs)
        return f"{tensor}._array.item()" if made >= 0 and plan.made[made].kind == WEAK else tensor

    def _tree(self, leaves: Iterator[Any], structure: Structure) -> str:
        if structure is None:
            return self._leaf(next(leaves))
        kind, keys, children = structure
        parts = "".join(f"{self._tree(leaves, child)}, " for child in children)
        if kind in (tuple, list):
            return f"({parts})" if kind is tuple else f"[{parts}]"
        shell = self._name((kind, keys, (None,) * len(children)))
        return f"{self._name(unflatten)}({shell}, [{parts}])"


def make_shortcut(plan: Plan, arguments: Arguments, mode: Mode) -> Shortcut | None:
    """Return the shortcut for calls like the one that `plan` has just served, if there is one."""
    if not _is_simple(plan, arguments):
        return None
    writer = _Writer(plan, arguments)
    try:
        code = compile(writer.source(mode), "<replay>", "exec")
    except (SyntaxError, RecursionError):  # more nested brackets or locks than Python allows
        return None
    exec(code, writer.names)
    return writer.names.pop("shortcut")  # left in its own globals, it would be a reference cycle
