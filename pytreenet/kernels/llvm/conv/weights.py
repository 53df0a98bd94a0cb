"""Move a convolution's weights between PyTorch's layout and the panels that products read.

PyTorch's layout is `(out, in / groups, taps)`. A *panel* is `(channels, taps, columns)`, where
the products sum over the channels and taps, and their vectors lie along the columns. A task makes
the panels that it needs in its own cache, which is faster than fetching them from a shared cache.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm.conv.windows import vectors_of
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import tile_shape, transpose
from pytreenet.kernels.llvm.values import Int, ceil_div, even_size

Span = tuple[Int, int]  # A span is a start and a length.

COLUMNS = 64  # A wide panel has this many columns, which share the cost of a block's input.
_CYCLES_IN_A_TASK = 50_000  # Handing out smaller tasks would cost more than it saves.
_ENOUGH_TASKS = 8


def tasks_for(cycles: float) -> int:
    """How many tasks so much work should be cut into. The answer is 1 or an even number."""
    return max(1, min(_ENOUGH_TASKS, int(cycles // (2 * _CYCLES_IN_A_TASK)) * 2))


def panel_width(p: Program, columns: int) -> int:
    """The columns of a wide panel, for a result with so many. They fill whole tiles."""
    _, width = tile_shape(p, columns)
    return even_size(ceil_div(columns, width), COLUMNS // width) * width


def with_flat_taps(w: Buffer) -> Buffer:
    """`(out, in, *kernel)` as `(out, in, taps)`. A reshape outside would make XLA copy it."""
    return replace(w, shape=(*w.shape[:2], math.prod(w.shape[2:])))


def gradient_output(p: Program, x: Buffer, y: Buffer, g: Geometry) -> Buffer:
    """The kernel's next result, for the gradient of the weights between x and y."""
    return with_flat_taps(p.output((y.shape[-1], x.shape[-1] // g.groups, *g.kernel)))


def pack(
    p: Program,
    panel: Buffer,
    group: Buffer,
    channels: Span,
    columns: Span,
    backward: bool,
) -> None:
    """Fill a panel from one `group`'s weights. Its columns are outputs, or inputs if `backward`."""
    _, inputs, taps = group.shape
    width = panel.shape[-1]
    if not backward:
        source = group.at((columns[0] * inputs + channels[0]) * taps)
        transpose(p, panel, width, source, inputs * taps, (columns[1], channels[1] * taps), True)
        return
    with p.loop(channels[1]) as channel:
        source = group.at(((channels[0] + channel) * inputs + columns[0]) * taps)
        target = panel.at(channel * (taps * width))
        if taps > 1:
            transpose(p, target, width, source, taps, (columns[1], taps), padded=True)
        else:
            for at, count in vectors_of(p, columns[1]):
                target.store(at, source.load(at, count))


class WeightGradient:
    """A weight gradient whose sum over `blocks` blocks of windows is split into `parts`.

    A task computes a panel of one part. A last phase adds up the parts, always in the same order.
    """

    def __init__(self, p: Program, result: Buffer, blocks: int, parts: int) -> None:
        self._p, self._blocks = p, blocks
        self._blocks_in_part = even_size(blocks, ceil_div(blocks, parts))
        self.parts = ceil_div(blocks, self._blocks_in_part)
        self._result = result
        self._partial = p.shared(self.parts, *result.shape) if self.parts > 1 else self._result

    def blocks_of(self, part: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over a part's blocks, as `(number of the block, number within the part)`."""
        first = part * self._blocks_in_part
        with self._p.loop(self._blocks_in_part) as turn, self._p.when(first + turn < self._blocks):
            yield first + turn, turn

    def store(self, part: Int, panel: Buffer, inputs: Span, outputs: Span) -> None:
        """Write a panel to its place. `outputs` counts through all groups."""
        _, all_inputs, taps = self._result.shape
        corner = part * self._result.size + (outputs[0] * all_inputs + inputs[0]) * taps
        shape = inputs[1] * taps, outputs[1]
        target = self._partial.at(corner)
        transpose(self._p, target, all_inputs * taps, panel, panel.shape[-1], shape)

    def add_parts(self) -> None:
        if self.parts == 1:
            return
        p, size = self._p, self._result.size
        piece = 256 * p.width
        with p.tasks(math.ceil(size / piece), cycles=4 * self._partial.size / p.width) as (task,):
            for first, length in p.block(task, size, piece):
                for at, count in p.blocks(length, p.width):
                    running = p.variable()
                    with p.loop(self.parts) as part:
                        running.value += self._partial.load(part * size + first + at, count)
                    self._result.store(first + at, running.value, count)
