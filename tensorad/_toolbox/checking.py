"""`check_grads`: derivatives against finite differences."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorad._autodiff.arguments import Inputs, check_callable, outputs_of
from tensorad._autodiff.forward import jvp
from tensorad._autodiff.transforms import vjp
from tensorad._core.mode import no_grad
from tensorad._core.registry import LIBRARY_STATE
from tensorad._core.tensor import Tensor
from tensorad._core.tree import flatten_values, paths
from tensorad._ops.creation import convert

Flat = Callable[..., list[Tensor]]
"""A function from tensors to a list of them."""

_MODES = {"fwd": "forward", "rev": "reverse"}


class _Checker:
    """Compares along a random direction in each argument, and each result's random projection."""

    def __init__(self, modes: Sequence[str], labels: list[str], **options: Any) -> None:
        self._modes, self._labels, self._options = modes, labels, options
        self._random = np.random.default_rng(0)
        self._size = 0.0  # of the function's own values

    def _like(self, model: Tensor, scale: Any = 1) -> Tensor:
        """Return random signs and sizes, none so small that an error there would go unseen."""
        sizes = self._random.uniform(0.5, 1.5, model.shape) * scale
        values = sizes * self._random.choice([-1, 1], model.shape)
        return convert("check_grads", values, model.dtype, model._backend)

    def check(self, f: Flat, args: list[Tensor], order: int, route: tuple[str, ...] = ()) -> None:
        """Check the derivative of `f`, and then its derivatives up to `order`."""
        outputs = f(*args)
        if not route:
            self._size = max([np.abs(_host(y)).max(initial=0) for y in outputs], default=0)
        cotangents, tangents = (
            list(map(self._like, outputs)),
            [self._like(x, _stride(x)) for x in args],
        )
        derived: dict[str, Flat] = {
            "fwd": lambda *xs: jvp(f, xs, tangents)[1],
            "rev": lambda *xs: list(vjp(f, *xs)[1](cotangents)),
        }
        pulled = derived["rev"](*args) if "rev" in self._modes else []
        for at, tangent in enumerate(tangents):
            slopes, errors, rtol = self._differences(f, args, at, tangent, outputs, len(route))
            for mode in self._modes:
                subject = f"{' over '.join([_MODES[mode], *route])} mode in {self._labels[at]}"
                if mode == "fwd":
                    alone = [t if t is tangent else None for t in tangents]
                    for ours, slope, error in zip(jvp(f, args, alone)[1], slopes, errors):
                        self._compare(subject, _host(ours), slope, error + rtol * abs(slope))
                    continue
                weights = list(map(_host, cotangents))
                terms = np.concatenate([[0], *[(w * s).ravel() for w, s in zip(weights, slopes)]])
                error = np.sqrt(sum(((w * e) ** 2).sum() for w, e in zip(weights, errors)))
                ours = (_host(pulled[at]) * _host(tangent)).sum()
                self._compare(subject, ours, terms.sum(), error + rtol * np.linalg.norm(terms))
        for mode in self._modes if order > 1 else ():
            self.check(derived[mode], args, order - 1, (_MODES[mode], *route))

    def _differences(
        self,
        f: Flat,
        args: list[Tensor],
        at: int,
        tangent: Tensor,
        outputs: list[Tensor],
        depth: int,
    ) -> tuple[list[np.ndarray], list[np.ndarray], float]:
        """Return the slope of each result, the absolute error to allow it, and the relative one."""
        precision = max(float(np.finfo(x.dtype).eps) for x in (args[at], *outputs))
        point = np.abs(_host(args[at]) / _stride(args[at])).max(initial=0)
        step = self._options["eps"] or precision ** (1 / 3)

        def shifted(steps: int) -> list[np.ndarray]:
            return list(
                map(_host, f(*args[:at], args[at] + steps * step * tangent, *args[at + 1 :]))
            )

        rtol = self._options["rtol"]
        rtol = 2 * precision ** (1 / 3) if rtol is None else rtol
        slopes, errors = [], []
        for output, a, b, c, d in zip(outputs, *map(shifted, (-2, -1, 1, 2))):
            slopes.append(np.asarray((8 * (c - b) - (d - a)) / (12 * step)))
            # Rounding in the values, in the point and in the terms that cancel in a derivative.
            size = np.abs(_host(output)).max(initial=depth and self._size / max(point, 1) ** depth)
            steepest = max(np.abs(y - _host(output)).max(initial=0) for y in (b, c)) / step
            error = 16 * precision * max(size, steepest * point) / step + rtol * steepest / 100
            error += np.abs(slopes[-1] - (c - b) / (2 * step))  # a bound on the truncation
            atol = self._options["atol"]
            errors.append(np.full(output.shape, error if atol is None else atol))
        return slopes, errors, rtol

    @staticmethod
    def _compare(subject: str, ours: Any, expected: Any, allowed: Any) -> None:
        is_wrong = ~(np.abs(ours - expected) <= allowed)  # so that a NaN is wrong
        if is_wrong.any():
            at = np.unravel_index(np.argmax(is_wrong), np.shape(is_wrong))
            ours, expected, allowed = (np.asarray(x)[at] for x in (ours, expected, allowed))
            raise AssertionError(
                f"check_grads: {subject} gives {ours:.9g} along a random direction, but finite "
                f"differences give {expected:.9g}, to within {allowed:.2g}."
            )


