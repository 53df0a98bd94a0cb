"""How a depthwise convolution is cut up, so that its innermost loop has only one case to handle.

Along each axis, the results fall into interleaved *phases*. Within a phase the map is a plain
correlation without dilation. For a kernel of 3, a padding of 1 and a stride of 2, the input
gradient has two phases, and neither multiplies an inserted zero:

    x[2q]     = y[q] * w[1]
    x[2q + 1] = y[q] * w[2] + y[q + 1] * w[0]

A task takes a *piece* of the image and a few vectors of channels. For each phase it first copies
what the piece reads into a small *window*, with the padding written out and the lanes in order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pytreenet.kernels.geometry import Geometry, Ints
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    Vector,
    ceil_div,
    even_size,
    larger,
    pick,
    ravel,
    round_up,
    smaller,
    within,
)

_WINDOW = 10_000  # One vector's window holds so many float32, which is about a first-level cache.
_CHANNELS = 64  # A task with fewer channels would read memory in runs too short to be prefetched.
_FEWEST_TASKS = 8
_SMALLEST_SPLIT = 64  # A piece of so few pixels is not halved just to make more tasks.
_LONGEST_RUN = 7  # Registers hold at most this many taps along the last axis.
_WIDEST_TILE = 16  # Registers hold the sums of at most this many results along the last axis.


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a map from a source image to a result. In phase r, for `t < taps[r]`:

    `result[r + result_step * q] += source[first_source[r] + source_step * (stride * q + t)]
    * w[first_tap[r] + tap_step * t]`
    """

    source: int
    result: int
    stride: int
    source_step: int
    result_step: int
    tap_step: int
    first_source: Ints
    first_tap: Ints
    taps: Ints

    @property
    def count(self) -> int:
        """The number of results in the longest phase."""
        return ceil_div(self.result, self.result_step)

    def reach(self, count: int) -> int:
        """How many elements of the source so many results of a phase read."""
        return (count - 1) * self.stride + max(1, *self.taps)


