"""The mean and variance of each channel, in one pass. `channelwise.py` normalises by them."""

from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.rows import Rows
from pytreenet.kernels.llvm.values import Int, Vector


def moments(p: Program, x: Buffer) -> None:
    """For x `(..., C)`: the mean rounded to float32, what that rounding left, and the variance.

    Each task keeps, for each column of its rows, a running mean m and a sum of squared deviations
    s. The n-th value v gives `m' = m + (v - m) / n` and `s' = s + (v - m) (v - m')` (Welford,
    1962). No term is negative, so nothing cancels. Values are measured from the first pixel's, so
    the error is about 1e-6 of the deviation however far the data lie from zero.
    """
    rows = Rows(p, x)
    mean, rest, var = (p.output(x.shape[-1:]) for _ in range(3))
    origin, means, squares = rows.table(), rows.partials(), rows.partials()
    for channel, lanes in rows.each_channel():
        rows.repeat(origin, channel, lanes, x.load(channel, lanes))

    with p.tasks(rows.tasks, cycles=5 * rows.vectors) as (task,):
        m, s = rows.zeroed(means, task), rows.zeroed(squares, task)
        for number, row in rows.of_task(task):
            share = 1.0 / p.vector(number + 1)
            for column, lanes in rows.columns():
                value = x.load(row + column, lanes) - origin.load(column)
                before = m.load(column)
                after = before + (value - before) * share
                m.store(column, after)
                s.store(column, s.load(column) + (value - before) * (value - after))

    for channel, lanes in rows.each_channel():
        distance, variance = _merged(p, rows, means, squares, channel, lanes)
        first = origin.load(channel, lanes)
        rounded = first + distance
        mean.store(channel, rounded, lanes)
        rest.store(channel, (first - rounded) + distance, lanes)
        var.store(channel, variance, lanes)


def _merged(
    p: Program, rows: Rows, means: Buffer, squares: Buffer, channel: Int, lanes: int
) -> tuple[Vector, Vector]:
    """The mean and variance of all parts together. Parts add the spread of their own means."""
    total, spread = p.variable(), p.variable()
    for task, offset in rows.parts(channel):
        total.value = total.value + means.load(offset, lanes) * p.vector(rows.count(task))
    mean = total.value / rows.pixels
    for task, offset in rows.parts(channel):
        gap = means.load(offset, lanes) - mean
        part = squares.load(offset, lanes) + gap * gap * p.vector(rows.count(task))
        spread.value = spread.value + part
    return mean, spread.value / rows.pixels
