"""Maxima and averages over windows: of a given size, or as many as the output needs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet import kernels
from pytreenet._base import widened
from pytreenet.extend import Module, as_array, check_flag, check_int, check_per_axis, check_sizes
from pytreenet.nn._arguments import changed_options
from pytreenet.nn._spatial import (
    as_floating,
    kernel_spans,
    require_channels,
    require_spatial_size,
    too_small_error,
    with_one_batch_axis,
)

Size = int | Sequence[int]
OutputSize = int | Sequence[int | None] | None
Ints = tuple[int, ...]


class _Windows(NamedTuple):
    """A pool's options, checked, with one number for each axis."""

    kernel_size: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    ceil_mode: bool

    def edges(self, x: jax.Array) -> tuple[tuple[int, int], ...]:
        """The padding `(before, after)` of each axis, including what `ceil_mode` adds.

        For example, take a length of 5, a kernel and a stride of 2, and no padding. Windows start
        at 0 and 2, and the result is `(0, 0)`. With `ceil_mode`, a third window starts at 4 and
        overhangs the input by one position, so the result is `(0, 1)`.
        """
        rank = len(self.stride)
        require_channels(x, rank)
        spans = kernel_spans(self.kernel_size, self.dilation)
        edges, min_size = [], []
        for size, span, stride, pad in zip(
            x.shape[-rank:], spans, self.stride, self.padding, strict=True
        ):
            max_overhang = stride - 1 if self.ceil_mode else 0
            min_size.append(max(span - 2 * pad - max_overhang, 1))
            last_that_fits = (size + 2 * pad - span + max_overhang) // stride
            # No window may start in the padding at the far end.
            last_that_starts_inside = (size + pad - 1) // stride
            last_window = min(last_that_fits, last_that_starts_inside)
            end = last_window * stride + span - pad
            edges.append((pad, max(pad, end - size)))
        require_spatial_size(x, min_size)
        return tuple(edges)


def _check_windows(
    rank: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
) -> _Windows:
    kernel_size = check_sizes(kernel_size, "kernel_size", rank)
    padding = check_sizes(padding, "padding", rank, 0)
    if any(2 * pad > size for pad, size in zip(padding, kernel_size, strict=True)):
        raise ValueError(
            f"padding must be at most half of kernel_size={kernel_size}, not {padding}."
        )
    stride = kernel_size if stride is None else check_sizes(stride, "stride", rank)
    dilation = check_sizes(dilation, "dilation", rank)
    return _Windows(kernel_size, stride, padding, dilation, check_flag(ceil_mode, "ceil_mode"))


def _refuse_indices(return_indices: bool) -> None:
    if check_flag(return_indices, "return_indices"):
        raise NotImplementedError(
            "return_indices=True is not supported. To unpool, use jax.vjp of the pool."
        )


def _check_divisor(divisor_override: int | None) -> int | None:
    return None if divisor_override is None else check_int(divisor_override, "divisor_override")


def _max_pool(input: Any, windows: _Windows, return_indices: bool = False) -> jax.Array:
    _refuse_indices(return_indices)
    x = as_array(input)
    pool = functools.partial(
        kernels.max_pool,
        window=windows.kernel_size,
        stride=windows.stride,
        padding=windows.edges(x),
        dilation=windows.dilation,
    )
    return with_one_batch_axis(pool, x, len(windows.stride))


def _window_counts(
    input_size: Ints, output_size: Ints, windows: _Windows, count_include_pad: bool
) -> Any:
    """The number of values that each window averages, as a NumPy array of shape `output_size`.

    For example, a length of 4 with a kernel of 3, a stride of 1 and a padding of 1 gives
    `[3, 3, 3, 3]`, or `[2, 3, 3, 2]` without `count_include_pad`.
    """
    counts_by_axis = []
    for axis, size in enumerate(input_size):
        pad = windows.padding[axis]
        counted_pad = pad if count_include_pad else 0
        starts = np.arange(output_size[axis]) * windows.stride[axis] - pad
        stops = starts + windows.kernel_size[axis]
        counts_by_axis.append(
            np.minimum(stops, size + counted_pad) - np.maximum(starts, -counted_pad)
        )
    return functools.reduce(np.multiply.outer, counts_by_axis)


