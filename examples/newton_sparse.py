"""Solve the 2-D Bratu problem by Newton's method, with a sparse Jacobian and SciPy's solver.

The equation is u_xx + u_yy + lambda exp(u) = 0 on the unit square, with u = 0 on its edge. Its two
solutions meet at a fold, and past that there is none. The reference is the fold's published place,
lambda = 6.808124423, which the grids should approach at second order.
"""

import sys

import command_line
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import spsolve

import tensorad as ta

PUBLISHED_FOLD = 6.808124423


def bratu(u, lam):
    """The five-point residual at the inner points."""
    v = np.pad(u, 1)
    laplacian = (v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u) * (
        len(u) + 1
    ) ** 2
    return laplacian + lam * np.exp(u)


def pinned(unknowns, centre):
    """The residual with lambda as a last unknown, and u's value at the centre given instead."""
    side = round((len(unknowns) - 1) ** 0.5)
    u, lam = unknowns[:-1].reshape(side, side), unknowns[-1]
    return np.append(bratu(u, lam), u[side // 2, side // 2] - centre)


def newton(residual):
    """Return a solver of `residual(x, parameter) = 0`, which gives x and the size of each step."""
    jacobian = ta.sparse_jacobian(residual)

    def solve(x, parameter):
        sizes = []
        for _ in range(50):
            at = ta.tensor(x)
            step = spsolve(jacobian(at, parameter), residual(at, parameter).numpy().ravel())
            x = x - step.reshape(x.shape)
            sizes.append(abs(step).max())
            if sizes[-1] < 1e-8:
                return x, sizes
        sys.exit(f"Newton's method did not converge: its last step was {sizes[-1]:.1e}")

    return solve


def branch(cells):
    """Return a function from the centre's value to lambda, which starts from its last solution."""
    solve, unknowns = newton(pinned), np.zeros((cells - 1) ** 2 + 1)

    def lam_at(centre):
        unknowns[:], _ = solve(unknowns, float(centre))
        return unknowns[-1]

    return lam_at


def fold(lam_at):
    """Return the largest lambda on a branch."""
    return -minimize_scalar(lambda centre: -lam_at(centre), (1.3, 1.4, 1.5), tol=1e-6).fun


def plot(u, lam, lam_at, path):
    figure = Figure(figsize=(8.5, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    points, centres = np.linspace(0, 1, len(u) + 2), np.linspace(0, 5, 41)
    figure.colorbar(left.contourf(points, points, np.pad(u, 1), 12), label="u")
    left.set(xlabel="x", ylabel="y", title=f"λ = {lam:g}", aspect="equal")
    right.plot([lam_at(centre) for centre in centres], centres, label="coarsest grid")
    right.plot(lam, u.max(), "o", label="the solution on the left")
    right.axvline(PUBLISHED_FOLD, color="grey", linestyle=":", label="published fold")
    right.set(xlabel="λ", ylabel="u at the centre")
    right.legend(loc="center left")
    figure.savefig(path, dpi=120)


def main():
    quick = "up to 32 cells a side, not 128"
    parser = command_line.parser(__doc__, "newton_sparse.png", quick, seeded=False)
    parser.add_argument("--lam", type=float, default=6.0, help="lambda; default: %(default)s")
    args = parser.parse_args()
    if not 0 < args.lam < np.inf:
        parser.error("--lam must be positive and finite")

    grids = (16, 32) if args.quick else (16, 32, 64, 128)
    with args.device:
        branches, folds = [branch(cells) for cells in grids], []
        for cells, lam_at in zip(grids, branches):
            folds.append(fold(lam_at))
            print(
                f"fold at {cells:3} cells: {folds[-1]:.9f}, off by {PUBLISHED_FOLD - folds[-1]:.2e}"
            )
        print(f"extrapolated:      {(4 * folds[-1] - folds[-2]) / 3:.9f}")
        print(f"published:         {PUBLISHED_FOLD}")
        if args.lam > folds[-1]:
            sys.exit(f"no solution: lambda = {args.lam} is past this grid's fold, {folds[-1]:.9f}")

        u, sizes = newton(bratu)(np.zeros((grids[-1] - 1, grids[-1] - 1)), args.lam)
        print(f"lambda = {args.lam}, {u.size} unknowns: u at the centre is {u.max():.6f}")
        print("Newton's steps:", *[f"{size:.1e}" for size in sizes])
        plot(u, args.lam, branches[0], args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
