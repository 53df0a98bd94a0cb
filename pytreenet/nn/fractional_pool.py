"""Maxima over windows whose steps are random, so that an axis can shrink by any ratio."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_traced, nan_where, sharded_like, widened
from pytreenet.extend import (
    Buffer,
    as_array,
    check_flag,
    check_key,
    check_number,
    check_per_axis,
    check_sizes,
)
from pytreenet.nn._pooling import Ints, MayReturnIndices, Size, maxima_and_indices
from pytreenet.nn._spatial import as_floating, require_channels, require_spatial_size

Ratio = float | Sequence[float] | None


def _check_output(rank: int, output_size: Size | None, output_ratio: Ratio) -> tuple[Any, Any]:
    """Return `output_size` and `output_ratio`. One is None, and the other is a tuple."""
    if (output_size is None) == (output_ratio is None):
        raise ValueError("Give either output_size or output_ratio.")
    if output_size is not None:
        return check_sizes(output_size, "output_size", rank), None
    ratios = check_per_axis(output_ratio, "output_ratio", rank)
    return None, tuple(check_number(ratio, "output_ratio", 0, 1) for ratio in ratios)


def _check_samples(samples: Any, x: jax.Array, rank: int) -> jax.Array:
    """Return the samples as `(..., channels, rank)`, with the input's batch axes."""
    given = widened(as_array(samples, "_random_samples"))
    shape = (*x.shape[:-rank], rank)
    # As in PyTorch, the samples may be those of a larger batch, and the first ones are used.
    if given.ndim == 3 and len(shape) == 2 and len(given):
        given = given[0]
    elif given.ndim == len(shape) == 3 and given.shape[0] != shape[0]:
        given = given[: shape[0]]
    if given.shape != shape:
        raise ValueError(
            f"Expected _random_samples of shape {shape} for an input of shape {x.shape}, got "
            f"{given.shape}."
        )
    if not is_traced(given) and not np.isfinite(given).all():
        raise ValueError("_random_samples must be finite. Draw them uniformly from 0 to 1.")
    return given


def _window_starts(samples: jax.Array, room: int, out: int) -> jax.Array:
    """Where `out` windows start, from 0 to `room`. Samples `(..., 1)` give `(..., out)`.

    For example, with a room of 3, three windows start at `[0, 1, 3]` for a sample of 0, and at
    `[0, 2, 3]` for a sample of 0.5.
    """
    step = room / max(out - 1, 1)
    numbers = jax.lax.broadcast_to_rank(jnp.arange(out, dtype=samples.dtype), samples.ndim)
    starts = jnp.trunc((numbers + samples) * step) - jnp.trunc(samples * step)
    return jnp.where(numbers == out - 1, room, starts)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _pool_at_samples(
    x: jax.Array, samples: jax.Array, kernel_size: Ints, out: Ints
) -> tuple[jax.Array, jax.Array]:
    """The maxima and their indices. A channel is NaN if its samples put a window outside x."""
    rank = len(out)
    # PyTorch's samples are (width, height) for an image, but (depth, height, width) for a volume.
    samples = jnp.flip(samples, -1) if rank == 2 else samples
    starts, is_bad = [], jnp.zeros((), bool)
    for axis in range(-rank, 0):
        room = x.shape[axis] - kernel_size[axis]
        unchecked = _window_starts(samples[..., axis, None], room, out[axis])
        is_bad |= ~((unchecked >= 0) & (unchecked <= room)).all(-1)
        starts.append(unchecked.astype(jnp.int32))

    def windows_on(array: jax.Array, axis: int) -> jax.Array:
        count, taps = out[axis], kernel_size[axis]
        places = jnp.stack([starts[axis] + tap for tap in range(taps)], -1)
        along_axis = [1] * rank
        along_axis[axis] = count * taps
        places = sharded_like(places.reshape(*x.shape[:-rank], *along_axis), array)
        taken = jnp.take_along_axis(array, places, axis, mode="clip")
        return taken.reshape(*array.shape[:axis], count, taps, *array.shape[x.ndim + axis + 1 :])

    y, indices = maxima_and_indices(x, rank, windows_on)
    return nan_where(jnp.expand_dims(is_bad, range(-rank, 0)), y), indices


def _fractional_max_pool(
    rank: int,
    input: Any,
    kernel_size: Size,
    output_size: Size | None,
    output_ratio: Ratio,
    return_indices: bool,
    samples: Any,
    rng: Any,
) -> Any:
    x = as_floating(as_array(input))
    require_channels(x, rank)
    kernel_size = check_sizes(kernel_size, "kernel_size", rank)
    out, ratios = _check_output(rank, output_size, output_ratio)
    if out is None:
        out = tuple(int(size * ratio) for size, ratio in zip(x.shape[-rank:], ratios, strict=True))
        if 0 in out:
            raise ValueError(f"output_ratio={ratios} leaves nothing of shape {x.shape}.")
    require_spatial_size(
        x, [count + taps - 1 for count, taps in zip(out, kernel_size, strict=True)]
    )
    if samples is not None:
        samples = _check_samples(samples, x, rank)
    elif rng is not None:
        samples = jax.random.uniform(check_key(rng, "rng"), (*x.shape[:-rank], rank), jnp.float32)
    else:
        raise ValueError("A fractional max pool needs rng=. In a module, pass rng=self.next_key().")
    y, indices = _pool_at_samples(x, samples, kernel_size, out)
    return (y, indices) if check_flag(return_indices, "return_indices") else y


