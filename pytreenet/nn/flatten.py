"""Merging and splitting axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from pytreenet.extend import Module, as_array, check_int
from pytreenet.nn._arguments import check_axis, resolve_axis


class Flatten(Module):
    """Merges a range of axes into one axis.

        (..., a, b, c, ...) -> (..., a * b * c, ...)

    The values keep their order. The default keeps one batch axis. `Flatten(-3)` works for a batch
    of images and for a single image.

    Arguments:

    - `start_dim`: the first axis to merge.
    - `end_dim`: the last axis to merge, which is included.

    >>> nn.Flatten()(jnp.ones((4, 3, 2, 2))).shape
    (4, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = check_axis(start_dim, "start_dim")
        self.end_dim = check_axis(end_dim, "end_dim")
        # If the signs differ, the order of the two axes depends on the input's rank.
        same_sign = (start_dim < 0) == (end_dim < 0)
        if same_sign and start_dim > end_dim:
            raise ValueError(f"start_dim={start_dim} comes after end_dim={end_dim}. Swap them.")

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        if x.ndim == 0 and {self.start_dim, self.end_dim} <= {0, -1}:
            return x.reshape(1)
        start = resolve_axis(x.shape, self.start_dim, "start_dim")
        end = resolve_axis(x.shape, self.end_dim, "end_dim")
        if start > end:
            raise ValueError(
                f"start_dim={self.start_dim} comes after end_dim={self.end_dim} in an input of "
                f"shape {x.shape}."
            )
        return jax.lax.collapse(x, start, end + 1)


class Unflatten(Module):
    """Splits one axis into several axes.

        (..., a * b * c, ...) -> (..., a, b, c, ...)

    The values keep their order.

    Arguments:

    - `dim`: the axis to split.
    - `unflattened_size`: the sizes of the new axes. One size may be -1, and is then inferred.

    >>> nn.Unflatten(1, (3, -1))(jnp.ones((4, 6))).shape
    (4, 3, 2)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        if not isinstance(unflattened_size, Sequence) or not unflattened_size:
            raise TypeError(f"unflattened_size must be a tuple of ints, not {unflattened_size!r}.")
        self.dim = check_axis(dim)
        self.unflattened_size = tuple(
            check_int(n, "unflattened_size", -1) for n in unflattened_size
        )
        if self.unflattened_size.count(-1) > 1:
            raise ValueError(f"unflattened_size may hold -1 only once, not {unflattened_size}.")

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        axis = resolve_axis(x.shape, self.dim)
        known = math.prod(size for size in self.unflattened_size if size != -1)
        parts = list(self.unflattened_size)
        if -1 in parts:
            parts[parts.index(-1)] = x.shape[axis] // max(known, 1)
        if math.prod(parts) != x.shape[axis]:
            raise ValueError(
                f"Expected an axis {self.dim} that splits into {self.unflattened_size}, got an "
                f"input of shape {x.shape}."
            )
        return x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 1 :])
