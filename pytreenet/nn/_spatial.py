"""What the channels-first layers share: their input's layout, and its errors."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

_AXES = {0: (), 1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def layout(leading: str, channels: object, rank: int) -> str:
    """`(N, 3, height, width)`, for a message."""
    return f"({', '.join([leading, str(channels), *_AXES[rank]])})"


def wrong_channels(x: jax.Array, axis: int, channels: int, expected: str) -> ValueError:
    """The error for an input whose `axis` is missing or does not hold `channels`."""
    message = f"Expected an input of shape {expected}, got {x.shape}."
    if -x.ndim <= axis < x.ndim and x.shape[axis] != channels == x.shape[-1]:
        message += f" It looks channels-last. Use jnp.moveaxis(x, -1, {axis})."
    elif channels == 1 and -x.ndim <= axis + 1 < x.ndim and x.shape[-1] > 4:
        message += f" If it has no channel axis, add one with jnp.expand_dims(x, {axis})."
    return ValueError(message)


def require_channels(x: jax.Array, rank: int, channels: int | None = None) -> None:
    """Refuse anything but `(..., channels, *size)` with `rank` spatial axes."""
    if channels is None and x.ndim <= rank:
        expected = layout("...", "channels", rank)
        raise ValueError(f"Expected an input of shape {expected}, got {x.shape}.")
    if channels is not None and (x.ndim <= rank or x.shape[-rank - 1] != channels):
        raise wrong_channels(x, -rank - 1, channels, layout("...", channels, rank))


def too_small(x: jax.Array, least: Sequence[int]) -> ValueError:
    """The error for an input in which not even one window fits."""
    message = (
        f"Expected a spatial size of at least {tuple(least)}, got an input of shape {x.shape}."
    )
    if len(least) > 1 and x.shape[-1] in (1, 3, 4) and x.shape[-1] < min(x.shape[-3:-1]):
        return ValueError(
            f"{message} If it is channels-last, use jnp.moveaxis(x, -1, {-len(least) - 1})."
        )
    return ValueError(f"{message} Use a larger input, or more padding.")


def over_batch(function: Callable[[jax.Array], jax.Array], x: jax.Array, rank: int) -> jax.Array:
    """Apply a function of `(N, C, *size)` to an input with any number of batch axes, or none."""
    batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    if len(batch) == 1:
        return function(x)
    y = function(x.reshape(math.prod(batch), *example))
    return y.reshape(*batch, *y.shape[1:])


def floating(x: jax.Array) -> jax.Array:
    """`x`, with integers and booleans as float32, so that a result is not rounded to them."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)
