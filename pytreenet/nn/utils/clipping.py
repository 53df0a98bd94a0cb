"""Clipping gradients, for a training loop of your own. A `Trainer` takes optax's clipping rules."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import describe, is_array, is_inexact, warn_if_discarded, widened
from pytreenet.extend import check_number

T = TypeVar("T")


def get_total_norm(tensors: Any, norm_type: float = 2.0) -> jax.Array:
    """The norm of all floating arrays in a pytree, as if they were one vector.

        total = sum(abs(x) ** norm_type) ** (1 / norm_type)

    `norm_type` is a positive number. `float("inf")` gives the largest magnitude.

    >>> float(nn.utils.get_total_norm({"a": jnp.array([3.0]), "b": jnp.array(4.0)}))
    5.0
    """
    order = math.inf if str(norm_type) == "inf" else check_number(norm_type, "norm_type", 0)
    if not order:
        raise ValueError("norm_type must be above 0. Use 2 for the usual norm.")
    sizes = [jnp.abs(widened(array)) for array in _floating_arrays(tensors) if array.size]
    if not sizes:
        return jnp.zeros(())
    if order == math.inf:
        # XLA's maximum on the CPU can pass over a NaN, which a sum cannot.
        has_nan = sum(jnp.isnan(size).sum() for size in sizes) > 0
        return jnp.where(has_nan, jnp.nan, jnp.stack([size.max() for size in sizes]).max())
    return jnp.stack([(size**order).sum() for size in sizes]).sum() ** (1 / order)


def clip_grad_norm(grads: T, max_norm: Any, norm_type: float = 2.0) -> tuple[T, jax.Array]:
    """Returns the gradients, scaled to a total norm of at most `max_norm`, and their old norm.

        clipped = grads * min(max_norm / (get_total_norm(grads, norm_type) + 1e-6), 1)

    `grads` is any pytree, such as what `jax.grad` gives for a model. `max_norm` may be traced.

    >>> clipped, norm = nn.utils.clip_grad_norm(jnp.array([3.0, 4.0]), 1.0)
    >>> [round(x, 3) for x in clipped.tolist()], float(norm)
    ([0.6, 0.8], 5.0)
    """
    warn_if_discarded("clip_grad_norm", "grads, norm", "nn.utils")
    norm = get_total_norm(grads, norm_type)
    factor = jnp.minimum(_limit(max_norm, "max_norm") / (norm + 1e-6), 1)
    clipped = jax.tree.map(lambda x: (x * factor).astype(x.dtype) if is_inexact(x) else x, grads)
    return clipped, norm


def clip_grad_value(grads: T, clip_value: Any) -> T:
    """Returns the gradients with each element limited to `clip_value` on either side of zero.

    >>> nn.utils.clip_grad_value(jnp.array([-3.0, 0.5]), 1.0).tolist()
    [-1.0, 0.5]
    """
    warn_if_discarded("clip_grad_value", "grads", "nn.utils")
    _floating_arrays(grads)
    limit = _limit(clip_value, "clip_value")

    def clip(x: Any) -> Any:
        return jnp.clip(x, -limit, limit).astype(x.dtype) if is_inexact(x) else x

    return jax.tree.map(clip, grads)  # type: ignore[no-any-return]


def _limit(value: Any, name: str) -> Any:
    is_scalar = isinstance(value, jax.Array) and value.ndim == 0
    return value if is_scalar else check_number(value, name, 0)


def _floating_arrays(tree: Any) -> list[Any]:
    leaves = [tree] if isinstance(tree, Iterator) else jax.tree.leaves(tree)
    for leaf in leaves:
        if not is_array(leaf) and not hasattr(leaf, "dtype"):
            raise TypeError(
                f"Expected a pytree of arrays, and found {describe(leaf)}. "
                "Pass the gradients, as jax.grad returned them, or a list of arrays."
            )
    return [leaf for leaf in leaves if is_inexact(leaf)]
