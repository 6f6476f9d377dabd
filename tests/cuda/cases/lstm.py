from functools import partial

import numpy as np

from tensorad._ops.fused import lstm
from tests.cuda.case import Case, normal


def activated(z):
    enter, forget, candidate, leave = np.split(z, 4, axis=1)
    sigmoids = [1 / (1 + np.exp(-gate)) for gate in (enter, forget, leave)]
    return np.hstack([*sigmoids[:2], np.tanh(candidate), sigmoids[2]])


def cell_case(rows, size, dtype):
    (x, exact_x), (h, exact_h) = [normal(seed, (rows, 4 * size), dtype) for seed in (0, 1)]
    cell, exact_cell = normal(2, (rows, size), dtype)
    enter, forget, candidate, leave = np.split(gates := activated(exact_x + exact_h), 4, axis=1)
    new = forget * exact_cell + enter * candidate
    return Case(lstm.lstm_cell, (x, h, cell), {}, (leave * np.tanh(new), new, gates), (2,))


def adjoint_case(rows, size, given, dtype):
    gates = activated(normal(0, (rows, 4 * size), dtype)[0])
    enter, forget, candidate, leave = np.split(gates.astype(float), 4, axis=1)
    states, (cell, new, d_h, d_c) = normal(1, (4, rows, size), dtype)
    d_h, d_c = d_h * ("h" in given), d_c * ("c" in given)
    d_new = d_c + d_h * leave / np.cosh(new) ** 2
    d_gates = [
        d_new * candidate * enter * (1 - enter),
        d_new * cell * forget * (1 - forget),
        d_new * enter * (1 - candidate**2),
        d_h * np.tanh(new) * leave * (1 - leave),
    ]
    operands = gates, *states[:2], *[states[2 + "hc".index(letter)] for letter in given]
    expected = np.hstack(d_gates), d_new * forget
    return Case(lstm.lstm_cell_adjoint, operands, {"given": given}, expected, (0, 1))


# Empty; one unit; unpacked and packed, over several blocks of which the last is ragged.
_STEPS = [(0, 4, "hc"), (1, 1, "hc"), (19, 33, "hc"), (35, 64, "hc"), (3, 8, "h"), (3, 5, "c")]

CASES = {f"lstm_cell-{r}x{s}": partial(cell_case, r, s) for r, s, _ in _STEPS[:4]} | {
    f"lstm_cell_adjoint-{given}-{r}x{s}": partial(adjoint_case, r, s, given)
    for r, s, given in _STEPS
}
