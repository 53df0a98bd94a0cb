"""What the channels-first layers share: their input's layout, and its errors."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

_AXIS_NAMES = {0: (), 1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def describe_layout(leading: str, channels: object, rank: int) -> str:
    """Spell out a shape for a message: `("N", 3, 2)` gives "(N, 3, height, width)"."""
    axes = [leading, str(channels), *_AXIS_NAMES[rank]]
    return f"({', '.join(axes)})"


def wrong_channels_error(x: jax.Array, axis: int, channels: int, expected: str) -> ValueError:
    """The error for an input whose `axis` is missing or does not hold `channels`."""
    message = f"Expected an input of shape {expected}, got {x.shape}."
    has_axis = -x.ndim <= axis < x.ndim
    has_next_axis = -x.ndim <= axis + 1 < x.ndim
    if has_axis and x.shape[axis] != channels and x.shape[-1] == channels:
        message += f" It looks channels-last. Use jnp.moveaxis(x, -1, {axis})."
    elif channels == 1 and has_next_axis and x.shape[-1] > 4:
        message += f" If it has no channel axis, add one with jnp.expand_dims(x, {axis})."
    return ValueError(message)


def require_channels(x: jax.Array, rank: int, channels: int | None = None) -> None:
    """Refuse anything but `(..., channels, *size)` with `rank` spatial axes."""
    if channels is None and x.ndim <= rank:
        expected = describe_layout("...", "channels", rank)
        raise ValueError(f"Expected an input of shape {expected}, got {x.shape}.")
    if channels is not None and (x.ndim <= rank or x.shape[-rank - 1] != channels):
        raise wrong_channels_error(x, -rank - 1, channels, describe_layout("...", channels, rank))


def kernel_spans(kernel_size: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """How many positions a kernel covers on each axis: 3 taps with a dilation of 2 cover 5."""
    return tuple(gap * (taps - 1) + 1 for taps, gap in zip(kernel_size, dilation, strict=True))


def require_spatial_size(x: jax.Array, min_size: Sequence[int]) -> None:
    """Refuse an input whose last axes are below `min_size`, so that no window would fit."""
    rank = len(min_size)
    if any(size < least for size, least in zip(x.shape[-rank:], min_size, strict=True)):
        raise too_small_error(x, min_size)


def too_small_error(x: jax.Array, min_size: Sequence[int]) -> ValueError:
    """The error for an input in which not even one window fits."""
    rank = len(min_size)
    # A short last axis of 1, 3 or 4 probably holds grey, RGB or RGBA channels.
    if rank > 1 and x.shape[-1] in (1, 3, 4) and x.shape[-1] < min(x.shape[-3:-1]):
        fix = f"If it is channels-last, use jnp.moveaxis(x, -1, {-rank - 1})."
    else:
        fix = "Use a larger input, or more padding."
    return ValueError(
        f"Expected a spatial size of at least {tuple(min_size)}, got an input of shape {x.shape}. "
        f"{fix}"
    )


def with_one_batch_axis(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, rank: int
) -> jax.Array:
    """Apply a function of `(N, C, *size)` to an input with any number of batch axes, or none."""
    batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    if len(batch) == 1:
        return function(x)
    y = function(x.reshape(math.prod(batch), *example))
    return y.reshape(*batch, *y.shape[1:])


def as_floating(x: jax.Array) -> jax.Array:
    """Convert integers and booleans to float32, so that a result is not rounded to their dtype."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)
