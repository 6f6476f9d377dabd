"""Optimizers, with PyTorch's names, arguments and update rules."""

from tensorad.optim._optimizer import Optimizer
from tensorad.optim._rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]
