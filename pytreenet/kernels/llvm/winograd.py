"""The compiled form of `winograd`: `y = A'[(G w) * (B' x)]` along each axis, within the cache.

A task transforms a block of tiles and a panel of weights, multiplies them point by point, and
transforms the sums back. Neither transform is ever stored whole: repeating one costs less than
fetching it from memory. The input gradient is the forward pass with the kernel reversed. The
weight gradient is `G'[sum((A y) * (B' x))]` over the tiles.

It wins from about 16 channels on both sides. Its error is that of `algorithms/winograd.py`.
"""

import itertools
import math
from collections.abc import Sequence

from jax import Array

from pytreenet.kernels.algorithms import winograd as in_jax
from pytreenet.kernels.geometry import Geometry, Ints
from pytreenet.kernels.llvm import weights
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.llvm.tiles import Tile, tile_shape
from pytreenet.kernels.llvm.transforms import Matrix, Position, Separable, transforms
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    Vector,
    ceil_div,
    even_size,
    ravel,
    round_up,
    smaller,
    unravel,
)
from pytreenet.kernels.llvm.windows import Blocks, Patch, Reach, dot, strides_of
from pytreenet.kernels.problem import Problem

_COLUMNS = 64  # result channels in a task, over which transforming the inputs is spread
_WHOLE_PANEL = 150_000  # values in transformed weights that a task keeps for all its blocks
_PANEL = 75_000  # values in transformed weights, if those are made again for each block
_SUMS = 150_000  # values in a block's sums in that case
_SMALL_BLOCK = 37_000  # and otherwise
_SUMMED = 75_000
_GRAD = 150_000
_LINE = 16  # values in a cache line

applies = in_jax.applies


def wins(role: str, problem: Problem) -> bool:
    g, target = problem.geometry, problem.target
    assert target is not None
    if in_jax.may_be_causal(g):
        return False
    channels, columns = problem.inputs, problem.outputs
    if role == "input_grad":
        g, channels, columns = g.mirrored(), columns, channels
    direct = (problem.windows + 8) * g.taps * channels * ceil_div(columns, target.width) / 2
    sizes = problem.batch, channels, columns, target.width
    return _cycles(g, _tile(g, *sizes), *sizes) < 0.9 * direct


def forward(x: Array, w: Array, g: Geometry, target: Target) -> Array:
    (y,) = launch(_winograd, target, x, weights.as_stored(w), g=g, backward=False)
    return y  # type: ignore[no-any-return]


def input_grad(y: Array, w: Array, g: Geometry, target: Target) -> Array:
    (x,) = launch(_winograd, target, y, weights.as_stored(w), g=g.mirrored(), backward=True)
    return x  # type: ignore[no-any-return]


def weight_grad(x: Array, y: Array, g: Geometry, target: Target) -> Array:
    return weights.from_stored(launch(_winograd_weights, target, x, y, g=g)[0], g.kernel)


def _points(g: Geometry, tile: Ints) -> Ints:
    return tuple(m + k - 1 for m, k in zip(tile, g.kernel, strict=True))


def _grid(g: Geometry, tile: Ints, batch: int) -> Ints:
    return (batch, *map(ceil_div, g.out, tile))


def _cycles(g: Geometry, tile: Ints, batch: int, channels: int, columns: int, lanes: int) -> float:
    """A rough time for one group. Transforming a vector takes about 3 cycles a point and axis."""
    tiles, vectors = math.prod(_grid(g, tile, batch)), ceil_div(columns, lanes)
    products = round_up(tiles, 2) * channels * vectors / 2
    inputs = tiles * ceil_div(channels, lanes) * ceil_div(columns, _COLUMNS)
    panels = channels * vectors * ceil_div(tiles, 128)
    transformed = inputs + panels + tiles * vectors
    return math.prod(_points(g, tile)) * (1.1 * products + 3 * g.rank * transformed)


