"""Norms that can keep running statistics: batch norm and instance norm."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.nn.initializers import ones, zeros

from pytreenet import kernels
from pytreenet._base import sharded_like
from pytreenet.extend import (
    LoadingRules,
    Module,
    check_flag,
    check_int,
    check_number,
    declare_buffer,
    is_building,
    require_stateful,
)
from pytreenet.kernels import group_norm
from pytreenet.nn._spatial import (
    describe_layout,
    require_channels,
    with_one_batch_axis,
    wrong_channels_error,
)
from pytreenet.nn.normalization import as_norm_input, check_shapes, declare_affine

# A norm returns its output, and each channel's mean and unbiased variance.
OutputAndStats = tuple[jax.Array, jax.Array, jax.Array]


def _bessel_correction(count: int, x: jax.Array, fix: str) -> float:
    """The factor `count / (count - 1)`, which makes the variance of `count` values unbiased."""
    if count < 2 and not is_building():  # `init` may run on a single example.
        raise ValueError(
            f"Expected more than one value a channel to take statistics from, got an input of "
            f"shape {x.shape}. {fix}"
        )
    return count / max(count - 1, 1)


def _normalise_by_batch(
    x: jax.Array, weight: Any, bias: Any, eps: float, axis_name: Hashable | None = None
) -> OutputAndStats:
    count = x.shape[0] * math.prod(x.shape[2:])
    if is_building():  # `init` runs outside the transform that binds the axis name.
        axis_name = None
    if axis_name is not None:
        count *= jax.lax.axis_size(axis_name)
    correction = _bessel_correction(
        count, x, "Use a larger batch, or model.eval() with running statistics."
    )
    affine = check_shapes(x.shape[1:2], weight=weight, bias=bias)
    y, mean, var = kernels.batch_norm(x, *affine, eps=eps, axis_name=axis_name)
    return kernels.note_rescaled(y, x), mean, var * correction


def _normalise_by_instance(x: jax.Array, weight: Any, bias: Any, eps: float) -> OutputAndStats:
    correction = _bessel_correction(math.prod(x.shape[2:]), x, "Use a larger spatial size.")
    affine = check_shapes(x.shape[1:2], weight=weight, bias=bias)
    y, mean, var = group_norm(x, *affine, groups=x.shape[1], eps=eps)
    return y, mean.mean(0), var.mean(0) * correction


def _normalise_by_running_stats(
    x: jax.Array, mean: Any, var: Any, weight: Any, bias: Any, eps: float
) -> jax.Array:
    arrays = check_shapes(
        x.shape[1:2], running_mean=mean, running_var=var, weight=weight, bias=bias
    )
    return kernels.note_rescaled(kernels.batch_norm_inference(x, *arrays, eps=eps), x)


def _moving_average(old: jax.Array, new: jax.Array, momentum: jax.Array | float) -> jax.Array:
    """Move `old` towards `new`. The sum is taken in the dtype of `new`, which may be wider."""
    return ((1 - momentum) * old.astype(new.dtype) + momentum * new).astype(old.dtype)


def _functional_input(
    input: Any, mean: Any, var: Any, use_input_stats: bool, flag_name: str
) -> jax.Array:
    """Check the input of `batch_norm` or `instance_norm`, and which statistics came with it."""
    x = as_norm_input(input)
    if x.ndim < 2:
        raise ValueError(f"Expected an input of shape (N, channels, ...), got {x.shape}.")
    if check_flag(use_input_stats, flag_name) and (mean is not None or var is not None):
        raise ValueError(
            f"With {flag_name}=True, running_mean and running_var would have to change in place, "
            "which a function cannot do. Pass None for both, or use the layer, which keeps them."
        )
    if not use_input_stats and (mean is None or var is None):
        raise ValueError(f"With {flag_name}=False, pass both running_mean and running_var.")
    return x


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> jax.Array:
    """Normalise `(N, C, ...)` by the running statistics, or with `training=True` by the batch's.

    A function cannot update running statistics, so in training both must be None, and `momentum`
    has nothing to act on. `nn.BatchNorm2d` keeps them.
    """
    x = _functional_input(input, running_mean, running_var, training, "training")
    if training and x.shape[0] == 0:  # An empty batch has no statistics, and needs none.
        return x
    if training:
        return _normalise_by_batch(x, weight, bias, check_number(eps, "eps", 0))[0]
    return _normalise_by_running_stats(
        x, running_mean, running_var, weight, bias, check_number(eps, "eps", 0)
    )


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> jax.Array:
    """Normalise each channel of each example of `(N, C, ...)`.

    As in `batch_norm`, running statistics are only read, with `use_input_stats=False`.
    """
    x = _functional_input(input, running_mean, running_var, use_input_stats, "use_input_stats")
    if use_input_stats:
        return _normalise_by_instance(x, weight, bias, check_number(eps, "eps", 0))[0]
    return _normalise_by_running_stats(
        x, running_mean, running_var, weight, bias, check_number(eps, "eps", 0)
    )


class _RunningNorm(LoadingRules, Module):
    """The base of batch norm and instance norm. It owns and updates the running statistics."""

    _rank: ClassVar[int]

    weight: jax.Array | None
    bias: jax.Array | None
    running_mean: jax.Array | None
    running_var: jax.Array | None
    num_batches_tracked: jax.Array | None

    def __init__(
        self,
        num_features: int,
        eps: float,
        momentum: float | None,
        affine: bool,
        track_running_stats: bool,
        device: Any,
        dtype: Any,
        bias: bool,
    ) -> None:
        shape = (self._set_num_features(num_features),)
        self.eps = check_number(eps, "eps", 0)
        self.momentum = None if momentum is None else check_number(momentum, "momentum", 0, 1)
        self.affine = check_flag(affine, "affine")
        self.track_running_stats = check_flag(track_running_stats, "track_running_stats")
        self.weight, self.bias = declare_affine(shape, affine, bias, device, dtype)
        if track_running_stats:
            self.running_mean = declare_buffer(shape, zeros, device, dtype)
            self.running_var = declare_buffer(shape, ones, device, dtype)
            self.num_batches_tracked = declare_buffer(
                (), zeros, device, cast=False, export=jnp.int32
            )
        else:
            self.running_mean = self.running_var = self.num_batches_tracked = None

    def _set_num_features(self, num_features: Any) -> Any:
        """Store the number of channels, and return the size with which to declare the arrays."""
        self.num_features = check_int(num_features, "num_features")
        return self.num_features

    def _channels(self, x: jax.Array, axis: int) -> int:
        """The number of channels that `x` must have along `axis`."""
        return self.num_features

    def optional_on_load(self) -> tuple[str, ...]:
        """Older PyTorch files have no count of batches, so a file may leave that buffer out."""
        return ("num_batches_tracked",)

    def _normalise_by_input_stats(self, x: jax.Array) -> OutputAndStats:
        """Normalise by the input's own statistics."""
        raise NotImplementedError

    def _next_momentum(self) -> jax.Array | float:
        """This batch's weight in the running statistics. A batch norm also counts the batch."""
        raise NotImplementedError

    def _normalise(self, x: jax.Array) -> jax.Array:
        """Normalise `(N, C, ...)`. In training, also update the running statistics, if any."""
        old_mean, old_var = check_shapes(
            x.shape[1:2], running_mean=self.running_mean, running_var=self.running_var
        )
        has_running_stats = old_mean is not None and old_var is not None
        if has_running_stats and not self.training:
            return _normalise_by_running_stats(
                x, old_mean, old_var, self.weight, self.bias, self.eps
            )
        is_tracking = has_running_stats and self.track_running_stats
        if x.shape[0] == 0:  # An empty batch has no statistics. As in PyTorch, it still counts.
            if is_tracking:
                self._next_momentum()
            return x
        y, batch_mean, batch_var = self._normalise_by_input_stats(x)
        if is_tracking:
            require_stateful(self, "its running statistics")
            momentum = self._next_momentum()
            batch_mean, batch_var = jax.lax.stop_gradient((batch_mean, batch_var))
            new_mean = _moving_average(old_mean, batch_mean, momentum)
            new_var = _moving_average(old_var, batch_var, momentum)
            self.running_mean = sharded_like(new_mean, self.running_mean)
            self.running_var = sharded_like(new_var, self.running_var)
        return y

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        axis_name: Hashable | None = None,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        )
        self.axis_name = axis_name

    def forward(self, input: Any) -> jax.Array:
        x = as_norm_input(input)
        channels = self._channels(x, 1)
        # BatchNorm1d also takes an input that has no spatial axis.
        ranks = (0, 1) if self._rank == 1 else (self._rank,)
        expected = " or ".join(describe_layout("N", channels, rank) for rank in ranks)
        if x.ndim - 2 not in ranks:
            unbatched = x.ndim - 1 in ranks and x.shape[0] == channels
            fix = " Add a batch axis with x[None]." if unbatched else ""
            raise ValueError(f"Expected an input of shape {expected}, got {x.shape}.{fix}")
        if x.shape[1] != channels:
            raise wrong_channels_error(x, 1, channels, expected)
        return self._normalise(x)

    def _normalise_by_input_stats(self, x: jax.Array) -> OutputAndStats:
        return _normalise_by_batch(x, self.weight, self.bias, self.eps, self.axis_name)

    def _next_momentum(self) -> jax.Array | float:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        return 1 / self.num_batches_tracked if self.momentum is None else self.momentum

    def extra_repr(self) -> str:
        axis = "" if self.axis_name is None else f", axis_name={self.axis_name!r}"
        return super().extra_repr() + axis


