"""The scientific examples in their quick modes, and the references that they measure against."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import tensorad as ta

NAMES = ["burgers_pinn", "fit_ode", "heat_inverse", "hmc", "newton_sparse"]


@pytest.fixture
def quick(run):
    """Give a function that runs an example, and returns one that finds numbers in its output."""

    def quick(name):
        printed = run(name, "--quick").out
        assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return lambda pattern: np.array(re.findall(pattern, printed), float).squeeze()

    return quick


def test_the_network_finds_the_shock(quick):
    found = quick("burgers_pinn")
    assert found(r"error: (.*)") < 0.2  # the initial state, left as it is, is 0.59 off
    assert found(r"(\d+) recorded") == 1


def test_cole_hopf_agrees_with_a_spectral_solver(example):
    burgers, n = example("burgers_pinn"), 512
    x, k = np.linspace(-1, 1, n, endpoint=False), np.pi * np.arange(n // 2 + 1)

    def rates(t, u):
        flux = -0.5j * k * np.fft.rfft(u * u) - burgers.VISCOSITY * k**2 * np.fft.rfft(u)
        return np.fft.irfft(flux)

    expected = solve_ivp(rates, (0, 0.3), -np.sin(np.pi * x), rtol=1e-9, atol=1e-9).y[:, -1]
    assert_allclose(burgers.cole_hopf(x, np.full(n, 0.3)), expected, atol=1e-6)
    # The steepest slope of this benchmark is known to be -152.005, at pi t = 1.6037.
    slope = burgers.cole_hopf(np.array(1e-7), np.array(1.6037 / np.pi)) / 1e-7
    assert slope == pytest.approx(-152.005, abs=1e-3)


def test_the_rates_are_recovered_and_both_models_forecast(quick):
    found = quick("fit_ode")
    rates, errors, true = found(r"(\S+) \+- (\S+) \(true: (.*)\)").T
    assert (
        len(rates) == 4 and (errors < 0.02 * true).all() and (abs(rates - true) < 3 * errors).all()
    )
    assert (found(r"forecast error, .*: (.*)%") < [5, 20]).all()  # the mean is 50% off
    assert found(r"(\d+) recorded") == 1


def test_the_conductivity_is_recovered(quick):
    found = quick("heat_inverse")
    assert found(r"log k: (.*)%") < 20
    assert found(r"(\d+) recorded") == 1


def test_the_heat_solver_is_numpy_but_for_its_import(example):
    heat = example("heat_inverse")
    source = Path(heat.__file__).read_text().replace("import tensorad.numpy as", "import numpy as")
    exec(source.replace("@ta.checkpoint", "#"), plain := {"__name__": "plain"})
    x, direction = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 144))
    measured = plain["photograph"](plain["true_conductivity"](12))
    assert type(measured) is np.ndarray

    value, gradient = ta.value_and_grad(heat.misfit)(x, measured, 12)
    below, at, above = (plain["misfit"](x + h * direction, measured, 12) for h in (-1e-5, 0, 1e-5))
    assert value.item() == pytest.approx(at, rel=1e-12)
    assert gradient.numpy() @ direction == pytest.approx((above - below) / 2e-5, rel=1e-7)


def test_the_sampler_agrees_with_importance_sampling(quick):
    found = quick("hmc")
    assert found(r"(\S+) standard errors") < 4.5  # the largest of 62
    assert 50 < found(r"(\d+)% accepted") < 95
    assert found(r"at worst: (\d+), or \d+ a second") > 100
    assert found(r"(\d+) recorded") == 1


def test_the_effective_size_of_an_autoregression(example):
    noise = np.random.default_rng(0).normal(size=100_000)
    chains = np.column_stack([lfilter([1], [1, -r], noise) for r in (0, 0.5, 0.9)])
    expected = [len(noise) * (1 - r) / (1 + r) for r in (0, 0.5, 0.9)]
    assert_allclose(example("hmc").effective_size(chains), expected, rtol=0.1)


def test_newton_converges_quadratically_and_finds_the_published_fold(quick):
    found = quick("newton_sparse")
    assert found(r"extrapolated: (.*)") == pytest.approx(6.808124423, abs=1e-4)
    coarse, fine = found(r"off by (.*)")
    assert coarse / fine == pytest.approx(4, rel=0.05)
    steps = found(r" (\d\.\de-\d+)(?= |\n)")
    assert len(steps) > 3 and (steps[1:] < steps[:-1] ** 2).all()


def test_bratu_has_no_solution_past_the_fold(example, monkeypatch):
    monkeypatch.setattr("sys.argv", ["newton_sparse", "--quick", "--lam=7", "--device=cpu"])
    with pytest.raises(SystemExit, match="no solution"):
        example("newton_sparse").main()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--device=gpu", "no device called 'gpu'"),
        ("--seed=-1", "--seed"),
        ("--plot=nowhere/a.png", "no folder nowhere"),
        ("--plot=a.txt", "must end in .png"),
    ],
)
def test_bad_options(name, option, complaint, run):
    assert complaint in run(name, option, status=2).err


def test_each_runs_on_the_device_that_it_is_given(device, example, monkeypatch):
    burgers, ode, heat, hmc, newton = map(example, NAMES)
    model = burgers.Solution(depth=1, width=2)
    assert burgers.residual(model, ta.zeros(1), ta.zeros(1)).device == device
    assert heat.misfit(ta.zeros(144), np.zeros((16, 12, 12)), 12).device == device
    monkeypatch.setattr(hmc, "WARM_UP", 1)
    monkeypatch.setattr(hmc, "LEAPS", 1)
    assert hmc.sample(ta.eye(2), ta.ones(2), 1)[0].shape == (1, 2)
    assert newton.newton(newton.bratu)(np.zeros((1, 1)), 16 / np.e**0.5 / 2)[0] == pytest.approx(
        0.5
    )
    assert np.isfinite(ode.fit_network(np.ones((ode.OBSERVED, 2)), 1)[-1]).all()
