"""The operands of a matrix product: a buffer, its transpose, or only some of its lines."""

from collections.abc import Callable
from dataclasses import dataclass

from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import transpose
from pytreenet.kernels.llvm.values import Int, ceil_div, smaller


@dataclass(frozen=True)
class Lines:
    """A choice among the *lines* of a buffer, which run along its last axis.

    `place(i)` is the buffer's line that comes i-th, for any i under `most`. Only the first
    `count()` of them matter. Both functions write code, so a choice may be made as the kernel runs.
    """

    most: int
    place: Callable[[Int], Int]
    count: Callable[[], Int]


@dataclass(frozen=True)
class Matrix:
    """A buffer read as a matrix, with all axes but the last as one, or as the transpose of that."""

    buffer: Buffer
    transposed: bool = False
    chosen: Lines | None = None

    @property
    def stride(self) -> int:
        return self.buffer.shape[-1]

    @property
    def lines(self) -> int:
        return self.chosen.most if self.chosen else self.buffer.size // self.stride

    @property
    def shape(self) -> tuple[int, int]:
        return (self.stride, self.lines) if self.transposed else (self.lines, self.stride)

    def lines_that_matter(self) -> Int:
        return self.chosen.count() if self.chosen else self.lines

    def offset(self, row: Int, column: Int) -> Int:
        line, element = (column, row) if self.transposed else (row, column)
        return (self.chosen.place(line) if self.chosen else line) * self.stride + element

    def at(self, row: Int, column: Int) -> "Matrix":
        """The matrix from this element on. Of chosen lines, it reaches only this element's."""
        return Matrix(self.buffer.at(self.offset(row, column)), self.transposed)

    def ahead(self, line: Int) -> Buffer:
        """The start of a line that may lie past the end, to prefetch from."""
        if self.chosen:
            line = self.chosen.place(smaller(line, self.lines - 1))
        return self.buffer.at(line * self.stride)

    def prefetch(
        self, corner: tuple[Int, Int], shape: tuple[int, int], part: Int, parts: int
    ) -> None:
        """Ask for one of so many `parts` of the block that has this corner and shape."""
        first, start = corner[::-1] if self.transposed else corner
        lines, length = shape[::-1] if self.transposed else shape
        parts_of_a_line, together = max(1, parts // lines), ceil_div(lines, parts)
        stretch = ceil_div(length, LINE * parts_of_a_line) * LINE
        line = smaller(part // parts_of_a_line * together, lines - together)
        element = smaller(part % parts_of_a_line * stretch, max(0, length - stretch))
        for number in range(together):
            place = self.ahead(first + line + number).at(start + element)
            for at in range(0, stretch, LINE):
                place.prefetch(at)

    def pack(self, p: Program, panel: Buffer, stride: int, rows: int, columns: int) -> None:
        """Copy so many rows and columns from here into a panel, in whole vectors."""
        if self.transposed:
            transpose(p, panel, stride, self.buffer, self.stride, (columns, rows), padded=True)
            return
        with p.loop(rows) as line:
            source, target = self.buffer.at(line * self.stride), panel.at(line * stride)
            for at in range(0, columns, p.width):
                target.store(at, source.load(at, columns - at))
