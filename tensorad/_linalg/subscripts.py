"""`einsum`: from NumPy's notation to labelled axes."""

from __future__ import annotations

import operator
from collections import Counter
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from tensorad._backend.dtypes import checked_dtype
from tensorad._backend.layout import Shape
from tensorad._core.registry import numpy_function
from tensorad._core.tensor import Tensor
from tensorad._linalg.contraction import Labels, contract, relabelled
from tensorad._linalg.operands import tensors
from tensorad._ops.pointwise import cast
from tensorad._ops.views import layout_of, take_view

# A letter's label is its position here. The axes under an ellipsis count back from -1.
_LETTERS = ascii_uppercase + ascii_lowercase


def _spelled(sublist: Any) -> str:
    """Return a list of integers and ellipses as letters."""

    def letter(item: Any) -> str:
        if not 0 <= operator.index(item) < len(_LETTERS):
            raise ValueError(f"einsum: got the subscript {item}, expected one from 0 to 51.")
        return _LETTERS[item]

    try:
        return "".join("..." if item is ... else letter(item) for item in sublist)
    except TypeError:
        raise TypeError(
            f"einsum: got the subscripts {sublist!r}, expected a list of integers and Ellipsis."
        ) from None


def _labels(term: str, hidden: int) -> Labels:
    """Return the labels of `term`, whose ellipsis, if any, stands for `hidden` axes."""
    before, dots, after = term.partition("...")
    if invalid := [letter for letter in before + after if letter not in _LETTERS]:
        raise ValueError(
            f"einsum: got {invalid[0]!r} in the subscripts {term!r}, expected letters and at "
            "most one '...'."
        )
    middle = range(-hidden, 0) if dots else ()
    return (*map(_LETTERS.index, before), *middle, *map(_LETTERS.index, after))


def _check_sizes(equation: str, inputs: list[Labels], shapes: tuple[Shape, ...]) -> None:
    sizes: dict[int, int] = {}
    for labels, shape in zip(inputs, shapes):
        for label, size in zip(labels, shape):
            own, known = shape[labels.index(label)], sizes.get(label, 1)
            if size != own or (size != known and 1 not in (size, known)):
                raise ValueError(
                    f"einsum: in {equation!r} with shapes {', '.join(map(str, shapes))}, "
                    f"{_LETTERS[label] if label >= 0 else '...'!r} has the sizes "
                    f"{known if size == own else own} and {size}, which must be equal."
                )
            sizes[label] = known if size == 1 else size


@lru_cache(maxsize=1024)
def _parse(equation: str, shapes: tuple[Shape, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """Return the labels of each operand and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(
            f"einsum: {equation!r} describes {len(terms)} operand(s), but got {len(shapes)}."
        )
    inputs = [_labels(t, len(s) - len(t.replace("...", ""))) for t, s in zip(terms, shapes)]
    for term, labels, shape in zip(terms, inputs, shapes):
        if len(labels) != len(shape):
            raise ValueError(
                f"einsum: the subscripts {term!r} do not fit an operand of shape {shape}. Give "
                "one letter for each axis, or '...' for several."
            )
    _check_sizes(equation, inputs, shapes)
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        return tuple(inputs), tuple(sorted(n for n in counts if n < 0 or counts[n] == 1))
    hidden = sum(label < 0 for label in counts)
    output = _labels(right, hidden)
    if hidden and "..." not in right:
        raise ValueError(f"einsum: the output of {equation!r} needs a '...' for the other axes.")
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(
            f"einsum: each output subscript of {equation!r} must appear once in the output, and "
            "in some operand."
        )
    return tuple(inputs), output


@numpy_function
def einsum(
    *operands: Any, dtype: Any = None, casting: Any = "safe", optimize: Any = True
) -> Tensor:
    """Return a sum of products in Einstein's notation, computed as matrix products.

    The order of contraction always comes from opt_einsum, whatever `optimize` says. As in NumPy,
    one operand with nothing to sum gives a view.

    Examples
    --------
    >>> ta.einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    tensor([3., 7.])
    >>> ta.einsum("ii", [[1, 2], [3, 4]])
    tensor(5)
    """
    if len(operands) < 2:
        raise ValueError("einsum: needs subscripts and at least one operand.")
    if isinstance(operands[0], str):
        equation, arrays = operands[0], operands[1:]
    else:
        equation, arrays = ",".join(map(_spelled, operands[1::2])), operands[:-1:2]
        if len(operands) % 2:
            equation += f"->{_spelled(operands[-1])}"
    values = tensors("einsum", *arrays)
    inputs, output = _parse(equation, tuple([value.shape for value in values]))
    dtypes = [value.dtype for value in values]
    dtype = np.result_type(*dtypes) if dtype is None else checked_dtype("einsum", dtype)
    if dtypes == [dtype] and output and set(inputs[0]) == set(output):
        return take_view(values[0], relabelled(layout_of(values[0]), inputs[0], output))
    for given in dtypes:
        if not np.can_cast(given, dtype, casting):
            raise TypeError(
                f"einsum: cannot cast an operand from {given} to {dtype} with casting={casting!r}."
            )
    return contract([cast(value, dtype) for value in values], inputs, output)
