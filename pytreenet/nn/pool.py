"""Maxima and averages over windows: of a given size, or as many as the output needs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet import kernels
from pytreenet._base import widened
from pytreenet.extend import Module, as_array, check_flag, check_int, check_per_axis, check_sizes
from pytreenet.nn._spatial import floating, over_batch, require_channels, too_small

Size = int | Sequence[int]
OutputSize = int | Sequence[int | None] | None
Ints = tuple[int, ...]


class _Windows(NamedTuple):
    """A pool's options, checked, with one number for each axis."""

    kernel_size: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    ceil_mode: bool

    def edges(self, x: jax.Array) -> tuple[tuple[int, int], ...]:
        """The padding of each axis, with what `ceil_mode` adds for a last, partial window."""
        rank = len(self.stride)
        require_channels(x, rank)
        edges, least = [], []
        for n, k, s, p, d in zip(x.shape[-rank:], *self[:4], strict=True):
            span, overhang = d * (k - 1) + 1, s - 1 if self.ceil_mode else 0
            least.append(max(span - 2 * p - overhang, 1))
            # No window may start in the padding at the far end.
            last = min((n + 2 * p - span + overhang) // s, (n + p - 1) // s)
            edges.append((p, max(p, last * s + span - n - p)))
        if any(n < need for n, need in zip(x.shape[-rank:], least, strict=True)):
            raise too_small(x, least)
        return tuple(edges)


def _windows(
    rank: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
) -> _Windows:
    kernel, pads = (
        check_sizes(kernel_size, "kernel_size", rank),
        check_sizes(padding, "padding", rank, 0),
    )
    if any(2 * p > k for p, k in zip(pads, kernel, strict=True)):
        raise ValueError(f"padding must be at most half of kernel_size={kernel}, not {pads}.")
    steps = kernel if stride is None else check_sizes(stride, "stride", rank)
    gaps = check_sizes(dilation, "dilation", rank)
    return _Windows(kernel, steps, pads, gaps, check_flag(ceil_mode, "ceil_mode"))


def _refuse_indices(return_indices: bool) -> None:
    if check_flag(return_indices, "return_indices"):
        raise NotImplementedError(
            "return_indices=True is not supported. To unpool, use jax.vjp of the pool."
        )


def _divisor(divisor_override: int | None) -> int | None:
    return None if divisor_override is None else check_int(divisor_override, "divisor_override")


def _max_pool(input: Any, w: _Windows, return_indices: bool = False) -> jax.Array:
    _refuse_indices(return_indices)
    x = as_array(input)
    options: dict[str, Any] = {"window": w.kernel_size, "stride": w.stride, "dilation": w.dilation}
    pool = functools.partial(kernels.max_pool, padding=w.edges(x), **options)
    return over_batch(pool, x, len(w.stride))


def _avg_pool(
    input: Any, w: _Windows, count_include_pad: bool = True, divisor_override: int | None = None
) -> jax.Array:
    x, rank = floating(as_array(input)), len(w.stride)
    options = {"window": w.kernel_size, "stride": w.stride, "padding": w.edges(x)}
    total = over_batch(functools.partial(kernels.sum_pool, **options), widened(x), rank)
    lengths = []
    for n, out, k, s, p in zip(x.shape[-rank:], total.shape[-rank:], *w[:3], strict=True):
        start, margin = np.arange(out) * s - p, p if count_include_pad else 0
        lengths.append(np.minimum(start + k, n + margin) - np.maximum(start, -margin))
    counts = functools.reduce(np.multiply.outer, lengths)
    divisor: Any = _divisor(divisor_override) or int(counts.max())
    if divisor_override is None and counts.min() < divisor:
        divisor = jax.lax.broadcast_to_rank(jnp.asarray(counts, total.dtype), total.ndim)
    return (total / divisor).astype(x.dtype)  # type: ignore[no-any-return]


def _output_size(output_size: OutputSize, rank: int) -> tuple[int | None, ...]:
    given = check_per_axis(output_size, "output_size", rank)
    return tuple(None if size is None else check_int(size, "output_size") for size in given)


def _adaptive_sizes(
    x: jax.Array, output_size: OutputSize, rank: int
) -> tuple[Ints, _Windows | None]:
    """The output's size, and the windows if they are all alike and tile the input."""
    require_channels(x, rank)
    size = x.shape[-rank:]
    if 0 in size:
        raise too_small(x, (1,) * rank)
    out = tuple(m or n for m, n in zip(_output_size(output_size, rank), size, strict=True))
    if any(n % m for n, m in zip(size, out, strict=True)):
        return out, None
    return out, _windows(rank, [n // m for n, m in zip(size, out, strict=True)], None, 0, 1, False)


def _bins(x: jax.Array, axis: int, out: int) -> tuple[jax.Array, Any]:
    """Split a negative `axis` into `(out, longest)`, and tell which entries lie in their bin.

    Bin i covers `floor(i * size / out)` to `ceil((i + 1) * size / out)`. A short one repeats its
    last entry.
    """
    bounds = np.arange(out + 1)[:, None] * x.shape[axis]
    start, stop = bounds[:-1] // out, -(-bounds[1:] // out)
    index = start + np.arange((stop - start).max())
    bins = jnp.take(x, np.minimum(index, stop - 1), axis, mode="clip")
    return bins, (index < stop).reshape(*[1] * (x.ndim + axis), *index.shape, *[1] * (-axis - 1))


def _adaptive_avg_pool(rank: int, input: Any, output_size: OutputSize) -> jax.Array:
    x = floating(as_array(input))
    out, windows = _adaptive_sizes(x, output_size, rank)
    y = widened(x)
    if math.prod(out) == 1:
        return y.mean(range(-rank, 0), keepdims=True).astype(x.dtype)
    if windows is not None:
        return _avg_pool(x, windows)
    for axis in range(-rank, 0):
        bins, inside = _bins(y, axis, out[axis])
        y = jnp.where(inside, bins, 0).sum(axis) / inside.sum(axis).astype(y.dtype)
    return y.astype(x.dtype)


def _adaptive_max_pool(
    rank: int, input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    _refuse_indices(return_indices)
    x = as_array(input)
    out, windows = _adaptive_sizes(x, output_size, rank)
    if windows is not None and math.prod(out) > 1:
        return _max_pool(x, windows)
    # argmax, last axis first, sends the gradient to the first of equal values; max would share it.
    for axis in range(-1, -rank - 1, -1):
        bins, _ = _bins(x, axis, out[axis])
        x = jnp.take_along_axis(bins, bins.argmax(axis, keepdims=True), axis).squeeze(axis)
    return x


def max_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> jax.Array:
    """`nn.MaxPool1d` as a function."""
    windows = _windows(1, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, windows, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> jax.Array:
    """`nn.MaxPool2d` as a function."""
    windows = _windows(2, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, windows, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> jax.Array:
    """`nn.MaxPool3d` as a function."""
    windows = _windows(3, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, windows, return_indices)


def avg_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    """`nn.AvgPool1d` as a function."""
    windows = _windows(1, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, windows, count_include_pad, divisor_override)


def avg_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    """`nn.AvgPool2d` as a function."""
    windows = _windows(2, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, windows, count_include_pad, divisor_override)


def avg_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    """`nn.AvgPool3d` as a function."""
    windows = _windows(3, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, windows, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool1d` as a function."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool2d` as a function."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: OutputSize) -> jax.Array:
    """`nn.AdaptiveAvgPool3d` as a function."""
    return _adaptive_avg_pool(3, input, output_size)


def adaptive_max_pool1d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    """`nn.AdaptiveMaxPool1d` as a function."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    """`nn.AdaptiveMaxPool2d` as a function."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(
    input: Any, output_size: OutputSize, return_indices: bool = False
) -> jax.Array:
    """`nn.AdaptiveMaxPool3d` as a function."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def _shown(pool: Module, **defaults: Any) -> str:
    """A pool's windows, and those of its other options that differ from these defaults."""
    changed = [name for name, default in defaults.items() if getattr(pool, name) != default]
    names = "kernel_size", "stride", "padding", *changed
    return ", ".join(f"{name}={getattr(pool, name)}" for name in names)


class _MaxPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        _refuse_indices(return_indices)
        windows = _windows(self._rank, kernel_size, stride, padding, dilation, ceil_mode)
        self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode = windows

    def forward(self, input: Any) -> jax.Array:
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return _max_pool(input, _windows(self._rank, *options))

    def extra_repr(self) -> str:
        return _shown(self, dilation=(1,) * self._rank, ceil_mode=False)


class MaxPool1d(_MaxPool, init=False):
    """`MaxPool2d` for inputs of shape `(..., channels, length)`."""

    _rank = 1


class MaxPool2d(_MaxPool, init=False):
    """The largest value in each window of an input of shape `(..., channels, height, width)`.

    `stride` defaults to `kernel_size`. Padding counts as minus infinity. `ceil_mode` keeps a last
    window that overhangs the edge. Of equal values, the first takes the gradient.

    >>> nn.MaxPool2d(2)(jnp.arange(8.0).reshape(1, 2, 4)).tolist()
    [[[5.0, 7.0]]]
    """

    _rank = 2


class MaxPool3d(_MaxPool, init=False):
    """`MaxPool2d` for inputs of shape `(..., channels, depth, height, width)`."""

    _rank = 3


class _AvgPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        windows = _windows(self._rank, kernel_size, stride, padding, 1, ceil_mode)
        self.kernel_size, self.stride, self.padding, _, self.ceil_mode = windows
        self.count_include_pad = check_flag(count_include_pad, "count_include_pad")
        self.divisor_override = _divisor(divisor_override)

    def forward(self, input: Any) -> jax.Array:
        options = self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        windows = _windows(self._rank, *options)
        return _avg_pool(input, windows, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        return _shown(self, ceil_mode=False, count_include_pad=True, divisor_override=None)


class AvgPool1d(_AvgPool, init=False):
    """`AvgPool2d` for inputs of shape `(..., channels, length)`."""

    _rank = 1


class AvgPool2d(_AvgPool, init=False):
    """The mean of each window of an input of shape `(..., channels, height, width)`.

    `stride` defaults to `kernel_size`. Padding counts as zeros unless `count_include_pad=False`;
    the overhang that `ceil_mode` allows never counts. `divisor_override` replaces the count.

    >>> nn.AvgPool2d(2)(jnp.arange(8.0).reshape(1, 2, 4)).tolist()
    [[[2.5, 4.5]]]
    """

    _rank = 2


class AvgPool3d(_AvgPool, init=False):
    """`AvgPool2d` for inputs of shape `(..., channels, depth, height, width)`."""

    _rank = 3


class _AdaptiveAvgPool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = _output_size(output_size, self._rank)

    def forward(self, input: Any) -> jax.Array:
        return _adaptive_avg_pool(self._rank, input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool, init=False):
    """`AdaptiveAvgPool2d` for inputs of shape `(..., channels, length)`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool, init=False):
    """Averages an input of shape `(..., channels, height, width)` down to `output_size`.

    Output i of m covers `floor(i * size / m)` to `ceil((i + 1) * size / m)`. None keeps an axis
    as it is, and 1 is the global average.

    >>> nn.AdaptiveAvgPool2d(1)(jnp.ones((4, 3, 7, 5))).shape
    (4, 3, 1, 1)
    """

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool, init=False):
    """`AdaptiveAvgPool2d` for inputs of shape `(..., channels, depth, height, width)`."""

    _rank = 3


class _AdaptiveMaxPool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        _refuse_indices(return_indices)
        self.output_size = _output_size(output_size, self._rank)

    def forward(self, input: Any) -> jax.Array:
        return _adaptive_max_pool(self._rank, input, self.output_size)


class AdaptiveMaxPool1d(_AdaptiveMaxPool, init=False):
    """`AdaptiveMaxPool2d` for inputs of shape `(..., channels, length)`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool, init=False):
    """The largest value in each of the windows that `AdaptiveAvgPool2d` averages."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool, init=False):
    """`AdaptiveMaxPool2d` for inputs of shape `(..., channels, depth, height, width)`."""

    _rank = 3
