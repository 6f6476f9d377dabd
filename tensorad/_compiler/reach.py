"""Finds the Python state that a function can read, by following the names in its code.

The walk goes from the function through its closure, its globals and its arguments. Of an object
it follows the attributes that any code met so far names; of a container, everything. It errs
towards following too much, which costs a needless recording at worst.
"""

from __future__ import annotations

import argparse
import gc
import io
import logging
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import cached_property, lru_cache, partial, partialmethod
from operator import attrgetter, methodcaller
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    UnionType,
)
from typing import Any, NamedTuple

import numpy as np

from tensorad._backend.device import Device
from tensorad._backend.protocol import Backend
from tensorad._compiler.environment import Environment, is_plain
from tensorad._compiler.memos import MEMO
from tensorad._compiler.names import names_in
from tensorad._compiler.variable import Variable
from tensorad._compiler.wrappers import CompiledModule
from tensorad._core.op import Op
from tensorad._core.registry import LIBRARY_STATE, Bookkeeping
from tensorad._core.tensor import Tensor

MOST_GUARDS = 50_000

# Code from these packages is taken to depend on its arguments alone, and is not searched.
_TRUSTED = sys.stdlib_module_names | {"tensorad", "numpy", "scipy", "pandas"}
_CONCURRENT = {"queue", "threading", "multiprocessing", "concurrent", "asyncio"}
# What runs code in another thread or process, where the recorder does not see it.
_WORKERS = {"Thread", "Timer", "ThreadPoolExecutor", "ProcessPoolExecutor", "Process", "Pool"}
_WORKERS |= {"ThreadPool", "to_thread", "run_in_executor", "start_new_thread"}
# Code that uses one of these may read an attribute or a global whose name it does not hold.
_ANY_ATTRIBUTE = {
    "getattr",
    "setattr",
    "vars",
    "__dict__",
    "asdict",
    "astuple",
    "attrgetter",
    "__getattribute__",
}
_ANY_GLOBAL = {"globals", "eval", "exec"}
# Called without a seed, these draw from the system, and leave no state behind to show it.
_ENTROPY = {
    *("numpy.random." + name for name in ("default_rng", "RandomState", "SeedSequence", "PCG64")),
    *("numpy.random." + name for name in ("PCG64DXSM", "MT19937", "Philox", "SFC64")),
    *("random.Random", "random.SystemRandom", "posix.urandom", "nt.urandom", "uuid.uuid4"),
    *("secrets." + name for name in ("randbelow", "token_bytes", "token_hex", "token_urlsafe")),
}
_WRAPPERS: dict[type | Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType | MethodWrapperType: ("__self__",),
    staticmethod | classmethod: ("__func__",),
    property: ("fget", "fset"),
    partial | partialmethod: ("func", "args", "keywords"),
    cached_property: ("func",),
}
# Output is for recordings only, and the caches in our own ops and devices change no result.
_INERT = (io.IOBase, logging.Logger, Op, Device, Backend, Bookkeeping)
_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


def _package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_trusted(module: object) -> bool:
    """Whether the module of this name is a trusted one, and not a user's file of the same name."""
    package = _package(module)
    if package not in sys.stdlib_module_names:
        return package in _TRUSTED
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str(getattr(value if callable(value) else type(value), "__module__", ""))


def _is_ours(kind: type) -> bool:
    return any(_package(base.__module__) == "tensorad" for base in kind.__mro__)


@lru_cache(maxsize=256)
def _names_used_by(kind: type) -> frozenset[str]:
    """Return the attributes that the methods of a trusted class may read on an instance."""
    methods = [getattr(member, "fget", member) for member in vars(kind).values()]
    names: set[str] = set()
    for member in methods:
        if isinstance(member, FunctionType):  # with its comprehensions, and what it gives `getattr`
            names |= {*member.__code__.co_names, *names_in(member.__code__).attributes}
        elif type(member) is tuple and _package(kind.__module__) == "tensorad":  # of settings
            names.update(name for name in member if isinstance(name, str))
    return frozenset(names)


class _Namespace(NamedTuple):
    """The attributes of an object, class or module, to be followed as code names them."""

    label: str
    holder: Any
    """The dict of attributes, or the class."""
    followed: set[str]
    module: str | None = None
    is_guarded: bool = True

    @property
    def members(self) -> Mapping[str, Any]:
        return self.holder if isinstance(self.holder, dict) else vars(self.holder)

    def may_be_read_unnamed(self, name: str) -> bool:
        """Whether `getattr` is taken to reach a member. What a module has imported, it is not."""
        if self.module is None:
            return True
        value = self.members[name]
        is_import = isinstance(value, ModuleType) or (
            callable(value) and getattr(value, "__module__", None) != self.module
        )
        return self.is_guarded and not is_import and not name.startswith("__")


