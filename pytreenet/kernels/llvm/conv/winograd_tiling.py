"""The size of Winograd's tiles, chosen by a rough count of the cycles that each size takes."""

import itertools
import math
from dataclasses import dataclass

from pytreenet.kernels.convolution.algorithms.winograd import most_points
from pytreenet.kernels.convolution.causality import longest_tiles
from pytreenet.kernels.geometry import Geometry, Ints
from pytreenet.kernels.llvm.conv.weights import COLUMNS
from pytreenet.kernels.llvm.conv.windows import Reach
from pytreenet.kernels.llvm.conv.winograd_matrices import Axis, Transforms, along_axis
from pytreenet.kernels.llvm.values import ceil_div, round_up

MOST_POINTS = 216  # A tile with more points in all would not stay in the cache.
TILES_FOR_A_PANEL = 128  # About so many tiles share one transform of the weights.
_CYCLES_FOR_A_PRODUCT = 0.55
_CYCLES_FOR_A_TRANSFORM = 3  # This is for one vector at one point, along one axis.
_CYCLES_FOR_A_WEIGHT = 2.5  # This is to pack a tap's vector, or to make a point's vector.


@dataclass(frozen=True)
class Tiling:
    """The forward pass, or the input gradient if `backward`, cut into tiles of `tile` windows.

    `channels` are summed over and `columns` are the result's, both within one group.
    """

    g: Geometry
    backward: bool
    batch: int
    channels: int
    columns: int
    lanes: int
    tile: Ints

    @classmethod
    def best(
        cls, g: Geometry, backward: bool, batch: int, channels: int, columns: int, lanes: int
    ) -> "Tiling":
        lengths = [
            range(1, min(longest, most_points(g) + 1 - taps) + 1) if taps > 1 else [1]
            for longest, taps in zip(longest_tiles(g), taps_of_a_phase(g), strict=True)
        ]
        tilings = [
            cls(g, backward, batch, channels, columns, lanes, tile)
            for tile in itertools.product(*lengths)
        ]
        small = [tiling for tiling in tilings if math.prod(tiling.points) <= MOST_POINTS]
        return min(small, key=lambda tiling: tiling.cycles)

    @property
    def size(self) -> Ints:
        """The result's pixels along each axis."""
        return self.g.size if self.backward else self.g.out

    @property
    def pixels(self) -> Ints:
        """The result's pixels in one tile."""
        axes = zip(self.tile, self.g.stride, strict=True)
        return tuple(n * stride for n, stride in axes) if self.backward else self.tile

    @property
    def grid(self) -> Ints:
        """The number of tiles along each axis, after the batch."""
        return (self.batch, *map(ceil_div, self.size, self.pixels))

    @property
    def points(self) -> Ints:
        axes = zip(self.tile, self.g.stride, self.g.kernel, strict=True)
        return tuple((n - 1) * stride + kernel for n, stride, kernel in axes)

    @property
    def cycles(self) -> float:
        """A rough time for one group."""
        tiles, vectors = math.prod(self.grid), ceil_div(self.columns, self.lanes)
        products = round_up(tiles, 2) * self.channels * vectors
        inputs = tiles * ceil_div(self.channels, self.lanes) * ceil_div(self.columns, COLUMNS)
        transforms = self.g.rank * (inputs + tiles * vectors)
        at_one_point = _CYCLES_FOR_A_PRODUCT * products + _CYCLES_FOR_A_TRANSFORM * transforms
        points = math.prod(self.points)
        weights = self.channels * vectors * ceil_div(tiles, TILES_FOR_A_PANEL)
        return points * at_one_point + _CYCLES_FOR_A_WEIGHT * weights * (points + self.g.taps)

    @property
    def matrices(self) -> list[Transforms]:
        """The transforms along each axis."""
        return [axis.matrices for axis in self._axes()]

    @property
    def reach(self) -> Reach:
        """The pixels of the source that a tile reads."""
        axes = self._axes()
        spans = tuple(axis.matrices.inputs.shape[1] for axis in axes)
        return Reach(tuple(axis.origin for axis in axes), tuple(axis.step for axis in axes), spans)

    def _axes(self) -> list[Axis]:
        axes = zip(self.tile, self.g.kernel, self.g.stride, self.g.padding, strict=True)
        return [along_axis(n, k, stride, low, self.backward) for n, k, stride, (low, _) in axes]


def taps_of_a_phase(g: Geometry) -> Ints:
    """Along each axis, the most taps that one phase of the stride has."""
    return tuple(map(ceil_div, g.kernel, g.stride))
