"""The CuPy backend: windows, ownership, the pool, and tensors on several devices."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorad as ta
from tensorad._backend import cuda
from tensorad._backend.cuda_arrays import CuPyBackend
from tensorad._backend.layout import Layout
from tensorad._backend.protocol import Backend
from tensorad._ops.fused import dense
from tests.tools import installed_cupy

FLOAT32 = np.dtype(np.float32)
MIB = 1 << 20
VALUES = np.arange(24, dtype=np.float32)

WINDOWS = {
    "transposed": (Layout((6, 4), (1, 6)), VALUES.reshape(4, 6).T),
    "reversed": (Layout((4, 3), (-6, -2), 23), VALUES.reshape(4, 6)[::-1, ::-2]),
    "broadcast": (Layout((2, 3), (0, 1), 5), np.broadcast_to(VALUES[5:8], (2, 3))),
    "0-d": (Layout((), (), 23), VALUES[23, ...]),
}
HOLDERS = {
    "variable": lambda backend, array: array,
    "pointer": lambda backend, array: array.data,
    "transpose": lambda backend, array: array.T,
    "slice": lambda backend, array: array[1:],
    "view of a view": lambda backend, array: array[4:].view(np.uint8).reshape(2, -1),
    "broadcast": lambda backend, array: backend.xp.broadcast_to(array, (2, 24)),
    "array on the pointer": lambda backend, array: backend.xp.ndarray((2,), FLOAT32, array.data),
    "window": lambda backend, array: backend.window(array, Layout((24,), (1,))),
    "view of a window": lambda backend, array: backend.window(array, Layout((2,), (-1,), 9))[:1],
}


@pytest.fixture(
    params=[
        pytest.param("emulated_cuda", marks=pytest.mark.emulated),
        pytest.param("real_cuda", marks=pytest.mark.gpu),
        pytest.param("real objects", marks=pytest.mark.nvrtc),
    ]
)
def buffers(request):
    """A backend, and a maker of pooled arrays whose elements are never touched.

    The real CuPy builds arrays and views on a made-up address without a GPU, so who refers to
    whom is checked on its own objects.
    """
    if request.param != "real objects":
        request.getfixturevalue(request.param)
        return cuda.backend(0), lambda: cuda.backend(0).empty((24,), FLOAT32)
    cupy = installed_cupy()
    memory = cupy.cuda.memory

    def pooled():
        chunk = memory._Chunk(memory.UnownedMemory(4096, 512, None, 0), 0, 512, None)
        buffer = memory.PooledMemory(chunk, weakref.ref(set()))  # its pool is gone
        return cupy.ndarray((24,), FLOAT32, memory.MemoryPointer(buffer, 0))

    return CuPyBackend(cupy, 0, blas=None), pooled


def is_exclusive(backend, owner):
    return backend.is_exclusive(owner.array)  # pytest's assert would hold the array too


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_holder_of_the_buffer_counts(buffers, holder):
    backend, make = buffers
    owner = SimpleNamespace(array=make())
    assert is_exclusive(backend, owner)
    other = SimpleNamespace(array=HOLDERS[holder](backend, owner.array))
    assert not is_exclusive(backend, owner)
    assert holder == "pointer" or not is_exclusive(backend, other)
    del other
    assert is_exclusive(backend, owner)


def test_a_strided_array_is_never_exclusive(buffers):
    backend, make = buffers
    owner = SimpleNamespace(array=backend.window(make(), Layout((6, 4), (1, 6))))
    assert not is_exclusive(backend, owner)


def test_memory_from_outside_the_pool_is_never_exclusive(cuda_backend):
    xp = cuda_backend.xp
    owner = SimpleNamespace(
        array=xp.ndarray((4,), FLOAT32, xp.cuda.MemoryPointer(xp.cuda.Memory(16), 0))
    )
    assert not is_exclusive(cuda_backend, owner)


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_has_numpys_geometry(buffers, name):
    (backend, make), (layout, expected) = buffers, WINDOWS[name]
    array = make()
    window = backend.window(array, layout)
    assert (window.shape, window.strides) == (expected.shape, expected.strides)
    assert window.flags.c_contiguous == expected.flags.c_contiguous
    assert window.data.ptr - array.data.ptr == expected.ctypes.data - VALUES.ctypes.data


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_keeps_its_buffer_alive(cuda_backend, name):
    layout, expected = WINDOWS[name]
    window = cuda_backend.window(cuda_backend.from_host(VALUES), layout)
    cuda_backend.from_host(-VALUES)  # it would take the buffer, had that been freed
    assert_array_equal(cuda_backend.to_host(window), expected, strict=True)
    assert_array_equal(cuda_backend.to_host(cuda_backend.contiguous(window)), expected)


def test_an_empty_window_of_a_null_pointer(cuda_backend):
    window = cuda_backend.window(cuda_backend.empty((0, 4), FLOAT32), Layout((0, 2), (4, 1), 2))
    assert_array_equal(cuda_backend.to_host(window), np.empty((0, 2), FLOAT32), strict=True)


@pytest.mark.parametrize(
    "array", [VALUES.reshape(4, 6).T, VALUES[::-3] > 9, np.array(-0.0), np.empty((3, 0), complex)]
)
def test_a_round_trip_keeps_every_bit(cuda_backend, array):
    on_device = cuda_backend.from_host(array)
    back = cuda_backend.to_host(on_device)
    assert on_device.flags.c_contiguous and not np.shares_memory(back, array)
    assert (back.shape, back.dtype, back.tobytes()) == (array.shape, array.dtype, array.tobytes())


def test_ops_compute_into_an_arena(cuda_backend):
    arena = cuda_backend.from_host(np.full(256, 7, np.uint8))
    out = arena[64:160].view(FLOAT32).reshape((4, 6))
    x, bias = map(cuda_backend.from_host, (VALUES.reshape(4, 6), np.full(6, -9, FLOAT32)))
    dense.bias_activation.compute(cuda_backend, out, x, bias, activation="relu")
    expected = b"\7" * 64 + np.maximum(VALUES - 9, 0).tobytes() + b"\7" * 96
    assert cuda_backend.to_host(arena).tobytes() == expected


def test_a_write_is_in_place_only_when_nobody_can_tell(cuda_backend):
    x = ta.zeros(6, device="cuda")
    address, view = x._array.data.ptr, x[::-1]
    x[0] = 1
    assert x._array.data.ptr == address
    kept = x[:2].detach()
    x[1] = 2
    assert (kept.tolist(), view.tolist()) == ([1, 0], [0, 0, 0, 0, 2, 1])


def test_the_counters(cuda_backend):
    ta.memory.release()
    start = ta.memory.stats("cuda")
    size = start.bytes_cached + start.peak_bytes + MIB  # more than any block that the pool has

    def change():
        now = ta.memory.stats("cuda")
        names = "allocations", "reuses", "bytes_in_use", "bytes_cached"
        return [getattr(now, name) - getattr(start, name) for name in names]

    array = cuda_backend.empty((size,), np.dtype(np.uint8))
    cuda_backend.empty((0,), FLOAT32)
    assert change() == [1, 0, size, 0]
    del array
    assert change() == [1, 0, 0, size]
    with cuda_backend.activate():  # CuPy's own allocations count too
        cuda_backend.xp.empty(size, np.uint8)
    assert change() == [1, 1, 0, size]
    ta.memory.release()
    assert change() == [1, 1, 0, 0]
    assert ta.memory.stats("cuda").peak_bytes == start.bytes_in_use + size


@pytest.mark.emulated
def test_a_small_tensor_does_not_pin_a_block_above_the_cache_limit(emulated_cuda, monkeypatch):
    monkeypatch.setattr(Backend, "cache_limit", MIB)
    emulated_cuda.splits = True
    backend, byte = cuda.backend(0), np.dtype(np.uint8)
    backend.empty((8 * MIB,), byte)
    small = backend.empty((512,), byte)
    stats = backend.stats()
    assert (stats.bytes_in_use, stats.bytes_cached) == (small.nbytes, 0)


@pytest.mark.emulated
def test_the_cache_limit(emulated_cuda, monkeypatch):
    monkeypatch.setattr(Backend, "cache_limit", Backend.cache_limit)  # to have it restored
    backend = cuda.backend(1)
    backend.empty((MIB,), FLOAT32)
    ta.memory.set_cache_limit(4 * MIB)
    assert ta.memory.stats("cuda:1").bytes_cached == 4 * MIB
    ta.memory.set_cache_limit(MIB)
    assert ta.memory.stats("cuda:1").bytes_cached == 0
    backend.empty((MIB,), FLOAT32)
    kept = backend.empty((128,), FLOAT32)
    stats = ta.memory.stats("cuda:1")
    assert (stats.bytes_cached, stats.bytes_in_use) == (0, kept.nbytes)
    assert ta.memory.stats("cuda:0") == ta.memory.MemoryStats(0, 0, 0, 0, 0)


def test_running_out_of_memory_leaves_the_device_usable(cuda_backend):
    before = ta.memory.stats("cuda")
    with pytest.raises(MemoryError, match=r"cuda:0 is out of memory: 70,368,744,177,664 bytes"):
        cuda_backend.empty((1 << 44,), FLOAT32)
    after = ta.memory.stats("cuda")
    assert (after.allocations, after.reuses) == (before.allocations, before.reuses)
    assert ta.ones(3, device="cuda").sum().item() == 3


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_a_gradient_flows_back_through_to(cuda_backend, source, target):
    x = ta.tensor([1.0, 2.0, 3.0], device=source, requires_grad=True)
    moved = x[::-1].to(target)
    (moved * moved * np.array([1.0, 10.0, 100.0])).sum().backward()
    assert (moved.device, x.grad.device) == (target, source)
    assert x.grad.tolist() == [200, 40, 6]


def test_a_cpu_tensor_does_not_mix_with_a_cuda_one(cuda_backend):
    with pytest.raises(ta.DeviceError, match=r"add: .*cpu.*cuda:0.*\.to\("):
        ta.ones(2) + ta.ones(2, device="cuda")


@pytest.mark.emulated
def test_tensors_on_two_gpus(emulated_cuda):
    a = ta.tensor([1.0, 2.0], device="cuda:0", requires_grad=True)
    b = ta.tensor([3.0, 5.0], device="cuda:1", requires_grad=True)
    with pytest.raises(ta.DeviceError, match=r"multiply: .*cuda:0.*cuda:1"):
        a * b
    product = a.to("cuda:1") * b
    product[0] = 0
    product[[1, 1, 0]].sum().backward()
    assert (a.grad.device, a.grad.tolist()) == ("cuda:0", [0, 10])
    assert (b.grad.device, b.grad.tolist()) == ("cuda:1", [0, 4])
    assert b.grad._array.device.id == 1
    assert sys.modules["cupy"].cuda.runtime.getDevice() == 0
