"""What bytecode does with a value that it has just loaded: only read it, or hand it on."""

from __future__ import annotations

import dis
from collections.abc import Sequence

_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_TESTS = ("POP_JUMP", "TO_BOOL", "UNARY_NOT", "COMPARE_OP", "CONTAINS_OP", "IS_OP")
_MEASURES = ("len", "bool", "int", "float", "tensor")
_LOOKUPS = ("get", "items", "keys", "values")


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (
        instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
    )


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    where = instruction.positions
    return None if where is None or where.col_offset is None else (where.lineno, where.col_offset)


def call_of(instructions: Sequence[dis.Instruction], at: int) -> int | None:
    """Return where the function that is loaded at `at` is called, if the source positions tell."""
    if (start := _start(instructions[at])) is not None:
        for later in range(at, len(instructions)):
            if (
                instructions[later].opname.startswith("CALL")
                and _start(instructions[later]) == start
            ):
                return later
    return None


def handed_on(instructions: Sequence[dis.Instruction], at: int) -> tuple[float, bool]:
    """Return how the value that is loaded at `at` may get to where it can be changed.

    First comes the depth: 0 for the value itself, 1 for its items, and infinity for nothing.
    Then whether a view of it may, if it is an array. Any use that is not known counts as the worst.
    """
    depth, rest = 0, list(instructions[at + 1 : at + 12])
    while len(rest) > 3 and rest[0].opname in _SIMPLE_LOADS and _is_subscript(rest[1]):
        depth, rest = depth + 1, rest[2:]
    if len(rest) < 2:
        return depth, True
    use = rest[0]
    before = instructions[at - 1]
    is_measured = (
        instructions[at].opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        and before.opname in ("LOAD_GLOBAL", "LOAD_METHOD", "LOAD_ATTR")
        and before.argval in _MEASURES
        and use.opname in ("PRECALL", "CALL")
        and use.arg == 1
    )
    if is_measured or use.opname.startswith(_TESTS):
        return float("inf"), False
    if use.opname == "GET_ITER" or (use.opcode in dis.hasname and use.argval in _LOOKUPS):
        return depth + use.opname.startswith(("GET_ITER", "LOAD_METHOD", "LOAD_ATTR")), True
    if use.opname in _SIMPLE_LOADS:  # it is a left operand
        use = rest[1]
    if use.opname == "BINARY_OP" and not use.argrepr.endswith(("=", "]")):
        return depth + 1, False
    return depth, True
