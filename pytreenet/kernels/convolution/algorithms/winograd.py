"""Winograd's minimal filtering (Lavin and Gray 2016): `y = A'[(G w) * (B' x)]` along each axis.

A tile of m outputs under k taps is a product of polynomials, and its values at m + k - 1 points
determine that product. For m = 2 and k = 3, four multiplications replace six:

    p0 = (x0 - x2) * w0                     y0 = p0 + p1 + p2
    p1 = (x1 + x2) * (w0 + w1 + w2) / 2     y1 = p1 - p2 + p3
    p2 = (x2 - x1) * (w0 - w1 + w2) / 2
    p3 = (x3 - x1) * w2

With many channels, each multiplication is a matrix product. A 4x4 tile takes 36 of them in place of
144 under 3x3 taps, and 64 in place of 400 under 5x5. The algorithm needs stride 1 and no dilation.
It wins from about 16 channels, given enough tiles to pay for transforming the weights.

Below, `m` is the number of outputs in a tile along each axis.

The error in float32 is about 1e-5 of the largest result, and not relative to each element. A NaN or
an infinity spreads to the whole of each tile that reads it, except along an axis that may be time:
see `../causality.py`.
"""

import itertools
import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax

from pytreenet.kernels.convolution.algorithms import split
from pytreenet.kernels.convolution.algorithms.split import by_groups
from pytreenet.kernels.convolution.causality import is_plainly_causal, longest_tiles
from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.geometry import Geometry, Ints, flipped, pad, window
from pytreenet.kernels.xla_loops import delay, materialize, total

Matrix = npt.NDArray[np.float64]

# With the point at infinity there are eight points. More points would exceed the error bound.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, -2.0, 0.5)


def applies(role: str, p: Problem) -> bool:
    g = p.geometry
    plain = set(g.stride) == set(g.dilation) == {1}
    return plain and not p.needs_direct_arithmetic and 1 < max(g.kernel) < most_points(g)


def gain(p: Problem) -> float:
    """How many times less work this is than direct arithmetic, with the transforms counted."""
    g = p.geometry
    direct = p.windows * g.taps
    if is_plainly_causal(g):
        return 0
    if direct * p.inputs * p.outputs * g.groups < 1e7:  # A dozen passes need more work to pay.
        return 0
    # Transforming one value at one point costs about 20 multiplications.
    overhead = 1 + 20 / p.inputs + 20 / p.outputs
    return direct / (overhead * work(g, p.batch, tile(g, p.batch)))


def wins(role: str, p: Problem) -> bool:
    # The other algorithms run a weight gradient at about half the speed of a forward pass.
    return gain(p) >= {"forward": 1.1, "input_grad": 1.3, "weight_grad": 0.9}[role]


def scratch(p: Problem) -> int:
    """About how many values are held for each example, beyond the operands and the result."""
    return 3 * math.prod(p.geometry.out) * (p.inputs + p.outputs) * p.geometry.groups


def examples_at_once(role: str, p: Problem) -> int:
    most = max(1, split.SCRATCH // scratch(p))
    # The two gradients hold their tiles at the same time, and under a wide kernel the tiles are
    # several times as large as the image. Half a batch at a time takes no longer.
    if role == "weight_grad" and growth(p.geometry, p.batch) > 3 and 4 * p.batch > most:
        return min(most, math.ceil(p.batch / 2))
    return most


def _evaluation(points: int, terms: int) -> Matrix:
    """From a polynomial's coefficients to its values; at infinity, to its last coefficient."""
    finite = np.vander(np.array(_POINTS[: points - 1]), terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1:]])


def _interpolation(points: int) -> Matrix:
    """B': the transpose of the map from values back to coefficients."""
    return np.linalg.inv(_evaluation(points, points)).T.round(12).astype(np.float64)


def most_points(g: Geometry) -> int:
    """The most points along an axis. Errors multiply from axis to axis."""
    return 8 if g.rank < 3 else 6


def tile(g: Geometry, batch: int) -> Ints:
    """The tile with the least `work`."""
    axes = zip(longest_tiles(g), g.kernel, strict=True)
    longest = [min(most, most_points(g) + 1 - k) if k > 1 else 1 for most, k in axes]
    sizes = [range(1, n + 1) for n in longest]
    return min(itertools.product(*sizes), key=lambda m: work(g, batch, m))


def work(g: Geometry, batch: int, m: Ints) -> int:
    """Multiplications for each pair of channels. Transforming weights costs as much as 48 tiles."""
    return math.prod(_points(g, m)) * (batch * math.prod(_tile_counts(g, m)) + 48)


def growth(g: Geometry, batch: int) -> float:
    """How many points a transformed tile has for each of its outputs."""
    m = tile(g, batch)
    return math.prod(_points(g, m)) / math.prod(m)


def _points(g: Geometry, m: Ints) -> Ints:
    """The number of points of a tile along each axis."""
    return tuple(n + k - 1 for n, k in zip(m, g.kernel, strict=True))


def _tile_counts(g: Geometry, m: Ints) -> Ints:
    """The number of tiles along each axis."""
    return tuple(math.ceil(out / n) for out, n in zip(g.out, m, strict=True))


def _mix(matrix: Matrix, parts: list[Array], axis: int, is_time: bool) -> Array:
    """`matrix @ parts` as one fused loop, with the matrix's rows along a new `axis`.

    Along time, a zero in the matrix leaves its term out, since zero times NaN would be NaN.
    """
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]

    def term(column: Matrix, part: Array) -> Array:
        factors = column.astype(part.dtype).reshape(shape)
        product: Array = factors * lax.expand_dims(part, [axis])
        return jnp.where(factors != 0, product, 0) if is_time and not factors.all() else product

    return total(map(term, matrix.T, parts))


