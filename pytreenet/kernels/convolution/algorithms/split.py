"""Run a map piecewise: by groups of channels, by chunks of the batch, or by vmapped members."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pytreenet.kernels.geometry import Geometry

Map = Callable[[Array, Array, Geometry], Array]

# Temporaries may hold this many values at once, which is about the size of a CPU's last cache.
SCRATCH = 7_000_000


def by_groups(ungrouped: Map) -> Map:
    """Extend a map to groups. In x, w and y alike, each group is a run of the last axis."""

    @functools.wraps(ungrouped)
    def grouped(a: Array, b: Array, g: Geometry) -> Array:
        if g.groups == 1:
            return ungrouped(a, b, g)
        a, b = (v.reshape(*v.shape[:-1], g.groups, -1) for v in (a, b))
        one_group = replace(g, groups=1)
        out = jax.vmap(lambda a, b: ungrouped(a, b, one_group), in_axes=-2, out_axes=-2)(a, b)
        return out.reshape(*out.shape[:-2], -1)

    return grouped


def by_examples(run: Map, role: str, most: int) -> Map:
    """Run a map on at most `most` examples at a time, so that its temporaries stay in cache."""

    def chunked(a: Array, b: Array, g: Geometry) -> Array:
        batch = len(a)
        if batch <= most:
            return run(a, b, g)
        size = _chunk_size(batch, most)

        def chunks(v: Array) -> Array:
            v = jnp.pad(v, [(0, -batch % size)] + [(0, 0)] * (v.ndim - 1))
            return v.reshape(-1, size, *v.shape[1:])

        if role == "weight_grad":
            parts: Array = lax.map(lambda pair: run(pair[0], pair[1], g), (chunks(a), chunks(b)))
            return parts.sum(0)
        return lax.collapse(lax.map(lambda part: run(part, b, g), chunks(a)), 0, 2)[:batch]

    return chunked


def _chunk_size(batch: int, most: int) -> int:
    """A large divisor of the batch, which needs no padding, or else the size of even chunks."""
    for size in range(most, most // 2, -1):
        if batch % size == 0:
            return size
    return math.ceil(batch / math.ceil(batch / most))


def by_members(run: Map, has_axis: tuple[bool, ...], together: bool) -> Map:
    """Run a map on each member, all at once or in turn. `has_axis` marks the operands to split."""

    def of_all_members(a: Array, b: Array, g: Geometry) -> Array:
        def of_member(operands: tuple[Array | None, ...]) -> Array:
            own_a, own_b = operands  # None stands for an operand that all members share.
            return run(a if own_a is None else own_a, b if own_b is None else own_b, g)

        members = tuple(v if has else None for v, has in zip((a, b), has_axis, strict=True))
        result: Array = jax.vmap(of_member)(members) if together else lax.map(of_member, members)
        return result

    return of_all_members
