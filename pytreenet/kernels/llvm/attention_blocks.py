"""How the attention kernels cut up their arrays, and move and multiply the pieces.

A task takes a *span* of one head's queries, and goes through the keys a *block* at a time. Within a
span, a *panel* is as many queries as a register tile is wide. Panels are held transposed, with a
lane for each query, so that a softmax needs no sum across lanes and no head size wastes a lane.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytreenet.kernels.attention_jax import Options
from pytreenet.kernels.llvm.functions import total
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, tile_shape, transpose
from pytreenet.kernels.llvm.values import (
    Int,
    Vector,
    ceil_div,
    even_size,
    pick,
    round_up,
    smaller,
)

# Work is cut into at least so many tasks, if it can be.
FEWEST_TASKS = 8

# A tile may run this far past the last key of a block.
SPARE_ROWS = 12

_LONGEST_SPAN = 256

# These count the keys of a block, whose scores for one panel should stay in the first-level cache.
_LONGEST_BLOCK = 96
_LONGEST_BLOCK_FOR_A_NARROW_PANEL = 192
_NARROW_PANEL = 16


@dataclass(frozen=True)
class Matrix:
    """Rows of `columns` elements, which start `stride` apart."""

    buffer: Buffer
    columns: int
    stride: int

    def row(self, number: Int) -> Buffer:
        return self.buffer.at(number * self.stride)

    def below(self, number: Int) -> "Matrix":
        """The rows from row `number` on."""
        return replace(self, buffer=self.row(number))


class Heads:
    """An array as one matrix for each head, whose rows lie along the axis `time`.

    `batch` is the shape of the other axes, and ends with the heads. Packed heads are `parts` runs
    along that axis, of which this is number `part`.
    """

    def __init__(self, buffer: Buffer, time: int, part: int = 0, parts: int = 1) -> None:
        *sizes, self.size = buffer.shape
        self._strides = [math.prod(buffer.shape[axis + 1 :]) for axis in range(len(sizes))]
        self.length, self._row_stride = sizes.pop(time), self._strides.pop(time)
        self.batch = (*sizes[:-1], sizes[-1] // parts)
        self._buffer, self._start = buffer, part * self.batch[-1] * self._strides[-1]

    def of(self, head: Sequence[Int]) -> Matrix:
        terms = (index * stride for index, stride in zip(head, self._strides, strict=True))
        return Matrix(self._buffer.at(sum(terms, self._start)), self.size, self._row_stride)


def three_heads(buffers: Sequence[Buffer], time: int) -> list[Heads]:
    """The queries, keys and values, from an array for each or from one that packs them all."""
    if len(buffers) == 1:
        return [Heads(buffers[0], time, part, 3) for part in range(3)]
    return [Heads(buffer, time) for buffer in buffers]


@dataclass(frozen=True)
class Range:
    """`count` queries or keys from `first` on."""

    first: Int
    count: Int


class Plan:
    """The sizes of a panel, a span and a block, and the loops over them."""

    def __init__(self, p: Program, q: Heads, k: Heads, options: Options) -> None:
        self._p, self._options = p, options
        self.queries, self.keys = q.length, k.length
        self.panel = _panel_size(p, q.length)
        panels = ceil_div(q.length, self.panel)
        most = min(_LONGEST_SPAN // self.panel, math.prod(q.batch) * panels // FEWEST_TASKS)
        self.panels = even_size(panels, most)
        self.span = self.panels * self.panel
        self.spans = ceil_div(q.length, self.span)
        is_narrow = self.panel <= _NARROW_PANEL
        self.block = min(
            k.length, _LONGEST_BLOCK_FOR_A_NARROW_PANEL if is_narrow else _LONGEST_BLOCK
        )
        self.blocks = ceil_div(k.length, self.block)
        self.lanes = range(0, self.panel, p.width)
        # The keys that come before the first query's own. With a cache, each task sets this.
        self.earlier: Int = 0

    def span_of(self, number: Int) -> Range:
        """The last queries come first, since under a causal mask they take the longest."""
        return _piece((self.spans - 1 - number) * self.span, self.span, self.queries)

    def block_of(self, number: Int) -> Range:
        return _piece(number * self.block, self.block, self.keys)

    @contextlib.contextmanager
    def each_panel(self, span: Range) -> Iterator[tuple[Int, Range]]:
        """A loop over a span's panels, as their numbers in the span and their queries."""
        with self._p.loop(ceil_div(span.count, self.panel)) as number:
            yield number, _piece(span.first + number * self.panel, self.panel, self.queries)

    @contextlib.contextmanager
    def each_block(self, queries: Range) -> Iterator[Range]:
        """A loop over the blocks of keys, which leaves out those that `queries` cannot see."""
        with (
            self._p.loop(self.blocks) as number,
            self.if_seen(self.block_of(number), queries) as keys,
        ):
            yield keys

    @contextlib.contextmanager
    def if_seen(self, keys: Range, queries: Range) -> Iterator[Range]:
        """Cut off the keys that a causal mask hides from all `queries`. Go on if any is left."""
        count = keys.count
        if self._options.causal:
            has_open = keys.first + count > self.keys - self._options.open_keys
            stop = self.earlier + queries.first + queries.count
            count = pick(has_open, count, smaller(count, stop - keys.first))
        with self._p.when(count > 0):
            yield Range(keys.first, count)


