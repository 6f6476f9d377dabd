"""Neural network layers, with PyTorch's names, arguments, initialisation and weight layouts."""

from tensorad.nn import functional
from tensorad.nn._layers import CrossEntropyLoss, Linear, ReLU, Sequential, Tanh
from tensorad.nn._module import Module, Parameter

__all__ = [
    "CrossEntropyLoss",
    "Linear",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "Tanh",
    "functional",
]
