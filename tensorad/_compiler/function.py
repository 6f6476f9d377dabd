"""A compiled function: for each call it replays, records or runs eagerly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from tensorad._backend.cpu import CPU
from tensorad._compiler import graph
from tensorad._compiler.arguments import Arguments
from tensorad._compiler.check import checked_replay
from tensorad._compiler.emit import has_native_form
from tensorad._compiler.errors import ToolchainError, warn
from tensorad._compiler.native import Listing, NativeExecutor
from tensorad._compiler.passes import optimize
from tensorad._compiler.placement import Destination, Program, place
from tensorad._compiler.plan import MISS, Plan, whole_tape
from tensorad._compiler.profiling import compiling
from tensorad._compiler.recording import Recording
from tensorad._compiler.replay import Executor
from tensorad._compiler.schedule import schedule
from tensorad._compiler.shortcut import Shortcut, make_shortcut
from tensorad._compiler.tape import Tape
from tensorad._core.mode import Mode, current_mode

_toolchain_faults: set[str] = set()  # those that this process has already warned of


@dataclass
class CompileStats:
    """How the calls of a compiled function were served.

    Attributes
    ----------
    recordings : int
        Calls that ran eagerly and were recorded.
    replays : int
        Calls that a plan served.
    eager_calls : int
        Calls that ran eagerly and gave no plan.
    reasons : list of str
        Why they did, each reason once.
    """

    recordings: int = 0
    replays: int = 0
    eager_calls: int = 0
    reasons: list[str] = field(default_factory=list)


def _program(tape: Tape, destinations: list[Destination], native: bool) -> Program:
    is_native = has_native_form if native else lambda node: False
    return place(tape, schedule(tape, is_native), destinations, is_native)


def _on_cpu(tape: Tape) -> bool:
    return all(node.backend is CPU for node in tape.nodes)


class Compiled:
    """A function that replays its recordings. `compile` makes one."""

    def __init__(
        self, function: Callable[..., Any], backend: str, check: bool, max_recordings: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.stats = CompileStats()
        self._function, self._options = function, (backend, check, max_recordings)
        self._backend, self._check, self._attempts_left = self._options
        self._plans: dict[Any, list[Plan]] = {}
        self._refused: dict[Any, Any] = {}  # the objects whose ids are in each key
        self._changed_state: set[Any] = set()
        self._shortcuts: dict[Plan, Shortcut | None] = {}
        self._shortcut: Shortcut | None = None  # that of the last plan used

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._function, FunctionType)
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        """Give the attributes of a compiled module, such as `parameters` and `eval`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name == "stats" or not hasattr(self._function, name)
        object.__setattr__(self, name, value) if is_own else setattr(self._function, name, value)

    def __reduce__(self) -> Any:
        """Pickle and copy the function and the options. The copy records afresh."""
        return Compiled, (self._function, *self._options)

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if mode.readers or mode.in_transform:  # whatever encloses the call must see its ops
            return self._function(*args, **kwargs)
        if (shortcut := self._shortcut) and not kwargs:
            result = shortcut(mode, args)
            if result is not MISS:
                self.stats.replays += 1
                return result
        return self._dispatch(Arguments(args, kwargs, mode.grad), mode)

    def _dispatch(self, arguments: Arguments, mode: Mode) -> Any:
        plans = self._plans.get(arguments.key, ())
        for plan in () if arguments.needs_graph else plans:
            result = (
                checked_replay(plan, arguments, self._function) if self._check else plan(arguments)
            )
            if result is not MISS:
                self.stats.replays += 1
                if not self._check and plan not in self._shortcuts:
                    self._shortcuts[plan] = make_shortcut(plan, arguments, mode)
                self._shortcut = self._shortcuts.get(plan)
                return result
        if arguments.key in self._refused:
            self.stats.eager_calls += 1
        elif self._attempts_left > 0:
            return self._record(arguments)
        else:
            changed = plans and plans[-1].environment.change()
            cause = (
                f"{changed} has changed; pass it as an argument"
                if changed
                else "this call fits none of them"
            )
            self._fall_back(
                f"it has made max_recordings={self._options[2]} recordings, and {cause}"
            )
        return self._function(*arguments.args, **arguments.kwargs)

    @compiling
    def _record(self, arguments: Arguments) -> Any:
        recording = Recording(self._function, arguments)
        recording.run(accept=self._file)
        return recording.result

    def _file(self, recording: Recording) -> None:
        """Keep a plan for the recording's key, or note that there is none to be had."""
        key = recording.arguments.key
        if recording.effects is not None:
            plan = Plan(recording, self._executor(recording))
            self._plans[key] = [*self._plans.get(key, ()), plan]
            self._changed_state.discard(key)
            self.stats.recordings += 1
        elif recording.changed_state and key not in self._changed_state:
            self._changed_state.add(key)  # state that is set up on first use changes only once
            self.stats.eager_calls += 1
        else:
            self._refused[key] = recording.arguments.objects()
            self._fall_back(str(recording.refusal))
        self._attempts_left -= 1

    def _executor(self, recording: Recording) -> Executor:
        tape, destinations = whole_tape(recording)
        tape = optimize(tape)
        if self._backend == "native" and not _on_cpu(tape):
            raise ValueError('compile: backend="native" serves only the CPU. Use backend="auto".')
        if self._backend != "replay" and _on_cpu(tape):
            try:
                return NativeExecutor(_program(tape, destinations, native=True))
            except ToolchainError as fault:
                if self._backend == "native":
                    raise
                if str(fault) not in _toolchain_faults:
                    _toolchain_faults.add(str(fault))
                    warn(f"compile: {fault}. Steps are replayed through NumPy, which is slower.")
        return Executor(_program(tape, destinations, native=False))

    def _fall_back(self, reason: str) -> None:
        """Count an eager call, and warn if it is the first."""
        self.stats.eager_calls += 1
        is_first = not self.stats.reasons
        if reason not in self.stats.reasons:
            self.stats.reasons.append(reason)
        if is_first:
            name = getattr(self._function, "__name__", type(self._function).__name__)
            warn(f"compile: {name} runs eagerly, because {reason}.")

    def _trial(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tape, list[Destination]]:
        """Return the optimised tape of a call whose effects on tensors are undone."""
        recording = Recording(self._function, Arguments(args, kwargs, current_mode().grad))
        recording.rehearse()
        if recording.effects is None:
            raise RuntimeError(f"compile: the function has no tape, because {recording.refusal}.")
        tape, destinations = whole_tape(recording)
        return optimize(tape), destinations

    def tape(self, /, *args: Any, **kwargs: Any) -> graph.Tape:
        """Return the optimised tape for these arguments. Tensors and arrays are left unchanged."""
        return graph.optimized_tape(self._function, args, kwargs, self._backend != "replay")

    @compiling
    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """Return the C generated for these arguments. Tensors and arrays are left unchanged."""
        tape, destinations = self._trial(args, kwargs)
        if not _on_cpu(tape):
            raise NotImplementedError("source: a step on CUDA replays CuPy calls, and has none.")
        return Listing(_program(tape, destinations, native=True)).kernels()
