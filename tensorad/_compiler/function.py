"""A compiled function: for each call it replays, records or runs eagerly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from threading import get_ident
from types import FunctionType, MethodType
from typing import Any

from tensorad._compiler import graph, journal
from tensorad._compiler.arguments import Arguments, in_graph
from tensorad._compiler.building import build, source_of
from tensorad._compiler.check import checked_replay
from tensorad._compiler.environment import is_owner
from tensorad._compiler.errors import warn
from tensorad._compiler.families import Families, Family
from tensorad._compiler.interpreter import Interpreter
from tensorad._compiler.locks import Lock
from tensorad._compiler.plan import MISS, Plan, whole_tape
from tensorad._compiler.playback import play_back
from tensorad._compiler.profiling import compiling
from tensorad._compiler.recording import Recording
from tensorad._compiler.replay import Runner
from tensorad._compiler.shortcut import make_shortcut
from tensorad._compiler.stats import CompileStats
from tensorad._compiler.tape import GuardFailed
from tensorad._compiler.variable import Variable
from tensorad._compiler.wrappers import CompiledMethod
from tensorad._core.mode import Mode, current_mode
from tensorad._core.node import can_differentiate
from tensorad._core.tensor import Tensor

_PATIENCE = 10  # seconds to wait for another thread's recording, which may be waiting for us


def _is_computed(tensor: Tensor) -> bool:
    """Whether a tensor is part of a live derivative graph, which only an argument may be."""
    return tensor._view is None and in_graph(tensor) and can_differentiate(tensor._node)


def _any_carried(values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) and value._is_carried() for value in values)


class Compiled:
    """A function that replays its recordings. `compile` makes one."""

    def __init__(
        self, function: Callable[..., Any], backend: str, check: bool, max_recordings: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.stats = CompileStats()
        self._function, self._options = function, (backend, check, max_recordings)
        self._backend, self._check, self._max_recordings = self._options
        self._families = Families(max_recordings)
        self._method: Compiled | None = None
        self._recording = Lock()
        self._repeating: set[int] = set()  # the threads in a call whose recording was refused

    @property
    def _plans(self) -> dict[Any, list[Plan]]:
        """The plans that are kept, by key."""
        return {key: plans for family in self._families for key, plans in family.plans.items()}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        function: Any = self._function
        if instance is None:
            return self
        if type(function) is FunctionType:
            return CompiledMethod(self, instance)
        if isinstance(function, staticmethod | MethodType) or not hasattr(
            type(function), "__get__"
        ):
            return self
        if self._method is None:  # another descriptor, which may bind in a way of its own

            def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
                return function.__get__(instance, type(instance))(*args, **kwargs)

            method.__name__ = getattr(function, "__name__", type(function).__name__)
            self._method = Compiled(method, *self._options)
            self._method.stats = self.stats
        return CompiledMethod(self._method, instance)

    def __getattr__(self, name: str) -> Any:
        """Give the attributes of the function, such as a custom rule's `defjvp`."""
        if name.startswith("__") or name == "_function":
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name == "stats" or not hasattr(self._function, name)
        object.__setattr__(self, name, value) if is_own else setattr(self._function, name, value)

    def __reduce__(self) -> Any:
        """Go by name where the decorator has taken the function's. Any copy records afresh."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self._function, *self._options))

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if mode.readers or mode.in_transform:  # whatever encloses the call must see its ops
            return self._function(*args, **kwargs)
        recent = self._families.recent
        if journal.is_needed:
            return self._among_processes(args, kwargs, mode)
        for shortcut in recent:
            result = shortcut(mode, args, kwargs)
            if result is not MISS:
                self.stats.replays += 1
                if shortcut is not recent[0]:
                    self._families.prefer(shortcut)
                return result
        return self._dispatch(args, kwargs, mode)

    def _among_processes(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode) -> Any:
        with journal.one_call():
            for shortcut in self._families.recent[:1]:
                if (result := shortcut(mode, args, kwargs)) is not MISS:
                    self.stats.replays += 1
                    return result
            return self._dispatch(args, kwargs, mode)

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode
    ) -> tuple[Family | None, Arguments]:
        """Return a call's family, and its arguments with the variables that the family reads."""
        arguments = Arguments(args, kwargs, mode.grad)
        family = self._families.find(arguments.owners)
        if family is not None and family.variables:
            owners, arguments = (
                arguments.owners,
                Arguments(args, kwargs, mode.grad, family.variables),
            )
            arguments.owners = owners
        return family, arguments

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode) -> Any:
        recordings = self.stats.recordings
        family, arguments = self._arguments(args, kwargs, mode)
        if _any_carried(arguments.inputs):  # by a transform in another thread
            return self._eagerly(arguments)
        if family is not None:
            if (result := self._replay(family, arguments, mode)) is not MISS:
                return result
            if arguments.key in family.refused:
                return self._eagerly(arguments)
            if family.attempts_left <= 0:
                self._fall_back(self._exhausted(family.plans.get(arguments.key)))
                return self._plainly(arguments)

        lock = self._recording.current
        if get_ident() in self._repeating or not lock.acquire(timeout=_PATIENCE):
            return self._eagerly(arguments)
        try:  # unless another thread has recorded in the meantime
            rest = self._record(arguments) if self.stats.recordings == recordings else None
        finally:
            lock.release()
        return self._dispatch(args, kwargs, mode) if rest is None else rest()

    def _replay(self, family: Family, arguments: Arguments, mode: Mode) -> Any:
        """Return the result of the first plan that applies, or MISS."""
        shortcuts = family.shortcuts
        for plan in family.plans.get(arguments.key, ()):
            journal.rewind()
            result = (
                checked_replay(plan, arguments, self._function) if self._check else plan(arguments)
            )
            if result is not MISS:
                self.stats.replays += 1
                if not self._check and plan not in shortcuts:
                    shortcuts[plan] = make_shortcut(plan, arguments, mode)
                self._families.served(family, shortcuts.get(plan))
                return result
        return MISS

    def _eagerly(self, arguments: Arguments) -> Any:
        self.stats.eager_calls += 1
        return self._plainly(arguments)

    def _plainly(self, arguments: Arguments) -> Any:
        journal.conclude()
        return self._function(*arguments.args, **arguments.kwargs)

    def _exhausted(self, plans: list[Plan] | None) -> str:
        """Return the reason for a call that fits no plan, and may make none."""
        cause = "this call fits none of them"
        if plans and (changed := plans[-1].environment.change()):
            cause = f"{plans[-1].environment.located(changed)} has changed; pass it as an argument"
        return f"it has made max_recordings={self._max_recordings} recordings, and {cause}"

    @compiling
    def _record(self, arguments: Arguments) -> Callable[[], Any] | None:
        """Record the call if that is still called for, or return None to have it looked at again.

        What is returned gives the result. It may run the function, so no lock must be held then.
        """
        family = self._families.admit(arguments.owners)
        if family is None:
            self._fall_back("it keeps being given new objects, and their recordings go unused")
            return functools.partial(self._plainly, arguments)
        if family.variables is not arguments.variables or family.attempts_left <= 0:
            return None
        plans = family.plans.get(arguments.key)
        if plans and self._follow(family, plans[-1].environment.rebound()):
            return None
        recording = Recording(self._function, arguments)
        environment = recording.environment
        if _any_carried(environment.tensors.values()):
            return functools.partial(self._eagerly, arguments)
        computed = [t for t in environment.tensors.values() if _is_computed(t)]
        if self._follow(family, environment.holders_of(computed)):
            return None
        accept = functools.partial(self._file, family)
        journal.rewind()
        if recording.attempt(accept):
            environment.settle()
            return lambda: recording.result

        def repeat() -> Any:
            self._repeating.add(get_ident())  # or a function that calls itself would record anew
            try:
                journal.conclude()
                recording.repeat(accept)
            finally:
                self._repeating.discard(get_ident())
            return recording.result

        return repeat

    def _follow(self, family: Family, variables: list[Variable]) -> bool:
        """Read these variables as arguments from now on. Return whether any is new."""
        known = {variable.place: variable for variable in (*variables, *family.variables)}
        if is_new := len(known) > len(family.variables):
            self._families.restart(family, tuple(known.values()))
        return is_new

    def _file(self, family: Family, recording: Recording) -> None:
        """Keep a plan for the recording's key, or note that there is none to be had."""
        key = recording.arguments.key
        if (effects := recording.effects) is not None:
            plan = Plan(recording, self._executor(recording))
            if self._check:
                plan.literal = Interpreter(*whole_tape(recording), lambda *_: GuardFailed())
            for segment, _, _ in effects.graph.segments if effects.graph else ():
                segment.build = functools.partial(build, self._backend)
            if recording.retake is not None and not self._check:  # which returns eager numbers
                with journal.repeated():
                    recording.retake.run(plan.executor)
            family.plans[key] = [*family.plans.get(key, ()), plan]
            family.changed_state.discard(key)
            self.stats.recordings += 1
        elif recording.changed_state and self._follow(family, recording.environment.rebound()):
            self.stats.eager_calls += 1
        elif recording.changed_state and key not in family.changed_state:
            family.changed_state.add(key)  # state that is set up on first use changes only once
            self.stats.eager_calls += 1
        else:
            family.refused[key] = [v for v in recording.arguments.objects() if not is_owner(v)]
            self._fall_back(str(recording.refusal))
        family.attempts_left -= 1

    def _executor(self, recording: Recording) -> Runner:
        tape, destinations = whole_tape(recording)
        resident = {*range(len(recording.arguments.inputs), len(tape.inputs))}
        resident.update(
            to.array for to in destinations if to.array >= len(tape.inputs) and to.is_state
        )
        return build(self._backend, tape, destinations, resident)

    def _fall_back(self, reason: str) -> None:
        """Count an eager call, and warn if it is the first."""
        self.stats.eager_calls += 1
        is_first = not self.stats.reasons
        if reason not in self.stats.reasons:
            self.stats.reasons.append(reason)
        if is_first:
            name = getattr(self._function, "__name__", type(self._function).__name__)
            warn(f"compile: {name} runs eagerly, because {reason}.")

    def tape(self, /, *args: Any, **kwargs: Any) -> graph.Tape:
        """Return the optimised tape for these arguments. Tensors and arrays are left unchanged."""
        return graph.optimized_tape(self._function, args, kwargs, self._backend != "replay")

    @compiling
    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """Return the C or CUDA generated for these arguments, which are left unchanged."""
        playback = play_back(self._function, args, kwargs).optimized()
        return source_of(playback.tape, playback.destinations)
