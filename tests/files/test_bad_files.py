"""A file that cannot be loaded gets an error with its name and the cause, and runs no code."""

import gzip
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import tensorad as ta
from tests.files.test_trees import VERSION_1
from tests.tools import installed_torch


def assert_refused(path, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        ta.load(path)
    assert str(caught.value).startswith(f"load: cannot read '{path}', because")


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def _zip(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("notes.txt", "hello")


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, end):
    return {"dtype": "U8", "shape": shape, "data_offsets": [0, end]}


BAD = {
    "it is empty": b"",
    r"\.npz archive": written(lambda stream: np.savez(stream, a=np.ones(2))),
    r"\.npy file": written(lambda stream: np.save(stream, np.ones(2))),
    "a zip archive": written(_zip),
    "an HDF5 file": b"\x89HDF\r\n\x1a\n" + bytes(100),
    "gzip": gzip.compress(VERSION_1.read_bytes()),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\nsize 12\n",
    "is text": b'{"data":{"weights": [1, 2]}}',
    r"not a safetensors file\.$": bytes(4096),
    "3 bytes follow its last tensor": VERSION_1.read_bytes() + b"end",
    "header is not JSON": with_header(b'{"a": \xff}'),
    r"it is damaged \(": with_header({"a": entry([3], 2)}, b"12"),
    "it is damaged": with_header({"a": 1}),
    "NumPy cannot hold": with_header({"a": entry([1] * 70, 1)}, b"1"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_foreign_or_damaged_file(cause, path):
    path.write_bytes(BAD[cause])
    assert_refused(path, cause)


def test_a_file_that_is_cut_anywhere(path):
    ta.save({"a": ta.ones(3), "b": [1]}, path)
    for size in reversed(range(2, path.stat().st_size)):
        os.truncate(path, size)
        assert_refused(path, "it is truncated")


def test_any_changed_byte_of_the_header_loads_or_is_a_value_error(path):
    whole, refused = VERSION_1.read_bytes(), 0
    rng, end = np.random.default_rng(0), 8 + int.from_bytes(whole[:8], "little")
    for at, byte in zip(rng.integers(end, size=500), rng.choice(list(b'019"[]{},:ax-\xff'), 500)):
        path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        try:
            ta.load(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 400


class MakesFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_is_not_run(protocol, path):
    path.write_bytes(pickle.dumps(MakesFolder(path.parent / "ran"), protocol))
    assert_refused(path, "It is a pickle" if protocol > 1 else "not a safetensors file")
    assert not (path.parent / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_from_torch_save_gets_the_way_to_convert_it(zipped, path):
    torch = installed_torch()
    with open(path, "wb") as file:
        torch.save({"w": torch.ones(2)}, file, _use_new_zipfile_serialization=zipped)
    assert_refused(path, r"a pickle.*safetensors\.torch\.save_file\(torch\.load")


def test_a_header_whose_length_looks_like_a_pickle(path):
    path.write_bytes(with_header(json.dumps({"a": entry([1], 1)}).encode().ljust(0x280), b"\x07"))
    assert ta.load(path)["a"].tolist() == [7]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"version": 2, "forest": []}, "format version 2.*up to version 1. Upgrade tensorad"),
        ({"version": 0, "tree": ["tensor", "a"]}, "lacks a version"),
        ({"version": 1}, "lacks a version or a tree"),
        ("{", "metadata is damaged"),
        ("[" * 100_000, "metadata is damaged"),
        (None, "no place for its tensor 'a'"),
        (["tensor", "b"], "names a tensor 'b' that is missing"),
        (["list", ["tensor", "a"], ["tensor", "a"]], "'a' that is missing or already used"),
        (["tensor", "a", "pairs"], "does not have the form"),
        (["scalar", "a"], "metadata is damaged"),
        (["set", ["tensor", "a"]], "stands for no value"),
        (["dict", ["tensor", "a"]], "stands for no value"),
        (["dict", ["list"], ["tensor", "a"]], "metadata is damaged"),
        (["int", "x"], "metadata is damaged"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_metadata_that_is_newer_or_inconsistent(document, cause, path):
    if not isinstance(document, dict | str):
        document = {"version": 1, "tree": document}
    text = document if isinstance(document, str) else json.dumps(document)
    safetensors.numpy.save_file({"a": np.ones(3)}, path, {"tensorad": text})
    assert_refused(path, cause)


def test_a_missing_file_a_folder_and_an_unknown_device(path):
    with pytest.raises(FileNotFoundError, match=r"load: No such file.*run\.safetensors"):
        ta.load(path)
    with pytest.raises(IsADirectoryError, match=path.parent.name):
        ta.load(path.parent)
    with pytest.raises(ta.DeviceError):
        ta.load(VERSION_1, "gpu")
