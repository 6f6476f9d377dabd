"""Fixtures that make "cuda" usable."""

import pytest


@pytest.fixture
def emulated_cuda():
    pytest.skip("no CuPy stand-in")


@pytest.fixture
def real_cuda():
    pytest.skip("no CUDA device")
