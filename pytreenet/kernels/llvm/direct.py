"""The compiled form of `patches`: a matrix product over windows that are never laid out as rows.

`y[window, out] = sum(patch[window's offset + step's offset] * panel[step, out])`, where a step is
a channel and a tap. Two tables of offsets stand for any rank, stride and dilation. The input
gradient is the same sum over y, taken once for each *phase* of the stride with that phase's taps,
so that it multiplies no inserted zeros. In the weight gradient, windows and steps change places.

It is direct arithmetic. It wins wherever the result's channels fill a fair part of a vector.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array

from pytreenet.kernels.geometry import Geometry, Ints
from pytreenet.kernels.llvm import weights
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.llvm.tiles import Tile, tile_shape
from pytreenet.kernels.llvm.values import (
    Int,
    ceil_div,
    even_size,
    larger,
    pick,
    ravel,
    round_up,
    smaller,
    unravel,
)
from pytreenet.kernels.llvm.windows import (
    Blocks,
    Patch,
    Reach,
    dot,
    offsets_of,
    strides_of,
    vectors_of,
)
from pytreenet.kernels.problem import Problem

_PANEL = 18_432  # values in a panel of weights
_PATCH = 65_536  # values in a patch
_WINDOWS = 512  # windows in a block, over which packing a panel is spread
_SUMMED_WINDOWS = 128  # windows in a block of the weight gradient
_SUMS = 36_864  # values in a panel of the weight gradient
_MOST_SPAN = 100_000  # pixels under one window, which a patch must hold


def applies(role: str, problem: Problem) -> bool:
    g = problem.geometry
    return math.prod(g.span) <= _MOST_SPAN and math.prod(g.stride) <= _MOST_SPAN


def wins(role: str, problem: Problem) -> bool:
    return True


def forward(x: Array, w: Array, g: Geometry, target: Target) -> Array:
    flat = _flattened(g, len(x))
    source = x.reshape(-1, *flat.size, x.shape[-1])
    (y,) = launch(_convolve, target, source, weights.as_stored(w), g=flat, backward=False)
    return y.reshape(len(x), *g.out, -1)  # type: ignore[no-any-return]


def input_grad(y: Array, w: Array, g: Geometry, target: Target) -> Array:
    flat = _flattened(g, len(y))
    source = y.reshape(-1, *flat.out, y.shape[-1])
    (x,) = launch(_convolve, target, source, weights.as_stored(w), g=flat, backward=True)
    return x.reshape(len(y), *g.size, -1)  # type: ignore[no-any-return]


def weight_grad(x: Array, y: Array, g: Geometry, target: Target) -> Array:
    flat = _flattened(g, len(x))
    x, y = x.reshape(-1, *flat.size, x.shape[-1]), y.reshape(-1, *flat.out, y.shape[-1])
    return weights.from_stored(launch(_correlate, target, x, y, g=flat)[0], g.kernel)


def _flattened(g: Geometry, batch: int) -> Geometry:
    """A pointwise convolution sees the whole batch as one row of pixels."""
    if g.taps > 1 or max(g.stride) > 1 or any(edges != (0, 0) for edges in g.padding):
        return g
    return Geometry((batch * math.prod(g.size),), (1,), (1,), ((0, 0),), (1,), g.groups)


@dataclass(frozen=True)
class _Phase:
    """The result's pixels `first + spacing * window`, for a box of `windows`, and their taps.

    Each tap is its number in the kernel, and the source pixel that window 0 reads with it.
    """

    first: Ints
    windows: Ints
    taps: tuple[tuple[int, Ints], ...]


def _phases(g: Geometry, backward: bool) -> list[_Phase]:
    lows = [low for low, _ in g.padding]
    reads = [tuple(o - low for o, low in zip(each, lows, strict=True)) for each in g.offsets()]
    if not backward:
        return [_Phase((0,) * g.rank, g.out, tuple(enumerate(reads)))]
    # Output i reads input `stride * i + read`. With `read = stride * shift + first`, that means
    # that input `first + stride * window` receives from output `window - shift`.
    taps: dict[Ints, list[tuple[int, Ints]]] = {}
    for number, read in enumerate(reads):
        shift, first = zip(*map(divmod, read, g.stride), strict=True)
        taps.setdefault(first, []).append((number, tuple(-s for s in shift)))
    phases = []
    for first in itertools.product(*map(range, map(min, g.stride, g.size))):
        axes = zip(g.size, first, g.stride, strict=True)
        windows = tuple(ceil_div(n - start, stride) for n, start, stride in axes)
        phases.append(_Phase(first, windows, tuple(taps.get(first, ()))))
    return phases


def _reach(phases: Sequence[_Phase], step: Ints) -> Reach:
    reads = [read for phase in phases for _, read in phase.taps] or [(0,) * len(step)]
    axes = list(zip(*reads, strict=True))
    return Reach(tuple(map(min, axes)), step, tuple(max(axis) - min(axis) + 1 for axis in axes))


def _tap_offset(read: Ints, reach: Reach, patch: Patch) -> int:
    axes = zip(read, reach.origin, patch.strides[1:], strict=True)
    return sum((pixel - origin) * stride for pixel, origin, stride in axes)


def _chunk(p: Program, channels: int, most: int) -> int:
    """How many channels to take at a time: all, or an even share in whole vectors if it can be."""
    if channels <= most or most < p.width:
        return even_size(channels, most)
    return even_size(ceil_div(channels, p.width), most // p.width) * p.width


def _blocks(grid: Ints, reach: Reach, chunk: int, most: int, multiple: int = 1) -> Blocks:
    """Blocks of `most` windows, or of fewer if their patch would not stay in the cache."""
    while True:
        blocks = Blocks.cut(grid, most, multiple)
        if most <= 96 or math.prod(reach.extent(blocks.shape)) * chunk <= _PATCH:
            return blocks
        most = most * 3 // 4


class _Convolution:
    """The plan and the tables of `_convolve`. A task computes some panels for one block."""

    def __init__(self, p: Program, source: Buffer, w: Buffer, g: Geometry, backward: bool) -> None:
        self.p = p
        self.channels, self.columns = w.shape[1], w.shape[0] // g.groups
        size, step, self.spacing = g.out, g.stride, (1,) * g.rank
        if backward:
            self.channels, self.columns = self.columns, self.channels
            size, step, self.spacing = g.size, self.spacing, step
        self.result = p.output((source.shape[0], *size, self.columns * g.groups))
        self.phases = _phases(g, backward)
        self.reach = _reach(self.phases, step)

        self.rows, self.width = tile_shape(p, self.columns)
        # If tiles divide the rows of the result, a tile's windows are at constant distances.
        lengths = {phase.windows[-1] for phase in self.phases}
        heights = range(self.rows, max(6, self.rows * 3 // 5) - 1, -1)
        dividing = [rows for rows in heights if all(length % rows == 0 for length in lengths)]
        self.rows, self.is_aligned = max(dividing, default=self.rows), bool(dividing)

        grid = (source.shape[0], *self.phases[0].windows)
        self.chunk = _chunk(p, self.channels, _PANEL // (g.taps * self.width))
        self.panel = p.private(self.chunk, g.taps, self.width)
        vectors = ceil_div(self.columns, p.width) * g.groups
        self.cycles = math.prod(grid) * vectors * (self.channels * g.taps / 2 + 8)
        self.panels = ceil_div(self.columns, self.width)
        self.blocks, self.panels_in_task = self._divide(grid, g.groups)
        self.patch = Patch(p, source, self.blocks, self.reach, self.chunk, may_alias=True)
        self._make_tables(g.taps)

    def _divide(self, grid: Ints, groups: int) -> tuple[Blocks, int]:
        """Large tasks repeat the least work, so they are halved only until there are enough."""
        most, together = _WINDOWS, even_size(self.panels, 256 // self.width)
        while True:
            blocks = _blocks(grid, self.reach, self.chunk, most, self.rows)
            tasks = groups * blocks.count * ceil_div(self.panels, together)
            if tasks >= weights.tasks_for(self.cycles):
                return blocks, together
            if together > 1:
                together = ceil_div(together, 2)
            elif blocks.size >= 2 * _SUMMED_WINDOWS or (tasks % 2 and blocks.size > 4 * self.rows):
                most = ceil_div(min(most, blocks.size), 2)
            else:
                return blocks, together

    def _make_tables(self, taps: int) -> None:
        """List each phase's windows within a block, and its steps within a chunk."""
        p, axis = self.p, self.blocks.axis
        pixel_strides = strides_of(self.result.shape)[:-1]
        spaced = zip(pixel_strides, (1, *self.spacing), strict=True)
        self.result_strides = tuple(stride * spacing for stride, spacing in spaced)
        every = self.rows if self.is_aligned else 1
        reads: list[int] = []
        writes: list[int] = []
        steps: list[int] = []
        panel_rows: list[int] = []
        facts: list[list[int]] = []
        for phase in self.phases:
            grid = (self.blocks.grid[0], *phase.windows)
            shape = (*self.blocks.shape[: axis + 1], *grid[axis + 1 :])
            facts.append([len(reads), len(steps), len(phase.taps), *grid])
            first = sum(
                i * stride for i, stride in zip(phase.first, pixel_strides[1:], strict=True)
            )
            reads += self.patch.window_offsets(shape)[::every]
            writes += [first + offset for offset in offsets_of(shape, self.result_strides)[::every]]
            offsets = [_tap_offset(read, self.reach, self.patch) for _, read in phase.taps]
            for channel in range(self.chunk):
                steps += [channel + offset for offset in offsets]
                panel_rows += [(channel * taps + number) * self.width for number, _ in phase.taps]
        self._reads, self._writes, self._steps = p.table(reads), p.table(writes), p.table(steps)
        is_in_order = panel_rows == list(range(0, len(steps) * self.width, self.width))
        self._panel_rows = None if is_in_order else p.table(panel_rows)
        self._facts = list(zip(*facts, strict=True))

    def _facts_of(self, phase: Int) -> list[Int]:
        """A phase's place in the tables, its number of taps and its grid. Most are constants."""
        return [
            column[0] if len(set(column)) == 1 else self.p.table(column).integer(phase)
            for column in self._facts
        ]

    def _windows(self, corner: Sequence[Int], grid: Sequence[Int]) -> Int:
        """How many of a block's windows lie within a phase's grid."""
        axis = self.blocks.axis
        count = larger(0, smaller(self.blocks.length, grid[axis] - corner[axis]))
        for index, size in zip(corner[:axis], grid, strict=False):
            count = pick(index < size, count, 0)
        for size in grid[axis + 1 :]:
            count = count * size
        return count

    def _tile_rows(self, entry: Int, window: Int, windows: Int) -> tuple[list[Int], list[Int]]:
        """For each row of the tile at `window`, its offset in the patch and in the result."""
        if self.is_aligned:
            entry = entry + window // self.rows
            read, write = self._reads.integer(entry), self._writes.integer(entry)
            return (
                [read + row * self.patch.window_strides[-1] for row in range(self.rows)],
                [write + row * self.result_strides[-1] for row in range(self.rows)],
            )
        # Rows past the end repeat the last window, and store the same values again.
        entries = [entry + smaller(window + row, windows - 1) for row in range(self.rows)]
        return [*map(self._reads.integer, entries)], [*map(self._writes.integer, entries)]

    def multiply(
        self, corner: Sequence[Int], patch: Buffer, result: Buffer, chunk: Int, columns: int
    ) -> None:
        """Add the product of the patch and the panel to the result, which chunk 0 overwrites."""
        p = self.p
        channels = self.chunk
        if self.channels % self.chunk:
            channels = smaller(self.chunk, self.channels - chunk * self.chunk)  # type: ignore[assignment]
        with p.loop(len(self.phases)) as phase:
            entry, first_step, taps, *grid = self._facts_of(phase)
            windows = self._windows(corner, grid)
            with p.loop(windows, step=self.rows) as window:
                reads, writes = self._tile_rows(entry, window, windows)
                rows, places = Rows(patch, reads), Rows(result, writes)
                tile = Tile(p, self.rows, columns)
                if self.channels > self.chunk:
                    with p.when(chunk > 0):
                        tile.load(places.at)
                with p.loop(first_step + taps * channels, first_step) as step:
                    row = self._panel_rows.integer(step) if self._panel_rows else step * self.width
                    tile.add_product(rows.reader(self._steps.integer(step)), self.panel.at(row))
                tile.store(places.at)


