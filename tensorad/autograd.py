"""Gradients of tensors that have already been computed, as in `torch.autograd`."""

from tensorad._autodiff.computed import grad

__all__ = ["grad"]
