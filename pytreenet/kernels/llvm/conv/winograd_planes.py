"""Winograd's data at the points: for each point a small matrix, or *plane*, in a thread's cache."""

import math
from collections.abc import Callable, Sequence

from pytreenet.kernels.geometry import Ints
from pytreenet.kernels.llvm.conv.windows import Blocks, Patch, Reach, length_of, strides_of
from pytreenet.kernels.llvm.conv.winograd_matrices import Box, Matrix, Position, Separable
from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, tile_shape
from pytreenet.kernels.llvm.values import Int, Truth, Vector, ceil_div, even_size


class Planes:
    """A matrix of `rows` and `columns` for each point."""

    def __init__(self, p: Program, points: Ints, rows: int, columns: int) -> None:
        self._p, self._points, self._columns = p, points, columns
        # An odd number of cache lines keeps the points of a tile in different sets of the cache.
        self._plane_size = (ceil_div(rows * columns, LINE) | 1) * LINE
        self._memory = p.private(math.prod(points) * self._plane_size)

    def box(self, row: Int, column: Int) -> Box:
        """One vector of every plane."""
        strides = strides_of(self._points, self._plane_size)
        return Box(self._memory.at(row * self._columns + column), strides)

    def add_product(
        self,
        left: "Planes",
        right: "Planes",
        shape: tuple[int, Int, Int],
        is_first: Truth,
        transpose_left: bool = False,
    ) -> None:
        """At each point, add `left @ right` or start from it. `shape` is (rows, depth, columns)."""
        p, (rows, depth, columns) = self._p, shape
        row_stride, depth_stride = (1, left._columns) if transpose_left else (left._columns, 1)
        most_rows, width = tile_shape(p, self._columns)
        with p.loop(math.prod(self._points)) as point, p.loop(columns, step=width) as column:
            for row, height in p.blocks(rows, even_size(rows, most_rows)):
                tile = Tile(p, height, width)
                factors = left._plane(point).at(row * row_stride)
                panel = right._plane(point).at(column)
                with p.loop(depth) as step:
                    read = _column_reader(factors.at(step * depth_stride), row_stride)
                    tile.add_product(read, panel.at(step * right._columns))
                corner = self._plane(point).at(row * self._columns + column)
                for overwrites in p.branches(is_first):
                    self._put(tile, height, corner, overwrites)

    def _plane(self, point: Int) -> Buffer:
        return self._memory.at(point * self._plane_size)

    def _put(self, tile: Tile, height: int, corner: Buffer, overwrites: bool) -> None:
        for row in range(height):
            for column, _, value in tile.row(row):
                place = row * self._columns + column
                corner.store(place, value if overwrites else value + corner.load(place))


def _column_reader(first: Buffer, row_stride: int) -> Callable[[int], Vector]:
    return lambda row: first.broadcast(row * row_stride)


class TransformedTiles:
    """A block of tiles of `source` at the points: planes with a row for each tile."""

    def __init__(
        self,
        p: Program,
        source: Buffer,
        blocks: Blocks,
        reach: Reach,
        matrices: Sequence[Matrix],
        channels: int,
        chunk: int,
    ) -> None:
        self._p, self._blocks, self._channels, self._chunk = p, blocks, channels, chunk
        # The patch is read in whole vectors, which could go past the end of the source itself.
        may_alias = channels % p.width == 0
        self._patch = Patch(p, source, blocks, reach, min(chunk, source.shape[-1]), may_alias)
        self._offsets = p.table(self._patch.window_offsets(blocks.shape))
        self._transform = Separable(p, matrices)
        self.planes = Planes(p, tuple(map(len, matrices)), blocks.size, chunk)

    def load(self, corner: Position, group: Int, chunk: Int) -> None:
        """Transform one chunk of a group's channels, for the block at this corner."""
        p, first = self._p, group * self._channels + chunk * self._chunk
        for _, channels in p.block(chunk, self._channels, self._chunk):
            self._patch.load(corner, first, channels)
        patch = self._patch.place(corner, first)
        with p.loop(self._blocks.windows(corner)) as tile:
            pixels = patch.at(self._offsets.integer(tile))
            with p.loop(length_of(chunk, self._channels, self._chunk), step=p.width) as channel:
                source = Box(pixels.at(channel), self._patch.strides[1:])
                self._transform.apply(source.read, self.planes.box(tile, channel).write)
