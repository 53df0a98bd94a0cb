"""Resampling the spatial axes of `(N, C, *size)`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_traced, widened
from pytreenet.extend import (
    Module,
    as_array,
    check_choice,
    check_flag,
    check_int,
    check_number,
    check_per_axis,
)
from pytreenet.nn._spatial import as_floating, describe_layout
from pytreenet.nn.adaptive_pool import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d

Size = int | Sequence[int] | None
Scale = float | Sequence[float] | None

# These modes blend neighbouring pixels. Each mode needs the given number of spatial axes.
_INTERPOLATING_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}


def _check_options(
    size: Size, scale_factor: Scale, mode: str, align_corners: bool | None, recompute: bool | None
) -> tuple[Any, Any]:
    """Return `size` and `scale_factor`. One is None, and the other is a number or a tuple."""
    check_choice(mode, "mode", ("nearest", "nearest-exact", *_INTERPOLATING_RANKS, "area"))
    if (size is None) == (scale_factor is None):
        raise ValueError("Give either size or scale_factor.")
    if align_corners is not None:
        check_flag(align_corners, "align_corners")
    if align_corners is not None and mode not in _INTERPOLATING_RANKS:
        raise ValueError(f"align_corners has no meaning with mode={mode!r}. Leave it out.")
    if align_corners and mode == "lanczos":
        raise ValueError("mode='lanczos' cannot align the corners. Leave align_corners out.")
    if recompute and size is not None:
        raise ValueError("recompute_scale_factor has no meaning with size. Leave it out.")

    given: Any = scale_factor if size is None else size
    if mode in _INTERPOLATING_RANKS:
        rank = _INTERPOLATING_RANKS[mode]
    else:  # The other modes take from one to three axes.
        rank = min(max(np.size(given), 1), 3)
    # A single number stays a single number, because it suits an input of any rank.
    if size is not None:
        sizes = _check_size(size, rank)
        return (sizes if np.ndim(given) else sizes[0]), None
    per_axis = check_per_axis(scale_factor, "scale_factor", rank)
    scales = tuple(check_number(scale, "scale_factor") for scale in per_axis)
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scale_factor must be positive, not {scale_factor}.")
    return None, (scales if np.ndim(given) else scales[0])


def _is_symbolic(*sizes: Any) -> bool:
    """Whether a size is free, as in an exported model. JAX then does what NumPy would have done."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def _check_size(size: Size, rank: int) -> tuple[int, ...]:
    given = check_per_axis(size, "size", rank)
    return tuple(each if _is_symbolic(each) else check_int(each, "size") for each in given)


def _scaled(size: int, scale: float) -> int:
    """`int(size * scale)`. A free size takes the scales that are exact in binary, such as 1.5."""
    if not _is_symbolic(size):
        return int(size * scale)
    numerator, denominator = scale.as_integer_ratio()
    if denominator > 1024:
        raise ValueError(f"scale_factor={scale} is not exact, so it needs a fixed size. Use size=.")
    return size * numerator // denominator


def _check_antialias(antialias: bool, mode: str) -> bool:
    if check_flag(antialias, "antialias") and mode not in _FILTERS:
        raise ValueError(f"antialias=True needs one of the modes {tuple(_FILTERS)}, not {mode!r}.")
    if mode == "lanczos" and not antialias:
        raise ValueError("mode='lanczos' always antialiases. Use F.interpolate(antialias=True).")
    return bool(antialias)


def _nearest_indices(size: int, out: int, step: float, exact: bool) -> Any:
    """The input index that each output copies. Float32 arithmetic breaks ties as PyTorch does."""
    xp: Any = jnp if _is_symbolic(size, out) else np
    offset = np.float32(0.5 if exact else 0.0)
    position = (xp.arange(out, dtype=np.float32) + offset) * xp.float32(step)
    return xp.minimum(position.astype(np.int32), size - 1)


def _interpolation_taps(
    size: int, out: int, step: float, cubic: bool, align_corners: bool
) -> tuple[Any, Any]:
    """The indices and weights, each `(taps, out)`, of the inputs that every output blends.

    For example, when 2 pixels grow to 4 linearly, the outputs lie at -0.25, 0.25, 0.75 and 1.25.
    The output at 0.25 blends the pixels 0 and 1 with the weights 0.75 and 0.25. An index beyond
    the edge is clipped, so the output at -0.25 equals pixel 0.
    """
    xp: Any = jnp if _is_symbolic(size, out) else np
    if align_corners:
        position = xp.arange(out) * ((size - 1) / xp.maximum(out - 1, 1))
    else:
        position = (xp.arange(out) + 0.5) * step - 0.5
    if not cubic:  # A free axis, too, stays as it is if its size does.
        position = xp.where(xp.equal(size, out), xp.arange(out), position)
    offsets = np.array([-1, 0, 1, 2] if cubic else [0, 1])
    index = xp.floor(position)[None] + offsets[:, None]
    distance = abs(index - position[None])
    weight = _cubic(distance, a=-0.75) if cubic else _triangle(distance)
    return xp.clip(index, 0, size - 1).astype(np.int32), weight


