"""Padding the edges of an array."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.extend import as_array, check_choice
from pytreenet.nn._arguments import axis_index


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
    amounts = [axis_index(n, "pad") for n in pad]
    return pad_edges(x, [*zip(amounts[::2], amounts[1::2], strict=True)][::-1], mode, value)


def pad_edges(
    x: jax.Array, edges: Sequence[tuple[int, int]], mode: str, value: Any = None
) -> jax.Array:
    """Pad the last axes by `(low, high)` each, given in the axes' own order."""
    edges = [*[(0, 0)] * (x.ndim - len(edges)), *edges]
    if any(n + low + high < 0 for n, (low, high) in zip(x.shape, edges, strict=True)):
        raise ValueError(f"The padding crops more than an input of shape {x.shape} holds.")
    if mode == "constant":
        fill = jnp.asarray(0 if value is None else value, x.dtype)
        return jax.lax.pad(x, fill, [(low, high, 0) for low, high in edges])
    for axis, (low, high) in enumerate(edges):
        if low or high:
            x = _pad_axis(x, axis, low, high, mode)
    return x


def _pad_axis(x: jax.Array, axis: int, low: int, high: int, mode: str) -> jax.Array:
    """Slices of this axis alone. `jnp.pad` slices every axis, which a sharded batch refuses."""

    def part(x: jax.Array, start: int, stop: int | None) -> jax.Array:
        return jax.lax.slice_in_dim(x, start, stop, axis=axis)

    crop = max(-low, 0), min(high, 0) or None
    if mode == "circular":  # what wraps around is what the crop leaves
        x, crop = part(x, *crop), (0, None)
    size, low, high = x.shape[axis], max(low, 0), max(high, 0)
    amount = max(low, high)
    least = {"reflect": amount + 1, "circular": amount, "replicate": 1}[mode]
    if size < least:
        raise ValueError(
            f"Padding by {amount} in mode {mode!r} needs an axis of at least {least}, got {size}. "
            "Pad by less."
        )
    if mode == "reflect":
        before = jnp.flip(part(x, 1, low + 1), axis)
        after = jnp.flip(part(x, size - high - 1, size - 1), axis)
    elif mode == "replicate":
        before, after = part(x, 0, 1).repeat(low, axis), part(x, size - 1, size).repeat(high, axis)
    else:
        before, after = part(x, size - low, size), part(x, 0, high)
    return part(jnp.concatenate([before, x, after], axis), *crop)
