"""The file format: a tree as named arrays, and an outline in JSON that says where they belong.

In an outline, None, a bool and a string stand for themselves. All else is a tagged list:

    ["int", hexadecimal]   ["float", repr]   ["complex", repr, repr]
    ["list", item, ...]    ["tuple", item, ...]   ["dict", key, value, key, value, ...]
    ["tensor", name]       ["array", name]   ["scalar", name]   ["bytes", name]

A name is that of an array in the file, and each array is named exactly once. "pairs" after a name
means complex128, which safetensors lacks, as float64 with a last axis of two.

Every later release must read all of this as it is. Anything new needs a new `VERSION`.
"""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorad._backend.dtypes import SUPPORTED
from tensorad._core.protocols import escape
from tensorad._core.tensor import Tensor
from tensorad._files.container import RESERVED, BadFile

VERSION = 1
_KEY = "tensorad"  # one key, as safetensors writes several in an order that changes from run to run
_DEEPEST = 100

Place = tuple[Any, ...]
"""The keys and indices that lead from the root to a value."""


def encode(tree: Any) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the arrays and the metadata that stand for `tree`."""
    encoder = _Encoder()
    document = {"version": VERSION, "tree": encoder.outline(tree, ())}
    return encoder.arrays, {_KEY: json.dumps(document, separators=(",", ":"))}


def _spelled(place: Place) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in place)


def _unsupported(value: Any, where: str) -> TypeError:
    kind, remedy = type(value).__name__, "Convert it to one of those"
    if isinstance(value, np.ndarray | np.generic):
        kind += f" of dtype {value.dtype}"
    elif hasattr(value, "state_dict"):
        remedy = "Save its state_dict()"
    elif hasattr(value, "__dlpack__"):
        remedy = "Convert it with ta.from_dlpack"
    return TypeError(
        f"save: {where} has type {kind}, but a file holds only dicts, lists, tuples, tensors, "
        f"NumPy arrays of numbers, numbers, strings, bytes and None. {remedy}."
    )


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def outline(self, value: Any, place: Place) -> Any:
        kind = type(value)
        if len(place) > _DEEPEST:
            raise ValueError(
                f"save: {_spelled(place[:3])} holds itself, or is nested more than {_DEEPEST} deep."
            )
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return ["int", hex(value)]  # Python refuses to read a long decimal
        if kind is float:
            return ["float", repr(value)]
        if kind is complex:
            return ["complex", repr(value.real), repr(value.imag)]
        if kind in (list, tuple):
            return [kind.__name__, *[self.outline(v, (*place, n)) for n, v in enumerate(value)]]
        if kind in (dict, OrderedDict):
            pairs = [(self._key(k, place), self.outline(v, (*place, k))) for k, v in value.items()]
            return ["dict", *[part for pair in pairs for part in pair]]
        if kind is bytes:
            return self._stored("bytes", np.frombuffer(value, np.uint8), place)
        if isinstance(value, Tensor):
            return self._stored("tensor", escape(value, "ta.save", copy=False), place)
        is_numpy = kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)
        if is_numpy and value.dtype.kind in "biufc" and value.dtype.newbyteorder("=") in SUPPORTED:
            return self._stored(
                "array" if isinstance(value, np.ndarray) else "scalar", value, place
            )
        raise _unsupported(value, _spelled(place))

    def _key(self, key: Any, place: Place) -> Any:
        if type(key) is tuple:
            return ["tuple", *[self._key(part, place) for part in key]]
        if key is None or type(key) in (bool, int, float, complex, str, bytes):
            return self.outline(key, (*place, "key"))
        raise TypeError(
            f"save: {_spelled(place)} has a key of type {type(key).__name__}, but a key must be a "
            "Python string, number, bytes, None or a tuple of those."
        )

    def _stored(self, tag: str, value: Any, place: Place) -> list[str]:
        """Keep an array under the dotted path to it, or under that with a number if it is taken."""
        path = ".".join(map(str, place)) if place else tag
        name = path = path.encode(errors="backslashreplace").decode()
        copies = 1
        while name in self.arrays or name == RESERVED:
            name = f"{path}#{(copies := copies + 1)}"
        array = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        if array.dtype == np.complex128:
            self.arrays[name] = array.reshape(*array.shape, 1).view(np.float64)
            return [tag, name, "pairs"]
        self.arrays[name] = array
        return [tag, name]


def decode(
    arrays: dict[str, np.ndarray], metadata: dict[str, str], as_tensor: Callable[[np.ndarray], Any]
) -> Any:
    """Return the tree that a file stands for. It empties `arrays`, to free each in turn."""
    if _KEY not in metadata:
        return {name: as_tensor(arrays.pop(name)) for name in list(arrays)}
    try:
        tree = _Decoder(arrays, as_tensor).value(_outline(json.loads(metadata[_KEY])))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadFile(f"its metadata is damaged ({error})") from None
    if arrays:
        raise BadFile(f"its metadata has no place for its tensor {next(iter(arrays))!r}")
    return tree


def _outline(document: Any) -> Any:
    match document:
        case {"version": int(version)} if version > VERSION:
            raise BadFile(
                f"it has format version {version}, and this release reads up to version {VERSION}. "
                "Upgrade tensorad"
            )
        case {"version": 1, "tree": outline}:
            return outline
    raise ValueError("it lacks a version or a tree")


class _Decoder:
    def __init__(self, arrays: dict[str, np.ndarray], as_tensor: Callable[[np.ndarray], Any]):
        self._arrays, self._as_tensor = arrays, as_tensor

    def value(self, outline: Any) -> Any:
        match outline:
            case None | bool() | str():
                return outline
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["float", str(digits)]:
                return float(digits)
            case ["complex", str(real), str(imaginary)]:
                return complex(float(real), float(imaginary))
            case ["list", *items]:
                return list(map(self.value, items))
            case ["tuple", *items]:
                return tuple(map(self.value, items))
            case ["dict", *items] if len(items) % 2 == 0:
                return dict(zip(map(self.value, items[::2]), map(self.value, items[1::2])))
            case ["bytes", str(name)]:
                return self._array(name).tobytes()
            case ["tensor", str(name), *form]:
                return self._as_tensor(self._array(name, *form))
            case ["array", str(name), *form]:
                return self._array(name, *form).copy()
            case ["scalar", str(name), *form]:
                return self._array(name, *form).reshape(())[()]
        raise ValueError(f"{outline!r:.60} stands for no value")

    def _array(self, name: str, *form: Any) -> np.ndarray:
        if name not in self._arrays:
            raise BadFile(f"its metadata names a tensor {name!r} that is missing or already used")
        array = self._arrays.pop(name)
        if not form:
            return array
        if form != ("pairs",) or array.dtype != np.float64 or array.shape[-1:] != (2,):
            raise ValueError(f"{name!r} does not have the form {form}")
        return array.view(np.complex128).reshape(array.shape[:-1])
