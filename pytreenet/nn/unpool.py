"""Putting the maxima of a pool back where they came from."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pytreenet._base import describe, is_array, nan_where, sharded_like
from pytreenet.extend import Module, as_array, check_sizes, require_indices
from pytreenet.nn._pooling import Ints, Size
from pytreenet.nn._spatial import as_floating, require_channels

OutputSize = Sequence[int] | None


def _check_options(
    rank: int, kernel_size: Size, stride: Size | None, padding: Size
) -> tuple[Ints, Ints, Ints]:
    kernel_size = check_sizes(kernel_size, "kernel_size", rank)
    stride = kernel_size if stride is None else check_sizes(stride, "stride", rank)
    return kernel_size, stride, check_sizes(padding, "padding", rank, 0)


def _unpooled_size(
    x: jax.Array, kernel_size: Ints, stride: Ints, padding: Ints, output_size: OutputSize
) -> Ints:
    """The output's spatial size: `output_size` if a pool could have had it, or else the default."""
    rank = len(stride)
    axes = zip(x.shape[-rank:], kernel_size, stride, padding, strict=True)
    default = tuple((size - 1) * step + taps - 2 * pad for size, taps, step, pad in axes)
    if output_size is None:
        if min(default) < 1:
            raise ValueError(
                f"An input of shape {x.shape} leaves no output with padding={padding}. "
                "Give the padding that the pool had."
            )
        return default
    if isinstance(output_size, Sequence) and len(output_size) in (x.ndim, rank + 2):
        output_size = output_size[-rank:]
    wanted = check_sizes(output_size, "output_size", rank)
    if any(abs(a - b) >= step for a, b, step in zip(wanted, default, stride, strict=True)):
        raise ValueError(
            f"output_size must differ from {default} by less than the stride {stride} for an "
            f"input of shape {x.shape}, not be {wanted}. Pass the shape of the pool's input."
        )
    return wanted


def _scatter(values: jax.Array, indices: jax.Array, size: int, add: bool) -> jax.Array:
    """Write or add each row of `values` at its `indices` in a row of `size` zeros."""

    def one_row(values: jax.Array, indices: jax.Array) -> jax.Array:
        places = jnp.zeros(size, values.dtype).at[indices]
        return places.add(values, mode="drop") if add else places.set(values, mode="drop")

    for _ in range(values.ndim - 1):
        one_row = jax.vmap(one_row)
    return one_row(values, indices)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _put(values: jax.Array, indices: jax.Array, size: int) -> jax.Array:
    return _scatter(values, indices, size, add=False)


@_put.defjvp
def _put_jvp(size: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """As in PyTorch, all values that share an index get its gradient, though only one is kept."""
    values, indices = primals
    return _put(values, indices, size), _scatter(tangents[0], indices, size, add=True)


def _max_unpool(
    rank: int,
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    output_size: OutputSize,
) -> jax.Array:
    x, places = as_floating(as_array(input)), as_array(indices, "The indices")
    require_channels(x, rank)
    if not jnp.issubdtype(places.dtype, jnp.integer) or places.shape != x.shape:
        raise ValueError(
            f"Expected integer indices of the input's shape {x.shape}, got {describe(places)}. "
            "Pass what a max pool with return_indices=True gave."
        )
    size = _unpooled_size(x, *_check_options(rank, kernel_size, stride, padding), output_size)
    count = math.prod(size)
    # The caller's own array is checked, because JAX narrows int64 to int32.
    require_indices(indices if is_array(indices) else places, "index", count)
    places = sharded_like(places.astype(jnp.int32), x)
    x, places = (jax.lax.collapse(array, x.ndim - rank) for array in (x, places))
    is_bad = ((places < 0) | (places >= count)).any(-1, keepdims=True)
    return nan_where(is_bad, _put(x, places, count)).reshape(*x.shape[:-1], *size)


def max_unpool1d(
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: OutputSize = None,
) -> jax.Array:
    """`nn.MaxUnpool1d` as a function."""
    return _max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: OutputSize = None,
) -> jax.Array:
    """`nn.MaxUnpool2d` as a function."""
    return _max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: OutputSize = None,
) -> jax.Array:
    """`nn.MaxUnpool3d` as a function."""
    return _max_unpool(3, input, indices, kernel_size, stride, padding, output_size)


