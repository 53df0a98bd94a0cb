"""Taps: zeros that are added to values during a run, so that `jax.grad` can reach those values.

`jax.grad` gives gradients only for a function's arguments, and a blob is not an argument. So we add
an argument full of zeros to the blob. That changes no number, and the tap's gradient is the blob's:

    def loss(parameters, tap):
        hidden = fc1(x) + tap          # the blob "fc1"
        return fc2(hidden).sum()

    jax.grad(loss, 1)(parameters, zeros_like(hidden))    # d loss / d hidden

The taps must have the blobs' shapes, so `trace.gather` first runs the model on shapes alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet._base import is_inexact
from pytreenet.inspection.observer import Args, Kwargs


class Taps(NamedTuple):
    """The taps of one run, or their gradients, by name."""

    # Each array of a blob has a tap of its shape, or None if the array can have no gradient.
    blobs: dict[str, list[jax.Array | None]]
    # Each call has one scalar, which is added to all of its inputs. Its gradient is the sum of all
    # that the layer passes back, which is enough to show whether the backward pass made a NaN.
    inputs: dict[str, Any]


def tap_like(array: Any) -> jax.Array | None:
    """A tap for an array, or None for integers and keys.

    It holds negative zeros, because adding a positive zero would turn -0.0 into 0.0.
    """
    if not is_inexact(array):
        return None
    is_complex = jnp.issubdtype(array.dtype, jnp.complexfloating)
    if getattr(array, "weak_type", False) and not is_complex:
        return jnp.full(array.shape, -0.0)  # This is weakly typed too, so the blob stays so.
    return jnp.full_like(array, -0.0)


def with_tapped_inputs(
    args: Args, kwargs: Kwargs, tap: jax.Array, can_tap: Callable[[Any], bool]
) -> tuple[Args, Kwargs]:
    """A layer's inputs, with the scalar `tap` added to each array for which `can_tap` is true.

    Lists and dicts are left alone, because the layer may fill them for its caller. An array that
    is passed twice stays one object, because the layer may test `query is key`.
    """
    tapped_by_id: dict[int, jax.Array] = {}

    def tapped(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(tapped, value))
        if not isinstance(value, jax.Array) or not can_tap(value) or value.weak_type:
            return value
        if id(value) not in tapped_by_id:
            wide = jnp.promote_types(value.dtype, tap.dtype)
            tapped_by_id[id(value)] = (value.astype(wide) + tap.astype(wide)).astype(value.dtype)
        return tapped_by_id[id(value)]

    return tapped(args), {name: tapped(value) for name, value in kwargs.items()}
