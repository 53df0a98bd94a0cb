"""Shifted slices times taps: `y = sum(x[shifted by t, i] * w[t, i])`, in one fused loop.

This algorithm needs no matrix product, and no copy of the input for each tap. It wins where an
output reads only a few values: in depthwise convolutions with any multiplier, where it is tens of
times faster than XLA's convolution, and in first layers with one input channel. The sum is
unrolled, so its code grows with `taps * in/groups`. The error is that of direct arithmetic.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.kernels import phases
from pytreenet.kernels.convolution.problem import MOST_TERMS, Problem
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.xla_loops import materialize, total


def _terms(role: str, p: Problem) -> int:
    """The length of the sum that is unrolled."""
    if role == "input_grad":
        return len(phases.shifts(p.geometry)) * p.outputs
    return p.geometry.taps * p.inputs


def applies(role: str, p: Problem) -> bool:
    return _terms(role, p) <= MOST_TERMS


def wins(role: str, p: Problem) -> bool:
    """Whether a matrix product would be too thin to fill the vector registers."""
    if p.geometry.groups == 1:
        return role == "forward" and p.outputs <= 16 and p.inputs <= 3 and _terms(role, p) <= 32
    if role == "forward":
        return p.inputs == 1 or (p.inputs <= 4 and _terms(role, p) <= 40)
    return p.inputs == 1 and p.outputs <= 4


def _grouped(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def _channel(x: Array, i: int) -> Array:
    return lax.slice_in_dim(x, i, i + 1, axis=x.ndim - 1)


def forward(x: Array, w: Array, g: Geometry) -> Array:
    inputs, outputs = w.shape[-2:]
    w = w.reshape(g.taps, inputs, *[1] * (g.rank + 1), g.groups, outputs // g.groups)
    parts = g.shifted(_grouped(g.padded(x), g.groups))
    y = total(_channel(part, i) * w[t, i] for t, part in enumerate(parts) for i in range(inputs))
    return materialize(y).reshape(*y.shape[:-2], outputs)


def input_grad(y: Array, w: Array, g: Geometry) -> Array:
    """Each input sums over the shifts that reach it (see `phases.py`), and its group's outputs."""
    inputs, outputs = w.shape[-2], w.shape[-1] // g.groups  # These count one group's channels.
    w = w.reshape(g.taps, inputs, g.groups, outputs).transpose(3, 0, 2, 1)
    w = jnp.pad(w, ((0, 0), (0, 1), (0, 0), (0, 0)))  # A phase with no tap gets a zero tap.
    shape = (outputs, 1, *phases.interleave((1,) * g.rank, g.stride), g.groups, inputs)
    shifts = phases.shifts(g)
    table = w[:, np.stack(list(shifts.values())).reshape(len(shifts), -1)]
    parts = zip(shifts.values(), phases.reads(_grouped(y, g.groups), g), strict=True)
    x = total(
        phases.where_tapped(
            _channel(part, output) * table[:, shift].reshape(shape)[output],
            taps.reshape(*shape[1:-2], 1, 1),
            g,
        )
        for shift, (taps, part) in enumerate(parts)
        for output in range(outputs)
    )
    return phases.merge(x, g).reshape(len(y), *g.size, g.groups * inputs)


def weight_grad(x: Array, y: Array, g: Geometry) -> Array:
    inputs, outputs = x.shape[-1] // g.groups, y.shape[-1]
    y = _grouped(y, g.groups)
    parts = g.shifted(_grouped(g.padded(x), g.groups))
    products = tuple(_channel(part, i) * y for part in parts for i in range(inputs))
    # One reduction with many results reads both arrays once; separate sums would copy each slice.
    sums = lax.reduce(
        products,
        (np.zeros((), y.dtype),) * len(products),
        lambda a, b: tuple(map(lax.add, a, b)),
        range(1, g.rank + 1),
    )
    return jnp.stack(sums).sum(1).reshape(*g.kernel, inputs, outputs)
