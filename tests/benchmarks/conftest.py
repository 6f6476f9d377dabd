"""The benchmarks are scripts, whose modules import one another from their own folder."""

import sys
from pathlib import Path

import pytest

from tests.tools import installed_torch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture
def peer(monkeypatch):
    """PyTorch, with the settings that an engine changes put back afterwards."""
    torch = installed_torch()
    for name in ("allow_tf32", "benchmark"):
        monkeypatch.setattr(torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
    return torch
