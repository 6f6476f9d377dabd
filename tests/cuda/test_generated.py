"""The generated kernels: their values, their bounds, their barrier, and the real compiler."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorad as ta
from tensorad._backend.cuda_launch import hand_written
from tensorad._compiler.cuda import emit, listing
from tensorad._compiler.cuda.listing import OPTIONS
from tensorad._compiler.expressions import c_type
from tensorad._core.op import OPS
from tensorad._ops.pointwise import Elementwise
from tests.cuda import generated
from tests.cuda.emulator import kernel_names
from tests.cuda.generated import FAMILIES, check
from tests.cuda.standin import raw
from tests.cuda.test_nvrtc import build, resources  # noqa: F401

emulated = pytest.mark.emulated
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def unrolled_early(monkeypatch):
    monkeypatch.setattr(emit, "FEWEST_UNROLLED", generated.UNROLLED)


@every_family
def test_values(cuda_backend, family):
    check(family)


@pytest.mark.parametrize("family", ["positions", "indexing"])
def test_64_bit_indices(cuda_backend, monkeypatch, family):
    monkeypatch.setattr(emit, "LARGEST_NARROW", -1)
    check(family, calls=1)


def test_the_width_of_an_index_follows_the_largest_buffer(cuda_backend, monkeypatch):
    monkeypatch.setattr(emit, "LARGEST_NARROW", 100)
    f = ta.compile(lambda x: x[::50] + 1)
    assert "typedef int I" in f.source(ta.zeros(100, device="cuda"))
    assert "typedef i64 I" in f.source(ta.zeros(101, device="cuda"))


def test_floats_are_scattered_in_numpys_order(cuda_backend):
    rng = np.random.default_rng(0)
    values, places = rng.normal(size=500).astype("f"), rng.integers(0, 3, 500)
    expected = np.zeros(3, "f")
    np.add.at(expected, places, values)
    f = ta.compile(ta.grad(lambda x, i, v: (x[i] * v).sum()), "native")
    with ta.device("cuda"):
        for _ in range(2):
            assert_array_equal(f(np.zeros(3, "f"), places, values).numpy(), expected)


def test_a_loop_shares_its_kernels_and_leaves_open_the_sizes_that_vary(cuda_backend):
    def growing(x):
        return [(x[:n] * x[:n]).sum() for n in range(17, 33)]

    f, x = ta.compile(growing, "native"), np.linspace(0, 1, 40)
    with ta.device("cuda"):
        (signature,) = re.findall(r"k\d+\(.*", f.source(x))
        f(x[::-1].copy())
        assert_allclose([total.item() for total in f(x)], growing(x), rtol=1e-14)
    assert signature.startswith("k0(i64 n0, ")


@pytest.mark.parametrize(
    ("kept", "folded", "along_rows"),
    [(1, 10**7, True), (8, 10**6, True), (10**6, 8, True), (8, 10**6, False), (10**6, 8, False),
     (4000, 4000, True), (4000, 4000, False), (1, 10**7, False)],
)  # fmt: skip
def test_tall_and_wide_reductions_both_fill_a_gpu(kept, folded, along_rows):
    split = emit._Split.of(kept, folded, along_rows)
    assert kept * split.lanes * split.parts >= 100_000 and split.parts <= 65535
    assert (split.lanes if along_rows else split.gap) >= min(32, folded if along_rows else kept)


def run_guarded(*edit):
    command = [sys.executable, "-m", "tests.cuda.generated", *edit]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)


@emulated
def test_no_kernel_leaves_its_buffers(emulated_cuda):
    done = run_guarded()
    assert (done.returncode, done.stdout.split()) == (0, list(FAMILIES)), done.stderr


@emulated
def test_a_planted_overrun_kills_the_process(emulated_cuda):
    assert run_guarded("if (first < ", "if (first <= ").returncode == -signal.SIGSEGV


@emulated
def test_removing_the_barrier_fails_a_case(emulated_cuda, monkeypatch):
    read = listing.kernel_source
    assert read("cuda", "generated/support.cuh").count("__syncthreads();") == 1
    assert "__syncthreads" not in read("cuda", "generated/service.cu")
    monkeypatch.setattr(
        listing, "kernel_source", lambda *p: read(*p).replace("__syncthreads();", "")
    )
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check("reductions", calls=1)


@pytest.fixture
def launched(emulated_cuda, monkeypatch):
    """Gives the sizes of the arguments of each launch from now on, by module and kernel."""
    found, launch = {}, raw.RawKernel.__call__

    def recorded(kernel, grid, block, args):
        if re.fullmatch(r"k\d+|ta_\w+", kernel.name):
            sizes = [len(raw._bytes_of(argument)) for argument in args]
            found.setdefault(kernel.code, {})[kernel.name] = sizes
        launch(kernel, grid, block, args)

    monkeypatch.setattr(raw.RawKernel, "__call__", recorded)
    return found


def assert_builds(build, source, architecture):  # noqa: F811
    ptx, log = build(source, architecture, *OPTIONS)
    assert [resources(log, name)[0] for name in kernel_names(source)] == [0] * ptx.count(".entry")
    assert not re.search(r"\b(atom|red)\.", ptx)
    return ptx


@emulated
@pytest.mark.nvrtc
@every_family
def test_nvrtc_builds_them_to_the_signatures_that_are_launched(build, launched, family):  # noqa: F811
    check(family, calls=1)
    assert len(launched) == 2  # the plan's one module, and the shared one
    for source, kernels in launched.items():
        assert_builds(build, source, "sm_80")
        ptx = assert_builds(build, source, "sm_90")
        for name, sizes in kernels.items():
            declared = re.search(rf"\.entry {name}\((.*?)\)", ptx, re.DOTALL)[1]
            types = re.findall(
                r"\.param (?:\.align \d+ )?\.\D(\d+) [^,\[]*(?:\[(\d+)\])?", declared
            )
            assert [int(bits) // 8 * int(count or 1) for bits, count in types] == sizes


@pytest.mark.nvrtc
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8", "uint32", "bool"])
def test_nvrtc_takes_the_expression_of_every_op(build, dtype):  # noqa: F811
    """They are written as C, and CUDA's overloads can make one ambiguous."""
    dtype = np.dtype(dtype)
    names = {"x": "x[0]", "y": "x[1]", "z": "x[2]", "f": "f" * (dtype == np.float32)}
    texts = [
        text.format(**names)
        for op in OPS.values()
        if isinstance(op, Elementwise)
        for text in (op.c_expression([dtype] * 2, dtype), op.c_fails)
        if text is not None
    ]
    body = "".join(f"out[{n}] = {text};\n" for n, text in enumerate(texts))
    kernel = f'extern "C" __global__ void f({c_type(dtype)}* x, double* out) {{\n{body}}}'
    assert len(texts) > 25
    build(listing.prelude() + kernel, "sm_90", *OPTIONS)


@pytest.mark.nvrtc
def test_nvrtc_builds_a_hand_written_kernel_with_its_gate(build):  # noqa: F811
    plain = hand_written("updates.cu", "adam", np.dtype(np.float32))
    ptx, log = build(plain.with_gate.source, "sm_90")
    spilled, registers = resources(log, "adam")
    assert not spilled and registers * plain.most_threads <= 65536
    declared = re.search(r"\.entry adam\((.*?)\)", ptx, re.DOTALL)[1]
    assert declared.count(".param") == len(plain.with_gate.parameters) == len(plain.parameters) + 1
