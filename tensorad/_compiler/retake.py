"""Gives a recorded call the numbers of its plan.

A plan rounds differently from the eager ops that were recorded. If the recording's numbers stood,
a result would depend on which call happened to record, and a run that is resumed from a checkpoint
would drift from one that never stopped.
"""

from __future__ import annotations

from tensorad._compiler.effects import Effects, Survey
from tensorad._compiler.replay import Runner


class Retake:
    """The arrays that a call has just left, for a plan to compute again from the same inputs."""

    def __init__(self, survey: Survey, effects: Effects) -> None:
        self._found, self._effects = survey.existing, effects
        self._tensors = {slot: found.tensor for slot, found in enumerate(self._found)} | survey.made
        # While these are held, any write by another thread gives the tensor another array.
        self._left = {slot: self._tensors[slot]._array for slot in [*effects.written, *survey.made]}

    def run(self, executor: Runner) -> None:
        """Put the plan's values in place of the recorded ones, unless rounding fails a guard."""
        effects, tensors = self._effects, self._tensors
        arrays = [
            (found.backend.copy if slot in effects.written else found.backend.contiguous)(
                found.array
            )
            for slot, found in enumerate(self._found)
        ]
        arrays += [node.backend.empty(node.shape, node.dtype) for node, _ in effects.made]
        if not executor.run(arrays):
            return
        for slot, left in self._left.items():
            if (tensor := tensors[slot])._array is left:
                tensor._drop_views()
                tensor._array = arrays[slot]  # its marks stay, so that the call can still be undone
                tensor._version += 1
        if effects.graph is not None:
            effects.graph.attach([tensors.get(slot) for slot in range(len(arrays))], arrays)
