"""Reductions and broadcasts, as ops, so that a compiled step makes them too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.protocol import Array, Backend
from tensorad._compiler import journal
from tensorad._core.dispatch import apply
from tensorad._core.handle import WEAK
from tensorad._core.mode import current_mode
from tensorad._core.op import Op, Spec
from tensorad._core.protocols import would_lose_derivative
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import constant, convert
from tensorad._ops.views import root_of
from tensorad.distributed._job import shared_world, world_size

if TYPE_CHECKING:
    from tensorad.distributed._world import World

T = TypeVar("T", Tensor, np.ndarray)
_KINDS = {"sum": "fciu", "prod": "fciu", "mean": "fc", "min": "fiub", "max": "fiub"}


class _Exchange(Op):
    """One exchange. No two are the same op, so the compiler merges none."""

    is_guard = communicates = True

    def __init__(self, world: World, name: str, how: str | int, detail: str) -> None:
        self.name, self._world, self._how, self._detail = name, world, how, detail

    def infer(self, x: Any) -> Spec:
        return x.shape, x.dtype

    def _outcome(self, backend: Backend, x: Array) -> Array:
        what = f"{self.name}({self._detail.format(f'{x.dtype.name}{list(x.shape)}')})"
        return journal.once(what, lambda: self._world.exchange(what, backend, x, self._how), x)

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        return self._outcome(backend, *operands)

    def compute(self, backend: Backend, out: Array, x: Array) -> None:
        backend.xp.copyto(out, self._outcome(backend, x))

    def batch(self, size: int, operands: Sequence[Any], batched: Sequence[bool]) -> Any:
        return apply(self, *operands)


def exchanged(name: str, x: Tensor, how: str | int, detail: str) -> Tensor:
    """Return the reduction `how` of every rank's `x`, or that rank's, with no derivative.

    The ranks must agree on `name` and on `detail`, in which `{}` is the type of `x`.
    """
    world = shared_world(name)
    return x if world is None else apply(_Exchange(world, name, how, detail), x)


def _operand(name: str, t: Any) -> Tensor:
    """Return `t` as a tensor, once it is known that the result can be written to it."""
    if type(t) is np.ndarray:
        is_read_only, tensor = not t.flags.writeable, convert(name, t, None, CPU)
    elif isinstance(t, Tensor) and t._kind != WEAK:
        is_read_only, tensor = t._view is not None and t._view.refuses_writes, t
    else:
        kind = "float" if isinstance(t, Tensor) else type(t).__name__
        raise TypeError(
            f"{name}: got type {kind}, but works in place on a tensor or an array. Pass "
            "ta.tensor(x)."
        )
    if is_read_only:
        raise ValueError(f"{name}: works in place, but this is read-only. Pass a .copy().")
    if current_mode().grad and not root_of(tensor)._is_leaf() and would_lose_derivative(tensor):
        raise RuntimeError(
            f"{name}: no derivative flows between ranks, but this tensor can still be "
            f"differentiated. Call backward() first, or use the result of {name}(t.detach())."
        )
    return tensor


def _written(t: T, value: Tensor) -> T:
    if isinstance(t, Tensor):
        t.data = value
    else:
        t[...] = value.numpy()
    return t


def all_reduce(t: T, op: str = "sum") -> T:
    """Combine `t` over all the ranks, element by element and in place, and return it.

    Every rank must make the same call, on the same shape and dtype, or all of them raise.

    Parameters
    ----------
    t : Tensor or ndarray
    op : {"sum", "mean", "prod", "min", "max"}

    Examples
    --------
    >>> ta.distributed.all_reduce(ta.ones(2), "mean")
    tensor([1., 1.])
    """
    if not isinstance(op, str) or op not in _KINDS:
        raise ValueError(f"all_reduce: op is {op!r}, expected one of {', '.join(_KINDS)}.")
    if (x := _operand("all_reduce", t)).dtype.kind not in _KINDS[op]:
        raise TypeError(f"all_reduce: {x.dtype} cannot hold a {op}. Convert it with .astype().")
    share = x / world_size() if op == "mean" else x
    how = "sum" if op == "mean" else op
    return _written(t, exchanged("all_reduce", share, how, f"{{}}, op={op!r}"))


def broadcast(t: T, root: int = 0) -> T:
    """Give `t`, a tensor or an array, the value that it has on the rank `root`, and return it.

    Every rank must make the same call, on the same shape and dtype, or all of them raise.
    """
    if not hasattr(root, "__index__"):
        raise TypeError(f"broadcast: root is {root!r}, expected a rank.")
    if not 0 <= (root := int(root)) < world_size():
        raise ValueError(f"broadcast: root is {root}, but the last rank is {world_size() - 1}.")
    return _written(t, exchanged("broadcast", _operand("broadcast", t), root, f"{{}}, {root=}"))


def barrier() -> None:
    """Wait until every rank has called this."""
    exchanged("barrier", constant(np.zeros(1), CPU), "sum", "")
