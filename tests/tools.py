"""What a test does on a machine that lacks its tools."""

import os

import pytest


def missing(reason):
    """Skip the test, or fail it where TENSORAD_REQUIRE_TOOLS=1 says that the tools are there."""
    if os.environ.get("TENSORAD_REQUIRE_TOOLS") == "1":
        pytest.fail(f"{reason}, but TENSORAD_REQUIRE_TOOLS=1 forbids skipping", pytrace=False)
    pytest.skip(reason)


def installed_cupy():
    """Return the real CuPy. Importing it needs no GPU."""
    try:
        import cupy
    except ImportError:
        missing('needs CuPy: pip install ".[nvrtc]"')
    return cupy


def installed_torch():
    """Return PyTorch, the oracle for the layers and optimizers."""
    try:
        import torch
    except ImportError:
        missing("needs PyTorch: pip install torch")
    return torch
