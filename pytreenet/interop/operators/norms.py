"""Batch, instance, layer, group and RMS norms."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from pytreenet import kernels
from pytreenet._base import gathered, sharded_like, widened
from pytreenet.extend import autocast_dtype
from pytreenet.interop.operators.arithmetic import div, mul
from pytreenet.interop.operators.operands import (
    Scalar,
    Size,
    Tensor,
    cast,
    equals,
    is_complex,
    is_empty,
    wide,
)
from pytreenet.interop.operators.reductions import vector_norm
from pytreenet.interop.operators.table import Updating, implements
from pytreenet.nn import functional as F

_MEAN_POSITION, _VAR_POSITION = 3, 4


def _as_norm_input(x: Tensor) -> Tensor:
    return x if autocast_dtype() is None else widened(x)


def _moved(
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    var: Tensor,
    count: Size,
    momentum: Scalar,
) -> dict[int, Tensor]:
    """The next running statistics, from the biased statistics of `count` values."""
    statistics = {
        _MEAN_POSITION: (running_mean, mean),
        _VAR_POSITION: (running_var, var * count / (count - 1)),
    }
    updates = {}
    for position, (old, new) in statistics.items():
        if old is not None:
            average = (1 - momentum) * cast(gathered(old), new.dtype) + momentum * new
            updates[position] = sharded_like(cast(lax.stop_gradient(average), old.dtype), old)
    return updates


@implements("native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm_with_statistics(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: Scalar,
    eps: float,
) -> Updating:
    """The output, the batch's mean and the inverse of its standard deviation."""
    if not training or is_empty(x):
        if not is_empty(x):
            running = lax.stop_gradient((running_mean, running_var))
            x = F.batch_norm(x, *running, weight, bias, eps=eps)
        return Updating((x, jnp.zeros(0, x.dtype), jnp.zeros(0, x.dtype)), {})
    y, mean, var = kernels.batch_norm(_as_norm_input(x), gathered(weight), gathered(bias), eps=eps)
    mean, var = lax.stop_gradient((mean, var))
    updates = _moved(running_mean, running_var, mean, var, x.size // x.shape[1], momentum)
    return Updating((kernels.note_rescaled(y, x), mean, lax.rsqrt(var + eps)), updates)


@implements("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: Scalar,
    eps: float,
    cudnn_enabled: bool,
) -> Updating:
    if training and equals(x.shape[0] * math.prod(x.shape[2:]), 1):
        raise ValueError(
            f"Expected more than one value a channel to take statistics from, got an input of "
            f"shape {x.shape}. Use a larger batch, or model.eval()."
        )
    results, updates = batch_norm_with_statistics(
        x, weight, bias, running_mean, running_var, training, momentum, eps
    )
    return Updating(results[0], updates)


@implements("_native_batch_norm_legit.no_stats")
def batch_norm_without_running(
    x: Tensor, weight: Tensor, bias: Tensor, training: bool, momentum: Scalar, eps: float
) -> Tensor:
    return batch_norm_with_statistics(x, weight, bias, None, None, training, momentum, eps).result


@implements("_native_batch_norm_legit_no_training")
def batch_norm_in_eval(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, momentum: Scalar, eps: float
) -> Tensor:
    return batch_norm_with_statistics(x, weight, bias, mean, var, False, momentum, eps).result


@implements("instance_norm")
def instance_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    use_input_stats: bool,
    momentum: Scalar,
    eps: float,
    cudnn_enabled: bool,
) -> Updating:
    if not use_input_stats or is_empty(x):
        return batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps, False)
    affine = gathered(weight), gathered(bias)
    y, mean, var = kernels.group_norm(_as_norm_input(x), *affine, groups=x.shape[1], eps=eps)
    count = math.prod(x.shape[2:])
    return Updating(
        y, _moved(running_mean, running_var, mean.mean(0), var.mean(0), count, momentum)
    )


@implements("layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor, bias: Tensor, eps: float, cudnn: bool = False
) -> Tensor:
    if is_empty(x):
        return x
    affine = gathered(weight), gathered(bias)
    return kernels.layer_norm(_as_norm_input(x), *affine, rank=len(shape), eps=eps)


def _mean_and_inverse_deviation(x: Tensor, rank: int, eps: float) -> tuple[Tensor, Tensor]:
    """The statistics of the last axes."""
    x, axes = widened(x), range(-rank, 0)
    return x.mean(axes, keepdims=True), lax.rsqrt(x.var(axes, keepdims=True) + eps)


@implements("native_layer_norm")
def layer_norm_with_statistics(
    x: Tensor, shape: Sequence[Size], weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, ...]:
    y = layer_norm(x, shape, weight, bias, eps)
    return y, *_mean_and_inverse_deviation(lax.stop_gradient(x), len(shape), eps)


@implements("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[Size], weight: Tensor, eps: float | None) -> Tensor:
    if is_complex(x.dtype):
        raise NotImplementedError("complex numbers are not supported")
    if is_empty(x):
        return x
    eps = float(jnp.finfo(wide(x.dtype)).eps) if eps is None else eps
    return kernels.rms_norm(_as_norm_input(x), gathered(weight), rank=len(shape), eps=eps)


@implements("group_norm")
def group_norm(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, cudnn: bool = False
) -> Tensor:
    if is_empty(x):
        return x
    affine = gathered(weight), gathered(bias)
    return kernels.group_norm(_as_norm_input(x), *affine, groups=groups, eps=eps)[0]


@implements("native_group_norm")
def group_norm_with_statistics(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = x.reshape(batch, groups, channels // groups * pixels)
    mean, inverse_deviation = _mean_and_inverse_deviation(grouped, 1, eps)
    return group_norm(x, groups, weight, bias, eps), mean[..., 0], inverse_deviation[..., 0]


@implements("_weight_norm")
def weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    """A `dim` of -1 means one norm for the whole array."""
    axes = [axis for axis in range(direction.ndim) if dim == -1 or axis != dim % direction.ndim]
    norm = vector_norm(direction, 2, axes, keepdim=True) if axes else abs(direction)
    return mul(direction, div(length, norm))
