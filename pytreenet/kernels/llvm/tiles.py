"""Matrix products and transposes, a register tile at a time."""

from collections.abc import Callable, Iterator, Sequence

from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, ceil_div, even_size

_MOST_ROWS = 12  # Twelve sums keep both multipliers busy, so more rows would only add code.


def tile_shape(p: Program, columns: int) -> tuple[int, int]:
    """The rows and columns of the best `Tile` for a result with so many columns."""
    in_all = ceil_div(columns, p.width)
    vectors = even_size(in_all, p.registers // 8)
    if in_all % vectors and in_all % 3 == 0:  # Three vectors are nearly as fast, with no rest.
        vectors = 3
    # Besides the sums, registers hold a row of the right operand and one element of the left.
    rows = min(_MOST_ROWS, (p.registers - vectors - 1) // vectors)
    return rows, vectors * p.width


class Tile:
    """A block of a matrix product, summed in registers. Its vectors lie along the columns."""

    def __init__(self, p: Program, rows: int, columns: int) -> None:
        self._rows = rows
        self._vectors = [(at, min(p.width, columns - at)) for at in range(0, columns, p.width)]
        self._sums = [[p.variable() for _ in self._vectors] for _ in range(rows)]

    def add_product(
        self, left: Callable[[int], Vector], right: Buffer, padded: bool = True
    ) -> None:
        """`tile[row, column] += left(row) * right[column]`, for one step of the inner dimension.

        `left` gives a broadcast element. If `right` is `padded`, it may be read in whole vectors.
        """
        factors = [right.load(at, None if padded else count) for at, count in self._vectors]
        for row, sums in enumerate(self._sums):
            element = left(row)
            for running, factor in zip(sums, factors, strict=True):
                running.value = element.intrinsic("fma", factor, running.value)

    def load(self, row_at: Callable[[int], Buffer], padded: bool = False) -> None:
        """Go on from sums in memory."""
        for row, sums in enumerate(self._sums):
            place = row_at(row)
            for running, (at, count) in zip(sums, self._vectors, strict=True):
                running.value = place.load(at, None if padded else count)

    def add(self, row_at: Callable[[int], Buffer]) -> None:
        """Add sums from memory, which is read in whole vectors."""
        for row, sums in enumerate(self._sums):
            place = row_at(row)
            for running, (at, _) in zip(sums, self._vectors, strict=True):
                running.value += place.load(at)

    def row(self, row: int) -> Iterator[tuple[int, int, Vector]]:
        """Each vector of a row, as `(first column, number of columns, value)`."""
        for running, (at, count) in zip(self._sums[row], self._vectors, strict=True):
            yield at, count, running.value

    def store(self, row_at: Callable[[int], Buffer], padded: bool = False) -> None:
        for row in range(self._rows):
            place = row_at(row)
            for at, count, value in self.row(row):
                place.store(at, value, None if padded else count)


def transposed_quads(
    p: Program, source: Buffer, row_starts: Sequence[Int], columns: int
) -> list[Vector]:
    """Up to four columns of up to `p.width` rows, each column as a vector.

    Lanes beyond the rows repeat the last row.
    """
    starts = [*row_starts, *[row_starts[-1]] * (p.width - len(row_starts))]
    # Vector i holds rows i, i + 4 and so on. That leaves a 4x4 transpose within each quad of lanes.
    a, b, c, d = (source.load_quads(starts[i::4], columns) for i in range(4))

    def within_quads(first: Vector, second: Vector, picks: tuple[int, ...]) -> Vector:
        lanes = [i % 4 + i // 4 * p.width + quad for quad in range(0, p.width, 4) for i in picks]
        return first.shuffle(lanes, second)

    result = []
    for pair in ((0, 4, 1, 5), (2, 6, 3, 7))[: ceil_div(columns, 2)]:
        upper, lower = within_quads(a, b, pair), within_quads(c, d, pair)
        result += [within_quads(upper, lower, half) for half in ((0, 1, 4, 5), (2, 3, 6, 7))]
    return result[:columns]


def transpose(
    p: Program,
    target: Buffer,
    target_stride: int,
    source: Buffer,
    source_stride: int,
    shape: tuple[int, int],
    padded: bool = False,
) -> None:
    """`target[column, row] = source[row, column]`, for a source of this `shape`.

    A stride is the distance between rows. A `padded` target is written in whole vectors, whose
    spare lanes repeat the last value.
    """
    for row, rows in p.blocks(shape[0], p.width):
        from_rows, to_columns = source.at(row * source_stride), target.at(row)
        starts = [i * source_stride for i in range(rows)]
        for column, columns in p.blocks(shape[1], 4):
            place = to_columns.at(column * target_stride)
            for i, vector in enumerate(transposed_quads(p, from_rows.at(column), starts, columns)):
                place.store(i * target_stride, vector, None if padded else rows)
