"""The array API standard, as array-api-strict states it, and code that is written for it."""

import inspect
import os
import subprocess
import sys

import array_api_strict as strict
import numpy as np
import pytest

import tensorad as ta

NOT_IN_THE_STANDARD = {"ArrayAPIStrictFlags", "Device", "__version__"}
LATER_THAN_2024 = {"broadcast_shapes", "isin", "eig", "eigvals"}


def standard_names():
    for theirs, ours in ((strict, ta), (strict.linalg, ta.linalg), (strict.fft, ta.fft)):
        for name in theirs.__all__:
            if name not in NOT_IN_THE_STANDARD | LATER_THAN_2024 and "array_api_strict" not in name:
                yield pytest.param(getattr(theirs, name), ours, name, id=f"{ours.__name__}.{name}")


@pytest.mark.parametrize(("model", "module", "name"), list(standard_names()))
def test_every_name_takes_the_standards_arguments(model, module, name):
    ours = getattr(module, name)
    if inspect.isfunction(model):
        parameters = inspect.signature(model).parameters.values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)]
        either = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        keywords = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
        inspect.signature(ours).bind(*positional, *either, **keywords)
        inspect.signature(ours).bind(*positional, **dict.fromkeys(either), **keywords)


def test_a_tensor_has_the_standards_attributes():
    kind = type(strict.asarray(1))
    names = {name for name in vars(kind) if not name.startswith("_") or name.endswith("__")}
    assert [
        n
        for n in names - {"__buffer__", "__release_buffer__", "__dict__", "__annotations__"}
        if not hasattr(ta.Tensor, n)
    ] == []
    x = ta.ones(2)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2024.12") is ta
    assert x.to_device(x.device) is x
    with pytest.raises(ValueError, match=r"2099\.12"):
        x.__array_namespace__(api_version="2099.12")


def test_dtype_functions_and_inspection():
    x = ta.ones(2, ta.float32)
    assert ta.result_type(x, ta.int64) == np.result_type(x, np.int64) == np.float64
    assert (ta.can_cast(x, ta.float64), ta.can_cast(ta.float64, ta.float32)) == (True, False)
    assert (ta.finfo(x).eps, ta.iinfo(ta.int8).max) == (2**-23, 127)
    assert ta.isdtype(x.dtype, ("integral", "real floating"))
    info = ta.__array_namespace_info__()
    assert info.capabilities().keys() == strict.__array_namespace_info__().capabilities().keys()
    assert (info.default_device(), info.devices()[0]) == ("cpu", "cpu")
    assert info.default_dtypes()["real floating"] == ta.zeros(1).dtype
    assert set(info.dtypes(kind="complex floating")) == {"complex64", "complex128"}


FOREIGN_CODE = """
import numpy as np, sklearn, tensorad as ta
from scipy import integrate, special, stats
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import MinMaxScaler

X = np.random.default_rng(0).normal(size=(30, 4))
y = (X[:, 0] > 0).astype(int)
moments = stats.zscore, stats.skew, stats.variation
for f in (*moments, integrate.trapezoid, special.softmax, special.logsumexp):
    ours = f(ta.tensor(X))
    assert isinstance(ours, ta.Tensor), f
    np.testing.assert_allclose(ours.numpy(), f(X), 1e-9)

d = np.cos(X)
for g in (*moments, integrate.trapezoid, special.softmax):
    f = lambda x: (g(x) ** 3).sum()
    slope = (f(X + 1e-6 * d) - f(X - 1e-6 * d)) / 2e-6
    np.testing.assert_allclose(np.vdot(ta.grad(f)(X).numpy(), d), slope, 1e-6)

sklearn.set_config(array_api_dispatch=True)
for f in (
    lambda X, y: PCA(2, svd_solver="full").fit_transform(X),
    lambda X, y: LinearDiscriminantAnalysis().fit(X, y).predict_proba(X),
    lambda X, y: Ridge(solver="svd").fit(X, X[:, 1] ** 2).predict(X),
    lambda X, y: MinMaxScaler().fit_transform(X),
):
    ours = f(ta.tensor(X), ta.tensor(y))
    assert isinstance(ours, ta.Tensor)
    np.testing.assert_allclose(ours.numpy(), f(X, y), 1e-8, 1e-12)
assert np.isclose(r2_score(ta.tensor(X[:, 0]), ta.tensor(X[:, 1])), r2_score(X[:, 0], X[:, 1]))
"""


def test_scipy_and_scikit_learn_take_tensors():
    """They read SCIPY_ARRAY_API when first imported, so this needs a process of its own."""
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    done = subprocess.run(
        [sys.executable, "-c", FOREIGN_CODE], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
