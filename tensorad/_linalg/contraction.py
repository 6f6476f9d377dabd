"""Sums of products over labelled axes, lowered to matrix products."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tensorad._backend.layout import Layout, Shape, contiguous
from tensorad._core.tensor import Tensor, snapshot
from tensorad._linalg.matrices import product
from tensorad._ops.pointwise import summed
from tensorad._ops.reduction import sum_op
from tensorad._ops.views import permuted, reshaped, view

Labels = tuple[int, ...]
Sizes = dict[int, int]


class Term(NamedTuple):
    """A tensor with a distinct label for each axis."""

    value: Tensor
    labels: Labels


def relabelled(layout: Layout, labels: Labels, wanted: Labels) -> Layout:
    """Return `layout` with one axis for each `wanted` label. A repeated label gives a diagonal."""
    shape = tuple([layout.shape[labels.index(label)] for label in wanted])
    if 0 in shape:
        return contiguous(shape)
    strides = [sum(s for s, at in zip(layout.strides, labels) if at == label) for label in wanted]
    return Layout(shape, tuple(strides), layout.offset)


def _arranged(value: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    if labels == wanted:
        return value
    return view(value, layout=relabelled(contiguous(value.shape), labels, wanted))


def _reduced(term: Term, needed: Collection[int]) -> Term:
    """Sum over the labels that are not needed."""
    value, labels = term
    axes = tuple([axis for axis, label in enumerate(labels) if label not in needed])
    if not axes:
        return term
    total = (summed if value.dtype.kind == "f" else sum_op)(value, axes=axes, keepdims=False)
    return Term(total, tuple([label for label in labels if label in needed]))


def _as_matrices(term: Term, batch: Labels, rows: Labels, columns: Labels, sizes: Sizes) -> Tensor:
    """Return `term` as a stack of matrices. One that lies transposed is not copied."""
    stack = [sizes[label] for label in batch]
    m, n = (prod([sizes[label] for label in group]) for group in (rows, columns))
    if term.labels != batch + rows + columns and term.labels == batch + columns + rows:
        k = len(batch)
        return permuted(reshaped(term.value, (*stack, n, m)), (*range(k), k + 1, k))
    return reshaped(_arranged(*term, batch + rows + columns), (*stack, m, n))


def _pair(a: Term, b: Term, needed: Collection[int], sizes: Sizes) -> Term:
    """Multiply two terms, and sum over the labels that are not needed."""
    a, b = _reduced(a, {*needed, *b.labels}), _reduced(b, {*needed, *a.labels})
    batch = tuple([label for label in a.labels if label in b.labels and label in needed])
    inner = tuple([label for label in a.labels if label not in needed])
    rows = tuple([label for label in a.labels if label not in b.labels])
    columns = tuple([label for label in b.labels if label not in a.labels])
    left = _as_matrices(a, batch, rows, inner, sizes)
    right = _as_matrices(b, batch, inner, columns, sizes)
    labels = batch + rows + columns
    value = product(left, right) if inner else left * right
    return Term(reshaped(value, tuple([sizes[label] for label in labels])), labels)


@lru_cache(maxsize=1024)
def _order(inputs: tuple[Labels, ...], output: Labels, shapes: tuple[Shape, ...]) -> list[Shape]:
    """Return the positions of the terms to contract at each step. Each result goes last."""
    import opt_einsum

    symbols: dict[int, str] = {}

    def spelled(labels: Labels) -> str:
        return "".join(symbols.setdefault(n, opt_einsum.get_symbol(len(symbols))) for n in labels)

    equation = f"{','.join(map(spelled, inputs))}->{spelled(output)}"
    shapes = tuple([tuple([max(size, 1) for size in shape]) for shape in shapes])
    return opt_einsum.contract_path(equation, *shapes, shapes=True)[0]


def contract(operands: Sequence[Tensor], inputs: Sequence[Labels], output: Labels) -> Tensor:
    """Return the sum of products of tensors of one dtype, whose labelled axes broadcast."""
    sizes: Sizes = {}
    for operand, labels in zip(operands, inputs):
        sizes.update({n: size for n, size in zip(labels, operand.shape) if sizes.get(n, 1) == 1})
    terms = []
    for operand, labels in zip(operands, inputs):
        kept = tuple({n: None for n, size in zip(labels, operand.shape) if size == sizes[n]})
        terms.append(Term(_arranged(operand, labels, kept), kept))

    steps: Sequence[Shape] = [tuple(range(len(terms)))]
    if len(terms) > 2:
        shapes = tuple([term.value.shape for term in terms])
        steps = _order(tuple([term.labels for term in terms]), output, shapes)
    for step in steps:
        result, *chosen = [terms[position] for position in sorted(step)]
        terms = [term for position, term in enumerate(terms) if position not in step]
        while chosen:
            other = chosen.pop(0)
            needed = {*output, *[label for term in terms + chosen for label in term.labels]}
            result = _pair(result, other, needed, sizes)
        terms.append(result)
    value = _arranged(*_reduced(terms[0], output), output)
    return snapshot(value) if value is operands[0] else value
