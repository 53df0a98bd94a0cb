"""The weight gradient of a direct convolution: `dw[step, out] = sum(patch[...] * y[window, out])`.

The sum is over the windows. A task takes one panel of the gradient through some of the blocks.
"""

import math

from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm.conv import weights
from pytreenet.kernels.llvm.conv.direct_phases import Phase, phases_of, reach_of
from pytreenet.kernels.llvm.conv.direct_products import AlongColumns
from pytreenet.kernels.llvm.conv.windows import (
    Blocks,
    Patch,
    Places,
    blocks_in_cache,
    chunk_size,
    length_of,
)
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, tile_shape
from pytreenet.kernels.llvm.values import Int, ceil_div, even_size, ravel, round_up

_SUMS = 36_864  # A panel of this many sums stays in the second-level cache.
_MOST_CHANNELS = 256  # A panel has at most this many input channels.
_BLOCK_OF_Y = 8_192  # A block with this many values of y stays in the first-level cache.
_MOST_WINDOWS = 256  # A block has at most this many windows.
_MOST_ROWS = 10  # Each row of a tile needs a register for its address.
_WINDOWS_IN_A_PART = 256  # With fewer windows, a part would not repay adding up the parts.


class _Panel:
    """The running sums for `chunk` inputs and a panel's share of the `outputs`."""

    def __init__(
        self, p: Program, phase: Phase, blocks: Blocks, patch: Patch, chunk: int, outputs: int
    ) -> None:
        most_rows, self._tile_width = tile_shape(p, outputs)
        self._is_whole, width = outputs % self._tile_width == 0, weights.panel_width(p, outputs)
        self._p, self._steps = p, chunk * len(phase.taps)
        self._rows = even_size(self._steps, min(most_rows, _MOST_ROWS))
        # A tile's rows are neighbouring channels under one tap, so that they share a cache line.
        # The rows that fill up the last tile are summed into a spare row of the panel.
        steps = [(tap, channel) for tap in phase.taps for channel in range(chunk)]
        spare = round_up(len(steps), self._rows) - len(steps)
        reads = [patch.offset_of(tap.pixel) + channel for tap, channel in steps]
        writes = [(channel * len(phase.taps) + tap.number) * width for tap, channel in steps]
        self._reads = p.table(reads + [0] * spare)
        self._writes = p.table(writes + [len(steps) * width] * spare)
        self._windows = p.table(patch.window_offsets(blocks.shape))
        self._y = p.private(blocks.size, self._tile_width)
        self.sums = p.private(len(steps) + 1, width)

    def add(self, patch: Buffer, y: Buffer, windows: Int, columns: Int) -> None:
        """Add a block's products, for so many columns of y."""
        p, width = self._p, self._tile_width
        with p.loop(columns, step=width) as column:
            with p.loop(windows) as window:
                row = y.at(window * y.shape[-1] + column)
                for at in range(0, width, p.width):
                    lanes = None if self._is_whole else columns - column - at
                    self._y.store(window * width + at, row.load(at, lanes))
            with p.loop(self._steps, step=self._rows) as step:
                self._add_tile(patch, windows, step, column)

    def _add_tile(self, patch: Buffer, windows: Int, step: Int, column: Int) -> None:
        """The block is summed from zero, which keeps the error of a long sum small."""
        p, rows = self._p, range(self._rows)
        left = Places(patch, [self._reads.integer(step + row) for row in rows])
        tile = Tile(p, self._rows, self._tile_width)
        with p.loop(windows) as window:
            right = self._y.at(window * self._tile_width)
            tile.add_product(left.reader(self._windows.integer(window)), right)
        for row in rows:
            running = self.sums.at(self._writes.integer(step + row) + column)
            for at, _, value in tile.row(row):
                running.store(at, running.load(at) + value)


def correlate(p: Program, result: Buffer, x: Buffer, y: Buffer, g: Geometry) -> None:
    """Add phases that write the gradient of the weights, in PyTorch's layout."""
    inputs, outputs, grid = x.shape[-1] // g.groups, y.shape[-1] // g.groups, y.shape[:-1]
    (phase,) = phases_of(g, backward=False)
    reach = reach_of([phase], g.stride)
    width, (_, tile_width) = weights.panel_width(p, outputs), tile_shape(p, outputs)
    chunk = chunk_size(p, inputs, min(_MOST_CHANNELS, _SUMS // (g.taps * width)))
    blocks = blocks_in_cache(grid, reach, chunk, min(_MOST_WINDOWS, _BLOCK_OF_Y // tile_width))
    # A short last chunk is multiplied as a whole chunk, so reading x in place would pass its end.
    patch = Patch(p, x, blocks, reach, chunk, may_alias=inputs % chunk == 0)
    panel = _Panel(p, phase, blocks, patch, chunk, outputs)

    cycles = g.groups * math.prod(grid) * AlongColumns.cycles(p.width, g.taps, inputs, outputs)
    panels = g.groups, ceil_div(inputs, chunk), ceil_div(outputs, width)
    wanted_parts = ceil_div(weights.tasks_for(cycles), math.prod(panels))
    parts = min(wanted_parts, ceil_div(math.prod(grid), _WINDOWS_IN_A_PART))
    gradient = weights.WeightGradient(p, result, blocks.count, parts)

    with p.tasks(gradient.parts, *panels, cycles=cycles) as (part, group, in_block, out_block):
        panel.sums.fill(0, panel.sums.size)
        channel = group * inputs + in_block * chunk
        for block, _ in gradient.blocks_of(part):
            corner = blocks.corner(block)
            windows = blocks.windows(corner)
            for _, count in p.block(in_block, inputs, chunk):
                patch.load(corner, channel, count)
            first = y.at(ravel(corner, grid) * y.shape[-1] + group * outputs + out_block * width)
            length = length_of(out_block, outputs, width)
            panel.add(patch.place(corner, channel), first, windows, length)
        for channels in p.block(in_block, inputs, chunk):
            for column, columns in p.block(out_block, outputs, width):
                gradient.store(part, panel.sums, channels, (group * outputs + column, columns))
    gradient.add_parts()
