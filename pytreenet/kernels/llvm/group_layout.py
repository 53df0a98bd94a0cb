"""How group norm goes through its examples, and between values for groups and for channels."""

import math
from collections.abc import Callable, Iterator, Sequence

from pytreenet.kernels.llvm.functions import sum_of_lanes
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, ceil_div, round_up, smaller

# This takes an offset in the images, a column and a number of lanes, and gives the vectors to sum.
Terms = Callable[[Int, Int, int], Sequence[Vector]]

_PART = 16_384  # Fewer elements are not worth a task.
_MOST_PARTS = 64  # One example is cut into at most this many parts.
_CACHED = 131_072  # An example of this many elements stays in the cache between two passes.
_FEWEST_TASKS = 8
_BLOCK = 16  # So many rows are summed in registers. A processor prefetches about so many streams.
_WIDEST_FOLD = 128  # Folding makes a row of at most this many columns.


class Layout:
    """An example as a matrix whose row is `fold` whole pixels, cut into parts of `share` rows.

    Folding fills the vectors when the channels are few or odd. Small arrays with a value for each
    column are called *lines*. With 6 channels and 8 lanes, a row of 4 pixels is 3 full vectors, and
    the line of the weights holds each weight 4 times.
    """

    def __init__(self, p: Program, shape: Sequence[int], groups: int) -> None:
        self.p, self.groups = p, groups
        self.batch, pixels, self.channels = shape[0], math.prod(shape[1:-1]), shape[-1]
        self.each, self.size = self.channels // groups, pixels * self.channels
        folds = [n for n in range(2, _WIDEST_FOLD // self.channels + 1) if pixels % n == 0]
        self.fold = min([1, *folds], key=lambda n: round_up(n * self.channels, p.width) / n)
        self.rows, self.columns = pixels // self.fold, self.fold * self.channels
        self.padded = round_up(self.columns, p.width)
        fewest = max(ceil_div(_PART, self.columns), ceil_div(self.rows, _MOST_PARTS))
        self.share = round_up(fewest, _BLOCK)
        self.parts = ceil_div(self.rows, self.share)
        self.is_one_task = self.parts == 1 or (self.batch >= _FEWEST_TASKS and self.size <= _CACHED)

    def lines(self, number: int) -> Callable[[Int], list[Buffer]]:
        """Scratch for lines that last from step to step, as a function of the example."""
        memory = self._scratch(number * self.padded)
        return lambda image: [memory(image).at(line * self.padded) for line in range(number)]

    def sums(self) -> Callable[[Int, Int], list[Buffer]]:
        """Scratch for two lines of sums, as a function of the example and the part."""
        memory = self._scratch(self.parts * 2 * self.padded)
        return lambda image, part: [memory(image).at((2 * part + i) * self.padded) for i in (0, 1)]

    def _scratch(self, size: int) -> Callable[[Int], Buffer]:
        if self.is_one_task:
            own = self.p.private(size)
            return lambda _: own
        shared = self.p.shared(self.batch, size)
        return lambda image: shared.at(image * size)

    def run(self, *steps: tuple[Callable[[Int], None], Callable[[Int, Int], None]]) -> None:
        """Each step is two functions: the first prepares an example, the second sweeps one part."""
        p, cycles = self.p, self.batch * self.size / 2
        if self.is_one_task:
            with p.tasks(self.batch, cycles=cycles * len(steps)) as (image,):
                for prepare, sweep in steps:
                    prepare(image)
                    with p.loop(self.parts) as part:
                        sweep(image, part)
            return
        for prepare, sweep in steps:
            with p.tasks(self.batch, cycles=self.batch * self.columns) as (image,):
                prepare(image)
            with p.tasks(self.batch, self.parts, cycles=cycles) as (image, part):
                sweep(image, part)

    def rows_of(self, part: Int) -> tuple[Int, Int]:
        return part * self.share, smaller(self.rows, (part + 1) * self.share)

    def vectors(self) -> Iterator[tuple[Int, int]]:
        """Loop over a line, as `(column, number of lanes)`."""
        return self.p.blocks(self.columns, self.p.width)

    def elements(self, image: Int, part: Int) -> Iterator[tuple[Int, Int, int]]:
        """Loop over a part, as `(offset in the images, column, number of lanes)`."""
        start, stop = self.rows_of(part)
        with self.p.loop(stop, start) as row:
            for column, count in self.vectors():
                yield image * self.size + row * self.columns + column, column, count

    def sum_rows(
        self, lines: Sequence[Buffer], image: Int, rows: tuple[Int, Int], terms: Terms
    ) -> None:
        """Set each line to the sum of its term over a range of rows."""
        p, (start, stop) = self.p, rows
        for line in lines:
            line.fill(0, self.padded)
        with p.loop(stop, start, _BLOCK) as first:
            for column, count in self.vectors():
                sums = [p.variable() for _ in lines]
                with p.loop(smaller(stop, first + _BLOCK), first) as row:
                    found = terms(image * self.size + row * self.columns + column, column, count)
                    for running, term in zip(sums, found, strict=True):
                        running.value += term
                for line, running in zip(lines, sums, strict=True):
                    line.store(column, line.load(column) + running.value)

    def sum_parts(self, sums: Callable[[Int], list[Buffer]]) -> list[Buffer]:
        """Add each part's lines to the first part's lines, and give the latter."""
        if self.parts > 1:
            with (
                self.p.loop(self.parts, 1) as part,
                self.p.loop(self.padded, 0, self.p.width) as at,
            ):
                for line, other in zip(sums(0), sums(part), strict=True):
                    line.store(at, line.load(at) + other.load(at))
        return sums(0)

    def sum_folds(self, target: Buffer, line: Buffer) -> None:
        """From a value for each column to their sum for each channel."""
        for at, count in self.p.blocks(self.channels, self.p.width):
            running = self.p.variable()
            with self.p.loop(self.fold) as fold:
                running.value += line.load(fold * self.channels + at, count)
            target.store(at, running.value, count)

    def sum_groups(self, target: Buffer, line: Buffer) -> None:
        """From a value for each column to their sum for each group."""
        p = self.p
        if self.each == 1:
            self.sum_folds(target, line)
            return
        with p.loop(self.groups) as group:
            running = p.variable()
            with p.loop(self.fold) as fold:
                for at, count in p.blocks(self.each, p.width):
                    running.value += line.load(fold * self.channels + group * self.each + at, count)
            target.store(group, sum_of_lanes(running.value), 1)

    def spread_channels(self, line: Buffer, source: Buffer) -> None:
        """Give each column the value of its channel."""
        with self.p.loop(self.fold) as fold:
            self.p.copy(line.at(fold * self.channels), source, self.channels)

    def spread_groups(self, line: Buffer, source: Buffer) -> None:
        """Give each column the value of its group."""
        if self.each == 1:
            self.spread_channels(line, source)
            return
        with self.p.loops(self.fold, self.groups) as (fold, group):
            for at, count in self.p.blocks(self.each, self.p.width):
                place = fold * self.channels + group * self.each + at
                line.store(place, source.broadcast(group), count)

    def spread_affine(
        self, lines: Sequence[Buffer], weight: Buffer | None, bias: Buffer | None
    ) -> None:
        """Fill two lines with the weight and the bias, or with ones and zeros."""
        for line, source, default in zip(lines, (weight, bias), (1.0, 0.0), strict=True):
            if source is None:
                for column, _ in self.vectors():
                    line.store(column, self.p.vector(default))
            else:
                self.spread_channels(line, source)
