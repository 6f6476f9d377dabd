"""Finds out what the machine has. A child does it, since a sick driver can hang whoever asks."""

import os
import platform
import subprocess
from importlib import metadata

from processes import Child, python, report, stop

PACKAGES = {
    "numpy": "everything",
    "scipy": "some tests",
    "opt_einsum": "the tests of einsum",
    "safetensors": "the tests of save and load",
    "pytest": "the tests",
    "pytest-xdist": "several test workers, and going on after a test crashes",
    "hypothesis": "some tests",
    "torch": "PyTorch's timings, and the tests of layers",
    "jax": "JAX's timings",
}
"""What is used where it is installed, and what for."""


class NoGpu(Exception):
    """There is nothing to measure. The message says why."""


def probe(deadline: float) -> dict:
    """Return the card, the driver and the versions, of which None stands for a missing package."""
    child = Child(python("gpu.machine"))
    try:
        found = child.read(deadline) or {"problem": child.last_words()}
    except TimeoutError:
        found = {"problem": "CUDA did not start in time."}
    finally:
        stop([child])
    if "problem" in found:
        raise NoGpu(found["problem"])
    return found


def peers_device(machine: dict) -> str:
    """Return where PyTorch and JAX run, which know nothing of an imitation of CuPy."""
    return "cpu" if machine["emulated"] else "cuda"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def _describe() -> dict:
    import tensorad as ta

    try:
        ta.device("cuda")
    except ta.DeviceError as error:
        return {"problem": str(error).removeprefix("device: ")}
    import cupy

    runtime = cupy.cuda.runtime
    card, cuda = runtime.getDeviceProperties(0), runtime.driverGetVersion()
    versions = {"python": platform.python_version(), "tensorad": ta.__version__}
    versions |= {"cupy": cupy.__version__} | {name: _version(name) for name in PACKAGES}
    return {
        "emulated": not hasattr(cupy, "__file__"),  # the tests' stand-in is put together in memory
        "card": card["name"].decode(),
        "capability": f"{card['major']}.{card['minor']}",
        "l2_bytes": card["l2CacheSize"],
        "free_bytes": runtime.memGetInfo()[0],
        "total_bytes": runtime.memGetInfo()[1],
        "driver": _driver(),
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
        "cores": cores(),
        "versions": versions,
    }


if __name__ == "__main__":
    report(**_describe())
