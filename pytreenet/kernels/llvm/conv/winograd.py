"""The compiled form of `winograd`: `y = A'[(G w) * (B' x)]` along each axis, within the cache.

A task transforms a block of tiles and a panel of weights, multiplies them point by point, and
transforms the sums back. Neither transform is ever stored whole: repeating a transform costs less
than fetching its result from memory. The input gradient is the same with other matrices. The weight
gradient is `G'[sum((A y) * (B' x))]` over the tiles.

It wins from about 16 channels on both sides. For strides, see `winograd_matrices.along_axis`.
Its error is that of `convolution/algorithms/winograd.py`, which also has a worked example.
"""

import math
from functools import partial

from jax import Array

from pytreenet.kernels.convolution.algorithms.winograd import most_points
from pytreenet.kernels.convolution.causality import is_plainly_causal
from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.geometry import Geometry, taps_first, taps_last
from pytreenet.kernels.llvm.conv import direct, weights
from pytreenet.kernels.llvm.conv.windows import Blocks, Reach, dot, length_of, strides_of
from pytreenet.kernels.llvm.conv.winograd_matrices import Box, Position, Separable
from pytreenet.kernels.llvm.conv.winograd_planes import Planes, TransformedTiles
from pytreenet.kernels.llvm.conv.winograd_tiling import (
    MOST_POINTS,
    TILES_FOR_A_PANEL,
    Tiling,
    taps_of_a_phase,
)
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    Vector,
    ceil_div,
    even_size,
    ravel,
    round_up,
    unravel,
)

# These count values at all points. Together they fill about a second-level cache.
_KEPT = 150_000  # A task keeps so many for a long time: all its weights, or else its sums.
_PASSING = 75_000  # A task remakes so many often: a chunk of weights, or a block of a gradient.
_SMALL_BLOCK = 37_000  # A block has so many sums when the task keeps its weights.

_FEWEST_TILES = 24  # A block has at least this many tiles, which share one reading of the panel.
_MOST_TILES = 1024  # A task has at most about this many tiles.
_MOST_CHANNELS = 128  # A panel of the weight gradient has at most this many channels.
_TILES_IN_A_PART = 128  # A smaller part of a weight gradient would not repay adding up the parts.


def applies(role: str, problem: Problem) -> bool:
    g = problem.geometry
    has_gaps = max(g.dilation) > 1 or any(k < s for k, s in zip(g.kernel, g.stride, strict=True))
    fits = 1 < max(taps_of_a_phase(g)) < most_points(g) and g.taps <= MOST_POINTS
    return fits and not has_gaps and not problem.needs_direct_arithmetic


def wins(role: str, problem: Problem) -> bool:
    g, backward = problem.geometry, role == "input_grad"
    if is_plainly_causal(g):
        return False
    channels, columns = problem.inputs, problem.outputs
    if backward:
        channels, columns = columns, channels
    tiling = Tiling.best(g, backward, problem.batch, channels, columns, problem.lanes)
    # A near tie goes to direct arithmetic, which is more accurate and compiles faster.
    margin = 0.9 if max(g.stride) == 1 else 0.8
    return tiling.cycles < margin * direct.cycles(role, problem)


def forward(x: Array, w: Array, g: Geometry, target: Target) -> Array:
    y: Array = launch(_winograd, target, x, taps_last(w), g=g, backward=False)[0]
    return y


def input_grad(y: Array, w: Array, g: Geometry, target: Target) -> Array:
    x: Array = launch(_winograd, target, y, taps_last(w), g=g, backward=True)[0]
    return x


def weight_grad(x: Array, y: Array, g: Geometry, target: Target) -> Array:
    return taps_first(launch(_winograd_weights, target, x, y, g=g)[0])


