"""A matrix product that skips the zeros of its left operand, which has come through a ReLU.

A tile here is one row of the result. For each element of the left operand that is not zero, it adds
a multiple of a row of the right operand, from a panel in the first-level cache. The bits of one
word mark the elements of a step that are not zero. For `[0, 2, 0, 5]` the word is `0b1010`, and the
tile adds `2 * panel[1] + 5 * panel[3]`. Bands, groups and steps are as in `products.py`.

With half of the elements zero, this is 1.3 to 1.8 times as fast as `products.py`. With no zeros, it
is a fifth slower. Nothing is skipped against a panel that holds NaN or infinity, so such values
reach the same results as in a plain product.
"""

from dataclasses import replace

import numpy as np

from pytreenet.kernels.llvm.functions import sum_of_lanes, total
from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.products import AHEAD, Ending, Step
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, transpose
from pytreenet.kernels.llvm.values import (
    Condition,
    Index,
    Int,
    Variable,
    Vector,
    ceil_div,
    equal,
    even_size,
    pick,
    round_up,
    smaller,
)

_VECTORS = 8  # A tile has this many vectors, since eight sums keep both multipliers busy.
_PANEL_SIZE = 4096  # So many float32 fill half of a small first-level cache.
_LONGEST_SIDE = 256  # A task's part of the result then stays in the second-level cache.
_FEWEST_ROWS = 64  # A task needs this many rows to pay for copying each panel.

# Smaller tasks copy more in all. So beyond the fewest tasks, no part is made smaller than this.
_SMALL_PART = 128 * 128
_FEWEST_TASKS = 4
_ENOUGH_TASKS = 8


def suits(p: Program, left: Matrix, right: Matrix) -> bool:
    """Whether the product has whole tiles and steps, and results enough for a few tasks."""
    (rows, depth), panels = left.shape, right.shape[1] // (_VECTORS * p.width)
    return depth >= _step(p) and rows // _FEWEST_ROWS * panels >= _FEWEST_TASKS


def multiply(
    p: Program,
    result: Buffer,
    left: Matrix,
    right: Matrix,
    ending: Ending,
    sums: Buffer | None = None,
) -> None:
    """Add a phase that does what `products.multiply` does."""
    _Product(p, left, right, ending).write(result, sums)


