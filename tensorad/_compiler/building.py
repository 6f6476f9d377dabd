"""From a recorded tape to the best executor that its devices and the user's choice allow."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress

from tensorad._backend.cuda_arrays import CuPyBackend
from tensorad._compiler.bands import form_bands
from tensorad._compiler.cuda import listing as cuda_listing
from tensorad._compiler.cuda.executor import CudaExecutor
from tensorad._compiler.cuda.host import HostFirst, runs_ahead
from tensorad._compiler.cuda.steps import main_device, program_for
from tensorad._compiler.emit import has_native_form
from tensorad._compiler.errors import ToolchainError, warn
from tensorad._compiler.native import Listing, NativeExecutor
from tensorad._compiler.passes import drop_dead, optimize
from tensorad._compiler.placement import Destination, Program, place
from tensorad._compiler.profiling import compiling
from tensorad._compiler.replay import Executor, Runner
from tensorad._compiler.schedule import schedule
from tensorad._compiler.tape import Tape

toolchain_faults: set[str] = set()
"""Those that this process has already warned of."""

_SHORTEST_BUILT = 8  # operations; fewer beside a GPU's work are not worth needing a C compiler


def _program(tape: Tape, destinations: Sequence[Destination], native: bool) -> Program:
    """Schedule and place an optimised tape, for generated code or for library calls."""
    if native and (device := main_device(tape)) is not None:
        return program_for(device, tape, destinations)
    is_native = has_native_form if native else lambda node: False
    plan = schedule(tape, is_native)
    if native:
        replacing = [to.is_state or to.array < len(tape.inputs) for to in destinations]
        plan = form_bands(plan, list(compress(tape.outputs, replacing)))
    return place(tape, plan, destinations, is_native)


def shown_program(tape: Tape, destinations: Sequence[Destination], native: bool) -> Program:
    """Return one program for all of an optimised tape, with its values where a plan has them."""
    if native and (device := main_device(tape)) is not None:
        return program_for(device, tape, destinations, runs_ahead(tape, device))
    return _program(tape, destinations, native)


def source_of(tape: Tape, destinations: Sequence[Destination]) -> str:
    """Return the C or the CUDA that is generated for an optimised tape."""
    listing = Listing if main_device(tape) is None else cuda_listing.Listing
    return listing(shown_program(tape, destinations, native=True)).kernels()


def _build_part(
    backend: str, tape: Tape, destinations: list[Destination], resident: Collection[int]
) -> Runner:
    is_trifle = main_device(tape) is None and len(tape) < _SHORTEST_BUILT
    return build("replay" if is_trifle else backend, tape, destinations, resident)


@compiling
def build(
    backend: str, tape: Tape, destinations: list[Destination], resident: Collection[int] = ()
) -> Runner:
    """Optimise a tape and return its executor. `resident` arrays are the same at most calls."""
    device = main_device(tape)
    if backend != "replay" and device is not None and runs_ahead(live := drop_dead(tape), device):
        return HostFirst(live, destinations, resident, device, partial(_build_part, backend))
    tape = optimize(tape)
    if backend != "replay":
        try:
            program = _program(tape, destinations, native=True)
            if isinstance(device := main_device(tape), CuPyBackend):
                return CudaExecutor(program, device, resident)
            return NativeExecutor(program)
        except ToolchainError as fault:
            if backend == "native":
                raise
            if str(fault) not in toolchain_faults:
                toolchain_faults.add(str(fault))
                library = "NumPy" if device is None else "CuPy"
                warn(f"compile: {fault}. Steps are replayed through {library}, which is slower.")
    return Executor(_program(tape, destinations, native=False))
