"""Maxima and averages over as many windows as the output needs."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import widened
from pytreenet.extend import Module, as_array, check_flag, check_int, check_per_axis
from pytreenet.nn._pooling import (
    Ints,
    MayReturnIndices,
    Windows,
    avg_pool,
    check_windows,
    max_pool,
    maxima_and_indices,
    take_windows,
)
from pytreenet.nn._spatial import as_floating, require_channels, too_small_error

OutputSize = int | Sequence[int | None] | None


def _check_output_size(output_size: OutputSize, rank: int) -> tuple[int | None, ...]:
    given = check_per_axis(output_size, "output_size", rank)
    return tuple(None if size is None else check_int(size, "output_size", 0) for size in given)


def _adaptive_windows(
    x: jax.Array, output_size: OutputSize, rank: int
) -> tuple[Ints, Windows | None]:
    """Return the output's size, and plain pooling windows if that size divides the input's.

    A single output needs no windows.
    """
    require_channels(x, rank)
    input_size = x.shape[-rank:]
    if 0 in input_size:
        raise too_small_error(x, (1,) * rank)
    requested = zip(_check_output_size(output_size, rank), input_size, strict=True)
    out = tuple(size if wanted is None else wanted for wanted, size in requested)
    if math.prod(out) in (0, 1) or any(
        size % bins for size, bins in zip(input_size, out, strict=True)
    ):
        return out, None
    kernel_size = [size // bins for size, bins in zip(input_size, out, strict=True)]
    return out, check_windows(
        rank, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False
    )


def _gather_bins(x: jax.Array, axis: int, num_bins: int) -> tuple[jax.Array, Any]:
    """Replace a negative `axis` by the two axes `(num_bins, longest bin)`, and return a mask too.

    Bin i runs from `floor(i * size / num_bins)` up to `ceil((i + 1) * size / num_bins)`. A short
    bin repeats its last entry, and the mask is false at the repeats. For example,
    `[a, b, c, d, e]` in 3 bins gives:

        bins       mask
        a b b      1 1 0
        b c d      1 1 1
        d e e      1 1 0
    """
    bounds = np.arange(num_bins + 1)[:, None] * x.shape[axis]
    starts = bounds[:-1] // num_bins
    stops = (bounds[1:] + num_bins - 1) // num_bins
    indices = starts + np.arange((stops - starts).max(initial=1))
    bins = take_windows(x, axis, np.minimum(indices, stops - 1))
    axes_before, axes_after = x.ndim + axis, -axis - 1
    mask_shape = (1,) * axes_before + indices.shape + (1,) * axes_after
    return bins, (indices < stops).reshape(mask_shape)


def _adaptive_avg_pool(rank: int, input: Any, output_size: OutputSize) -> jax.Array:
    x = as_floating(as_array(input))
    out, windows = _adaptive_windows(x, output_size, rank)
    y = widened(x)
    if math.prod(out) == 1:
        return y.mean(range(-rank, 0), keepdims=True).astype(x.dtype)
    if windows is not None:
        return avg_pool(x, windows)
    for axis in range(-rank, 0):
        bins, inside = _gather_bins(y, axis, out[axis])
        y = jnp.where(inside, bins, 0).sum(axis) / inside.sum(axis).astype(y.dtype)
    return y.astype(x.dtype)


def _adaptive_max_pool(
    rank: int, input: Any, output_size: OutputSize, return_indices: bool = False
) -> Any:
    x = as_array(input)
    return_indices = check_flag(return_indices, "return_indices")
    out, windows = _adaptive_windows(x, output_size, rank)
    if windows is not None:
        return max_pool(x, windows, return_indices)
    is_symbolic = any(map(jax.export.is_symbolic_dim, x.shape[-rank:]))
    if is_symbolic and math.prod(out) == 1 and not return_indices:  # NumPy cannot make the bins.
        return x.max(range(-rank, 0), keepdims=True)
    y, indices = maxima_and_indices(x, rank, lambda a, axis: _gather_bins(a, axis, out[axis])[0])
    return (y, indices) if return_indices else y


def adaptive_avg_pool1d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool1d` as a function."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool2d` as a function."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool3d` as a function."""
    return _adaptive_avg_pool(3, input, output_size)


