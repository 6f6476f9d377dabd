"""What the tests of attention and of transformers share."""

import numpy as np

from tests.nn import peers
from tests.tools import installed_torch

LATER = ~np.tri(4, dtype=bool)


def arrays(*shapes):
    return [peers.draws(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def hidden(*shape):
    """Return a mask that is true for some keys, but never for the first."""
    return (peers.draws(*shape, seed=9) > 0.3) & (np.arange(shape[-1]) > 0)


def check_against_pytorch(*arguments, **options):
    """Compare with PyTorch's unfused attention, since its fused one has no second derivative."""
    installed_torch()
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.MATH):
        peers.check_against_pytorch(*arguments, **options)
