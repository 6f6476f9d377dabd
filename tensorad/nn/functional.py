"""The layers and losses as functions."""

from tensorad.nn._functions import activations as _activations
from tensorad.nn._functions import attention as _attention
from tensorad.nn._functions import convolution as _convolution
from tensorad.nn._functions import dropout as _dropout
from tensorad.nn._functions import embedding as _embedding
from tensorad.nn._functions import linear as _linear
from tensorad.nn._functions import losses as _losses
from tensorad.nn._functions import norms as _norms
from tensorad.nn._functions import pooling as _pooling
from tensorad.nn._functions import softmax as _softmax
from tensorad.nn._functions.activations import *
from tensorad.nn._functions.attention import *
from tensorad.nn._functions.convolution import *
from tensorad.nn._functions.dropout import *
from tensorad.nn._functions.embedding import *
from tensorad.nn._functions.linear import *
from tensorad.nn._functions.losses import *
from tensorad.nn._functions.norms import *
from tensorad.nn._functions.pooling import *
from tensorad.nn._functions.softmax import *

__all__: list[str] = []
__all__ += _activations.__all__
__all__ += _attention.__all__
__all__ += _convolution.__all__
__all__ += _dropout.__all__
__all__ += _embedding.__all__
__all__ += _linear.__all__
__all__ += _losses.__all__
__all__ += _norms.__all__
__all__ += _pooling.__all__
__all__ += _softmax.__all__
