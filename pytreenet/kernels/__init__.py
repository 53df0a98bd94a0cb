"""Array in, array out: the operations that the layers compute through."""

from pytreenet.kernels.batchnorm import batch_norm, batch_norm_inference
from pytreenet.kernels.choice import use_conv_algorithm
from pytreenet.kernels.convolution import conv, conv_algorithms, conv_transpose
from pytreenet.kernels.linear import dense
from pytreenet.kernels.pool import max_pool, sum_pool

__all__ = [
    "batch_norm",
    "batch_norm_inference",
    "conv",
    "conv_algorithms",
    "conv_transpose",
    "dense",
    "max_pool",
    "sum_pool",
    "use_conv_algorithm",
]
