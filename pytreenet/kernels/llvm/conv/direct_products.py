"""The innermost loops of a direct convolution: a tile of windows times a panel of weights.

*Channels* are what is summed over, a *chunk* at a time, and *columns* are the result's channels.
Vectors usually lie along the columns. Where those are too few, they lie along the channels.
"""

import abc
from collections.abc import Sequence

from pytreenet.kernels.llvm.conv import weights
from pytreenet.kernels.llvm.conv.direct_phases import Column, Phase
from pytreenet.kernels.llvm.conv.weights import Span
from pytreenet.kernels.llvm.conv.windows import Patch, Places, chunk_size, vectors_of
from pytreenet.kernels.llvm.functions import sum_of_lanes
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, tile_shape
from pytreenet.kernels.llvm.values import Int, ceil_div, round_up, smaller

_PANEL = 18_432  # A panel of this many weights stays in the second-level cache.
_CYCLES_FOR_A_RESULT = 8  # It takes this long to find a result's place and store the result.


class Product(abc.ABC):
    """One way to multiply. A tile has at most `rows` windows, and a panel `width` columns."""

    rows: int
    width: int
    chunk: int

    def __init__(self, p: Program, taps: int, channels: int, columns: int) -> None:
        self._p, self._taps, self._channels, self._columns = p, taps, channels, columns

    @staticmethod
    @abc.abstractmethod
    def cycles(lanes: int, taps: int, channels: int, columns: int) -> float:
        """A rough time for one window."""

    @abc.abstractmethod
    def list_steps(self, phases: Sequence[Phase], patch: Patch) -> None:
        """Make the tables that `multiply` goes through."""

    @abc.abstractmethod
    def pack(self, group: Buffer, channels: Span, columns: Span, backward: bool) -> None:
        """Fill the panel from one group's weights."""

    @abc.abstractmethod
    def multiply(
        self, phase: Int, chunk: Int, windows: Places, results: Places, columns: int
    ) -> None:
        """Add one chunk's products to the results of a tile. The first chunk overwrites them."""


class AlongColumns(Product):
    """A plain matrix product. Each of its *steps* is a channel and a tap."""

    def __init__(self, p: Program, taps: int, channels: int, columns: int) -> None:
        super().__init__(p, taps, channels, columns)
        self.rows, self.width = tile_shape(p, columns)
        self.chunk = chunk_size(p, channels, _PANEL // (taps * self.width))
        self._panel = p.private(self.chunk, taps, self.width)

    @staticmethod
    def cycles(lanes: int, taps: int, channels: int, columns: int) -> float:
        return ceil_div(columns, lanes) * (channels * taps / 2 + _CYCLES_FOR_A_RESULT)

    def list_steps(self, phases: Sequence[Phase], patch: Patch) -> None:
        p = self._p
        reads: list[int] = []
        panel_rows: list[int] = []
        for phase in phases:
            offsets = [patch.offset_of(tap.pixel) for tap in phase.taps]
            for channel in range(self.chunk):
                reads += [channel + offset for offset in offsets]
                panel_rows += [channel * self._taps + tap.number for tap in phase.taps]
        self._reads = p.table(reads)
        is_in_order = panel_rows == list(range(len(panel_rows)))
        self._weights = None if is_in_order else p.table([row * self.width for row in panel_rows])
        self._tap_counts = Column(p, [len(phase.taps) for phase in phases])
        self._starts = Column.of_starts(p, [self.chunk * len(phase.taps) for phase in phases])

    def pack(self, group: Buffer, channels: Span, columns: Span, backward: bool) -> None:
        weights.pack(self._p, self._panel, group, channels, columns, backward)

    def multiply(
        self, phase: Int, chunk: Int, windows: Places, results: Places, columns: int
    ) -> None:
        p = self._p
        channels: Int = self.chunk
        if self._channels % self.chunk:
            channels = smaller(self.chunk, self._channels - chunk * self.chunk)
        tile = Tile(p, len(windows), columns)
        if self._channels > self.chunk:
            with p.when(chunk > 0):
                tile.load(results.at)
        first = self._starts[phase]
        with p.loop(first + self._tap_counts[phase] * channels, first) as step:
            row = self._weights.integer(step) if self._weights else step * self.width
            tile.add_product(windows.reader(self._reads.integer(step)), self._panel.at(row))
        tile.store(results.at)


class AlongChannels(Product):
    """Dot products, for a result with few channels, such as an image. They all fit one panel."""

    _MOST_ROWS = 8  # Each row needs a register for its address.
    _CYCLES_TO_ADD_LANES = 5

    def __init__(self, p: Program, taps: int, channels: int, columns: int) -> None:
        super().__init__(p, taps, channels, columns)
        # Besides the sums, registers hold a vector of each column and one of the patch.
        self.rows = min(self._MOST_ROWS, (p.registers - columns - 1) // columns)
        self.width = columns
        self.chunk = chunk_size(p, channels, max(p.width, _PANEL // (taps * columns)))
        self._length = round_up(self.chunk, p.width)
        self._panel = p.private(columns, taps, self._length)

    @staticmethod
    def cycles(lanes: int, taps: int, channels: int, columns: int) -> float:
        products = taps * ceil_div(channels, lanes) * (columns + 1) / 2
        return products + columns * AlongChannels._CYCLES_TO_ADD_LANES + _CYCLES_FOR_A_RESULT

    def list_steps(self, phases: Sequence[Phase], patch: Patch) -> None:
        p, taps = self._p, [tap for phase in phases for tap in phase.taps]
        self._reads = p.table([patch.offset_of(tap.pixel) for tap in taps])
        self._weights = p.table([tap.number * self._length for tap in taps])
        counts = [len(phase.taps) for phase in phases]
        self._tap_counts, self._starts = Column(p, counts), Column.of_starts(p, counts)

    def pack(self, group: Buffer, channels: Span, columns: Span, backward: bool) -> None:
        """The opposite map would make the same panel, for vectors along its columns."""
        weights.pack(self._p, self._panel, group, columns, channels, not backward)

    def multiply(
        self, phase: Int, chunk: Int, windows: Places, results: Places, columns: int
    ) -> None:
        p, rows = self._p, range(len(windows))
        sums = [[p.variable() for _ in range(columns)] for _ in rows]
        if self._channels > self.chunk:
            with p.when(chunk > 0):
                for row in rows:
                    for column, running in enumerate(sums[row]):
                        running.value = results.at(row).load(column, 1)
        first, column_stride = self._starts[phase], self._taps * self._length
        for _, channels in p.block(chunk, self._channels, self.chunk):
            with p.loop(first + self._tap_counts[phase], first) as tap:
                pixel, panel = self._reads.integer(tap), self._panel.at(self._weights.integer(tap))
                for at, lanes in vectors_of(p, channels):
                    factors = [panel.load(at + c * column_stride, lanes) for c in range(columns)]
                    for row in rows:
                        values = windows.at(row).load(pixel + at, lanes)
                        for running, factor in zip(sums[row], factors, strict=True):
                            running.value = values.intrinsic("fma", factor, running.value)
        for row in rows:
            for column, running in enumerate(sums[row]):
                results.at(row).store(column, sum_of_lanes(running.value), 1)


def best_product(lanes: int, taps: int, channels: int, columns: int) -> type[Product]:
    """The way to multiply that takes fewer cycles."""
    if columns > lanes // 2:  # `AlongChannels` has too few registers for so many columns.
        return AlongColumns
    ways: list[type[Product]] = [AlongColumns, AlongChannels]
    return min(ways, key=lambda way: way.cycles(lanes, taps, channels, columns))
