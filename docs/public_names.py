"""Lists the public names from the code, for the reference and for the test that pins them."""

import dataclasses
import inspect
from importlib import import_module
from typing import Any, NamedTuple

import tensorad as ta
from tensorad._compiler.function import Compiled
from tensorad._compiler.graph import TapeNode, TapeOp
from tensorad._compiler.profiling import Row
from tensorad._compiler.stats import CompileStats
from tensorad._interop.keywords import Ufunc
from tensorad._interop.spellings import METHODS
from tensorad._interop.standard import NamespaceInfo
from tensorad.nn._hooks import Hook
from tensorad.nn._module import IncompatibleKeys

MODULES = [
    "", "autograd", "cuda", "data", "distributed", "fft", "integrate", "linalg", "memory", "nn",
    "nn.functional", "nn.init", "nn.utils", "optim", "optim.lr_scheduler", "random", "special",
]  # fmt: skip

RESULTS = {
    "compile(f)": Compiled,
    "compile(f).stats": CompileStats,
    "node of a Tape": TapeNode,
    "node.op": TapeOp,
    "row of a profile": Row,
    "hook of a Module": Hook,
    "Module.load_state_dict()": IncompatibleKeys,
    "__array_namespace_info__()": NamespaceInfo,
    "ufunc": Ufunc,
}
"""The classes that have no public name, by how a program comes to have one."""


class Entry(NamedTuple):
    """A public name. `form` is its arguments, if it can be called."""

    name: str
    form: str
    value: Any
    members: list["Entry"]


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    if value is inspect.Parameter.empty:
        return value
    text = value.__name__ if callable(value) else repr(value)
    return _Text("..." if " at 0x" in text else text)


def form_of(value, is_method=False):
    """Return a signature with no annotations, which is the same in each version of Python."""
    if isinstance(value, Ufunc):
        return f"({'x' if value.nin == 1 else 'x1, x2'}, /, out=None, **keywords)"
    if isinstance(value, type):
        is_ours = getattr(value.__init__, "__module__", "").startswith("tensorad")
        is_made_by_users = is_ours and value is not ta.Tape
        return form_of(value.__init__, is_method=True) if is_made_by_users else ""
    if not callable(value):
        return ""
    parameters = list(inspect.signature(value).parameters.values())[is_method:]
    bare = [p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]
    return str(inspect.Signature(bare))


def _is_ours(kind):
    return kind.__module__.startswith("tensorad")


def _values(module):
    space = import_module(f"tensorad.{module}".rstrip("."))
    return {name: getattr(space, name) for name in sorted(space.__all__)}


def public_bases(kind):
    """Return the nearest of a class's bases that a program can name, for each line of descent."""
    public = [v for module in MODULES for v in _values(module).values() if isinstance(v, type)]
    named = [b for b in kind.__mro__[1:-1] if b in public or issubclass(b, Exception)]
    return [base for base in named if not any(base in other.__mro__[1:] for other in named)]


def members_of(kind):
    """Return a class's public members, less those that it has unchanged from a public base."""
    inherited = {base for named in public_bases(kind) for base in named.__mro__}
    found = {}
    for base in reversed(kind.__mro__):
        if _is_ours(base) and base not in inherited:
            found |= vars(base)
            if dataclasses.is_dataclass(base):
                found |= dict.fromkeys(field.name for field in dataclasses.fields(base))
    hidden = [*METHODS, "view"] if kind is ta.Tensor else ()  # they only say what to write instead
    return [
        Entry(name, "" if isinstance(value, type) else form_of(value, is_method=True), value, [])
        for name, value in sorted(found.items())
        if name[0] != "_" and name not in hidden
    ]


def entries(module):
    """Return the public names of a module, but for its submodules."""
    prefix = f"ta.{module}".rstrip(".")
    return [
        Entry(f"{prefix}.{name}", form_of(v), v, members_of(v) if isinstance(v, type) else [])
        for name, v in _values(module).items()
        if not inspect.ismodule(v)
    ]


def results():
    """Return the objects that have no name of their own."""
    return [Entry(name, "", kind, members_of(kind)) for name, kind in RESULTS.items()]
