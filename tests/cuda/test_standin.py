"""The stand-in is no kinder than CuPy, and offers nothing that the installed CuPy lacks."""

import ast
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorad._core.op import OPS
from tests.cuda import standin
from tests.cuda.standin.ufuncs import UFUNCS
from tests.tools import installed_cupy

emulated = pytest.mark.emulated


@pytest.fixture
def cupy(cuda_backend):
    """The stand-in, or the real thing: with a GPU, these tests check the stand-in's claims."""
    return sys.modules["cupy"]


@pytest.fixture
def fake(emulated_cuda):
    return sys.modules["cupy"]


def parameter_names(function):
    """Return the names, in order, from the signature or else from the one Cython documents."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        declared = re.match(r"[\w.]+\((.*)\)", function.__doc__.strip())[1]
        names = [text.partition("=")[0].split()[-1] for text in declared.split(",") if text]
    else:
        names = [p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY]
    return [name.lstrip("*") for name in names if name != "self"]


def compare(ours, theirs, path):
    """Yield the path of each name beneath `ours`, having checked it against `theirs`."""
    for name, member in vars(ours).items():
        is_protocol = name.startswith("__") and inspect.isfunction(member)
        if (name.startswith("_") and not is_protocol) or name in ("__init__", "__del__"):
            continue
        where = f"{path}.{name}"
        assert hasattr(theirs, name), where
        real = getattr(theirs, name)
        yield where
        if isinstance(member, ModuleType | type):
            yield from compare(member, real, where)
        if inspect.isfunction(member) and not is_protocol:
            assert_arguments_exist(member, parameter_names(real), where)
        elif isinstance(member, type) and not issubclass(member, Exception):
            if documented := re.match(r"\w+\((.*)\)", real.__doc__.strip()):
                names = [text.partition("=")[0].split()[-1] for text in documented[1].split(",")]
            else:
                names = parameter_names(real.__init__)
            assert_arguments_exist(member, names, where)


def assert_arguments_exist(function, real_names, where):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == real_names[: len(positional)], where
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} <= set(real_names), where


@pytest.mark.nvrtc
def test_every_name_and_argument_exists_in_the_real_cupy():
    checked = set(compare(standin.new_cupy(), installed_cupy(), "cupy"))
    assert checked >= {"cupy.cuda.Stream.begin_capture", "cupy.cuda.Graph.launch"}
    assert checked >= {"cupy.copyto", "cupy.ndarray.__add__", "cupy.cuda.MemoryPool.malloc"}


@pytest.mark.nvrtc
def test_every_name_exists_in_the_real_cupyx():
    """Its SciPy modules cannot be imported without cuBLAS, so their source is read instead."""
    site = Path(installed_cupy().__file__).parents[1]
    for name, module in standin.new_cupyx().items():
        source = ast.parse(site.joinpath(*name.split("."), "__init__.py").read_text())
        real = {
            node.asname or node.name for node in ast.walk(source) if isinstance(node, ast.alias)
        }
        ours = {n for n, member in vars(module).items() if callable(member) and n[0] != "_"}
        assert ours <= real, name


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", ["errstate", "sum"])
def test_the_comparison_notices_a_name_or_an_argument_too_many(name):
    ours = standin.new_cupy()
    setattr(ours, name, lambda a, *, where=None: None)
    with pytest.raises(AssertionError, match=f"cupy.{name}"):
        list(compare(ours, installed_cupy(), "cupy"))


@pytest.mark.nvrtc
def test_the_ufuncs_take_what_the_real_ones_take():
    real = installed_cupy()
    for name, ours in UFUNCS.items():
        theirs = getattr(real, name)
        assert ours.nin == theirs.nin, name
        if ours._takes_complex:
            assert any(loop.startswith("F") for loop in theirs.types), name
    # Keywords are checked before the device is looked for, so a GPU is not needed.
    with pytest.raises(TypeError, match=r"Wrong arguments \{'where': True\}"):
        real.add(1, 2, out=None, casting="same_kind", where=True)


def test_every_ufunc_that_an_op_calls_is_there():
    called = {name for name, op in OPS.items() if getattr(op, "_ufunc", None) is not None}
    assert "add" in called and called <= set(UFUNCS)


REFUSALS = {
    "NumPy operand": (TypeError, lambda cupy, x: cupy.add(x, np.ones(3))),
    "NumPy operand on the left": (TypeError, lambda cupy, x: np.ones(3) * x),
    "list operand": (TypeError, lambda cupy, x: cupy.add(x, [1, 2, 3])),
    "NumPy out": (TypeError, lambda cupy, x: cupy.add(x, x, out=np.ones(3))),
    "lossy out": (TypeError, lambda cupy, x: cupy.add(x, x, out=cupy.arange(3))),
    "ufunc where": (TypeError, lambda cupy, x: cupy.add(x, x, out=x, where=x > 0)),
    "ufunc order": (TypeError, lambda cupy, x: cupy.add(x, x, order="C")),
    "complex logic": (TypeError, lambda cupy, x: cupy.logical_not(x * 1j)),
    "reduction initial": (TypeError, lambda cupy, x: cupy.max(x, initial=0)),
    "reduction out": (ValueError, lambda cupy, x: cupy.sum(x, out=cupy.empty(2))),
    "maximum.reduce": (NotImplementedError, lambda cupy, x: cupy.maximum.reduce(x)),
    "add.at on int8": (TypeError, lambda cupy, x: cupy.add.at(x.astype("b"), [0], 1)),
    "add.at on complex": (TypeError, lambda cupy, x: cupy.add.at(x * 1j, [0], 1)),
    "asarray": (TypeError, lambda cupy, x: np.asarray(x)),
    "copyto from the host": (ValueError, lambda cupy, x: cupy.copyto(x, np.ones(3))),
    "set of another dtype": (TypeError, lambda cupy, x: x.set(np.ones(3, np.float32))),
    "as an integer": (TypeError, lambda cupy, x: range(x.argmax())),
    "errstate": (AttributeError, lambda cupy, x: cupy.errstate),
    "flags.writeable": (AttributeError, lambda cupy, x: x.flags.writeable),
    "unstable sort": (ValueError, lambda cupy, x: cupy.argsort(x, kind="quicksort")),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(cupy, name):
    error, call = REFUSALS[name]
    x = cupy.asarray([1.0, 2.0, 3.0])
    with pytest.raises(error):
        call(cupy, x)


def test_silent_differences_from_numpy(cupy):
    x = cupy.asarray([10.0, 20.0, 30.0])
    assert x[cupy.asarray([3, -5])].tolist() == [10, 20]
    assert type(x.sum()) is type(x[0]) is cupy.ndarray
    assert (cupy.asarray(np.float32([1e-30])) * 1e-10).tolist() == [0]
    assert (cupy.asarray([1.0]) // 0.1).tolist() == [10]
    assert np.isnan((x % np.inf).get()).all()
    assert (cupy.asarray([2, 1, -1]) ** -1).tolist() == [0, 1, -1]
    counts = cupy.zeros(2, np.int64)
    cupy.add.at(counts, cupy.asarray([0, 0, 3]), cupy.asarray([0.75, 0.75, 2.0]))
    assert counts.tolist() == [0, 2]
    x.fill(-0.0)
    assert not np.signbit(x.get()).any()


@emulated
def test_the_last_of_several_writes_does_not_win(fake):
    x = fake.zeros((2, 2))
    x[fake.asarray([1, 1])] = fake.asarray([[1.0, 2.0], [3.0, 4.0]])
    assert x.tolist() == [[0, 0], [1, 2]]


@emulated
def test_fresh_and_recycled_memory_is_garbage(fake):
    with fake.cuda.using_allocator(fake.cuda.MemoryPool().malloc):
        assert np.isnan(fake.empty(3).get()).all()
        address = fake.zeros(3).data.ptr
        recycled = fake.empty(3)
    assert recycled.data.ptr == address and np.isnan(recycled.get()).all()


@emulated
def test_an_array_is_refused_on_another_device(fake):
    x = fake.zeros(3)
    with fake.cuda.Device(1):
        for call in (lambda: x + 1, x.sum, lambda: x[[0]], lambda: fake.matmul(x, x)):
            with pytest.raises(ValueError, match="on device 0, but the current device is 1"):
                call()


@emulated
def test_a_raw_kernel_takes_bytes_and_checks_nothing(fake):
    source = 'extern "C" __global__ void put(float* out, float value) { out[1] = value; }'
    put = fake.RawKernel(source, "put")

    def result(*values, grid=(1,), step=1):
        out = fake.zeros(3, np.float32)
        put(grid, (1,), (out[::step], *values))
        return out.get()

    assert_array_equal(result(np.float32(1.5)), [0, 1.5, 0])
    assert_array_equal(result(np.float32(1.5), grid=(0,)), [0, 1.5, 0])  # raised to one block
    assert_array_equal(result(np.float32(1.5), step=2), [0, 1.5, 0])  # strides are ignored
    assert result(0.1)[1] == np.array([0.1]).view(np.float32)[0]  # half of a double
    assert result()[1] != 0
    with pytest.raises(TypeError, match="Unsupported type"):
        result(np.ones(2, np.float32))
    with pytest.raises(RuntimeError, match="InvalidConfiguration"):
        result(np.float32(1.5), grid=(1, 65536))


def captured(cupy, work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


REFUSED_IN_CAPTURE = {
    "cuBLAS": (NotImplementedError, lambda cupy, x: cupy.matmul(x, x)),
    "cuSOLVER": (NotImplementedError, lambda cupy, x: cupy.linalg.cholesky(x)),
    "get": (RuntimeError, lambda cupy, x: x.get()),
    "item": (RuntimeError, lambda cupy, x: x[0, 0].item()),
    "bool": (RuntimeError, lambda cupy, x: bool(x[0, 0])),
    "set": (RuntimeError, lambda cupy, x: x.set(np.eye(2))),
    "upload": (RuntimeError, lambda cupy, x: cupy.asarray(np.ones(2))),
    "index by a list": (RuntimeError, lambda cupy, x: x[[0, 1]]),
    "mask": (RuntimeError, lambda cupy, x: x[x > 0]),
    "write through a mask": (RuntimeError, lambda cupy, x: x.__setitem__(x > 0, 0)),
    "nine parts": (RuntimeError, lambda cupy, x: cupy.concatenate([x] * 9)),
    "synchronize": (RuntimeError, lambda cupy, x: cupy.cuda.get_current_stream().synchronize()),
}


@pytest.mark.parametrize("name", REFUSED_IN_CAPTURE)
def test_refusals_during_capture(cupy, name):
    error, call = REFUSED_IN_CAPTURE[name]
    x = cupy.asarray(np.eye(2))
    call(cupy, x)
    with pytest.raises(error):
        captured(cupy, lambda: call(cupy, x))


def test_the_default_stream_cannot_be_captured(cupy):
    with pytest.raises(RuntimeError, match="default"):
        cupy.cuda.get_current_stream().begin_capture()


def test_a_graph_runs_only_when_launched_and_with_the_scalars_of_its_capture(cupy):
    x, total, rate, kept = cupy.asarray([1.0, 2.0]), cupy.zeros(2), np.array(3.0), []

    def work():
        kept.extend([cupy.asarray(rate), x.sum()])
        kept.append(kept[0] * kept[1])
        cupy.add(total, kept[2], out=total)

    graph = captured(cupy, work)
    assert total.tolist() == [0, 0]
    rate[...] = 100
    graph.launch()
    x.fill(5)
    graph.launch()
    assert total.tolist() == [3 * 3 + 3 * 10] * 2


@emulated
def test_a_graph_writes_to_memory_that_has_been_freed_and_lent_again(fake):
    with fake.cuda.using_allocator(fake.cuda.MemoryPool().malloc):
        x = fake.zeros(3)
        graph = captured(fake, lambda: x.fill(4))
        x = None
        other = fake.zeros(3)
        graph.launch()
    assert other.tolist() == [4, 4, 4]


@emulated
def test_each_stream_has_its_own_free_list(fake):
    pool = fake.cuda.MemoryPool()
    with fake.cuda.Stream():
        address = pool.malloc(8).ptr
        assert pool.malloc(8).ptr == address
    assert pool.malloc(8).ptr != address
