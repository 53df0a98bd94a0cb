"""What the pools share: their windows, and the maxima and averages over those."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim

from pytreenet import kernels
from pytreenet._base import widened
from pytreenet.extend import Module, as_array, check_flag, check_int, check_sizes
from pytreenet.nn._arguments import changed_options
from pytreenet.nn._spatial import (
    as_floating,
    kernel_spans,
    require_channels,
    require_spatial_size,
    with_one_batch_axis,
)

Size = int | Sequence[int]
Ints = tuple[int, ...]


class Windows(NamedTuple):
    """A pool's options, checked, with one number for each axis."""

    kernel_size: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    ceil_mode: bool

    def edges(self, x: jax.Array) -> tuple[tuple[int, int], ...]:
        """The padding `(before, after)` of each axis, including what `ceil_mode` adds.

        For example, take a length of 5, a kernel and a stride of 2, and no padding. Windows start
        at 0 and 2, and the result is `(0, 0)`. With `ceil_mode`, a third window starts at 4 and
        overhangs the input by one position, so the result is `(0, 1)`.
        """
        rank = len(self.stride)
        require_channels(x, rank)
        spans = kernel_spans(self.kernel_size, self.dilation)
        edges, min_size = [], []
        for size, span, stride, pad in zip(
            x.shape[-rank:], spans, self.stride, self.padding, strict=True
        ):
            max_overhang = stride - 1 if self.ceil_mode else 0
            min_size.append(max(span - 2 * pad - max_overhang, 1))
            # The last window must fit, and must not start in the padding at the far end.
            last_window = (size + min(2 * pad - span + max_overhang, pad - 1)) // stride
            end = last_window * stride + span - pad
            edges.append((pad, max_dim(pad, end - size) if self.ceil_mode else pad))
        require_spatial_size(x, min_size)
        return tuple(edges)


def check_windows(
    rank: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
) -> Windows:
    kernel_size = check_sizes(kernel_size, "kernel_size", rank)
    padding = check_sizes(padding, "padding", rank, 0)
    if any(2 * pad > size for pad, size in zip(padding, kernel_size, strict=True)):
        raise ValueError(
            f"padding must be at most half of kernel_size={kernel_size}, not {padding}."
        )
    is_default = stride is None or (isinstance(stride, Sequence) and len(stride) == 0)
    stride = kernel_size if is_default else check_sizes(stride, "stride", rank)
    dilation = check_sizes(dilation, "dilation", rank)
    return Windows(kernel_size, stride, padding, dilation, check_flag(ceil_mode, "ceil_mode"))


def check_divisor(divisor_override: int | None) -> int | None:
    if divisor_override is None:
        return None
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0. Pass None to divide by the count.")
    return check_int(divisor_override, "divisor_override", -sys.maxsize)


def take_windows(x: jax.Array, axis: int, places: Any) -> jax.Array:
    """Replace a negative `axis` by the two axes of `places`, a NumPy array `(windows, taps)`."""
    if np.array_equal(places.ravel(), np.arange(places.size)):  # The windows tile the axis.
        tiled = jax.lax.slice_in_dim(x, 0, places.size, axis=axis)
        return tiled.reshape(*x.shape[:axis], *places.shape, *x.shape[x.ndim + axis + 1 :])
    return jnp.take(x, places, axis, mode="clip")


