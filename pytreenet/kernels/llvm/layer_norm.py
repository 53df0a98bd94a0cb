"""Layer norm and RMS norm, a row at a time, so that each array crosses the caches once.

With `unit = (x - mean) * scale` and `scale = 1 / sqrt(var + eps)`, and with means along a row:

    y  = unit * weight + bias
    dx = scale * (g - mean(g) - unit * mean(g * unit)),   where g = dy * weight

RMS norm is not `centred`: it has zero in place of `mean` and of `mean(g)`. The variance is that of
the centred values, so the error is a few roundings of x however far from zero x lies.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytreenet.kernels.llvm.functions import sqrt, sum_of_lanes, total
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, ceil_div, round_up, smaller, where

_TASK = 16_384  # Fewer elements are not worth a task.
_MOST_PARTS = 32  # Each task of the backward pass has its own sums for the weight and the bias.
_FEWEST_ROWS = 16  # Such a task needs this many rows, so that its sums are small beside its rows.
_LONGEST_SUM = 256  # After this many rows, a sum is set aside, to limit rounding errors.
_UNROLLED = 4  # One turn of a loop along a row takes this many vectors.


@dataclass(frozen=True)
class _Rows:
    """Loops along rows of `length` elements. A visitor is given `(offset, number of lanes)`."""

    p: Program
    length: int

    def vectors(self, visit: Callable[[Int, int], None]) -> None:
        p = self.p
        for start, size in p.blocks(self.length, _UNROLLED * p.width):
            for at in range(0, size, p.width):
                visit(start + at, min(p.width, size - at))

    def means(self, terms: Callable[[Int, int], Sequence[Vector]], number: int) -> list[Vector]:
        """The mean along the row of each of a `number` of terms."""
        p = self.p
        # The sums start at -0.0, since LLVM may leave out an addition to -0.0 but not to 0.0.
        sums = [[p.variable(-0.0) for _ in range(_UNROLLED)] for _ in range(number)]
        for start, size in p.blocks(self.length, _UNROLLED * p.width):
            for turn, at in enumerate(range(0, size, p.width)):
                count = min(p.width, size - at)
                is_real = count == p.width or p.vector(range(p.width)) < count
                for running, term in zip(sums, terms(start + at, count), strict=True):
                    running[turn].value += where(is_real, term, 0.0)
        return [sum_of_lanes(total([s.value for s in each])) * (1 / self.length) for each in sums]


def layer_norm(
    p: Program,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    *,
    rank: int,
    eps: float,
    centred: bool,
) -> None:
    """Gives y, and the mean and scale of each row as `(*rows, 2)`."""
    along = _Rows(p, math.prod(x.shape[-rank:]))
    y, statistics = p.output(x.shape), p.output((*x.shape[:-rank], 2))

    def normalise(row: Int) -> None:
        source, target = x.at(row * along.length), y.at(row * along.length)
        mean = _mean(along, source) if centred else p.vector(0.0)

        def square(at: Int, count: int) -> list[Vector]:
            deviation = source.load(at, count) - mean
            return [deviation * deviation]

        scale = 1.0 / sqrt(along.means(square, 1)[0] + eps)
        statistics.store(2 * row, mean, 1)
        statistics.store(2 * row + 1, scale, 1)

        def write(at: Int, count: int) -> None:
            value = _times((source.load(at, count) - mean) * scale, weight, at, count)
            target.store(at, value if bias is None else value + bias.load(at, count), count)

        along.vectors(write)

    rows, share = x.size // along.length, ceil_div(_TASK, along.length)
    with (
        p.tasks(ceil_div(rows, share), cycles=x.size / 2 + 30 * rows) as (task,),
        p.loop(smaller(rows, (task + 1) * share), task * share) as row,
    ):
        normalise(row)


def _mean(along: _Rows, row: Buffer) -> Vector:
    """Distances from the first element are summed, since they stay small far from zero."""
    first = row.broadcast()
    return first + along.means(lambda at, count: [row.load(at, count) - first], 1)[0]


def _times(value: Vector, weight: Buffer | None, at: Int, count: int) -> Vector:
    return value if weight is None else value * weight.load(at, count)


def layer_norm_grad(
    p: Program,
    dy: Buffer,
    x: Buffer,
    weight: Buffer | None,
    statistics: Buffer,
    *,
    rank: int,
    centred: bool,
    affine: bool,
) -> None:
    """Gives dx, and with `affine` the gradients of the weight and the bias."""
    along = _Rows(p, math.prod(x.shape[-rank:]))
    dx = p.output(x.shape, reuse=dy)
    rows, padded = x.size // along.length, round_up(along.length, p.width)
    share = max(_FEWEST_ROWS, ceil_div(_TASK, along.length), ceil_div(rows, _MOST_PARTS))
    parts, recent = p.shared(ceil_div(rows, share), 2, padded), p.private(2, padded)

    def differentiate(row: Int) -> None:
        source, changes, target = (each.at(row * along.length) for each in (x, dy, dx))
        mean, scale = statistics.broadcast(2 * row), statistics.broadcast(2 * row + 1)

        def terms(at: Int, count: int) -> list[Vector]:
            unit, change = (source.load(at, count) - mean) * scale, changes.load(at, count)
            if affine:
                _add(recent.at(at), change * unit)
                _add(recent.at(padded + at), change)
            g = _times(change, weight, at, count)
            return [g * unit, g]

        slope, offset = along.means(terms, 2)

        def write(at: Int, count: int) -> None:
            unit = (source.load(at, count) - mean) * scale
            g = _times(changes.load(at, count), weight, at, count)
            target.store(at, ((g - offset if centred else g) - unit * slope) * scale, count)

        along.vectors(write)

    with p.tasks(parts.shape[0], cycles=x.size + 30 * rows) as (task,):
        own, stop = parts.at(task * recent.size), smaller(rows, (task + 1) * share)
        own.fill(0, recent.size)
        with p.loop(stop, task * share, _LONGEST_SUM) as start:
            recent.fill(0, recent.size)
            with p.loop(smaller(stop, start + _LONGEST_SUM), start) as row:
                differentiate(row)
            with p.loop(recent.size, step=p.width) as at:
                _add(own.at(at), recent.load(at))
    if affine:
        _add_parts(p, parts, [p.output(x.shape[-rank:]) for _ in range(2)])


def _add(place: Buffer, value: Vector) -> None:
    place.store(0, place.load() + value)


def _add_parts(p: Program, parts: Buffer, results: Sequence[Buffer]) -> None:
    """A phase that sums `(part, result, padded length)` over its first axis."""
    with p.tasks(1, cycles=parts.size / p.width):
        for at, count in p.blocks(results[0].size, p.width):
            for number, result in enumerate(results):
                running = p.variable()
                with p.loop(parts.shape[0]) as part:
                    running.value += parts.load(
                        (part * len(results) + number) * parts.shape[2] + at
                    )
                result.store(at, running.value, count)
