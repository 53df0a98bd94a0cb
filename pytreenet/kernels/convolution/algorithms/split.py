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

# The most values to hold in temporaries at once: about what a CPU's last cache does.
SCRATCH = 7_000_000


def by_groups(ungrouped: Map) -> Map:
    """Extend a map to groups. In x, w and y alike, each group is a run of the last axis."""

    @functools.wraps(ungrouped)
    def grouped(a: Array, b: Array, g: Geometry) -> Array:
        if g.groups == 1:
            return ungrouped(a, b, g)
        a, b = (v.reshape(*v.shape[:-1], g.groups, -1) for v in (a, b))
        one = replace(g, groups=1)
        out = jax.vmap(lambda a, b: ungrouped(a, b, one), -2, -2)(a, b)
        return out.reshape(*out.shape[:-2], -1)

    return grouped


def by_examples(run: Map, role: str, most: int) -> Map:
    """Run a map on at most `most` examples at a time, so that its temporaries stay in cache."""

    def chunked(a: Array, b: Array, g: Geometry) -> Array:
        batch = len(a)
        if batch <= most:
            return run(a, b, g)
        divisors = (n for n in range(most, most // 2, -1) if batch % n == 0)
        size = next(divisors, math.ceil(batch / math.ceil(batch / most)))

        def chunks(v: Array) -> Array:
            v = jnp.pad(v, [(0, -batch % size)] + [(0, 0)] * (v.ndim - 1))
            return v.reshape(-1, size, *v.shape[1:])

        if role == "weight_grad":
            parts: Array = lax.map(lambda pair: run(pair[0], pair[1], g), (chunks(a), chunks(b)))
            return parts.sum(0)
        return lax.collapse(lax.map(lambda part: run(part, b, g), chunks(a)), 0, 2)[:batch]

    return chunked


def by_members(run: Map, has_axis: tuple[bool, ...], together: bool) -> Map:
    """Run a map on each member, all at once or in turn. `has_axis` marks the operands to split."""

    def each(a: Array, b: Array, g: Geometry) -> Array:
        def one(member: tuple[Array | None, ...]) -> Array:
            return run(
                a if member[0] is None else member[0], b if member[1] is None else member[1], g
            )

        members = tuple(v if has else None for v, has in zip((a, b), has_axis, strict=True))
        result: Array = jax.vmap(one)(members) if together else lax.map(one, members)
        return result

    return each
