"""Hypothesis strategies for shapes, views and keys."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

QUICK = settings(
    max_examples=200,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
SIZES = st.sampled_from([3, 2, 4, 2, 3, 1, 4, 6, 1, 0])
SHAPES = st.sampled_from([2, 3, 1, 2, 3, 0]).flatmap(lambda n: st.tuples(*[SIZES] * n))


@st.composite
def shapes_of_size(draw, size):
    if size == 0:
        return tuple(draw(st.permutations([0, draw(SIZES)])))
    sizes = []
    for _ in range(draw(st.integers(0, 2))):
        sizes.append(draw(st.sampled_from([n for n in range(size, 0, -1) if size % n == 0])))
        size //= sizes[-1]
    return tuple(draw(st.permutations([*sizes, size])))


def slices(size):
    bound = st.none() | st.none() | st.integers(-size - 1, size + 1)
    plain = st.sampled_from([np.s_[:], np.s_[::-1], np.s_[1:], np.s_[::2], np.s_[:-1]])
    return plain | st.builds(slice, bound, bound, st.sampled_from([None, -1, 2, -2, 3]))


@st.composite
def keys(draw, shape, fancy=True, valid=True):
    """Draw a key for `shape`. Its index arrays may fail to broadcast, and if not `valid`, any part
    may be out of range."""
    kinds = ["slice", "int", "slice", "new"]
    if fancy:
        kinds += ["array", "array", "list", "mask", "numpy int", "flag"]
    parts, axis = [], 0
    while axis < len(shape):
        kind, size = draw(st.sampled_from(kinds)), shape[axis] + (not valid)
        index, used = st.integers(-size, max(size - 1, 0)), 1
        if kind in ("new", "flag"):
            part, used = None if kind == "new" else draw(st.sampled_from([True, np.False_])), 0
        elif kind == "slice" or not size:
            part = draw(slices(size))
        elif kind in ("int", "numpy int"):
            part = draw(index if kind == "int" else index.map(np.int32))
        elif kind == "mask":
            used = draw(st.integers(1, len(shape) - axis))
            part = draw(arrays.arrays(bool, shape[axis : axis + used], fill=st.nothing()))
        else:
            layout = draw(st.sampled_from([(3,), (3,), (2, 1), (2, 3), (1,), (), (0,)]))
            part = draw(arrays.arrays(np.int16, layout, elements=index, fill=st.nothing()))
            part = part.tolist() if kind == "list" else part
        parts.append(part)
        axis += used
    start = draw(st.integers(0, len(parts)))
    ending = draw(st.sampled_from(["whole", "whole", "ellipsis", "short"]))
    if ending == "ellipsis":
        parts[start : draw(st.integers(start, len(parts)))] = [...]
    elif ending == "short":
        del parts[start:]
    return parts[0] if len(parts) == 1 and draw(st.booleans()) else tuple(parts)


@st.composite
def view_steps(draw, shape, broadcasts=False):
    """Draw a function `(xp, x)` that slices, transposes or reshapes an array of `shape`."""
    kinds = ["slice", "transpose", "reshape", "slice", "ravel"] + ["broadcast"] * broadcasts
    kind = draw(st.sampled_from(kinds))
    if kind == "slice":
        key = draw(keys(shape, fancy=False))
        key = key if isinstance(key, tuple) else (key,)
        return lambda xp, x: x[key if ... in key else (*key, ...)]
    if kind == "transpose":
        axes = tuple(draw(st.permutations(range(len(shape)))))
        return lambda xp, x: xp.transpose(x, axes)
    if kind == "reshape":
        new_shape = draw(shapes_of_size(int(np.prod(shape))))
        return lambda xp, x: x.reshape(new_shape)
    if kind == "ravel":
        return lambda xp, x: x.ravel()
    return lambda xp, x: xp.broadcast_to(x, (2, *[3 if n == 1 else n for n in shape]))