def _to_points(x: Array, matrices: Iterable[Matrix], g: Geometry, m: Ints) -> Array:
    """Transform the tiles of x `(N, *size, C)`, which start m apart, into `(points, tiles, C)`.

    Each pass turns one axis into an axis of tiles, and adds an axis of points before the batch:

        (N, H, W, C) -> (points, N, tiles, W, C) -> (points, points, N, tiles, tiles, C)
    """
    for done, (matrix, step, count) in enumerate(zip(matrices, m, _tile_counts(g, m), strict=True)):
        x = materialize(x) if done else x
        parts = [
            lax.slice_in_dim(x, i, i + step * (count - 1) + 1, step, axis=2 * done + 1)
            for i in range(matrix.shape[1])
        ]
        x = _mix(matrix, parts, done, done in g.time_axes)
    return x.reshape(math.prod(_points(g, m)), -1, x.shape[-1])


def _from_points(x: Array, matrices: Iterable[Matrix], g: Geometry, m: Ints) -> Array:
    """The transpose of `_to_points`. Where tiles overlap, they add up.

    Each pass takes the first axis of points, and adds an axis of m positions after its tiles:

        (points, points, N, tiles, tiles, C) -> (points, N, tiles, m, tiles, C) -> ...
    """
    x = x.reshape(*_points(g, m), -1, *_tile_counts(g, m), x.shape[-1])
    for done, (matrix, step) in enumerate(zip(matrices, m, strict=True)):
        rows = np.pad(matrix.T, ((0, -matrix.shape[1] % step), (0, 0)))
        blocks, tile_axis = np.split(rows, len(rows) // step), g.rank + done
        terms = []
        for later, block in enumerate(blocks):  # This block's rows land `later` tiles further on.
            edges = [(0, 0)] * (tile_axis - 1) + [(later, len(blocks) - 1 - later)]
            terms.append(pad(_mix(block, list(x), tile_axis + 1, done in g.time_axes), edges))
        x = materialize(total(terms))
    size = [x.shape[2 * axis + 1] * step for axis, step in enumerate(m)]
    return x.reshape(len(x), *size, x.shape[-1])


def _input_matrices(g: Geometry, m: Ints) -> Iterable[Matrix]:
    return map(_interpolation, _points(g, m))


def _output_matrices(g: Geometry, m: Ints) -> Iterable[Matrix]:
    return map(_evaluation, _points(g, m), m)


def _weight_matrix(g: Geometry, m: Ints) -> Matrix:
    matrix = np.ones((1, 1))
    for points, k in zip(_points(g, m), g.kernel, strict=True):
        matrix = np.kron(matrix, _evaluation(points, k)).astype(np.float64)
    return matrix


def _whole_tiles(x: Array, g: Geometry, m: Ints) -> Array:
    """x with its padding, and with enough further zeros to fill the last tile of each axis."""
    axes = zip(_tile_counts(g, m), m, g.kernel, strict=True)
    return g.padded(x, [count * step + k - 1 for count, step, k in axes])


def _transformed_outputs(y: Array, g: Geometry, m: Ints) -> Array:
    """The transformed tiles of y. Both gradients start from them, and XLA computes them once."""
    y = pad(y, [(0, -out % step) for out, step in zip(g.out, m, strict=True)])
    return _to_points(materialize(y), _output_matrices(g, m), g, m)


def _transformed_weight(w: Array, g: Geometry, m: Ints, until: Array) -> Array:
    """The transformed weight `(points, in, out)`. XLA makes it only once `until` is computed."""
    u: Array = _weight_matrix(g, m).astype(w.dtype) @ delay(w.reshape(g.taps, -1), until)
    return u.reshape(-1, *w.shape[-2:])


@by_groups
def forward(x: Array, w: Array, g: Geometry) -> Array:
    m = tile(g, len(x))
    x = _to_points(materialize(_whole_tiles(x, g, m)), _input_matrices(g, m), g, m)
    y = _from_points(x @ _transformed_weight(w, g, m, x), _output_matrices(g, m), g, m)
    return window(y, (0,) * g.rank, g.out)


@by_groups
def input_grad(y: Array, w: Array, g: Geometry) -> Array:
    if w.shape[-2] > w.shape[-1] or max(g.kernel) > 4:
        # Adding up overlapping tiles would cost more than sharing `_transformed_outputs` saves.
        return forward(y, flipped(w), g.mirrored())
    m = tile(g, len(y))
    y = _transformed_outputs(y, g, m)
    x = jnp.einsum("pto,pio->pti", y, _transformed_weight(w, g, m, y))
    x = _from_points(x, _input_matrices(g, m), g, m)
    return g.unpadded(x)


@by_groups
def weight_grad(x: Array, y: Array, g: Geometry) -> Array:
    m = tile(g, len(x))
    y = _transformed_outputs(y, g, m)
    x = _to_points(delay(_whole_tiles(x, g, m), y), _input_matrices(g, m), g, m)
    u = jnp.einsum("pti,pto->pio", x, y)
    w: Array = _weight_matrix(g, m).T.astype(u.dtype) @ u.reshape(len(u), -1)
    return w.reshape(*g.kernel, *u.shape[1:])
