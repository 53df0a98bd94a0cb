"""Maxima and averages over windows of a given size."""

from typing import Any, ClassVar

import jax

from pytreenet.extend import Module, check_flag
from pytreenet.nn._pooling import (
    MayReturnIndices,
    Size,
    avg_pool,
    check_divisor,
    check_windows,
    describe_pool,
    max_pool,
)

# Pickles of earlier releases look the adaptive pools up in this module.
from pytreenet.nn.adaptive_pool import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
]


def max_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`nn.MaxPool1d` as a function."""
    windows = check_windows(1, kernel_size, stride, padding, dilation, ceil_mode)
    return max_pool(input, windows, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`nn.MaxPool2d` as a function."""
    windows = check_windows(2, kernel_size, stride, padding, dilation, ceil_mode)
    return max_pool(input, windows, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`nn.MaxPool3d` as a function."""
    windows = check_windows(3, kernel_size, stride, padding, dilation, ceil_mode)
    return max_pool(input, windows, return_indices)


def max_pool1d_with_indices(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` that returns `(output, indices)`, whatever `return_indices` is."""
    return max_pool1d(input, kernel_size, stride, padding, dilation, ceil_mode, True)


def max_pool2d_with_indices(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d` that returns `(output, indices)`, whatever `return_indices` is."""
    return max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode, True)


def max_pool3d_with_indices(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool3d` that returns `(output, indices)`, whatever `return_indices` is."""
    return max_pool3d(input, kernel_size, stride, padding, dilation, ceil_mode, True)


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
    windows = check_windows(1, kernel_size, stride, padding, 1, ceil_mode)
    return avg_pool(input, windows, count_include_pad, divisor_override)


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
    windows = check_windows(2, kernel_size, stride, padding, 1, ceil_mode)
    return avg_pool(input, windows, count_include_pad, divisor_override)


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
    windows = check_windows(3, kernel_size, stride, padding, 1, ceil_mode)
    return avg_pool(input, windows, count_include_pad, divisor_override)


class _MaxPool(MayReturnIndices):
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
        super().__init__(return_indices)
        windows = check_windows(self._rank, kernel_size, stride, padding, dilation, ceil_mode)
        self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode = windows

    def forward(self, input: Any) -> Any:
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return max_pool(input, check_windows(self._rank, *options), self.return_indices)

    def extra_repr(self) -> str:
        return describe_pool(
            self, dilation=(1,) * self._rank, return_indices=False, ceil_mode=False
        )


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
    - `return_indices`: whether to return `(output, indices)`, which `MaxUnpool2d` takes. An index
      is the int32 position of a maximum in its channel, counted row by row.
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
        windows = check_windows(self._rank, kernel_size, stride, padding, 1, ceil_mode)
        self.kernel_size, self.stride, self.padding, _, self.ceil_mode = windows
        self.count_include_pad = check_flag(count_include_pad, "count_include_pad")
        self.divisor_override = check_divisor(divisor_override)

    def forward(self, input: Any) -> jax.Array:
        options = self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        windows = check_windows(self._rank, *options)
        return avg_pool(input, windows, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        return describe_pool(self, ceil_mode=False, count_include_pad=True, divisor_override=None)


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
    - `divisor_override`: an int other than 0 to use in place of `count`.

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
