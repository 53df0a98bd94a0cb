"""Pools of channels-last arrays in JAX's own operations, as a CPU runs them fastest.

A small window is a few shifted slices, combined in one fused loop. Its gradient is one loop too
(see `phases.py`), whereas XLA's gradient scatters an element at a time. A large window is pooled
one axis after another.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.kernels import nans, phases
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.xla_loops import materialize, total

Pool = Callable[[Array, Geometry], Array]

_MOST_TAPS = 27  # One loop unrolls at most this many taps.

# LLVM unrolls a loop over few channels, and then vectorises the loop around it, badly. Up to this
# many channels, a flat loop and a further pass to rearrange its result are faster.
_FEW_CHANNELS = 24


def maxima(x: Array, g: Geometry) -> Array:
    return _pool(_max, _long_max, x, g)


def sums(x: Array, g: Geometry) -> Array:
    return _pool(_sum, partial(reduce_window, lax.add, 0), x, g)


def reduce_window(combine: Callable[..., Array], neutral: float, x: Array, g: Geometry) -> Array:
    """XLA's own pool, for windows with no dilation."""
    edges, start = ((0, 0), *g.padding, (0, 0)), np.array(neutral, x.dtype)
    y: Array = lax.reduce_window(x, start, combine, (1, *g.kernel, 1), (1, *g.stride, 1), edges)
    return y


def axis_by_axis(g: Geometry) -> Iterator[Geometry]:
    """g as one pool for each axis. The last axis is first, so ties go in row-major order."""
    size = g.size
    for axis in reversed(range(g.rank)):
        along_axis = _along(axis, replace(g, size=size))
        yield along_axis
        size = along_axis.out


def _pool(small: Pool, long: Pool, x: Array, g: Geometry) -> Array:
    """Pool by `small` where the taps can be unrolled, and by `long` along any other axis."""
    if g.taps <= _MOST_TAPS:
        return small(x, g)
    for part in axis_by_axis(g):
        x = small(x, part) if part.taps <= _MOST_TAPS else long(x, part)
    return x


def _along(axis: int, g: Geometry) -> Geometry:
    """The windows of g along one axis, leaving the others as they are."""

    def only(values: tuple[Any, ...], neutral: object) -> tuple[Any, ...]:
        return tuple(v if i == axis else neutral for i, v in enumerate(values))

    return Geometry(
        g.size, only(g.kernel, 1), only(g.stride, 1), only(g.padding, (0, 0)), only(g.dilation, 1)
    )


def lowest(x: Array) -> float:
    """The lowest value of x's dtype, with which a max pool pads."""
    return -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min


def _tangent(t: Array, y: Array, g: Geometry, winner: Array | None = None) -> Array:
    """The tangent of y: for each window, t at its `winner`, or else summed over all its taps.

    Training needs the transpose of this map to be fast. So the transpose is written out, as
    `spread`, and JAX derives this map from it.
    """
    tables = list(phases.shifts(g).values())
    has_few_channels = isinstance(y.shape[-1], int) and y.shape[-1] <= _FEW_CHANNELS
    flat = has_few_channels and len(tables) == 1 and jax.default_backend() == "cpu"

    def reads(v: Array) -> list[Array]:
        parts = phases.reads(materialize(v), g)
        return [lax.collapse(part, 1)[:, None] if flat else part for part in parts]

    shape = (1, -1, 1) if flat else (1, *phases.interleave((1,) * g.rank, g.stride), 1)
    taps = [jnp.asarray(table.reshape(shape)) for table in tables]
    # For each shift, a mask says which inputs take the gradient of the window at that shift.
    if winner is None:
        takes = [tap < g.taps for tap in taps]
    else:
        takes = [jnp.equal(won, tap) for won, tap in zip(reads(winner), taps, strict=True)]

    def spread(cotangent: Array) -> Array:
        parts = zip(takes, reads(cotangent), strict=True)
        x = materialize(total(jnp.where(taken, part, 0) for taken, part in parts))
        return _merge_flat(x, g, y.shape[-1]) if flat else phases.merge(x, g)

    tangent: Array = jax.linear_transpose(spread, y)(t)[0]
    return tangent


def _merge_flat(x: Array, g: Geometry, channels: int) -> Array:
    """Turn `(N, phases, cells * C)` into `(N, *size, C)` by a gather, which copies whole pixels."""
    cells, count = phases.cells(g), math.prod(g.stride) * math.prod(phases.cells(g))
    order = phases.interleave(range(g.rank, 2 * g.rank), range(g.rank))
    index = lax.iota(np.int32, count).reshape(*g.stride, *cells).transpose(order)
    index = materialize(phases.merge(index[None], g).ravel())
    pixels = x.reshape(x.shape[0], count, channels).at[:, index]
    x = pixels.get(mode="promise_in_bounds", unique_indices=True)
    return x.reshape(x.shape[0], *g.size, channels)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max(x: Array, g: Geometry) -> Array:
    return reduce(nans.maximum, g.shifted(g.padded(x, fill=lowest(x))))


@_max.defjvp
def _max_jvp(g: Geometry, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (t,) = primals, tangents
    y = materialize(_max(x, g))
    parts = g.shifted(g.padded(x, fill=lowest(x)))
    inside = g.shifted(g.padded(jnp.ones((1, *g.size, 1), bool)))
    # The winner is not found by comparing with y. XLA may compute x once for y and again here,
    # with other roundings, and then no tap would equal y.
    winner, best = jnp.full(y.shape, -1, np.int32), jnp.full_like(y, lowest(x))
    for tap in reversed(range(g.taps)):
        wins = ((parts[tap] >= best) & inside[tap]) | jnp.isnan(parts[tap])
        winner, best = jnp.where(wins, tap, winner), jnp.maximum(best, parts[tap])
    return y, _tangent(t, y, g, winner)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum(x: Array, g: Geometry) -> Array:
    return total(g.shifted(g.padded(x)))


@_sum.defjvp
def _sum_jvp(g: Geometry, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = _sum(primals[0], g)
    return y, _tangent(tangents[0], y, g)


def _long_max(x: Array, g: Geometry) -> Array:
    """For windows along one axis: find each winner, then read it."""
    axis = g.kernel.index(g.taps)
    corners = g.stride[axis] * jnp.arange(g.out[axis]) - g.padding[axis][0]
    places = corners[:, None] + g.dilation[axis] * jnp.arange(g.taps)[None]
    inside = (places >= 0) & (places < g.size[axis])
    # A tap in the padding reads its window's first real element instead, which changes no maximum.
    first = jnp.take_along_axis(places, inside.argmax(1, keepdims=True), 1)
    windows = jnp.take(
        jnp.moveaxis(x, axis + 1, -1), jnp.where(inside, places, first), -1, mode="clip"
    )
    y = jnp.take_along_axis(windows, windows.argmax(-1, keepdims=True), -1)[..., 0]
    y = jnp.where(lax.expand_dims(inside.any(1), range(y.ndim - 1)), y, lowest(x))
    return jnp.moveaxis(y, -1, axis + 1)
