"""Maxima and sums over sliding windows. Maxima are exact; sums accumulate in float32 or wider.

There are three ways to pool: compiled kernels, JAX on a CPU (`pool_slices.py`), and XLA's own
`reduce_window` on an accelerator. Where many windows overlap, a CPU pools one axis after another.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.kernels import pool_slices, portable
from pytreenet.kernels.backends import is_portable
from pytreenet.kernels.fusing import fused
from pytreenet.kernels.geometry import Geometry, Ints, Pairs, channels_first, channels_last
from pytreenet.kernels.llvm import pool as compiled
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.operation import Arrays, Operation, usable_target
from pytreenet.kernels.origins import note_same_padding
from pytreenet.kernels.sharding import batch_parallel

_FEWEST_ELEMENTS = 8192  # On a smaller input, a kernel does not repay its compilation.
_FEWEST_CHANNELS = 2  # The kernels' vectors lie along the channels.
_MOST_OVERLAP = 27  # With more windows over one pixel, a pass for each axis is faster.
_MOST_TAPS = 2**24  # A kernel counts the taps in float32.
_LONGEST_SUM = 1024  # A kernel adds tap after tap, and each addition can lose 1e-8 of the sum.


def max_pool(x: Array, *, window: Ints, stride: Ints, padding: Pairs, dilation: Ints) -> Array:
    """The largest value of each window of x `(N, C, *size)`. Padding never wins; a NaN always does.

    The gradient goes to the first winner in row-major order.
    """
    g = Geometry(x.shape[2:], window, stride, padding, dilation)
    y = fused("max_pool", x, windows=g)
    return note_same_padding(_max_pool(x, g) if y is None else y, x)


@partial(jax.jit, static_argnums=1)
def _max_pool(x: Array, g: Geometry) -> Array:
    return _pool(_Max, x, g)


@partial(jax.jit, static_argnames=("window", "stride", "padding"))
def sum_pool(x: Array, *, window: Ints, stride: Ints, padding: Pairs) -> Array:
    """The sum of each window of x `(N, C, *size)`, padded with zeros."""
    g = Geometry(x.shape[2:], window, stride, padding, (1,) * len(window))
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32)) if floating else x
    return _pool(_Sum, wide, g).astype(x.dtype)


def _pool(kind: Callable[[Geometry], Operation], x: Array, g: Geometry) -> Array:
    if 0 in g.out:
        return jnp.zeros((*x.shape[:2], *g.out), x.dtype)
    if is_portable():
        return portable.max_pool(x, g) if kind is _Max else portable.sum_pool(x, g)
    is_crowded = usable_target(x) is not None and _is_crowded(g)

    def run(x: Array) -> Array:
        x = channels_last(x)
        parts = pool_slices.axis_by_axis(g) if is_crowded else [g]
        for part in parts:
            (x,) = kind(part)(x)
        return channels_first(x)

    return batch_parallel(run, x, kept=2)


def is_worth_compiling(target: Target, x: Array) -> bool:
    """Whether to give a pass over x to a kernel. Checked mode is for tests, and takes any size."""
    return x.dtype == jnp.float32 and (target.checked or x.size >= _FEWEST_ELEMENTS)


def suits_one_pass(g: Geometry, channels: int) -> bool:
    """Whether the kernels pool these windows well.

    Each window must hold a pixel, and the padding at the start of an axis must not be negative.
    """
    if min(g.kernel, default=0) < 1:  # The JAX version raises the error for an empty window.
        return False
    if channels < _FEWEST_CHANNELS or 0 in g.out or g.taps > _MOST_TAPS or _is_crowded(g):
        return False
    has_pixel = all(inside.any(1).all() for _, inside in _places(g))
    return has_pixel and all(low >= 0 for low, _ in g.padding)


def _is_crowded(g: Geometry) -> bool:
    """Whether many windows overlap, along more than one axis."""
    overlap = compiled.overlap(g)
    return math.prod(overlap) > max(_MOST_OVERLAP, *overlap)


def _places(g: Geometry) -> Iterator[tuple[Any, Any]]:
    """For each axis, as arrays `(windows, taps)`: where a tap lies, and whether that is inside."""
    axes = zip(g.size, g.out, g.kernel, g.stride, g.padding, g.dilation, strict=True)
    for size, out, kernel, stride, (low, _), dilation in axes:
        places = np.add.outer(stride * np.arange(out) - low, dilation * np.arange(kernel))
        yield places, (places >= 0) & (places < size)


@partial(jax.jit, static_argnums=1)
def winners(x: Array, g: Geometry, arrays: Sequence[Array] = ()) -> tuple[Array, list[Array]]:
    """For a channels-last x: the tap that wins each window, and what each of `arrays` has there.

    Each pass picks the winners along one axis, from the last axis to the first, and carries x, the
    tap's number so far, and `arrays` along. Under a 2x2 window, `[[1, 5], [7, 2]]` first becomes
    `[5, 7]` with taps `[1, 0]`. Then 7 wins in row 1, so its tap is `1 * 2 + 0`.
    """
    taps = jnp.zeros(x.shape, np.int32)
    carried = [x, taps, *arrays]
    for axis, (places, inside) in reversed([*enumerate(_places(g), 1)]):
        # A tap in the padding stands for the window's first real tap, which changes no maximum.
        real = np.where(inside, np.arange(places.shape[1]), inside.argmax(1, keepdims=True))
        windows = [jnp.take(v, np.take_along_axis(places, real, 1), axis) for v in carried]
        numbers = real * math.prod(g.kernel[axis:])
        windows[1] += np.expand_dims(numbers, (*range(axis), *range(axis + 2, x.ndim + 1)))
        best = windows[0].argmax(axis + 1, keepdims=True)
        carried = [jnp.take_along_axis(v, best, axis + 1).squeeze(axis + 1) for v in windows]
    return carried[1].astype(compiled.tap_dtype(g)), carried[2:]


@partial(jax.jit, static_argnums=1)
def plain_max(x: Array, g: Geometry) -> Array:
    """`max_pool` in JAX, for a channels-last x."""
    if max(g.dilation) > 1:  # `reduce_window` has no gradient for dilated windows.
        return pool_slices.maxima(x, g)
    native = partial(pool_slices.reduce_window, lax.max, pool_slices.lowest(x), g=g)
    return lax.platform_dependent(x, cpu=partial(pool_slices.maxima, g=g), default=native)  # type: ignore[no-any-return]


@partial(jax.jit, static_argnums=1)
def _plain_sum(x: Array, g: Geometry) -> Array:
    native = partial(pool_slices.reduce_window, lax.add, 0, g=g)
    return lax.platform_dependent(x, cpu=partial(pool_slices.sums, g=g), default=native)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Pool(Operation):
    g: Geometry

    def suits(self, target: Target, *inputs: Any) -> bool:
        (x,) = inputs
        return is_worth_compiling(target, x) and suits_one_pass(self.g, x.shape[-1])

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Arrays,
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Any:
        taps = results[1] if len(results) > 1 else None
        return launch(compiled.pool_gradient, target, cotangents[0], taps, g=self.g)


@dataclass(frozen=True)
class _Max(_Pool):
    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        return (plain_max(*inputs, self.g),)

    def saved(self, *inputs: Any) -> tuple[Array, ...]:
        return (winners(*inputs, self.g)[0],)

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Any:
        return launch(compiled.max_pool, target, *inputs, g=self.g, save=save)


@dataclass(frozen=True)
class _Sum(_Pool):
    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        return (_plain_sum(*inputs, self.g),)

    def suits(self, target: Target, *inputs: Any) -> bool:
        return self.g.taps <= _LONGEST_SUM and super().suits(target, *inputs)

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Any:
        return launch(compiled.sum_pool, target, *inputs, g=self.g)
