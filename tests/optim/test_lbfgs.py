"""L-BFGS tries PyTorch's points, survives bad ones, and takes a compiled closure."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorad as ta
from tensorad import nn, optim
from tests.compiler.support import counts
from tests.optim.test_optimizer import contents
from tests.tools import installed_torch

WOLFE = {"line_search_fn": "strong_wolfe"}


def rosenbrock(a, b):
    return (10 * (b - a[:2] ** 2) ** 2).sum() + ((1 - a) ** 2).sum()


def ripples(a, b):
    """It has many minima and kinks, so the search has to zoom."""
    return (abs(a - 0.3) ** 1.2).sum() + (((b * b - 4) * b) ** 2 + b).sum()


def plain(a, b):
    """It is nearly flat, so the search has to lengthen its step."""
    return (((a - 300) ** 2 + 1) ** 0.5).sum() + (1e-3 * b * b).sum()


class Problem:
    def __init__(self, loss=rosenbrock, library=ta, **options):
        starts = np.array([-1.2, 0.5, 2.0]), np.array([1.0, -0.7]), np.array(3.0)
        self.params = [library.tensor(start, requires_grad=True) for start in starts]
        self.loss, self.opt = loss, library.optim.LBFGS(self.params, **options)

    def closure(self):
        self.opt.zero_grad()
        loss = self.loss(*self.params[:2])  # the last one gets no gradient
        loss.backward()
        return loss

    def position(self):
        return np.hstack([param.tolist() for param in self.params])

    def trials(self, steps, closure=None):
        """Return each point at which the closure is called, and each at which a step ends."""
        points = []

        def watched():
            points.append(self.position())
            return (closure or self.closure)()

        for _ in range(steps):
            self.opt.step(watched)
            points.append(self.position())
        return points


@pytest.mark.parametrize("loss", [rosenbrock, ripples, plain])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 4},
        {"lr": 0.3, "max_iter": 6, "max_eval": 3, "history_size": 2},
        {**WOLFE, "max_iter": 4, "max_eval": 30},
        {**WOLFE, "max_iter": 3, "lr": 40, "max_eval": 30, "history_size": 3},
        {**WOLFE, "max_iter": 2, "lr": 1e-3, "max_eval": 3},
        {**WOLFE, "max_iter": 1},
        {**WOLFE, "tolerance_change": 0.05},
        {**WOLFE, "tolerance_grad": 1.5},
    ],
    ids=str,
)
def test_every_trial_is_pytorchs(loss, options):
    ours, theirs = Problem(loss, **options), Problem(loss, installed_torch(), **options)
    assert_allclose(ours.trials(3), theirs.trials(3), 1e-6, 1e-9, equal_nan=False)
    for key in ("n_iter", "func_evals"):
        assert ours.opt.state[ours.params[0]][key] == theirs.opt.state[theirs.params[0]][key]


def test_pytorchs_state_loads():
    ours, theirs = Problem(), Problem(rosenbrock, installed_torch(), max_iter=4, **WOLFE)
    theirs.trials(1)
    ours.opt.load_state_dict(theirs.opt.state_dict())
    for param, value in zip(ours.params, theirs.params):
        param.data = value.detach().numpy()
    assert_allclose(ours.trials(1), theirs.trials(1), 1e-9)


def test_a_compiled_closure_is_recorded_once(device):
    problem = Problem(max_iter=4, **WOLFE)
    closure = ta.compile(problem.closure, backend="replay")
    trials = problem.trials(2, closure)
    with ta.device("cpu"):
        assert_allclose(trials, Problem(max_iter=4, **WOLFE).trials(2), 1e-9)
    assert counts(closure) == (1, len(trials) - 3, 0)


def test_a_compiled_step_runs_eagerly_and_once():
    problem, twin = Problem(max_iter=3), Problem(max_iter=3)
    step = ta.compile(lambda unused: problem.opt.step(problem.closure))
    with pytest.warns(ta.CompileWarning, match="only the closure"):
        losses = [step(0.5).item() for _ in range(3)]
    assert losses == [twin.opt.step(twin.closure).item() for _ in range(3)]
    assert contents(problem.opt.state_dict()) == contents(twin.opt.state_dict())


@pytest.mark.parametrize("options", [{"lr": 0.1}, WOLFE])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_closure_that_raises_changes_nothing(options, error):
    problem = Problem(max_iter=4, **options)
    problem.trials(1)
    before, calls = contents(problem.params, problem.opt.state_dict()), iter(range(9))

    def closure():
        if next(calls) == 3:
            raise error
        return problem.closure()

    with pytest.raises(error):
        problem.opt.step(closure)
    assert contents(problem.params, problem.opt.state_dict()) == before


@pytest.mark.parametrize("max_iter", [1, 20])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, "gradient"])
def test_the_search_backs_away_from_what_is_not_finite(bad, max_iter):
    w = ta.tensor([0.004], requires_grad=True)
    opt, outside = optim.LBFGS([w], max_iter=max_iter, **WOLFE), []

    def closure():
        x = w.item()
        if x <= 0:
            outside.append(x)
            w.grad = [np.nan if bad == "gradient" else 1.0]
            return -1e9 if bad == "gradient" else bad
        w.grad = [1000 - 1 / x]
        return 1000 * x - np.log(x)

    first = opt.step(closure)
    assert outside and w.item() > 0 and closure() < first
    opt.step(closure)
    assert max_iter == 1 or w.item() == pytest.approx(0.001, rel=1e-3)


def test_a_search_that_finds_nothing_finite_stays_where_it_is():
    problem = Problem(tolerance_change=0, **WOLFE)
    start, losses = problem.position().tolist(), iter([1.0])
    problem.opt.step(lambda: (problem.closure(), next(losses, np.nan))[1])
    assert problem.position().tolist() == start
    assert np.isnan(problem.opt.step(lambda: problem.closure() * np.nan).item())
    assert problem.position().tolist() == start


def by_state_dict(problem):
    twin = Problem()
    twin.opt.load_state_dict(problem.opt.state_dict())
    for param, value in zip(twin.params, problem.params):
        param.data = value
    return twin


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), by_state_dict]
)
def test_a_clone_goes_on_bit_for_bit(clone):
    problem = Problem(max_iter=3, **WOLFE)
    problem.trials(1)
    np.testing.assert_array_equal(clone(problem).trials(2), problem.trials(2))


def test_a_failed_load_lists_every_fault_and_changes_nothing():
    problem = Problem(max_iter=3, **WOLFE)
    problem.trials(1)
    saved, before = problem.opt.state_dict(), contents(problem.opt.state_dict())
    state = saved["state"][0]
    state.update(d=np.ones(2), extra=state.pop("t"), ro=[])
    with pytest.raises(ValueError, match=r"(?s)t is missing.*extra is un.*d has shape.*length"):
        problem.opt.load_state_dict(saved)
    assert contents(problem.opt.state_dict()) == before


def test_a_least_squares_fit_survives_module_to(device):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(9, 3)), rng.normal(size=(9, 1))
    with ta.device("cpu"):
        model = nn.Linear(3, 1, bias=False)
    opt = optim.LBFGS(model.parameters(), max_iter=3, tolerance_change=0, **WOLFE)

    def closure():
        opt.zero_grad()
        (loss := ((model(x) - y) ** 2).sum()).backward()
        return loss

    for _ in range(4):
        opt.step(closure)
        model.to(device, ta.float64)
    assert_allclose(model.weight.numpy().T, np.linalg.lstsq(x, y)[0], 1e-5)


def test_the_history_is_freed_with_the_optimizer():
    problem = Problem(max_iter=2)
    problem.trials(1)
    vector = weakref.ref(problem.opt.state[problem.params[0]]["d"])
    gc.disable()
    try:
        del problem
        assert vector() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options",
    [{"line_search_fn": "armijo"}, {"history_size": 0}, {"max_iter": -1}, {"tolerance_grad": -1}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"LBFGS: {next(iter(options))}"):
        Problem(**options)


def test_bad_groups_and_closures():
    problem = Problem()
    with pytest.raises(ValueError, match="second parameter group"):
        problem.opt.add_param_group({"params": ta.ones(1)})
    with pytest.raises(TypeError, match="expected the loss"):
        problem.opt.step(lambda: None)
