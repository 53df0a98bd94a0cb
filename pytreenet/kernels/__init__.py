"""Array in, array out: the operations that the layers compute through."""

from pytreenet.kernels.backends import backend, use_backend
from pytreenet.kernels.batchnorm import batch_norm, batch_norm_inference
from pytreenet.kernels.convolution import conv, conv_algorithms, conv_transpose
from pytreenet.kernels.linear import dense
from pytreenet.kernels.pool import max_pool, sum_pool
from pytreenet.kernels.settings import use_conv_algorithm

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
