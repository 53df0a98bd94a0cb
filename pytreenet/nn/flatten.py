"""Merging and splitting axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from pytreenet.extend import Module, as_array, check_int
from pytreenet.nn._arguments import axis_index, axis_of


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included.

    The default keeps one batch axis. `Flatten(-3)` serves a batch of images and one alike.

    >>> nn.Flatten()(jnp.ones((4, 3, 2, 5))).shape
    (4, 30)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = axis_index(start_dim, "start_dim")
        self.end_dim = axis_index(end_dim, "end_dim")
        if start_dim > end_dim and (start_dim < 0) == (end_dim < 0):
            raise ValueError(f"start_dim={start_dim} comes after end_dim={end_dim}. Swap them.")

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        start = axis_of(x.shape, self.start_dim, "start_dim")
        end = axis_of(x.shape, self.end_dim, "end_dim")
        if start > end:
            raise ValueError(
                f"start_dim={self.start_dim} comes after end_dim={self.end_dim} in an input of "
                f"shape {x.shape}."
            )
        return jax.lax.collapse(x, start, end + 1)


class Unflatten(Module):
    """Splits the axis `dim` into `unflattened_size`, in which one size may be -1.

    >>> nn.Unflatten(1, (3, -1))(jnp.ones((4, 30))).shape
    (4, 3, 10)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        if not isinstance(unflattened_size, Sequence) or not unflattened_size:
            raise TypeError(f"unflattened_size must be a tuple of ints, not {unflattened_size!r}.")
        self.dim = axis_index(dim)
        self.unflattened_size = tuple(
            check_int(n, "unflattened_size", -1) for n in unflattened_size
        )
        if self.unflattened_size.count(-1) > 1:
            raise ValueError(f"unflattened_size may hold -1 only once, not {unflattened_size}.")

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        axis = axis_of(x.shape, self.dim)
        known = math.prod(n for n in self.unflattened_size if n != -1)
        parts = [x.shape[axis] // max(known, 1) if n == -1 else n for n in self.unflattened_size]
        if math.prod(parts) != x.shape[axis]:
            raise ValueError(
                f"Expected an axis {self.dim} that splits into {self.unflattened_size}, got an "
                f"input of shape {x.shape}."
            )
        return x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 1 :])
