from functools import partial

import numpy as np

from tensorad._ops.fused.embedding import embedding, embedding_adjoint
from tests.cuda.case import Case, normal


def _ids(count, rows):
    ids = np.random.default_rng(1).integers(0, rows, count)
    ids[:1], ids[-1:] = 0, rows - 1
    return ids


def embedding_case(count, rows, columns, dtype):
    (table, exact), ids = normal(0, (rows, columns), dtype), _ids(count, rows)
    return Case(embedding, (table, ids), {}, (exact[ids],))


def embedding_adjoint_case(count, rows, columns, dtype):
    (g, exact), ids = normal(0, (count, columns), dtype), _ids(count, rows)
    sums = (ids == np.arange(rows)[:, None]) @ exact
    return Case(embedding_adjoint, (g, ids), {"rows": rows}, (sums,), terms=count // rows + 1)


# No ids; no columns; one of each; several slices; rows wider than a warp; more rows than ids.
_SIZES = [(0, 3, 4), (5, 3, 0), (1, 1, 1), (203, 5, 3), (70, 33, 132), (9, 40, 37)]
CASES = {
    f"{make.__name__.removesuffix('_case')}-{'x'.join(map(str, sizes))}": partial(make, *sizes)
    for make in (embedding_case, embedding_adjoint_case)
    for sizes in _SIZES
}
