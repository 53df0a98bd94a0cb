"""A strided convolution as one of stride 1, with each cell of the input folded into its channels.

With position `stride * cell + phase` and tap `stride * shift + phase`, the phases are further input
channels and the shifts a smaller kernel: 5x5 taps at stride 2 become 3x3 over four times the
channels. The input gradient then multiplies none of the zeros that XLA puts between the outputs,
and `winograd` applies. It needs no dilation. Its error is that of the algorithm inside it.
"""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pytreenet.kernels.convolution.algorithms import winograd
from pytreenet.kernels.convolution.algorithms.split import Map
from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.phases import interleave


def applies(role: str, p: Problem) -> bool:
    return max(p.geometry.stride) > 1 and max(p.geometry.dilation) == 1


def wins(role: str, p: Problem) -> bool:
    g, inner = p.geometry, problem(p)
    if g.groups > 1 or g.rank != 2 or g.taps == 1:
        return False
    if g.kernel == g.stride:  # one product, and nothing is copied twice
        return True
    if winograd.may_be_causal(g):  # it multiplies later inputs by zeros, and may pick Winograd
        return False
    overlaps = all(k >= 2 * s for k, s in zip(g.kernel, g.stride, strict=True))
    if role == "input_grad" and overlaps and p.outputs <= 16:  # XLA's own is slowest there
        return True
    if not winograd.applies(role, inner):
        return False
    real = g.taps / (inner.geometry.taps * math.prod(g.stride))  # the rest of the taps are zeros
    least = {"forward": 1.5, "input_grad": 1.3, "weight_grad": 0.95}[role]
    return real * winograd.gain(inner) >= least


def problem(p: Problem) -> Problem:
    """The problem of stride 1 that this one becomes."""
    inputs = p.inputs * math.prod(p.geometry.stride)
    return replace(p, geometry=geometry(p.geometry), inputs=inputs)


def geometry(g: Geometry) -> Geometry:
    """The windows of the convolution of stride 1."""
    kernel = tuple(-(-k // s) for k, s in zip(g.kernel, g.stride, strict=True))
    size = tuple(out + k - 1 for out, k in zip(g.out, kernel, strict=True))
    return Geometry(size, kernel, (1,) * g.rank, ((0, 0),) * g.rank, g.dilation, g.groups)


def around(run: Map, role: str) -> Map:
    """Extend a map of stride 1 to any stride."""

    def strided(a: Array, b: Array, g: Geometry) -> Array:
        if role == "forward":
            return run(_fold_input(a, g), _fold_weight(b, g), geometry(g))
        if role == "input_grad":
            return _unfold_input(run(a, _fold_weight(b, g), geometry(g)), g)
        return _unfold_weight(run(_fold_input(a, g), b, geometry(g)), g)

    return strided


def _whole(cells: tuple[int, ...], g: Geometry) -> list[int]:
    return [n * s for n, s in zip(cells, g.stride, strict=True)]


def _fold_input(x: Array, g: Geometry) -> Array:
    cells, last = geometry(g).size, 2 * g.rank + 1
    x = g.padded(x, _whole(cells, g)).reshape(len(x), *interleave(cells, g.stride), g.groups, -1)
    x = x.transpose(0, *range(1, last, 2), last, *range(2, last, 2), last + 1)
    return x.reshape(len(x), *cells, -1)


def _unfold_input(x: Array, g: Geometry) -> Array:
    cells, r = geometry(g).size, g.rank
    x = x.reshape(len(x), *cells, g.groups, *g.stride, -1)
    x = x.transpose(0, *interleave(range(1, r + 1), range(r + 2, 2 * r + 2)), r + 1, 2 * r + 2)
    return g.unpadded(x.reshape(len(x), *_whole(cells, g), -1))


def _fold_weight(w: Array, g: Geometry) -> Array:
    shifts, last = geometry(g).kernel, 2 * g.rank
    edges = [(0, -k % s) for k, s in zip(g.kernel, g.stride, strict=True)]
    w = jnp.pad(w, [*edges, (0, 0), (0, 0)]).reshape(*interleave(shifts, g.stride), *w.shape[-2:])
    w = w.transpose(*range(0, last, 2), *range(1, last, 2), last, last + 1)
    return w.reshape(*shifts, -1, w.shape[-1])


def _unfold_weight(w: Array, g: Geometry) -> Array:
    shifts, r = geometry(g).kernel, g.rank
    channels = w.shape[-2] // math.prod(g.stride), w.shape[-1]
    w = w.reshape(*shifts, *g.stride, *channels)
    w = w.transpose(*interleave(range(r), range(r, 2 * r)), 2 * r, 2 * r + 1)
    return w.reshape(*_whole(shifts, g), *channels)[tuple(map(slice, g.kernel))]
