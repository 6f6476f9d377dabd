"""The state of a tensor: a handle to a value that never changes.

A write makes a new value and rebinds the handle. The buffer is reused for it only where nothing
else holds the old value, which nobody can observe.

A view is a handle too. It knows its root (a tensor that is no view) and its layout in the root,
and caches its value. Rebinding the root drops those caches, so a view never pins the buffer that
a write wants, and it is read afresh when next needed.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorad._backend.cpu import CPU
from tensorad._backend.layout import Layout
from tensorad._backend.protocol import Array, Backend
from tensorad._core.mode import current_mode
from tensorad._core.node import LEAF, Node
from tensorad._core.registry import HOOKS

if TYPE_CHECKING:
    from tensorad._core.level import Level
    from tensorad._core.tensor import Tensor

# What a 0-d tensor stands for, which decides how `+=` and promotion treat it.
COMPUTED = 0  # a NumPy scalar: `+=` makes a new tensor
ARRAY = 1  # a 0-d array: `+=` writes in place
WEAK = 2  # a Python float: like COMPUTED, and it adopts the dtype and device that it meets

# Keeping part of a buffer pins all of it, and the next write to its root would then copy it all.
# A part this many times smaller than its buffer is copied instead.
_PIN_RATIO = 4


class View(NamedTuple):
    """How a view was taken from its root."""

    root: Tensor
    layout: Layout
    tracked: bool = True
    """False if derivatives do not flow into the view: it was taken under `no_grad`."""
    is_data: bool = False
    """True for `.data` and its views, whose writes are never differentiated."""
    read_only: bool | weakref.ref[Tensor] = False
    """True for what NumPy makes read-only, such as a broadcast or a diagonal, and its views.

    Or a tensor that a write should reach and cannot: the view is read-only while that lives.
    """

    @property
    def refuses_writes(self) -> bool:
        """Whether the view is read-only now."""
        return self.read_only if isinstance(self.read_only, bool) else self.read_only() is not None


class _Watcher(weakref.ref["Handle"]):
    """A weak reference that is equal only to itself, whatever its tensor's `==` says."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Handle:
    """The fields of a tensor, and the few primitives that change them."""

    __slots__ = (
        "__weakref__",
        "_array",
        "_backend",
        "_grad",
        "_kind",
        "_marks",
        "_node",
        "_version",
        "_view",
        "_views",
    )

    _is_host = False  # true in a tensor that stands in for a NumPy array or a float

    _array: Array  # None in a view whose root has moved on; its memory order is arbitrary
    _backend: Backend
    _node: Node | None  # the value's place in the derivative graph
    _marks: dict[Any, Any] | None  # by reader or level; values share it, so it never changes
    _grad: Tensor | None
    _kind: int
    _version: int  # rises with every change but a replay's overwriting of the buffer
    _view: View | None
    _views: set[_Watcher] | None  # the views that cache a value of this root

    def _value(self) -> Array:
        """Return the raw array, which the caller must not change."""
        if self._array is None:
            HOOKS["refresh_view"](self)
        return self._array

    def _unpinned(self) -> Array:
        """Return the cached raw array for keeping: a copy, if it is a small part of its buffer."""
        array = self._array
        if self._backend is CPU and array.base is None:  # the usual case, spared a call
            return array
        if array.nbytes * _PIN_RATIO <= self._backend.pinned_bytes(array):
            return self._backend.copy(array)
        return array

    def _stands_for_host_data(self) -> bool:
        """Whether eager code would have a NumPy array here, which a conversion copies."""
        return (self if self._view is None else self._view.root)._is_host

    def _is_leaf(self) -> bool:
        return self._node is not None and self._node.op is LEAF

    def _mark(self, key: Any, mark: Any) -> None:
        """Give the value the mark of a reader or a level."""
        self._marks = {key: mark} if self._marks is None else {**self._marks, key: mark}

    def _unmark(self, key: Any) -> None:
        """Forget a reader that has finished."""
        if self._marks is not None:
            self._marks = {k: mark for k, mark in self._marks.items() if k is not key} or None

    def _batch(self) -> Level | None:
        """Return the level for whose batch this value stands in. Its own elements mean nothing."""
        for key in self._marks or ():
            if key.is_level and key.batches:
                return key
        return None

    def _is_carried(self) -> bool:
        """Whether a level must see the ops on this value, so that no plan can stand for them."""
        return any(key.is_level and (key.running or key.batches) for key in self._marks or ())

    def _has_tangent(self) -> bool:
        """Whether a running level carries a derivative of the value, or batches one that has."""
        for key, mark in (self._marks or {}).items():
            is_carried = key.is_level and key.running and mark is not None
            if is_carried and (not key.batches or mark._has_derivative()):
                return True
        return False

    def _has_derivative(self) -> bool:
        """Whether the value is in a derivative graph or has a tangent."""
        return self._node is not None or (self._marks is not None and self._has_tangent())

    def _escape(self, how: str) -> None:
        """Tell the levels that the elements are about to be read, which some do not allow."""
        self._value()
        for key in self._marks or ():
            if key.is_level:
                key.escaped(how)

    def _make_leaf(self) -> None:
        array = self._array
        params = {"tensor": weakref.ref(self)}
        self._node = Node(LEAF, (), params, array.shape, array.dtype, self._backend)

    def _touch(self) -> None:
        """Tell the readers that the value is about to be used other than as an operand."""
        self._value()
        if (readers := current_mode().readers) and not self._batch():
            for reader in readers:
                reader.touch(self)  # type: ignore[arg-type]

    def _watch(self, view: Handle) -> None:
        """Note that `view` caches a value of this root."""
        if self._views is None:
            self._views = set()
        self._views.add(_Watcher(view, self._views.discard))

    def _drop_views(self) -> None:
        """Make the views of this root read it again."""
        views = self._views
        while views:
            view = views.pop()()
            if view is not None and view._view is not None:
                view._array = view._node = view._marks = None

    def _rebind(self, value: Handle) -> None:
        """Make this root a handle to `value`'s value. A leaf stays the leaf that it is."""
        if value._array is None or current_mode().readers:
            value._touch()
            self._touch()
        array, marks, node, old = value._array, value._marks, value._node, self._node
        if marks is not None and (level := value._batch()) and level is not self._batch():
            level.enters(self)  # type: ignore[arg-type]
        if self._views:
            self._drop_views()
        self._array, self._marks, self._backend = array, marks, value._backend
        self._version += 1
        if old is None or old.op is not LEAF:
            self._node = node
        elif old.dtype != array.dtype or old.backend is not self._backend:
            self._make_leaf()

    def _replace(self, array: Array) -> None:
        """Give this root a raw array as its value, which no reader follows."""
        if self._views:
            self._drop_views()
        self._array, self._marks = array, None
        self._version += 1

    def _own(self) -> None:
        """Give this root a buffer that may be overwritten, by copying it if anyone could tell."""
        self._drop_views()
        if not self._backend.is_exclusive(self._array) and not self._batch():
            self._array = self._backend.copy(self._array)
