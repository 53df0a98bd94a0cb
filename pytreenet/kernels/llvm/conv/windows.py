"""Cut the windows of a convolution into blocks, and bring a block's input into the cache."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

from pytreenet.kernels.geometry import Ints
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    Vector,
    ceil_div,
    even_size,
    larger,
    ravel,
    round_up,
    smaller,
    unravel,
    within,
)

_PATCH = 65_536  # A patch of this many values stays in the second-level cache.
_FEWEST_WINDOWS = 96  # A block is not cut below this many windows, however large its patch is.


def strides_of(shape: Sequence[int], element: int = 1) -> Ints:
    """The distance between neighbours along each axis of a row-major array."""
    return tuple(element * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@overload
def dot(position: Sequence[int], strides: Sequence[int]) -> int: ...
@overload
def dot(position: Sequence[Int], strides: Sequence[int]) -> Int: ...
def dot(position: Sequence[Int], strides: Sequence[int]) -> Int:
    """The offset of a position."""
    return sum(index * stride for index, stride in zip(position, strides, strict=True))


@dataclass(frozen=True)
class Blocks:
    """A `grid` of windows, `(N, *windows)`, cut along one `axis` into pieces of one `length`.

    A block is whole along the later axes and one window thick along the earlier axes. So its
    windows follow each other in row-major order, and a last block only lacks some at its end.
    A grid of `(8, 30, 30)` with at most 256 windows in a block has blocks of shape `(1, 8, 30)`.
    """

    grid: Ints
    axis: int
    length: int

    @classmethod
    def cut(cls, grid: Ints, most: int, multiple: int = 1) -> "Blocks":
        """Even blocks of about `most` windows at most. A cut row is rounded to `multiple`."""
        inner = strides_of(grid)
        axis = next(axis for axis, windows in enumerate(inner) if windows <= most)
        length = even_size(grid[axis], most // inner[axis])
        if axis == len(grid) - 1:
            length = min(round_up(length, multiple), grid[axis])
        return cls(grid, axis, length)

    @property
    def shape(self) -> Ints:
        return (*[1] * self.axis, self.length, *self.grid[self.axis + 1 :])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.grid[: self.axis]) * ceil_div(self.grid[self.axis], self.length)

    def corner(self, number: Int) -> tuple[Int, ...]:
        """The position in the grid of a block's first window."""
        counts = [ceil_div(n, size) for n, size in zip(self.grid, self.shape, strict=True)]
        position = unravel(number, counts)
        return tuple(index * size for index, size in zip(position, self.shape, strict=True))

    def windows(self, corner: Sequence[Int]) -> Int:
        """How many windows the block at this corner has."""
        if self.grid[self.axis] % self.length == 0:
            return self.size
        length = smaller(self.length, self.grid[self.axis] - corner[self.axis])
        return length * (self.size // self.length)


@dataclass(frozen=True)
class Reach:
    """Along each spatial axis, window `i` reads `span` pixels from `origin + i * step` on."""

    origin: Ints
    step: Ints
    span: Ints

    def extent(self, windows: Ints) -> Ints:
        """The pixels that a box of windows reads. Both have the batch as their first axis."""
        axes = zip(windows[1:], self.step, self.span, strict=True)
        return (windows[0], *((count - 1) * step + span for count, step, span in axes))


def blocks_in_cache(grid: Ints, reach: Reach, chunk: int, most: int, multiple: int = 1) -> Blocks:
    """Blocks of `most` windows, or of fewer if their patch would not stay in the cache."""
    while True:
        blocks = Blocks.cut(grid, most, multiple)
        if most <= _FEWEST_WINDOWS or math.prod(reach.extent(blocks.shape)) * chunk <= _PATCH:
            return blocks
        most = most * 3 // 4


def chunk_size(p: Program, channels: int, most: int) -> int:
    """How many channels to take at a time: all, or an even share in whole vectors if it can be."""
    if channels <= most or most < p.width:
        return even_size(channels, most)
    return even_size(ceil_div(channels, p.width), most // p.width) * p.width


def length_of(block: Int, total: int, size: int) -> Int:
    """The length of the block with this number, where `total` is cut into blocks of `size`."""
    if total <= size or total % size == 0:
        return min(total, size)
    return smaller(size, total - block * size)


class Patch:
    """The pixels that a block reads from `source`, `(N, *size, C)`, for `chunk` of the channels.

    The pixels are copied, with zeros for the padding, so that the products need test nothing.
    With `may_alias`, a source that needs no padding is read in place.
    """

    def __init__(
        self,
        p: Program,
        source: Buffer,
        blocks: Blocks,
        reach: Reach,
        chunk: int,
        may_alias: bool = False,
    ) -> None:
        self._p, self._source, self._reach, self._chunk = p, source, reach, chunk
        self._shape = reach.extent(blocks.shape)
        axes = zip(reach.origin, reach.extent(blocks.grid)[1:], source.shape[1:-1], strict=True)
        is_padded = any(origin < 0 or origin + extent > n for origin, extent, n in axes)
        self._copy: Buffer | None = None
        self.strides = strides_of(source.shape)[:-1]
        if is_padded or not may_alias:
            # The spare vector lets the last pixel be read and written in whole vectors.
            self._copy = p.private(math.prod(self._shape) * chunk + p.width)
            self.strides = strides_of(self._shape, chunk)

    @property
    def window_strides(self) -> Ints:
        """The distance between neighbouring windows along each axis, the batch included."""
        steps = zip(self.strides, (1, *self._reach.step), strict=True)
        return tuple(stride * step for stride, step in steps)

    def window_offsets(self, shape: Sequence[int]) -> list[int]:
        """Where each window of a box starts, in row-major order."""
        return offsets_of(shape, self.window_strides)

    def offset_of(self, pixel: Ints) -> int:
        """How far from a window's start it reads, where the first window reads this pixel."""
        axes = zip(pixel, self._reach.origin, strict=True)
        return dot([index - origin for index, origin in axes], self.strides[1:])

    def load(self, corner: Sequence[Int], channel: Int, channels: int) -> None:
        """Bring in `channels` channels from `channel` on, for the block at this corner."""
        if self._copy is None:
            return
        p, (*outer_size, row_size, all_channels) = self._p, self._source.shape
        *outer_first, row_first = self._first_pixel(corner)
        *outer_shape, row_length = self._shape
        start = smaller(larger(0 - row_first, 0), row_length)
        stop = larger(smaller(row_size - row_first, row_length), start)
        with p.loops(*outer_shape) as row:
            target = self._copy.at(dot(row, self.strides[:-1]))
            position = [first + index for first, index in zip(outer_first, row, strict=True)]
            is_inside: Truth = True
            for index, size in zip(position, outer_size, strict=True):
                is_inside = is_inside & within(index, size)
            for inside in p.branches(is_inside):
                if not inside:
                    target.fill(0, row_length * self._chunk)
                    continue
                pixel = ravel(position, outer_size) * row_size + row_first
                source = self._source.at(pixel * all_channels + channel)
                target.fill(0, start * self._chunk)
                self._copy_pixels(target, source, start, stop, channels)
                target.fill(stop * self._chunk, (row_length - stop) * self._chunk)

    def place(self, corner: Sequence[Int], channel: Int) -> Buffer:
        """Where the first pixel is, once `load` has been called with the same arguments."""
        if self._copy is not None:
            return self._copy
        return self._source.at(dot(self._first_pixel(corner), self.strides) + channel)

    def _first_pixel(self, corner: Sequence[Int]) -> list[Int]:
        axes = zip(corner[1:], self._reach.step, self._reach.origin, strict=True)
        return [corner[0], *(index * step + origin for index, step, origin in axes)]

    def _copy_pixels(
        self, target: Buffer, source: Buffer, start: Int, stop: Int, channels: int
    ) -> None:
        p, all_channels = self._p, self._source.shape[-1]
        if channels == self._chunk == all_channels:
            first = start * channels
            p.copy(target.at(first), source.at(first), (stop - start) * channels)
            return
        with p.loop(stop, start) as pixel:
            copy, original = target.at(pixel * self._chunk), source.at(pixel * all_channels)
            for at, count in vectors_of(p, channels):
                copy.store(at, original.load(at, count), count)


class Places:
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

    def __len__(self) -> int:
        return len(self._places)

    def at(self, row: int) -> Buffer:
        base, constant = self._places[row]
        return base.at(constant)

    def reader(self, offset: Int) -> Callable[[int], Vector]:
        """A function that broadcasts the element at `offset` in a row."""

        def read(row: int) -> Vector:
            base, constant = self._places[row]
            return base.broadcast(offset + constant)

        return read


def offsets_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The offset of each position in a box, in row-major order."""
    axes = (range(0, n * stride, stride) for n, stride in zip(shape, strides, strict=True))
    return [sum(parts) for parts in itertools.product(*axes)]


def vectors_of(p: Program, count: int) -> Iterator[tuple[Int, int]]:
    """Like `p.blocks(count, p.width)`, and unrolled if the vectors are few."""
    if count > 4 * p.width:
        return p.blocks(count, p.width)
    return ((at, min(p.width, count - at)) for at in range(0, count, p.width))
