"""Solve Burgers' equation with a physics-informed network of 8 layers of 20.

The equation is u_t + u u_x = (0.01 / pi) u_xx on [-1, 1] x [0, 1], with u(x, 0) = -sin(pi x) and
u = 0 at both ends. The network sees only that. The reference is the Cole-Hopf solution.
"""

import command_line
import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from scipy.special import softmax
from scipy.stats import qmc
from tqdm import trange

import tensorad as ta
from tensorad import nn, optim

VISCOSITY = 0.01 / np.pi


class Solution(nn.Module):
    """A network in a frame that meets the initial and boundary conditions exactly."""

    def __init__(self, depth=8, width=20):
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, [2] + [width] * depth, [width] * depth + [1]))
        for layer in self.layers:
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x, t):
        h = ta.stack([x, 2 * t - 1], axis=-1)
        for layer in self.layers[:-1]:
            h = ta.tanh(layer(h))
        return t * (1 - x**2) * self.layers[-1](h)[..., 0] - ta.sin(np.pi * x)


def residual(model, x, t):
    u, u_x, u_xx = ta.derivatives(lambda x: model(x, t), x, order=2)
    _, u_t = ta.derivatives(lambda t: model(x, t), t, order=1)
    return u_t + u * u_x - VISCOSITY * u_xx


def train(points, adam_steps, lbfgs_rounds, seed):
    ta.random.seed(seed)
    model = Solution()
    x, t = ta.tensor(qmc.LatinHypercube(2, seed=seed).random(points).T)
    x = 2 * x - 1

    @ta.compile
    def closure():
        model.zero_grad()
        loss = (residual(model, x, t) ** 2).sum()
        loss.backward()
        return loss

    adam = optim.Adam(model.parameters(), lr=2e-3)
    for _ in trange(adam_steps, desc=f"Adam on {ta.current_device()}"):
        adam.step(closure)
    lbfgs = optim.LBFGS(model.parameters(), max_iter=100, line_search_fn="strong_wolfe")
    # float32 is faster, but in the end its rounding stalls the line search.
    for dtype, rounds in zip(("float32", "float64"), lbfgs_rounds):
        model.to(dtype=dtype)
        for _ in (bar := trange(rounds, desc=f"L-BFGS in {dtype}", unit_scale=100)):
            bar.set_postfix(residual=f"{lbfgs.step(closure).item() / points:.1e}")
    print(f"gradients: {closure.stats.recordings} recorded, {closure.stats.replays} replayed")
    return model


def cole_hopf(x, t):
    """Return the exact solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes
    shares = softmax(np.log(weights) - np.cos(np.pi * y) / (2 * np.pi * VISCOSITY), axis=-1)
    return -(np.sin(np.pi * y) * shares).sum(axis=-1)


def plot(x, t, found, exact, path):
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for axes, field, title in ((left, found, "u"), (middle, found - exact, "error")):
        figure.colorbar(axes.pcolormesh(t, x, field, cmap="RdBu_r", norm=CenteredNorm()))
        axes.set(xlabel="t", ylabel="x", title=title)
    for row in (25, 50, 99):
        right.plot(x[row], exact[row], color="lightgrey", linewidth=4)
        right.plot(x[row], found[row], linewidth=1, label=f"t = {t[row, 0]:.2f}")
    right.set(xlabel="x", title="u; exact in grey")
    right.legend()
    figure.savefig(path, dpi=120)


def main():
    quick = "4,000 points and a short run"
    args = command_line.parser(__doc__, "burgers_pinn.png", quick).parse_args()
    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 100))
    with args.device:
        model = train(*(4_000, 100, [6]) if args.quick else (10_000, 1_000, [35, 35]), args.seed)
        with ta.no_grad():
            found = model(ta.tensor(x), ta.tensor(t)).numpy()
    exact = cole_hopf(x, t)
    plot(x, t, found, exact, args.plot)
    print(f"plot: {args.plot}")
    print(f"relative L2 error: {np.linalg.norm(found - exact) / np.linalg.norm(exact):.2e}")


if __name__ == "__main__":
    main()
