"""The Tensor class: NumPy's operators and methods on a handle."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np

from tensorad._backend.device import Device, DeviceLike
from tensorad._backend.dtypes import PYTHON_SCALARS, DType
from tensorad._backend.layout import Shape
from tensorad._backend.protocol import Array, Backend
from tensorad._core import protocols
from tensorad._core.flat import Flat
from tensorad._core.handle import ARRAY, COMPUTED, WEAK, Handle
from tensorad._core.level import Level
from tensorad._core.mode import current_mode
from tensorad._core.node import CLOSED, SPENT, can_differentiate
from tensorad._core.op import OPS
from tensorad._core.registry import FUNCTIONS, HOOKS

Binary = Callable[["Tensor", Any], "Tensor"]
_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_PYTHON_REALS = (bool, int, float)


def _is_python_real(value: Any) -> bool:
    return type(value) in _PYTHON_REALS or (isinstance(value, Tensor) and value._kind == WEAK)


def _keep_weak(result: Tensor, other: Any) -> None:
    """Python's operators on Python floats give a Python float, so the result stays weak."""
    if _is_python_real(other) and result._array.dtype.kind == "f":
        result._kind = WEAK
        for reader in current_mode().readers:
            reader.float_arithmetic(result)
    elif type(other) is complex and not result._has_derivative():  # no tensor is a weak complex
        for reader in current_mode().readers:
            reader.float_arithmetic(result)
            reader.escaped(result, "complex arithmetic on a float argument")


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        result = HOOKS["apply"](OPS[name], self)
        if self._kind == WEAK:
            _keep_weak(result, self)
        return result

    return method


def _binary(name: str) -> tuple[Binary, Binary, Binary]:
    """Return the plain, reflected and in-place operators of an elementwise op."""

    def plain(self: Tensor, other: Any) -> Tensor:
        result = HOOKS["apply"](OPS[name], self, other)
        if self._kind == WEAK:
            _keep_weak(result, other)
        return result

    def reflected(self: Tensor, other: Any) -> Tensor:
        result = HOOKS["apply"](OPS[name], other, self)
        if self._kind == WEAK:
            _keep_weak(result, other)
        return result

    def in_place(self: Tensor, other: Any) -> Tensor:
        return HOOKS["update_in_place"](name, self, plain(self, other))

    return plain, reflected, in_place


def _comparison(name: str) -> Any:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        result = HOOKS["apply"](OPS[name], self, other)
        return bool(result) if self._kind == WEAK and _is_python_real(other) else result

    return method


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "dim" in kwargs or "keepdim" in kwargs:
            raise TypeError(
                f"{name}: got PyTorch's dim= or keepdim=. Use NumPy's axis= and keepdims=."
            )
        return FUNCTIONS[name](self, *args, **kwargs)

    method.__name__ = name
    method.__qualname__ = f"Tensor.{name}"
    method.__doc__ = f"The same as `ta.{name}(self, ...)`."
    return method


