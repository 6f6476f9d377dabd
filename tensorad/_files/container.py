"""The safetensors layer: named NumPy arrays and metadata to bytes, and back."""

from __future__ import annotations

import json
from typing import Any, BinaryIO

import numpy as np

RESERVED = "__metadata__"
_LONGEST_HEADER = 100_000_000  # bytes; safetensors reads no more

_DTYPES = {
    "BOOL": "u1", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8",
    "U8": "u1", "U16": "u2", "U32": "u4", "U64": "u8",
    "BF16": "u2", "F16": "f2", "F32": "f4", "F64": "f8", "C64": "c8",
}  # fmt: skip

_FROM_PICKLE = (
    "which can run code when it is opened. If you trust it, convert it with PyTorch: "
    'safetensors.torch.save_file(torch.load(path, weights_only=True), "weights.safetensors")'
)
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive",
    b"\x93NUMPY": "a NumPy .npy file; read it with np.load",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    **{bytes([0x80, version]): f"a pickle, {_FROM_PICKLE}" for version in range(2, 6)},
}


class BadFile(Exception):
    """Says why a file cannot be loaded, as a clause that follows "because"."""


def pack(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    """Return the contents of a safetensors file. The arrays must be in C order."""
    from safetensors import SafetensorError
    from safetensors.numpy import save

    try:
        data = save(arrays, metadata)
    except SafetensorError as error:
        if "too large" not in str(error):
            raise
    else:
        if _header_end(data) <= _LONGEST_HEADER:
            return data
    raise ValueError(
        f"save: the names and plain values take more than the {_LONGEST_HEADER:,} bytes that a "
        "safetensors header can hold. Turn long lists into arrays, and long strings into bytes."
    )


def unpack(file: BinaryIO) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return a file's arrays, in the order of its header, and its metadata."""
    from safetensors import SafetensorError, deserialize

    data = file.read(512)
    end = _header_end(data)
    if end > _LONGEST_HEADER + 8 or not data[8:].lstrip().startswith(b"{"):
        raise BadFile(_what_else(data))
    data += file.read()
    if len(data) < end:
        raise BadFile(f"it is truncated: it has {len(data):,} bytes, and ends inside its header")
    try:
        header = json.loads(data[8:end].decode())
    except (ValueError, RecursionError):
        raise BadFile("it is damaged: its header is not JSON") from None
    metadata = header.pop(RESERVED, None) or {}
    try:
        entries = dict(deserialize(data))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise BadFile(_damage(header, len(data) - end) or f"it is damaged ({error})") from None
    return {name: _array(name, **entries[name]) for name in header}, metadata


def _header_end(data: bytes) -> int:
    return 8 + int.from_bytes(data[:8], "little")


def _what_else(start: bytes) -> str:
    """Return what a file is that does not begin as a safetensors file does."""
    if not start:
        return "it is empty"
    kind = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
    if start.startswith(b"PK") and b".pkl" in start:
        kind = f"a pickle from torch.save, {_FROM_PICKLE}"
    elif start.startswith(b"PK") and b".npy" in start:
        kind = "a NumPy .npz archive; read it with np.load"
    elif kind is None and all(byte >= 32 or byte in b"\t\r\n" for byte in start[:8]):
        kind = "text, or some other format"
    if kind is None and len(start) <= 8:
        return f"it is truncated: it has only {len(start)} bytes"
    return "it is not a safetensors file" + (f". It is {kind}" if kind else "")


def _damage(header: dict[str, Any], size: int) -> str | None:
    """Return how `size` bytes of data differ from what the header promises, if that can be told."""
    try:
        gap = size - max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except (LookupError, TypeError):
        return None
    if gap < 0:
        return f"it is truncated: its last {-gap:,} bytes are missing"
    return f"it is damaged: {gap:,} bytes follow its last tensor" if gap else None


def _array(name: str, dtype: str, shape: list[int], data: bytearray) -> np.ndarray:
    if dtype not in _DTYPES:
        raise BadFile(
            f"its tensor {name!r} has dtype {dtype}, which tensorad lacks. Convert it to float16, "
            "bfloat16 or float32 where it was saved"
        )
    flat = np.frombuffer(data, "<" + _DTYPES[dtype]).astype(_DTYPES[dtype], copy=False)
    if dtype == "BF16":  # the upper half of a float32
        flat = np.left_shift(flat, 16, dtype=np.uint32).view(np.float32)
    elif dtype == "BOOL":
        flat = flat != 0
    try:
        return flat.reshape(shape)
    except ValueError:
        raise BadFile(f"its tensor {name!r} has shape {shape}, which NumPy cannot hold") from None
