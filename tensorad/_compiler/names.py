"""What a function's bytecode refers to."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_TESTS = ("isinstance", "type", "hasattr")


class Names(NamedTuple):
    """The names in some code, and in the code nested in it."""

    globals: set[str]
    attributes: set[str]
    imports: set[str]
    tested: set[str]
    """Those in the arguments of `isinstance` and `hasattr`, beside `type(x)`, or in a pattern."""


def _words(instructions: list[dis.Instruction]) -> set[str]:
    named = [i for i in instructions if i.opcode in dis.hasname or i.opname == "LOAD_CONST"]
    return {i.argval for i in named if isinstance(i.argval, str)}


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the names in `code`. The caller must not change the sets."""
    found, instructions = Names(set(), set(), set(), set()), list(dis.get_instructions(code))
    for at, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        if kind == "MATCH_CLASS":
            found.tested.update(_words(instructions[max(at - 4, 0) : at]))
        elif kind == "IMPORT_NAME":
            found.imports.add(name)
        elif instruction.opcode in dis.hasname and not kind.endswith(("GLOBAL", "NAME")):
            found.attributes.add(name)
        elif instruction.opcode in dis.hasname:
            found.globals.add(name)
            if name in _TESTS:  # what follows, up to the branch or the end of the statement
                rest = instructions[at + 1 : at + 30]
                ends = [n for n, i in enumerate(rest) if "JUMP" in i.opname or "STORE" in i.opname]
                found.tested.update(_words(rest[: min(ends, default=len(rest))]))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for names, nested in zip(found, names_in(constant)):
                names.update(nested)
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str) and text.isidentifier():  # for getattr, match and the like
                found.attributes.add(text)
    return found
