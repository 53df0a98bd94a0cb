"""One matrix product over the input's patches (im2col): `y = patches(x) @ w`.

A 1x1 convolution is the product alone. Otherwise the patches cost `taps` copies of the input, which
pays when the input has few channels for its output. If the input has more channels than the output,
and the stride is 1, the mirrored convolution copies the output instead. With fewer windows than
output channels, the forward product is taken the other way round, which spares transposing the
weight. The error is that of direct arithmetic.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.kernels import phases
from pytreenet.kernels.convolution.algorithms import split
from pytreenet.kernels.convolution.algorithms.split import by_groups
from pytreenet.kernels.convolution.problem import MOST_TERMS, Problem
from pytreenet.kernels.geometry import Geometry, flipped, taps_last, window
from pytreenet.kernels.xla_loops import delay, materialize, total

# The patches of one example are never split, so they may hold only this many values.
_MOST_PATCHES = 30_000_000


def mirrors(g: Geometry, inputs: int, outputs: int) -> bool:
    """Whether to take patches of the output, which has fewer channels, and not of the input."""
    return g.taps > 1 and max(g.stride) == 1 and inputs > outputs


def few_windows(g: Geometry, batch: int, outputs: int) -> bool:
    """Whether the weight is larger than the patches, which are then cheaper to transpose."""
    return batch * math.prod(g.out) <= outputs


def applies(role: str, p: Problem) -> bool:
    """One map adds patches up in an unrolled sum, and that sum must not be too long."""
    adding_role = "forward" if mirrors(p.geometry, p.inputs, p.outputs) else "input_grad"
    return role != adding_role or len(phases.shifts(p.geometry)) <= MOST_TERMS


def wins(role: str, p: Problem) -> bool:
    """Whether the product uses each value often enough to pay for a copy of it for every tap."""
    g = p.geometry
    if g.taps == 1:  # Along one axis and without groups, XLA's convolution is as fast.
        return g.rank > 1 or g.groups > 1
    if scratch(p) > _MOST_PATCHES:
        return False
    if g.rank == 3:  # XLA's convolution is several times slower here than in two dimensions.
        return True
    large = g.groups == 1 and g.taps * p.inputs * p.outputs >= 200_000
    if role == "forward" and large and few_windows(g, p.batch, p.outputs):
        return True
    image = g.out if role == "input_grad" else g.size
    if large and role != "weight_grad" and g.rank == 2 and 1 < max(image) < min(g.span):
        return (
            True  # XLA's convolution is up to 15 times slower on an image smaller than the kernel.
        )
    strided = max(g.stride) > 1
    if strided and g.rank == 1 and g.groups == 1:
        return False
    mirrored = mirrors(g, p.inputs, p.outputs)
    # These count the channels of the side whose patches are taken, and of the other side.
    copied, other = (p.outputs, p.inputs) if mirrored else (p.inputs, p.outputs)
    if role == "weight_grad":
        if strided and g.groups == 1 and g.taps > 9 and 4 < copied < 24:
            return False
        return g.groups > 1 or copied == 1 or other >= 96 or (g.taps <= 9 and other >= 4 * copied)
    if role == ("input_grad" if mirrored else "forward"):  # This map gathers, and then multiplies.
        if not strided:
            return copied <= 4 and other >= max(16 * copied, 48)
        return g.taps <= 9 and copied >= 8 and other >= max(2 * copied, 96)
    # The remaining map multiplies, and then adds the patches up.
    if strided:
        return g.groups > 1 or g.span == g.stride or (copied <= 4 and other >= 4 * copied)
    return other >= (4 if g.taps <= 25 else 8) * copied


def scratch(p: Problem) -> int:
    """How many values the patches of one example hold."""
    g = p.geometry
    if g.taps == 1:
        return 0
    if mirrors(g, p.inputs, p.outputs):
        return math.prod(g.size) * g.taps * p.outputs * g.groups
    return math.prod(g.out) * g.taps * p.inputs * g.groups


def examples_at_once(role: str, p: Problem) -> int:
    return max(1, split.SCRATCH // scratch(p))


def _patches(x: Array, g: Geometry, after: Array | None = None) -> Array:
    """The patches as `(N * windows, taps * in)`. XLA makes them only once `after` is computed.

    With one channel and 3 taps, `[a b c d]` gives the rows `[a b c]` and `[b c d]`.
    """
    padded, inputs = g.padded(x), x.shape[-1]
    if g.taps == 1:
        return g.shifted(padded)[0].reshape(-1, inputs)
    padded = materialize(padded) if after is None else delay(padded, after)
    # A gather runs on every core and compiles to one small loop; a concatenation does neither.
    size = padded.shape[1:-1]
    grid = lax.iota(np.int32, math.prod(size)).reshape(1, *size)
    corners = window(grid, (0,) * g.rank, g.out, g.stride)
    offsets = np.array([np.ravel_multi_index(offset, size) for offset in g.offsets()], np.int32)
    index = corners.reshape(-1, 1) + offsets[None]
    rows = padded.reshape(len(x), -1, inputs).at[:, index].get(mode="promise_in_bounds")
    return rows.reshape(-1, g.taps * inputs)


@by_groups
def forward(x: Array, w: Array, g: Geometry) -> Array:
    inputs, outputs = w.shape[-2:]
    if few_windows(g, len(x), outputs):
        # This transpose undoes `conv`'s, so the weight is read where it is stored.
        w = taps_last(w).reshape(outputs, -1)
        rows = materialize(_patches(x, g)).reshape(-1, g.taps, inputs)
        y = materialize(w @ rows.T.reshape(inputs * g.taps, -1))
        return y.T.reshape(len(x), *g.out, outputs)
    if mirrors(g, inputs, outputs):
        return input_grad(x, flipped(w), g.mirrored())
    return (_patches(x, g) @ w.reshape(-1, w.shape[-1])).reshape(len(x), *g.out, -1)


@by_groups
def input_grad(y: Array, w: Array, g: Geometry) -> Array:
    inputs, outputs = w.shape[-2:]
    if mirrors(g, inputs, outputs):
        return forward(y, flipped(w), g.mirrored())
    w, rows = w.reshape(g.taps, inputs, outputs), y.reshape(-1, outputs)
    if g.taps == 1:
        axes = zip(g.size, g.out, g.stride, g.padding, strict=True)
        edges = [(-low, n + low - (out - 1) * s - 1, s - 1) for n, out, s, (low, _) in axes]
        x = (rows @ w[0].T).reshape(*y.shape[:-1], inputs)
        return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    # One product gives what each window sends back through each tap, sorted by shift and phase.
    # Each cell of the input then sums what its shifts read: see `phases.py`.
    table = np.stack(list(phases.shifts(g).values()))
    w = jnp.pad(w, ((0, 1), (0, 0), (0, 0)))[table.ravel()]  # A phase with no tap gets a zero tap.
    columns = (rows @ w.reshape(-1, outputs).T).reshape(*y.shape[:-1], len(table), -1)
    taps = table.reshape(len(table), *[1] * (2 * g.rank + 1), -1).repeat(inputs, -1)
    x = total(
        phases.where_tapped(part[..., shift, :], taps[shift], g)
        for shift, part in enumerate(phases.reads(columns, g))
    )
    x = x.reshape(len(y), *phases.cells(g), *g.stride, inputs)
    order = phases.interleave(range(1, g.rank + 1), range(g.rank + 1, 2 * g.rank + 1))
    return phases.merge(x.transpose(0, *order, x.ndim - 1), g)


@by_groups
def weight_grad(x: Array, y: Array, g: Geometry) -> Array:
    if mirrors(g, x.shape[-1], y.shape[-1]):
        return flipped(weight_grad(y, x, g.mirrored()))
    shape = (*g.kernel, x.shape[-1], y.shape[-1])
    y = y.reshape(-1, y.shape[-1])
    if x.shape[-1] == 1 and g.taps <= 32:
        # With one channel a patch has no contiguous run to copy, but a shifted image has.
        return (jnp.stack(g.shifted(g.padded(x))).reshape(g.taps, -1) @ y).reshape(shape)
    return lax.dot_general(_patches(x, g, after=y), y, (((0,), (0,)), ((), ()))).reshape(shape)
