"""Moving values between the channels and the pixels, or among the channels."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.extend import Module, as_array, check_int
from pytreenet.nn._spatial import require_channels


def pixel_shuffle(input: Any, upscale_factor: int) -> jax.Array:
    """`nn.PixelShuffle` as a function."""
    x, factor = as_array(input), check_int(upscale_factor, "upscale_factor")
    require_channels(x, 2)
    *batch, channels, height, width = x.shape
    if channels % factor**2:
        raise ValueError(
            f"Expected channels that are a multiple of upscale_factor ** 2 = {factor**2}, got "
            f"{channels} in an input of shape {x.shape}."
        )
    channels //= factor**2
    blocks = x.reshape(*batch, channels, factor, factor, height, width)
    blocks = jnp.moveaxis(blocks, (-4, -3), (-3, -1))  # (..., height, factor, width, factor)
    # Under Explicit mesh axes, one reshape can merge only one run of axes, or split only one axis.
    return jax.lax.collapse(jax.lax.collapse(blocks, -2), -3, -1)


def pixel_unshuffle(input: Any, downscale_factor: int) -> jax.Array:
    """`nn.PixelUnshuffle` as a function."""
    x, factor = as_array(input), check_int(downscale_factor, "downscale_factor")
    require_channels(x, 2)
    *batch, channels, height, width = x.shape
    if height % factor or width % factor:
        raise ValueError(
            f"Expected a height and a width that are multiples of downscale_factor={factor}, got "
            f"an input of shape {x.shape}. Pad or crop it."
        )
    height, width = height // factor, width // factor
    rows = x.reshape(*batch, channels, height, factor, width * factor)
    blocks = rows.reshape(*batch, channels, height, factor, width, factor)
    blocks = jnp.moveaxis(blocks, (-3, -1), (-4, -3))  # (..., factor, factor, height, width)
    return blocks.reshape(*batch, channels * factor**2, height, width)


def channel_shuffle(input: Any, groups: int) -> jax.Array:
    """`nn.ChannelShuffle` as a function."""
    x, groups = as_array(input), check_int(groups, "groups")
    if x.ndim < 3 or x.shape[1] % groups:
        raise ValueError(
            f"Expected an input of shape (N, channels, *size) whose channels are a multiple of "
            f"groups={groups}, got {x.shape}."
        )
    batch, channels, *size = x.shape
    return x.reshape(batch, groups, channels // groups, *size).swapaxes(1, 2).reshape(x.shape)


def native_channel_shuffle(input: Any, groups: int) -> jax.Array:
    """PyTorch's second name for `channel_shuffle`."""
    return channel_shuffle(input, groups)


class PixelShuffle(Module):
    """Enlarges an image by spreading each group of `r * r` channels over a square of pixels.

        y[c, r * h + i, r * w + j] = x[(c * r + i) * r + j, h, w]

    The input is `(..., channels * r * r, height, width)` and the output is
    `(..., channels, height * r, width * r)`.

    Arguments:

    - `upscale_factor`: the factor `r`.

    >>> nn.PixelShuffle(2)(jnp.arange(4).reshape(4, 1, 1)).tolist()
    [[[0, 1], [2, 3]]]
    """

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = check_int(upscale_factor, "upscale_factor")

    def forward(self, input: Any) -> jax.Array:
        return pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module):
    """Shrinks an image by moving each square of `r * r` pixels into the channels.

        y[(c * r + i) * r + j, h, w] = x[c, r * h + i, r * w + j]

    It undoes `PixelShuffle`. The input is `(..., channels, height * r, width * r)` and the output
    is `(..., channels * r * r, height, width)`.

    Arguments:

    - `downscale_factor`: the factor `r`.

    >>> nn.PixelUnshuffle(2)(jnp.array([[[0, 1], [2, 3]]])).tolist()
    [[[0]], [[1]], [[2]], [[3]]]
    """

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = check_int(downscale_factor, "downscale_factor")

    def forward(self, input: Any) -> jax.Array:
        return pixel_unshuffle(input, self.downscale_factor)


class ChannelShuffle(Module):
    """Interleaves groups of channels, so that a grouped convolution after it mixes the groups.

        y[n, i * groups + g] = x[n, g * channels / groups + i]

    The input and the output are `(N, channels, *size)`, with at least one spatial axis.

    Arguments:

    - `groups`: the number of groups, which must divide the number of channels.

    >>> nn.ChannelShuffle(2)(jnp.arange(6).reshape(1, 6, 1)).ravel().tolist()
    [0, 3, 1, 4, 2, 5]
    """

    def __init__(self, groups: int) -> None:
        self.groups = check_int(groups, "groups")

    def forward(self, input: Any) -> jax.Array:
        return channel_shuffle(input, self.groups)
