"""Batch and instance norms that find out their number of channels."""

from collections.abc import Hashable
from typing import Any, cast

import jax

from pytreenet.extend import Undrawn, as_array, complete_parameter, declare_buffer
from pytreenet.nn._spatial import require_channels
from pytreenet.nn.batchnorm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    _BatchNorm,
    _InstanceNorm,
    _RunningNorm,
)

_UNKNOWN = cast(int, None)


class _LazyNorm(_RunningNorm, init=False):
    """Reads `num_features` off the arrays. With no arrays, any number of channels fits."""

    @property
    def num_features(self) -> int:  # type: ignore[override]
        array = self.running_mean if self.weight is None else self.weight
        return _UNKNOWN if array is None else array.shape[-1]

    def _set_num_features(self, num_features: Any) -> None:
        return None

    def _channels(self, x: jax.Array, axis: int) -> int:
        if self.num_features is _UNKNOWN and -x.ndim <= axis < x.ndim:
            return x.shape[axis]
        return self.num_features

    def _complete(self, channels: int) -> None:
        self.weight = complete_parameter(self.weight, (channels,))
        self.bias = complete_parameter(self.bias, (channels,))
        for name in ("running_mean", "running_var"):
            old = getattr(self, name)
            if isinstance(old, Undrawn):
                setattr(self, name, declare_buffer((channels,), old.init, old.placement, old.dtype))


class _LazyBatchNorm(_LazyNorm, _BatchNorm):
    def __init__(
        self,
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
        options = _check_eps(eps), momentum, affine, track_running_stats, device, dtype
        _BatchNorm.__init__(self, _UNKNOWN, *options, bias=bias, axis_name=axis_name)

    def build(self, input: Any) -> None:
        shape = as_array(input).shape
        if len(shape) < 2:
            raise ValueError(f"Expected an input of shape (N, channels, ...), got {shape}.")
        self._complete(shape[1])


class _LazyInstanceNorm(_LazyNorm, _InstanceNorm):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        options = _check_eps(eps), momentum, affine, track_running_stats, device, dtype
        _InstanceNorm.__init__(self, _UNKNOWN, *options, bias=bias)

    def build(self, input: Any) -> None:
        x = as_array(input)
        require_channels(x, self._rank)
        self._complete(x.shape[-self._rank - 1])


def _check_eps(eps: float) -> float:
    """`eps` comes first here, where the other norms have their number of channels."""
    if isinstance(eps, int) and eps > 0:
        raise TypeError(
            f"A lazy norm takes no number of channels, and would use {eps} as its eps. "
            "Leave it out."
        )
    return eps


class LazyBatchNorm1d(_LazyBatchNorm, BatchNorm1d, init=False):
    """A `BatchNorm1d` that takes `num_features` from `init`'s example or from loaded weights.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, channels)` or `(N, channels, length)`.
    Until the layer is built, `num_features` is None.

    Arguments:

    - `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`, `axis_name`: as
      for `BatchNorm2d`.

    >>> nn.LazyBatchNorm1d().init(0, jnp.ones((2, 3, 4))).num_features
    3
    """


class LazyBatchNorm2d(_LazyBatchNorm, BatchNorm2d, init=False):
    """A `BatchNorm2d` that takes `num_features` from `init`'s example or from loaded weights.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, channels, height, width)`.
    Until the layer is built, `num_features` is None.

    Arguments:

    - `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`, `axis_name`: as
      for `BatchNorm2d`.

    >>> nn.LazyBatchNorm2d().init(0, jnp.ones((2, 3, 4, 5))).num_features
    3
    """


class LazyBatchNorm3d(_LazyBatchNorm, BatchNorm3d, init=False):
    """A `BatchNorm3d` that takes `num_features` from `init`'s example or from loaded weights.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, channels, depth, height, width)`.
    Until the layer is built, `num_features` is None.

    Arguments:

    - `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`, `axis_name`: as
      for `BatchNorm2d`.

    >>> nn.LazyBatchNorm3d().init(0, jnp.ones((2, 3, 4, 5, 2))).num_features
    3
    """


class LazyInstanceNorm1d(_LazyInstanceNorm, InstanceNorm1d, init=False):
    """An `InstanceNorm1d` that takes `num_features` from `init`'s example or from loaded weights.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(..., channels, length)`.
    Until the layer is built, `num_features` is None. Unlike
    `InstanceNorm1d`, it has a weight, a bias and running statistics by default.

    Arguments:

    - `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`: as
      for `InstanceNorm2d`.

    >>> nn.LazyInstanceNorm1d().init(0, jnp.ones((2, 3, 4))).num_features
    3
    """


class LazyInstanceNorm2d(_LazyInstanceNorm, InstanceNorm2d, init=False):
    """An `InstanceNorm2d` that takes `num_features` from `init`'s example or from loaded weights.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(..., channels, height, width)`.
    Until the layer is built, `num_features` is None. Unlike
    `InstanceNorm2d`, it has a weight, a bias and running statistics by default.

    Arguments:

    - `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`: as
      for `InstanceNorm2d`.

    >>> nn.LazyInstanceNorm2d().init(0, jnp.ones((2, 3, 4, 5))).num_features
    3
    """


class LazyInstanceNorm3d(_LazyInstanceNorm, InstanceNorm3d, init=False):
    """An `InstanceNorm3d` that takes `num_features` from `init`'s example or from loaded weights.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(..., channels, depth, height, width)`.
    Until the layer is built, `num_features` is None. Unlike
    `InstanceNorm3d`, it has a weight, a bias and running statistics by default.

    Arguments:

    - `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`: as
      for `InstanceNorm2d`.

    >>> nn.LazyInstanceNorm3d().init(0, jnp.ones((2, 3, 4, 5, 2))).num_features
    3
    """
