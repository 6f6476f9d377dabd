"""Recover a plate's conductivity k from a thermal camera's noisy pictures.

The temperature obeys u_t = div(k grad u) + q on the unit square. Two edges are held at zero, two
are insulated, and a heater q visits 16 places in turn. The solver is ordinary in-place NumPy, but
for its import. The reference is the true field, whose pictures are made on a grid twice as fine.
"""

import math

import command_line
from matplotlib.figure import Figure
from scipy.optimize import minimize

import tensorad as ta
import tensorad.numpy as np

PLACES = [(x, y) for x in (0.125, 0.375, 0.625, 0.875) for y in (0.125, 0.625, 0.375, 0.875)]
DWELL = 1 / 256  # how long the heater stays in one place
K_MAX = 3.0  # the time step is stable up to this conductivity
PIXELS = 12  # along a side of the camera
NOISE = 0.002  # of a pixel; the hottest is at about 1
SMOOTHING = 200.0  # the weight of the integral of |grad log k|^2


@ta.checkpoint  # the gradient keeps one grid for each call, and recomputes the steps between
def advance(u, kx, ky, q, duration):
    """Take explicit finite-volume steps in place. `u` has a border of ghost cells."""
    n = len(q)
    steps = round(4 * K_MAX * n**2 * duration)
    for _ in range(steps):
        u[0], u[-1] = -u[1], -u[-2]  # held at zero
        u[:, 0], u[:, -1] = u[:, 1], u[:, -2]  # insulated
        fx = kx * (u[1:, 1:-1] - u[:-1, 1:-1])
        fy = ky * (u[1:-1, 1:] - u[1:-1, :-1])
        u[1:-1, 1:-1] += duration / steps * (n**2 * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1]) + q)


def photograph(k):
    """Return the picture that the camera takes as the heater leaves each place."""
    n, cells = len(k), len(k) // PIXELS
    k = np.pad(k, 1, mode="edge")
    kx, ky = (k[1:, 1:-1] + k[:-1, 1:-1]) / 2, (k[1:-1, 1:] + k[1:-1, :-1]) / 2
    u, pictures = np.zeros((n + 2, n + 2)), np.zeros((len(PLACES), PIXELS, PIXELS))
    for i, place in enumerate(PLACES):
        advance(u, kx, ky, 300 * spot(n, *place, 0.15), DWELL)
        pictures[i] = u[1:-1, 1:-1].reshape(PIXELS, cells, PIXELS, cells).mean(axis=(1, 3))
    return pictures


def spot(n, x, y, radius):
    centres = (np.arange(n) + 0.5) / n
    return np.exp(-((centres[:, None] - x) ** 2 + (centres - y) ** 2) / radius**2)


def true_conductivity(n):
    return np.exp(0.8 * spot(n, 0.35, 0.65, 0.2) - 0.8 * spot(n, 0.7, 0.3, 0.17))


def misfit(log_k, measured, n):
    """Return the negative log posterior, under a prior that favours smooth fields."""
    log_k = log_k.reshape(n, n)
    residuals = (photograph(np.exp(log_k)) - measured) / NOISE
    roughness = np.sum(np.diff(log_k, axis=0) ** 2) + np.sum(np.diff(log_k, axis=1) ** 2)
    return np.sum(residuals**2) / 2 + SMOOTHING * roughness


def relative_error(k, true):
    """Return the error of log k as a share of the error of the first guess, k = 1."""
    return float(np.linalg.norm(np.log(k / true)) / np.linalg.norm(np.log(true)))


def recover(n, iterations, seed):
    """Return the conductivity on an n by n grid that best explains the pictures."""
    measured = photograph(true_conductivity(2 * n))
    measured += ta.random.default_rng(seed).normal(0, NOISE, measured.shape)
    objective = ta.scipy_objective(misfit)
    result = minimize(
        objective,
        x0=[0.0] * n**2,
        args=(measured, n),
        method="L-BFGS-B",
        jac=True,
        bounds=[(None, math.log(K_MAX))] * n**2,
        options={"maxiter": iterations},
    )
    k = np.exp(np.array(result.x).reshape(n, n))
    print(f"gradients: {objective.stats.recordings} recorded, {objective.stats.replays} replayed")
    print(f"residual: {np.std(photograph(k) - measured):.4f} (the noise is {NOISE:.4f})")
    return k


def plot(k, true, path):
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    limits = {"vmin": true.min().item(), "vmax": true.max().item(), "extent": (0, 1, 0, 1)}
    for axes, field, title in zip(panels, (true, k), ("true", "recovered")):
        image = axes.imshow(field.numpy().T, origin="lower", **limits)
        axes.set(title=title, xlabel="x")
    panels[0].set(ylabel="y")
    figure.colorbar(image, ax=panels, label="conductivity")
    figure.savefig(path, dpi=120)


def main():
    args = command_line.parser(__doc__, "heat_inverse.png", "a coarse grid").parse_args()
    n, iterations = (24, 40) if args.quick else (48, 100)
    with args.device:
        k, true = recover(n, iterations, args.seed), true_conductivity(n)
    plot(k, true, args.plot)
    print(f"plot: {args.plot}")
    print(f"k from {k.min():.2f} to {k.max():.2f} (true: {true.min():.2f} to {true.max():.2f})")
    print(f"relative L2 error of log k: {relative_error(k, true):.1%}")


if __name__ == "__main__":
    main()
