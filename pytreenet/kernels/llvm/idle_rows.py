"""Find the rows of a dense layer's output gradient that add nothing to its other gradients.

The gradient is exactly zero at a padded token, at an ignored label, and at each token that a
classifier's head does not read. Such a row is *idle* if the same row of x is finite, since zero
times NaN or infinity must still reach the weight's gradient.

All idle rows have the same input gradient: zero, or NaN under a weight that is not finite. So one
of them is multiplied like any other row, and its result is copied to the rest.
"""

from dataclasses import replace

import numpy as np

from pytreenet.kernels.llvm.functions import sum_of_lanes
from pytreenet.kernels.llvm.matrices import Lines, Matrix
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Index, Int, Variable, ceil_div, pick, smaller, where

# The search must cost nothing beside the product of a row, and its phases nothing beside the whole.
_SMALLEST_WEIGHT = 2**16
_LEAST_WORK = 2**26
_FEWEST_ROWS = 128  # With fewer, much of the time is that of reading the weight.
_MOST_ROWS = 2**24  # A row's number travels as a float32.
_ROWS_IN_A_TASK = 64


def are_worth_finding(rows: int, inputs: int, outputs: int) -> bool:
    is_large = inputs * outputs >= _SMALLEST_WEIGHT and rows * inputs * outputs >= _LEAST_WORK
    return is_large and _FEWEST_ROWS <= rows <= _MOST_ROWS


def put_last(p: Program, dy: Buffer, x: Buffer | None) -> Lines:
    """Add phases that put the idle rows last. Of those, only the first matters."""
    rows = Matrix(dy).lines
    is_busy, order, count = _integers(p, rows), _integers(p, rows), _integers(p, 1)
    with (
        p.tasks(ceil_div(rows, _ROWS_IN_A_TASK), cycles=dy.size / p.width) as (task,),
        p.loop(smaller((task + 1) * _ROWS_IN_A_TASK, rows), task * _ROWS_IN_A_TASK) as row,
    ):
        _mark(p, is_busy.at(row), dy, x, row)
    with p.tasks(1, cycles=8 * rows):
        busy = Variable(Index(p.code, "0"))
        with p.loop(rows) as row:
            mark, idle = is_busy.integer(row), row - busy.value
            order.store(pick(mark > 0, busy.value, rows - 1 - idle), p.vector(row), 1)
            busy.value += mark
        count.store(0, p.vector(smaller(busy.value + 1, rows)), 1)
    return Lines(rows, order.integer, count.integer)


def fill_in(p: Program, dx: Buffer, rows: Lines) -> None:
    """Add a phase that copies the result of the first idle row to the other idle rows."""
    length = dx.shape[-1]
    with p.tasks(ceil_div(rows.most, _ROWS_IN_A_TASK), cycles=dx.size / p.width) as (task,):
        first = rows.count() + task * _ROWS_IN_A_TASK
        source = dx.at(rows.place(rows.count() - 1) * length)
        with p.loop(smaller(first + _ROWS_IN_A_TASK, rows.most), first) as number:
            p.copy(dx.at(rows.place(number) * length), source, length)


def _integers(p: Program, count: int) -> Buffer:
    return replace(p.shared(count), dtype=np.dtype("int32"))


def _mark(p: Program, mark: Buffer, dy: Buffer, x: Buffer | None, row: Int) -> None:
    """Store 0 for an idle row, and 1 for another. Most other rows show in their first vector."""
    zero_if_idle = p.variable(dy.load(row * dy.shape[-1], dy.shape[-1]).intrinsic("fabs"))

    def store_mark() -> None:
        mark.store(0, where(sum_of_lanes(zero_if_idle.value).equals(0.0), 0.0, 1.0), 1)

    store_mark()
    with p.when(mark.integer() < 1):
        for at, lanes in p.blocks(dy.shape[-1], p.width):
            zero_if_idle.value += dy.load(row * dy.shape[-1] + at, lanes).intrinsic("fabs")
        if x is not None:
            for at, lanes in p.blocks(x.shape[-1], p.width):
                zero_if_idle.value += x.load(row * x.shape[-1] + at, lanes) * 0.0
        store_mark()