def _interpolate_axis(
    x: jax.Array, axis: int, out: int, step: float, cubic: bool, align_corners: bool
) -> jax.Array:
    """Resize one axis to `out` by blending neighbours."""
    size = x.shape[axis]
    if size == out and (not cubic or (not is_traced(step) and step == 1)):
        return x
    indices, weights = _interpolation_taps(size, out, step, cubic, align_corners)
    along_axis = [1] * x.ndim
    along_axis[axis] = out
    weights = weights.reshape(len(weights), *along_axis).astype(x.dtype)
    taps = zip(indices, weights, strict=True)
    terms = (jnp.take(x, index, axis, mode="clip") * weight for index, weight in taps)
    blended: jax.Array = functools.reduce(jnp.add, terms)
    return blended


def _triangle(distance: Any) -> Any:
    return (1 - distance).clip(0)


def _cubic(distance: Any, a: float = -0.5) -> Any:
    """Keys's cubic kernel. PyTorch takes `a = -0.5` when it antialiases, and -0.75 otherwise."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return near * (distance < 1) + far * ((distance >= 1) & (distance < 2))


def _lanczos(distance: Any) -> Any:
    return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)


# For each mode that can antialias: its filter, and the distance at which the filter ends.
_FILTERS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2), "lanczos": (_lanczos, 3)}


def _filter_axis(x: jax.Array, axis: int, out: int, step: float, mode: str) -> jax.Array:
    """Resize one axis to `out` with a filter that widens as the axis shrinks.

    For example, when 8 pixels shrink to 4 linearly, the filter is twice as wide as usual, and
    output 1 blends the pixels 1 to 4 with the weights 1/8, 3/8, 3/8 and 1/8. A filter that reaches
    over the edge is cut off there, and scaled so that its weights still sum to one.
    """
    size = x.shape[axis]
    if size == out:
        return x
    weigh, radius = _FILTERS[mode]
    width = max(step, 1)
    centres = (np.arange(out) + 0.5) * step
    starts = np.maximum(np.floor(centres - radius * width + 0.5), 0).astype(np.int32)
    stops = np.minimum(np.floor(centres + radius * width + 0.5), size).astype(np.int32)
    indices = starts + np.arange((stops - starts).max(), dtype=np.int32)[:, None]
    inside = indices < stops
    weights = np.where(inside, weigh(np.abs(indices + 0.5 - centres) / width), 0)
    weights /= weights.sum(0)
    # A product with one `(size, out)` matrix would spread a NaN over the whole axis.
    along_axis = (1,) * axis + indices.shape + (1,) * (x.ndim - axis - 1)
    taps = jnp.where(inside.reshape(along_axis), jnp.take(x, indices, axis, mode="clip"), 0)
    return (taps * weights.reshape(along_axis).astype(x.dtype)).sum(axis)


def _copy_nearest_on_axis(x: jax.Array, axis: int, out: int, step: float, exact: bool) -> jax.Array:
    """Resize one axis to `out` by copying the nearest pixel."""
    size = x.shape[axis]
    indices = _nearest_indices(size, out, step, exact)
    repeats = out // size
    if not _is_symbolic(size, out) and np.array_equal(indices, np.arange(size).repeat(repeats)):
        # The gradient of a repeat is a sum, which is cheaper than the scatter that `take` needs.
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, indices, axis, mode="clip")


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _resample(
    x: jax.Array,
    out: tuple[int, ...],
    steps: tuple[float | None, ...],
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> jax.Array:
    """Resize each spatial axis in turn. A step is the distance between outputs, in input pixels.

    A step of None is the input's size over the output's.
    """
    interpolates = mode in _INTERPOLATING_RANKS
    y = widened(x) if interpolates else x
    for axis, size, step in zip(range(2, x.ndim), out, steps, strict=True):
        if step is None:
            step = x.shape[axis] / size
        if antialias:
            corner_step = (x.shape[axis] - 1) / (size - 1) if size > 1 else 0
            y = _filter_axis(y, axis, size, corner_step if align_corners else step, mode)
        elif interpolates:
            y = _interpolate_axis(y, axis, size, step, mode == "bicubic", align_corners)
        else:
            y = _copy_nearest_on_axis(y, axis, size, step, mode == "nearest-exact")
    return y.astype(x.dtype)


def interpolate(
    input: Any,
    size: Size = None,
    scale_factor: Scale = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> jax.Array:
    """`nn.Upsample` as a function, which can also antialias.

    With `antialias=True`, an image that shrinks is averaged over all the pixels that an output
    covers, as Pillow does it. The mode must then be "bilinear", "bicubic" or "lanczos". The last
    is a windowed sinc with three lobes, and exists only with `antialias=True`.

    >>> stripes = jnp.array([[[[0.0, 9.0, 0.0]]]])
    >>> [round(F.interpolate(stripes, 1, mode="bilinear", antialias=a).item(), 2) for a in (0, 1)]
    [9.0, 3.86]
    """
    size, scale_factor = _check_options(
        size, scale_factor, mode, align_corners, recompute_scale_factor
    )
    antialias = _check_antialias(antialias, mode)
    x = as_floating(as_array(input)) if mode in _INTERPOLATING_RANKS else as_array(input)
    given = scale_factor if size is None else size
    if mode in _INTERPOLATING_RANKS:
        ranks = [_INTERPOLATING_RANKS[mode]]
    elif isinstance(given, tuple):
        ranks = [len(given)]
    else:
        ranks = [1, 2, 3]
    rank = x.ndim - 2
    if rank not in ranks or 0 in x.shape[2:]:
        expected = " or ".join(describe_layout("N", "channels", each) for each in ranks)
        raise ValueError(f"Expected an input of shape {expected}, got {x.shape}.")
    if size is None:
        scales = check_per_axis(scale_factor, "scale_factor", rank)
        out = tuple(_scaled(old, scale) for old, scale in zip(x.shape[2:], scales, strict=True))
        if 0 in out:
            raise ValueError(f"scale_factor={scale_factor} leaves nothing of shape {x.shape}.")
    else:
        out = _check_size(size, rank)
    if mode == "area":
        pools = {1: adaptive_avg_pool1d, 2: adaptive_avg_pool2d, 3: adaptive_avg_pool3d}
        return pools[rank](x, out)
    keeps_scale = size is None and not recompute_scale_factor
    steps = tuple(1 / scale for scale in scales) if keeps_scale else (None,) * rank
    y: jax.Array = _resample(x, out, steps, mode, bool(align_corners), antialias)
    return y


def upsample(
    input: Any,
    size: Size = None,
    scale_factor: Scale = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> jax.Array:
    """PyTorch's older name for `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Any, size: Size = None, scale_factor: Scale = None) -> jax.Array:
    """`interpolate` with `mode="nearest"`."""
    return interpolate(input, size, scale_factor, "nearest")


