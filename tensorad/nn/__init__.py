"""Neural network layers, with PyTorch's names, arguments, initialisation and weight layouts."""

from tensorad.nn import functional, init, utils
from tensorad.nn._layers import activations as _activations
from tensorad.nn._layers import attention as _attention
from tensorad.nn._layers import containers as _containers
from tensorad.nn._layers import convolution as _convolution
from tensorad.nn._layers import dropout as _dropout
from tensorad.nn._layers import embedding as _embedding
from tensorad.nn._layers import linear as _linear
from tensorad.nn._layers import losses as _losses
from tensorad.nn._layers import norms as _norms
from tensorad.nn._layers import pooling as _pooling
from tensorad.nn._layers import recurrent as _recurrent
from tensorad.nn._layers import shapes as _shapes
from tensorad.nn._layers import softmax as _softmax
from tensorad.nn._layers import transformer as _transformer
from tensorad.nn._layers.activations import *
from tensorad.nn._layers.attention import *
from tensorad.nn._layers.containers import *
from tensorad.nn._layers.convolution import *
from tensorad.nn._layers.dropout import *
from tensorad.nn._layers.embedding import *
from tensorad.nn._layers.linear import *
from tensorad.nn._layers.losses import *
from tensorad.nn._layers.norms import *
from tensorad.nn._layers.pooling import *
from tensorad.nn._layers.recurrent import *
from tensorad.nn._layers.shapes import *
from tensorad.nn._layers.softmax import *
from tensorad.nn._layers.transformer import *
from tensorad.nn._module import Module, Parameter

__all__ = ["Module", "Parameter"]
__all__ += _activations.__all__
__all__ += _attention.__all__
__all__ += _containers.__all__
__all__ += _convolution.__all__
__all__ += _dropout.__all__
__all__ += _embedding.__all__
__all__ += _linear.__all__
__all__ += _losses.__all__
__all__ += _norms.__all__
__all__ += _pooling.__all__
__all__ += _recurrent.__all__
__all__ += _shapes.__all__
__all__ += _softmax.__all__
__all__ += _transformer.__all__

for _name in __all__:  # so that a pickle names the public place
    globals()[_name].__module__ = __name__

__all__ += ["functional", "init", "utils"]
