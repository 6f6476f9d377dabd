"""Parameters, and the modules that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import unwrap
from itertools import product
from reprlib import recursive_repr
from textwrap import indent
from types import FunctionType
from typing import Any, NamedTuple, Self

import numpy as np

from tensorad._backend.device import DeviceLike, find_backend
from tensorad._backend.dtypes import checked_dtype
from tensorad._backend.layout import Shape
from tensorad._compiler.interrupts import held_interrupt
from tensorad._core.tensor import Tensor
from tensorad._ops.creation import asarray, convert, stop_gradient, zeros, zeros_like
from tensorad.nn._arguments import refuse_unsupported
from tensorad.nn._hooks import Hook, add_hook, call_with_hooks

# PyTorch's ways for a module to change what is saved or loaded.
_STATE_METHODS = (
    "get_extra_state",
    "set_extra_state",
    "_save_to_state_dict",
    "_load_from_state_dict",
)


class Parameter(Tensor):
    """A tensor that a `Module` trains. It starts as a copy of `data`.

    Examples
    --------
    >>> nn.Parameter(ta.zeros(2))
    tensor([0., 0.], requires_grad=True)
    """

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(stop_gradient(asarray(data)), requires_grad=requires_grad)


def new_parameter(name: str, shape: Shape, device: DeviceLike | None, dtype: Any) -> Parameter:
    """Return a layer's parameter, all zeros, in float32 unless `dtype` is given."""
    dtype = checked_dtype(name, np.float32 if dtype is None else dtype)
    if dtype.kind != "f":
        raise TypeError(f"{name}: got dtype {dtype}, expected a floating one.")
    return Parameter(zeros(shape, dtype, device=device))


