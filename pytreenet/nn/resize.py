"""Resampling the spatial axes of `(N, C, *size)`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import widened
from pytreenet.extend import (
    Module,
    as_array,
    check_choice,
    check_flag,
    check_number,
    check_per_axis,
    check_sizes,
)
from pytreenet.nn._spatial import floating, layout
from pytreenet.nn.pool import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d

Size = int | Sequence[int] | None
Scale = float | Sequence[float] | None

# The modes that blend neighbours, and the number of spatial axes that each is for.
_BLENDING = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _checked(
    size: Size, scale_factor: Scale, mode: str, align_corners: bool | None, recompute: bool | None
) -> tuple[Any, Any]:
    """`size` and `scale_factor`, one of them None and the other a number or a tuple."""
    check_choice(mode, "mode", ("nearest", "nearest-exact", *_BLENDING, "area"))
    if (size is None) == (scale_factor is None):
        raise ValueError("Give either size or scale_factor.")
    if align_corners is not None:
        check_flag(align_corners, "align_corners")
    if align_corners is not None and mode not in _BLENDING:
        raise ValueError(f"align_corners has no meaning with mode={mode!r}. Leave it out.")
    if recompute and size is not None:
        raise ValueError("recompute_scale_factor has no meaning with size. Leave it out.")
    given = scale_factor if size is None else size
    rank = _BLENDING.get(mode, min(max(np.size(given), 1), 3))  # type: ignore[arg-type]
    if size is not None:
        out = check_sizes(size, "size", rank)
        return out if np.ndim(size) else out[0], None
    scales = tuple(
        check_number(s, "scale_factor") for s in check_per_axis(given, "scale_factor", rank)
    )
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scale_factor must be positive, not {scale_factor}.")
    return None, scales if np.ndim(given) else scales[0]  # type: ignore[arg-type]


def _nearest(size: int, out: int, step: float, exact: bool) -> Any:
    """The input index of each output. Ties fall as in PyTorch, which works them out in float32."""
    position = (np.arange(out, dtype=np.float32) + np.float32(exact / 2)) * np.float32(step)
    return np.minimum(position.astype(np.int32), size - 1)


def _taps(size: int, out: int, step: float, cubic: bool, align_corners: bool) -> tuple[Any, Any]:
    """The indices and weights, each `(taps, out)`, of the inputs that every output blends."""
    if align_corners:
        position = np.arange(out) * ((size - 1) / max(out - 1, 1))
    else:
        position = (np.arange(out) + 0.5) * step - 0.5
    index = np.floor(position) + np.array([-1, 0, 1, 2] if cubic else [0, 1])[:, None]
    d = np.abs(index - position)
    weight = 1 - d
    if cubic:  # Keys's kernel, with a = -0.75
        weight = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.clip(index, 0, size - 1).astype(np.int32), weight


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _resample(
    x: jax.Array, out: tuple[int, ...], steps: tuple[float, ...], mode: str, align_corners: bool
) -> jax.Array:
    """One axis after another. `steps` is the distance between outputs, in input pixels."""
    y = widened(x) if mode in _BLENDING else x
    for axis, (n, m, step) in enumerate(zip(x.shape[2:], out, steps, strict=True), 2):
        if mode in _BLENDING:
            if n == m and (step == 1 or mode != "bicubic"):
                continue
            index, weight = _taps(n, m, step, mode == "bicubic", align_corners)
            weight = weight.reshape(-1, *[m if i == axis else 1 for i in range(x.ndim)])
            parts = zip(index, weight.astype(y.dtype), strict=True)
            y = functools.reduce(jnp.add, (jnp.take(y, i, axis, mode="clip") * w for i, w in parts))
            continue
        index = _nearest(n, m, step, mode == "nearest-exact")
        if np.array_equal(index, np.arange(n).repeat(m // n)):  # its gradient is a sum, no scatter
            y = jnp.repeat(y, m // n, axis)
        else:
            y = jnp.take(y, index, axis, mode="clip")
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
    """`nn.Upsample` as a function."""
    if check_flag(antialias, "antialias"):
        raise NotImplementedError("antialias=True is not supported. Use jax.image.resize.")
    size, scale_factor = _checked(size, scale_factor, mode, align_corners, recompute_scale_factor)
    x = floating(as_array(input)) if mode in _BLENDING else as_array(input)
    given = scale_factor if size is None else size
    ranks = [len(given)] if isinstance(given, tuple) else [1, 2, 3]
    ranks = [_BLENDING[mode]] if mode in _BLENDING else ranks
    if (rank := x.ndim - 2) not in ranks or 0 in x.shape[2:]:
        expected = " or ".join(layout("N", "channels", each) for each in ranks)
        raise ValueError(f"Expected an input of shape {expected}, got {x.shape}.")
    if size is None:
        scales = check_per_axis(scale_factor, "scale_factor", rank)
        out = tuple(int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True))
        if 0 in out:
            raise ValueError(f"scale_factor={scale_factor} leaves nothing of shape {x.shape}.")
    else:
        out = check_sizes(size, "size", rank)
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](x, out)
    if size is None and not recompute_scale_factor:
        steps = tuple(1 / scale for scale in scales)
    else:
        steps = tuple(n / m for n, m in zip(x.shape[2:], out, strict=True))
    return _resample(x, out, steps, mode, bool(align_corners))  # type: ignore[no-any-return]


class Upsample(Module):
    """Resamples `(N, C, *size)`, up or down, to `size` or to `floor(size * scale_factor)`.

    `mode` is "nearest", "nearest-exact" or "area" for one to three spatial axes, "linear" for one,
    "bilinear" or "bicubic" for two, and "trilinear" for three. The last four align the outer edges
    of the corner pixels, or with `align_corners=True` their centres.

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
        self.size, self.scale_factor = _checked(size, scale_factor, *options)
        self.mode, self.align_corners, self.recompute_scale_factor = options

    def forward(self, input: Any) -> jax.Array:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        names = "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
        given = {name: getattr(self, name) for name in names}
        return ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)
