"""The hand-written C, and what happens when the C compiler or its cache lets us down."""

import os
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.special

import tensorad as ta
from tensorad._compiler import toolchain
from tests.compiler.support import (
    assert_all_close,
    batches,
    counts,
    replayed,
    state_of,
    trainer,
)
from tests.tools import missing

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_log_tanh_and_erf_are_within_4_ulp(dtype, each_compiler):
    wider = np.float64 if dtype is np.float32 else np.longdouble
    if np.finfo(wider).eps >= np.finfo(dtype).eps:
        pytest.skip("no wider type to compare with")
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = np.concatenate([
        np.frombuffer(rng.bytes(200_000 * info.bits // 8), dtype),  # every exponent, and NaNs
        rng.uniform(-1.1, 1.1, 100_000) * np.log(info.max),
        rng.uniform(-3, 3, 200_000),
        1 + rng.normal(size=1000) * 1e-4,
        [0.0, -0.0, 1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal],
    ], dtype=dtype)  # fmt: skip
    results = replayed(lambda x: (ta.exp(x), ta.log(x), ta.tanh(x), ta.special.erf(x)), x)
    expected = [function(x.astype(wider)) for function in (np.exp, np.log, np.tanh)]
    for ours, exact in zip(results, [*expected, scipy.special.erf(x.astype("d"))], strict=True):
        ours = ours.numpy()
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(ours[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(ours[finite]), np.signbit(rounded[finite]))
        assert np.max(np.abs(ours - exact)[finite] / np.spacing(np.abs(rounded[finite]))) <= 4


def test_a_long_float32_sum_is_accurate(c_compiler):
    x = np.full(5_000_000, 0.1, np.float32)
    assert replayed(ta.sum, x).item() == pytest.approx(x.sum(dtype=np.float64), rel=1e-7)


def test_integer_division_never_traps(each_compiler):
    lowest = np.iinfo(np.int64).min
    x, y = np.array([lowest, 7, -7, 7, 0]), np.array([-1, 0, 2, -2, 0])
    quotient, rest = replayed(lambda x, y: (x // y, x % y), x, y)
    assert (quotient.tolist(), rest.tolist()) == ((x // y).tolist(), (x % y).tolist())


def test_a_float_cast_to_an_integer_and_back_has_no_negative_zero(each_compiler):
    def f(x):
        return [x.astype(real).astype(whole).astype(real) for real in "fd" for whole in "il"]

    x = np.array([-0.5, -0.0, 0.5, -1.5])
    for ours, theirs in zip(replayed(f, x), f(x), strict=True):
        assert ours.numpy().tobytes() == theirs.tobytes()


def check_trains(**options):
    (*eager, eager_step), (*ours, step) = trainer(), trainer()
    step = ta.compile(step, **options)
    for x, y in batches(3):
        step(x, y)
        eager_step(x, y)
    assert_all_close(state_of(*ours), state_of(*eager))
    assert counts(step) == (1, 2, 0)


def test_each_compiler_builds_a_training_step(each_compiler):
    check_trains(backend="native")


@pytest.mark.parametrize("target", ["aarch64-linux-gnu", "arm64-apple-macos", "riscv64-linux-gnu"])
def test_the_source_builds_for_other_processors(target, c_compiler, tmp_path):
    """It includes no header, so clang needs nothing of the target's to build it. It is not run."""
    if not shutil.which("clang"):
        missing("needs clang")
    with mock.patch.object(toolchain, "load", wraps=toolchain.load) as load:
        check_trains(backend="native")
    (units,) = load.call_args.args
    assert len(units) == 2  # the kernels and the products
    for unit in units:
        command = ["clang", f"--target={target}", "-w", "-fopenmp-simd", "-c", "-x", "c", "-"]
        subprocess.run(command, input=unit.source.encode(), cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("environment", "complaint"),
    [
        ({"CC": "", "PATH": ""}, "no C compiler was found"),
        ({"CC": "no-such-compiler"}, "no C compiler called 'no-such-compiler'"),
        ({"CC": "false"}, "failed with status 1"),
    ],
)
def test_without_a_compiler_numpy_replays_and_says_so_once(environment, complaint, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(ta.CompileWarning, match=f"{complaint}.*through NumPy") as caught:
        check_trains()
        check_trains()
    assert len(caught) == 1
    model, opt, step = trainer()
    before = state_of(model, opt)
    with pytest.raises(RuntimeError, match=complaint):
        ta.compile(step, backend="native")(*batches(1)[0])
    assert_all_close(state_of(model, opt), before)


def run_in_new_process(cache, compiler):
    code = (
        "import tensorad as ta; f = ta.compile(lambda x: x @ x + 1, backend='native');"
        "print([f(ta.ones((2, 2))).sum().item() for _ in range(2)])"
    )
    environment = {**os.environ, "TENSORAD_CACHE_DIR": str(cache), "CC": str(compiler)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout == "[12.0, 12.0]\n"


def test_a_warm_cache_starts_no_compiler_and_a_cut_file_is_rebuilt(tmp_path, c_compiler):
    compiler, log, cache = tmp_path / "cc", tmp_path / "log", tmp_path / "my cache"
    compiler.write_text(f'#!/bin/sh\necho run >> "{log}"\nexec "{c_compiler[0]}" "$@"\n')
    compiler.chmod(0o700)
    runs = []
    for attempt in range(3):
        if attempt == 2:
            for library in cache.iterdir():
                library.write_bytes(library.read_bytes()[:5000])
        run_in_new_process(cache, compiler)
        runs.append(len(log.read_text().split()))
    assert runs == [2, 2, 4]
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("fault", ["not a folder", "writable by others"])
def test_an_unusable_cache_is_left_alone(fault, tmp_path, monkeypatch, c_compiler):
    cache = tmp_path / "cache"
    cache.touch() if fault == "not a folder" else cache.mkdir()
    cache.chmod(0o777)
    monkeypatch.setenv("TENSORAD_CACHE_DIR", str(cache))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ta.CompileWarning)
        check_trains(backend="native")
    assert [warning.filename for warning in caught] == [__file__] * (fault != "not a folder")
    assert list(tmp_path.rglob("*")) == [cache]
