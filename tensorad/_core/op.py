"""The definition of an operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core.mode import current_mode
from tensorad._core.registry import HOOKS

if TYPE_CHECKING:
    from tensorad._core.node import Node

Spec = tuple[Shape, DType]

OUTPUT = -1
"""The position of the result in `Op.saves` and in the saved values. Result i is `OUTPUT - i`."""

OPS: dict[str, Op] = {}
"""Every op, by name."""


class Op:
    """One primitive: its shape and dtype rule, its evaluation and its derivative.

    An operand is an array or a Python scalar. Parameters are hashable keywords. An op with
    several `outputs` has a tuple wherever the others have one spec or array.
    """

    outputs = 1

    differentiable = False
    """Whether the op has a `pullback` and a `pushforward`."""

    bilinear = False
    """Whether the op is a product: linear in each of its two operands."""

    fused = False
    """Whether the op is only a fast path, so that `jvp`, `vmap` and the like run its composite."""

    aliases = False
    """Whether result i is operand i under another derivative. Readers see identities then."""

    prefers_reverse = False
    """Whether `pushforward` may fail where `pullback` works."""

    overwrites = False
    """Whether `evaluate` writes into operand 0 and returns it. Call such ops by `overwrite`."""

    shares: tuple[int, ...] = ()
    """For each of the first results, an operand whose buffer `compute` may be given as its own."""

    is_guard = False
    """Whether the op can raise because of its operands' values. A plan never drops it."""

    communicates = False
    """Whether the op exchanges values with other processes, so that it must not be run again."""

    closure: Any = None
    """The user's function and objects, for an op whose evaluation calls them."""

    composite: Callable[..., Any] | None = None
    """The same result from other ops. It gives the derivative of an op that has no pullback."""

    def __init__(self, name: str) -> None:
        self.name = name
        OPS[name] = self

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *operands: Any, **params: Any) -> Any:
        """Run the op on tensors, or on raw arrays inside an unrecorded backward pass."""
        if current_mode().raw:
            return self.evaluate(CPU, *operands, **params)
        return HOOKS["apply"](self, *operands, **params)

    infer: Callable[..., Any]
    """`infer(*operands, **params)` gives the result's spec, or raises the user's error."""

    compute: Callable[..., None]
    """`compute(backend, out, *operands, **params)` writes the result into a C-ordered `out`."""

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        """Return the result, in a buffer from the pool."""
        spec = self.infer(*operands, **params)
        out = backend.empty(*spec) if self.outputs == 1 else [backend.empty(*s) for s in spec]
        self.compute(backend, out, *operands, **params)
        return out

    def operand_dtypes(self, dtypes: tuple[Any, ...]) -> Sequence[DType] | None:
        """Return the dtypes that the op casts its operands to, or None if it takes them as is.

        An entry of `dtypes` is a dtype, or the Python type of a weakly typed operand.
        """
        return None

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        """Return the positions of the values that either rule needs for the tracked operands."""
        return ()

    pullback: Callable[..., list[Any]]
    """`pullback(node, cotangent, inputs, saved)` gives one cotangent, `Patch` or None an operand.

    `inputs` holds the node of each operand whose cotangent is wanted, else None. `saved` holds
    the values that `saves` asked for, by position. A rule is written in ops and operators, so
    that it runs on tensors and raw arrays alike, and it never branches on values. With several
    outputs, `cotangent` is a dict by output number, which lacks those whose cotangent is zero.
    """

    pushforward: Callable[..., Any]
    """`pushforward(node, tangents, saved)` gives the tangent of the result, or of each.

    A tangent has the shape and dtype of its primal, or is None for zero; at least one operand has
    one. `saved` is as for `pullback`. An op that overwrites may overwrite `tangents[0]`. Taylor
    mode, the Laplacian and sparsity patterns all follow from this rule.
    """

    batch: Callable[..., Any]
    """`batch(size, operands, batched, **params)` runs the op on `size` examples at once.

    The results, and the operands that are `batched`, have the examples along a new first axis.
    """


class Patch(NamedTuple):
    """A cotangent that touches few elements: the overwriting `op` to run on the running sum.

    From an op that itself overwrites, the patch for operand 0 is run on the op's own cotangent.
    """

    op: Op
    operands: tuple[Any, ...]
    params: dict[str, Any]
