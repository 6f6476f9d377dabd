from functools import partial

from tensorad._ops.fused import norms
from tests.cuda.cases.layer_norm import adjoint_case, norm_case

# One stage: columns with a ragged last block; short runs, packed and not; the fewest elements.
# Two stages: columns; one channel; packed runs; runs longer than a block, unpacked.
_BATCHES = [
    ((20, 37, 1), 2), ((9, 11, 8), 1), ((7, 5, 3), 0), ((2, 1, 1), 2),
    ((150, 33, 1), 0), ((2500, 1, 1), 1), ((43, 2, 200), 2), ((3, 2, 701), 2),
]  # fmt: skip
_FROZEN = [((20, 37, 1), 2), ((1, 3, 1), 0), ((43, 2, 200), 1)]

CASES = {
    f"{name}-{'x'.join(map(str, shape))}": partial(make, op, shape, affine, **params)
    for name, make, op, params, batches in [
        ("batch_norm", norm_case, norms.batch_norm, {}, _BATCHES),
        ("batch_norm_adjoint", adjoint_case, norms.batch_norm_adjoint, {}, _BATCHES),
        ("frozen_batch_norm", norm_case, norms.frozen_batch_norm, {}, _FROZEN),
        ("batch_norm_adjoint-frozen", adjoint_case, norms.batch_norm_adjoint, {"frozen": True},
         _FROZEN),
    ]
    for shape, affine in batches
}  # fmt: skip