def _chunk_size(p: Program, channels: int, most: int) -> int:
    """How many channels to take at a time, in whole vectors."""
    return even_size(ceil_div(channels, p.width), most // p.width) * p.width


class _Panel:
    """Weights, or their gradient, for `chunk` channels and `width` columns: at taps and points."""

    def __init__(self, p: Program, tiling: Tiling, chunk: int, width: int) -> None:
        self._p, self._tiling, self._chunk, self._width = p, tiling, chunk, width
        self.taps = p.private(chunk, tiling.g.taps, width)
        self.planes = Planes(p, tiling.points, chunk, width)

    def transform(self, in_block: Int, out_block: Int, to_points: bool) -> None:
        """Fill the planes from the taps, or else the taps from the planes."""
        p, tiling = self._p, self._tiling
        transform = Separable(p, [m.weights if to_points else m.weights.T for m in tiling.matrices])
        with (
            p.loop(length_of(in_block, tiling.channels, self._chunk)) as channel,
            p.loop(length_of(out_block, tiling.columns, self._width), step=p.width) as column,
        ):
            first = self.taps.at(channel * (tiling.g.taps * self._width) + column)
            taps = Box(first, strides_of(tiling.g.kernel, self._width))
            points = self.planes.box(channel, column)
            source, target = (taps, points) if to_points else (points, taps)
            transform.apply(source.read, target.write)

    def load(self, group: Buffer, in_block: Int, out_block: Int) -> None:
        """Bring a part of one group's weights to the points."""
        p, tiling = self._p, self._tiling
        for channels in p.block(in_block, tiling.channels, self._chunk):
            for columns in p.block(out_block, tiling.columns, self._width):
                weights.pack(p, self.taps, group, channels, columns, tiling.backward)
        self.transform(in_block, out_block, to_points=True)


class _Result:
    """The result, and a block's sums at the points on their way to it."""

    def __init__(self, p: Program, tiling: Tiling, blocks: Blocks, width: int) -> None:
        self._p, self._tiling, self._blocks, self._width = p, tiling, blocks, width
        self._y = p.output((tiling.batch, *tiling.size, tiling.columns * tiling.g.groups))
        self._to_pixels = Separable(p, [m.outputs.T for m in tiling.matrices])
        self.sums = Planes(p, tiling.points, blocks.size, width)

    def store(self, corner: Position, group: Int, out_block: Int) -> None:
        """Transform the sums of the block at this corner back to pixels."""
        p, tiling, y = self._p, self._tiling, self._y
        columns = length_of(out_block, tiling.columns, self._width)
        with p.loop(self._blocks.windows(corner)) as tile:
            within_block = unravel(tile, self._blocks.shape)
            image, *place = (a + b for a, b in zip(corner, within_block, strict=True))
            first = [index * length for index, length in zip(place, tiling.pixels, strict=True)]
            channel = group * tiling.columns + out_block * self._width
            start = y.at(ravel([image, *first, channel], y.shape))
            with p.loop(columns, step=p.width) as column:
                lanes = columns - column if tiling.columns % p.width else None
                write = partial(self._write, start.at(column), first, lanes)
                self._to_pixels.apply(self.sums.box(tile, column).read, write)

    def _write(
        self, start: Buffer, first: Position, lanes: Int | None, position: Position, value: Vector
    ) -> None:
        """Store one pixel of the tile at `first`, unless it lies beyond the edge of the result."""
        is_inside: Truth = True
        for axis, size in enumerate(self._tiling.size):
            if size % self._tiling.pixels[axis]:
                is_inside = is_inside & (first[axis] + position[axis] < size)
        with self._p.when(is_inside):
            start.store(dot(position, strides_of(self._y.shape)[1:-1]), value, lanes)


def _parts(p: Program, tiling: Tiling, panels: int) -> int:
    """Among how many tasks to share the tiles of each panel. Each task transforms the panel anew.

    So a part has many tiles, unless that would leave a core idle.
    """
    most = ceil_div(max(weights.tasks_for(tiling.g.groups * tiling.cycles), p.cores), panels)
    parts = max(1, min(most, math.prod(tiling.grid) // TILES_FOR_A_PANEL))
    return min(most, ceil_div(round_up(parts * panels, p.cores), panels))


def _winograd(p: Program, x: Buffer, w: Buffer, *, g: Geometry, backward: bool) -> None:
    """The forward pass of x, or with `backward` the input gradient of y."""
    w, channels = weights.with_flat_taps(w), x.shape[-1] // g.groups
    columns = w.shape[1] if backward else w.shape[0] // g.groups
    tiling = Tiling.best(g, backward, x.shape[0], channels, columns, p.width)
    cycles, width = g.groups * tiling.cycles, weights.panel_width(p, columns)
    row = math.prod(tiling.points) * width  # One channel or tile has so many values at all points.

    # If a panel for all channels stays in the cache, a task keeps it for many small blocks.
    # Otherwise it has one large block, and makes the panel a chunk of channels at a time.
    most_channels = channels + p.width if channels * row <= _KEPT else _PASSING // row
    chunk = _chunk_size(p, channels, most_channels)
    chunks, panels = ceil_div(channels, chunk), ceil_div(columns, width)
    parts = _parts(p, tiling, g.groups * panels)
    in_cache = max(_FEWEST_TILES, _SMALL_BLOCK // row) if chunks == 1 else max(1, _KEPT // row)
    in_part = max(_FEWEST_TILES, ceil_div(math.prod(tiling.grid), parts))
    blocks = Blocks.cut(tiling.grid, min(in_cache, in_part))
    blocks_in_task = even_size(blocks.count, blocks.count // parts) if chunks == 1 else 1
    blocks_in_task = min(blocks_in_task, ceil_div(_MOST_TILES, blocks.size))

    to_points = [m.inputs for m in tiling.matrices]
    tiles = TransformedTiles(p, x, blocks, tiling.reach, to_points, channels, chunk)
    panel, result = _Panel(p, tiling, chunk, width), _Result(p, tiling, blocks, width)
    counts = ceil_div(blocks.count, blocks_in_task), g.groups, panels
    with p.tasks(*counts, cycles=cycles) as (part, group, out_block):
        group_weights, first_block = w.at(group * (w.size // g.groups)), part * blocks_in_task
        if chunks == 1:
            panel.load(group_weights, 0, out_block)
        with p.loop(blocks_in_task) as turn, p.when(first_block + turn < blocks.count):
            corner = blocks.corner(first_block + turn)
            with p.loop(chunks) as in_block:
                tiles.load(corner, group, in_block)
                if chunks > 1:
                    panel.load(group_weights, in_block, out_block)
                depth = length_of(in_block, channels, chunk)
                shape = blocks.size, depth, length_of(out_block, columns, width)
                result.sums.add_product(tiles.planes, panel.planes, shape, is_first=in_block < 1)
            result.store(corner, group, out_block)


def _winograd_weights(p: Program, x: Buffer, y: Buffer, *, g: Geometry) -> None:
    """The weight gradient. A task sums one panel over some of the blocks."""
    channels, columns = x.shape[-1] // g.groups, y.shape[-1] // g.groups
    tiling = Tiling.best(g, False, x.shape[0], channels, columns, p.width)
    cycles, width = g.groups * tiling.cycles, weights.panel_width(p, columns)
    points = math.prod(tiling.points)
    chunk = _chunk_size(p, channels, min(_MOST_CHANNELS, _KEPT // (points * width)))
    blocks = Blocks.cut(tiling.grid, max(1, _PASSING // (points * max(width, chunk))))
    panels = g.groups, ceil_div(channels, chunk), ceil_div(columns, width)
    wanted_parts = ceil_div(weights.tasks_for(cycles), math.prod(panels))
    parts = min(wanted_parts, ceil_div(math.prod(tiling.grid), _TILES_IN_A_PART))
    gradient = weights.WeightGradient(p, weights.gradient_output(p, x, y, g), blocks.count, parts)

    from_x, from_y = [m.inputs for m in tiling.matrices], [m.outputs for m in tiling.matrices]
    y_reach = Reach((0,) * g.rank, tiling.tile, tiling.tile)
    x_tiles = TransformedTiles(p, x, blocks, tiling.reach, from_x, channels, chunk)
    y_tiles = TransformedTiles(p, y, blocks, y_reach, from_y, columns, width)
    panel = _Panel(p, tiling, chunk, width)
    with p.tasks(gradient.parts, *panels, cycles=cycles) as (part, group, in_block, out_block):
        length = length_of(out_block, columns, width)
        for block, turn in gradient.blocks_of(part):
            corner = blocks.corner(block)
            x_tiles.load(corner, group, in_block)
            y_tiles.load(corner, group, out_block)
            shape = min(chunk, channels), blocks.windows(corner), length
            panel.planes.add_product(
                x_tiles.planes, y_tiles.planes, shape, is_first=turn < 1, transpose_left=True
            )
        panel.transform(in_block, out_block, to_points=False)
        for span in p.block(in_block, channels, chunk):
            for column, count in p.block(out_block, columns, width):
                gradient.store(part, panel.taps, span, (group * columns + column, count))
    gradient.add_parts()
