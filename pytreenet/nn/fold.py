"""Cutting an image into patches, and adding patches up to an image."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet.extend import Module, as_array, check_sizes
from pytreenet.nn._spatial import kernel_spans, require_channels, require_spatial_size

Size = int | Sequence[int]
Ints = tuple[int, ...]


class _Patches(NamedTuple):
    """The options of `Fold` and `Unfold`, checked, with one number for each axis."""

    kernel_size: Ints
    dilation: Ints
    padding: Ints
    stride: Ints

    def min_size(self) -> Ints:
        """The smallest image that holds a patch once it is padded. It may be negative."""
        spans = kernel_spans(self.kernel_size, self.dilation)
        return tuple(span - 2 * pad for span, pad in zip(spans, self.padding, strict=True))

    def counts(self, size: Ints) -> Ints:
        """The number of patches along each axis of an image."""
        axes = zip(size, self.min_size(), self.stride, strict=True)
        return tuple((length - least) // stride + 1 for length, least, stride in axes)


def _check_patches(kernel_size: Size, dilation: Size, padding: Size, stride: Size) -> _Patches:
    return _Patches(
        check_sizes(kernel_size, "kernel_size", 2),
        check_sizes(dilation, "dilation", 2),
        check_sizes(padding, "padding", 2, 0),
        check_sizes(stride, "stride", 2),
    )


def _pad_axis(x: jax.Array, axis: int, low: int, high: int, between: int = 0) -> jax.Array:
    """Add zeros before, after and between the values on one axis. A negative amount crops."""
    amounts = [(0, 0, 0)] * x.ndim
    amounts[axis] = low, high, between
    return jax.lax.pad(x, jnp.zeros((), x.dtype), amounts)


@functools.partial(jax.jit, static_argnums=1)
def _cut(x: jax.Array, patches: _Patches) -> jax.Array:
    """Turn `(..., height, width)` into `(..., *kernel_size, rows, columns)`, an axis at a time."""
    counts = patches.counts(x.shape[-2:])
    for axis in (-2, -1):
        taps, dilation, pad, stride = (option[axis] for option in patches)
        padded = _pad_axis(x, axis, pad, pad)
        reach = (counts[axis] - 1) * stride + 1
        starts = range(0, taps * dilation, dilation)
        parts = [jax.lax.slice_in_dim(padded, at, at + reach, stride, axis) for at in starts]
        x = jnp.stack(parts, -3)
    return x


@functools.partial(jax.jit, static_argnums=(1, 2))
def _add_up(x: jax.Array, size: Ints, patches: _Patches) -> jax.Array:
    """The transpose of `_cut`, for an image of this size."""
    for axis in (-1, -2):
        _, dilation, pad, stride = (option[axis] for option in patches)
        reach = (x.shape[axis] - 1) * stride + 1
        parts = []
        for tap, part in enumerate(jnp.unstack(x, axis=-3)):
            start = tap * dilation
            after = size[axis] + 2 * pad - start - reach
            parts.append(_pad_axis(part, axis, start, after, stride - 1))
        x = _pad_axis(functools.reduce(jnp.add, parts), axis, -pad, -pad)
    return x


def unfold(
    input: Any, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> jax.Array:
    """`nn.Unfold` as a function."""
    patches = _check_patches(kernel_size, dilation, padding, stride)
    x = as_array(input)
    require_channels(x, 2)
    require_spatial_size(x, [max(least, 1) for least in patches.min_size()])
    # Under Explicit mesh axes, one reshape can merge only one run of axes, or split only one axis.
    columns = jax.lax.collapse(_cut(x, patches), -2)
    return jax.lax.collapse(columns, -4, -1)


def fold(
    input: Any,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> jax.Array:
    """`nn.Fold` as a function."""
    patches = _check_patches(kernel_size, dilation, padding, stride)
    size = check_sizes(output_size, "output_size", 2)
    x = as_array(input)
    counts, taps = patches.counts(size), math.prod(patches.kernel_size)
    if min(counts) < 1:
        raise ValueError(
            f"No patch fits in output_size={size}. Use a smaller kernel_size, or more padding."
        )
    if x.ndim < 2 or x.shape[-2] % taps or x.shape[-1] != math.prod(counts):
        raise ValueError(
            f"Expected an input of shape (..., channels * {taps}, {math.prod(counts)}), because "
            f"output_size={size} holds {counts[0]} by {counts[1]} patches, got {x.shape}. "
            "Use the options that cut the patches."
        )
    x = x.reshape(*x.shape[:-2], x.shape[-2] // taps, *patches.kernel_size, x.shape[-1])
    x = x.reshape(*x.shape[:-1], *counts)
    return _add_up(x, size, patches)  # type: ignore[no-any-return]


class Unfold(Module):
    """Cuts an image into patches, and makes each patch a column.

        y[(c, t), p] = x[c, stride * p + dilation * t - padding]

    `t` runs over the positions in a patch and `p` over the patches, both row by row. The input is
    `(..., channels, height, width)` and the output is
    `(..., channels * prod(kernel_size), patches)`. The number of patches along each axis is:

        (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1

    Each size below is one int for both axes, or a pair.

    Arguments:

    - `kernel_size`: the size of a patch.
    - `dilation`: the distance between two values of a patch.
    - `padding`: the number of zeros added at both ends of an axis.
    - `stride`: the distance between two patches.

    >>> nn.Unfold((1, 2))(jnp.array([[[1, 2, 3, 4]]])).tolist()
    [[1, 2, 3], [2, 3, 4]]
    """

    def __init__(
        self, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
    ) -> None:
        patches = _check_patches(kernel_size, dilation, padding, stride)
        self.kernel_size, self.dilation, self.padding, self.stride = patches

    def forward(self, input: Any) -> jax.Array:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module):
    """Adds patches up to an image. It is the transpose of `Unfold`.

        y[c, stride * p + dilation * t - padding] += x[(c, t), p]

    Where patches overlap, their values are summed. The input is
    `(..., channels * prod(kernel_size), patches)` and the output is
    `(..., channels, *output_size)`.

    Arguments:

    - `output_size`: the image's height and width, as one int for both or a pair.
    - `kernel_size`, `dilation`, `padding`, `stride`: as for `Unfold`.

    >>> nn.Fold((1, 4), (1, 2))(jnp.array([[1, 2, 3], [2, 3, 4]])).tolist()
    [[[1, 4, 6, 4]]]
    """

    def __init__(
        self,
        output_size: Size,
        kernel_size: Size,
        dilation: Size = 1,
        padding: Size = 0,
        stride: Size = 1,
    ) -> None:
        self.output_size = check_sizes(output_size, "output_size", 2)
        patches = _check_patches(kernel_size, dilation, padding, stride)
        self.kernel_size, self.dilation, self.padding, self.stride = patches

    def forward(self, input: Any) -> jax.Array:
        options = self.kernel_size, self.dilation, self.padding, self.stride
        return fold(input, self.output_size, *options)
