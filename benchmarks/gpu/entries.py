"""The bandwidth table: calls that between them launch every hand-written kernel.

An entry takes a library and `size`, the elements of its largest array. It returns its passes, by
name: functions that each return a list of tensors, and that can be called again and again. The
kernels of a pass called "step" are timed in place.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

COLUMNS = 1024


class Library(NamedTuple):
    """tensorad or PyTorch. Each gets the same numbers, from a generator in the same state."""

    module: ModuleType
    put: Callable
    rng: np.random.Generator

    @property
    def is_ours(self) -> bool:
        return self.module.__name__ == "tensorad"

    def normal(self, *shape: int):
        return self.put(self.rng.standard_normal(shape, np.float32))

    def integers(self, limit: int, count: int):
        return self.put(self.rng.integers(limit, size=count))


def _both_ways(lib: Library, function: Callable, *shapes: tuple[int, ...]) -> dict[str, Callable]:
    """Return the passes of `function(F, *inputs)`, which gives a tensor or a tuple of them."""
    # With a mean of zero, a norm's statistics would be too small to check by relative error.
    inputs = [(lib.normal(*shape) + 0.5).requires_grad_() for shape in shapes]

    def forward():
        result = function(lib.module.nn.functional, *inputs)
        return list(result) if isinstance(result, tuple) else [result]

    def adjoint():
        return list(lib.module.autograd.grad(outputs, inputs, cotangents, retain_graph=True))

    outputs = forward()
    cotangents = [lib.normal(*output.shape) for output in outputs]
    return {"forward": forward, "adjoint": adjoint}


def _matrix(size: int, columns: int = COLUMNS) -> tuple[int, int]:
    return size // columns, columns


def _images(size: int, channels: int = 16) -> tuple[int, ...]:
    return max(size // (channels * 28 * 28), 1), channels, 28, 28


def _on_rows(function: Callable, vectors: int = 0, columns: int = COLUMNS) -> Callable:
    """Return the entry of a function of a matrix, and of vectors as long as its rows."""
    rest = [(columns,)] * vectors
    return lambda lib, size: _both_ways(lib, function, _matrix(size, columns), *rest)


def _on_images(function: Callable, vectors: int = 0) -> Callable:
    """Return the entry of a function of images, and of vectors with a number for each channel."""
    return lambda lib, size: _both_ways(lib, function, _images(size), *[(16,)] * vectors)


def _cross_entropy(lib, size):
    labels = lib.integers(COLUMNS, size // COLUMNS)
    return _both_ways(lib, lambda F, x: F.cross_entropy(x, labels), _matrix(size))


def _frozen_batch_norm(lib, size):
    mean, variance = lib.normal(16), 1 + lib.normal(16) ** 2
    return _on_images(lambda F, x, *affine: F.batch_norm(x, mean, variance, *affine), 2)(lib, size)


def _with_bias(activation: str) -> Callable:
    """The public way to these kernels has a product before them, which would swamp PyTorch's."""

    def ours(F, x, bias):
        from tensorad._ops.fused import dense

        op = dense.gated if activation in dense.GATED else dense.bias_activation
        return op(x, bias, activation=activation)

    def theirs(F, x, bias):
        return getattr(F, activation)(x + bias)

    return lambda lib, size: _on_rows(ours if lib.is_ours else theirs, 1)(lib, size)


def _lstm_cell(lib, size):
    def ours(F, *operands):
        from tensorad._ops.fused.lstm import lstm_cell

        return tuple(lstm_cell(*operands)[:2])

    def theirs(F, of_input, of_hidden, cell):
        if cell.is_cuda:  # what nn.LSTMCell runs after its products
            return lib.module.ops.aten._thnn_fused_lstm_cell(of_input, of_hidden, cell)[:2]
        i, f, g, o = (of_input + of_hidden).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    gates, cell = _matrix(size), (size // COLUMNS, COLUMNS // 4)
    return _both_ways(lib, ours if lib.is_ours else theirs, gates, gates, cell)


def _attention(length: int) -> Callable:
    def attend(F, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def entry(lib, size):  # the scores are the largest array, where they are stored at all
        shape = max(size // (2 * length * length), 1), 2, length, 32
        return _both_ways(lib, attend, shape, shape, shape)

    return entry


def _convolution(lib, size):
    shapes = _images(size // 9), (16, 16, 3, 3)  # the gathered columns are the largest array
    return _both_ways(lib, lambda F, x, weight: F.conv2d(x, weight, padding=1), *shapes)


def _embedding(lib, size):
    rows, count = min(size // 1024, 4096), size // 128
    ids = lib.integers(rows, count)
    return _both_ways(lib, lambda F, table: F.embedding(ids, table), (rows, 128))


def _dropout_mask(lib, size):
    x = lib.normal(size // 2, 2, 1, 1)  # a draw for every element
    return {"forward": lambda: [lib.module.nn.functional.dropout2d(x, 0.1)]}


def _optimizer(name: str, **options) -> Callable:
    def entry(lib, size):
        parameters = [lib.module.nn.Parameter(lib.normal(size // 8)) for _ in range(8)]
        for parameter in parameters:
            parameter.grad = lib.normal(size // 8)
        fused = {} if lib.is_ours else {"fused": True}
        opt = getattr(lib.module.optim, name)(parameters, lr=0.5, **options, **fused)

        def step():
            opt.step()
            return parameters

        step()  # so that the state is not zero
        return {"step": step}

    return entry


ENTRIES = {
    "softmax": _on_rows(lambda F, x: F.softmax(x, dim=-1)),
    "log_softmax": _on_rows(lambda F, x: F.log_softmax(x, dim=-1)),
    "cross_entropy": _cross_entropy,
    "layer_norm": _on_rows(lambda F, x, *affine: F.layer_norm(x, x.shape[1:], *affine), 2),
    "rms_norm": _on_rows(lambda F, x, weight: F.rms_norm(x, x.shape[1:], weight), 1),
    "batch_norm": _on_images(lambda F, x, *affine: F.batch_norm(x, None, None, *affine, True), 2),
    "batch_norm_eval": _frozen_batch_norm,
    **{f"bias_{name}": _with_bias(name) for name in ("relu", "tanh", "gelu", "silu")},
    "gelu": _on_rows(lambda F, x: F.gelu(x)),
    "lstm_cell": _lstm_cell,
    "attention": _attention(64),
    "long_attention": _attention(320),  # its masked softmax lies between two products
    "max_pool": _on_images(lambda F, x: F.max_pool2d(x, 2)),
    "avg_pool": _on_images(lambda F, x: F.avg_pool2d(x, 2)),
    "convolution": _convolution,
    "embedding": _embedding,
    "dropout": _on_rows(lambda F, x: F.dropout(x, 0.1)),  # its composite launches the next
    "dropout_mask": _dropout_mask,
    "sgd": _optimizer("SGD", momentum=0.9),
    "adam": _optimizer("Adam"),
}

RANDOM = ("dropout", "dropout_mask")
"""The entries whose values are not PyTorch's, so that only the composite can check them."""
