"""tensorad: automatic differentiation of NumPy-style Python, replayed as native code."""

from math import e, inf, nan, pi

import numpy as _np

import tensorad._autodiff.backward
import tensorad._interop.dispatch
import tensorad._ops.indexing
from tensorad import (
    _linalg,
    _routines,
    autograd,
    cuda,
    data,
    distributed,
    fft,
    integrate,
    linalg,
    memory,
    nn,
    optim,
    random,
    special,
)
from tensorad._autodiff.anomaly import detect_anomaly
from tensorad._autodiff.batching import vmap
from tensorad._autodiff.checkpoint import checkpoint
from tensorad._autodiff.custom import custom_jvp, custom_vjp, skip
from tensorad._autodiff.forward import hvp, jvp
from tensorad._autodiff.jacobians import hessian, jacobian
from tensorad._autodiff.laplacian import laplacian
from tensorad._autodiff.mixed import forward
from tensorad._autodiff.primitive import primitive
from tensorad._autodiff.taylor import derivatives
from tensorad._autodiff.transforms import grad, value_and_grad, vjp
from tensorad._backend.device import Device, current_device, device, set_default_device
from tensorad._backend.errors import DeviceError
from tensorad._backend.threads import get_num_threads, set_num_threads
from tensorad._compiler.entry import compile
from tensorad._compiler.errors import CompileWarning
from tensorad._compiler.graph import Tape, record
from tensorad._compiler.profiling import profile
from tensorad._core.mode import no_grad
from tensorad._core.tensor import Tensor
from tensorad._files.entry import load, save
from tensorad._interop import dlpack as _dlpack
from tensorad._interop import keywords as _keywords
from tensorad._interop import standard as _standard
from tensorad._interop.dlpack import *
from tensorad._interop.spellings import missing_function as _missing_function
from tensorad._interop.standard import *
from tensorad._linalg import *
from tensorad._ops import creation as _creation
from tensorad._ops import elementwise as _elementwise
from tensorad._ops import masks as _masks
from tensorad._ops import matmul as _matmul
from tensorad._ops import reduction as _reduction
from tensorad._ops import shape as _shape
from tensorad._ops.creation import *
from tensorad._ops.elementwise import *
from tensorad._ops.masks import *
from tensorad._ops.matmul import *
from tensorad._ops.reduction import *
from tensorad._ops.shape import *
from tensorad._routines import *
from tensorad._toolbox.checking import check_grads
from tensorad._toolbox.objective import ravel_tree, scipy_objective
from tensorad._toolbox.sparse import sparse_hessian, sparse_jacobian
from tensorad.nn._stateless import functional_call

del tensorad  # the name that the imports for their hooks left behind

_keywords.extend(globals())

globals()["__getattr__"] = _missing_function  # out of sight of type checkers, which would trust it

__version__ = "0.1.0"
__array_api_version__ = _standard.VERSIONS[-1]
__array_namespace_info__ = _standard.NamespaceInfo

copy = _creation.copy_of

newaxis = None
bool = _np.bool_
int8, int16, int32, int64 = _np.int8, _np.int16, _np.int32, _np.int64
uint8, uint16, uint32, uint64 = _np.uint8, _np.uint16, _np.uint32, _np.uint64
float16, float32, float64 = _np.float16, _np.float32, _np.float64
complex64, complex128 = _np.complex64, _np.complex128

__all__ = [
    "CompileWarning",
    "Device",
    "DeviceError",
    "Tape",
    "Tensor",
    "bool",
    "compile",
    "complex64",
    "complex128",
    "copy", "cuda",
    "current_device",
    "data",
    "device",
    "distributed",
    "e",
    "fft",
    "float16",
    "float32",
    "float64",
    "get_num_threads",
    "grad",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "integrate",
    "linalg",
    "load",
    "memory",
    "nan",
    "newaxis",
    "nn",
    "no_grad",
    "optim",
    "pi",
    "profile",
    "random",
    "record",
    "save",
    "set_default_device",
    "set_num_threads",
    "special",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
]  # fmt: skip
__all__ += [
    "autograd", "check_grads", "checkpoint", "custom_jvp", "custom_vjp", "derivatives",
    "detect_anomaly", "forward", "functional_call", "hessian", "hvp", "jacobian", "jvp",
    "laplacian", "primitive", "ravel_tree", "scipy_objective", "skip", "sparse_hessian",
    "sparse_jacobian", "vjp", "vmap",
]  # fmt: skip
__all__ += _creation.__all__
__all__ += _elementwise.__all__
__all__ += _dlpack.__all__
__all__ += _masks.__all__
__all__ += _standard.__all__
__all__ += _matmul.__all__
__all__ += _linalg.__all__
__all__ += _routines.__all__
__all__ += _reduction.__all__
__all__ += _shape.__all__
