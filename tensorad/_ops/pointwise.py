"""The elementwise family: what an op gets by stating its partial derivatives and C expression."""

from __future__ import annotations

from cmath import isfinite
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._backend.dtypes import BOOL, PYTHON_SCALARS, DType
from tensorad._backend.layout import Shape, contiguous
from tensorad._backend.protocol import Array, Backend
from tensorad._core.dispatch import apply, promotion_types
from tensorad._core.mode import current_mode
from tensorad._core.node import Node
from tensorad._core.op import OPS, OUTPUT, Op, Spec
from tensorad._core.registry import FUNCTIONS, HOOKS
from tensorad._core.tensor import Tensor
from tensorad._ops.cupy_forms import CUPY_FORMS
from tensorad._ops.families import aligned, filled, padded, total

Partial = int | str | Callable[..., Any]
"""A partial derivative: 0, 1 or -1, an operand's name, or a function of x, y, z and out."""

Function = Callable[..., Tensor]

OPERAND_NAMES = ("x", "y", "z")
_POSITIONS = {"x": 0, "y": 1, "z": 2, "out": OUTPUT}
_ndarray = np.ndarray
_BLOCK = 16000  # elements; too few for the pool, or for `malloc` to ask the system


def broadcast_shapes(name: str, shapes: Sequence[Shape]) -> Shape:
    """Return the shape that `shapes` broadcast to, or raise on behalf of the op `name`."""
    distinct = {shape for shape in shapes if shape}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    return _broadcast(name, tuple(shapes))


@lru_cache(maxsize=1024)
def _broadcast(name: str, shapes: tuple[Shape, ...]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast. Counted from the "
            "last axis, their sizes must be equal or 1."
        ) from None


def shape_of(operand: Any) -> Shape:
    """Return the shape of an array, a tensor or a Python scalar."""
    return getattr(operand, "shape", ())


def summed(cotangent: Any, axes: Shape, keepdims: bool) -> Any:
    """Return the sum over `axes`. Float16 is added in float32, or a sum of ones stops at 2048."""
    dtype = cotangent.dtype
    if dtype.itemsize > 2:
        return OPS["sum"](cotangent, axes=axes, keepdims=keepdims)
    return cast(summed(cast(cotangent, np.dtype(np.float32)), axes, keepdims), dtype)


def fit(cotangent: Any, source: Node) -> Any:
    """Undo broadcasting and promotion: return `cotangent` in the shape and dtype of `source`."""
    shape = cotangent.shape
    if shape != source.shape:
        extra = len(shape) - len(source.shape)
        inner = [extra + a for a, size in enumerate(source.shape) if size != shape[extra + a]]
        cotangent = summed(cotangent, (*range(extra), *inner), keepdims=bool(inner))
        if cotangent.shape != source.shape:
            cotangent = OPS["view"](cotangent, layout=contiguous(source.shape))
    if cotangent.dtype == source.dtype:
        return cotangent
    if cotangent.dtype.kind == "c" and source.dtype.kind != "c":
        cotangent = real_part(cotangent)
    return cast(cotangent, source.dtype)


def spread_over(tangent: Any, node: Node) -> Any:
    """Broadcast and promote as an op did: return `tangent` in the shape and dtype of `node`."""
    if tangent.dtype.kind == "c" and node.dtype.kind != "c":
        tangent = real_part(tangent)
    tangent = cast(tangent, node.dtype)
    if tangent.shape == node.shape:
        return tangent
    return OPS["view"](tangent, layout=contiguous(tangent.shape).broadcast(node.shape))


def cast(value: Any, dtype: DType) -> Any:
    """Return `value` if it has `dtype`, else a converted copy."""
    return value if value.dtype == dtype else copy(value, shape=value.shape, dtype=dtype)