def adaptive_max_pool1d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`nn.AdaptiveMaxPool1d` as a function."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`nn.AdaptiveMaxPool2d` as a function."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`nn.AdaptiveMaxPool3d` as a function."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_max_pool1d_with_indices(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """`adaptive_max_pool1d` that returns `(output, indices)`, whatever `return_indices` is."""
    return _adaptive_max_pool(1, input, output_size, True)


def adaptive_max_pool2d_with_indices(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """`adaptive_max_pool2d` that returns `(output, indices)`, whatever `return_indices` is."""
    return _adaptive_max_pool(2, input, output_size, True)


def adaptive_max_pool3d_with_indices(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """`adaptive_max_pool3d` that returns `(output, indices)`, whatever `return_indices` is."""
    return _adaptive_max_pool(3, input, output_size, True)


class _AdaptiveAvgPool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = _check_output_size(output_size, self._rank)

    def forward(self, input: Any) -> jax.Array:
        return _adaptive_avg_pool(self._rank, input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool, init=False):
    """Divides a sequence into a given number of windows, and takes the mean of each.

        y[i] = mean(x[floor(i * size / out_size) : ceil((i + 1) * size / out_size)])

    Windows overlap when `out_size` does not divide `size`. The input is `(..., channels, length)`
    and the output is `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: an int, or a tuple of one int. None keeps the size of an axis, and 1 pools the
      whole axis.

    >>> nn.AdaptiveAvgPool1d(2)(jnp.array([[1.0, 3.0, 7.0]])).tolist()
    [[2.0, 5.0]]
    """

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool, init=False):
    """Divides an image into a given number of windows, and takes the mean of each.

        y[i] = mean(x[floor(i * size / out_size) : ceil((i + 1) * size / out_size)])

    Each spatial axis is divided in this way. Windows overlap when `out_size` does not divide
    `size`. The input is `(..., channels, height, width)` and the output is
    `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: one int for both axes, or a pair. None keeps the size of an axis, and 1 pools
      the whole axis.

    >>> nn.AdaptiveAvgPool2d(1)(jnp.arange(8.0).reshape(1, 2, 4)).tolist()
    [[[3.5]]]
    """

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool, init=False):
    """Divides a volume into a given number of windows, and takes the mean of each.

        y[i] = mean(x[floor(i * size / out_size) : ceil((i + 1) * size / out_size)])

    Each spatial axis is divided in this way. Windows overlap when `out_size` does not divide
    `size`. The input is `(..., channels, depth, height, width)` and the output is
    `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: one int for all three axes, or a triple. None keeps the size of an axis, and 1
      pools the whole axis.

    >>> nn.AdaptiveAvgPool3d((None, 2, 1))(jnp.ones((2, 3, 4, 4))).shape
    (2, 3, 2, 1)
    """

    _rank = 3


class _AdaptiveMaxPool(MayReturnIndices):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(return_indices)
        self.output_size = _check_output_size(output_size, self._rank)

    def forward(self, input: Any) -> Any:
        return _adaptive_max_pool(self._rank, input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool, init=False):
    """Divides a sequence into a given number of windows, and takes the largest value of each.

        y[i] = max(x[floor(i * size / out_size) : ceil((i + 1) * size / out_size)])

    Windows overlap when `out_size` does not divide `size`. The input is `(..., channels, length)`
    and the output is `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: an int, or a tuple of one int. None keeps the size of an axis, and 1 pools the
      whole axis.
    - `return_indices`: as for `MaxPool2d`.

    >>> nn.AdaptiveMaxPool1d(2)(jnp.array([[1.0, 3.0, 7.0]])).tolist()
    [[3.0, 7.0]]
    """

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool, init=False):
    """Divides an image into a given number of windows, and takes the largest value of each.

        y[i] = max(x[floor(i * size / out_size) : ceil((i + 1) * size / out_size)])

    Each spatial axis is divided in this way. Windows overlap when `out_size` does not divide
    `size`. The input is `(..., channels, height, width)` and the output is
    `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: one int for both axes, or a pair. None keeps the size of an axis, and 1 pools
      the whole axis.
    - `return_indices`: as for `MaxPool2d`.

    >>> nn.AdaptiveMaxPool2d((1, 2))(jnp.arange(8.0).reshape(1, 2, 4)).tolist()
    [[[5.0, 7.0]]]
    """

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool, init=False):
    """Divides a volume into a given number of windows, and takes the largest value of each.

        y[i] = max(x[floor(i * size / out_size) : ceil((i + 1) * size / out_size)])

    Each spatial axis is divided in this way. Windows overlap when `out_size` does not divide
    `size`. The input is `(..., channels, depth, height, width)` and the output is
    `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: one int for all three axes, or a triple. None keeps the size of an axis, and 1
      pools the whole axis.
    - `return_indices`: as for `MaxPool2d`.

    >>> nn.AdaptiveMaxPool3d((None, 2, 1))(jnp.ones((2, 3, 4, 4))).shape
    (2, 3, 2, 1)
    """

    _rank = 3