def _tile(g: Geometry, *sizes: int) -> Ints:
    """The size of tile that takes the fewest `_cycles`."""
    most = in_jax.most_points(g)
    lengths = [range(1, min(4, most + 1 - k) + 1) if k > 1 else [1] for k in g.kernel]
    return min(itertools.product(*lengths), key=lambda tile: _cycles(g, tile, *sizes))


def _share(p: Program, channels: int, most: int) -> int:
    """How many channels to take at a time, in whole vectors."""
    return even_size(ceil_div(channels, p.width), most // p.width) * p.width


class _Planes:
    """A matrix of `rows` and `columns` for each point, in a thread's own memory."""

    def __init__(self, p: Program, points: Ints, rows: int, columns: int) -> None:
        self.points, self.columns = points, columns
        # An odd number of cache lines keeps the points of a tile in different sets of the cache.
        self._plane = (ceil_div(rows * columns, _LINE) | 1) * _LINE
        self._memory = p.private(math.prod(points) * self._plane)

    def plane(self, number: Int) -> Buffer:
        return self._memory.at(number * self._plane)

    def element(self, row: Int, column: Int) -> "_Element":
        strides = strides_of(self.points, self._plane)
        return _Element(self._memory.at(row * self.columns + column), strides)


class _Element:
    """The same vector at each position of a box."""

    def __init__(self, first: Buffer, strides: Sequence[int]) -> None:
        self._first, self._strides = first, strides

    def read(self, position: Position) -> Vector:
        return self._first.load(dot(position, self._strides))

    def write(self, position: Position, value: Vector) -> None:
        self._first.store(dot(position, self._strides), value)


class _TransformedTiles:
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
        # A patch holds whole vectors unless it can be copied in whole rows.
        self._patch = Patch(
            p, source, blocks, reach, min(chunk, source.shape[-1]), channels % p.width == 0
        )
        self._offsets = p.table(self._patch.window_offsets(blocks.shape))
        self._transform = Separable(p, matrices)
        self.planes = _Planes(p, tuple(map(len, matrices)), blocks.size, chunk)

    def load(self, corner: Position, group: Int, chunk: Int) -> None:
        p, first = self._p, group * self._channels + chunk * self._chunk
        for _, channels in p.block(chunk, self._channels, self._chunk):
            self._patch.load(corner, first, channels)
        patch = self._patch.place(corner, first)
        with p.loop(self._blocks.windows(corner)) as tile:
            pixels = patch.at(self._offsets.integer(tile))
            with p.loop(_length(chunk, self._channels, self._chunk), step=p.width) as channel:
                source = _Element(pixels.at(channel), self._patch.strides[1:])
                self._transform.apply(source.read, self.planes.element(tile, channel).write)


def _length(number: Int, total: int, size: int) -> Int:
    """The length of one block of `total`."""
    if total <= size or total % size == 0:
        return min(total, size)
    return smaller(size, total - number * size)


def _multiply(
    p: Program,
    sums: _Planes,
    left: _Planes,
    left_strides: tuple[int, int],
    right: _Planes,
    shape: tuple[int, Int, Int],
    is_first: Truth,
) -> None:
    """At each point, `sums += left @ right`, where `shape` is `(rows, depth, columns)`."""
    (rows, depth, columns), (row_stride, depth_stride) = shape, left_strides
    most_rows, width = tile_shape(p, sums.columns)
    with p.loop(math.prod(sums.points)) as point, p.loop(columns, step=width) as column:
        for row, height in p.blocks(rows, even_size(rows, most_rows)):
            tile = Tile(p, height, width)
            factors, panel = left.plane(point).at(row * row_stride), right.plane(point).at(column)
            with p.loop(depth) as step:
                at = factors.at(step * depth_stride)
                tile.add_product(
                    lambda r, at=at: at.broadcast(r * row_stride), panel.at(step * right.columns)
                )
            corner = sums.plane(point).at(row * sums.columns + column)
            for first in p.branches(is_first):
                for r in range(height):
                    for offset, _, value in tile.row(r):
                        place = r * sums.columns + offset
                        corner.store(place, value if first else value + corner.load(place))


def _columns(p: Program, columns: int) -> int:
    """How many result channels a task has: a whole number of register tiles."""
    _, width = tile_shape(p, columns)
    return even_size(ceil_div(columns, width), _COLUMNS // width) * width


def _input_reach(g: Geometry, tile: Ints) -> Reach:
    return Reach(tuple(-low for low, _ in g.padding), tile, _points(g, tile))


def _winograd(p: Program, x: Buffer, w: Buffer, *, g: Geometry, backward: bool) -> None:
    """The forward pass. With `backward`, it reads w reversed and with its channels exchanged."""
    channels = x.shape[-1] // g.groups
    columns = w.shape[1] if backward else w.shape[0] // g.groups
    sizes = x.shape[0], channels, columns, p.width
    tile = _tile(g, *sizes)
    points, grid, cycles = (
        _points(g, tile),
        _grid(g, tile, x.shape[0]),
        g.groups * _cycles(g, tile, *sizes),
    )
    inputs, to_weights, outputs = zip(*map(transforms, tile, g.kernel), strict=True)
    y = p.output((x.shape[0], *g.out, columns * g.groups))

    width = _columns(p, columns)
    row = math.prod(points) * width
    keeps_weights = channels * row <= _WHOLE_PANEL
    chunk = _share(p, channels, round_up(channels, p.width) if keeps_weights else _PANEL // row)
    chunks, panels = ceil_div(channels, chunk), ceil_div(columns, width)
    most = max(24, _SMALL_BLOCK // row) if chunks == 1 else _SUMS // row
    enough = ceil_div(weights.tasks_for(cycles), g.groups * panels)
    blocks = Blocks.cut(grid, max(1, min(most, max(24, ceil_div(math.prod(grid), enough)))))
    blocks_in_task = even_size(blocks.count, blocks.count // enough) if chunks == 1 else 1
    blocks_in_task = min(blocks_in_task, ceil_div(1024, blocks.size))

    tiles = _TransformedTiles(p, x, blocks, _input_reach(g, tile), inputs, channels, chunk)
    panel, sums = _Planes(p, points, chunk, width), _Planes(p, points, blocks.size, width)
    packed = p.private(chunk, g.taps, width)
    from_taps = Separable(p, [matrix[:, ::-1] if backward else matrix for matrix in to_weights])
    to_pixels = Separable(p, [matrix.T for matrix in outputs])

    def transform_weights(group: Int, in_block: Int, out_block: Int) -> None:
        for span in p.block(in_block, channels, chunk):
            for out_span in p.block(out_block, columns, width):
                weights.pack(
                    p, packed, w.at(group * (w.size // g.groups)), span, out_span, backward
                )
        with (
            p.loop(_length(in_block, channels, chunk)) as channel,
            p.loop(_length(out_block, columns, width), step=p.width) as column,
        ):
            first = packed.at(channel * (g.taps * width) + column)
            taps = _Element(first, strides_of(g.kernel, width))
            from_taps.apply(taps.read, panel.element(channel, column).write)

    def store_tiles(corner: Position, group: Int, out_block: Int) -> None:
        length = _length(out_block, columns, width)
        with p.loop(blocks.windows(corner)) as number:
            image, *place = (
                a + b for a, b in zip(corner, unravel(number, blocks.shape), strict=True)
            )
            first = [index * m for index, m in zip(place, tile, strict=True)]
            pixel = ravel([image, *first], y.shape[:-1])
            result = y.at(pixel * y.shape[-1] + group * columns + out_block * width)
            with p.loop(length, step=p.width) as column:
                count = length - column if columns % p.width else None

                def write(position: Position, value: Vector) -> None:
                    is_inside: Truth = True
                    for start, index, size, m in zip(first, position, g.out, tile, strict=True):
                        if size % m:
                            is_inside = is_inside & (start + index < size)
                    with p.when(is_inside):
                        result.store(
                            column + dot(position, strides_of(y.shape)[1:-1]), value, count
                        )

                to_pixels.apply(sums.element(number, column).read, write)

    counts = ceil_div(blocks.count, blocks_in_task), g.groups, panels
    with p.tasks(*counts, cycles=cycles) as (part, group, out_block):
        if chunks == 1:
            transform_weights(group, 0, out_block)
        first_block = part * blocks_in_task
        with p.loop(blocks_in_task) as turn, p.when(first_block + turn < blocks.count):
            corner = blocks.corner(first_block + turn)
            with p.loop(chunks) as in_block:
                tiles.load(corner, group, in_block)
                if chunks > 1:
                    transform_weights(group, in_block, out_block)
                shape = (
                    blocks.size,
                    _length(in_block, channels, chunk),
                    _length(out_block, columns, width),
                )
                _multiply(p, sums, tiles.planes, (chunk, 1), panel, shape, in_block < 1)
            store_tiles(corner, group, out_block)


def _winograd_weights(p: Program, x: Buffer, y: Buffer, *, g: Geometry) -> None:
    """The weight gradient. A task sums one panel over some of the blocks."""
    channels, columns = x.shape[-1] // g.groups, y.shape[-1] // g.groups
    sizes = x.shape[0], channels, columns, p.width
    tile = _tile(g, *sizes)
    points, grid, cycles = (
        _points(g, tile),
        _grid(g, tile, x.shape[0]),
        g.groups * _cycles(g, tile, *sizes),
    )
    inputs, to_weights, outputs = zip(*map(transforms, tile, g.kernel), strict=True)

    width = _columns(p, columns)
    row = math.prod(points) * width
    chunk = _share(p, channels, min(128, _GRAD // row))
    blocks = Blocks.cut(grid, max(1, _SUMMED // (math.prod(points) * max(width, chunk))))
    panels = g.groups, ceil_div(channels, chunk), ceil_div(columns, width)
    parts = min(
        ceil_div(weights.tasks_for(cycles), math.prod(panels)), ceil_div(math.prod(grid), 128)
    )
    gradient = weights.WeightGradient(p, (y.shape[-1], channels, g.taps), blocks.count, parts)

    x_tiles = _TransformedTiles(p, x, blocks, _input_reach(g, tile), inputs, channels, chunk)
    y_tiles = _TransformedTiles(
        p, y, blocks, Reach((0,) * g.rank, tile, tile), outputs, columns, width
    )
    sums, packed = _Planes(p, points, chunk, width), p.private(chunk, g.taps, width)
    to_taps = Separable(p, [matrix.T for matrix in to_weights])

    with p.tasks(gradient.parts, *panels, cycles=cycles) as (part, group, in_block, out_block):
        length = _length(out_block, columns, width)
        for block, turn in gradient.blocks_of(part):
            corner = blocks.corner(block)
            x_tiles.load(corner, group, in_block)
            y_tiles.load(corner, group, out_block)
            shape = min(chunk, channels), blocks.windows(corner), length
            _multiply(p, sums, x_tiles.planes, (1, chunk), y_tiles.planes, shape, turn < 1)
        with (
            p.loop(_length(in_block, channels, chunk)) as channel,
            p.loop(length, step=p.width) as column,
        ):
            taps = _Element(
                packed.at(channel * (g.taps * width) + column), strides_of(g.kernel, width)
            )
            to_taps.apply(sums.element(channel, column).read, taps.write)
        for span in p.block(in_block, channels, chunk):
            for column, count in p.block(out_block, columns, width):
                gradient.store(part, packed, span, (group * columns + column, count))
    gradient.add_parts()
