"""Runs a function under the recorder, and decides whether that call can be replayed."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from typing import Any

from tensorad._autodiff.saved import needs_tensors
from tensorad._backend.cpu import CPU
from tensorad._backend.device import current_backend
from tensorad._backend.errors import DeviceError
from tensorad._backend.protocol import Backend
from tensorad._compiler import journal
from tensorad._compiler.arguments import (
    Arguments,
    holds_only_data,
    in_graph,
    is_handle,
    stand_in,
    write_back,
    writes_are_shared,
)
from tensorad._compiler.disguise import disguised, tests_types
from tensorad._compiler.echo import Echo
from tensorad._compiler.effects import Altered, Survey
from tensorad._compiler.effects import Effects as Effects
from tensorad._compiler.effects import Handle as Handle
from tensorad._compiler.environment import Environment, is_plain
from tensorad._compiler.errors import Unreplayable
from tensorad._compiler.lineage import entry
from tensorad._compiler.memos import on_miss
from tensorad._compiler.reach import environment_of
from tensorad._compiler.recorder import Found
from tensorad._compiler.retake import Retake
from tensorad._compiler.variable import Variable
from tensorad._compiler.wary import DISTURBED, WaryRecorder
from tensorad._core.handle import WEAK
from tensorad._core.mode import switch
from tensorad._core.node import Node, ancestors, can_differentiate, next_serial
from tensorad._core.registry import due_after_backward
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten, unflatten
from tensorad._ops.creation import identity
from tensorad._ops.views import root_of


def _home(arguments: Arguments, environment: Environment) -> Backend:
    """Return the device for host arguments: that of the tensors they may meet, if it is clear."""
    tensors = [
        v for v in (*arguments.inputs, *environment.tensors.values()) if isinstance(v, Tensor)
    ]
    devices = {tensor._backend for tensor in tensors} - {CPU}
    return devices.pop() if len(devices) == 1 else current_backend()


class Recording:
    """One call of a function, run eagerly while it is recorded.

    Afterwards `result` is what the caller gets. Either `effects` is set, or `refusal` says why the
    call cannot be replayed.
    """

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._function, self.arguments = function, arguments
        self.environment = environment_of(function, arguments.objects(), arguments.variables)
        for container in arguments.containers():  # it may be passed as it is, under any name
            self.environment.access.reached(container)
        self.home = _home(arguments, self.environment)
        self.result: Any = None
        self.effects: Effects | None = None
        self.retake: Retake | None = None
        """Set with `effects`. It must run before `attempt` hands the result back, or not at all."""
        self.changed_state = False
        """Whether the only obstacle was a change to state, which may not recur."""
        self.refusal = self.environment.obstacle
        if self.refusal is None and tests_types(arguments.inputs, self.environment):
            self.refusal = "it tests the type of what may be a float or array argument"
        self._start: int | None = None  # the first serial of the call, once it has begun
        self._echo, self._due = Echo(), due_after_backward()
        self._originals = [variable.get() for variable in arguments.variables]
        self._entries: set[Node] = set()
        self._assigned: list[tuple[Variable, Any]] = []
        self._left: list[Tensor] = []  # what the call returns, assigns or leaves in a grad
        self._tensors = [disguised(stand_in(value, self.home), value) for value in arguments.inputs]
        self.recorder = WaryRecorder([*self._tensors, *self.environment.tensors.values()])

    def attempt(self, accept: Callable[[Recording], None]) -> bool:
        """Record the call and `accept` it, or else leave all as it was and return False."""
        try:
            if self.refusal is not None or not self._record():
                self._undo()
                return False
            try:
                accept(self)
            except BaseException:
                self._undo()
                raise
            self._hand_back()
            return True
        except KeyboardInterrupt:  # it may have come between the updates of two parameters
            self._undo()
            raise
        finally:
            self._clean_up()

    def repeat(self, accept: Callable[[Recording], None]) -> None:
        """Make the call that `attempt` could not, with the real arguments, and `accept` it."""
        args, kwargs = self.arguments.args, self.arguments.kwargs
        if self._echo.lines or self._echo.column:
            with Echo(self._echo).installed():
                self.result = self._function(*args, **kwargs)
        else:
            self.result = self._function(*args, **kwargs)
        accept(self)

    def rehearse(self) -> list[Variable]:
        """Record the call, and leave all that it can reach as it was.

        Return the variables that it must be given, because it has put new tensors in them.
        """
        try:
            if self.refusal is None:
                self._record()
            return self.environment.rebound() if self.changed_state else []
        finally:
            self._undo()
            self._clean_up()

    def _undo(self) -> None:
        if self._start is not None:
            self.recorder.undo()
            self.environment.restore()
            for variable, value in zip(self.arguments.variables, self._originals):
                if self.environment.may_assign(variable):
                    variable.set(value)

    def _clean_up(self) -> None:
        """Leave nothing of the recording in the tensors and nodes that outlive it."""
        roots = [*[found.tensor for found in self.recorder.found.values()], *self._left]
        self.recorder.unmark(roots)
        self.retake = None
        if self._start is not None:
            for node in ancestors([t._node for t in roots if t._node is not None], self._start):
                if node.serial > self._start and not needs_tensors(node):
                    node.marks = None
        for tensor in [*self._tensors, *self._left]:
            if tensor._node is not None and tensor._node in self._entries:
                tensor._node = tensor._node.inputs[0]
        for node in self._entries:
            node.op, node.params = identity, {}

    def _begin(self) -> None:
        """Make the arguments the first inputs, and fence off the graphs that they are part of."""
        for tensor in self.environment.tensors.values():
            tensor._drop_views()  # a view that is read afresh gets its node inside the call
        needs_graph = self.arguments.needs_graph
        for tensor in self._tensors:
            if needs_graph and (outer := tensor._node) is not None and in_graph(tensor):
                self._entries.add(node := entry(outer, self.recorder))
                try:
                    tensor._node = None
                    self.recorder.touch(tensor)
                finally:
                    tensor._node = node
                self.recorder.found[id(tensor)].node = node
            self.recorder.touch(tensor)
        self._start = next_serial()

    def _call(self, args: Any, kwargs: dict[str, Any], *values: Any) -> None:
        """Call the function under the recorder, with `values` in the variables."""
        recorder, variables = self.recorder, self.arguments.variables
        for variable, value in zip(variables, values):
            variable.set(value)
        with switch(readers=(recorder,)), self._echo.installed():
            try:
                with on_miss(self.environment.memos, self._stop_at):
                    self.result = self._function(*args, **kwargs)
            finally:
                for variable, value, original in zip(variables, values, self._originals):
                    if (now := variable.get()) is value:
                        variable.set(original)
                    elif self.environment.may_assign(variable):
                        self._assigned.append((variable, now))
                    else:
                        recorder.refusal = recorder.refusal or DISTURBED
            grads = [found.tensor._grad for found in recorder.found.values() if found.grad_set]
            for leaf in self._kept() + grads:
                if isinstance(leaf, Tensor):
                    recorder.touch(leaf)
                    self._left.append(root_of(leaf))

    def _stop_at(self, memo: Any) -> None:
        """Leave it to an eager call to fill a cache. The next recording may find it filled."""
        self.changed_state = self.recorder.refusal is None
        name = self.environment.located(memo.__name__)
        self.recorder.refusal = self.recorder.refusal or f"it keeps filling the cache of {name}"
        raise Unreplayable

    def _kept(self) -> list[Any]:
        """Return the leaves of the result, and of the values that the call gave to variables."""
        return flatten([self.result, *[value for _, value in self._assigned]])[0]

    def _record(self) -> bool:
        """Call the function on the stand-ins. Return whether that can count as the real call."""
        self._begin()
        passed = self.arguments.with_inputs(self._tensors, self.environment.containers)
        leaves, structure = flatten(passed, holds_only_data)
        try:
            self._call(*passed)
        except Unreplayable:
            self.refusal = self.recorder.refusal
            return False
        except Exception as error:
            if self._was_genuine() and self.arguments.structure is None:
                raise
            # It may be the stand-ins' doing, which only the real arguments tell.
            self.refusal = f"with tensors in place of its arrays and floats it raises {error!r}"
            self.changed_state = isinstance(error, DeviceError)  # state may be on its way there
            return False

        now, structure_now = flatten(passed, holds_only_data)
        if structure_now != structure or not all(map(is_, now, leaves)):
            self.refusal = "it changes a list, dict or dataclass among its arguments"
            return False
        if self._stand_ins_mislead():
            self.refusal = "it writes an array or view that is read-only, strided or shares memory"
            return False
        if self._keeps_view_of_view():
            self.refusal = "it returns or keeps a view of an argument that is itself a view"
            return False
        self._conclude()
        return self.refusal is None or self._was_faithful()

    def _was_genuine(self) -> bool:
        """Whether the function met no stand-in, so that it did exactly what an eager call does."""
        return all(map(is_handle, self.arguments.inputs)) and not self.recorder.made_float

    def _was_faithful(self) -> bool:
        """Whether the call has left just what it would have with the real arguments."""
        if self._was_genuine() and self.arguments.structure is None:
            return True
        if self.environment.change() is not None:  # it may have kept a stand-in or a rebuilt list
            return False
        if self.recorder.made_float or self.recorder.stand_in_showed:
            return False
        return self._was_genuine() or all(
            leaf._node is not None  # so eager code has a tensor too, and no array or float
            if isinstance(leaf, Tensor)
            else is_plain(leaf)
            for leaf in self._kept()
        )

    def _is_written(self, found: Found) -> bool:
        return self.recorder.node_of(found.tensor) is not found.input

    def _stand_ins_mislead(self) -> bool:
        found, inputs = self.recorder.found, self.arguments.inputs
        for value, tensor in zip(inputs, self._tensors):
            is_moved = tensor._node is not found[id(tensor)].node
            if tensor is not value and (
                tensor._grad is not None or (is_moved and can_differentiate(tensor._node))
            ):
                return True
        written = {key for key in found if self._is_written(found[key])}
        positions = [at for at, tensor in enumerate(self._tensors) if id(tensor) in written]
        return writes_are_shared(inputs, positions, written, self.environment)

    def _keeps_view_of_view(self) -> bool:
        """Whether the call leaves a view of a stand-in, where eager code's reaches a tensor."""
        pairs = zip(self.arguments.inputs, self._tensors)
        views = {id(t) for value, t in pairs if isinstance(value, Tensor) and t is not value}
        return any(
            isinstance(leaf, Tensor) and leaf._view is not None and id(leaf._view.root) in views
            for leaf in self._kept()
        )

    def _hand_back(self) -> None:
        """Write to the caller's arguments, and take the stand-ins out of what the call leaves."""
        for value, tensor in zip(self.arguments.inputs, self._tensors):
            if tensor is not value and self._is_written(self.recorder.found[id(tensor)]):
                write_back(value, tensor)
        self.result = self._without_stand_ins(self.result)
        for variable, value in self._assigned:
            variable.set(self._without_stand_ins(value))

    def _without_stand_ins(self, tree: Any) -> Any:
        originals = {id(t): value for value, t in zip(self.arguments.inputs, self._tensors)}
        leaves, structure = flatten(tree)
        plain = [originals.get(id(leaf), leaf) for leaf in leaves]
        plain = [v.item() if isinstance(v, Tensor) and v._kind == WEAK else v for v in plain]
        return tree if all(map(is_, plain, leaves)) else unflatten(structure, plain)

    def _conclude(self) -> None:
        """Set `effects`, or else `refusal`."""
        environment = self.environment
        self.recorder.check_closures()
        if any(found.grad_set or found.grad_read for found in self.recorder.found.values()):
            due, label = self._due, "which models average their gradients"
            environment.watch_fact(
                label, lambda: not journal.is_needed or due_after_backward() == due
            )
        if generator := environment.generator_used():
            where = environment.located(generator)
            self.refusal = f"it draws from the random generator {where}; use ta.random"
        elif self.recorder.refusal is not None:
            self.refusal = self.recorder.refusal
            self.changed_state = self.refusal == DISTURBED
        elif (switches := environment.switched()) is None:
            where = environment.located(str(environment.change()))
            self.refusal, self.changed_state = f"it changes Python state: {where}", True
        else:
            assert self._start is not None
            assigned = self._assigned + [(variable, variable.get()) for variable in switches]
            try:
                survey = Survey(self.recorder, self._tensors)
                self.effects = survey.effects(self.result, assigned, self._start)
                self.retake = Retake(survey, self.effects)
            except Unreplayable as obstacle:
                self.refusal, self.changed_state = str(obstacle), isinstance(obstacle, Altered)
