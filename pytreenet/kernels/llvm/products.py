"""A matrix product by register tiles, blocked for the caches (Goto and van de Geijn, 2008).

A task computes a *band* of the result's rows and a *group* of its columns. It goes along the inner
dimension a *step* at a time. For each step it copies its piece of the right operand into *panels*,
each as wide as a tile, which stay in the second-level cache. Then a few rows of the left operand
stay in the first-level cache while they meet each panel in turn. A transposed left operand is
copied too. It has shorter steps, so there a panel stays in that cache while it meets all the rows.

For example, take `(1024, 512) @ (512, 512)` with 16 lanes. There are 8 tasks: 2 bands of about 512
rows, times 4 groups of 128 columns. Each task takes 2 steps of 256. In a step it fills 2 panels of
256 x 64, and multiplies 6 rows at a time by each panel.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from pytreenet.kernels.llvm import functions
from pytreenet.kernels.llvm.cuts import Cut
from pytreenet.kernels.llvm.matrices import Lines, Matrix
from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile
from pytreenet.kernels.llvm.values import (
    Index,
    Int,
    Truth,
    Vector,
    ceil_div,
    equal,
    larger,
    smaller,
    where,
)

AHEAD = 8  # A copy prefetches so many rows ahead, since the processor cannot foresee long strides.

# Operands with more elements than this come from afar, so the products prefetch what follows them.
_CACHED = 2**18
_FEWEST_ROWS = 128  # A band with fewer rows has too few products to hide that behind.
_STRETCH = 32  # A tile asks for a few cache lines before each stretch of so many products.

# A panel's number in its group, the panel, the first of its columns and their count.
_Panel = tuple[Int, Buffer, Int, int]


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
    into: Lines | None = None,
) -> None:
    """Add phases that give `left @ right` with its `ending`, and `left.sum(1)` as the `sums`.

    Only a transposed `left` can give `sums`. Its inner dimension may be cut into parts, so with a
    transposed `left`, the `ending` must be empty and `right` must not be transposed.

    The rows of the product go `into` some lines of the result, or else into all of them. Rows that
    do not matter in `left` may be left unwritten. Neither goes with a transposed `left`, where the
    lines that do not matter are left out of the sum.
    """
    cut = Cut.of(p, left, right)
    if not left.transposed:
        _OfRows(p, left, right, cut).write(result, ending, into)
        return
    product = _OfColumns(p, left, right, cut)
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
class _Block:
    """A task's work in one step: its first row, its group, and the step that starts at `k`."""

    top: Int
    group: Int
    k: Int
    step: Step


