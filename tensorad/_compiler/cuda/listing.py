"""A program as CUDA: each distinct kernel once, in one module."""

from __future__ import annotations

from typing import Any

from tensorad._backend.sources import kernel_source
from tensorad._compiler.cuda.emit import THREADS, Kernels, Traits, emit
from tensorad._compiler.cuda.steps import has_guard
from tensorad._compiler.fusion import base_of
from tensorad._compiler.listing import form_of, share
from tensorad._compiler.placement import Program
from tensorad._compiler.schedule import Step

OPTIONS = ("--fmad=false",)


def prelude() -> str:
    """Return what a module begins with. It is pasted in: CuPy's cache ignores included files."""
    parts = [kernel_source("cuda", "generated/support.cuh"), kernel_source("common", "integers.h")]
    for real, named in (("float", "name##f"), ("double", "name")):
        parts.append(f"#define real {real}\n#define NAMED(name) {named}")
        parts.append(kernel_source("common", "scalars.h"))
    return "\n".join([*parts, ""])


class Listing:
    """The kernels of a program's native steps."""

    def __init__(self, program: Program) -> None:
        self.state = {array for array, is_state in program.destinations if is_state}
        """The caller's arrays that a failed replay must leave as they were."""
        self.has_guards = any(map(has_guard, program.steps))
        self.steps: dict[Step, Kernels] = {}
        self._places = program.places
        by_form: dict[tuple[Any, ...], Kernels] = {}
        for step in program.steps:
            if step.is_native:
                traits = Traits(self.is_gated(step), self._is_in_place(step))
                if (kernels := by_form.get(form := (form_of(step), traits))) is None:
                    kernels = by_form[form] = emit(step, traits)
                self.steps[step] = kernels
        launches = [launch for kernels in by_form.values() for launch in kernels.launches]
        self._texts, self.variants = share(launch.text for launch in launches if launch.text)

    def __len__(self) -> int:
        return len(self._texts)

    def is_gated(self, step: Step) -> bool:
        """Whether `step` writes state, and so must do nothing after a guard has failed."""
        return self.has_guards and any(self._places[n].array in self.state for n in step.writes)

    def _is_in_place(self, step: Step) -> bool:
        written = {self._places[node] for node in step.writes}
        return any(self._places[base_of(node)] in written for node in step.reads)

    def kernels(self) -> str:
        """Return the generated part of the source. Open sizes are the first parameters."""
        open_sizes = {number: len(sizes) for number, sizes in self.variants.values()}
        parts = []
        for number, text in enumerate(self._texts):
            sizes = "".join(f"i64 n{n}, " for n in range(open_sizes[number]))
            start = f'extern "C" __global__ void __launch_bounds__({THREADS}) k{number}'
            parts.append(f"{start}({sizes}{text}\n")
        return "\n".join(parts)

    def source(self) -> str:
        """Return the whole module."""
        return prelude() + self.kernels()