class Elementwise(Op):
    """An op that maps broadcast operands to a result, element by element.

    Parameters
    ----------
    name
        Also the name of the NumPy ufunc that evaluates the op, unless `function` is given.
    c
        The C expression in `{x}`, `{y}` and `{z}`, where `{f}` is "f" for float32. A string
        serves floats; a mapping is keyed by the dtype kinds that each expression serves.
    partials
        One for each operand. A function's parameter names say which values are saved for it.
    function
        `function(xp, *operands, out=)`, for an op that is no NumPy ufunc.
    like
        The ufunc whose dtype rule the op follows, or a function from dtypes to loop dtypes.
    on_complex
        `on_complex(g, x, out)` gives the cotangent of the one operand where that is complex, for
        an op whose partial derivative holds on the real line only. It gives the tangent too,
        from the operand's, unless `complex_tangent(t, x, out)` does.
    """

    c_fails: str | None = None
    """For a guard, the C condition under which it fails."""

    def __init__(
        self,
        name: str,
        c: str | Mapping[str, str] | None = None,
        partials: Sequence[Partial] = (),
        function: Callable[..., Any] | None = None,
        like: np.ufunc | Callable[..., Sequence[DType]] | None = None,
        on_complex: Callable[[Any, Any, Any], Any] | None = None,
        complex_tangent: Callable[[Any, Any, Any], Any] | None = None,
    ) -> None:
        super().__init__(name)
        self._c = {"f": c} if isinstance(c, str) else dict(c or {})
        self._function = function
        self._ufunc = getattr(np, name) if function is None else None
        self._like = like or self._ufunc
        self._on_complex, self._complex_tangent = on_complex, complex_tangent or on_complex
        self._loops: dict[tuple[Any, ...], Sequence[DType]] = {}
        self.differentiable = bool(partials)
        self.bilinear = list(partials) == ["y", "x"]
        self._partials = [(partial, self._reads(partial)) for partial in partials]
        self._all_reads = tuple(dict.fromkeys(at for _, reads in self._partials for at in reads))

    @staticmethod
    def _reads(partial: Partial) -> tuple[int, ...]:
        if isinstance(partial, int):
            return ()
        if isinstance(partial, str):
            return (_POSITIONS[partial],)
        code = partial.__code__
        return tuple(_POSITIONS[name] for name in code.co_varnames[: code.co_argcount])

    def is_flat_in(self, position: int) -> bool:
        """Whether the op is a step function of that operand."""
        return self._partials[position][0] == 0

    def c_expression(self, operands: Sequence[DType], result: DType) -> str | None:
        """Return the C expression for these loop dtypes, or None if there is none."""
        if operands[-1] != operands[max(len(operands) - 2, 0)]:  # int64 against uint64
            return None
        return next((c for kinds, c in self._c.items() if operands[-1].kind in kinds), None)

    def _loop(self, dtypes: tuple[Any, ...]) -> Sequence[DType]:
        """Return the dtypes of the operands and the result, as NumPy resolves them."""
        loop = self._loops.get(dtypes)
        if loop is None:
            strong = [BOOL if dtype is bool else dtype for dtype in dtypes]
            if all(isinstance(dtype, type) for dtype in strong):
                strong = [np.dtype(dtype) for dtype in strong]
            if isinstance(self._like, np.ufunc):
                loop = self._like.resolve_dtypes((*strong, None))
            else:
                assert self._like is not None
                loop = self._like(*strong)
            self._loops[dtypes] = loop
        return loop

    def operand_dtypes(self, dtypes: tuple[Any, ...]) -> Sequence[DType] | None:
        return self._loop(dtypes)[:-1]

    def infer(self, *operands: Any, **params: Any) -> Spec:
        shape = broadcast_shapes(self.name, [shape_of(operand) for operand in operands])
        return shape, self._loop(promotion_types(operands))[-1]

    def _alike(self, operands: Sequence[Any]) -> Spec | None:
        """Return what `infer` would, but sooner, if the operands are NumPy arrays of one shape."""
        shape, dtypes = None, []
        for operand in operands:
            if type(operand) is _ndarray and (shape is None or shape == operand.shape):
                shape = operand.shape
                dtypes.append(operand.dtype)
            elif type(operand) in PYTHON_SCALARS:
                dtypes.append(type(operand))
            else:
                return None
        return shape or (), self._loop(tuple(dtypes))[-1]

    def compute(self, backend: Backend, out: Array, *operands: Any, **params: Any) -> None:
        if self._function is not None:
            self._function(backend.xp, *operands, out=out, **params)
        elif backend is not CPU and self.name in CUPY_FORMS:
            CUPY_FORMS[self.name](backend.xp, *operands, out=out)
        else:
            getattr(backend.xp, self.name)(*operands, out=out)

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        if backend is CPU and (ufunc := self._ufunc) is not None:
            small = CPU.small
            for operand in operands:
                if type(operand) is _ndarray and operand.size >= small:
                    break
            else:
                try:
                    out = ufunc(*operands)
                except ValueError:
                    self.infer(*operands)  # raises the clearer error, if it is about shapes
                    raise
                return out if type(out) is _ndarray else np.asarray(out)
        shape, dtype = (not params and self._alike(operands)) or self.infer(*operands, **params)
        out = backend.empty(shape, dtype)
        self.compute(backend, out, *operands, **params)
        return out

    def saves(self, tracked: tuple[Node | None, ...]) -> Sequence[int]:
        if self._on_complex and (source := tracked[0]) and source.dtype.kind == "c":
            return 0, OUTPUT
        if not self._all_reads or None not in tracked:
            return self._all_reads
        positions: tuple[int, ...] = ()
        for source, (_, reads) in zip(tracked, self._partials):
            if source is not None:
                positions += reads
        return positions

    def pullback(self, node: Node, g: Any, inputs: Sequence[Node | None], saved: Any) -> list[Any]:
        if self._on_complex and (source := inputs[0]) and source.dtype.kind == "c":
            return [self._on_complex(g, saved[0], saved[OUTPUT])]
        parts: list[Any] = []
        for source, (partial, reads) in zip(inputs, self._partials):
            if source is None or not partial:
                parts.append(None)
                continue
            part = _times_partial(g, partial, reads, saved, node) if reads or partial != 1 else g
            if part.shape != source.shape or part.dtype is not source.dtype:
                part = fit(part, source)
            parts.append(part)
        return parts

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        if self._complex_tangent and tangents[0].dtype.kind == "c":
            return spread_over(self._complex_tangent(tangents[0], saved[0], saved[OUTPUT]), node)
        terms = [
            t if partial == 1 else _times_partial(t, partial, reads, saved, node)
            for t, (partial, reads) in zip(tangents, self._partials)
            if t is not None and partial != 0
        ]
        return spread_over(total(*terms), node) if terms else None

    def batch(self, size: int, operands: Sequence[Any], batched: Any, **params: Any) -> Any:
        return self(*aligned(operands, batched), **params)