def fractional_max_pool2d(
    input: Any,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio = None,
    return_indices: bool = False,
    _random_samples: Any = None,
    *,
    rng: Any = None,
) -> Any:
    """`nn.FractionalMaxPool2d` as a function. It needs a key as `rng=`, or `_random_samples`."""
    options = kernel_size, output_size, output_ratio, return_indices
    return _fractional_max_pool(2, input, *options, _random_samples, rng)


def fractional_max_pool2d_with_indices(
    input: Any,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio = None,
    return_indices: bool = False,
    _random_samples: Any = None,
    *,
    rng: Any = None,
) -> Any:
    """`fractional_max_pool2d` that returns `(output, indices)`, whatever `return_indices` is."""
    options = kernel_size, output_size, output_ratio, True
    return _fractional_max_pool(2, input, *options, _random_samples, rng)


def fractional_max_pool3d(
    input: Any,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio = None,
    return_indices: bool = False,
    _random_samples: Any = None,
    *,
    rng: Any = None,
) -> Any:
    """`nn.FractionalMaxPool3d` as a function. It needs a key as `rng=`, or `_random_samples`."""
    options = kernel_size, output_size, output_ratio, return_indices
    return _fractional_max_pool(3, input, *options, _random_samples, rng)


def fractional_max_pool3d_with_indices(
    input: Any,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Ratio = None,
    return_indices: bool = False,
    _random_samples: Any = None,
    *,
    rng: Any = None,
) -> Any:
    """`fractional_max_pool3d` that returns `(output, indices)`, whatever `return_indices` is."""
    options = kernel_size, output_size, output_ratio, True
    return _fractional_max_pool(3, input, *options, _random_samples, rng)


class _FractionalMaxPool(MayReturnIndices):
    _rank: ClassVar[int]

    _random_samples: Any

    def __init__(
        self,
        kernel_size: Size,
        output_size: Size | None = None,
        output_ratio: Ratio = None,
        return_indices: bool = False,
        _random_samples: Any = None,
    ) -> None:
        super().__init__(return_indices)
        self.kernel_size = check_sizes(kernel_size, "kernel_size", self._rank)
        self.output_size, self.output_ratio = _check_output(self._rank, output_size, output_ratio)
        if _random_samples is None:
            self._random_samples = None
        else:
            self._random_samples = Buffer(as_array(_random_samples, "_random_samples"))

    def forward(self, input: Any) -> Any:
        x, samples, key = as_array(input), self._random_samples, None
        if samples is None and self.training:
            key = self.next_key()
        elif samples is None:
            samples = jnp.full((*x.shape[: -self._rank], self._rank), 0.5)
        options = self.kernel_size, self.output_size, self.output_ratio, self.return_indices
        return _fractional_max_pool(self._rank, x, *options, samples, key)


class FractionalMaxPool2d(_FractionalMaxPool, init=False):
    """Takes the largest value in windows of an image that lie a random distance apart.

        step = (size - kernel_size) / (out_size - 1)
        window i starts at floor((i + u) * step) - floor(u * step)

    Each channel of each example draws its own `u` from 0 to 1 for each axis, so in training mode
    the call needs `rng=`. In evaluation mode `u` is 0.5. The input is
    `(..., channels, height, width)` and the output is `(..., channels, out_height, out_width)`.

    Arguments:

    - `kernel_size`: the size of a window, as one int for both axes, or a pair.
    - `output_size`: the output's size, which is at most `size - kernel_size + 1`. Give either
      `output_size` or `output_ratio`.
    - `output_ratio`: a number from 0 to 1, or one for each axis. Then
      `out_size = floor(size * output_ratio)`.
    - `return_indices`: as for `MaxPool2d`.
    - `_random_samples`: values of `u` to use in both modes, of shape `(N, channels, 2)`. Their
      order is width, height.

    >>> nn.FractionalMaxPool2d(2, output_ratio=0.7)(jnp.ones((3, 10, 6)), rng=0).shape
    (3, 7, 4)
    """

    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPool, init=False):
    """Takes the largest value in windows of a volume that lie a random distance apart.

        step = (size - kernel_size) / (out_size - 1)
        window i starts at floor((i + u) * step) - floor(u * step)

    Each channel of each example draws its own `u` from 0 to 1 for each axis, so in training mode
    the call needs `rng=`. In evaluation mode `u` is 0.5. The input is
    `(..., channels, depth, height, width)` and the output is
    `(..., channels, out_depth, out_height, out_width)`.

    Arguments:

    - `kernel_size`: the size of a window, as one int for all three axes, or a triple.
    - `output_size`: the output's size, which is at most `size - kernel_size + 1`. Give either
      `output_size` or `output_ratio`.
    - `output_ratio`: a number from 0 to 1, or one for each axis. Then
      `out_size = floor(size * output_ratio)`.
    - `return_indices`: as for `MaxPool2d`.
    - `_random_samples`: values of `u` to use in both modes, of shape `(N, channels, 3)`. Their
      order is depth, height, width.

    >>> nn.FractionalMaxPool3d(2, (2, 3, 4)).eval()(jnp.ones((1, 5, 5, 6))).shape
    (1, 2, 3, 4)
    """

    _rank = 3
