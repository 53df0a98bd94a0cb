"""Padding the edges of an array."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.extend import as_array, check_choice
from pytreenet.kernels import note_padding
from pytreenet.nn._arguments import check_axis


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> jax.Array:
    """Pad by `(before, after)` for the last axis, then for the one before it, and so on.

    A negative amount crops. `mode` is "constant" (with `value`, 0 by default), "reflect",
    "replicate" or "circular".

    >>> F.pad(jnp.array([1, 2, 3]), (2, 1), "reflect").tolist()
    [3, 2, 1, 2, 3, 2]
    """
    x = as_array(input)
    check_choice(mode, "mode", ("constant", "reflect", "replicate", "circular"))
    if not isinstance(pad, Sequence) or not all(hasattr(n, "__index__") for n in pad):
        raise TypeError(f"pad must be a flat tuple of ints, last axis first, not {pad!r}.")
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(
            f"pad must hold two amounts an axis, for at most the {x.ndim} axes of an input of "
            f"shape {x.shape}; got {tuple(pad)}."
        )
    if mode != "constant" and value is not None and value != 0:
        raise ValueError(f"value= has no meaning with mode={mode!r}. Leave it out.")
    amounts = [check_axis(n, "pad") for n in pad]
    last_axis_first = list(zip(amounts[::2], amounts[1::2], strict=True))
    return pad_edges(x, last_axis_first[::-1], mode, value)


def pad_edges(
    x: jax.Array, edges: Sequence[tuple[int, int]], mode: str, value: Any = None
) -> jax.Array:
    """Pad the last axes by `(low, high)` each, given in the axes' own order."""
    unpadded_axes = [(0, 0)] * (x.ndim - len(edges))
    edges = [*unpadded_axes, *edges]
    if any(size + low + high < 0 for size, (low, high) in zip(x.shape, edges, strict=True)):
        raise ValueError(f"The padding crops more than an input of shape {x.shape} holds.")
    if mode == "constant":
        fill = jnp.asarray(0 if value is None else value, x.dtype)
        padded = jax.lax.pad(x, fill, [(low, high, 0) for low, high in edges])
        return note_padding(padded, tuple(edges))
    for axis, (low, high) in enumerate(edges):
        if low or high:
            x = note_padding(_pad_axis(x, axis, low, high, mode), tuple(edges))
    return x


def _pad_axis(x: jax.Array, axis: int, low: int, high: int, mode: str) -> jax.Array:
    """Pad one axis with slices of `x`. A negative amount crops.

    With `low=2` and `high=1`, `[a, b, c]` becomes:

        reflect      c b | a b c | b
        replicate    a a | a b c | c
        circular     b c | a b c | a

    `jnp.pad` is not used because it slices every axis, which fails on a sharded batch.
    """

    def part(x: jax.Array, start: int, stop: int | None) -> jax.Array:
        return jax.lax.slice_in_dim(x, start, stop, axis=axis)

    crop_start = max(-low, 0)
    crop_stop = high if high < 0 else None
    if mode == "circular":  # This mode crops first, so only the remaining values wrap around.
        x = part(x, crop_start, crop_stop)
        crop_start, crop_stop = 0, None
    size = x.shape[axis]
    low, high = max(low, 0), max(high, 0)
    amount = max(low, high)
    min_size = {"reflect": amount + 1, "circular": amount, "replicate": 1}[mode]
    if size < min_size:
        raise ValueError(
            f"Padding by {amount} in mode {mode!r} needs an axis of at least {min_size}, "
            f"got {size}. Pad by less."
        )
    if mode == "reflect":
        before = jnp.flip(part(x, 1, low + 1), axis)
        after = jnp.flip(part(x, size - high - 1, size - 1), axis)
    elif mode == "replicate":
        before = part(x, 0, 1).repeat(low, axis)
        after = part(x, size - 1, size).repeat(high, axis)
    else:
        before = part(x, size - low, size)
        after = part(x, 0, high)
    return part(jnp.concatenate([before, x, after], axis), crop_start, crop_stop)