class IncompatibleKeys(NamedTuple):
    """The keys that `load_state_dict` did not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base of layers and models. A subclass defines `forward`.

    Parameters and modules that are assigned as attributes belong to the module.

    Examples
    --------
    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.factor = nn.Parameter(ta.ones(2))
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> [name for name, _ in Scale().named_parameters()]
    ['factor']
    """

    training = True
    _buffers: tuple[tuple[str, bool], ...] = ()  # each buffer's name, and whether it is saved
    _hooks: tuple[Any, ...] = ()

    def __init__(self) -> None:
        self.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output. Call the module itself, not this."""
        raise NotImplementedError(f"{type(self).__name__}: defines no forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._hooks:
            return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def _only_runs(self, forward: Callable[..., Any]) -> bool:
        """Whether a call runs that function and nothing else: it is not replaced or hooked."""
        return not self._hooks and getattr(self.forward, "__func__", None) is forward

    def __setattr__(self, name: str, value: Any) -> None:
        if fault := self._assignment_fault(name, value):
            raise TypeError(f"{type(self).__name__}: {name} {fault}")
        if isinstance(value, Parameter):  # or it would be listed as both
            self._forget_buffer(name)
        object.__setattr__(self, name, value)

    def _assignment_fault(self, name: str, value: Any) -> str | None:
        """Return how that attribute would hide something from training or saving, if it would."""
        if value is None:
            return None
        old, kind = vars(self).get(name), type(value).__name__
        if isinstance(old, Parameter) and not isinstance(value, Parameter):
            return (
                f"is a parameter, and a {kind} in its place would no longer train. Assign an "
                f"nn.Parameter, or set {name}.data."
            )
        if isinstance(old, Module) and not isinstance(value, Module):
            return f"is a child module, and a {kind} cannot take its place. Assign a Module."
        if not isinstance(value, Tensor) and name in dict(self._buffers):
            return f"is a buffer, and a {kind} cannot take its place. Assign a ta.tensor."
        inner = unwrap(value) if type(value) is FunctionType else None  # as by `ta.checkpoint`
        if isinstance(inner, Module) and {*map(id, inner.parameters())}.difference(
            map(id, self.parameters())
        ):
            return (
                f"would be a function around a {type(inner).__name__}, whose parameters would be "
                "neither trained nor saved. Assign the module itself, and wrap it in forward."
            )
        return None

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._forget_buffer(name)

    def _forget_buffer(self, name: str) -> None:
        if name in dict(self._buffers):
            self._buffers = tuple([entry for entry in self._buffers if entry[0] != name])

    def _checked_name(self, name: str, kind: type) -> str:
        """Return `name` if a child, parameter or buffer of that kind may take it."""
        owner = type(self).__name__
        if not isinstance(name, str):
            raise TypeError(f"{owner}: got the name {name!r}, expected a string.")
        if not name or "." in name:
            raise KeyError(f"{owner}: got the name {name!r}, which is empty or has a dot.")
        if hasattr(type(self), name) or not isinstance(vars(self).get(name), kind | None):
            raise KeyError(f"{owner}: {name!r} is already an attribute. Choose another name.")
        return name

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child module under `name`."""
        if not isinstance(module, Module | None):
            raise TypeError(f"{type(self).__name__}: got a {type(module).__name__}, not a Module.")
        setattr(self, self._checked_name(name, Module), module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter under `name`."""
        if not isinstance(param, Parameter | None):
            raise TypeError(f"register_parameter: got a {type(param).__name__}, not a Parameter.")
        setattr(self, self._checked_name(name, Parameter), param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Add a tensor that is not trained, but moves with the module and is in its state."""
        setattr(self, self._checked_name(name, Tensor), None if tensor is None else asarray(tensor))
        self._buffers = tuple({**dict(self._buffers), name: persistent}.items())

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        """Call `hook(module, args)` before each call. It may return other arguments.

        With `with_kwargs`, it also takes and returns the keywords. The result has `remove()`.
        """
        return add_hook(self, hook, True, prepend, with_kwargs)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> Hook:
        """Call `hook(module, args, output)` after each call. It may return another output.

        With `with_kwargs`, it takes the keywords after `args`. The result has `remove()`.
        """
        refuse_unsupported("register_forward_hook", always_call=(always_call, False))
        return add_hook(self, hook, False, prepend, with_kwargs)

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield each direct child module once, with its name."""
        return _once(self._attributes(Module))

    def children(self) -> Iterator[Module]:
        """Yield each direct child module once."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """Yield this module and each one below it once, with its dotted name."""
        refuse_unsupported("named_modules", memo=(memo, None))
        pairs = [(at.removesuffix("."), m) for at, m in self._walk(prefix and prefix + ".")]
        return _once(pairs) if remove_duplicate else iter(pairs)

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        """Yield this module and each one below it once."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield each parameter once, with its dotted name."""
        pairs = [
            (at + name, parameter)
            for at, owner in self._owners(prefix, recurse)
            for name, parameter in owner._attributes(Parameter)
        ]
        return _once(pairs) if remove_duplicate else iter(pairs)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield each parameter once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each buffer once, with its dotted name."""
        owners = self._owners(prefix, recurse)
        pairs = [(at + name, b) for at, owner in owners for name, b in owner._own_buffers()]
        return _once(pairs) if remove_duplicate else iter(pairs)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield each buffer once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """Return the module that has this dotted name."""
        return self._named("module", target, self.named_modules(remove_duplicate=False))

    def get_parameter(self, target: str) -> Parameter:
        """Return the parameter that has this dotted name."""
        return self._named("parameter", target, self.named_parameters(remove_duplicate=False))

    def get_buffer(self, target: str) -> Tensor:
        """Return the buffer that has this dotted name."""
        return self._named("buffer", target, self.named_buffers(remove_duplicate=False))

    def _named(self, kind: str, target: str, pairs: Iterator[tuple[str, Any]]) -> Any:
        if target not in (found := dict(pairs)):
            raise AttributeError(f"{type(self).__name__}: has no {kind} called {target!r}.")
        return found[target]

    def _owners(self, prefix: str, recurse: bool) -> Iterable[tuple[str, Module]]:
        start = prefix and prefix + "."
        return self._walk(start) if recurse else [(start, self)]

    def _attributes(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _own_buffers(self, saved_only: bool = False) -> list[tuple[str, Tensor]]:
        names = [name for name, is_saved in self._buffers if is_saved or not saved_only]
        return [(name, vars(self)[name]) for name in names if vars(self).get(name) is not None]

    def _walk(self, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Yield every module with its prefix, once for each path to it that has no loop."""
        yield prefix, self
        above = (*above, id(self))
        for name, child in self._attributes(Module):
            if id(child) not in above:
                yield from child._walk(f"{prefix}{name}.", above)

    # Changing the whole tree

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module below this one, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every module below."""
        if mode not in (False, True):
            raise ValueError(f"train: mode is {mode!r}, expected True or False.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient of every parameter."""
        clear_gradients(self.parameters(), set_to_none)

    def to(
        self,
        device: DeviceLike | Tensor | None = None,
        dtype: Any = None,
        non_blocking: bool = False,
        *,
        memory_format: None = None,
    ) -> Self:
        """Move the parameters and buffers, or convert the floating ones, in place.

        They stay the same objects, so an optimizer that holds them stays valid.
        """
        refuse_unsupported(
            "to", non_blocking=(non_blocking, False), memory_format=(memory_format, None)
        )
        if isinstance(device, Tensor):  # PyTorch's `module.to(tensor)`
            dtype, device = device.dtype, device.device
        elif isinstance(device, np.dtype | type):  # PyTorch's `module.to(dtype)`
            device, dtype = None, device
        if device is not None:
            device = find_backend(device).name
        if dtype is not None and checked_dtype("to", dtype).kind != "f":
            raise TypeError(f"to: got dtype {np.dtype(dtype)}, expected a floating one.")
        tensors = [*self.parameters(), *self.buffers()]
        values = [
            convert("to", t.detach(), dtype if t.dtype.kind == "f" else None, None).to(
                device or t.device
            )
            for t in tensors
        ]
        for tensor, value in zip(tensors, values):
            if value.dtype != tensor.dtype or value._backend is not tensor._backend:
                tensor._value()
                tensor._view = None  # a buffer that is a view cannot follow its base any longer
                tensor.data = value
        return self

    def cpu(self) -> Self:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: int | DeviceLike | None = None) -> Self:
        """Move to a GPU, given by number or by name."""
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def half(self) -> Self:
        """The same as `to(dtype=ta.float16)`."""
        return self.to(dtype=np.float16)

    def float(self) -> Self:
        """The same as `to(dtype=ta.float32)`."""
        return self.to(dtype=np.float32)

    def double(self) -> Self:
        """The same as `to(dtype=ta.float64)`."""
        return self.to(dtype=np.float64)

    # State

    def _state(self) -> dict[str, Tensor]:
        owners = list(self._walk())
        for (_, owner), method in product(owners, _STATE_METHODS):
            if hasattr(type(owner), method):
                raise NotImplementedError(
                    f"{type(owner).__name__}: defines {method}, which would never be called. Keep "
                    "its state in buffers, or edit the dict before loading it."
                )
        return {
            prefix + name: tensor
            for prefix, owner in owners
            for name, tensor in owner._attributes(Parameter) + owner._own_buffers(saved_only=True)
        }

    def state_dict(
        self, *, destination: None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Return a snapshot of the parameters and buffers, under PyTorch's keys."""
        refuse_unsupported(
            "state_dict", destination=(destination, None), keep_vars=(keep_vars, False)
        )
        for name, module in self.named_modules():
            if name and type(module).state_dict is not Module.state_dict:
                raise NotImplementedError(
                    f"state_dict: the child {name} overrides state_dict, which a parent does not "
                    "call. Keep its state in buffers, or override the parent's method instead."
                )
        return {prefix + name: tensor.detach() for name, tensor in self._state().items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy tensors or NumPy arrays into the parameters and buffers: all of them, or none."""
        refuse_unsupported("load_state_dict", assign=(assign, False))
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: got a {type(state_dict).__name__}, expected a dict of tensors, "
                "such as state_dict() or ta.load(path) returns."
            )
        own, values, faults = self._state(), {}, []
        given = {id(tensor) for name, tensor in own.items() if name in state_dict}
        missing = [name for name, tensor in own.items() if id(tensor) not in given]
        unexpected = [name for name in state_dict if name not in own]
        for name, tensor in own.items():
            if name in state_dict:
                try:
                    values[name] = _fitted(name, state_dict[name], tensor)
                except (TypeError, ValueError) as error:
                    faults.append(str(error).removesuffix("."))
        if strict:
            faults += [f"{name} is missing" for name in missing]
            faults += [f"{name} is not in the module" for name in unexpected]
        if faults:
            raise ValueError(f"load_state_dict: nothing was loaded, because {'; '.join(faults)}.")
        with held_interrupt():
            for name, value in values.items():
                own[name].data = value
        return IncompatibleKeys(missing, unexpected)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return ""

    def _child_lines(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._attributes(Module)]

    @recursive_repr()
    def __repr__(self) -> str:
        settings, lines = self.extra_repr(), self._child_lines()
        if not lines and "\n" not in settings:
            return f"{type(self).__name__}({settings})"
        body = indent("\n".join(filter(None, [settings, *lines])), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _fitted(name: str, value: Any, tensor: Tensor) -> Tensor:
    """Return `value` as an independent tensor that can take the place of `tensor`."""
    given = convert(name, value, None, tensor._backend)
    if given.shape != tensor.shape:
        raise ValueError(f"{name} has shape {given.shape}, expected {tensor.shape}")
    if given.dtype.kind == "c" != tensor.dtype.kind:
        raise TypeError(f"{name} is {given.dtype}, expected real numbers")
    return convert(name, given.detach(), tensor.dtype, None).to(tensor.device)


def _once(pairs: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield the pairs whose object has not come before."""
    seen = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


def clear_gradients(parameters: Iterator[Tensor], set_to_none: bool) -> None:
    """Drop each gradient, or fill it with zeros."""
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif (grad := parameter.grad) is not None:
            grad.data = zeros_like(grad)
