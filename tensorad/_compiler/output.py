"""Whether text that is being made goes straight to the user's eyes, and so steers no code."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from tensorad._compiler.uses import call_of

_OUTPUTS = {"print", "pprint", "write", "warn", "set_description", "set_postfix"}
_OUTPUTS |= {"debug", "info", "warning", "error", "critical", "exception"}
_OUTPUTS |= {"set_description_str", "set_postfix_str"}
# The text that one of these makes is its caller's.
_PARTS = {"__repr__", "__str__", "__format__", "<listcomp>", "<dictcomp>", "<genexpr>"}
_LIBRARIES = sys.stdlib_module_names | {"tensorad", "numpy"}


@lru_cache(maxsize=1024)
def _in_output_calls(code: CodeType) -> frozenset[int]:
    """Return the offsets of the instructions that make a call to print or log, or its arguments."""
    instructions, offsets = list(dis.get_instructions(code)), set[int]()
    for at, name in enumerate(instructions):
        if name.opcode in dis.hasname and name.argval in _OUTPUTS:
            call = call_of(instructions, at)
            if call is not None:
                offsets.update(range(name.offset, instructions[call + 1].offset))
    return frozenset(offsets)


def is_output() -> bool:
    """Whether the user's code is inside a call to `print`, a logger or the like."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "tensorad._compiler.recording" and frame.f_code.co_name == "_call":
            return False
        if module == "logging":
            return True
        if module.partition(".")[0] not in _LIBRARIES:
            if frame.f_lasti in _in_output_calls(frame.f_code):
                return True
            if frame.f_code.co_name not in _PARTS:
                return False
        frame = frame.f_back
    return False
