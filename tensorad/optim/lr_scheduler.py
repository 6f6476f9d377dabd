"""Schedules for the learning rate, with PyTorch's names, arguments and values.

`scheduler.step()` may be called outside or inside a compiled step, and records nothing anew.
"""

from tensorad.optim._composed import LambdaLR, SequentialLR
from tensorad.optim._plateau import ReduceLROnPlateau
from tensorad.optim._scheduler import LRScheduler
from tensorad.optim._schedules import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    StepLR,
)

_LRScheduler = LRScheduler  # the older name, which subclasses still use

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