class _Product:
    """What both kinds of product share: the panels of the right operand, and the innermost loop."""

    def __init__(self, p: Program, left: Matrix, right: Matrix, cut: Cut) -> None:
        self.p, self.left, self.right, self.cut = p, left, right, cut
        (self.rows, self.depth), self.columns = left.shape, right.shape[1]
        is_large = max(self.rows, self.columns) * self.depth > _CACHED
        has_more_to_read = cut.share > cut.step or not left.transposed
        self.looks_ahead = is_large and has_more_to_read and cut.band >= _FEWEST_ROWS
        # A spare row keeps the rows of different panels in different cache sets.
        self.panels = p.private(cut.group // cut.tile_columns, cut.step + 1, cut.tile_columns)

    def each_panel(self, group: Int) -> Iterator[_Panel]:
        p, cut = self.p, self.cut
        most, first = self.panels.shape[0], group * self.panels.shape[0]
        in_all = ceil_div(self.columns, cut.tile_columns)
        with p.loop(most if in_all % most == 0 else smaller(most, in_all - first)) as number:
            panel = self.panels.at(number * (self.panels.size // most))
            for column, width in p.block(first + number, self.columns, cut.tile_columns):
                yield number, panel, column, width

    def each_tile_of_rows(self, top: Int, bottom: Int) -> Iterator[tuple[Int, int]]:
        with self.p.loop(bottom, start=top, step=self.cut.tile_rows) as row:
            yield from self.p.block(row // self.cut.tile_rows, self.rows, self.cut.tile_rows)

    def pack_right(self, block: _Block) -> None:
        """Fill the panels. The operand is read in the order in which it is stored."""
        p, cut = self.p, self.cut
        if self.right.transposed:
            for _, panel, column, width in self.each_panel(block.group):
                for start, count in p.block(block.k // cut.step, self.depth, cut.step):
                    self.right.at(start, column).pack(p, panel, cut.tile_columns, count, width)
            return
        with p.loop(block.step.length) as row:
            source = self.right.at(block.k + row, 0)
            following = self.right.ahead(block.k + row + AHEAD)
            for _, panel, column, width in self.each_panel(block.group):
                following.prefetch(column)
                target = panel.at(row * cut.tile_columns)
                source.at(0, column).pack(p, target, cut.tile_columns, 1, width)

    def add_products(
        self, tile: Tile, element: Callable[[Int, int], Vector], panel: Buffer, length: Int
    ) -> Iterator[Int]:
        """Sum a step into a tile. `element(k, row)` broadcasts an element of the left operand.

        The body of a loop over this comes before each stretch, and gets that stretch's number. It
        should prefetch a little, so that the memory works while the multipliers do.
        """
        p, stretch = self.p, _STRETCH if self.looks_ahead else self.cut.step
        with p.loop(length, step=stretch) as start:
            if self.looks_ahead:
                yield start // stretch
            with p.loop(smaller(start + stretch, length), start) as k:
                tile.add_product(partial(element, k), panel.at(k * self.cut.tile_columns))

    def prefetch_next_step(self, block: _Block, part: Int, parts: int) -> None:
        """Ask for one of so many `parts` of what the next step will copy."""
        cut = self.cut
        k = block.k + cut.step
        with self.p.when(k < self.depth):
            self.right.prefetch((k, block.group * cut.group), (cut.step, cut.group), part, parts)
            if self.left.transposed:
                self.left.prefetch((block.top, k), (cut.band, cut.step), part, parts)


class _OfRows(_Product):
    """A product whose `left` is read where it lies."""

    def write(self, result: Buffer, ending: Ending, into: Lines | None) -> None:
        p, cut = self.p, self.cut
        counts = ceil_div(self.rows, cut.band), ceil_div(self.columns, cut.group)
        with p.tasks(*counts, cycles=cut.cycles) as (band, group):
            top, bottom = self.rows_of(band)
            with p.when(top < bottom), p.loop(self.depth, step=cut.step) as k:
                block = _Block(top, group, k, Step.of(k, cut.step, 0, self.depth))
                self.pack_right(block)
                for row, height in self.each_tile_of_rows(top, bottom):
                    lines = [into.place(row + i) if into else row + i for i in range(height)]
                    self.sweep(block, row, [result.at(i * self.columns) for i in lines], ending)

    def rows_of(self, band: Int) -> tuple[Int, Int]:
        """Where a band starts and stops. Rows that matter go evenly to as few bands as can be."""
        cut, rows = self.cut, self.left.lines_that_matter()
        height: Int = cut.band
        if isinstance(rows, Index):
            bands = ceil_div(rows, cut.band)
            height = ceil_div((rows + bands - 1) // bands, cut.tile_rows) * cut.tile_rows
        return band * height, smaller((band + 1) * height, rows)

    def sweep(self, block: _Block, row: Int, results: Sequence[Buffer], ending: Ending) -> None:
        """Multiply a few rows of `left` by each panel, into these rows of the result."""
        p, cut, height = self.p, self.cut, len(results)
        element = self.reader(row, height, block.k)
        stretches = ceil_div(cut.step, _STRETCH)
        turns, sweeps = self.panels.shape[0] * stretches, cut.band // cut.tile_rows
        for number, panel, column, width in self.each_panel(block.group):
            tile, places = Tile(p, height, width), [each.at(column) for each in results]
            for place, at in itertools.product(places, range(0, width, LINE)):
                place.prefetch(at)
            for stretch in self.add_products(tile, element, panel, block.step.length):
                turn, sweep = number * stretches + stretch, (row - block.top) // cut.tile_rows
                self.left.prefetch((row + height, block.k), (height, cut.step), turn, turns)
                self.prefetch_next_step(block, sweep * turns + turn, sweeps * turns)
            ending.store(p, tile, places, column, block.step)

    def reader(self, row: Int, height: int, k: Int) -> Callable[[Int, int], Vector]:
        if self.left.chosen:
            starts = [self.left.at(row + i, k).buffer for i in range(height)]
            return lambda at, i: starts[i].broadcast(at)
        corner = self.left.at(row, k)
        return lambda at, i: corner.buffer.broadcast(corner.offset(i, at))


class _OfColumns(_Product):
    """A product with a transposed `left`, which is copied too, since its rows lie far apart."""

    def __init__(self, p: Program, left: Matrix, right: Matrix, cut: Cut) -> None:
        super().__init__(p, left, right, cut)
        # An odd number of cache lines keeps rows in different cache sets.
        stride = (ceil_div(cut.band, LINE) | 1) * LINE
        self.band, self.band_sums = p.private(cut.step, stride), p.private(stride)
        # Sums wait here for the last step, since the result's rows may all share a few cache sets.
        self.running = p.private(self.panels.shape[0], cut.band, cut.tile_columns)

    def write(self, results: Buffer, row_sums: Buffer | None) -> None:
        """`results` and `row_sums` have a first axis of the parts."""
        p, cut = self.p, self.cut
        counts = cut.parts, ceil_div(self.rows, cut.band), ceil_div(self.columns, cut.group)
        with p.tasks(*counts, cycles=cut.cycles) as (part, band, group):
            first, last = self.share_of(part)
            if row_sums is not None:
                self.band_sums.fill(0, self.band_sums.size)
            with p.loop(last, start=first, step=cut.step) as k:
                block = _Block(band * cut.band, group, k, Step.of(k, cut.step, first, last))
                self.pack_right(block)
                self.pack_left(block, band, add_up=row_sums is not None)
                self.sweep(block, results.at(part * self.rows * self.columns))
            if row_sums is not None:
                with p.when(equal(group, 0)):
                    for row, height in p.block(band, self.rows, cut.band):
                        p.copy(row_sums.at(part * self.rows + row), self.band_sums, height)

    def share_of(self, part: Int) -> tuple[Int, Int]:
        """Where a part of the inner dimension starts and stops. No part is empty."""
        cut, depth = self.cut, self.left.lines_that_matter()
        if isinstance(depth, Index):
            depth = larger(depth, cut.parts)
            return part * depth // cut.parts, (part + 1) * depth // cut.parts
        return part * cut.share, smaller((part + 1) * cut.share, depth)

    def pack_left(self, block: _Block, band: Int, add_up: bool) -> None:
        """Copy a band of `left`. Its rows may be added to `band_sums`."""
        p = self.p
        for top, height in p.block(band, self.rows, self.cut.band):
            with p.loop(block.step.length) as line:
                source = self.left.at(top, block.k + line).buffer
                following = self.left.ahead(block.k + line + AHEAD).at(top)
                target = self.band.at(line * self.band.shape[1])
                for row, count in p.blocks(height, p.width):
                    following.prefetch(row)
                    value = source.load(row, count)
                    target.store(row, value)
                    if add_up:
                        self.band_sums.store(row, self.band_sums.load(row) + value)

    def sweep(self, block: _Block, result: Buffer) -> None:
        """Multiply the band by each panel."""
        p, cut = self.p, self.cut
        stretches, sweeps = ceil_div(cut.step, _STRETCH), cut.band // cut.tile_rows
        turns = self.panels.shape[0] * sweeps * stretches
        for (number, panel, column, width), (row, height) in self.each_tile(block):
            tile, within = Tile(p, height, width), row - block.top
            places = [result.at((row + i) * self.columns + column) for i in range(height)]
            with p.when(block.step.is_last):
                for place, at in itertools.product(places, range(0, width, LINE)):
                    place.prefetch(at)
            element = partial(self.element, self.band.at(within))
            for stretch in self.add_products(tile, element, panel, block.step.length):
                turn = (number * sweeps + within // cut.tile_rows) * stretches + stretch
                self.prefetch_next_step(block, turn, turns)
            running = self.running.at((number * cut.band + within) * cut.tile_columns)
            self.store(tile, running, places, block.step)

    def each_tile(self, block: _Block) -> Iterator[tuple[_Panel, tuple[Int, int]]]:
        """A short sum waits for the memory of its result, so it goes along that result's rows."""
        top, bottom = block.top, smaller(block.top + self.cut.band, self.rows)
        if self.cut.share <= self.cut.step:
            for rows in self.each_tile_of_rows(top, bottom):
                yield from ((panel, rows) for panel in self.each_panel(block.group))
        else:
            for panel in self.each_panel(block.group):
                yield from ((panel, rows) for rows in self.each_tile_of_rows(top, bottom))

    def element(self, rows: Buffer, k: Int, row: int) -> Vector:
        return rows.broadcast(k * self.band.shape[1] + row)

    def store(self, tile: Tile, running: Buffer, places: Sequence[Buffer], step: Step) -> None:
        """Each step is summed from zero, which keeps the error of a long sum small."""
        p, width = self.p, self.cut.tile_columns
        with p.when(step.goes_on):
            tile.add(lambda row: running.at(row * width))
        for is_last in p.branches(step.is_last):
            if is_last:
                tile.store(places.__getitem__)
            else:
                tile.store(lambda row: running.at(row * width), padded=True)