def upsample_bilinear(input: Any, size: Size = None, scale_factor: Scale = None) -> jax.Array:
    """`interpolate` with `mode="bilinear"` and `align_corners=True`."""
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


class Upsample(Module):
    """Resizes the spatial axes, up or down.

    The input is `(N, C, *in_size)` with one to three spatial axes, and the output is
    `(N, C, *out_size)`. On each axis, output `i` reads the input at this position:

        floor(i * step)                      # "nearest"
        floor((i + 0.5) * step)              # "nearest-exact"
        (i + 0.5) * step - 0.5               # interpolating modes
        i * (in_size - 1) / (out_size - 1)   # interpolating modes with align_corners

    `step` is `1 / scale_factor` if that is given, and otherwise `in_size / out_size`. The "area"
    mode averages windows, as `AdaptiveAvgPool2d` does.

    Arguments:

    - `size`: the output's size, as one int for all axes or one for each. Give either `size` or
      `scale_factor`.
    - `scale_factor`: one factor for all axes or one for each. Then
      `out_size = floor(in_size * scale_factor)`.
    - `mode`: "nearest", "nearest-exact" or "area" for any number of axes, or an interpolating mode:
      "linear" for one axis, "bilinear" or "bicubic" for two, and "trilinear" for three.
    - `align_corners`: whether an interpolating mode lines up the centres of the corner pixels. By
      default it lines up their outer edges.
    - `recompute_scale_factor`: whether `step` is `in_size / out_size` even with a `scale_factor`.

    >>> nn.Upsample(scale_factor=2, mode="linear")(jnp.array([[[0.0, 4.0]]])).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """

    def __init__(
        self,
        size: Size = None,
        scale_factor: Scale = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        options = mode, align_corners, recompute_scale_factor
        self.size, self.scale_factor = _check_options(size, scale_factor, *options)
        _check_antialias(False, mode)
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Any) -> jax.Array:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        names = "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
        given = {name: getattr(self, name) for name in names}
        return ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)


class UpsamplingNearest2d(Upsample):
    """An `Upsample` that copies the nearest pixel.

        y[c, i, j] = x[c, floor(i * step), floor(j * step)]

    The input is `(N, C, height, width)` and the output is `(N, C, out_height, out_width)`.

    Arguments:

    - `size`, `scale_factor`: as for `Upsample`.

    >>> nn.UpsamplingNearest2d(scale_factor=2)(jnp.array([[[[1, 2]]]])).tolist()
    [[[[1, 1, 2, 2], [1, 1, 2, 2]]]]
    """

    def __init__(self, size: Size = None, scale_factor: Scale = None) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    """An `Upsample` that blends linearly, and lines up the centres of the corner pixels.

        output i reads the position i * (in_size - 1) / (out_size - 1)

    The input is `(N, C, height, width)` and the output is `(N, C, out_height, out_width)`.

    Arguments:

    - `size`, `scale_factor`: as for `Upsample`.

    >>> nn.UpsamplingBilinear2d((1, 3))(jnp.array([[[[0.0, 4.0]]]])).tolist()
    [[[[0.0, 2.0, 4.0]]]]
    """

    def __init__(self, size: Size = None, scale_factor: Scale = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
