"""The usual ways to write a PDE solver in NumPy.

Each takes the module `np`, a state `u` that it may write, a coefficient `k` of the same shape and a
number of steps, and returns the new state.
"""

INNER = (slice(1, -1),) * 2


def five_points(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[INNER]


def in_place(np, u, k, steps):
    for _ in range(steps):
        u[INNER] += 0.1 * k[INNER] * five_points(u)
    return u


def ghost_cells(np, u, k, steps):
    kx, ky = (k[1:, 1:-1] + k[:-1, 1:-1]) / 2, (k[1:-1, 1:] + k[1:-1, :-1]) / 2
    for _ in range(steps):
        u[0], u[-1] = -u[1], -u[-2]
        u[:, 0], u[:, -1] = u[:, 1], u[:, -2]
        fx, fy = kx * (u[1:, 1:-1] - u[:-1, 1:-1]), ky * (u[1:-1, 1:] - u[1:-1, :-1])
        u[INNER] += 0.1 * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1])
    return u


def swapped(np, u, k, steps):
    new = np.zeros(u.shape)
    for _ in range(steps):
        new[INNER] = u[INNER] + 0.1 * k[INNER] * five_points(u)
        new[0] = new[-1] = new[:, 0] = 0
        new[:, -1] = 1
        u, new = new, u
    return u


def copied(np, u, k, steps):
    for _ in range(steps):
        old = u.copy()
        u[INNER] = old[INNER] + 0.1 * k[INNER] * five_points(old)
    return u


def scattered_fluxes(np, u, k, steps):
    for _ in range(steps):
        change = np.zeros(u.shape)
        fx, fy = k[1:] * np.diff(u, axis=0), k[:, 1:] * np.diff(u, axis=1)
        change[:-1] += fx
        change[1:] -= fx
        change[:, :-1] += fy
        change[:, 1:] -= fy
        u += 0.1 * change
    return u


def rolled(np, u, k, steps):
    for _ in range(steps):
        around = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        u += 0.1 * k * (around - 4 * u)
    return u


def padded(np, u, k, steps):
    for _ in range(steps):
        u = u + 0.1 * k * five_points(np.pad(u, 1, mode="edge"))
    return u


def gradients(np, u, k, steps):
    for _ in range(steps):
        ux, uy = np.gradient(u)
        u += 0.1 * (np.gradient(k * ux, axis=0) + np.gradient(k * uy, axis=1))
    return u


def with_out(np, u, k, steps):
    work = np.empty_like(u[INNER])
    for _ in range(steps):
        np.add(u[2:, 1:-1], u[:-2, 1:-1], out=work)
        work += u[1:-1, 2:]
        work += u[1:-1, :-2]
        work -= 4 * u[INNER]
        np.multiply(work, 0.1 * k[INNER], out=work)
        np.add(u[INNER], work, out=u[INNER])
    return u


def history(np, u, k, steps):
    all_ = np.zeros((steps + 1, *u.shape))
    all_[0] = u
    for t in range(steps):
        all_[t + 1, 1:-1, 1:-1] = all_[t][INNER] + 0.1 * k[INNER] * five_points(all_[t])
    return all_[-1]


def red_black(np, u, k, steps):
    for _ in range(steps):
        for i in (1, 2):
            u[i:-1:2] += 0.2 * k[i:-1:2] * (u[i - 1 : -2 : 2] + u[i + 1 :: 2] - 2 * u[i:-1:2])
    return u


def wave(np, u, k, steps):
    before = u.copy()
    for t in range(steps):
        after = 2 * u - before
        after[INNER] += 0.1 * k[INNER] ** 2 * five_points(u)
        after[2, 2] += np.sin(0.3 * t)
        before, u = u, after
    return u


def burgers_in_1d(np, u, k, steps):
    v, nu = u.reshape(-1), k.ravel()
    for _ in range(steps):
        v[1:-1] += 0.1 * (nu[1:-1] * np.diff(v, 2) - v[1:-1] * (v[2:] - v[:-2]) / 2)
        v[0], v[-1] = v[-2], v[1]
    return v.reshape(u.shape)


def in_3d(np, u, k, steps):
    v, c = u.reshape(4, len(u) // 4, -1), k.reshape(4, len(u) // 4, -1)[1:-1, 1:-1, 1:-1]
    for _ in range(steps):
        around = v[2:, 1:-1, 1:-1] + v[:-2, 1:-1, 1:-1] + v[1:-1, 2:, 1:-1] + v[1:-1, :-2, 1:-1]
        around += v[1:-1, 1:-1, 2:] + v[1:-1, 1:-1, :-2]
        v[1:-1, 1:-1, 1:-1] += 0.1 * c * (around - 6 * v[1:-1, 1:-1, 1:-1])
    return v.reshape(u.shape)


SOLVERS = [
    in_place, ghost_cells, swapped, copied, scattered_fluxes, rolled, padded, gradients, with_out,
    history, red_black, wave, burgers_in_1d, in_3d,
]  # fmt: skip
