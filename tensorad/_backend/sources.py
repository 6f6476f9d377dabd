"""Finds the hand-written C and CUDA sources."""

from functools import cache


@cache
def kernel_source(folder: str, name: str) -> str:
    """Return the text of `kernels/<folder>/<name>`."""
    from importlib.resources import files  # slow to import, and not needed until a kernel is
    from pathlib import Path

    root = files("tensorad") / "kernels"
    if not root.is_dir():  # a checkout keeps the folder beside the package
        root = Path(__file__).resolve().parents[2] / "kernels"
    return (root / folder / name).read_text(encoding="utf-8")
