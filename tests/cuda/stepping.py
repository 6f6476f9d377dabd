"""What the tests of the CUDA executor share."""

import tensorad as ta
from tensorad import nn, optim
from tests.compiler.support import assert_all_close, batches, state_of

WARM = 4  # calls, by which the optimizer has its state and the graph has been checked


def cost(machine, function, *args):
    """Return what one call asks of the device."""
    machine.calls.clear()
    machine.launches.clear()
    function(*args)
    return dict(machine.calls)


def warmed(function, *args):
    compiled = ta.compile(function, "native")
    for _ in range(WARM):
        compiled(*args)
    return compiled


def regression(dropout=0.0):
    """Return a seeded model, its optimizer, and a step that has no guard."""
    ta.random.seed(5)
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4), nn.Dropout(dropout)]
    model = nn.Sequential(*layers)
    opt = optim.Adam(model.parameters(), lr=0.01)

    def step(x, y):
        opt.zero_grad()
        loss = ((model(x) - y[:, None]) ** 2).mean()
        loss.backward()
        opt.step()
        return loss

    return model, opt, step


def assert_trains_as_eagerly(make, steps=8, between=lambda model, opt, number: None):
    outcomes = []
    for compiles in (False, True):
        model, opt, step = make()
        step, losses = ta.compile(step, "native") if compiles else step, []
        for number, batch in enumerate(batches(steps)):
            losses.append(step(*map(ta.tensor, batch)))  # each must outlast the later calls
            between(model, opt, number)
        outcomes.append([*[loss.numpy() for loss in losses], *state_of(model, opt)])
    assert_all_close(*outcomes)
    assert step.stats.replays >= steps - 2
