"""The product as a user meets it: the first example and the wheel."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.tools import missing

ROOT = Path(__file__).parents[1]


def run(*arguments, cwd, status=0, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return done


def check_digits(folder, **environment):
    done = run(ROOT / "examples/digits.py", cwd=folder, **environment)
    *_, steps, _, last = done.stdout.splitlines()
    assert steps == "steps: 2 recorded, 1348 replayed"  # 30 epochs of 44 batches and a short one
    assert float(re.fullmatch(r"test accuracy: (\d+\.\d)%", last)[1]) >= 96
    assert "30/30" in done.stderr
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    return done.stderr


def test_an_installed_wheel_trains_the_digits_natively(tmp_path):
    if not shutil.which(os.environ.get("CC", "cc").split()[0]):
        missing("needs a C compiler")
    run("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)  # via the sdist
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    kernels = [path.relative_to(ROOT) for path in (ROOT / "kernels").rglob("*.*")]
    assert {f"tensorad/{path.as_posix()}" for path in kernels} | {"tensorad/py.typed"} <= set(names)
    assert all(name.startswith("tensorad") for name in names)

    site, cache = tmp_path / "site", tmp_path / "cache"
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, cwd=tmp_path)
    where = run(
        "-c", "import tensorad; print(tensorad.__file__)", cwd=tmp_path, PYTHONPATH=str(site)
    )
    assert where.stdout.startswith(str(site))
    log = check_digits(tmp_path, PYTHONPATH=str(site), TENSORAD_CACHE_DIR=str(cache))
    assert "Warning" not in log
    assert list(cache.glob("*.so"))


def test_the_digits_train_with_no_c_compiler(tmp_path):
    log = check_digits(tmp_path, CC="no-such-compiler", CUDA_VISIBLE_DEVICES="")
    assert log.count("replayed through NumPy") == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--device", "gpu"], "no device called 'gpu'"),
        (["--epochs", "0"], "at least 1"),
        (["--plot", "nowhere/curve.png"], "no folder"),
    ],
)
def test_the_example_refuses_bad_options(options, complaint, tmp_path):
    assert complaint in run(ROOT / "examples/digits.py", *options, cwd=tmp_path, status=2).stderr


def test_importing_loads_no_heavy_module(tmp_path):
    code = "import sys, tensorad; print(*sys.modules)"
    loaded = set(run("-c", code, cwd=tmp_path).stdout.split())
    assert "tensorad.nn" in loaded
    assert not loaded & {"cupy", "scipy", "numpy.random", "tensorad._compiler.function"}
