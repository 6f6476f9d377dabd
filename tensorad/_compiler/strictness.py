"""Whether NumPy has been told to act on floating-point errors, which a replay never meets."""

from contextvars import Context, ContextVar, copy_context
from typing import Any

import numpy as np


def _variable() -> ContextVar[Any]:
    with np.errstate(all="ignore"):
        (variable,) = copy_context()
    return variable


setting = Context().run(_variable).get
"""`setting(None)` is None, at little cost, wherever `errstate` and `seterr` are not in force."""


def is_strict() -> bool:
    """Whether an overflow, a NaN or the like raises an error or calls the user's code."""
    return setting(None) is not None and not {"raise", "call"}.isdisjoint(np.geterr().values())