def maxima_and_indices(
    x: jax.Array, rank: int, windows_on: Callable[[jax.Array, int], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The largest value of each window, and its index among the flattened last `rank` axes.

    `windows_on(array, axis)` replaces a negative axis by the two axes `(windows, taps)`. The last
    axis is pooled first, so that the first of equal values wins in row-major order, and takes the
    whole gradient. As in PyTorch, a window's last NaN wins over everything.
    """
    size = x.shape[-rank:]
    numbered = jnp.arange(math.prod(size), dtype=jnp.int32).reshape(size)
    indices = jnp.zeros_like(x, jnp.int32) + jax.lax.broadcast_to_rank(numbered, x.ndim)
    for axis in range(-1, -rank - 1, -1):
        x, indices = windows_on(x, axis), windows_on(indices, axis)
        along_axis = [1] * x.ndim
        along_axis[axis] = x.shape[axis]
        taps = np.arange(x.shape[axis], dtype=np.int32).reshape(along_axis)
        last_nan = jnp.where(jnp.isnan(x), taps, -1).max(axis, keepdims=True)
        wins = taps == jnp.where(last_nan < 0, x.argmax(axis, keepdims=True), last_nan)
        x, indices = x.sum(axis, x.dtype, where=wins), indices.sum(axis, jnp.int32, where=wins)
    return x, indices


def _window_places(size: int, axis: int, windows: Windows, edges: tuple[int, int]) -> Any:
    """The positions `(windows, taps)` that a pool reads on one axis.

    A tap in the padding reads its window's nearest real tap, which changes no maximum. So a length
    of 4 with a kernel of 3, a stride of 2 and a padding of 1 gives `[[0, 0, 1], [1, 2, 3]]`.
    """
    taps = windows.dilation[axis] * np.arange(windows.kernel_size[axis])
    starts = np.arange(-edges[0], size + edges[1] - taps[-1], windows.stride[axis])
    places = starts[:, None] + taps
    first = np.where(places >= 0, places, size).min(1, keepdims=True)
    last = np.where(places < size, places, -1).max(1, keepdims=True)
    if (first > last).any():
        raise ValueError(
            f"With dilation={windows.dilation}, a window holds only padding on an axis of {size}, "
            "so it has no index to return. Use a larger input, or less padding."
        )
    return np.clip(places, first, last)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _max_pool_with_indices(
    x: jax.Array, windows: Windows, edges: tuple[tuple[int, int], ...]
) -> tuple[jax.Array, jax.Array]:
    def windows_on(array: jax.Array, axis: int) -> jax.Array:
        return take_windows(array, axis, _window_places(x.shape[axis], axis, windows, edges[axis]))

    return maxima_and_indices(x, len(edges), windows_on)


def max_pool(input: Any, windows: Windows, return_indices: bool = False) -> Any:
    x = as_array(input)
    if check_flag(return_indices, "return_indices"):
        return _max_pool_with_indices(x, windows, windows.edges(x))
    pool = functools.partial(
        kernels.max_pool,
        window=windows.kernel_size,
        stride=windows.stride,
        padding=windows.edges(x),
        dilation=windows.dilation,
    )
    return with_one_batch_axis(pool, x, len(windows.stride))


def _window_counts(
    input_size: Ints, output_size: Ints, windows: Windows, count_include_pad: bool
) -> Any:
    """The number of values that each window averages, as an array of shape `output_size`.

    For example, a length of 4 with a kernel of 3, a stride of 1 and a padding of 1 gives
    `[3, 3, 3, 3]`, or `[2, 3, 3, 2]` without `count_include_pad`.
    """
    # A symbolic size, as in an exported model, is known only when the program runs.
    xp: Any = np if all(isinstance(size, int) for size in input_size) else jnp
    counts_by_axis = []
    for axis, size in enumerate(input_size):
        pad = windows.padding[axis]
        counted_pad = pad if count_include_pad else 0
        starts = xp.arange(output_size[axis]) * windows.stride[axis] - pad
        stops = starts + windows.kernel_size[axis]
        counts_by_axis.append(
            xp.minimum(stops, size + counted_pad) - xp.maximum(starts, -counted_pad)
        )
    return functools.reduce(lambda a, b: xp.tensordot(a, b, 0), counts_by_axis)


def avg_pool(
    input: Any,
    windows: Windows,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    x = as_floating(as_array(input))
    rank = len(windows.stride)
    pool = functools.partial(
        kernels.sum_pool,
        window=windows.kernel_size,
        stride=windows.stride,
        padding=windows.edges(x),
    )
    total = with_one_batch_axis(pool, widened(x), rank)
    counts = _window_counts(x.shape[-rank:], total.shape[-rank:], windows, count_include_pad)
    divisor: Any
    if divisor_override is not None:
        divisor = check_divisor(divisor_override)
    elif isinstance(counts, np.ndarray) and counts.min() == counts.max():
        divisor = int(counts.max())
    else:
        divisor = jax.lax.broadcast_to_rank(jnp.asarray(counts, total.dtype), total.ndim)
    return (total / divisor).astype(x.dtype)  # type: ignore[no-any-return]


def describe_pool(pool: Module, **defaults: Any) -> str:
    """Print a pool's windows, and any other option that differs from its default."""
    always = [f"{name}={getattr(pool, name)}" for name in ("kernel_size", "stride", "padding")]
    return ", ".join(always + changed_options(pool, **defaults))


class MayReturnIndices(Module):
    """The base of the max pools.

    `return_indices` becomes a field only if it is True. So a pool in a pickle from before there was
    such a field has the same tree structure as a new one.
    """

    return_indices = False

    def __init__(self, return_indices: bool) -> None:
        if check_flag(return_indices, "return_indices"):
            self.return_indices = True
