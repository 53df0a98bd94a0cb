"""A strided convolution as one of stride 1, with each cell of the input folded into its channels.

Write a position as `stride * cell + phase`, and a tap as `stride * shift + phase`. The phases then
become further input channels, and the shifts become a smaller kernel. At stride 2, for example:

    x = [x0 x1 x2 x3 x4 x5]   becomes two channels   [x0 x2 x4] and [x1 x3 x5]
    w = [w0 w1 w2]            becomes two kernels    [w0 w2]    and [w1 0]

So 5x5 taps at stride 2 become 3x3 taps over four times the channels. The input gradient then
multiplies none of the zeros that XLA puts between the outputs, and `winograd` applies. Folding
does not work with a dilation. The error is that of the algorithm that runs at stride 1.
"""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pytreenet.kernels.convolution.algorithms import winograd
from pytreenet.kernels.convolution.algorithms.split import Map
from pytreenet.kernels.convolution.causality import is_plainly_causal
from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.phases import interleave


def applies(role: str, p: Problem) -> bool:
    return max(p.geometry.stride) > 1 and max(p.geometry.dilation) == 1


def wins(role: str, p: Problem) -> bool:
    g, inner = p.geometry, problem(p)
    if g.groups > 1 or g.rank != 2 or g.taps == 1:
        return False
    if g.kernel == g.stride:  # The result is a single product, and no input is copied twice.
        return True
    # A zero tap reads an input after its window, and would pass on a NaN from there.
    has_zero_tap_in_time = any(g.kernel[axis] % g.stride[axis] for axis in g.time_axes)
    if is_plainly_causal(g) or (has_zero_tap_in_time and role != "weight_grad"):
        return False
    overlaps = all(k >= 2 * s for k, s in zip(g.kernel, g.stride, strict=True))
    if role == "input_grad" and overlaps and p.outputs <= 16:  # XLA's convolution is slowest here.
        return True
    if not winograd.applies(role, inner):
        return False
    # Folding pads the kernel with zero taps, which cost as much as the real taps.
    real_share = g.taps / (inner.geometry.taps * math.prod(g.stride))
    least_gain = {"forward": 1.5, "input_grad": 1.3, "weight_grad": 0.95}[role]
    return real_share * winograd.gain(inner) >= least_gain


def problem(p: Problem) -> Problem:
    """The problem of stride 1 that `p` becomes when it is folded."""
    inputs = p.inputs * math.prod(p.geometry.stride)
    return replace(p, geometry=geometry(p.geometry), inputs=inputs)


def geometry(g: Geometry) -> Geometry:
    """The windows of the convolution of stride 1."""
    kernel = tuple(math.ceil(k / s) for k, s in zip(g.kernel, g.stride, strict=True))
    size = tuple(out + k - 1 for out, k in zip(g.out, kernel, strict=True))
    return replace(g, size=size, kernel=kernel, stride=(1,) * g.rank, padding=((0, 0),) * g.rank)


def with_stride(run: Map, role: str) -> Map:
    """Extend a map of stride 1 to any stride."""

    def strided(a: Array, b: Array, g: Geometry) -> Array:
        if role == "forward":
            return run(_fold_input(a, g), _fold_weight(b, g), geometry(g))
        if role == "input_grad":
            return _unfold_input(run(a, _fold_weight(b, g), geometry(g)), g)
        return _unfold_weight(run(_fold_input(a, g), b, geometry(g)), g)

    return strided


def _positions(cells: tuple[int, ...], g: Geometry) -> list[int]:
    """The number of positions that so many cells hold along each axis."""
    return [n * s for n, s in zip(cells, g.stride, strict=True)]


def _fold_input(x: Array, g: Geometry) -> Array:
    """From `(N, *size, C)` to `(N, *cells, groups * phases * C/groups)`, with the padding added."""
    cells, group_axis = geometry(g).size, 2 * g.rank + 1
    x = g.padded(x, _positions(cells, g)).reshape(
        len(x), *interleave(cells, g.stride), g.groups, -1
    )
    cell_axes, phase_axes = range(1, group_axis, 2), range(2, group_axis, 2)
    x = x.transpose(0, *cell_axes, group_axis, *phase_axes, group_axis + 1)
    return x.reshape(len(x), *cells, -1)


def _unfold_input(x: Array, g: Geometry) -> Array:
    """Undo `_fold_input`, for the input's gradient."""
    cells, group_axis = geometry(g).size, g.rank + 1
    x = x.reshape(len(x), *cells, g.groups, *g.stride, -1)
    cell_axes, phase_axes = range(1, group_axis), range(group_axis + 1, x.ndim - 1)
    x = x.transpose(0, *interleave(cell_axes, phase_axes), group_axis, x.ndim - 1)
    return g.unpadded(x.reshape(len(x), *_positions(cells, g), -1))


def _fold_weight(w: Array, g: Geometry) -> Array:
    """From `(*kernel, in, out)` to `(*shifts, phases * in, out)`, with zeros for missing taps."""
    shifts, input_axis = geometry(g).kernel, 2 * g.rank
    edges = [(0, -k % s) for k, s in zip(g.kernel, g.stride, strict=True)]
    w = jnp.pad(w, [*edges, (0, 0), (0, 0)]).reshape(*interleave(shifts, g.stride), *w.shape[-2:])
    shift_axes, phase_axes = range(0, input_axis, 2), range(1, input_axis, 2)
    w = w.transpose(*shift_axes, *phase_axes, input_axis, input_axis + 1)
    return w.reshape(*shifts, -1, w.shape[-1])


def _unfold_weight(w: Array, g: Geometry) -> Array:
    """Undo `_fold_weight`, for the weight's gradient."""
    shifts, input_axis = geometry(g).kernel, 2 * g.rank
    channels = w.shape[-2] // math.prod(g.stride), w.shape[-1]
    w = w.reshape(*shifts, *g.stride, *channels)
    shift_axes, phase_axes = range(g.rank), range(g.rank, input_axis)
    w = w.transpose(*interleave(shift_axes, phase_axes), input_axis, input_axis + 1)
    real_taps = tuple(slice(k) for k in g.kernel)
    return w.reshape(*_positions(shifts, g), *channels)[real_taps]
