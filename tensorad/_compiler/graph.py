"""`ta.record` and the public `Tape`. The rest of the compiler is imported on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._core.node import Node

if TYPE_CHECKING:
    from tensorad._compiler.playback import Playback
    from tensorad._compiler.text import Text


@dataclass(frozen=True)
class TapeOp:
    """What a node does."""

    name: str


class TapeNode:
    """One value on a tape, for reading. `Tape` describes its attributes."""

    __slots__ = ("_inputs", "_node", "_text")

    def __init__(self, node: Node, inputs: tuple[TapeNode, ...], text: Text) -> None:
        self._node, self._inputs, self._text = node, inputs, text

    @property
    def op(self) -> TapeOp:
        """The op, of which `name` can be read."""
        return TapeOp(self._node.op.name)

    @property
    def inputs(self) -> tuple[TapeNode, ...]:
        """The nodes of the operands."""
        return self._inputs

    @property
    def shape(self) -> Shape:
        """The shape of the result, or of the first of several."""
        return self._node.shape

    @property
    def dtype(self) -> DType:
        """The dtype of the result, or of the first of several."""
        return self._node.dtype

    def __repr__(self) -> str:
        return self._text.line(self._node)


class Tape:
    """The operations of one call, which `record` or a compiled function's `tape` gives.

    `len` counts the operations, and `str` lists them one a line. Iterating gives their nodes in
    order, each with `op.name`, `inputs`, `shape` and `dtype`. An input of a node is an earlier
    node, or one whose op is "input", "constant" or "pick" (one of an op's several results).

    Examples
    --------
    >>> tape = ta.record(lambda x: ta.exp(x[1:]) + 1, ta.zeros(3))
    >>> [(node.op.name, node.shape) for node in tape]
    [('view', (2,)), ('exp', (2,)), ('add', (2,))]
    """

    __module__ = "tensorad"

    _playback: Playback

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Tape: cannot be made directly. Use ta.record(f, *args).")

    @cached_property
    def _operations(self) -> list[TapeNode]:
        tape, text = self._playback.tape, self._playback.text
        shown: dict[Node, TapeNode] = {}
        for node in tape.nodes:
            shown[node] = TapeNode(node, tuple([shown[source] for source in node.inputs]), text)
        return [shown[node] for node in tape]

    def __iter__(self) -> Iterator[TapeNode]:
        return iter(self._operations)

    def __len__(self) -> int:
        return len(self._playback.tape)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Tape of {len(self)} operation{'s' * (len(self) != 1)}>"

    def __str__(self) -> str:
        return self._playback.text.listing(self._playback.endings())

    def __reduce__(self) -> Any:
        raise TypeError("Tape: cannot be pickled or copied. Keep the function, and record again.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the listed operations on new arguments, and do what the function would do.

        They run one by one, through NumPy or CuPy. For speed, use `compile`.

        Raises
        ------
        ValueError
            If a guard fails: the arguments have other shapes, a branch would go the other way, or
            Python state has changed. The message names the guard, and nothing has been written.

        Examples
        --------
        >>> tape = ta.record(lambda x: x * x if x > 0 else -x, ta.tensor(3.0))
        >>> tape(ta.tensor(5.0))
        tensor(25.)
        >>> tape(ta.tensor(-2.0))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: tape: the guard v1 at ... failed: greater(x, 0.0) was True and is now False. ...
        """
        return self._playback.replay(args, kwargs)

    def optimize(self) -> Tape:
        """Return a new tape with the compiler's passes applied. This one stays as it is.

        Examples
        --------
        >>> tape = ta.record(lambda x: ta.exp(x) + ta.exp(x), ta.zeros(3))
        >>> len(tape), len(tape.optimize())
        (3, 2)
        """
        return publish(self._playback.optimized())

    def to_dot(self) -> str:
        """Return the graph in Graphviz's language, with a vertex for each line of the listing.

        Examples
        --------
        >>> ta.record(ta.exp, ta.zeros(3)).to_dot().count("->")
        2
        """
        return self._playback.text.dot(self._playback.endings())

    def buffer_plan(self) -> str:
        """Return a table of the kernels that `compile` makes, and of where each stores its results.

        Values have the names that they have in the optimised tape.

        Examples
        --------
        >>> print(ta.record(lambda x: ta.exp(x) + 1, ta.zeros(3)).buffer_plan())
        step  computes  stores  bytes  in
        0     v0 v1     v1      24     result
        arena: 0 bytes
        """
        return self._playback.optimized().buffer_plan()


def publish(playback: Playback) -> Tape:
    """Return the public face of `playback`."""
    tape = object.__new__(Tape)
    tape._playback = playback
    return tape


def optimized_tape(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], fuses: bool
) -> Tape:
    """Implement a compiled function's `tape`. `fuses` says whether it runs as generated C."""
    from tensorad._compiler.playback import play_back

    return publish(play_back(f, args, kwargs, fuses).optimized())


def record(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tape:
    """Call `f`, and return the tape of every op that it ran, derivatives included.

    What the call did to tensors, arrays and the random state is undone. Replaying the tape does it.

    Parameters
    ----------
    f : callable
        A function, method or module.
    *args, **kwargs
        Its arguments. Tensors, NumPy arrays and floats become the tape's inputs.

    Raises
    ------
    RuntimeError
        If `compile` would run `f` eagerly, as when it calls `item()`. The message says why.

    Examples
    --------
    >>> print(ta.record(lambda x: ta.exp(x[1:]) + 1, ta.zeros(3)))
    input x: float64[3]
    v0: float64[2] = view(x[1:])
    v1: float64[2] = exp(v0)
    v2: float64[2] = add(v1, 1.0)
    return v2
    """
    if not callable(f):
        raise TypeError(f"record: got a {type(f).__name__}, expected a function or a module.")
    from tensorad._compiler.playback import play_back

    return publish(play_back(f, args, kwargs))
