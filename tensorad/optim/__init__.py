"""Optimizers, with PyTorch's names, arguments and update rules."""

from tensorad.optim import lr_scheduler
from tensorad.optim._lbfgs import LBFGS
from tensorad.optim._optimizer import Optimizer
from tensorad.optim._rules import SGD, Adam, AdamW, RMSprop

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