def _times_partial(g: Any, partial: Any, reads: Sequence[int], saved: Any, node: Node) -> Any:
    """Return a tangent or a cotangent times a partial derivative other than 0 and 1."""
    if not reads:
        return OPS["negative"](g)
    is_raw = type(g) is _ndarray and current_mode().raw
    if isinstance(partial, str):
        factor = saved[reads[0]]
        if type(factor) in PYTHON_SCALARS and factor and isfinite(factor):
            return g * factor if is_raw and 1 < g.size < CPU.small else OPS["multiply"](g, factor)
    else:
        values = []
        for at in reads:
            value = saved[at]
            is_ready = type(value) is _ndarray and value.dtype is node.dtype
            values.append(value if is_ready else _in_loop_dtype(value, node))
        if is_raw and g.size >= CPU.small and _are_like(g, values):
            return _by_blocks(g, partial, values)
        factor = partial(*values)
    if is_raw and 1 < g.size < CPU.small:
        part = g * factor
        mend_zero_products(np, g, factor, part)
        return part
    return scale.evaluate(CPU, g, factor) if is_raw else scale(g, factor)


def _are_like(g: Array, values: Sequence[Any]) -> bool:
    """Whether `g` and each of `values` are C-ordered arrays of one shape and dtype."""
    return all(x.shape == g.shape and x.dtype == g.dtype and x.flags.carray for x in (g, *values))


def _by_blocks(g: Array, partial: Callable[..., Any], values: Sequence[Array]) -> Array:
    """Return `scale(g, partial(*values))` for large raw arrays.

    The temporaries of a block stay in the cache. Whole ones would be faulted in afresh, since
    NumPy's operators take no buffer from the pool.
    """
    out = CPU.empty(g.shape, g.dtype)
    rows = [array.reshape(-1) for array in (out, g, *values)]
    for start in range(0, g.size, _BLOCK):
        target, part, *blocks = [row[start : start + _BLOCK] for row in rows]
        _scale(np, part, partial(*blocks), target)
    return out


def _in_loop_dtype(value: Any, node: Node) -> Any:
    """Return a saved value as the op saw it, so that a rule has neither less precision nor
    Python's arithmetic, which raises on a division by zero."""
    if type(value) not in PYTHON_SCALARS:
        return cast(value, node.dtype)
    if current_mode().raw:
        return node.dtype.type(value)
    return HOOKS["convert"](node.op.name, value, node.dtype, node.backend)


def elementwise(
    name: str,
    c: str | Mapping[str, str] | None = None,
    partials: Sequence[Partial] = (),
    **options: Any,
) -> Function:
    """Define an `Elementwise` op and return its public function, which rules may call too."""
    op = Elementwise(name, c, partials, **options)
    arity = len(partials) or getattr(np, name).nin

    def function(*operands: Any, **unsupported: Any) -> Tensor:
        if len(operands) != arity or unsupported:
            got = f"{next(iter(unsupported))}=" if unsupported else len(operands)
            raise TypeError(f"{name}: takes {arity} positional operand(s) only, but got {got}.")
        if current_mode().raw:
            return op.evaluate(CPU, *operands)
        return apply(op, *operands)

    function.__name__ = function.__qualname__ = name
    function.__module__ = "tensorad"
    function.__doc__ = f"Apply `{name}` element by element, with NumPy's broadcasting and dtypes."
    FUNCTIONS[name] = function
    return function