def _avg_pool(
    input: Any,
    windows: _Windows,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    x = as_floating(as_array(input))
    rank = len(windows.stride)
    pool = functools.partial(
        kernels.sum_pool,
        window=windows.kernel_size,
        stride=windows.stride,
        padding=windows.edges(x),
    )
    total = with_one_batch_axis(pool, widened(x), rank)
    counts = _window_counts(x.shape[-rank:], total.shape[-rank:], windows, count_include_pad)
    divisor: Any
    if divisor_override is not None:
        divisor = _check_divisor(divisor_override)
    elif counts.min() == counts.max():
        divisor = int(counts.max())
    else:
        divisor = jax.lax.broadcast_to_rank(jnp.asarray(counts, total.dtype), total.ndim)
    return (total / divisor).astype(x.dtype)  # type: ignore[no-any-return]


def _check_output_size(output_size: OutputSize, rank: int) -> tuple[int | None, ...]:
    given = check_per_axis(output_size, "output_size", rank)
    return tuple(None if size is None else check_int(size, "output_size") for size in given)


def _adaptive_windows(
    x: jax.Array, output_size: OutputSize, rank: int
) -> tuple[Ints, _Windows | None]:
    """Return the output's size, and plain pooling windows if that size divides the input's."""
    require_channels(x, rank)
    input_size = x.shape[-rank:]
    if 0 in input_size:
        raise too_small_error(x, (1,) * rank)
    requested = zip(_check_output_size(output_size, rank), input_size, strict=True)
    out = tuple(size if wanted is None else wanted for wanted, size in requested)
    if any(size % bins for size, bins in zip(input_size, out, strict=True)):
        return out, None
    kernel_size = [size // bins for size, bins in zip(input_size, out, strict=True)]
    return out, _check_windows(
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
    indices = starts + np.arange((stops - starts).max())
    bins = jnp.take(x, np.minimum(indices, stops - 1), axis, mode="clip")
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
        return _avg_pool(x, windows)
    for axis in range(-rank, 0):
        bins, inside = _gather_bins(y, axis, out[axis])
        y = jnp.where(inside, bins, 0).sum(axis) / inside.sum(axis).astype(y.dtype)
    return y.astype(x.dtype)


def _adaptive_max_pool(
    rank: int, input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    _refuse_indices(return_indices)
    x = as_array(input)
    out, windows = _adaptive_windows(x, output_size, rank)
    if windows is not None and math.prod(out) > 1:
        return _max_pool(x, windows)
    # Taking the argmax, last axis first, sends the whole gradient to the first of equal values.
    # `max` would share the gradient among them.
    for axis in range(-1, -rank - 1, -1):
        bins, _ = _gather_bins(x, axis, out[axis])
        x = jnp.take_along_axis(bins, bins.argmax(axis, keepdims=True), axis).squeeze(axis)
    return x


def max_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> jax.Array:
    """`nn.MaxPool1d` as a function."""
    windows = _check_windows(1, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, windows, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> jax.Array:
    """`nn.MaxPool2d` as a function."""
    windows = _check_windows(2, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, windows, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> jax.Array:
    """`nn.MaxPool3d` as a function."""
    windows = _check_windows(3, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, windows, return_indices)


def avg_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    """`nn.AvgPool1d` as a function."""
    windows = _check_windows(1, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, windows, count_include_pad, divisor_override)


def avg_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    """`nn.AvgPool2d` as a function."""
    windows = _check_windows(2, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, windows, count_include_pad, divisor_override)


def avg_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    """`nn.AvgPool3d` as a function."""
    windows = _check_windows(3, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, windows, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool1d` as a function."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool2d` as a function."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool3d` as a function."""
    return _adaptive_avg_pool(3, input, output_size)


def adaptive_max_pool1d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    """`nn.AdaptiveMaxPool1d` as a function."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    """`nn.AdaptiveMaxPool2d` as a function."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    """`nn.AdaptiveMaxPool3d` as a function."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def _describe_pool(pool: Module, **defaults: Any) -> str:
    """Print a pool's windows, and any other option that differs from its default."""
    always = [f"{name}={getattr(pool, name)}" for name in ("kernel_size", "stride", "padding")]
    return ", ".join(always + changed_options(pool, **defaults))


class _MaxPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        _refuse_indices(return_indices)
        windows = _check_windows(self._rank, kernel_size, stride, padding, dilation, ceil_mode)
        self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode = windows

    def forward(self, input: Any) -> jax.Array:
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return _max_pool(input, _check_windows(self._rank, *options))

    def extra_repr(self) -> str:
        return _describe_pool(self, dilation=(1,) * self._rank, ceil_mode=False)


class MaxPool1d(_MaxPool, init=False):
    """Takes the largest value in each window of a sequence.

        y[c, p] = max(x[c, stride * p + dilation * t - padding] for t in the window)

    The input is `(..., channels, length)` and the output is `(..., channels, out_length)`.
    `MaxPool2d` gives the output's size.

    Arguments:

    - `kernel_size`, `stride`, `padding`, `dilation`: as for `MaxPool2d`. A size is an int, or a
      tuple of one int.
    - `return_indices`, `ceil_mode`: as for `MaxPool2d`.

    >>> nn.MaxPool1d(2, ceil_mode=True)(jnp.array([[1.0, 4.0, 3.0, 2.0, 5.0]])).tolist()
    [[4.0, 3.0, 5.0]]
    """

    _rank = 1


class MaxPool2d(_MaxPool, init=False):
    """Takes the largest value in each window of an image.

        y[c, p] = max(x[c, stride * p + dilation * t - padding] for t in the window)

    The input is `(..., channels, height, width)` and the output is
    `(..., channels, out_height, out_width)`. On each axis:

        out_size = (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1

    If a window's largest values are equal, the first takes the gradient. Each size below is one int
    for both axes, or a pair.

    Arguments:

    - `kernel_size`: the size of a window.
    - `stride`: the distance between two windows. It is `kernel_size` by default.
    - `padding`: the amount added at both ends of an axis, which counts as minus infinity. It is at
      most half of `kernel_size`.
    - `dilation`: the distance between two values of a window.
    - `return_indices`: it must be False. To unpool, use `jax.vjp` of the layer.
    - `ceil_mode`: whether to keep a last window that overhangs the edge, which rounds `out_size`
      up. That window must start before the padding at the far end.

    >>> nn.MaxPool2d(2)(jnp.arange(8.0).reshape(1, 2, 4)).tolist()
    [[[5.0, 7.0]]]
    """

    _rank = 2


class MaxPool3d(_MaxPool, init=False):
    """Takes the largest value in each window of a volume.

        y[c, p] = max(x[c, stride * p + dilation * t - padding] for t in the window)

    The input is `(..., channels, depth, height, width)` and the output is
    `(..., channels, out_depth, out_height, out_width)`. `MaxPool2d` gives the output's size.

    Arguments:

    - `kernel_size`, `stride`, `padding`, `dilation`: as for `MaxPool2d`. A size is one int for all
      three axes, or a triple.
    - `return_indices`, `ceil_mode`: as for `MaxPool2d`.

    >>> nn.MaxPool3d(2)(jnp.arange(8.0).reshape(1, 2, 2, 2)).tolist()
    [[[[7.0]]]]
    """

    _rank = 3


class _AvgPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        windows = _check_windows(self._rank, kernel_size, stride, padding, 1, ceil_mode)
        self.kernel_size, self.stride, self.padding, _, self.ceil_mode = windows
        self.count_include_pad = check_flag(count_include_pad, "count_include_pad")
        self.divisor_override = _check_divisor(divisor_override)

    def forward(self, input: Any) -> jax.Array:
        options = self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        windows = _check_windows(self._rank, *options)
        return _avg_pool(input, windows, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        return _describe_pool(self, ceil_mode=False, count_include_pad=True, divisor_override=None)


class AvgPool1d(_AvgPool, init=False):
    """Takes the mean of each window of a sequence.

        y[c, p] = sum(x[c, stride * p + t - padding] for t in the window) / count

    The input is `(..., channels, length)` and the output is `(..., channels, out_length)`.
    `AvgPool2d` gives the output's size and explains `count`.

    Arguments:

    - `kernel_size`, `stride`, `padding`: as for `AvgPool2d`. A size is an int, or a tuple of one
      int.
    - `ceil_mode`, `count_include_pad`, `divisor_override`: as for `AvgPool2d`.

    >>> nn.AvgPool1d(2, padding=1)(jnp.array([[2.0, 4.0, 6.0, 8.0]])).tolist()
    [[1.0, 5.0, 4.0]]
    """

    _rank = 1


class AvgPool2d(_AvgPool, init=False):
    """Takes the mean of each window of an image.

        y[c, p] = sum(x[c, stride * p + t - padding] for t in the window) / count

    `count` is the number of values in the window. The overhang that `ceil_mode` allows never
    counts.

    The input is `(..., channels, height, width)` and the output is
    `(..., channels, out_height, out_width)`. On each axis:

        out_size = (size + 2 * padding - kernel_size) // stride + 1

    Each size below is one int for both axes, or a pair.

    Arguments:

    - `kernel_size`: the size of a window.
    - `stride`: the distance between two windows. It is `kernel_size` by default.
    - `padding`: the number of zeros added at both ends of an axis. It is at most half of
      `kernel_size`.
    - `ceil_mode`: whether to keep a last window that overhangs the edge, which rounds `out_size`
      up. That window must start before the padding at the far end.
    - `count_include_pad`: whether `count` includes the zeros of the padding.
    - `divisor_override`: a positive int to use in place of `count`.

    >>> nn.AvgPool2d(2)(jnp.arange(8.0).reshape(1, 2, 4)).tolist()
    [[[2.5, 4.5]]]
    """

    _rank = 2


class AvgPool3d(_AvgPool, init=False):
    """Takes the mean of each window of a volume.

        y[c, p] = sum(x[c, stride * p + t - padding] for t in the window) / count

    The input is `(..., channels, depth, height, width)` and the output is
    `(..., channels, out_depth, out_height, out_width)`. `AvgPool2d` gives the output's size and
    explains `count`.

    Arguments:

    - `kernel_size`, `stride`, `padding`: as for `AvgPool2d`. A size is one int for all three axes,
      or a triple.
    - `ceil_mode`, `count_include_pad`, `divisor_override`: as for `AvgPool2d`.

    >>> nn.AvgPool3d(2)(jnp.arange(8.0).reshape(1, 2, 2, 2)).tolist()
    [[[[3.5]]]]
    """

    _rank = 3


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


class _AdaptiveMaxPool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        _refuse_indices(return_indices)
        self.output_size = _check_output_size(output_size, self._rank)

    def forward(self, input: Any) -> jax.Array:
        return _adaptive_max_pool(self._rank, input, self.output_size)


class AdaptiveMaxPool1d(_AdaptiveMaxPool, init=False):
    """Divides a sequence into a given number of windows, and takes the largest value of each.

        y[i] = max(x[floor(i * size / out_size) : ceil((i + 1) * size / out_size)])

    Windows overlap when `out_size` does not divide `size`. The input is `(..., channels, length)`
    and the output is `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: an int, or a tuple of one int. None keeps the size of an axis, and 1 pools the
      whole axis.
    - `return_indices`: it must be False. To unpool, use `jax.vjp` of the layer.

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
    - `return_indices`: it must be False. To unpool, use `jax.vjp` of the layer.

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
    - `return_indices`: it must be False. To unpool, use `jax.vjp` of the layer.

    >>> nn.AdaptiveMaxPool3d((None, 2, 1))(jnp.ones((2, 3, 4, 4))).shape
    (2, 3, 2, 1)
    """

    _rank = 3
