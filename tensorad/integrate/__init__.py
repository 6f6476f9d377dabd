"""Differentiable solvers of ordinary differential equations."""

from tensorad.integrate._odeint import odeint

__all__ = ["odeint"]
