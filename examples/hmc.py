"""Sample a Bayesian logistic regression by Hamiltonian Monte Carlo.

The data are scikit-learn's 569 breast tumours, with 30 standardised features and an intercept, and
each weight has a standard normal prior. The leapfrog trajectory is a compiled Python loop, and a
Python `if` accepts its end. The reference is importance sampling from a Student-t fit at the mode,
in plain NumPy and SciPy.
"""

from time import perf_counter

import command_line
import numpy as np
from matplotlib.figure import Figure
from scipy import signal, special, stats
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import tensorad as ta

LEAPS, WARM_UP, TARGET_ACCEPTANCE = 25, 500, 0.8


def sample(x, y, draws):
    """Return the draws, the seconds that they took, and the share that was accepted."""

    def potential(w):
        logits = x @ w
        return (np.logaddexp(0, logits) - y * logits).sum() + w @ w / 2

    @ta.compile
    def trajectory(w, p, step):
        before = potential(w) + p @ p / 2
        for _ in range(LEAPS):
            p = p - step / 2 * ta.grad(potential)(w)
            w = w + step * p
            p = p - step / 2 * ta.grad(potential)(w)
        return w, np.exp(np.minimum(0, before - potential(w) - p @ p / 2))

    w, step, chain, accepted = ta.zeros(x.shape[1]), 0.02, [], 0
    for turn in range(-WARM_UP, draws):
        if turn == 0:
            start, accepted = perf_counter(), 0
        # A trajectory of fixed length can be a whole period of some direction, and stay put.
        jittered = step * ta.random.uniform(0.2, 1)
        proposal, chance = trajectory(w, ta.random.normal(size=w.shape), jittered)
        if ta.random.uniform() < chance:
            w, accepted = proposal, accepted + 1
        if turn < 0:
            step *= np.exp((chance.item() - TARGET_ACCEPTANCE) / (turn + WARM_UP + 10) ** 0.6)
        chain.append(w.numpy())
    seconds = perf_counter() - start
    print(
        f"trajectories: {trajectory.stats.recordings} recorded, {trajectory.stats.replays} replayed"
    )
    return np.array(chain[WARM_UP:]), seconds, accepted / draws


def effective_size(chain):
    """Return each column's effective sample size, by Geyer's initial monotone sequence.

    It is at most the chain's length: one that swings from side to side earns nothing by that.
    """
    n, centred = len(chain), chain - chain.mean(axis=0)
    covariances = signal.fftconvolve(centred, centred[::-1], axes=0)[n - 1 :]
    pairs = covariances[0 : n - 1 : 2] + covariances[1:n:2]
    time = 2 * np.minimum.accumulate(pairs.clip(0)).sum(axis=0) / covariances[0] - 1
    return n / time.clip(1)


def chain_moments(chain):
    """Return the means and variances, their standard errors, and their effective sample sizes."""
    terms = np.hstack([chain, (chain - chain.mean(axis=0)) ** 2])
    sizes = effective_size(terms)
    return terms.mean(axis=0), terms.std(axis=0) / np.sqrt(sizes), sizes


def reference_moments(x, y, draws, seed):
    """Return the means and variances by importance sampling, and their standard errors."""
    mode = LogisticRegression(fit_intercept=False, solver="newton-cholesky").fit(x, y).coef_[0]
    chances = special.expit(x @ mode)
    precision = (x.T * chances * (1 - chances)) @ x + np.eye(len(mode))
    fit = stats.multivariate_t(mode, np.linalg.inv(precision), df=30, seed=seed)
    w, signed = fit.rvs(draws), x.T * (2 * y - 1)
    likelihoods = [special.log_expit(part @ signed).sum(axis=1) for part in np.array_split(w, 100)]
    weights = special.softmax(np.concatenate(likelihoods) - (w**2).sum(axis=1) / 2 - fit.logpdf(w))
    terms = np.hstack([w, (w - weights @ w) ** 2])
    moments = weights @ terms
    return moments, np.sqrt(weights**2 @ (terms - moments) ** 2)


def plot(chain, reference, names, path):
    figure = Figure(figsize=(10, 6), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows, (means, variances) = np.arange(len(names)), np.split(reference, 2)
    left.errorbar(chain.mean(axis=0), rows - 0.15, xerr=chain.std(axis=0), fmt=".", label="HMC")
    left.errorbar(means, rows + 0.15, xerr=np.sqrt(variances), fmt=".", label="importance sampling")
    left.set(xlabel="weight: mean and standard deviation", yticks=rows, yticklabels=names)
    left.invert_yaxis()
    figure.legend(loc="outside upper left", ncols=2)
    right.plot(chain[:1000, 0], linewidth=0.5)
    right.set(xlabel="draw", ylabel=names[0])
    figure.savefig(path, dpi=120)


def main():
    args = command_line.parser(__doc__, "hmc.png", "2,000 draws in place of 20,000").parse_args()
    data, draws = load_breast_cancer(), 2_000 if args.quick else 20_000
    x, y = np.column_stack([np.ones(len(data.data)), stats.zscore(data.data)]), data.target
    names = ["intercept", *data.feature_names]
    ta.random.seed(args.seed)
    with args.device:
        chain, seconds, accepted = sample(ta.tensor(x), ta.tensor(y, dtype=ta.float64), draws)
    moments, errors, sizes = chain_moments(chain)
    reference, reference_errors = reference_moments(x, y, 15 * draws, args.seed)
    gaps = (moments - reference) / np.hypot(errors, reference_errors)

    print(f"{'':16}{'HMC':>16}{'reference':>18}")
    for at, name in enumerate(names[:5]):
        both = [f"{m[at]:8.3f} +- {m[len(names) + at] ** 0.5:.3f}" for m in (moments, reference)]
        print(f"{name:15}", *both)
    print(f"largest gap in {len(names)} means and variances: {abs(gaps).max():.1f} standard errors")
    print(f"{draws} draws in {seconds:.2f} s after the warm-up, {accepted:.0%} accepted")
    print(
        f"effective samples, at worst: {sizes.min():.0f}, or {sizes.min() / seconds:.0f} a second"
    )
    plot(chain, reference, names, args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