class _MaxUnpool(Module):
    _rank: ClassVar[int]

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        options = _check_options(self._rank, kernel_size, stride, padding)
        self.kernel_size, self.stride, self.padding = options

    def forward(self, input: Any, indices: Any, output_size: OutputSize = None) -> jax.Array:
        options = self.kernel_size, self.stride, self.padding, output_size
        return _max_unpool(self._rank, input, indices, *options)


class MaxUnpool1d(_MaxUnpool, init=False):
    """Puts the maxima of a `MaxPool1d` back in their places, with zeros between them.

        y[c].flat[indices[c, p]] = x[c, p]

    A call takes the output and the indices of a pool with `return_indices=True`. The input is
    `(..., channels, length)` and the output is `(..., channels, out_length)`.

        out_size = (size - 1) * stride + kernel_size - 2 * padding

    If the pool rounded its size, pass the shape of its input to the call as `output_size=`. An
    index outside the output raises an error, or makes its channel NaN under `jit`.

    Arguments:

    - `kernel_size`, `stride`, `padding`: those of the pool. A size is an int, or a tuple of one
      int.

    >>> y, indices = nn.MaxPool1d(2, return_indices=True)(jnp.array([[1.0, 4.0, 3.0, 2.0]]))
    >>> nn.MaxUnpool1d(2)(y, indices).tolist()
    [[0.0, 4.0, 3.0, 0.0]]
    """

    _rank = 1


class MaxUnpool2d(_MaxUnpool, init=False):
    """Puts the maxima of a `MaxPool2d` back in their places, with zeros between them.

        y[c].flat[indices[c, p]] = x[c, p]

    A call takes the output and the indices of a pool with `return_indices=True`. The input is
    `(..., channels, height, width)` and the output is `(..., channels, out_height, out_width)`. On
    each axis:

        out_size = (size - 1) * stride + kernel_size - 2 * padding

    If the pool rounded its size, pass the shape of its input to the call as `output_size=`. An
    index outside the output raises an error, or makes its channel NaN under `jit`.

    Arguments:

    - `kernel_size`, `stride`, `padding`: those of the pool. A size is one int for both axes, or a
      pair.

    >>> y, indices = nn.MaxPool2d(2, return_indices=True)(jnp.array([[[1.0, 2.0], [4.0, 3.0]]]))
    >>> nn.MaxUnpool2d(2)(y, indices).tolist()
    [[[0.0, 0.0], [4.0, 0.0]]]
    """

    _rank = 2


class MaxUnpool3d(_MaxUnpool, init=False):
    """Puts the maxima of a `MaxPool3d` back in their places, with zeros between them.

        y[c].flat[indices[c, p]] = x[c, p]

    A call takes the output and the indices of a pool with `return_indices=True`. The input is
    `(..., channels, depth, height, width)` and the output is
    `(..., channels, out_depth, out_height, out_width)`. On each axis:

        out_size = (size - 1) * stride + kernel_size - 2 * padding

    If the pool rounded its size, pass the shape of its input to the call as `output_size=`. An
    index outside the output raises an error, or makes its channel NaN under `jit`.

    Arguments:

    - `kernel_size`, `stride`, `padding`: those of the pool. A size is one int for all three axes,
      or a triple.

    >>> y, indices = nn.MaxPool3d(2, return_indices=True)(jnp.ones((3, 2, 4, 6)))
    >>> nn.MaxUnpool3d(2)(y, indices).shape
    (3, 2, 4, 6)
    """

    _rank = 3
