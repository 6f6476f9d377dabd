"""PyTorch's names that tensorad lacks. Each raises AttributeError, with what to write instead."""

from __future__ import annotations

from typing import Any, NoReturn

from tensorad._core.tensor import Tensor

METHODS = {
    "chunk": "ta.split(x, n, axis)",
    "clamp": "x.clip(low, high)",
    "clone": "x.copy()",
    "contiguous": "x itself, since reshape copies where it must",
    "copy_": "x[...] = value",
    "cpu": 'x.to("cpu")',
    "cuda": 'x.to("cuda")',
    "dim": "x.ndim",
    "double": "x.astype(ta.float64)",
    "expand": "ta.broadcast_to(x, shape)",
    "float": "x.astype(ta.float32)",
    "gather": "ta.take_along_axis(x, index, axis)",
    "long": "x.astype(ta.int64)",
    "masked_fill": "ta.where(mask, value, x)",
    "numel": "x.size",
    "permute": "x.transpose(*axes)",
    "pow": "x ** exponent",
    "softmax": "F.softmax(x, dim)",
    "split": "ta.split(x, n, axis), where n counts the parts",
    "t": "x.T",
    "unbind": "ta.unstack(x, axis=axis)",
    "unsqueeze": "ta.expand_dims(x, axis)",
    "zero_": "x[...] = 0",
}

FUNCTIONS = {
    "bmm": "a @ b",
    "cat": "ta.concatenate(tensors, axis)",
    "clamp": "ta.clip(x, low, high)",
    "flatten": "x.reshape(len(x), -1)",
    "from_numpy": "ta.tensor(array)",
    "long": "ta.int64",
    "manual_seed": "ta.random.seed(n)",
    "multinomial": "ta.random.categorical(logits)",
    "rand": "ta.random.uniform(size=shape)",
    "randint": "ta.random.integers(low, high, shape)",
    "randn": "ta.random.normal(size=shape)",
    "randperm": "ta.random.permutation(n)",
    "sigmoid": "F.sigmoid(x)",
    "softmax": "F.softmax(x, dim)",
}


def _missing(name: str) -> property:
    def refuse(tensor: Any) -> NoReturn:
        raise AttributeError(f"Tensor: has no {name}, which is PyTorch's. Use {METHODS[name]}.")

    return property(refuse)


def missing_function(name: str) -> NoReturn:
    """Implement `tensorad.__getattr__`."""
    hint = f", which is PyTorch's. Use {FUNCTIONS[name]}." if name in FUNCTIONS else ""
    raise AttributeError(f"module 'tensorad' has no attribute {name!r}{hint}")


# Properties, because a `__getattr__` would slow the reading of every attribute of a tensor.
for _name in METHODS:
    setattr(Tensor, _name, _missing(_name))
