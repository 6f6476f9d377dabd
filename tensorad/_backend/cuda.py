"""Finds out whether CUDA is usable. Nothing imports CuPy before CUDA is asked for."""

import threading
import warnings
from typing import Any

import numpy as np

from tensorad._backend.cublas import Blas
from tensorad._backend.cuda_arrays import CuPyBackend
from tensorad._backend.errors import DeviceError
from tensorad._backend.protocol import Backend

_INSUFFICIENT_DRIVER = 35  # CUDA reports this for a missing driver too
_NO_DEVICE = 100

_INSTALL = (
    'run `pip install ".[cuda13]"` in a checkout of tensorad, or '
    '`pip install "cupy-cuda13x[ctk]"` (with a CUDA 12 driver, write 12 for 13)'
)


class Probe:
    """What this process has learnt about CUDA. Each question is put to CuPy once.

    A failure is kept as its message, since an exception would keep its caller's frames alive.
    """

    def __init__(self) -> None:
        self.backends: dict[int, CuPyBackend] = {}
        self._faults: dict[int, str] = {}
        self._driver: tuple[Any, int] | str | None = None
        self._lock = threading.RLock()

    def driver(self) -> tuple[Any, int]:
        """Return CuPy and the number of visible devices, which is not zero."""
        with self._lock:
            if self._driver is None:
                try:
                    cupy = _import_cupy()
                    self._driver = cupy, _count_devices(cupy.cuda.runtime)
                except DeviceError as error:
                    self._driver = str(error)
        if isinstance(self._driver, str):
            raise DeviceError(self._driver)
        return self._driver

    def open(self, index: int) -> CuPyBackend:
        """Return the backend of a device, which is tried out the first time."""
        cupy, count = self.driver()
        if index >= count:
            visible = "only cuda:0 is" if count == 1 else f"only cuda:0 to cuda:{count - 1} are"
            raise DeviceError(
                f"device: there is no cuda:{index}; {visible} visible. Use a lower number, or "
                "check CUDA_VISIBLE_DEVICES."
            )
        with self._lock:
            if index not in self.backends and index not in self._faults:
                try:
                    blas = _try_out(cupy, index)
                except DeviceError as error:
                    self._faults[index] = str(error)
                else:
                    self.backends[index] = CuPyBackend(cupy, index, blas)
        if index in self._faults:
            raise DeviceError(self._faults[index])
        return self.backends[index]


def _import_cupy() -> Any:
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            problem = "CUDA needs CuPy, which is not installed. To install it"
        else:
            problem = f"CuPy is installed but fails to import ({error}). Uninstall it; then"
        raise DeviceError(f"device: {problem}, {_INSTALL}.") from None
    if int(cupy.__version__.partition(".")[0]) < 14:  # older ones promote dtypes as NumPy 1 did
        raise DeviceError(
            f"device: CuPy is version {cupy.__version__}, but 14 or newer is needed. Uninstall "
            f"it; then, {_INSTALL}."
        )
    return cupy


def _count_devices(runtime: Any) -> int:
    try:
        count = runtime.getDeviceCount()
    except Exception as error:
        status = getattr(error, "status", None)
        if status != _NO_DEVICE:
            version = runtime.driverGetVersion() if status == _INSUFFICIENT_DRIVER else None
            raise DeviceError(f"device: {_driver_problem(version, error)}") from None
        count = 0
    if not count:
        raise DeviceError(
            "device: the NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            "and in a container, that it was started with access to the GPUs."
        )
    return count


def _driver_problem(version: int | None, error: Exception) -> str:
    if version is None:
        return f"CUDA failed to start ({error}). Check that `nvidia-smi` works."
    if version == 0:
        return (
            "no NVIDIA driver was found. Install one if this machine has an NVIDIA GPU, or use "
            'ta.device("auto") to run on the CPU where there is none.'
        )
    return (
        f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is too "
        "old for the installed CuPy. Update the driver, or install the CuPy that is built for it, "
        'such as "cupy-cuda12x[ctk]".'
    )


def _try_out(cupy: Any, index: int) -> Blas:
    """Use each library once. CuPy loads them lazily, so a missing one would fail mid-step."""
    problem = "cannot be opened", "Check in `nvidia-smi` that it is free and has memory to spare"
    try:
        with cupy.cuda.Device(index):
            ones = cupy.asarray(np.ones((2, 2), np.float32))
            problem = (
                "cannot compile kernels, which takes NVRTC and the CUDA headers",
                f"To install them, {_INSTALL}",
            )
            cupy.add(ones, ones).get()
            problem = "cannot multiply matrices, which takes cuBLAS", f"To install it, {_INSTALL}"
            cupy.matmul(ones, ones).get()
            return Blas(cupy.cuda)
    except Exception as error:
        raise DeviceError(f"device: cuda:{index} {problem[0]} ({error}). {problem[1]}.") from None


_probe = Probe()

own_index = 0
"""Which device "cuda" is, counted round the visible ones. The ranks on a machine each have one."""


def device_count() -> int:
    """Return the number of usable CUDA devices.

    A GPU that is visible but unusable gets a warning, since "auto" is about to pass it over.
    """
    try:
        _, count = _probe.driver()
    except DeviceError:
        return 0
    try:
        if not _probe.backends:
            own_backend()
    except DeviceError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)
        return 0
    return count


def backend(index: int) -> Backend:
    """Return the backend of one CUDA device, or raise DeviceError with the remedy."""
    return _probe.backends.get(index) or _probe.open(index)


def own_backend() -> Backend:
    """Return the backend that "cuda" stands for."""
    return backend(own_index and own_index % _probe.driver()[1])


def open_backends() -> list[CuPyBackend]:
    """Return the CUDA backends in use so far, without importing CuPy."""
    return list(_probe.backends.values())