class Tensor(Handle):
    """An array on a device that can be differentiated, with NumPy's meaning throughout.

    The constructor is the same as `ta.tensor`.

    Examples
    --------
    >>> x = ta.tensor([1.0, 2.0, 3.0], requires_grad=True)
    >>> y = x * x
    >>> y[0] = 0
    >>> y.sum().backward()
    >>> x.grad
    tensor([0., 4., 6.])
    """

    __module__ = "tensorad"
    __slots__ = ()

    def __init__(
        self,
        data: Any,
        dtype: Any = None,
        device: DeviceLike | None = None,
        requires_grad: bool = False,
    ) -> None:
        made = HOOKS["tensor"](data, dtype, device, requires_grad)
        for field in Handle.__slots__:
            if field != "__weakref__":
                setattr(self, field, getattr(made, field))
        if requires_grad:
            self._make_leaf()

    # What it is

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return (self._value() if self._array is None else self._array).shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return (self._value() if self._array is None else self._array).dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return (self._value() if self._array is None else self._array).ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return (self._value() if self._array is None else self._array).size

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return self._value().nbytes

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def device(self) -> Device:
        """Where the elements live."""
        self._value()
        return Device(self._backend.name)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a 0-d tensor has no length. Use .item() for its value.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise TypeError("iter: a 0-d tensor has no axis to go over. Use .item() for its value.")
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(FUNCTIONS["any"](FUNCTIONS["equal"](self, value)))

    # Derivatives

    @property
    def requires_grad(self) -> bool:
        """Whether derivatives flow back through this tensor."""
        self._value()
        node = self._node
        return node is not None and node.op not in (SPENT, CLOSED) and not node.is_over()

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Make `backward` accumulate, or stop accumulating, into `grad`. Return the tensor.

        A view that becomes a leaf keeps its value and no longer follows its base.
        """
        self._touch()
        if not self._is_leaf() and can_differentiate(self._node):
            if requires_grad:
                return self
            raise RuntimeError(
                "requires_grad_: this tensor was computed from one that requires a gradient, so "
                "it cannot be switched off. Use .detach()."
            )
        if bool(requires_grad) == self._is_leaf():
            return self
        if requires_grad and self.dtype.kind != "f":
            raise TypeError(
                f"requires_grad: got dtype {self.dtype}, but only a floating tensor has a "
                "gradient. Convert it with .astype(ta.float32)."
            )
        self._drop_views()
        self._node = self._view = None
        self._kind = ARRAY
        self._version += 1
        if requires_grad:
            self._make_leaf()
        return self

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated, or None."""
        for reader in current_mode().readers:
            reader.grad_accessed(self, writing=False)
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None:
            if not isinstance(value, Tensor) or value._stands_for_host_data():
                value = HOOKS["tensor"](value, self.dtype, self.device)
            protocols.check_like("grad", value, self)
        self._set_grad(value)

    def _set_grad(self, value: Tensor | None) -> None:
        for reader in current_mode().readers:
            reader.grad_accessed(self, writing=True)
        self._grad = value

    @property
    def data(self) -> Tensor:
        """A view of this tensor whose reads and writes are not differentiated."""
        return HOOKS["data_view"](self)

    @data.setter
    def data(self, value: Any) -> None:
        HOOKS["set_data"](self, value)

    def backward(
        self, gradient: Any = None, retain_graph: bool = False, create_graph: bool = False
    ) -> None:
        """Add this tensor's gradient to the `grad` of every leaf that it was computed from.

        Parameters
        ----------
        gradient : array_like, optional
            The cotangent, of this tensor's shape. A tensor of one element needs none.
        retain_graph : bool
            Keep the saved values, so that `backward` can be called again.
        create_graph : bool
            Record the backward pass, so that the gradients can be differentiated.
        """
        HOOKS["backward"](self, gradient, retain_graph, create_graph)

    def detach(self) -> Tensor:
        """Return an independent tensor of the same value, through which no derivative flows."""
        return HOOKS["stop_gradient"](self)

    def to(self, device: DeviceLike) -> Tensor:
        """Return this tensor if it is on `device`, else a differentiable copy there."""
        return HOOKS["to_device"](self, device)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """The array API standard's name for `to`."""
        if stream is not None:
            raise NotImplementedError("to_device: stream= is not supported. Leave it out.")
        return self.to(device)

    # Ways out

    def numpy(self) -> np.ndarray:
        """Return an independent NumPy copy. No derivative flows through it."""
        return protocols.escape(self, "numpy()")

    def tolist(self) -> Any:
        """Return the elements as nested lists of Python numbers."""
        return protocols.escape(self, "tolist()").tolist()

    def item(self, *index: Any) -> Any:
        """Return the only element, or the one at `index`, as a Python number."""
        return protocols.escape(self, "item()", False).item(*index)

    def __float__(self) -> float:
        protocols.refuse_lost_derivative(self, "float()", ".item()")
        protocols.check_single(self, "float", TypeError)
        if self._kind == WEAK:
            return float(protocols.decide(self, float))
        return float(protocols.escape(self, "float()", copy=False).item())

    def __complex__(self) -> complex:
        protocols.refuse_lost_derivative(self, "complex()", ".item()")
        protocols.check_single(self, "complex", TypeError)
        return complex(self.item())

    def __int__(self) -> int:
        protocols.check_single(self, "int", TypeError)
        return protocols.decide(self, int)

    def __bool__(self) -> bool:
        protocols.check_single(self, "bool", ValueError)
        return protocols.decide(self, bool)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(
                f"index: got a tensor of shape {self.shape} and dtype {self.dtype}, but only a "
                "0-d integer tensor can stand for an integer."
            )
        return operator.index(protocols.decide(self, int))

    def __format__(self, spec: str) -> str:
        if spec or not (self.shape or self._batch()):
            return format(protocols.for_text(self), spec)
        return str(self)

    __repr__ = protocols.describe
    __array__ = protocols.as_numpy
    __pandas_priority__ = 5000  # above a DataFrame's, so that `column * tensor` comes to us

    def __hash__(self) -> int:
        """A scalar hashes by value, as NumPy's do. Any other tensor does by identity."""
        if self._kind == ARRAY or self.shape:
            return id(self) >> 4
        protocols.refuse_lost_derivative(self, "hash()", ".item()")
        return hash(protocols.decide(self, _PYTHON_TYPES[self.dtype.kind]))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return HOOKS["array_ufunc"](ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return HOOKS["array_function"](function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return HOOKS["array_namespace"](api_version)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return HOOKS["to_dlpack"](self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOOKS["dlpack_device"](self)

    def __copy__(self) -> Tensor:
        return self.__deepcopy__({})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Copy a leaf to a new leaf. Derivatives flow through the copy of a computed tensor."""
        if (self.requires_grad or self._is_carried()) and not self._is_leaf():
            return self.copy()
        rebuild, state = self.__reduce__()
        return rebuild(*deepcopy(state, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy the value, the device, the gradient and whether this is a leaf."""
        if not self._is_leaf():
            protocols.refuse_lost_derivative(self, "pickle", ".detach()")
        state = (self.numpy(), str(self.device), self._is_leaf(), self._kind, self._grad)
        return _restore, (type(self), *state)

    # Shapes and elements

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return FUNCTIONS["transpose"](self)

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return FUNCTIONS["matrix_transpose"](self)

    @property
    def real(self) -> Tensor:
        """The real part. See `ta.real` for a complex tensor."""
        return FUNCTIONS["real"](self)

    @property
    def imag(self) -> Tensor:
        """The imaginary part. See `ta.real`."""
        return FUNCTIONS["imag"](self)

    @property
    def flat(self) -> Flat:
        """The elements in C order, for indexing, assignment and iteration."""
        return Flat(self)

    def reshape(self, *shape: Any, **options: Any) -> Tensor:
        """Return the elements in another shape: a view where NumPy gives one, else a copy."""
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Tensor:
        """Return a view with all the axes permuted, as in NumPy; `swapaxes` exchanges two."""
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Tensor:
        """Return a 1-d copy."""
        return snapshot(self.ravel() if order == "C" else self.ravel(order))

    def copy(self, order: str = "C") -> Tensor:
        """Return an independent tensor of the same value. Derivatives flow through it."""
        result = FUNCTIONS["copy"](self, order)
        result._kind = self._kind
        return result

    def sort(self, axis: int = -1, **options: Any) -> None:
        """Sort in place, as in NumPy. `ta.sort` returns a new tensor."""
        self[...] = _method("sort")(self, axis=axis, **options)

    def compress(self, condition: Any, axis: int | None = None) -> Tensor:
        """The same as `ta.compress(condition, self, axis)`."""
        return FUNCTIONS["compress"](condition, self, axis)

    def view(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, because NumPy and PyTorch give this name different meanings."""
        raise TypeError(
            "view: is not supported. Use .reshape(shape) for another shape, or .astype(dtype) "
            "for another dtype."
        )

    def fill(self, value: Any) -> None:
        """Set every element to `value`."""
        self[...] = value

    def __getitem__(self, key: Any) -> Tensor:
        return HOOKS["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        HOOKS["setitem"](self, key, value)

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    astype = _method("astype")
    clip = _method("clip")
    choose = _method("choose")
    conj = conjugate = _method("conjugate")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero")
    prod = _method("prod")
    put = _method("put")
    ravel = _method("ravel")
    repeat = _method("repeat")
    round = _method("round")
    searchsorted = _method("searchsorted")
    squeeze = _method("squeeze")
    std = _method("std")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")

    # Operators

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    _power, __rpow__, __ipow__ = _binary("power")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("right_shift")
    __lt__ = _comparison("less")
    __le__ = _comparison("less_equal")
    __gt__ = _comparison("greater")
    __ge__ = _comparison("greater_equal")
    __eq__ = _comparison("equal")
    __ne__ = _comparison("not_equal")
    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __abs__ = _unary("absolute")
    __invert__ = _unary("invert")

    def __pow__(self, other: Any) -> Tensor:
        is_square = type(other) in (int, float) and other == 2 and self._kind != WEAK
        if is_square and self.dtype.kind == "f":  # as in NumPy. Its derivatives are much simpler.
            return HOOKS["apply"](OPS["square"], self)
        return self._power(other)

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is None:
            return int(self.round())
        if self._kind == WEAK and not self._has_derivative() and not self._batch():
            return round(float(self), ndigits)  # Python rounds in decimal, and NumPy does not
        result = self.round(ndigits)
        if self._kind == WEAK:
            _keep_weak(result, self)
        return result

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __matmul__(self, other: Any) -> Tensor:
        return FUNCTIONS["matmul"](self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return FUNCTIONS["matmul"](other, self)

    def __imatmul__(self, other: Any) -> Tensor:
        result = self @ other
        if result.shape != self.shape:  # it would otherwise be broadcast
            raise ValueError(
                f"matmul: the result has shape {result.shape} and cannot be written in place to a "
                f"tensor of shape {self.shape}. Make a new tensor instead."
            )
        return HOOKS["update_in_place"]("matmul", self, result)


_new = object.__new__


def wrap(array: Array, backend: Backend, kind: int = COMPUTED) -> Tensor:
    """Return a new handle to a raw array that nobody will change."""
    tensor = _new(Tensor)
    tensor._array = array
    tensor._backend = backend
    tensor._node = tensor._marks = tensor._grad = tensor._view = tensor._views = None
    tensor._kind = kind
    tensor._version = 0
    return tensor


def snapshot(tensor: Tensor, kind: int = COMPUTED) -> Tensor:
    """Return an independent handle to `tensor`'s current value, usually on the same buffer.

    Derivatives flow through it if they are being tracked. It has a node of its own, so that a
    gradient in it leaves out the other uses of `tensor`.
    """
    tensor._touch()
    if not current_mode().grad and tensor._has_tangent():
        result: Tensor = HOOKS["stop_gradient"](tensor)
    else:
        result = wrap(tensor._unpinned(), tensor._backend)
        result._marks = tensor._marks
        if tensor._node is not None and current_mode().grad and not tensor._node.is_over():
            result._node = tensor._node.followed_by(OPS["identity"], {}, result._array)
    result._kind = kind
    return result


def lowered(value: Any, level: Level) -> Any:
    """Return an operand as what is outside `level` knows it: a handle that nobody else writes."""
    if not isinstance(value, Tensor):
        return value
    value._touch()
    result = wrap(value._array, value._backend)
    if (node := value._node) is not None and node.origin < level.serial:
        result._node = node
    if (marks := value._marks) is not None:
        result._marks = {
            key: mark
            for key, mark in marks.items()
            if not key.is_level or (key.running and key.serial < level.serial)
        } or None
    return result


def is_scalar(value: Any) -> bool:
    """Whether `value` is a Python number, or a tensor that stands for one."""
    return type(value) in PYTHON_SCALARS or (isinstance(value, Tensor) and value._kind == WEAK)


def _restore(
    cls: type[Tensor], array: np.ndarray, device: str, leaf: bool, kind: int, grad: Tensor | None
) -> Tensor:
    tensor = _new(cls)
    Tensor.__init__(tensor, array, None, device, leaf)
    tensor._kind, tensor._grad = kind, grad
    return tensor
