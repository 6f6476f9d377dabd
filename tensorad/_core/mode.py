"""The recording state: whether derivatives are tracked, and who else reads the ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tensorad._core.node import Node
    from tensorad._core.op import Op
    from tensorad._core.tensor import Tensor


class Reader:
    """Something that follows every op as it runs, differentiable or not.

    A reader keeps what it knows of a value in the tensor's `_marks`, which travel with the
    value through assignments and into saved values.
    """

    is_level = False

    compiles = False
    """Whether it builds a tape for the compiler."""

    inspects = False
    """Whether it looks at the values of every op, so that none may run out of its sight."""

    def read(
        self, op: Op, operands: Sequence[Any], params: dict[str, Any], results: Sequence[Tensor]
    ) -> None:
        """`op` has run. Operands are tensors, Python scalars or a caller's NumPy arrays."""

    def failed(self, op: Op) -> None:
        """`op` has raised, perhaps because of its operands' values."""

    def created(self, tensor: Tensor) -> None:
        """`tensor` was made from host data."""

    def touch(self, tensor: Tensor) -> None:
        """`tensor`'s value is about to be shared, replaced or differentiated without an op."""

    def grad_accessed(self, tensor: Tensor, writing: bool) -> None:
        """`tensor.grad` is about to be read or set."""

    def branched(self, tensor: Tensor) -> None:
        """Python code is about to depend on the one element of `tensor`."""

    def escaped(self, tensor: Tensor, how: str) -> None:
        """`tensor`'s value is about to leave for Python or NumPy, through the call `how`."""

    def formatted(self, tensor: Tensor) -> None:
        """`tensor`'s value is about to become text."""

    def float_arithmetic(self, result: Tensor) -> None:
        """`result` stands for a Python float, and was read from the library or computed."""

    def noted(self, node: Node) -> None:
        """`node` has been added to the derivative graph, with its saved values."""

    def run_rule(self, subject: Node | Op, rule: Callable[[], Any]) -> Any:
        """Return what a derivative rule gives: that of a node, or of an op that has just run."""
        return rule()


class Mode(NamedTuple):
    """The state of one thread or task."""

    grad: bool = True
    """Whether ops on differentiable tensors add nodes to the derivative graph."""

    readers: tuple[Reader, ...] = ()
    """The active readers, outermost first."""

    in_transform: bool = False
    """Whether a derivative transform encloses the running code."""

    raw: bool = False
    """Whether rules are being run on raw NumPy arrays, because nothing records them."""

    oldest: int = 0
    """In a transform that was called under `no_grad`, nodes before this serial are constants."""

    batches: tuple[Any, ...] = ()
    """The levels of the enclosing `vmap` calls, outermost first, for which random draws vary."""

    outer: Mode | None = None
    """The mode to restore when the innermost `switch` block ends."""


_mode: ContextVar[Mode] = ContextVar("tensorad.mode", default=Mode())  # noqa: B039 (immutable)
current_mode: Callable[[], Mode] = _mode.get


def run_rule(subject: Node | Op, rule: Callable[..., Any], *args: Any) -> Any:
    """Return `rule(*args)`, letting the readers know that its ops are a derivative rule's."""
    if not (readers := current_mode().readers):
        return rule(*args)
    call: Callable[[], Any] = partial(rule, *args)
    for reader in readers:
        call = partial(reader.run_rule, subject, call)
    return call()


class switch(ContextDecorator):
    """Change fields of the mode for a block. One instance may be nested or shared by threads."""

    def __init__(self, **changes: Any) -> None:
        self._changes = [(Mode._fields.index(name), value) for name, value in changes.items()]

    def __enter__(self) -> None:
        mode = current_mode()
        fields = [*mode[:-1], mode]  # as `_replace` would, in a fifth of the time
        for position, value in self._changes:
            fields[position] = value
        _mode.set(tuple.__new__(Mode, fields))

    def __exit__(self, *exception: object) -> None:
        _mode.set(current_mode().outer or Mode())


class no_grad(switch):
    """Stop tracking derivatives in a block or a decorated function, in this thread.

    Examples
    --------
    >>> w = ta.tensor([1.0, 2.0], requires_grad=True)
    >>> with ta.no_grad():
    ...     w -= 0.5
    >>> w
    tensor([0.5, 1.5], requires_grad=True)
    """

    __module__ = "tensorad"

    def __init__(self) -> None:
        super().__init__(grad=False)


GRAD = {False: switch(grad=False), True: switch(grad=True)}
"""The switches that stop and start the tracking of derivatives, made once for the hot paths."""

RAW = switch(grad=False, raw=True)
"""The switch inside which ops take and give raw NumPy arrays."""