class BatchNorm1d(_BatchNorm, init=False):
    """Normalises each channel of a batch of vectors or sequences.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, num_features)` or `(N, num_features, length)`. The statistics
    are taken over every axis but the channels. `BatchNorm2d` explains the two modes and the running
    statistics.

    Arguments:

    - `num_features`, `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`,
      `axis_name`: as for `BatchNorm2d`.

    >>> layer, y = nn.BatchNorm1d(1).init(0).step(jnp.array([[3.0], [7.0]]))
    >>> [round(value, 3) for value in y[:, 0].tolist()]
    [-1.0, 1.0]
    """

    _rank = 1


class BatchNorm2d(_BatchNorm, init=False):
    """Normalises each channel of a batch of images, over the batch and the pixels.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, num_features, height, width)`. In training mode, `mean` and
    `var` come from the batch, and the layer updates its running statistics, so call it through
    `step`:

        running = (1 - momentum) * running + momentum * batch_statistic

    The output uses the biased variance, and `running_var` the unbiased variance. In evaluation
    mode, `mean` and `var` are the running statistics. Ioffe and Szegedy, "Batch Normalization",
    2015.

    Arguments:

    - `num_features`: the number of channels.
    - `eps`: a small number that is added to the variance.
    - `momentum`: the weight of the new batch, from 0 to 1. None gives every batch so far an equal
      weight.
    - `affine`: whether the layer has a `weight` and a `bias`, which start as ones and zeros.
    - `track_running_stats`: whether to keep running statistics. Without them, both modes use the
      batch's statistics.
    - `device`, `dtype`: where the parameters and statistics are placed, and their floating dtype.
    - `bias`: whether an affine layer has a bias.
    - `axis_name`: an axis of `jax.vmap` or `jax.shard_map` that counts as part of the batch.

    >>> layer, y = nn.BatchNorm2d(1, momentum=0.5).init(0).step(jnp.full((2, 1, 4, 2), 6.0))
    >>> layer.running_mean.tolist()
    [3.0]
    """

    _rank = 2


