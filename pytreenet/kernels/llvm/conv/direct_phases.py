"""Which pixels a direct convolution reads and writes, as tables that stand for any rank or stride.

The input gradient of a strided convolution falls into *phases*: interleaved sets of pixels, each of
which receives from its own taps. Taking them one by one multiplies no inserted zeros. The forward
pass has a single phase.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytreenet.kernels.geometry import Geometry, Ints
from pytreenet.kernels.llvm.conv.windows import Blocks, Patch, Reach, dot, offsets_of, strides_of
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, ceil_div, larger, pick, smaller


class Tap(NamedTuple):
    """A tap's `number` in the kernel, and the `pixel` that the first window reads with it."""

    number: int
    pixel: Ints


@dataclass(frozen=True)
class Phase:
    """The result's pixels `first + spacing * window`, for a box of `windows`, and their taps."""

    first: Ints
    spacing: Ints
    windows: Ints
    taps: tuple[Tap, ...]


def phases_of(g: Geometry, backward: bool) -> list[Phase]:
    """The phases of the forward pass, or with `backward` of the input gradient."""
    lows = [low for low, _ in g.padding]
    taps = [
        Tap(number, tuple(offset - low for offset, low in zip(offsets, lows, strict=True)))
        for number, offsets in enumerate(g.offsets())
    ]
    if not backward:
        return [Phase((0,) * g.rank, (1,) * g.rank, g.out, tuple(taps))]
    # Output i reads input `stride * i + pixel`. With `pixel = stride * shift + first`, that means
    # that input `first + stride * window` receives from output `window - shift`.
    by_phase: dict[Ints, list[Tap]] = {}
    for tap in taps:
        shift = tuple(n // s for n, s in zip(tap.pixel, g.stride, strict=True))
        first = tuple(n % s for n, s in zip(tap.pixel, g.stride, strict=True))
        by_phase.setdefault(first, []).append(Tap(tap.number, tuple(-s for s in shift)))
    phases = []
    counts = [min(stride, size) for stride, size in zip(g.stride, g.size, strict=True)]
    for first in itertools.product(*map(range, counts)):
        axes = zip(g.size, first, g.stride, strict=True)
        windows = tuple(ceil_div(size - start, stride) for size, start, stride in axes)
        phases.append(Phase(first, g.stride, windows, tuple(by_phase.get(first, ()))))
    return phases


def reach_of(phases: Sequence[Phase], step: Ints) -> Reach:
    """The pixels that a window reads in any of its phases. Windows are `step` pixels apart."""
    pixels = [tap.pixel for phase in phases for tap in phase.taps] or [(0,) * len(step)]
    axes = list(zip(*pixels, strict=True))
    return Reach(tuple(map(min, axes)), step, tuple(max(axis) - min(axis) + 1 for axis in axes))


class Column:
    """A number for each phase. If they are all the same, the kernel gets it as a constant."""

    def __init__(self, p: Program, numbers: Sequence[int]) -> None:
        self._first = numbers[0]
        self._table = p.table(numbers) if len(set(numbers)) > 1 else None

    @classmethod
    def of_starts(cls, p: Program, lengths: Sequence[int]) -> "Column":
        """Where each phase's entries start, in a table that has so many of them for each."""
        return cls(p, [0, *itertools.accumulate(lengths[:-1])])

    def __getitem__(self, phase: Int) -> Int:
        return self._first if self._table is None else self._table.integer(phase)


class WindowTable:
    """Where each phase's windows in a block read the patch and write the result.

    The windows are taken in tiles of `rows`. If tiles divide every row of windows, the windows of a
    tile are a constant distance apart, and only the first window needs an entry.
    """

    def __init__(
        self,
        p: Program,
        phases: Sequence[Phase],
        blocks: Blocks,
        patch: Patch,
        result: Buffer,
        rows: int,
    ) -> None:
        self._blocks, self._patch, self._rows = blocks, patch, rows
        self._is_aligned = divides_rows(rows, phases)
        pixel_strides = strides_of(result.shape)[:-1]
        spaced = zip(pixel_strides, (1, *phases[0].spacing), strict=True)
        self.result_strides = tuple(stride * spacing for stride, spacing in spaced)

        grids = [(blocks.grid[0], *phase.windows) for phase in phases]
        every = rows if self._is_aligned else 1
        reads: list[int] = []
        writes: list[int] = []
        starts: list[int] = []
        for phase, grid in zip(phases, grids, strict=True):
            shape = (*blocks.shape[: blocks.axis + 1], *grid[blocks.axis + 1 :])
            first = dot(phase.first, pixel_strides[1:])
            starts.append(len(reads))
            reads += patch.window_offsets(shape)[::every]
            writes += [first + offset for offset in offsets_of(shape, self.result_strides)[::every]]
        self._reads, self._writes, self._starts = p.table(reads), p.table(writes), Column(p, starts)
        self._grid = [Column(p, sizes) for sizes in zip(*grids, strict=True)]

    def count(self, phase: Int, corner: Sequence[Int]) -> Int:
        """How many windows a phase has in the block at this corner."""
        axis, grid = self._blocks.axis, [sizes[phase] for sizes in self._grid]
        count = larger(0, smaller(self._blocks.length, grid[axis] - corner[axis]))
        for index, size in zip(corner[:axis], grid, strict=False):
            count = pick(index < size, count, 0)
        for size in grid[axis + 1 :]:
            count = count * size
        return count

    def tile(self, phase: Int, window: Int, count: Int) -> tuple[list[Int], list[Int]]:
        """For each row of the tile that starts at `window`, its offsets in the patch and result."""
        start, rows = self._starts[phase], range(self._rows)
        if self._is_aligned:
            entry = start + window // self._rows
            read, write = self._reads.integer(entry), self._writes.integer(entry)
            return (
                [read + row * self._patch.window_strides[-1] for row in rows],
                [write + row * self.result_strides[-1] for row in rows],
            )
        # Rows past the end repeat the last window, and store the same values again.
        entries = [start + smaller(window + row, count - 1) for row in rows]
        return [*map(self._reads.integer, entries)], [*map(self._writes.integer, entries)]


def divides_rows(length: int, phases: Sequence[Phase]) -> bool:
    """Whether tiles of this length fill each row of windows exactly."""
    return all(phase.windows[-1] % length == 0 for phase in phases)
