"""The p-norm of each window."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pytreenet._base import widened
from pytreenet.extend import Module, as_array, check_number
from pytreenet.nn._pooling import Size, Windows, avg_pool, check_windows, max_pool
from pytreenet.nn._spatial import as_floating


def _check_norm_type(norm_type: float) -> float:
    if check_number(norm_type, "norm_type") == 0:
        raise ValueError("norm_type must not be 0, because the pool takes the root of that order.")
    return float(norm_type)


def _lp_pool(input: Any, norm_type: float, windows: Windows) -> jax.Array:
    x, p = as_floating(as_array(input)), _check_norm_type(norm_type)
    if math.isinf(p):
        sign = 1 if p > 0 else -1
        magnitude = x * jnp.sign(x)  # Unlike `jnp.abs`, this has PyTorch's gradient of 0 at 0.
        return sign * max_pool(sign * magnitude, windows)  # type: ignore[no-any-return]
    powers = widened(x) ** (int(p) if p.is_integer() else p)
    total = avg_pool(powers, windows) * math.prod(windows.kernel_size)
    # The root's slope at 0 is infinite. As in PyTorch, such a window passes no gradient.
    root = jnp.where(total == 0, 1, total) ** (1 / p)
    return jnp.where(total == 0, 0 if p > 0 else jnp.inf, root).astype(x.dtype)


def lp_pool1d(
    input: Any,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> jax.Array:
    """`nn.LPPool1d` as a function."""
    return _lp_pool(input, norm_type, check_windows(1, kernel_size, stride, 0, 1, ceil_mode))


def lp_pool2d(
    input: Any,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> jax.Array:
    """`nn.LPPool2d` as a function."""
    return _lp_pool(input, norm_type, check_windows(2, kernel_size, stride, 0, 1, ceil_mode))


def lp_pool3d(
    input: Any,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> jax.Array:
    """`nn.LPPool3d` as a function."""
    return _lp_pool(input, norm_type, check_windows(3, kernel_size, stride, 0, 1, ceil_mode))


class _LPPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.norm_type = _check_norm_type(norm_type)
        windows = check_windows(self._rank, kernel_size, stride, 0, 1, ceil_mode)
        self.kernel_size, self.stride, _, _, self.ceil_mode = windows

    def forward(self, input: Any) -> jax.Array:
        windows = check_windows(self._rank, self.kernel_size, self.stride, 0, 1, self.ceil_mode)
        return _lp_pool(input, self.norm_type, windows)


class LPPool1d(_LPPool, init=False):
    """Takes the p-norm of each window of a sequence.

        y = sum(x ** p for x in the window) ** (1 / p)

    As in PyTorch, a finite `p` takes no absolute value, and a window that overhangs the edge is
    filled with the mean of its powers. The input is `(..., channels, length)` and the output is
    `(..., channels, out_length)`. `AvgPool2d` gives the output's size.

    Arguments:

    - `norm_type`: the power `p`, which is not 0. Infinity takes the largest absolute value, and
      minus infinity the smallest.
    - `kernel_size`, `stride`, `ceil_mode`: as for `AvgPool2d`. A size is an int, or a tuple of one
      int.

    >>> nn.LPPool1d(1, 2)(jnp.array([[3.0, 4.0, 6.0, 8.0]])).tolist()
    [[7.0, 14.0]]
    """

    _rank = 1


class LPPool2d(_LPPool, init=False):
    """Takes the p-norm of each window of an image.

        y = sum(x ** p for x in the window) ** (1 / p)

    As in PyTorch, a finite `p` takes no absolute value, and a window that overhangs the edge is
    filled with the mean of its powers. The input is `(..., channels, height, width)` and the output
    is `(..., channels, out_height, out_width)`. `AvgPool2d` gives the output's size.

    Arguments:

    - `norm_type`: the power `p`, which is not 0. Infinity takes the largest absolute value, and
      minus infinity the smallest.
    - `kernel_size`, `stride`, `ceil_mode`: as for `AvgPool2d`. A size is one int for both axes, or
      a pair.

    >>> nn.LPPool2d(2, 2)(jnp.ones((1, 2, 4))).tolist()
    [[[2.0, 2.0]]]
    """

    _rank = 2


class LPPool3d(_LPPool, init=False):
    """Takes the p-norm of each window of a volume.

        y = sum(x ** p for x in the window) ** (1 / p)

    As in PyTorch, a finite `p` takes no absolute value, and a window that overhangs the edge is
    filled with the mean of its powers. The input is `(..., channels, depth, height, width)` and the
    output is `(..., channels, out_depth, out_height, out_width)`. `AvgPool2d` gives the output's
    size.

    Arguments:

    - `norm_type`: the power `p`, which is not 0. Infinity takes the largest absolute value, and
      minus infinity the smallest.
    - `kernel_size`, `stride`, `ceil_mode`: as for `AvgPool2d`. A size is one int for all three
      axes, or a triple.

    >>> nn.LPPool3d(2, (1, 2, 2))(jnp.ones((3, 2, 4, 6))).shape
    (3, 2, 2, 3)
    """

    _rank = 3