class BatchNorm3d(_BatchNorm, init=False):
    """Normalises each channel of a batch of volumes, over the batch and the voxels.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, num_features, depth, height, width)`. `BatchNorm2d` explains
    the two modes and the running statistics.

    Arguments:

    - `num_features`, `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`,
      `axis_name`: as for `BatchNorm2d`.

    >>> layer, y = nn.BatchNorm3d(3).init(0).step(jnp.ones((2, 3, 2, 2, 4)))
    >>> y.shape, layer.running_mean.shape
    ((2, 3, 2, 2, 4), (3,))
    """

    _rank = 3


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if momentum is None and track_running_stats:
            raise ValueError("An instance norm counts no batches, so momentum must be a number.")
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        )

    def forward(self, input: Any) -> jax.Array:
        x = as_norm_input(input)
        require_channels(x, self._rank, self._channels(x, -self._rank - 1))
        return with_one_batch_axis(self._normalise, x, self._rank)

    def _normalise_by_input_stats(self, x: jax.Array) -> OutputAndStats:
        return _normalise_by_instance(x, self.weight, self.bias, self.eps)

    def _next_momentum(self) -> float:
        return check_number(self.momentum, "momentum")


class InstanceNorm1d(_InstanceNorm, init=False):
    """Normalises each channel of each sequence separately, over its length.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(..., num_features, length)`. By default the layer has no weight,
    bias or running statistics.

    Arguments:

    - `num_features`, `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`:
      as for `InstanceNorm2d`.

    >>> y = nn.InstanceNorm1d(2)(jnp.array([[3.0, 7.0], [50.0, 10.0]]))
    >>> [round(value, 3) for value in y.ravel().tolist()]
    [-1.0, 1.0, 1.0, -1.0]
    """

    _rank = 1


class InstanceNorm2d(_InstanceNorm, init=False):
    """Normalises each channel of each image separately, over its pixels.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(..., num_features, height, width)`. The variance is the biased
    one. By default the layer has no weight, bias or running statistics, and does the same in both
    modes. Ulyanov, Vedaldi and Lempitsky, "Instance Normalization", 2016.

    Arguments:

    - `num_features`: the number of channels.
    - `eps`: a small number that is added to the variance.
    - `momentum`: the weight of the new batch in the running statistics, from 0 to 1.
    - `affine`: whether the layer has a `weight` and a `bias`, which start as ones and zeros.
    - `track_running_stats`: whether to keep running statistics for evaluation mode. They follow the
      batch's mean of each image's statistics, so in training call the layer through `step`.
    - `device`, `dtype`: where the parameters and statistics are placed, and their floating dtype.
    - `bias`: whether an affine layer has a bias.

    >>> y = nn.InstanceNorm2d(1)(jnp.array([[[3.0, 7.0], [7.0, 3.0]]]))
    >>> [round(value, 3) for value in y.ravel().tolist()]
    [-1.0, 1.0, 1.0, -1.0]
    """

    _rank = 2


class InstanceNorm3d(_InstanceNorm, init=False):
    """Normalises each channel of each volume separately, over its voxels.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(..., num_features, depth, height, width)`. By default the layer
    has no weight, bias or running statistics.

    Arguments:

    - `num_features`, `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`:
      as for `InstanceNorm2d`.

    >>> layer = nn.InstanceNorm3d(3, affine=True).init(0)
    >>> layer(jnp.ones((3, 2, 2, 4))).shape, layer.weight.shape
    ((3, 2, 2, 4), (3,))
    """

    _rank = 3
