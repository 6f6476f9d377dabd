import pytest

from tests.integrate.systems import SOLVERS


@pytest.fixture(params=SOLVERS)
def solve(request):
    """Give each way of solving in turn, set to an accuracy of about 1e-6."""
    return SOLVERS[request.param]


@pytest.fixture(params=["compiled", "stepwise"])
def adaptive(request):
    return SOLVERS[request.param]
