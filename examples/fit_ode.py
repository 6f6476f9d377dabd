"""Learn predator-prey dynamics from noisy counts, by differentiating through `odeint`.

First the four Lotka-Volterra rates and the starting populations are fitted. Then a neural ODE,
which is told nothing of the equations, learns from the same data. Both forecast past the data's
end. The reference is SciPy's solution with the true rates, from which the data are made.
"""

import command_line
import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import minimize
from tqdm import trange

import tensorad as ta
from tensorad import nn, optim
from tensorad.integrate import odeint

RATES = {"birth": 1.5, "predation": 1.0, "growth": 0.8, "death": 2.0}
START, NOISE = [1.0, 1.0], 0.05  # the noise is a share of each count
TIMES, OBSERVED = np.arange(151) / 10, 101
WINDOW = 11  # observations that the neural ODE follows at a time


def lotka_volterra(y, t, rates):
    (prey, predators), (birth, predation, growth, death) = y, rates
    return [(birth - predation * predators) * prey, (growth * prey - death) * predators]


def fit_rates(counts):
    """Return the rates, their standard errors and the fitted populations."""

    def misfit(logs, count):
        fitted = odeint(lotka_volterra, ta.exp(logs[4:]), TIMES[:count], args=(ta.exp(logs[:4]),))
        return (ta.log(fitted / counts[:count]) ** 2).sum() / (2 * NOISE**2)

    objective, logs = ta.scipy_objective(misfit), np.zeros(6)
    for count in (20, 40, OBSERVED):  # a fit to all the cycles at once can lock on the wrong phase
        logs = minimize(objective, logs, args=(count,), method="L-BFGS-B", jac=True).x
    errors = np.sqrt(np.diag(np.linalg.inv(ta.hessian(misfit)(logs, OBSERVED).numpy())))
    rates, start = np.split(np.exp(logs), [4])
    return rates, rates * errors[:4], odeint(lotka_volterra, start, TIMES, args=(rates,)).numpy()


def fit_network(counts, steps):
    """Return the populations that a neural ODE gives. It learns from all short windows at once."""
    field = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    logs = ta.tensor(np.log(counts), dtype=ta.float32)
    rows = np.arange(WINDOW)[:, None] + np.arange(0, OBSERVED - WINDOW + 1, WINDOW // 2)
    states = nn.Parameter(logs[rows[0]])  # where each window begins, which noise hides
    opt = optim.Adam([*field.parameters(), states], lr=0.03)
    schedule = optim.lr_scheduler.CosineAnnealingLR(opt, steps)

    @ta.compile
    def step():
        opt.zero_grad()
        paths = odeint(lambda y, t: field(y), states, TIMES[:WINDOW], rtol=1e-4, atol=1e-4)
        loss = ((paths - logs[rows]) ** 2).mean()
        loss.backward()
        opt.step()
        schedule.step()
        return loss

    for _ in (bar := trange(steps, desc=f"neural ODE on {ta.current_device()}")):
        bar.set_postfix(loss=f"{step():.4f}", refresh=False)
    print(f"steps: {step.stats.recordings} recorded, {step.stats.replays} replayed")
    with ta.no_grad():  # it goes on from the last window
        begun = rows[0, -1]
        forecast = odeint(lambda y, t: field(y), states[-1], TIMES[begun:])
    return np.vstack([np.full((begun, 2), np.nan), np.exp(forecast.numpy())])


def plot(counts, true, fits, path):
    figure = Figure(figsize=(8, 5), layout="constrained")
    for at, axes in enumerate(figure.subplots(2, sharex=True)):
        axes.plot(TIMES, true[:, at], color="lightgrey", linewidth=4, label="true")
        axes.plot(TIMES[:OBSERVED], counts[:, at], "k.", markersize=3, label="counted")
        for name, populations in fits.items():
            axes.plot(TIMES, populations[:, at], linewidth=1, label=name)
        axes.set(ylabel=("prey", "predators")[at])
    axes.set(xlabel="time")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=120)


def main():
    args = command_line.parser(__doc__, "fit_ode.png", "300 steps in place of 3,000").parse_args()
    true = solve_ivp(
        lambda t, y: lotka_volterra(y, t, RATES.values()), TIMES[[0, -1]], START,
        t_eval=TIMES, rtol=1e-10, atol=1e-10,
    ).y.T  # fmt: skip
    noise = np.random.default_rng(args.seed).normal(0, NOISE, (OBSERVED, 2))
    counts = true[:OBSERVED] * np.exp(noise)
    ta.random.seed(args.seed)
    with args.device:
        rates, errors, fitted = fit_rates(counts)
        fits = {
            "fitted rates": fitted,
            "neural ODE": fit_network(counts, 300 if args.quick else 3000),
        }
    plot(counts, true, fits, args.plot)
    print(f"plot: {args.plot}")
    for (name, rate), found, error in zip(RATES.items(), rates, errors):
        print(f"{name:9} {found:.3f} +- {error:.3f} (true: {rate})")
    for name, populations in fits.items():
        error = np.linalg.norm((populations - true)[OBSERVED:]) / np.linalg.norm(true[OBSERVED:])
        print(f"forecast error, {name}: {error:.1%}")


if __name__ == "__main__":
    main()