def forward_axes(g: Geometry) -> tuple[Axis, ...]:
    """The axes of the map from x to y."""
    axes = []
    for size, out, kernel, stride, (low, _), dilation in _by_axis(g):
        common = math.gcd(stride, dilation)
        period = dilation // common
        firsts = tuple(stride * phase - low for phase in range(min(period, out)))
        taps = (0,) * len(firsts), (kernel,) * len(firsts)
        axes.append(Axis(size, out, stride // common, dilation, period, 1, firsts, *taps))
    return tuple(axes)


def backward_axes(g: Geometry) -> tuple[Axis, ...]:
    """The axes of the map from y to x, which goes through the taps from last to first."""
    axes = []
    for size, out, kernel, stride, (low, _), dilation in _by_axis(g):
        common, period = math.gcd(stride, dilation), math.lcm(stride, dilation)
        phases = []
        for padded in range(low, low + min(period, size)):
            taps = [t for t in range(kernel) if (padded - dilation * t) % stride == 0]
            last = max(taps, default=0)
            phases.append(((padded - dilation * last) // stride, last, len(taps)))
        steps = dilation // common, period, -stride // common
        axes.append(Axis(out, size, 1, *steps, *zip(*phases, strict=True)))
    return tuple(axes)


def _by_axis(g: Geometry) -> Iterator[tuple[int, int, int, int, tuple[int, int], int]]:
    dilation = [d if k > 1 else 1 for d, k in zip(g.dilation, g.kernel, strict=True)]
    return zip(g.size, g.out, g.kernel, g.stride, g.padding, dilation, strict=True)


@dataclass(frozen=True)
class Lanes:
    """Which channels a vector holds: all the `results` channels of as many groups as fit.

    Each of a group's `sources` channels becomes a vector of its own, a *plane*, in which every lane
    has that channel of the lane's group. With 2 sources and 2 results, the channels `a b c d`
    become the planes `a a c c` and `b b d d`.
    """

    groups: int
    sources: int
    results: int
    width: int
    is_shuffled: bool = True

    @property
    def groups_each(self) -> int:
        """The number of groups in a full vector."""
        return min(self.groups, self.width // self.results)

    @property
    def vectors(self) -> int:
        return ceil_div(self.groups, self.groups_each)

    def of_results(self) -> "Lanes":
        """The same vectors, for loading an image that has the results' channels as they are."""
        return replace(self, sources=self.results, is_shuffled=False)

    def planes(self, source: Buffer, groups: int) -> list[Vector]:
        """Load the channels of so many groups."""
        channels, width = groups * self.sources, self.width
        loaded = [source.load(at, channels - at) for at in range(0, channels, width)]
        if not self.is_shuffled:
            return loaded
        firsts = [min(lane // self.results, groups - 1) * self.sources for lane in range(width)]
        return [_gather(loaded, [first + i for first in firsts]) for i in range(self.sources)]


def _gather(vectors: Sequence[Vector], picks: Sequence[int]) -> Vector:
    """Pick lanes from any number of vectors, laid end to end."""
    width = len(picks)
    result = vectors[0].shuffle([at % width for at in picks])
    for number, vector in enumerate(vectors[1:], 1):
        lanes = [width + at % width if at // width == number else i for i, at in enumerate(picks)]
        result = result.shuffle(lanes, vector)
    return result


@dataclass(frozen=True)
class Span:
    """Along one axis, the part of a phase that lies in a piece. `count` may be zero."""

    source: Int
    result: Int
    count: Int
    first_tap: Int
    taps: Int


class Plan:
    """The sizes of pieces, tiles and windows for one map."""

    def __init__(self, p: Program, axes: Sequence[Axis], lanes: Lanes, batch: int) -> None:
        self.p, self.axes, self.lanes, self.batch = p, axes, lanes, batch
        self.vectors = even_size(lanes.vectors, _CHANNELS // (p.width * lanes.sources))
        self.channel_blocks = ceil_div(lanes.vectors, self.vectors)
        self.run = even_size(max(1, *axes[-1].taps), _LONGEST_RUN)
        self.piece = [axis.count for axis in axes]
        while self._is_too_large():
            longest = self.piece.index(max(self.piece))
            self.piece[longest] = ceil_div(self.piece[longest], 2)
        # Besides a tile's sums, registers hold a run of taps and one vector of the source.
        self.tile = even_size(self.piece[-1], min(_WIDEST_TILE, p.registers - self.run - 1))
        self.piece[-1] = round_up(self.piece[-1], self.tile)

    def _is_too_large(self) -> bool:
        pixels = math.prod(self.piece)
        if math.prod(self.reach) * self.lanes.sources * self.p.width > _WINDOW:
            return pixels > 2 * _WIDEST_TILE
        tasks = self.batch * self.channel_blocks * math.prod(self.pieces)
        return tasks < _FEWEST_TASKS and pixels > _SMALLEST_SPLIT

    @property
    def pieces(self) -> list[int]:
        """The number of pieces along each axis."""
        return [ceil_div(a.count, size) for a, size in zip(self.axes, self.piece, strict=True)]

    @property
    def reach(self) -> list[int]:
        """The shape of the source's window."""
        return [axis.reach(size) for axis, size in zip(self.axes, self.piece, strict=True)]

    @property
    def cycles(self) -> float:
        """A rough cost of the whole map: its products, and moving its two images."""
        taps = math.prod(max(axis.taps) for axis in self.axes) * self.lanes.sources
        pixels = self.batch * math.prod(axis.result for axis in self.axes)
        return pixels * self.lanes.vectors * (taps / 2 + 6)

    def vectors_of(self, block: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over the vectors of a block of channels, as `(number in the block, number)`."""
        first = block * self.vectors
        with self.p.loop(smaller(self.vectors, self.lanes.vectors - first)) as slot:
            yield slot, first + slot

    def groups_of(self, vector: Int) -> Iterator[tuple[Int, int]]:
        """The groups in a vector, as `(first, count)`."""
        return self.p.block(vector, self.lanes.groups, self.lanes.groups_each)

    def phases(self, position: Sequence[Int]) -> Iterator[list[Span]]:
        """Loop over the phases of the piece at this position among `pieces`."""
        with self.p.loops(*(len(axis.taps) for axis in self.axes)) as phases:
            spans = []
            for axis, size, at, phase in zip(self.axes, self.piece, position, phases, strict=True):
                first_source, first_tap, taps = (
                    self._look_up(numbers, phase)
                    for numbers in (axis.first_source, axis.first_tap, axis.taps)
                )
                source = first_source + at * size * axis.stride * axis.source_step
                result = phase + at * size * axis.result_step
                left = ceil_div(axis.result - phase, axis.result_step) - at * size
                spans.append(Span(source, result, smaller(size, left), first_tap, taps))
            yield spans

    def _look_up(self, numbers: Ints, index: Int) -> Int:
        return numbers[0] if len(set(numbers)) == 1 else self.p.table(numbers).integer(index)


class Window:
    """A thread's copy of a box of one image, as `(vector, *shape, plane, lane)`."""

    def __init__(
        self, plan: Plan, shape: Sequence[int], steps: Sequence[int], lanes: Lanes
    ) -> None:
        """`steps` are the distances in the image between the box's neighbouring pixels."""
        self._plan, self._shape, self._steps, self._lanes = plan, shape, steps, lanes
        planes = lanes.sources if lanes.is_shuffled else 1
        self.pixel = planes * lanes.width  # This is the distance between pixels in the window.
        self._memory = plan.p.private(plan.vectors, *shape, self.pixel)

    def at(self, slot: Int, position: Sequence[Int]) -> Buffer:
        """A pixel of the vector with this number in its block."""
        return self._memory.at(ravel([slot, *position], self._memory.shape[:-1]) * self.pixel)

    def fill(self, images: Buffer, image: Int, block: Int, corner: Sequence[Int]) -> None:
        """Copy the box that starts at `corner`. What lies outside the image becomes zeros."""
        plan, lanes, p = self._plan, self._lanes, self._plan.p
        *size, length, channels = images.shape[1:]
        columns, step = self._shape[-1], self._steps[-1]
        start, stop = (
            smaller(columns, ceil_div(larger(0, edge - corner[-1]), step)) for edge in (0, length)
        )
        with p.loops(*self._shape[:-1]) as row:
            place = [c + r * s for c, r, s in zip(corner, row, self._steps, strict=False)]
            is_inside: Truth = True
            for at, extent in zip(place, size, strict=True):
                is_inside = is_inside & within(at, extent)
            end = pick(is_inside, stop, start)
            source = images.at(ravel([image, *place, corner[-1], 0], images.shape))
            for slot, vector in plan.vectors_of(block):
                target = self.at(slot, [*row, 0])
                for low, high in ((0, start), (end, columns)):
                    with p.loop(high * self.pixel, low * self.pixel, p.width) as at:
                        target.store(at, p.vector(0.0))
                for group, groups in plan.groups_of(vector):
                    with p.loop(end, start) as column:
                        pixel = source.at(column * step * channels + group * lanes.sources)
                        for i, plane in enumerate(lanes.planes(pixel, groups)):
                            target.store(column * self.pixel + i * p.width, plane)
