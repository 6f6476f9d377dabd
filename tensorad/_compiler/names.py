"""What a function's bytecode refers to."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from tensorad._compiler.uses import call_of, handed_on

ANY_CLASS = "*"
"""Among the tested names, a class that the code holds in a local variable or computes."""

_TESTS = ("isinstance", "issubclass", "type", "hasattr")
_ASSIGNMENTS = {f"{a}_{b}" for a in ("STORE", "DELETE") for b in ("ATTR", "GLOBAL", "DEREF")}
_NAMING = ("LOAD_CONST", "LOAD_DEREF")
_COMPUTING = ("LOAD_FAST", "BINARY_SUBSCR", "CALL")
_LOADS: tuple[str, ...] = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_LOADS += ("IMPORT_FROM", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_SUPER_ATTR")


class Names(NamedTuple):
    """The names in some code, and in the code nested in it."""

    globals: set[str]
    attributes: set[str]
    imports: set[str]
    tested: set[str]
    """Those in the arguments of `isinstance` and `hasattr`, beside `type(x)`, or in a pattern."""
    assigned: set[str]
    """The variables, attributes and items that it assigns."""
    uses: set[tuple[str, float, bool]]
    """Each name that it loads, with what `handed_on` says of that."""
    dotted: set[tuple[str, str]]
    """Each attribute that it may read, after the name of its owner if that is known, or ""."""
    lines: dict[str, int]
    """For each name, the line that assigns it, or else the first that mentions it."""


def _words(instructions: list[dis.Instruction]) -> set[str]:
    named = [i for i in instructions if i.opcode in dis.hasname or i.opname in _NAMING]
    return {i.argval for i in named if isinstance(i.argval, str)}


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the names in `code`. The caller must not change the sets."""
    found, instructions = (
        Names(set(), set(), set(), set(), set(), set(), set(), {}),
        [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"],
    )
    for at, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        line = instruction.positions and instruction.positions.lineno
        if line and (instruction.opcode in dis.hasname or kind.endswith(("_DEREF", "_FAST"))):
            found.lines.setdefault(name, line)
            if kind in _ASSIGNMENTS:
                found.assigned.add(name)
                found.lines[name] = line
        if kind in _LOADS:
            found.uses.add((name, *handed_on(instructions, at)))
        if kind == "STORE_SUBSCR":
            found.assigned.update(_words(instructions[at - 1 : at]))
        elif kind == "MATCH_CLASS":
            found.tested.update(_words(instructions[max(at - 4, 0) : at]))
        elif kind == "IMPORT_NAME":
            found.imports.add(name)
        elif instruction.opcode in dis.hasname and not kind.endswith(("GLOBAL", "NAME")):
            found.attributes.add(name)
            owner = instructions[at - 1]
            found.dotted.add((owner.argval if owner.opname in _LOADS else "", name))
        elif instruction.opcode in dis.hasname:
            found.globals.add(name)
            if name in _TESTS:  # what follows, up to the branch or the end of the statement
                call = call_of(instructions, at) or at
                rest = instructions[call + 1 : call + 30]
                ends = [n for n, i in enumerate(rest) if "JUMP" in i.opname or "STORE" in i.opname]
                inside = [i for i in instructions[at + 1 : call] if i.opname != "PRECALL"]
                found.tested.update(_words(inside + rest[: min(ends, default=len(rest))]))
                if name == "isinstance" and inside and inside[-1].opname.startswith(_COMPUTING):
                    found.tested.add(ANY_CLASS)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            *sets, lines = names_in(constant)
            pairs: Any = zip(found[:-1], sets)
            for names, nested in pairs:
                names.update(nested)
            found.lines.update(lines | found.lines)
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str) and text.isidentifier():  # for getattr, match and the like
                found.attributes.add(text)
                found.dotted.add(("", text))
    return found
