"""A tape as text: its listing, its drawing and its buffer plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from tensorad._backend.layout import Layout
from tensorad._compiler.notation import constant_text, type_text, view_text
from tensorad._compiler.placement import ARENA, SCRATCH, Program
from tensorad._compiler.tape import CONSTANT, INPUT, Tape, expect
from tensorad._core.node import PICK, Node, nbytes
from tensorad._ops.gather import survives

Ending = tuple[str, Sequence[Node]]
"""A statement that uses outputs, such as the return, and the nodes that it names."""

_UNSHOWN = {"layout", "shape", "dtype", "complaint"}  # shown in another way, or only for errors
_LONGEST_PARAMETER = 60


def _parameter(value: Any) -> str:
    name = getattr(value, "__name__", None) or getattr(value, "name", None)  # a function, a device
    text = " ".join((name if isinstance(name, str) else repr(value)).split())
    return text if len(text) <= _LONGEST_PARAMETER else f"{text[: _LONGEST_PARAMETER - 3]}..."


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


class Text:
    """Names every value of a tape, and writes its nodes with those names."""

    def __init__(self, tape: Tape, input_names: Sequence[str]) -> None:
        self._tape = tape
        self.names = dict(zip(tape.inputs, input_names))
        """An operation is v0, v1 and so on, one of its several results v1[0], a constant itself."""
        numbers = count()
        for node in tape.nodes:
            if node.op is CONSTANT:
                self.names[node] = constant_text(node.params["value"])
            elif node.op is PICK:
                self.names[node] = f"{self.names[node.inputs[0]]}[{node.params['index']}]"
            elif node not in self.names:
                self.names[node] = f"v{next(numbers)}"

    def call(self, node: Node, names: Mapping[Node, str] | None = None) -> str:
        """Return an operation as a call. Where it reads or writes a view, that is operand 0."""
        arguments = [(names or self.names)[source] for source in node.inputs]
        if isinstance(layout := node.params.get("layout"), Layout) and node.op is not survives:
            arguments[0] = view_text(arguments[0], node.inputs[0].shape, layout)
        arguments += [
            f"{key}={_parameter(value)}"
            for key, value in node.params.items()
            if key not in _UNSHOWN and value is not False and value is not None
        ]
        return f"{node.op.name}({', '.join(arguments)})"

    def line(self, node: Node) -> str:
        """Return any node's line."""
        name = self.names[node]
        if node.op in (INPUT, CONSTANT, PICK):
            return f"{name}: {type_text(node)}"
        kind = type_text(node)
        if node.op.outputs > 1:
            specs = node.op.infer(*node.inputs, **node.params)
            parts = [Node(PICK, (), {}, shape, dtype, node.backend) for shape, dtype in specs]
            kind = f"({', '.join(map(type_text, parts))})"
        return f"{name}: {kind} = {self.call(node)}"

    def condition(self, guard: Node) -> str:
        """Return what an `expect` node tests: the last few operations behind it, written out."""

        def written(node: Node, depth: int) -> str:
            if depth == 0 or not node.inputs or node.op is PICK:
                return self.names[node]
            return self.call(node, {source: written(source, depth - 1) for source in node.inputs})

        return written(guard.inputs[0], 3)

    def listing(self, endings: Sequence[Ending]) -> str:
        """Return the inputs, the operations, and then the statements that use the outputs."""
        lines = [f"input {self.line(node)}" for node in self._tape.inputs]
        return "\n".join([*lines, *map(self.line, self._tape), *[text for text, _ in endings]])

    def dot(self, endings: Sequence[Ending]) -> str:
        """Return a Graphviz digraph with one vertex for each line of the listing."""
        lines = ["digraph tape {", '    node [shape=box, fontname="monospace"];']
        numbers: dict[Node, int] = {}
        vertices = count()

        def vertex(label: str, style: str, sources: Sequence[Node]) -> int:
            number = next(vertices)
            lines.append(f"    n{number} [label={_quoted(label)}{style}];")
            wholes = [source.inputs[0] if source.op is PICK else source for source in sources]
            lines.extend(
                f"    n{numbers[source]} -> n{number};"
                for source in dict.fromkeys(wholes)
                if source.op is not CONSTANT
            )
            return number

        for node in self._tape.inputs:
            numbers[node] = vertex(self.line(node), ", shape=ellipse", ())
        for node in self._tape:
            style = ", shape=hexagon" if node.op is expect else ""
            numbers[node] = vertex(self.line(node).replace(" = ", "\n", 1), style, node.inputs)
        for text, sources in endings:
            vertex(text, ", shape=ellipse, style=bold", sources)
        return "\n".join([*lines, "}"])

    def buffer_plan(self, program: Program, array_names: Mapping[int, str]) -> str:
        """Return a table of the steps, with where each stores its results."""
        names = defaultdict(lambda: "copy", self.names)
        rows = [("step", "computes", "stores", "bytes", "in")]
        for number, step in enumerate(program.steps):
            start = [str(number), " ".join([names[node] for node in step.nodes])]
            if (added := step.nodes[-1]) not in self.names:  # a copy, or a fold of a band's parts
                names[added] = f"{names[added.inputs[0]]}'"
                call = f"{added.op.name}({names[added.inputs[0]]})"
                start[1] = " ".join([*[names[node] for node in step.nodes[:-1]], call])
            for node in step.writes:
                array, offset = program.places[node]
                arena = f"arena[{offset}:{offset + nbytes(node)}]"
                where = {ARENA: arena, SCRATCH: "scratch"}.get(array) or array_names[array]
                where += ", in place" if node.op.overwrites else ""
                name = self.names.get(node, "unused") if node.op is PICK else names[node]
                if node.op is PICK and node.params["index"] == node.inputs[0].op.outputs:
                    name = "scratch"
                rows.append((start[0], start[1], name, str(nbytes(node)), where))
                start = ["", ""]
        arenas = [f"{size} bytes on {on.name}" for on, size in program.arena_bytes.items()]
        return "\n".join([*_table(rows), f"arena: {', '.join(arenas) or '0 bytes'}"])
