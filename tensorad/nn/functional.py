"""The layers and losses as functions."""

from tensorad.nn._functions import cross_entropy, linear, relu, tanh

__all__ = ["cross_entropy", "linear", "relu", "tanh"]
