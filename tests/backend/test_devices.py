"""Device names, the current device, and tensors that meet across devices."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorad as ta


@pytest.fixture
def gpu(emulated_cuda):
    return "cuda:0"


@pytest.mark.parametrize("name", ["gpu", "CPU", "cuda:", "cuda:-1", "cpu:0", ""])
@pytest.mark.parametrize(
    "use",
    [
        ta.device,
        ta.set_default_device,
        ta.memory.stats,
        lambda name: ta.zeros(1, device=name),
        lambda name: ta.ones(1).to(name),
        lambda name: ta.zeros_like(ta.ones(1), device=name),
        lambda name: ta.nn.Linear(1, 1).to(name),
    ],
)
def test_misspelt_device(use, name):
    with pytest.raises(ta.DeviceError, match='Expected "cpu", "cuda"'):
        use(name)


def test_a_dtype_is_no_device():
    with pytest.raises(TypeError, match="astype"):
        ta.ones(1).to(ta.float32)


def test_cuda_without_a_gpu_raises_and_auto_falls_back():
    if ta.cuda.is_available():
        pytest.skip("this machine has a GPU")
    assert ta.device("auto") == "cpu"
    with pytest.raises(ta.DeviceError):
        ta.zeros(1, device="cuda")


def test_importing_loads_neither_cupy_nor_a_peer():
    code = "import sys, tensorad; print({'cupy', 'torch', 'jax', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_device_is_its_name(device):
    found = ta.zeros(1).device
    assert str(found) == device and found == device and found in {device}
    assert found.type == device.partition(":")[0]
    assert pickle.loads(pickle.dumps(found)) == ta.current_device()


@pytest.mark.emulated
def test_blocks_nest_and_unwind(gpu):
    with ta.device("cuda"):
        with pytest.raises(KeyError), ta.device("cpu"):
            assert ta.ones(1).device == "cpu"
            raise KeyError
        assert ta.ones(1).device == gpu
    assert ta.ones(1).device == "cpu"


@pytest.mark.emulated
def test_a_block_is_local_to_its_thread_and_the_default_is_not(gpu):
    with ThreadPoolExecutor(1) as thread:
        with ta.device(gpu):
            assert thread.submit(ta.current_device).result() == "cpu"
        ta.set_default_device(gpu)
        try:
            assert thread.submit(ta.current_device).result() == gpu
        finally:
            ta.set_default_device("cpu")


@pytest.mark.emulated
@pytest.mark.parametrize(
    "meet",
    [
        ta.add,
        ta.matmul,
        lambda x, y: ta.stack([x, y]),
        lambda x, y: ta.tensor([x, y]),
        lambda x, y: x.__setitem__(..., y),
        lambda x, y: x[y.astype(int)],
        lambda x, y: x.__iadd__(y),
    ],
)
def test_two_devices_in_one_op(gpu, meet):
    here, there = ta.ones(2), ta.ones(2, device=gpu)
    for x, y in [(here, there), (there, here)]:
        with pytest.raises(ta.DeviceError, match=r'Move one with \.to\("cuda:0"\)'):
            meet(x, y)
        assert x.tolist() == [1, 1]


@pytest.mark.emulated
def test_host_operands_follow_the_tensor_and_gradients_come_home(gpu):
    x = ta.tensor([1.0, 2.0], requires_grad=True)
    y = np.array([3.0, 4.0]) * x.to(gpu)
    assert y.device == gpu
    y.sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", [3, 4])
    assert ta.grad(lambda t: (t * y.detach()).sum())(2.0).item() == 11