class _Walk:
    def __init__(self, variables: Iterable[Variable]) -> None:
        self.found = Environment(variables)
        self._attributes = {"__wrapped__"}
        self._pending: list[tuple[str, Any]] = []
        self._seen: dict[Any, Any] = {}
        self._namespaces: list[_Namespace] = []
        self._callables: set[str] = set()  # their own names, whatever the code calls them
        self._dotted: set[tuple[str, str]] = set()
        self._aliases: dict[str, bool] = {}  # whether each name stands for tensorad alone
        self.modules: set[str] = set()
        """The modules that it has met, and those of the objects that it has."""

    def run(self, roots: list[tuple[str, Any]]) -> None:
        self._pending = roots
        while self._pending and self.found.obstacle is None:
            while self._pending:
                label, value = self._pending.pop()
                self.found.access.reached(value)
                if isinstance(value, type | UnionType):
                    kinds = getattr(value, "__args__", ()) if type(value) is UnionType else [value]
                    self.found.classes += [(label, k) for k in kinds if isinstance(k, type)]
                is_us = isinstance(value, ModuleType) and _package(value.__name__) == "tensorad"
                self._aliases[label] = is_us and self._aliases.get(label, True)
                is_inert = is_plain(value) or isinstance(value, _INERT)
                if not is_inert and self._is_new(id(value), value):
                    self._visit(label, value)
                if len(self.found) > MOST_GUARDS:
                    self._give_up(
                        f"it can reach more than {MOST_GUARDS:,} Python values, through {label}"
                    )
                    return
            any_attribute = not _ANY_ATTRIBUTE.isdisjoint(self.found.names)
            for space in self._namespaces:
                named = [
                    name
                    for name in space.members
                    if name in self._attributes
                    or (any_attribute and space.may_be_read_unnamed(name))
                ]
                if space.module == "numpy" and "random" in named and self._is_our_random():
                    named.remove("random")
                self._follow(space, named)

    def refuse_workers(self) -> None:
        """Give up if the code can start a thread or a process."""
        if not {*_CONCURRENT, "_thread"}.isdisjoint(map(_package, self.modules)):
            for name in sorted(_WORKERS & (self.found.names | self._callables)):
                where = self.found.located(name)
                self._give_up(f"it can hand work to another thread or process, with {where}")

    def _is_our_random(self) -> bool:
        """Whether the code names an attribute `random` only as in `ta.random`."""
        return all(self._aliases.get(owner) for owner, name in self._dotted if name == "random")

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = value  # held, so that its id is not reused
        return True

    def _give_up(self, reason: str) -> None:
        self.found.obstacle = self.found.obstacle or reason

    def _follow(self, space: _Namespace, names: list[str]) -> None:
        for name in names:
            if name not in space.followed:
                space.followed.add(name)
                label, value = f"{space.label}.{name}", space.members[name]
                if space.is_guarded:
                    self._pending.append((label, self.found.watch_entry(label, space.holder, name)))
                elif callable(value) or isinstance(value, ModuleType):
                    self._pending.append((label, value))

    def _visit(self, label: str, value: Any) -> None:
        self.modules.add(_module_of(value))
        if isinstance(value, MEMO) and not _is_trusted(_module_of(value)):
            results = self.found.watch_memo(label, value)
            self._pending += [(f"a result of {label}", result) for result in results]
        if type(value) in (list, dict, OrderedDict) or is_dataclass(type(value)):
            self.found.containers[id(value)] = type(value)
        if isinstance(value, cached_property):
            self.found.access.expose([str(value.attrname)])
        if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            module = ".".join(str(getattr(value, "__module__", "")).split(".")[:2])
            self._callables.add(name)
            if f"{module}.{name}" == "importlib.import_module":
                where = self.found.located(label)
                self._give_up(f"it finds a module with {where}, which guards cannot follow")
            if f"{module}.{name}" in _ENTROPY:
                where = self.found.located(label)
                self._give_up(f"it can make a random generator with {where}; use ta.random")
        if isinstance(value, Tensor):
            self.found.tensors[id(value)], self.found.labels[id(value)] = value, label
            if value._view is not None:
                self._pending.append((label, value._view.root))
            if hasattr(value, "__dict__"):
                self._instance(label, value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, ModuleType):
            guarded = not _is_trusted(value.__name__)
            self._namespaces.append(_Namespace(label, vars(value), set(), value.__name__, guarded))
            if guarded:
                self.found.watch_names(label, vars(value))
        elif isinstance(value, type):
            self._class(value, constructed=True)
            self._class(type(value), constructed=False)
        elif isinstance(value, _GENERATORS):
            self.found.watch_generator(label, value)
        elif isinstance(value, UnionType):
            return
        elif isinstance(value, attrgetter | methodcaller):
            self._getter(label, value)
        elif isinstance(value, np.ufunc):  # one from `frompyfunc` holds its function
            self._pending += [(label, part) for part in gc.get_referents(value) if callable(part)]
        elif isinstance(value, weakref.ref):
            self._pending.append((label, value()))
        elif isinstance(value, tuple | frozenset | list | set | deque | dict | MappingProxyType):
            self._container(label, value)
        elif wrapped := [
            n for kind, names in _WRAPPERS.items() if isinstance(value, kind) for n in names
        ]:
            self._pending += [(label, getattr(value, name)) for name in wrapped]
            if not _is_trusted(type(value).__module__):
                self._instance(label, value)
        elif isinstance(value, np.ndarray | np.void | bytearray | memoryview) or (
            hasattr(type(value), "__array__") and _is_trusted(type(value).__module__)
        ):
            self.found.watch_contents(label, value)
            if not _is_trusted(type(value).__module__):
                self._instance(label, value)
        else:
            self._instance(label, value)

    def _getter(self, label: str, getter: Any) -> None:
        """Follow the attributes that an `attrgetter` or a `methodcaller` names."""
        maker, parts = getter.__reduce__()
        texts = [part for part in (*parts, *getattr(maker, "args", ())) if isinstance(part, str)]
        names = {name for text in texts for name in text.split(".")}
        self._attributes |= names
        self._dotted |= {("", name) for name in names}
        self.found.access.expose(names)
        self._pending.append((label, (parts, maker if isinstance(maker, partial) else None)))

    def _attributes_of(self, label: str, members: dict[str, Any], *skipped: str) -> _Namespace:
        self._namespaces.append(_Namespace(label, members, set(skipped)))
        self.found.watch_names(label, members)
        return self._namespaces[-1]

    def _container(self, label: str, value: Any) -> None:
        items = [] if isinstance(value, list | deque) else list(value)
        if not isinstance(value, tuple | frozenset):
            items += [item for _, item in self.found.watch_items(label, value)]
        self.found.access.holds(value, items)
        self._pending += [(f"an item of {label}", item) for item in items]
        if not _is_trusted(type(value).__module__):
            self._instance(label, value)

    def _function(self, function: FunctionType) -> None:
        code, found = function.__code__, self.found
        is_trusted = _is_trusted(function.__globals__.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._pending.append((name, found.watch_cell(name, cell)))
        if is_trusted:  # a decorator's wrapper, say: only what it closes over is the user's
            found.access.expose(code.co_freevars)
            if hasattr(function, "dispatch"):  # from functools.singledispatch
                found.tested.add("Tensor")
            elif hasattr(function, "__wrapped__") and not _is_trusted(function.__module__):
                self._attributes_of(function.__name__, vars(function))
            return
        label = function.__name__
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            value = found.watch_entry(label, function, name)
            self._pending.append((f"a default of {label}", value))
        self._attributes_of(label, vars(function))
        names = names_in(code)
        self._attributes |= names.attributes
        self._dotted |= names.dotted
        found.access.read(names)
        found.tested |= names.tested
        found.assigned |= names.assigned
        for name, line in names.lines.items():
            if name in names.assigned or name not in found.lines:
                found.lines[name] = f"{code.co_filename}:{line}"
        found.names |= names.globals | names.attributes
        if not _ANY_GLOBAL.isdisjoint(names.globals):
            self._give_up(f"{label} uses globals(), eval() or exec(), which guards cannot follow")
        for name in sorted(names.globals):
            if self._is_new((id(function.__globals__), name), None):
                self._pending.append((name, found.watch_entry(name, function.__globals__, name)))
        if "__import__" in names.globals or ("sys", "modules") in names.dotted:
            self._give_up(f"{label} uses __import__ or sys.modules, which guards cannot follow")
        self.modules |= names.imports
        for name in names.imports:
            relative = f"{function.__globals__.get('__package__')}.{name}".rstrip(".")
            for module in {name, _package(name), relative}:
                self._pending.append(
                    (module, found.watch_entry(module, sys.modules, module, restore=False))
                )

    def _class(self, kind: type, constructed: bool) -> frozenset[str]:
        """Follow the user's classes among the bases. Return the names that the others use."""
        if constructed:
            self._callables.update(base.__name__ for base in kind.__mro__)
            self.modules.update(base.__module__ for base in kind.__mro__)
        own = [base for base in kind.__mro__ if not _is_trusted(base.__module__)]
        if not own:
            return frozenset()
        used = frozenset().union(
            *[_names_used_by(base) for base in kind.__mro__ if base not in own]
        )
        self.found.access.expose(used)
        for base in own:
            if self._is_new((base, "members"), _Namespace(base.__name__, base, set())):
                self._namespaces.append(self._seen[base, "members"])
                self.found.watch_names(base.__name__, base)
            implicit = [
                n for n, member in vars(base).items() if n.startswith("__") and callable(member)
            ]
            names = [n for n in vars(base) if n in used or n in implicit]
            if not constructed:
                names = [n for n in names if n not in ("__init__", "__post_init__", "__new__")]
            self._follow(self._seen[base, "members"], names)
        return used

    def _instance(self, label: str, value: Any) -> None:
        kind = type(value)
        used = self._class(kind, constructed=False)
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base) and not issubclass(kind, Tensor | CompiledModule)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        for name in slots:
            self._pending.append((f"{label}.{name}", self.found.watch_entry(label, value, name)))
        members, where = getattr(value, "__dict__", None), self.found.located(label)
        if type(members) is dict:
            self.found.watch_shell(label, value)
        if _package(kind.__module__) in _CONCURRENT and members is not None:
            self._give_up(f"it can reach {where}, a {kind.__name__} that other threads may change")
        elif isinstance(value, Iterator) and _is_trusted(kind.__module__):
            self._give_up(f"it can reach the iterator {where}, whose position guards cannot see")
        elif isinstance(value, ContextVar | threading.local) or (
            members is None and not slots and _is_opaque(value)
        ):
            self._give_up(f"it can reach {where}, a {kind.__name__} that guards cannot see into")
        elif members is None:
            return
        elif "__wrapped__" in members and _is_trusted(kind.__module__):  # a cache, or ta.compile
            own = [name for name in members if name[0] == "_" and name != "__wrapped__"]
            self._follow(self._attributes_of(label, members, "stats", *own), ["__wrapped__"])
        elif _is_trusted(kind.__module__) and not isinstance(
            value, SimpleNamespace | argparse.Namespace
        ):
            # Its methods are not searched, so any attribute may be read.
            self.found.access.reached(members)
            children = [v for v in members.values() if callable(v)]  # as a Sequential has
            watched = self.found.watch_items(label, members, ordered=len(children) > 1)
            self._pending += [(f"{label}.{name}", member) for name, member in watched]
        else:
            names = [name for name in members if name in used]
            if _is_ours(kind):  # a module's own methods go through its children and its state
                names += [
                    n for n, v in members.items() if _is_ours(type(v)) and type(v) is not Tensor
                ]
                names += [name for name, _ in members.get("_buffers", ()) if name in members]
                self.found.access.expose(names)
            self._follow(self._attributes_of(label, members), names)