class _Copy(Elementwise):
    """The operand in a new buffer, broadcast to `shape` and converted to `dtype`."""

    def operand_dtypes(self, dtypes: tuple[Any, ...]) -> None:
        return None

    def infer(self, *operands: Any, **params: Any) -> Spec:
        return params["shape"], params["dtype"]

    def c_expression(self, operands: Sequence[DType], result: DType) -> str:
        return "{x}"

    def batch(self, size: int, operands: Sequence[Any], batched: Any, **params: Any) -> Any:
        shape = params["shape"]
        return self(padded(operands[0], len(shape)), shape=(size, *shape), dtype=params["dtype"])


def _copy(xp: Any, x: Any, out: Array, shape: Shape, dtype: DType) -> None:
    xp.copyto(out, x, casting="unsafe")


copy = _Copy("copy", partials=[1], function=_copy)


class _Scale(Elementwise):
    """The product in which zero times anything is zero. Every elementwise rule ends in it.

    It is a primitive, bilinear like any product, because the same thing written with `where`
    has wrong second derivatives wherever a factor is zero.
    """

    def evaluate(self, backend: Backend, *operands: Any, **params: Any) -> Array:
        x, y = operands
        out = OPS["multiply"].evaluate(backend, x, y)
        mend_zero_products(backend.xp, x, y, out)
        return out


def mend_zero_products(xp: Any, x: Any, y: Any, out: Array) -> None:
    """Turn `out`, which holds `x * y`, into `scale(x, y)`."""
    if xp is np:  # look for a NaN first, which on a GPU would cost a synchronisation
        probe = np.vdot(out, out) if out.size <= 8192 else np.minimum.reduce(out, None)
        if probe == probe:
            return
    xp.copyto(out, 0, where=xp.isnan(out) & ((x == 0) | (y == 0)))


def _scale(xp: Any, x: Any, y: Any, out: Array) -> None:
    xp.multiply(x, y, out=out)
    mend_zero_products(xp, x, y, out)


scale = _Scale("scale", "ta_scale{f}({x}, {y})", ["y", "x"], _scale, like=np.multiply)


class _Linear(Elementwise):
    """A map of complex numbers that is linear over the reals only, given by its transpose.

    A cotangent g pairs with a tangent t as Re(g t), with no conjugate, as in JAX. So a holomorphic
    op needs only its ordinary derivative, and a real input takes the real part of what reaches it.
    """

    def __init__(self, name: str, transpose: Callable[[Any], Any], **options: Any) -> None:
        super().__init__(name, partials=[1], **options)
        self._transpose = transpose

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        return [fit(self._transpose(g), inputs[0])]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        return self(tangents[0])


def _to_real(dtype: DType) -> list[DType]:
    return [dtype, np.finfo(dtype).dtype]


# These two take complex operands only.
real_part = _Linear(
    "real", lambda g: g, function=lambda xp, x, out: xp.copyto(out, x.real), like=_to_real
)
imag_part = _Linear(
    "imag", lambda g: g * -1j, function=lambda xp, x, out: xp.copyto(out, x.imag), like=_to_real
)
conjugated: Op = _Linear("conjugate", lambda g: conj_of(g), c={"fiu": "{x}"})


class _FromParts(Elementwise):
    """`x + 1j * y` without the product, in which an infinite `y` would spoil the real part."""

    def pullback(self, node: Node, g: Any, inputs: Sequence[Any], saved: Any) -> list[Any]:
        x, y = inputs
        return [x and fit(g, x), y and fit(-imag_part(g), y)]

    def pushforward(self, node: Node, tangents: Sequence[Any], saved: Any) -> Any:
        zero = real_part(filled(0, (), node))
        return spread_over(self(*[zero if t is None else t for t in tangents]), node)


def _join(xp: Any, x: Array, y: Array, out: Array) -> None:
    xp.copyto(out, x)
    xp.copyto(out.imag, y)


from_parts = _FromParts(
    "complex", partials=[1, 1], function=_join, like=lambda x, y: (x, y, np.result_type(x, y, 1j))
)


def conj_of(x: Any) -> Any:
    """Return the complex conjugate, or `x` itself if it is real. Rules may call it."""
    return conjugated(x) if x.dtype.kind == "c" else x


def real_of(x: Any) -> Any:
    """Return the real part, or `x` itself if it is real. Rules may call it."""
    return real_part(x) if x.dtype.kind == "c" else x
