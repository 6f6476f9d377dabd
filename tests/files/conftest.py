"""Fixtures for the tests of `save` and `load`."""

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"
