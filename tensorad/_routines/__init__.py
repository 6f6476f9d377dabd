"""NumPy's routines, composed from ops. `__all__` has the names that stand directly in `ta`."""

from tensorad._routines import (
    arranging,
    convolution,
    curves,
    differences,
    joining,
    padding,
    quantiles,
    scans,
    selection,
    sets,
    sorting,
    statistics,
)
from tensorad._routines.arranging import *
from tensorad._routines.convolution import *
from tensorad._routines.curves import *
from tensorad._routines.differences import *
from tensorad._routines.joining import *
from tensorad._routines.padding import *
from tensorad._routines.quantiles import *
from tensorad._routines.scans import *
from tensorad._routines.selection import *
from tensorad._routines.sets import *
from tensorad._routines.sorting import *
from tensorad._routines.statistics import *

__all__: list[str] = []
__all__ += arranging.__all__
__all__ += convolution.__all__
__all__ += curves.__all__
__all__ += differences.__all__
__all__ += joining.__all__
__all__ += padding.__all__
__all__ += quantiles.__all__
__all__ += scans.__all__
__all__ += selection.__all__
__all__ += sets.__all__
__all__ += sorting.__all__
__all__ += statistics.__all__