def _is_opaque(value: Any) -> bool:
    """Whether `value`, which shows no attributes, may hold state that a function could read."""
    kind = type(value)
    is_value = kind.__hash__ not in (None, vars(object)["__hash__"])
    is_empty = kind.__basicsize__ == object.__basicsize__
    is_tool = (
        callable(value) or hasattr(kind, "__get__") or isinstance(value, AbstractContextManager)
    )
    return not (is_value or is_empty or is_tool or isinstance(value, tuple | list | dict | set))


def environment_of(
    function: Any, others: list[Any], variables: Iterable[Variable] = ()
) -> Environment:
    """Return guards on all the state that `function` can reach, also from the objects `others`."""
    walk = _Walk(variables)
    roots = [("an argument", other) for other in others] + [("ta.random", t) for t in LIBRARY_STATE]
    walk.run([*roots, (getattr(function, "__name__", type(function).__name__), function)])
    walk.refuse_workers()
    # Where other threads run, a draw from a global generator may be theirs.
    is_alone, packages = threading.active_count() == 1, set(map(_package, walk.modules))
    uses_numpys = any(module.startswith("numpy.random") for module in walk.modules)
    if is_alone or uses_numpys or packages & {"scipy", "pandas"}:
        walk.found.watch_generator("np.random", np.random.mtrand._rand)
    if is_alone or "random" in packages:
        walk.found.watch_generator("random", random.random.__self__)  # type: ignore[attr-defined]
    for other in others:
        walk.found.watch_identity(other)
    return walk.found