def _step(p: Program) -> int:
    """The number of rows in a panel. Each row needs one of a word's 64 bits."""
    return min(64, _PANEL_SIZE // (_VECTORS * p.width))


def _band_and_group(rows: int, panels: int, stride: int) -> tuple[int, int]:
    """The rows and the panels of a task."""
    bands, groups = ceil_div(rows, _LONGEST_SIDE), ceil_div(panels * stride, _LONGEST_SIDE)
    while bands * groups < _ENOUGH_TASKS:
        band, group = rows // bands, panels // groups
        if bands * groups >= _FEWEST_TASKS and band * group * stride < 2 * _SMALL_PART:
            break
        if group > 1 and band < group * stride:
            groups *= 2
        elif band >= 2 * _FEWEST_ROWS:
            bands *= 2
        else:
            break
    return round_up(ceil_div(rows, bands), 4), ceil_div(panels, groups)


class _Product:
    """The phase of one product. For each step, a task copies a `block` of the left operand."""

    def __init__(self, p: Program, left: Matrix, right: Matrix, ending: Ending) -> None:
        self.p, self.left, self.right, self.ending = p, left, right, ending
        (self.rows, self.depth), self.columns = left.shape, right.shape[1]
        self.stride = even_size(ceil_div(self.columns, p.width), _VECTORS) * p.width
        self.step, self.panels = _step(p), ceil_div(self.columns, self.stride)
        self.band, self.group = _band_and_group(self.rows, self.panels, self.stride)
        self.panel = p.private(self.step, self.stride)
        self.block = p.private(self.band, self.step)
        # Each row of the block has a word of 64 bits, which takes the room of two float32.
        self.words = p.private(self.band, 2)
        self.sums = p.private(self.band, p.width)

    def write(self, result: Buffer, sums: Buffer | None) -> None:
        p = self.p
        counts = ceil_div(self.rows, self.band), ceil_div(self.panels, self.group)
        cycles = self.rows * self.depth * self.columns / p.width / 3
        with p.tasks(*counts, cycles=cycles) as (band, group):
            top, first = band * self.band, group * self.group
            height = smaller(self.band, self.rows - top)
            if sums is not None:
                self.sums.fill(0, self.sums.size)
            with p.loop(self.depth, step=self.step) as k:
                step = Step.of(k, self.step, 0, self.depth)
                self.pack_left(band, k)
                self.mark_elements(height, add_up=sums is not None)
                with p.loop(smaller(first + self.group, self.panels), start=first) as number:
                    for column, width in p.block(number, self.columns, self.stride):
                        needed = self.pack_right(k, step.length, column, width)
                        with p.loop(height) as row:
                            place = result.at((top + row) * self.columns + column)
                            _prefetch(place.at(self.columns), width)
                            tile = self.multiply_row(row, width, needed)
                            self.ending.store(p, tile, [place], column, step)
            if sums is not None:
                with p.when(equal(group, 0)), p.loop(height) as row:
                    sums.store(top + row, sum_of_lanes(self.sums.load(row * p.width)), 1)

    def pack_left(self, band: Int, k: Int) -> None:
        """Fill the block. Zeros make up a last step that is short."""
        p = self.p
        for start, length in p.block(k // self.step, self.depth, self.step):
            if length < self.step:
                self.block.fill(0, self.block.size)
            for top, height in p.block(band, self.rows, self.band):
                corner = self.left.at(top, start)
                if corner.transposed:
                    shape = length, height
                    transpose(p, self.block, self.step, corner.buffer, corner.stride, shape)
                else:
                    with p.loop(height) as row:
                        _copy_row(p, self.block.at(row * self.step), corner.at(row, 0), length)

    def mark_elements(self, height: Int, add_up: bool) -> None:
        """Set a bit for each element of the block that is not zero. Rows may go into `sums`."""
        p = self.p
        with p.loop(height) as row:
            source = self.block.at(row * self.step)
            vectors = {at: source.load(at) for at in range(0, self.step, p.width)}
            zeros = sum(_bits(vector.equals(0.0)) * 2**at for at, vector in vectors.items())
            self.words.store(2 * row, _as_lanes(p, 2**self.step - 1 - zeros), 2)
            if add_up:
                running = self.sums.at(row * p.width)
                running.store(0, running.load() + total([*vectors.values()]))

    def pack_right(self, k: Int, length: Int, column: Int, width: int) -> Int:
        """Fill the panel. Gives a word with a bit for each row that no zero may skip.

        That is every row if the panel holds NaN or infinity, and otherwise no row.
        """
        p = self.p
        if self.right.transposed:
            with p.loop(width) as ahead:  # Prefetch what the next panel will need.
                _prefetch(self.right.at(k, column + self.stride + ahead).buffer, self.step)
            for start, count in p.block(k // self.step, self.depth, self.step):
                self.right.at(start, column).pack(p, self.panel, self.stride, count, width)
        zero_if_finite = p.variable()
        with p.loop(length) as row:
            target = self.panel.at(row * self.stride)
            if not self.right.transposed:
                _copy_row(p, target, self.right.at(k + row, column), width)
            vectors = [target.load(at) for at in range(0, width, p.width)]
            zero_if_finite.value += total(vectors) * 0.0
        every_row = Index(p.code, p.code.let(f"lshr i64 -1, {64 - length}"))
        return pick(_bits(zero_if_finite.value.is_nan()) > 0, every_row, 0)

    def multiply_row(self, row: Int, width: int, needed: Int) -> Tile:
        """The product of a row of the block and the panel."""
        p, code = self.p, self.p.code
        words = replace(self.words, shape=(self.band,), dtype=np.dtype("int64"))
        word = Variable(Index(code, code.let(f"or i64 {words.integer(row)}, {needed}")))
        tile, elements = Tile(p, 1, width), self.block.at(row * self.step)
        with p.loop(_count_bits(word.value)):
            lowest = _take_lowest_bit(word)
            element = elements.broadcast(lowest)
            tile.add_product(lambda _: element, self.panel.at(lowest * self.stride))
        return tile


def _copy_row(p: Program, target: Buffer, source: Matrix, length: int) -> None:
    """Copy the start of a row in whole vectors."""
    _prefetch(source.at(AHEAD, 0).buffer, length)
    source.pack(p, target, length, 1, length)


def _prefetch(place: Buffer, length: int) -> None:
    for at in range(0, length, LINE):
        place.prefetch(at)


def _bits(condition: Condition) -> Index:
    """A word with a bit for each lane in which the condition holds."""
    code, kind = condition.code, f"i{condition.code.target.width}"
    bits = code.let(f"bitcast {condition.kind} {condition.name} to {kind}")
    return Index(code, code.let(f"zext {kind} {bits} to i64"))


def _count_bits(word: Index) -> Index:
    return Index(word.code, word.code.call("i64", "llvm.ctpop.i64", ("i64", str(word))))


def _take_lowest_bit(word: Variable[Index]) -> Index:
    """Clear the lowest bit that is set in a word that is not zero, and give its position."""
    before = word.value
    code = before.code
    word.value = Index(code, code.let(f"and i64 {before}, {before - 1}"))
    return Index(code, code.call("i64", "llvm.cttz.i64", ("i64", str(before)), ("i1", "true")))


def _as_lanes(p: Program, word: Int) -> Vector:
    """A vector whose first two lanes hold the bits of a word."""
    pair = p.code.let(f"bitcast i64 {word} to <2 x float>")
    return Vector(p.code, p.code.shuffle("<2 x float>", pair, "poison", [0, 1] * (p.width // 2)))