def _piece(first: Int, size: int, length: int) -> Range:
    return Range(first, size if length % size == 0 else smaller(size, length - first))


def _panel_size(p: Program, queries: int) -> int:
    """The size with the least padding, where a narrower tile counts as a little slower."""
    sizes = [vectors * p.width for vectors in range(1, p.registers // 8 + 1)]
    return min(sizes, key=lambda size: round_up(queries, size) * (1 + (p.width / size) ** 2 / 2))


def scratch(p: Program, rows: int, columns: int) -> Matrix:
    """A private matrix whose rows are padded to whole vectors."""
    stride = round_up(columns, p.width)
    return Matrix(p.private(rows, stride), columns, stride)


def clear(matrix: Matrix, rows: Int) -> None:
    """Set rows of a `scratch` to zero."""
    matrix.buffer.fill(0, rows * matrix.stride)


def vectors_of(p: Program, columns: int) -> Iterator[tuple[Int, int]]:
    """Go through a row as `(column, count)`, with up to four vectors to a turn of the loop."""
    for start, length in p.blocks(columns, 4 * p.width):
        for offset in range(0, length, p.width):
            yield start + offset, min(p.width, length - offset)


def write_rows(
    p: Program, target: Matrix, rows: Int, value: Callable[[Int, Int, int], Vector]
) -> None:
    """Store `value(row, column, count)` at each vector of the first `rows` rows."""
    with p.loop(rows) as row:
        for column, count in vectors_of(p, target.columns):
            target.row(row).store(column, value(row, column, count), count)


def add_rows(p: Program, target: Matrix, terms: Sequence[Matrix], rows: Int) -> None:
    """Set rows to the sum of `terms`, which may include the target."""

    def value(row: Int, column: Int, count: int) -> Vector:
        return total([term.row(row).load(column, count) for term in terms])

    write_rows(p, target, rows, value)


def copy_rows(
    p: Program,
    target: Matrix,
    source: Matrix,
    rows: Int,
    factor: Callable[[Int], Vector | float] | None = None,
) -> None:
    """Copy rows, each times `factor(row)`."""

    def value(row: Int, column: Int, count: int) -> Vector:
        vector = source.row(row).load(column, count)
        return vector if factor is None else vector * factor(row)

    write_rows(p, target, rows, value)


def copy_transposed(p: Program, target: Matrix, source: Matrix) -> None:
    """Transpose from one `scratch` into another."""
    shape = target.columns, source.columns
    transpose(p, target.buffer, target.stride, source.buffer, source.stride, shape, padded=True)


def multiply_keys(
    p: Program,
    result: Matrix,
    left: Matrix,
    right: Matrix,
    keys: Int,
    depth: Int,
    add: bool = False,
) -> None:
    """`result = left @ right`, or `+=`, with a row for each key. Up to `SPARE_ROWS` more change."""
    most, width = tile_shape(p, result.columns)
    height = most
    if isinstance(keys, int):
        heights = range(most, ceil_div(2 * most, 3) - 1, -1)
        height = min(heights, key=lambda rows: round_up(keys, rows))
    for column, columns in p.blocks(result.columns, width):
        with p.loop(keys, step=height) as key:
            tile, factors = Tile(p, height, columns), right.buffer.at(column)
            sums = replace(result, buffer=result.row(key).at(column))
            if add:
                tile.load(sums.row, padded=True)
            _accumulate(p, tile, left.row(key), (left.stride, 1), factors, right.stride, depth)
            tile.store(sums.row, padded=True)


def sum_over_keys(p: Program, result: Matrix, left: Matrix, right: Matrix, keys: Int) -> None:
    """`result += left.T @ right`, where both operands have a row for each key."""
    height = even_size(left.columns, tile_shape(p, result.columns)[0])
    for row, rows in p.blocks(left.columns, height):
        tile, sums = Tile(p, rows, result.columns), result.below(row)
        tile.load(sums.row)
        _accumulate(
            p, tile, left.buffer.at(row), (1, left.stride), right.buffer, right.stride, keys
        )
        tile.store(sums.row)


def _accumulate(
    p: Program,
    tile: Tile,
    left: Buffer,
    left_strides: tuple[int, int],
    right: Buffer,
    right_stride: int,
    depth: Int,
) -> None:
    row_stride, step_stride = left_strides
    with p.loop(depth) as step:
        elements = left.at(step * step_stride)
        tile.add_product(
            lambda row: elements.broadcast(row * row_stride), right.at(step * right_stride)
        )
