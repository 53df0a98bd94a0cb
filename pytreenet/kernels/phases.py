"""The input gradient of a strided window, written as reads instead of scattered writes.

Write a padded input position as `stride * cell + phase`, and a tap's offset as
`stride * shift + phase`. The position then receives `y[cell - shift]` through the one tap with that
shift and phase. So all phases of a cell read the same few shifted copies of y.

For example, with 3 taps at stride 2, `shifts` is `{(0,): [0, 1], (1,): [2, none]}`, and

    dx[2 * cell]     = y[cell] * w[0] + y[cell - 1] * w[2]
    dx[2 * cell + 1] = y[cell] * w[1]

Convolutions and pools in JAX both compute their input gradients in this way.
"""

import itertools
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from pytreenet.kernels.geometry import Geometry, Ints, pad, window


def shifts(g: Geometry) -> dict[Ints, npt.NDArray[np.int32]]:
    """For each shift that has a tap, the tap's number at each phase, or `g.taps` for none."""
    found: dict[Ints, npt.NDArray[np.int32]] = {}
    for tap, offset in enumerate(g.offsets()):
        shift = tuple(n // s for n, s in zip(offset, g.stride, strict=True))
        phase = tuple(n % s for n, s in zip(offset, g.stride, strict=True))
        found.setdefault(shift, np.full(g.stride, g.taps, np.int32))[phase] = tap
    return found


def where_tapped(term: Array, table: npt.NDArray[np.int32], g: Geometry) -> Array:
    """One shift's `term`, with zeros at the phases that have no tap, even if y is NaN.

    `table` is that shift's entry in `shifts`, shaped to broadcast against the term.
    """
    has_tap = table < g.taps
    return term if has_tap.all() else jnp.where(has_tap, term, 0)


def cells(g: Geometry) -> Ints:
    """The number of cells along each axis that cover the input."""
    axes = zip(g.size, g.padding, g.stride, strict=True)
    return tuple((n + low - 1) // s - low // s + 1 for n, (low, _), s in axes)


def reads(y: Array, g: Geometry) -> Iterator[Array]:
    """`y[cell - shift]` for each of `shifts(g)`, shaped `(N, cells, 1, cells, 1, ..., *rest)`."""
    count = cells(g)
    last_shift = [(span - 1) // s for span, s in zip(g.span, g.stride, strict=True)]
    first_cell = [low // s for (low, _), s in zip(g.padding, g.stride, strict=True)]
    axes = zip(last_shift, first_cell, count, g.out, strict=True)
    y = pad(y, [(last - first, first + n - out) for last, first, n, out in axes])
    for shift in shifts(g):
        part = window(y, [last - s for last, s in zip(last_shift, shift, strict=True)], count)
        yield part.reshape(y.shape[0], *interleave(count, (1,) * g.rank), *y.shape[g.rank + 1 :])


def merge(x: Array, g: Geometry) -> Array:
    """Turn `(N, cells, stride, cells, stride, ..., *rest)` into `(N, *size, *rest)`."""
    size = [n * s for n, s in zip(cells(g), g.stride, strict=True)]
    x = x.reshape(x.shape[0], *size, *x.shape[2 * g.rank + 1 :])
    return window(x, [low % s for (low, _), s in zip(g.padding, g.stride, strict=True)], g.size)


def interleave(a: Iterable[int], b: Iterable[int]) -> Ints:
    """`(a[0], b[0], a[1], b[1], ...)`."""
    return tuple(itertools.chain.from_iterable(zip(a, b, strict=True)))
