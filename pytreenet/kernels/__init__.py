"""Array in, array out: the operations that the layers compute through.

The names in `__all__` are public. Those imported `as` themselves are for the library's other
packages, and may change.
"""

from pytreenet.kernels.activations import activate as activate
from pytreenet.kernels.attention import attend as attend
from pytreenet.kernels.attention import attention_weights as attention_weights
from pytreenet.kernels.attention_jax import Options as Options
from pytreenet.kernels.backends import backend, use_backend
from pytreenet.kernels.backends import use_portable as use_portable
from pytreenet.kernels.batchnorm import batch_norm, batch_norm_inference
from pytreenet.kernels.cache import append_to_cache as append_to_cache
from pytreenet.kernels.cache import attend_to_cache as attend_to_cache
from pytreenet.kernels.cache import visible_in_cache as visible_in_cache
from pytreenet.kernels.channelwise import add_bias as add_bias
from pytreenet.kernels.convolution.functions import conv, conv_algorithms, conv_transpose
from pytreenet.kernels.convolution.settings import use_conv_algorithm
from pytreenet.kernels.linear import dense
from pytreenet.kernels.linear import fusing_dense as fusing_dense
from pytreenet.kernels.nans import relu as relu
from pytreenet.kernels.normalize import group_norm as group_norm
from pytreenet.kernels.normalize import layer_norm as layer_norm
from pytreenet.kernels.normalize import local_response_norm as local_response_norm
from pytreenet.kernels.normalize import rms_norm as rms_norm
from pytreenet.kernels.operation import usable_target as usable_target
from pytreenet.kernels.origins import note_padding as note_padding
from pytreenet.kernels.origins import note_rescaled as note_rescaled
from pytreenet.kernels.pool import max_pool, sum_pool
from pytreenet.kernels.recurrent import Inputs as Inputs
from pytreenet.kernels.recurrent import State as State
from pytreenet.kernels.recurrent import cell as cell
from pytreenet.kernels.recurrent import recur as recur
from pytreenet.kernels.updates import update_hints as update_hints
from pytreenet.kernels.updates import updated as updated

__all__ = [
    "backend",
    "batch_norm",
    "batch_norm_inference",
    "conv",
    "conv_algorithms",
    "conv_transpose",
    "dense",
    "max_pool",
    "sum_pool",
    "use_backend",
    "use_conv_algorithm",
]
