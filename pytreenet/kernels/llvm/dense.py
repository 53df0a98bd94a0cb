"""The products of a dense layer: `y = x @ weight.T + bias`, and its gradients.

There are two methods. `_multiply` copies a panel of the right operand into a row-major scratch,
and sweeps register tiles of the result over it. `by_dots` copies nothing, and is for results with
too few rows to pay for that copy, or too few columns to fill a tile.

Both are direct arithmetic in float32. The weight is widened as it is loaded, whatever its dtype.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from pytreenet.kernels.llvm import functions
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, tile_shape, transpose
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    Vector,
    ceil_div,
    equal,
    even_size,
    round_up,
    smaller,
    where,
)

_PANEL_DEPTH = 512  # a panel of 64 columns then takes 128 KB of the second-level cache
_MOST_TASKS = 16  # into which a product is cut, unless its shape gives more at no cost
_TASK_CYCLES = 40_000  # a smaller task is not worth handing to another thread
_LINE = 64  # bytes in a cache line


@dataclass(frozen=True)
class Matrix:
    """A buffer read as a matrix, with all axes but the last as one, or as the transpose of that."""

    buffer: Buffer
    transposed: bool = False

    @property
    def stride(self) -> int:
        return self.buffer.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        lines = self.buffer.size // self.stride
        return (self.stride, lines) if self.transposed else (lines, self.stride)

    def offset(self, row: Int, column: Int) -> Int:
        return column * self.stride + row if self.transposed else row * self.stride + column

    def at(self, row: Int, column: Int) -> "Matrix":
        return Matrix(self.buffer.at(self.offset(row, column)), self.transposed)

    def pack(self, p: Program, panel: Buffer, stride: int, rows: int, columns: int) -> None:
        """Copy so many rows and columns from here into a panel, in whole vectors."""
        if self.transposed:
            transpose(p, panel, stride, self.buffer, self.stride, (columns, rows), padded=True)
            return
        with p.loop(rows) as row:
            source, target = self.buffer.at(row * self.stride), panel.at(row * stride)
            for at in range(0, columns, p.width):
                target.store(at, source.load(at, columns - at))


def add_products(
    p: Program, tile: Tile, left: Matrix, panel: Buffer, stride: int, depth: Int
) -> None:
    """`tile += left @ panel`, over `depth` rows of the panel."""
    with p.loop(depth) as k:
        column = left.at(0, k).buffer
        tile.add_product(lambda row: column.broadcast(left.offset(row, 0)), panel.at(k * stride))


def by_panels(p: Program, x: Buffer, weight: Buffer, bias: Buffer | None, *, relu: bool) -> None:
    """`x @ weight.T + bias`, and perhaps its ReLU, for many rows and outputs."""
    y = p.output((*x.shape[:-1], weight.shape[0]))
    _multiply(p, y, Matrix(x), Matrix(weight, transposed=True), bias=bias, relu=relu)


def gradients(
    p: Program, dy: Buffer, weight: Buffer | None, x: Buffer | None, *, of_bias: bool
) -> None:
    """`dy @ weight` if there is a weight. Then, if there is an x, `dy.T @ x` and `dy.sum(0)`."""
    outputs = dy.shape[-1]
    if weight is not None:
        _multiply(p, p.output((*dy.shape[:-1], weight.shape[1])), Matrix(dy), Matrix(weight))
    if x is not None:
        d_weight = p.output((outputs, x.shape[-1]))
        d_bias = p.output((outputs,)) if of_bias else None
        _multiply_in_parts(p, d_weight, d_bias, Matrix(dy, transposed=True), Matrix(x))


def _task_count(p: Program, left: Matrix, right: Matrix) -> tuple[int, float]:
    """How many tasks a product is worth, and the cycles that it takes."""
    (rows, depth), columns = left.shape, right.shape[1]
    cycles = (rows + 8) * depth * ceil_div(columns, p.width) / 2  # packing costs about 8 rows
    return max(1, min(_MOST_TASKS, int(cycles // _TASK_CYCLES))), cycles


def _multiply_in_parts(
    p: Program, result: Buffer, row_sums: Buffer | None, left: Matrix, right: Matrix
) -> None:
    """A small result of a long sum has too few tiles for all tasks, so they split the sum too."""
    (rows, depth), columns = left.shape, right.shape[1]
    blocks = ceil_div(rows, 128) * ceil_div(columns, tile_shape(p, columns)[1])
    parts = min(_task_count(p, left, right)[0] // blocks, depth // _PANEL_DEPTH)
    if parts < 2:
        _multiply(p, result, left, right, row_sums=row_sums)
        return
    parts = ceil_div(depth, even_size(depth, ceil_div(depth, parts)))
    results = p.shared(parts, result.size)
    sums = None if row_sums is None else p.shared(parts, rows)
    _multiply(p, results, left, right, row_sums=sums, parts=parts)
    with p.tasks(1, cycles=results.size / p.width):
        _add_rows(p, result, results, result.size, (parts, result.size))
        if row_sums is not None and sums is not None:
            _add_rows(p, row_sums, sums, rows, (parts, rows))


def _add_rows(
    p: Program,
    target: Buffer,
    source: Buffer,
    stride: int,
    shape: tuple[Int, Int],
    go_on: Truth = False,
) -> None:
    """`target = source.sum(0)` for a source of this shape, or `+=` to `go_on` with a sum."""
    with p.loop(shape[1], step=p.width) as column:
        count = shape[1] - column
        total = p.variable()
        with p.loop(shape[0]) as row:
            total.value += source.load(row * stride + column, count)
        with p.when(go_on):
            total.value += target.load(column, count)
        target.store(column, total.value, count)


def _multiply(
    p: Program,
    result: Buffer,
    left: Matrix,
    right: Matrix,
    *,
    bias: Buffer | None = None,
    relu: bool = False,
    row_sums: Buffer | None = None,
    parts: int = 1,
) -> None:
    """A phase that computes `left @ right + bias`, and the `row_sums` of a transposed `left`.

    A task has one panel's columns and a band of rows. With several `parts`, each has a share of
    the inner dimension, and writes a result and sums of its own after those of the part before.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    tile_rows, stride = tile_shape(p, columns)
    tile_rows, panels = even_size(rows, tile_rows), ceil_div(columns, stride)
    tasks, cycles = _task_count(p, left, right)
    band = _band(rows, tile_rows, ceil_div(tasks, panels * parts), panels * parts)
    share = ceil_div(depth, parts)
    step = even_size(share, _PANEL_DEPTH)
    panel = p.private(step, stride)

    with p.tasks(parts, ceil_div(rows, band), panels, cycles=cycles) as (part, number, which):
        top, first = number * band, part * share
        bottom, last = smaller(top + band, rows), smaller(first + share, depth)
        own = result.at(part * rows * columns)
        with p.loop(last, start=first, step=step) as k:
            length, go_on = smaller(step, last - k), k > first
            for column, width in p.block(which, columns, stride):
                _pack(p, panel, stride, right, k, length, column, width)
                with p.loop(bottom, start=top, step=tile_rows) as at:
                    for row, height in p.block(at // tile_rows, rows, tile_rows):
                        corner = own.at(row * columns + column)
                        places = [corner.at(i * columns) for i in range(height)]
                        tile = Tile(p, height, width)
                        for holds in p.branches(go_on):
                            if holds:
                                tile.load(places.__getitem__)
                            elif bias is not None:
                                tile.load(lambda _, column=column: bias.at(column))
                        for place, at in itertools.product(places, range(0, width, _LINE // 4)):
                            place.prefetch(at)
                        add_products(p, tile, left.at(row, k), panel, stride, length)
                        for i, place in enumerate(places):
                            for at, count, value in tile.row(i):
                                if relu:
                                    value = where(k + step >= last, functions.relu(value), value)
                                place.store(at, value, count)
            if row_sums is not None:
                with p.when(equal(which, 0)):
                    target, source = row_sums.at(part * rows + top), left.at(top, k).buffer
                    _add_rows(p, target, source, left.stride, (length, bottom - top), go_on)


def _pack(p, panel, stride, right, k, length, column, width):
    depth = right.shape[0]
    if right.transposed:
        step = panel.shape[0]
        for start, count in p.block(k // step, depth, step):
            right.at(start, column).pack(p, panel, stride, count, width)
    else:
        right.at(k, column).pack(p, panel, stride, length, width)


def _band(rows: int, tile_rows: int, wanted: int, others: int) -> int:
    """The rows of a task: enough to pay for packing, unless that would leave cores without work."""
    bands = min(wanted, max(rows // 128, ceil_div(4, others)))
    return round_up(ceil_div(rows, max(bands, ceil_div(rows, 1024))), tile_rows)


def by_dots(p: Program, x: Buffer, weight: Buffer, bias: Buffer | None, *, relu: bool) -> None:
    """`x @ weight.T + bias`, and perhaps its ReLU, as dot products with vectors along the inputs.

    With few rows, the time is that of reading the weight from memory, which happens once.
    """
    (outputs, depth), rows = weight.shape, Matrix(x).shape[0]
    y = p.output((*x.shape[:-1], outputs))
    # Besides the sums, registers hold a vector of each row and one of the weight.
    tile_rows = even_size(rows, 4 if p.registers > 16 else 3)
    tile_outputs = even_size(outputs, min(8, (p.registers - 1) // tile_rows - 1))
    cycles = ceil_div(depth, p.width) * (rows * outputs / 2 + 4 * (rows + outputs))
    tasks = max(1, min(4 * _MOST_TASKS, int(2 * cycles // _TASK_CYCLES)))
    band = round_up(ceil_div(rows, tasks if rows > outputs else 1), tile_rows)
    group = round_up(ceil_div(outputs, 1 if rows > outputs else tasks), tile_outputs)

    with p.tasks(ceil_div(rows, band), ceil_div(outputs, group), cycles=cycles) as (i, j):
        with (
            p.loop(smaller((j + 1) * group, outputs), j * group, tile_outputs) as left,
            p.loop(smaller((i + 1) * band, rows), i * band, tile_rows) as top,
        ):
            for output, width in p.block(left // tile_outputs, outputs, tile_outputs):
                for row, height in p.block(top // tile_rows, rows, tile_rows):
                    dots = _dots(p, x.at(row * depth), weight.at(output * depth), height, width)
                    for number, value in enumerate(dots):
                        if bias is not None:
                            value += bias.load(output, width)
                        value = functions.relu(value) if relu else value
                        y.store((row + number) * outputs + output, value, width)


def _dots(p: Program, x: Buffer, weight: Buffer, rows: int, outputs: int) -> list[Vector]:
    """For each of some rows of x, a vector of its dot products with some rows of the weight."""
    depth = weight.shape[1]
    sums = [[p.variable() for _ in range(outputs)] for _ in range(rows)]
    for at, count in p.blocks(depth, p.width):
        values = [x.load(at + row * depth, count) for row in range(rows)]
        for output in range(outputs):
            factor = weight.load(at + output * depth, count)
            weight.prefetch(at + (output + outputs) * depth)
            for value, running in zip(values, sums, strict=True):
                running[output].value = value.intrinsic("fma", factor, running[output].value)
    return [_sum_of_each(p, [each.value for each in row]) for row in sums]


def _sum_of_each(p: Program, vectors: Sequence[Vector]) -> Vector:
    """A vector whose lane i is the sum of the lanes of `vectors[i]`.

    Each round adds neighbouring lanes, and so packs two vectors into one.
    """
    even, odd = range(0, 2 * p.width, 2), range(1, 2 * p.width, 2)
    for _ in range(p.width.bit_length() - 1):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    return vectors[0]
