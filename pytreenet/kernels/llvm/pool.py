"""Maxima and sums over the windows of a channels-last image, a vector of channels at a time.

The forward pass visits each window and reads its taps. The gradient visits each pixel and reads the
windows that hold it. So every element is written once, by one task, however the windows overlap.
Maxima are exact, and sums are in float32.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    Vector,
    ceil_div,
    equal,
    even_size,
    ravel,
    smaller,
    unravel,
    where,
    within,
)

_MOST_UNROLLED = 9  # A loop over at most this many taps or windows is unrolled.
_VECTORS_IN_A_TASK = 2048


@dataclass(frozen=True)
class Spot:
    """One vector of an array `(N, *size, C)`: `lanes` channels from `channel` on, at `offset`."""

    image: Int
    position: tuple[Int, ...]
    channel: Int
    lanes: int
    offset: Int

    def offset_in(self, array: Buffer, position: Sequence[Int]) -> Int:
        """The offset of the same image and channels at a position of another array."""
        return ravel((self.image, *position, self.channel), array.shape)


class Maximum(NamedTuple):
    """A window's largest `value`, the `source` element that gave it, and the number of its tap."""

    value: Vector
    source: Vector
    tap: Vector


def tap_dtype(g: Geometry) -> str:
    """A dtype for the number of a winning tap, or for `g.taps`, which says that none won."""
    return "uint8" if g.taps < 256 else "int32"


def overlap(g: Geometry) -> tuple[int, ...]:
    """Along each axis, the most windows whose span covers one pixel."""
    return tuple(ceil_div(span, stride) for span, stride in zip(g.span, g.stride, strict=True))


def spots(p: Program, array: Buffer, reads: int) -> Iterator[Spot]:
    """A phase that visits every vector of `array`, each of which takes about so many `reads`."""
    *outer, length, channels = array.shape
    lines, work = math.prod(outer), ceil_div(channels, p.width) * reads
    piece = even_size(length, _VECTORS_IN_A_TASK // work)
    group = even_size(lines, _VECTORS_IN_A_TASK // (work * piece))
    counts = ceil_div(lines, group), ceil_div(length, piece)
    with (
        p.tasks(*counts, cycles=6 * lines * length * work) as (i, j),
        p.loop(smaller((i + 1) * group, lines), i * group) as line,
    ):
        image, *position = unravel(line, outer)
        with p.loop(smaller((j + 1) * piece, length), j * piece) as last:
            for channel, lanes in p.blocks(channels, p.width):
                offset = (line * length + last) * channels + channel
                yield Spot(image, (*position, last), channel, lanes, offset)


def _backwards(p: Program, shape: Sequence[int]) -> Iterator[tuple[Int, ...]]:
    """Each position in `shape`, from the last to the first. A small shape is unrolled."""
    if math.prod(shape) <= _MOST_UNROLLED:
        yield from itertools.product(*(reversed(range(size)) for size in shape))
        return
    with p.loops(*shape) as counters:
        yield tuple(size - 1 - counter for size, counter in zip(shape, counters, strict=True))


def _taps(p: Program, g: Geometry, window: Sequence[Int]) -> Iterator[tuple[Int, list[Int]]]:
    """The number and pixel of each tap of a window that is not padding, from last to first."""
    for tap in _backwards(p, g.kernel):
        pixel: list[Int] = []
        inside: Truth = True
        for axis, (low, high) in enumerate(g.padding):
            pixel.append(window[axis] * g.stride[axis] + tap[axis] * g.dilation[axis] - low)
            if low > 0 or high > 0:
                inside = inside & within(pixel[axis], g.size[axis])
        with p.when(inside):
            yield ravel(tap, g.kernel), pixel


def _windows(p: Program, g: Geometry, pixel: Sequence[Int]) -> Iterator[tuple[Int, list[Int]]]:
    """For each window that holds a pixel: the number of its tap there, and its position."""
    for steps_back in _backwards(p, overlap(g)):
        window: list[Int] = []
        tap: list[Int] = []
        holds: Truth = True
        for axis, back in enumerate(steps_back):
            stride, dilation = g.stride[axis], g.dilation[axis]
            padded = pixel[axis] + g.padding[axis][0]
            distance = padded % stride + back * stride  # This counts from the window's corner.
            window.append(padded // stride - back)
            tap.append(distance // dilation)
            holds = holds & within(window[axis], g.out[axis]) & (distance < g.span[axis])
            holds = holds & equal(distance % dilation, 0)
        with p.when(holds):
            yield ravel(tap, g.kernel), window


def window_maximum(
    p: Program, g: Geometry, x: Buffer, spot: Spot, function: Callable[[Vector], Vector]
) -> Maximum:
    """The maximum of `function(x)` over a window. The first NaN wins, or the first of equals."""
    best, source, winner = p.variable(-math.inf), p.variable(), p.variable(g.taps)
    for tap, pixel in _taps(p, g, spot.position):
        element = x.load(spot.offset_in(x, pixel), spot.lanes)
        value = function(element)
        wins = (value >= best.value) | value.is_nan()
        best.value = where(wins, value, best.value)
        source.value = where(wins, element, source.value)
        winner.value = where(wins, p.vector(tap), winner.value)
    return Maximum(best.value, source.value, winner.value)


def pixel_gradient(
    p: Program, g: Geometry, dy: Buffer, winners: Buffer | None, spot: Spot
) -> Vector:
    """The sum of dy over the windows that a pixel won, or with no `winners` over all it lies in."""
    total = p.variable()
    for tap, window in _windows(p, g, spot.position):
        offset = spot.offset_in(dy, window)
        share = dy.load(offset, spot.lanes)
        if winners is not None:
            share = where(winners.load(offset, spot.lanes).equals(p.vector(tap)), share, 0.0)
        total.value = total.value + share
    return total.value


def pooled_shape(x: Buffer, g: Geometry) -> tuple[int, ...]:
    return x.shape[0], *g.out, x.shape[-1]


def max_pool(p: Program, x: Buffer, *, g: Geometry, save: bool) -> None:
    """The maxima, and with `save` the winning taps."""
    y = p.output(pooled_shape(x, g))
    winners = p.output(y.shape, tap_dtype(g)) if save else None
    for spot in spots(p, y, g.taps):
        found = window_maximum(p, g, x, spot, lambda element: element)
        y.store(spot.offset, found.value, spot.lanes)
        if winners is not None:
            winners.store(spot.offset, found.tap, spot.lanes)


def sum_pool(p: Program, x: Buffer, *, g: Geometry) -> None:
    y = p.output(pooled_shape(x, g))
    for spot in spots(p, y, g.taps):
        total = p.variable()
        for _, pixel in _taps(p, g, spot.position):
            total.value = total.value + x.load(spot.offset_in(x, pixel), spot.lanes)
        y.store(spot.offset, total.value, spot.lanes)


def pool_gradient(p: Program, dy: Buffer, winners: Buffer | None, *, g: Geometry) -> None:
    """The gradient of `max_pool`, or with no `winners` that of `sum_pool`."""
    dx = p.output((dy.shape[0], *g.size, dy.shape[-1]))
    for spot in spots(p, dx, math.prod(overlap(g))):
        dx.store(spot.offset, pixel_gradient(p, g, dy, winners, spot), spot.lanes)