class Rows:
    """Places in a buffer, one for each row of a tile. Rows a constant apart share a register."""

    def __init__(self, buffer: Buffer, offsets: Sequence[Int]) -> None:
        bases: dict[str, Buffer] = {}
        self._places: list[tuple[Buffer, int]] = []
        for offset in offsets:
            if isinstance(offset, int):
                self._places.append((buffer, offset))
                continue
            if offset.name not in bases:
                bases[offset.name] = buffer.at(offset - offset.constant)
            self._places.append((bases[offset.name], offset.constant))

    def at(self, row: int) -> Buffer:
        base, constant = self._places[row]
        return base.at(constant)

    def reader(self, offset: Int):
        """A function that broadcasts the element at `offset` in a row."""
        return lambda row: self._places[row][0].broadcast(offset + self._places[row][1])


def _convolve(p: Program, source: Buffer, w: Buffer, *, g: Geometry, backward: bool) -> None:
    """The forward pass of x, or with `backward` the input gradient of y."""
    plan = _Convolution(p, source, w, g, backward)
    counts = plan.blocks.count, g.groups, ceil_div(plan.panels, plan.panels_in_task)
    with p.tasks(*counts, cycles=plan.cycles) as (block, group, part):
        corner = plan.blocks.corner(block)
        group_weights = w.at(group * (w.size // g.groups))
        result = plan.result.at(dot(corner, plan.result_strides) + group * plan.columns)
        first_panel = part * plan.panels_in_task
        with p.loop(ceil_div(plan.channels, plan.chunk)) as chunk:
            channel = group * plan.channels + chunk * plan.chunk
            for _, channels in p.block(chunk, plan.channels, plan.chunk):
                plan.patch.load(corner, channel, channels)
            patch = plan.patch.place(corner, channel)
            with p.loop(plan.panels_in_task) as turn, p.when(first_panel + turn < plan.panels):
                for columns in p.block(first_panel + turn, plan.columns, plan.width):
                    for span in p.block(chunk, plan.channels, plan.chunk):
                        weights.pack(p, plan.panel, group_weights, span, columns, backward)
                    plan.multiply(corner, patch, result.at(columns[0]), chunk, columns[1])


def _correlate(p: Program, x: Buffer, y: Buffer, *, g: Geometry) -> None:
    """The weight gradient. A task sums one panel over some of the blocks."""
    inputs, outputs, grid = x.shape[-1] // g.groups, y.shape[-1] // g.groups, y.shape[:-1]
    (phase,) = _phases(g, backward=False)
    reach = _reach([phase], g.stride)
    most_rows, width = tile_shape(p, outputs)
    chunk = _chunk(p, inputs, min(256, _SUMS // (g.taps * width)))
    rows = even_size(chunk * g.taps, min(most_rows, 10))  # each needs a register for its address
    blocks = _blocks(grid, reach, chunk, _SUMMED_WINDOWS * 64 // max(width, 32))
    patch = Patch(p, x, blocks, reach, chunk, may_alias=inputs % chunk == 0)

    cycles = math.prod(grid) * g.groups * ceil_div(outputs, p.width) * (inputs * g.taps / 2 + 8)
    panels = g.groups, ceil_div(inputs, chunk), ceil_div(outputs, width)
    parts = min(
        ceil_div(weights.tasks_for(cycles), math.prod(panels)), ceil_div(math.prod(grid), 256)
    )
    gradient = weights.WeightGradient(p, (y.shape[-1], inputs, g.taps), blocks.count, parts)

    # A tile's rows are neighbouring channels under one tap, so that they share a cache line. The
    # rows that fill up the last tile are summed into a spare row of the panel.
    steps = [(tap, channel) for tap in phase.taps for channel in range(chunk)]
    spare = round_up(len(steps), rows) - len(steps)
    reads = [_tap_offset(read, reach, patch) + channel for (_, read), channel in steps]
    writes = [(channel * g.taps + number) * width for (number, _), channel in steps]
    read_table = p.table(reads + [0] * spare)
    write_table = p.table(writes + [len(steps) * width] * spare)
    window_table = p.table(patch.window_offsets(blocks.shape))
    sums, packed = p.private(len(steps) + 1, width), p.private(blocks.size, width)

    with p.tasks(gradient.parts, *panels, cycles=cycles) as (part, group, in_block, out_block):
        sums.fill(0, sums.size)
        channel = group * inputs + in_block * chunk
        for block, _ in gradient.blocks_of(part):
            corner = blocks.corner(block)
            windows = blocks.windows(corner)
            for _, channels in p.block(in_block, inputs, chunk):
                patch.load(corner, channel, channels)
            source = y.at(ravel(corner, grid) * y.shape[-1] + group * outputs)
            for column, columns in p.block(out_block, outputs, width):
                with p.loop(windows) as window:
                    for at, count in vectors_of(p, columns):
                        value = source.load(window * y.shape[-1] + column + at, count)
                        packed.store(window * width + at, value)
            place = patch.place(corner, channel)
            with p.loop(len(steps), step=rows) as step:
                left = Rows(place, [read_table.integer(step + row) for row in range(rows)])
                tile = Tile(p, rows, width)
                with p.loop(windows) as window:
                    tile.add_product(
                        left.reader(window_table.integer(window)), packed.at(window * width)
                    )
                # Each block is summed from zero, which keeps the error of a long sum small.
                for row in range(rows):
                    running = sums.at(write_table.integer(step + row))
                    for at, _, value in tile.row(row):
                        running.store(at, running.load(at) + value)
        for span in p.block(in_block, inputs, chunk):
            for column, columns in p.block(out_block, outputs, width):
                gradient.store(part, sums, span, (group * outputs + column, columns))
    gradient.add_parts()
