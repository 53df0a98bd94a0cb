"""Checking a loss's target and weights against its input."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import describe, is_array, is_inexact, widened
from pytreenet.extend import Buffer, as_array, require_indices
from pytreenet.nn._inputs import broadcasts_to, require_rank


def input_and_target(input: Any, target: Any) -> tuple[jax.Array, jax.Array]:
    """Return both arrays in at least float32. Their shapes must be equal."""
    x, y = as_array(input), as_array(target, "The target")
    if x.shape != y.shape:
        if x.size == y.size:
            fix = "target.reshape(input.shape)"
        else:
            fix = "jnp.broadcast_to(target, input.shape)"
        raise ValueError(
            f"Expected a target of the input's shape, {x.shape}, got {y.shape}. "
            f"If that is meant, use {fix}."
        )
    return widened(x), widened(y)


def broadcast_operands(**operands: Any) -> list[jax.Array]:
    """The arrays in at least float32, all in the shape of the largest.

    Shapes that would broadcast to more than any of them has are refused. That is nearly always
    `(N, 1)` against `(N,)`, which compares every example with every other.
    """
    arrays = [widened(as_array(value, name)) for name, value in operands.items()]
    for largest in arrays:
        if all(broadcasts_to(array.shape, largest.shape) for array in arrays):
            return list(jnp.broadcast_arrays(*arrays))
    given = ", ".join(f"{name} {x.shape}" for name, x in zip(operands, arrays, strict=True))
    raise ValueError(
        f"Expected arrays that broadcast to the shape of one of them, got {given}. "
        "Reshape them to one shape."
    )


def scale_by(values: jax.Array, factor: Any, name: str) -> jax.Array:
    """Multiply `values` by a `factor` that broadcasts to their shape, unless `factor` is None."""
    if factor is None:
        return values
    factor = widened(as_array(factor, name))
    if not broadcasts_to(factor.shape, values.shape):
        raise ValueError(
            f"Expected a {name} that broadcasts to the input's shape, {values.shape}, "
            f"got {factor.shape}."
        )
    return values * lax.expand_dims(factor, range(values.ndim - factor.ndim))


def check_labels(
    target: Any, shape: tuple[int, ...], axis: int, ignore_index: int | None
) -> jax.Array:
    """Check `target` against scores of this shape, and return it as 32-bit or wider ints."""
    labels = as_array(target, "The target")
    expected = shape[:axis] + shape[axis + 1 :]
    if labels.shape != expected:
        if labels.shape == (*expected, 1):
            fix = "Use target.squeeze(-1)."
        elif labels.shape == shape:
            fix = f"For one-hot rows, use target.argmax({axis})."
        elif labels.shape == shape[:-1]:
            fix = "The classes go on axis 1: use jnp.moveaxis(input, -1, 1)."
        else:
            fix = "Give one label for each example."
        raise ValueError(
            f"Expected labels of shape {expected} for an input of shape {shape}, "
            f"got {labels.shape}. {fix}"
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"Labels must be integers, not {describe(labels)}. Use target.astype(int).")
    require_indices(target if is_array(target) else labels, "label", shape[axis], ignore_index)
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels


def expand_along(vector: jax.Array, axis: int, rank: int) -> jax.Array:
    """Reshape `vector` to `rank` axes, with its values along `axis`, so that it broadcasts."""
    return lax.expand_dims(vector, [other for other in range(rank) if other != axis])


def weight_by_class(values: jax.Array, weight: Any, axis: int) -> jax.Array:
    """Multiply `values` by one weight for each class along `axis`, unless `weight` is None."""
    if weight is None:
        return values
    weight = as_array(weight, "weight")
    require_rank(weight, 1, "class weights")
    if weight.shape != (values.shape[axis],):
        raise ValueError(
            f"Expected a weight for each of {values.shape[axis]} classes, got {len(weight)}."
        )
    return values * expand_along(widened(weight), axis, values.ndim)


def as_weight_buffer(weight: Any, name: str) -> jax.Array:
    """A loss module's weights, as a floating buffer."""
    if weight is not None:
        weight = as_array(weight, name)
        weight = weight if is_inexact(weight) else widened(weight)
    return Buffer(weight)
