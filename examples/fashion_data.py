"""Finds, downloads and reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence)."""

import gzip
import hashlib
import http.client
import math
import os
import sys
import urllib.request
import zlib
from pathlib import Path

import numpy as np

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Of the unpacked files, since Debian's copies are compressed differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


class DataError(Exception):
    """The data cannot be had. The message says why."""


def unpacked(data, source):
    """Go by the contents and not the name, since browsers unpack a download and keep its name."""
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise DataError(f"{source} is truncated or damaged: {error}") from None


def read_idx(path, axes):
    """Return the unsigned bytes in an IDX file, which must have this many axes."""
    data, start = unpacked(path.read_bytes(), path), 4 + 4 * axes
    if not data.startswith(bytes([0, 0, 8, axes])):
        raise DataError(f"{path} is not an IDX file of {'labels' if axes == 1 else 'images'}")
    if len(data) < start:
        raise DataError(f"{path} is truncated: it ends inside its header")
    shape = np.frombuffer(data, ">u4", axes, offset=4).tolist()
    if len(data) != (size := start + math.prod(shape)):
        raise DataError(f"{path} is truncated or damaged: it has {len(data)} bytes, not {size}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def find(folder, name):
    names = [stem + end for stem in (name, name.replace("-idx", ".idx")) for end in ("", ".gz")]
    return next((folder / each for each in names if (folder / each).is_file()), None)


def download(name, folder):
    url = f"{ADDRESS}/{name}.gz"
    print(f"downloading {url} to {folder}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise DataError(
            f"cannot download {url} ({error}). Install Debian's dataset-fashion-mnist, or give "
            "--data a folder with the four IDX files"
        ) from None
    if hashlib.sha256(unpacked(data, url)).hexdigest() != SHA256[name]:
        raise DataError(f"{url} has the wrong checksum, and was not kept")
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{name}.{os.getpid()}.part"
    partial.write_bytes(data)
    partial.replace(folder / f"{name}.gz")


def default_folder():
    """Return Debian's folder if it has the files, else a cache, which is filled on first use."""
    if all(find(DEBIAN, name) for name in SHA256):
        return DEBIAN
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fashion-mnist")
    for name in SHA256:
        if not find(cache, name):
            download(name, cache)
    return cache


def read_part(folder, part):
    names = f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"
    paths = [find(folder, name) for name in names]
    if None in paths:
        raise DataError(f"there is no {folder / names[paths.index(None)]}, with or without .gz")
    images, labels = read_idx(paths[0], 3), read_idx(paths[1], 1)
    if images.shape[1:] != (28, 28) or not len(images):
        raise DataError(f"{paths[0]} has shape {images.shape}, expected images of 28 by 28")
    if len(labels) != len(images) or labels.max() > 9:
        raise DataError(f"{paths[1]} does not have a label from 0 to 9 for each of the images")
    return images[:, None], labels.astype(np.int64)


def load(folder=None):
    """Return the training set and the test set, each as (N, 1, 28, 28) bytes and N labels."""
    folder = folder or default_folder()
    return read_part(folder, "train"), read_part(folder, "t10k")
