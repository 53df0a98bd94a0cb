"""A matrix product by register tiles, blocked for the caches (Goto and van de Geijn, 2008).

A task computes a *band* of the result's rows and a *group* of its columns. It goes along the inner
dimension a *step* at a time. For each step it copies its piece of the right operand into *panels*,
each as wide as a tile, which stay in the second-level cache. Then a few rows of the left operand
stay in the first-level cache while they meet each panel in turn.

For example, take `(1024, 512) @ (512, 512)` with 16 lanes. There are 8 tasks: 2 bands of about 512
rows, times 4 groups of 128 columns. Each task takes 2 steps of 256. In a step it fills 2 panels of
256 x 64, and multiplies 6 rows at a time by each panel.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytreenet.kernels.llvm import functions
from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, tile_shape, transpose
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    ceil_div,
    equal,
    even_size,
    round_up,
    smaller,
    where,
)

TASK_CYCLES = 40_000  # A smaller task is not worth handing to another thread.
AHEAD = (
    8  # A copy prefetches this many rows ahead, since the processor cannot foresee long strides.
)

_WIDEST_GROUP = 128
_LONGEST_STEP = 256  # The panels of a group then take 128 KB.
_TALLEST_BAND = 512

# A transposed left operand is copied too, so both copies must fit the cache.
_LONGEST_COPIED_STEP = 128
_TALLEST_COPIED_BAND = 256

# Smaller tasks copy more in all. So a product is cut up only until it has this many.
_ENOUGH_TASKS = 8

# The inner dimension is cut only if a band is this short. Each part then has two steps or more.
_SHORT_BAND = 128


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
        with p.loop(rows) as line:
            source, target = self.buffer.at(line * self.stride), panel.at(line * stride)
            for at in range(0, columns, p.width):
                target.store(at, source.load(at, columns - at))


def add_products(
    p: Program,
    tile: Tile,
    left: Matrix,
    panel: Buffer,
    stride: int,
    depth: Int,
    padded: bool = True,
) -> None:
    """`tile += left @ panel`, over `depth` rows of the panel. `padded` is as for `Tile`."""
    with p.loop(depth) as k:
        column, factors = left.at(0, k).buffer, panel.at(k * stride)
        tile.add_product(lambda row: column.broadcast(left.offset(row, 0)), factors, padded)


@dataclass(frozen=True)
class Step:
    """A stretch of the inner dimension. `goes_on` is true if the task has done an earlier step."""

    length: Int
    goes_on: Truth
    is_last: Truth

    @staticmethod
    def of(start: Int, size: int, first: Int, stop: Int) -> "Step":
        """The step at `start`, among the steps of this `size` from `first` to `stop`."""
        return Step(smaller(size, stop - start), start > first, start + size >= stop)


@dataclass(frozen=True)
class Ending:
    """What follows a product: the addition of a `bias` to each row, and then a ReLU."""

    bias: Buffer | None = None
    relu: bool = False

    def store(
        self, p: Program, tile: Tile, places: Sequence[Buffer], column: Int, step: Step
    ) -> None:
        """Write each row of a tile, added to the sum of the earlier steps or else to the bias."""
        for goes_on in p.branches(step.goes_on):
            for row, place in enumerate(places):
                for at, count, value in tile.row(row):
                    if goes_on:
                        value += place.load(at, count)
                    elif self.bias is not None:
                        value += self.bias.load(column + at, count)
                    if self.relu:
                        value = where(step.is_last, functions.relu(value), value)
                    place.store(at, value, count)


def multiply(
    p: Program,
    result: Buffer,
    left: Matrix,
    right: Matrix,
    ending: Ending,
    sums: Buffer | None = None,
) -> None:
    """Add phases that give `left @ right` with its `ending`, and `left.sum(1)` as the `sums`.

    Only a transposed `left` can give `sums`. Its inner dimension may be cut into parts, so with a
    transposed `left`, the `ending` must be empty and `right` must not be transposed.
    """
    cut = _Cut.of(p, left, right)
    product = _Product(p, left, right, cut, ending)
    if cut.parts == 1:
        product.write(result, sums)
        return
    results = p.shared(cut.parts, result.size)
    sums_of_parts = None if sums is None else p.shared(cut.parts, sums.size)
    product.write(results, sums_of_parts)
    with p.tasks(1, cycles=results.size / p.width):
        for target, parts in ((result, results), (sums, sums_of_parts)):
            if target is not None and parts is not None:
                for at, count in p.blocks(target.size, p.width):
                    terms = [parts.load(at + i * target.size, count) for i in range(cut.parts)]
                    target.store(at, functions.total(terms), count)


@dataclass(frozen=True)
class _Cut:
    """The sizes of a tile, of a task's band and group, and of a step.

    A small result of a long sum has too few blocks for all tasks. Then the inner dimension is cut
    into `parts` too, each of `share` elements, and each part gives a result of its own.
    """

    tile_rows: int
    tile_columns: int
    band: int
    group: int
    step: int
    share: int
    parts: int
    cycles: float

    @staticmethod
    def of(p: Program, left: Matrix, right: Matrix) -> "_Cut":
        (rows, depth), columns = left.shape, right.shape[1]
        most_rows, tile_columns = tile_shape(p, columns)
        tile_rows = even_size(rows, most_rows)
        # Copying the right operand costs about as much as multiplying 8 more rows.
        cycles = (rows + 8) * depth * ceil_div(columns, p.width) / 2
        wanted = max(1, min(_ENOUGH_TASKS, int(cycles // TASK_CYCLES)))
        tallest = _TALLEST_COPIED_BAND if left.transposed else _TALLEST_BAND
        longest = _LONGEST_COPIED_STEP if left.transposed else _LONGEST_STEP

        bands, groups, parts = ceil_div(rows, tallest), ceil_div(columns, _WIDEST_GROUP), 1
        while bands * groups * parts < wanted:
            band, group = rows // bands, columns // groups
            if left.transposed and band <= _SHORT_BAND and depth // parts >= 4 * longest:
                parts *= 2
            elif band >= 2 * group or group < 2 * tile_columns:
                bands *= 2
            else:
                groups *= 2
        share = ceil_div(depth, parts)
        return _Cut(
            tile_rows,
            tile_columns,
            band=round_up(ceil_div(rows, bands), tile_rows),
            group=round_up(ceil_div(columns, groups), tile_columns),
            step=even_size(share, longest),
            share=share,
            parts=ceil_div(depth, share),
            cycles=cycles,
        )


class _Product:
    """The phase of one product. A transposed `left` is copied, since its rows lie far apart."""

    def __init__(self, p: Program, left: Matrix, right: Matrix, cut: _Cut, ending: Ending) -> None:
        self.p, self.left, self.right, self.cut, self.ending = p, left, right, cut, ending
        (self.rows, self.depth), self.columns = left.shape, right.shape[1]
        # A spare row here, and an odd number of lines below, keep rows in different cache sets.
        self.panels = p.private(cut.group // cut.tile_columns, cut.step + 1, cut.tile_columns)
        if left.transposed:
            stride = (ceil_div(cut.band, LINE) | 1) * LINE
            self.band, self.band_sums = p.private(cut.step, stride), p.private(stride)

    def write(self, results: Buffer, row_sums: Buffer | None) -> None:
        """`results`, and the `row_sums` of a transposed `left`, have a first axis of the parts."""
        p, cut = self.p, self.cut
        counts = cut.parts, ceil_div(self.rows, cut.band), ceil_div(self.columns, cut.group)
        with p.tasks(*counts, cycles=cut.cycles) as (part, band, group):
            result, top = results.at(part * self.rows * self.columns), band * cut.band
            first, last = part * cut.share, smaller((part + 1) * cut.share, self.depth)
            if row_sums is not None:
                self.band_sums.fill(0, self.band_sums.size)
            with p.loop(last, start=first, step=cut.step) as k:
                step = Step.of(k, cut.step, first, last)
                self.pack_right(group, k, step.length)
                left = self.left.at(top, k)
                if left.transposed:
                    left = self.pack_left(left, band, step.length, add_up=row_sums is not None)
                with p.loop(smaller(cut.band, self.rows - top), step=cut.tile_rows) as at:
                    number = (top + at) // cut.tile_rows
                    for row, height in p.block(number, self.rows, cut.tile_rows):
                        rows = result.at(row * self.columns)
                        self.sweep(rows, left.at(at, 0), height, group, step)
            if row_sums is not None:
                with p.when(equal(group, 0)):
                    for row, height in p.block(band, self.rows, cut.band):
                        p.copy(row_sums.at(part * self.rows + row), self.band_sums, height)

    def each_panel(self, group: Int) -> Iterator[tuple[Buffer, Int, int]]:
        """Each panel of a group, with the first of its columns and their number."""
        p, cut = self.p, self.cut
        most, first = self.panels.shape[0], group * self.panels.shape[0]
        in_all = ceil_div(self.columns, cut.tile_columns)
        with p.loop(most if in_all % most == 0 else smaller(most, in_all - first)) as number:
            panel = self.panels.at(number * (self.panels.size // most))
            for column, width in p.block(first + number, self.columns, cut.tile_columns):
                yield panel, column, width

    def pack_right(self, group: Int, k: Int, length: Int) -> None:
        """Fill the panels. The operand is read in the order in which it is stored."""
        p, cut = self.p, self.cut
        if self.right.transposed:
            for panel, column, width in self.each_panel(group):
                for start, count in p.block(k // cut.step, self.depth, cut.step):
                    self.right.at(start, column).pack(p, panel, cut.tile_columns, count, width)
            return
        with p.loop(length) as row:
            for panel, column, width in self.each_panel(group):
                source, target = self.right.at(k + row, column), panel.at(row * cut.tile_columns)
                source.buffer.prefetch(AHEAD * source.stride)
                source.pack(p, target, cut.tile_columns, 1, width)

    def pack_left(self, corner: Matrix, band: Int, length: Int, add_up: bool) -> Matrix:
        """A copy of a band of `left`, from its `corner`. Its rows may be added to `band_sums`."""
        p, copy = self.p, Matrix(self.band, transposed=True)
        for _, height in p.block(band, self.rows, self.cut.band):
            with p.loop(length) as k:
                source, target = corner.at(0, k).buffer, copy.at(0, k).buffer
                for row, count in p.blocks(height, p.width):
                    source.prefetch(row + AHEAD * corner.stride)
                    value = source.load(row, count)
                    target.store(row, value)
                    if add_up:
                        self.band_sums.store(row, self.band_sums.load(row) + value)
        return copy

    def sweep(self, rows: Buffer, left: Matrix, height: int, group: Int, step: Step) -> None:
        """Multiply `height` rows of `left` by each panel, into the same `rows` of the result."""
        for panel, column, width in self.each_panel(group):
            tile = Tile(self.p, height, width)
            places = [rows.at(column + row * self.columns) for row in range(height)]
            for place, line in itertools.product(places, range(0, width, LINE)):
                place.prefetch(line)
            add_products(self.p, tile, left, panel, self.cut.tile_columns, step.length)
            self.ending.store(self.p, tile, places, column, step)
