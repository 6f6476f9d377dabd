"""Matrix products through cuBLAS. Small integers make every sum exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorad as ta
from tensorad._backend import cublas
from tests.cuda.standin import blas

emulated = pytest.mark.emulated

# Two shapes, the views to take of them, and how many operands must be copied for cuBLAS.
CASES = {
    "plain": ((5, 7), (7, 3), lambda a, b: (a, b), 0),
    "transposed": ((7, 5), (3, 7), lambda a, b: (a.T, b.T), 0),
    "sliced": ((10, 9), (6, 9), lambda a, b: (a[::2, 1:8], b[1::2, 2:].T), 0),
    "a row and a column": ((4, 6), (12, 4), lambda a, b: (a[1:2, ::-1][:, ::-1], b[::2, 1:2]), 0),
    "a strided row": ((6, 4), (6, 3), lambda a, b: (a.T[2:3], b), 0),
    "outer": ((5, 4), (4, 3), lambda a, b: (a[:, 1:2], b[2:3]), 0),
    "scalars": ((1, 1), (1, 1), lambda a, b: (a, b), 0),
    "reversed": ((5, 7), (7, 6), lambda a, b: (a[::-1], b[:, ::2]), 2),
    "stacks": ((2, 3, 4, 5), (2, 3, 6, 5), lambda a, b: (a, b.mT), 0),
    "one for all": ((4, 5), (3, 5, 2), lambda a, b: (a, b), 0),
    "heads": ((4, 3, 5), (5, 3, 2), lambda a, b: (a.swapaxes(0, 1), b.swapaxes(0, 1)), 0),
    "crossed stacks": ((2, 1, 4, 5), (3, 5, 2), lambda a, b: (a, b), 2),
    "a reversed stack": ((3, 4, 5), (3, 5, 2), lambda a, b: (a[::-1], b), 1),
    "no rows": ((0, 4), (4, 3), lambda a, b: (a, b), 0),
    "no matrices": ((0, 2, 4), (0, 4, 3), lambda a, b: (a, b), 0),
    "no terms": ((2, 3, 0), (2, 0, 4), lambda a, b: (a, b), 0),
}


def operands(name, dtype, seed=0):
    rng = np.random.default_rng(seed)
    imaginary = 1j if np.dtype(dtype).kind == "c" else 0
    return [
        (rng.integers(-4, 5, shape) + imaginary * rng.integers(-4, 5, shape)).astype(dtype)
        for shape in CASES[name][:2]
    ]


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "complex64", "complex128", "int32"]
)
def test_eager_and_compiled_products_are_numpys(cuda_backend, dtype):
    views = [case[2] for case in CASES.values()]

    def products(pairs):
        return [a @ b for a, b in [view(*pair) for view, pair in zip(views, pairs)]]

    compiled = ta.compile(products, "native")
    for seed, function in enumerate([products, compiled, compiled, compiled]):
        pairs = [operands(name, dtype, seed) for name in CASES]
        results = function([[ta.tensor(x, device="cuda") for x in pair] for pair in pairs])
        for name, result, expected in zip(CASES, results, products(pairs), strict=True):
            assert_array_equal(result.numpy(), expected, name, strict=True)


@emulated
@pytest.mark.parametrize("name", CASES)
def test_strides_are_absorbed_in_one_call(emulated_cuda, name):
    _, _, view, copies = CASES[name]
    a, b = view(*[ta.tensor(x, device="cuda") for x in operands(name, "f")])
    emulated_cuda.calls.clear()
    product = a @ b
    assert emulated_cuda.calls["cublas"] == bool(a.size and b.size)
    assert emulated_cuda.calls["cupy"] == copies + bool(product.size and not a.size)


def test_tf32_is_used_only_while_it_is_allowed(cuda_backend, monkeypatch):
    monkeypatch.setattr(cublas, "allows_tf32", cublas.allows_tf32)  # to have it restored
    fine = 1 + 2.0**-15
    a, identity = (ta.tensor(np.eye(256, dtype="f") * k, device="cuda") for k in (fine, 1))
    compiled = ta.compile(ta.matmul, "native")
    assert ta.cuda.allow_tf32(False) is False
    for allowed in [False, False, False, True, True, False]:
        ta.cuda.allow_tf32(allowed)
        for function in (ta.matmul, compiled):
            assert function(a, identity)[0, 0].item() == (1 if allowed else fine)
        assert (a.astype("d") @ identity.astype("d"))[0, 0].item() == fine
    assert compiled.stats.recordings == 1
    with pytest.raises(TypeError, match="allow_tf32: got 'no', expected True or False"):
        ta.cuda.allow_tf32("no")


@emulated
def test_a_missing_library_has_its_own_message(emulated_cuda, monkeypatch):
    def load():
        raise OSError("libcublas.so.13: cannot open shared object file")

    monkeypatch.setattr(cublas, "load_library", load)
    with pytest.raises(ta.DeviceError, match=r"takes cuBLAS \(libcublas.so.13.*To install it"):
        ta.device("cuda")


@emulated
def test_a_bad_leading_dimension_is_an_error_with_the_status(emulated_cuda, monkeypatch):
    monkeypatch.setattr(cublas, "_form", lambda *_: (0, 1, 0))
    with pytest.raises(RuntimeError, match="cublasGemmEx failed with cuBLAS status 7"):
        ta.ones((2, 3), device="cuda") @ ta.ones((3, 2), device="cuda")


@emulated
def test_the_stand_in_is_column_major(emulated_cuda):
    library, handle = blas.new_library(), np.zeros(1, np.uint64)
    for name, types in cublas._PROTOTYPES.items():
        getattr(library, name).argtypes = types
    library.cublasCreate_v2(handle.ctypes.data)
    a, b = np.asfortranarray([[1.0, 2, 3], [4, 5, 6]]), np.asfortranarray([[1.0, 0, 2]])
    c, factors = np.ones((2, 1), order="F"), np.array([2.0, 10.0])
    alpha, beta = factors.ctypes.data, factors.ctypes.data + 8
    matrices = a.ctypes.data, 1, 2, b.ctypes.data, 1, 1, beta, c.ctypes.data, 1, 2
    assert library.cublasGemmEx(int(handle[0]), 0, 1, 2, 1, 3, alpha, *matrices, 70, -1) == 0
    assert_array_equal(c, 2 * a @ b.T + 10)
