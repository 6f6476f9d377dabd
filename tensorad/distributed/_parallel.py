"""Keeps the ranks' copies of a model equal, by averaging their gradients."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, ref
from zlib import crc32

import numpy as np

from tensorad._backend.cpu import CPU
from tensorad._core.handle import ARRAY
from tensorad._core.mode import no_grad
from tensorad._core.registry import AFTER_BACKWARD
from tensorad._core.tensor import Tensor, snapshot
from tensorad._ops.creation import constant, zeros_like
from tensorad._ops.pointwise import cast
from tensorad._ops.shape import concatenate
from tensorad.distributed._collectives import exchanged
from tensorad.distributed._job import shared_world, world_size
from tensorad.nn._arguments import refuse_unsupported
from tensorad.nn._module import Module

_NAME = "DistributedDataParallel"
Named = list[tuple[str, Tensor]]


def _buckets(tensors: Iterable[tuple[str, Tensor]], most_bytes: float) -> list[Named]:
    """Group tensors of one dtype and device. Only a lone tensor may be more than `most_bytes`."""
    buckets: list[Named] = []
    last: dict[Any, tuple[Named, int]] = {}
    for name, tensor in tensors:
        bucket, size = last.get(kind := (tensor.dtype, tensor._backend), ([], 0))
        if not bucket or size + tensor.nbytes > most_bytes:
            buckets.append(bucket := [])
            size = 0
        bucket.append((name, tensor))
        last[kind] = bucket, size + tensor.nbytes
    return buckets


def _travel(cargo: str, bucket: Named, flat: Tensor, how: str | int) -> tuple[list[Tensor], Tensor]:
    """Exchange a flat bucket. Return a piece like each of its tensors, and what follows those."""
    layout = crc32(repr([(name, tensor.shape) for name, tensor in bucket]).encode())
    flat = exchanged(_NAME, flat, how, f"{cargo} as {{}}, with names and shapes {layout:08x}")
    pieces, start = [], 0
    for _, tensor in bucket:
        pieces.append(flat[start : (start := start + tensor.size)].reshape(tensor.shape))
    return pieces, flat[start:]


def _is_fixed(tensor: Tensor) -> bool:
    return tensor._view is not None and tensor._view.refuses_writes


def _compare_the_rest(module: Module) -> None:
    """Warn if the ranks differ in tensors that they do not copy, as random features would."""
    copied = {id(x) for x in (*module.parameters(), *module.buffers()) if not _is_fixed(x)}
    names, digest = [], 0
    for prefix, owner in module._walk():
        for name, tensor in owner._attributes(Tensor):
            if id(tensor) not in copied:
                names.append(prefix + name)
                digest = crc32(tensor.numpy().tobytes(), digest)
    bounds = exchanged(_NAME, constant(np.array([digest, -digest]), CPU), "max", "a digest")
    if bounds.sum().item():
        warnings.warn(
            f"{_NAME}: the ranks differ in {' or '.join(names) or 'a tensor'}, which is not copied "
            "from rank 0. If it is part of the model, add it with register_buffer.",
            RuntimeWarning,
            stacklevel=3,
        )


class _Replica:
    """What ends a `backward` that reaches a module. It lasts as long as the module does."""

    def __init__(self, module: Module, title: str) -> None:
        self._module, self._title = ref(module), title
        self.most_bytes, self.broadcasts_buffers = 0.0, True

    def copy_first_rank(self, cargo: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
        with no_grad():
            for bucket in _buckets([p for p in tensors if not _is_fixed(p[1])], self.most_bytes):
                flat = concatenate([tensor for _, tensor in bucket], axis=None)
                for (_, tensor), piece in zip(
                    bucket, _travel(f"{cargo} of {self._title}", bucket, flat, 0)[0]
                ):
                    tensor.data = piece

    def __call__(self, leaves: list[Tensor], create_graph: bool) -> None:
        if (module := self._module()) is None:
            return
        trained = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
        if {id(p) for _, p in trained}.isdisjoint(map(id, leaves)):
            return
        if create_graph:
            raise RuntimeError(
                f"{_NAME}: an average over the ranks cannot be differentiated, so "
                "backward(create_graph=True) has left local gradients. Use ta.autograd.grad."
            )
        with no_grad():
            for bucket in _buckets(trained, self.most_bytes):
                self._average(bucket)
        if self.broadcasts_buffers:
            self.copy_first_rank("buffers", module.named_buffers())

    def _average(self, bucket: Named) -> None:
        """A missing gradient counts as zero, and stays None only if it is on every rank."""
        parameters = [parameter for _, parameter in bucket]
        grads = [parameter.grad for parameter in parameters]
        parts = [zeros_like(p) if grad is None else grad for p, grad in zip(parameters, grads)]
        votes = np.array([grad is not None for grad in grads], parameters[0].dtype)
        flat = concatenate([*parts, constant(votes, parameters[0]._backend)], axis=None)
        flat = cast(flat, np.result_type(flat.dtype, np.float32))  # float16's sum may overflow
        sums, tally = _travel(f"gradients of {self._title}", bucket, flat, "sum")
        for at, (parameter, grad, total) in enumerate(zip(parameters, grads, sums)):
            mean = cast(total / world_size(), parameter.dtype)  # which fuses with the optimizer
            if grad is not None:
                grad.data = mean
            elif tally[at] > 0:
                parameter.grad = snapshot(mean, ARRAY)


_replicas: WeakKeyDictionary[Module, _Replica] = WeakKeyDictionary()
_wrapped, _copied = count(1), count(1)  # these tell apart models of one architecture


class DistributedDataParallel(Module):
    """Makes a module one of several copies, one on each rank, that train as one.

    It gives the module the parameters and buffers of rank 0. From then on, a `backward()` that
    reaches the module ends by averaging its gradients over the ranks, so all must make it. That
    holds whether the wrapper or the module itself was called.

    Parameters
    ----------
    module : Module
        It becomes the attribute `module`, so its keys in `state_dict` begin with `module.`.
    broadcast_buffers : bool
        Whether buffers, such as running statistics, take rank 0's values after each average.
    bucket_cap_mb : float
        Gradients travel in flat buckets of up to this many MiB.
    find_unused_parameters : bool
        Has no effect: a rank may always leave parameters unused.

    Examples
    --------
    >>> model = ta.distributed.DistributedDataParallel(nn.Linear(2, 1))
    >>> with model.no_sync():
    ...     model(ta.ones(2)).backward()
    >>> model(ta.ones(2)).backward()
    >>> model.module.bias.grad
    tensor([2.], dtype=float32)
    """

    def __init__(
        self,
        module: Module,
        device_ids: None = None,
        *,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 25,
        find_unused_parameters: bool = False,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(_NAME, device_ids=(device_ids, None))
        refuse_unsupported(_NAME, **dict.fromkeys(unsupported, (True, None)))
        if not isinstance(module, Module):
            raise TypeError(f"{_NAME}: got a {type(module).__name__}, expected a Module.")
        if not bucket_cap_mb > 0:
            raise ValueError(f"{_NAME}: bucket_cap_mb is {bucket_cap_mb}, but must be positive.")
        self.module, self._options = module, (bucket_cap_mb * 2**20, bool(broadcast_buffers))
        if (replica := self._register(f"model {next(_wrapped)}")) is not None:
            state = [*module.named_parameters(), *module.named_buffers()]
            replica.copy_first_rank("parameters and buffers", state)
            _compare_the_rest(module)

    def _register(self, title: str) -> _Replica | None:
        if shared_world(_NAME) is None:
            return None
        replica = _replicas.setdefault(self.module, _Replica(self.module, title))
        replica.most_bytes, replica.broadcasts_buffers = self._options
        AFTER_BACKWARD.setdefault(replica, 0)
        return replica

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register(f"copy {next(_copied)}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep gradients local in a block. The next `backward()` outside averages their sum."""
        if (replica := _replicas.get(self.module)) is None:
            yield
            return
        AFTER_BACKWARD[replica] += 1
        try:
            yield
        finally:
            AFTER_BACKWARD[replica] -= 1