def _stride(x: Tensor) -> np.ndarray:
    """Return how many steps each element moves by: one, or more where one would be rounded away."""
    return np.maximum(np.abs(_host(x)) * float(np.finfo(x.dtype).eps) ** (1 / 6), 1)


def _host(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().astype(np.float64)


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raise `AssertionError` unless the derivatives of `f` agree with finite differences.

    Every call of `f` gets the same draws from `ta.random`, whose state is left as it was. Stay
    clear of kinks, and use float64 where you can: float32 finds only errors above about 1%.

    Parameters
    ----------
    f : callable
    args : tuple
        The arguments of `f`, all of which are differentiated.
    order : int
        The highest derivative to check, in every nesting of the `modes`.
    modes : sequence of {"fwd", "rev"}
        Forward mode, reverse mode or both.
    atol, rtol, eps : float, optional
        The tolerances and the step. By default they follow from the dtypes and the values.

    Examples
    --------
    >>> ta.check_grads(lambda a, b: ta.tanh(a @ b), (np.eye(2), np.ones(2)))
    """
    name = "check_grads"
    check_callable(name, f)
    if not isinstance(args, tuple | list):
        raise TypeError(f"{name}: args is a {type(args).__name__}, expected a tuple. Write (x,).")
    if operator.index(order) < 1:
        raise ValueError(f"{name}: order is {order}, but must be at least 1.")
    if isinstance(modes, str) or not modes or not set(modes) <= set(_MODES):
        raise ValueError(f'{name}: modes is {modes!r}, expected a tuple of "fwd" and "rev".')

    with no_grad():
        arguments = {f"argument {at}": tree for at, tree in enumerate(args)}
        inputs, states = Inputs(name, arguments), [state.copy() for state in LIBRARY_STATE]

        def rewind() -> None:
            for state, old in zip(LIBRARY_STATE, states):
                state[...] = old

        def flat(*leaves: Tensor) -> list[Tensor]:
            rewind()
            outputs, _ = outputs_of(name, f(*inputs.trees([x.copy() for x in leaves])), "fiub")
            return [output for output in outputs if output.dtype.kind == "f"]

        labels = [
            p for label, tree in arguments.items() for p in paths(flatten_values(tree)[1], label)
        ]
        try:
            _Checker(modes, labels, atol=atol, rtol=rtol, eps=eps).check(
                flat, inputs.tensors, order
            )
        finally:
            rewind()
