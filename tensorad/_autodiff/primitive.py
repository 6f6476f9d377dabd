"""`primitive`: foreign code on raw arrays, as one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._autodiff.custom import Custom
from tensorad._autodiff.holder import Holder, as_tensors, tensors_of
from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import host_array
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply, common_backend
from tensorad._core.handle import ARRAY, WEAK
from tensorad._core.mode import Reader, current_mode, switch
from tensorad._core.op import Op, Spec
from tensorad._core.tensor import Tensor, snapshot
from tensorad._core.tree import Structure, flatten, unflatten
from tensorad._ops.creation import convert, zeros
from tensorad._ops.families import examples, stacked


class _Inside(Reader):
    """Hides a primitive's body from the readers, but for its use of a tensor that it captures."""

    def __init__(self) -> None:
        self._outer = current_mode().readers

    def touch(self, tensor: Tensor) -> None:
        for reader in self._outer:
            reader.escaped(tensor, "a primitive that reads a tensor which is not its argument")

    branched = touch

    def escaped(self, tensor: Tensor, how: str) -> None:
        self.touch(tensor)

    def read(self, op: Op, operands: Any, params: Any, results: Sequence[Tensor]) -> None:
        self.touch(results[0])


class _Foreign(Op):
    """One call of a primitive. Its first evaluation shows the shapes and dtypes of its results."""

    is_guard = True  # it may raise

    def __init__(self, name: str, fun: Callable[..., Any], args: Any) -> None:
        self.name, self._fun, self._arguments = name, fun, Holder(args)
        self.closure = fun, self._arguments.others
        self._are_floats = [tensor._kind == WEAK for tensor in tensors_of(args)]
        self._specs: list[Spec] | None = None
        self.structure: Structure = None

    def infer(self, *operands: Any) -> Any:
        return self._specs[0] if self._specs and self.outputs == 1 else self._specs

    def _run(self, backend: Backend, operands: Sequence[Array]) -> list[Array]:
        # It gets copies, since foreign code may keep or overwrite what it is given.
        arrays = [
            backend.to_host(array).item() if is_float else backend.copy(array)
            for array, is_float in zip(operands, self._are_floats)
        ]
        with switch(readers=(_Inside(),), batches=()):
            leaves, structure = flatten(self._fun(*self._arguments.raw(arrays)))
        results = [self._result(backend, leaf) for leaf in leaves]
        specs = [(result.shape, result.dtype) for result in results]
        if self._specs is None:
            self._specs, self.structure, self.outputs = specs, structure, len(specs)
        if (specs, structure) != (self._specs, self.structure):
            raise ValueError(f"{self.name}: gave results {self._specs} once, but now {specs}.")
        return results

    def _result(self, backend: Backend, leaf: Any) -> Array:
        if backend is not CPU and isinstance(leaf, backend.xp.ndarray):
            return leaf
        if leaf is None or isinstance(leaf, Tensor):
            raise TypeError(
                f"{self.name}: returned {'None' if leaf is None else 'a tensor'}, but must return "
                "raw arrays or numbers. For code in tensor ops, use ta.custom_vjp or ta.custom_jvp."
            )
        array = host_array(self.name, leaf)
        return array if backend is CPU else backend.from_host(array)

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        results = [backend.copy(result) for result in self._run(backend, operands)]
        if not results:
            raise TypeError(f"{self.name}: returned no array.")
        return results[0] if self.outputs == 1 else results

    def compute(self, backend: Backend, out: Any, *operands: Array) -> None:
        for target, result in zip(
            [out] if self.outputs == 1 else out, self._run(backend, operands)
        ):
            backend.xp.copyto(target, result)

    def batch(self, size: int, operands: Sequence[Any], batched: Sequence[bool]) -> Any:
        if not size:
            raise ValueError(f"{self.name}: an empty batch cannot show the shapes of its results.")
        rows = [apply(self, *each) for each in examples(size, operands, batched)]
        return stacked(rows) if self.outputs == 1 else list(map(stacked, zip(*rows)))


class primitive(Custom):
    """Make foreign code on raw arrays, such as SciPy or a `RawKernel`, one operation.

    The function gets NumPy arrays, or CuPy arrays on CUDA, and returns such arrays or numbers. A
    compiled function calls it again on each replay, and `vmap` once for each example. Give it a
    derivative with `defvjp`, `defjvp` or both. Rules work on tensors, and may call primitives.

    Parameters
    ----------
    fun : callable
        Its results must depend on its arguments alone.
    nondiff_argnums : sequence of int
        As for `custom_vjp` and `custom_jvp`.

    Examples
    --------
    >>> import scipy.special
    >>> j0, j1 = ta.primitive(scipy.special.j0), ta.primitive(scipy.special.j1)
    >>> j0.defvjp(lambda x: (j0(x), x), lambda x, g: (-g * j1(x),))
    >>> print(f"{ta.grad(j0)(1.0):.4f}")
    -0.4401
    """

    __module__ = "tensorad"
    _has_ops = False

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Set the reverse-mode rule; see `custom_vjp.defvjp`."""
        self._define_vjp(fwd, bwd)

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Set the forward-mode rule, and return it; see `custom_jvp.defjvp`."""
        return self._define_jvp(rule)

    def _evaluate(self, *args: Any) -> Any:
        name, (leaves, structure) = self._name, flatten(args)
        backend = common_backend(name, leaves)
        leaves = [convert(name, x, None, backend) if type(x) is np.ndarray else x for x in leaves]
        args = as_tensors(name, unflatten(structure, leaves), tensors_of(leaves))
        op = _Foreign(name, self._fun, args)
        operands = [
            snapshot(x).to(backend.name) if x._kind == WEAK else x for x in tensors_of(args)
        ]
        made = apply(op, *operands or [zeros(())])
        results = [made] if op.outputs == 1 else made
        for result in results:
            result._kind = ARRAY if result.shape else result._kind
        return unflatten(op.structure, results)
