"""Reading an image or a volume at given points, and the points of an affine map."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import widened
from pytreenet.extend import as_array, check_choice, check_flag, check_sizes
from pytreenet.nn._spatial import as_floating, require_channels, too_small_error


def _in_pixels(coordinate: jax.Array, size: int, align_corners: bool) -> jax.Array:
    """Turn a coordinate from -1 to 1 into a position, at which pixel `i` has its centre at `i`."""
    if align_corners:
        return (coordinate + 1) * ((size - 1) / 2)
    return (coordinate + 1) * (size / 2) - 0.5


def _moved_inside(position: jax.Array, size: int, padding_mode: str, align_corners: bool) -> Any:
    """The position that `padding_mode` reads in place of one outside the axis."""
    if padding_mode == "zeros":
        return position
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        distance = position - low
        within_period = jnp.where(distance < 0, -distance, distance) % (2 * span)
        position = low + jnp.where(within_period < span, within_period, 2 * span - within_period)
    # As in PyTorch, a position exactly on the border has no gradient, and NaN counts as 0.
    return jnp.where(position > 0, jnp.where(position < size - 1, position, size - 1), 0)


def _taps(
    position: jax.Array, size: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[jax.Array, jax.Array]:
    """The pixels that positions `(N, 1, points)` blend on one axis, and the pixels' weights.

    Both are floats of shape `(N, taps, points)`. For example, the position 2.25 blends the pixels
    2 and 3 linearly, with the weights 0.75 and 0.25.
    """
    if mode != "bicubic":
        position = _moved_inside(position, size, padding_mode, align_corners)
    if mode == "nearest":
        return jnp.round(position), jnp.ones_like(position)
    before = jnp.floor(position)
    t = position - before
    if mode == "bilinear":
        return jnp.concatenate([before, before + 1], 1), jnp.concatenate([1 - t, t], 1)
    # This is Keys's cubic kernel, with a = -0.75. The padding moves each of its four taps.
    weights = [
        -0.75 * t * (1 - t) ** 2,
        (1.25 * t - 2.25) * t**2 + 1,
        (1.25 * (1 - t) - 2.25) * (1 - t) ** 2 + 1,
        -0.75 * (1 - t) * t**2,
    ]
    pixels = jnp.concatenate([before - 1, before, before + 1, before + 2], 1)
    return _moved_inside(pixels, size, padding_mode, align_corners), jnp.concatenate(weights, 1)


def _each_pair(combine: Any, first: jax.Array, second: jax.Array) -> jax.Array:
    """Combine each tap of `first` with each tap of `second`, which are `(N, taps, points)`."""
    return jax.lax.collapse(combine(first[:, :, None], second[:, None]), 1, 3)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _sample(
    x: jax.Array, points: jax.Array, mode: str, padding_mode: str, align_corners: bool
) -> jax.Array:
    """Read `(N, C, *size)` at `(N, points, rank)`, which gives `(N, C, points)`."""
    sizes = x.shape[2:]
    offsets, masks, weights = [], [], []
    for axis, size in enumerate(sizes):
        coordinate = widened(points)[:, None, :, len(sizes) - 1 - axis]
        position = _in_pixels(coordinate, size, align_corners)
        pixel, weight = _taps(position, size, mode, padding_mode, align_corners)
        inside = (pixel >= 0) & (pixel < size)
        offsets.append(jnp.where(inside, pixel, 0).astype(jnp.int32) * math.prod(sizes[axis + 1 :]))
        masks.append(inside)
        weights.append(weight)
    index = functools.reduce(functools.partial(_each_pair, jnp.add), offsets)
    inside = functools.reduce(functools.partial(_each_pair, jnp.logical_and), masks)
    weight = functools.reduce(functools.partial(_each_pair, jnp.multiply), weights)

    # With the channels last, one index copies all channels of a pixel.
    rows = jax.lax.collapse(widened(x), 2).swapaxes(1, 2)
    values = jnp.take_along_axis(rows, jax.lax.collapse(index, 1)[..., None], 1, mode="clip")
    values = jnp.where(inside[..., None], values.reshape(*index.shape, x.shape[1]), 0)
    return (values * weight[..., None]).sum(1).swapaxes(1, 2).astype(x.dtype)


def _check_align_corners(align_corners: bool | None) -> bool:
    return align_corners is not None and check_flag(align_corners, "align_corners")


def grid_sample(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> jax.Array:
    """Read an image or a volume at the points of `grid`.

        y[c, i, j] = input[c] at the point (x, y) = grid[i, j]

    An image is `(..., channels, height, width)`, its grid is `(..., out_height, out_width, 2)` and
    the output is `(..., channels, out_height, out_width)`. A volume and its grid have a depth axis
    too, and a point is `(x, y, z)`. So a point names the last axis first. Each coordinate runs from
    -1 at the start of its axis to 1 at the end.

    Arguments:

    - `mode`: "nearest", "bilinear" or "bicubic". The last two blend along every axis of a volume.
    - `padding_mode`: what lies outside the input: "zeros", the nearest "border" pixel, or the
      input's "reflection".
    - `align_corners`: whether -1 and 1 are the centres of the corner pixels. By default they are
      the outer edges of those pixels.

    >>> image, points = jnp.array([[[0.0, 4.0]]]), jnp.array([[[-1.0, 0.0], [0.5, 0.0]]])
    >>> F.grid_sample(image, points, align_corners=True).tolist()
    [[[0.0, 3.0]]]
    """
    check_choice(mode, "mode", ("bilinear", "nearest", "bicubic"))
    check_choice(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    x, points = as_floating(as_array(input)), as_floating(as_array(grid, "The grid"))
    if points.ndim < 3 or points.shape[-1] not in (2, 3):
        raise ValueError(
            "Expected a grid of shape (..., height, width, 2) or (..., depth, height, width, 3), "
            f"got {points.shape}. If its coordinates come first, move that axis to the end."
        )
    rank = points.shape[-1]
    require_channels(x, rank)
    batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    if points.ndim != x.ndim or points.shape[: -rank - 1] != batch:
        raise ValueError(
            f"Expected a grid with the batch axes {batch} of the input {x.shape}, then {rank} "
            f"spatial axes and the coordinates, got {points.shape}. Give each example a grid."
        )
    if 0 in example[1:]:
        raise too_small_error(x, (1,) * rank)
    count, out = math.prod(batch), points.shape[-rank - 1 : -1]
    x, points = x.reshape(count, *example), points.reshape(count, math.prod(out), rank)
    y: jax.Array = _sample(x, points, mode, padding_mode, _check_align_corners(align_corners))
    return y.reshape(*batch, example[0], *out)


def affine_grid(theta: Any, size: Sequence[int], align_corners: bool | None = None) -> jax.Array:
    """The grid with which `grid_sample` applies an affine map to each example.

        grid[n, i, j] = theta[n] @ (x[j], y[i], 1)

    `x` and `y` are the centres of the output's pixels, in coordinates from -1 to 1. The grid is
    `(N, height, width, 2)` for images, and `(N, depth, height, width, 3)` for volumes.

    Arguments:

    - `theta`: the matrices, `(N, 2, 3)` for images or `(N, 3, 4)` for volumes.
    - `size`: the shape of the output that `grid_sample` will give, `(N, C, height, width)` or
      `(N, C, depth, height, width)`.
    - `align_corners`: as for `grid_sample`, which must get the same value.

    >>> mirror = jnp.array([[[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]])
    >>> image = jnp.array([[[[1.0, 2.0]]]])
    >>> F.grid_sample(image, F.affine_grid(mirror, image.shape)).tolist()
    [[[[2.0, 1.0]]]]
    """
    matrices = as_floating(as_array(theta, "theta"))
    if not isinstance(size, Sequence) or len(size) not in (4, 5):
        raise ValueError(
            f"size must be (N, C, height, width) or (N, C, depth, height, width), not {size!r}."
        )
    rank = len(size) - 2
    if matrices.shape != (size[0], rank, rank + 1):
        raise ValueError(
            f"Expected a theta of shape {(size[0], rank, rank + 1)} for size={tuple(size)}, got "
            f"{matrices.shape}."
        )
    aligned = _check_align_corners(align_corners)
    # Sums of products keep all bits of float32, which a matrix product on a GPU would not.
    columns = jnp.expand_dims(widened(matrices), range(1, rank + 1))
    grid = columns[..., rank]
    for axis, length in enumerate(check_sizes(size[2:], "size", rank)):
        centres = (2 * np.arange(length) + 1 - length) / max(length - 1 if aligned else length, 1)
        along_axis = [1] * grid.ndim
        along_axis[axis + 1] = length
        grid += columns[..., rank - 1 - axis] * centres.reshape(along_axis).astype(grid.dtype)
    return grid.astype(matrices.dtype)
