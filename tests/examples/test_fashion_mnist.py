"""`examples/fashion_mnist.py` and its reader, on IDX files that the tests make."""

import gzip
import hashlib
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tensorad as ta
from tests.distributed.launch import ROOT, finished

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


def pictures(count):
    """Return noise in which each class has a bright band of its own."""
    rng = np.random.default_rng(count)
    images, labels = rng.integers(100, size=(count, 28, 28)), rng.integers(10, size=count)
    images[np.arange(28) // 2 == labels[:, None] + 2] += 150
    return images, labels


@pytest.fixture(autouse=True)
def reader(example, monkeypatch, tmp_path):
    """The reader, with no installed data, and a folder for the data set's server."""
    module = example("fashion_data")
    monkeypatch.setattr(module, "DEBIAN", tmp_path / "debian")
    monkeypatch.setattr(module, "ADDRESS", (tmp_path / "server").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return module


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for part, count in (("train", 384), ("t10k", 50)):
        images, labels = pictures(count)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(idx(images))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return folder


@pytest.fixture
def fashion(run, data):
    return partial(run, "fashion_mnist", "--quick", "--data", data)


def assert_read(sets):
    for (images, labels), count in zip(sets, (384, 50), strict=True):
        np.testing.assert_array_equal(images, pictures(count)[0][:, None])
        np.testing.assert_array_equal(labels, pictures(count)[1], strict=True)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_it_learns_and_resumes_bit_for_bit_after_ctrl_c(model, fashion, example, monkeypatch):
    fashion = partial(fashion, "--model", model, "--epochs=5")
    whole = fashion("--checkpoint=whole")
    assert float(re.search(r"test accuracy: (.*)%", whole.out)[1]) > 90
    assert "15/15" in whole.err
    assert Path(f"fashion_{model}.png").read_bytes().startswith(b"\x89PNG")

    class Impatient(example("fashion_mnist").tqdm):
        def update(self):
            super().update()
            if self.n == 7:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(example("fashion_mnist"), "tqdm", Impatient)
    fashion("--checkpoint=halves", status="stopped after step 7; add --resume to go on")
    fashion("--checkpoint=halves", "--resume", "--seed=5")
    assert Path("halves").read_bytes() == Path("whole").read_bytes()


def test_two_ranks_train_as_one_process_does(fashion, data, tmp_path):
    fashion("--checkpoint=alone")
    options = ["--quick", "--device=cpu", "--data", data, "--checkpoint=together"]
    status, printed = finished(ROOT / "examples/fashion_mnist.py", *options, cwd=tmp_path)
    assert status == 0 and "in 2 processes" in printed, printed
    assert printed.count("test accuracy") == 1
    for found, expected in zip(*[ta.load(name)["history"] for name in ("together", "alone")]):
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_finished_run_can_be_resumed_for_more_epochs_but_not_as_another_model(fashion):
    first = fashion().out
    assert fashion("--resume").out == first
    fashion("--resume", "--epochs=3")
    losses, accuracies = ta.load("fashion_mlp.safetensors")["history"]
    assert (len(losses), len(accuracies)) == (9, 3)
    other = fashion("--resume", "--model=cnn", "--checkpoint=fashion_mlp.safetensors", status=2)
    assert "nothing was loaded" in other.err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--device=gpu"], "no device called 'gpu'"),
        (["--epochs=0"], "at least 1"),
        (["--checkpoint=nowhere/run"], "no folder nowhere"),
        (["--data=nowhere"], f"there is no nowhere/{IMAGES}"),
        (["--resume"], "No such file or directory: 'fashion_mlp.safetensors'"),
        (["--resume", "--checkpoint=other"], "other is not a checkpoint"),
        (["--resume", f"--checkpoint=data/{LABELS}"], "not a safetensors file"),
    ],
)
def test_bad_options(options, complaint, fashion):
    ta.save({"weight": ta.ones(1)}, "other")
    assert complaint in fashion(*options, status=2).err


def test_files_are_read_by_their_contents_under_each_usual_name(reader, data):
    forms = [("-idx", ".gz", gzip.compress), ("-idx", ".gz", bytes), ("-idx", "", gzip.compress)]
    for path, (dash, end, pack) in zip(list(data.iterdir()), [*forms, (".idx", "", bytes)]):
        path.write_bytes(pack(path.read_bytes()))
        path.rename(data / (path.name.replace("-idx", dash) + end))
    assert_read(reader.load(data))


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        (IMAGES, lambda data: data[:-1], "truncated or damaged: it has"),
        (IMAGES, lambda data: data[:10], "ends inside its header"),
        (IMAGES, lambda data: gzip.compress(data)[:-20], "truncated or damaged"),
        (IMAGES, lambda data: b"", "not an IDX file of images"),
        (LABELS, lambda data: b"<html>", "not an IDX file of labels"),
        (LABELS, lambda data: idx(np.zeros((384, 28, 28))), "not an IDX file of labels"),
        (IMAGES, lambda data: idx(np.zeros((384, 8, 8))), "expected images of 28 by 28"),
        (LABELS, lambda data: idx(np.zeros(383)), "a label from 0 to 9 for each"),
        (LABELS, lambda data: data[:-1] + b"\x0a", "a label from 0 to 9 for each"),
    ],
)
def test_a_bad_file_is_named(name, change, complaint, fashion, data):
    (data / name).write_bytes(change((data / name).read_bytes()))
    assert re.search(f"{name} .*{complaint}", fashion(status=2).err)


def test_a_download_is_checked_and_made_once(reader, data, tmp_path, monkeypatch):
    with pytest.raises(reader.DataError, match=r"cannot download file:.*--data"):
        reader.load()
    sums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in data.iterdir()}
    (server := tmp_path / "server").mkdir()
    for path in data.iterdir():
        (server / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    with pytest.raises(reader.DataError, match="wrong checksum"):
        reader.load()
    assert not (tmp_path / "cache").exists()

    monkeypatch.setattr(reader, "SHA256", sums)
    assert_read(reader.load())
    server.rename(tmp_path / "gone")
    assert_read(reader.load())


def test_debians_files_need_no_download(reader, data):
    data.rename(reader.DEBIAN)
    assert_read(reader.load())
