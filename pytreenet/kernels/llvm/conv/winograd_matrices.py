"""Winograd's three matrices for one axis, and how to apply such matrices along every axis."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from pytreenet.kernels.llvm.conv.windows import dot, strides_of
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector

Matrix = npt.NDArray[np.float64]
Position = Sequence[Int]
Read = Callable[[Position], Vector]
Write = Callable[[Position, Vector], None]

# Points come in pairs +a and -a, which share half of their arithmetic. The fewer there are, the
# closer to 1 they can all lie, which keeps rounding errors small.
_PAIRS = {0: (), 1: (1.0,), 2: (0.625, 1.5), 3: (1.0, 2.0, 0.5)}

_IN_REGISTERS = 9  # A box that starts or ends with so few vectors is transformed without loops.


class Transforms(NamedTuple):
    """`y = outputs.T @ ((weights @ w) * (inputs @ x))`. Each has a row for each point."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix


@functools.cache
def transforms(tile: int, kernel: int) -> Transforms:
    """The matrices for `tile` outputs under `kernel` taps."""
    if kernel == 1:
        return Transforms(np.eye(tile), np.ones((tile, 1)), np.eye(tile))
    if tile == 1:
        return Transforms(np.eye(kernel), np.eye(kernel), np.ones((kernel, 1)))
    count = tile + kernel - 1
    # One of the points is at infinity. Zero is a point too, if the pairs leave a place free.
    points = [0.0] if count % 2 == 0 else []
    for point in _PAIRS[(count - 1) // 2]:
        points += [point, -point]
    if tile == 2 and count % 2:  # Without zero, the second output would read the first input.
        points = [0.0, *points[:-1]]

    def evaluation(terms: int) -> Matrix:
        """From a polynomial's coefficients to its values. The last row is for infinity."""
        finite = np.vander(np.array(points), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1:]])

    inputs = np.linalg.inv(evaluation(count)).T.round(14)
    # Each row is scaled to end in 1, which saves a multiplication. The weights make up for it.
    scale = np.array([[row[np.flatnonzero(row)[-1]]] for row in inputs])
    return Transforms((inputs / scale).round(10), evaluation(kernel) * scale, evaluation(tile))


class Axis(NamedTuple):
    """Tile `i` transforms the source's pixels from `origin + i * step` on by these matrices."""

    origin: int
    step: int
    matrices: Transforms


class _Phase(NamedTuple):
    """A plain correlation: result `writes[i]` is the sum of `taps[j]` times `reads[i + j]`."""

    reads: range
    taps: range
    writes: range


@functools.cache
def along_axis(tile: int, kernel: int, stride: int, low: int, backward: bool) -> Axis:
    """One axis of the forward pass, or with `backward` of the input gradient.

    A stride splits either into as many phases, each with every `stride`-th tap and a stride of 1.
    Each phase has its own points, and the matrices are those of all phases stacked.
    """
    phases = []
    for first_tap in range(stride):
        taps = range(first_tap, kernel, stride)
        count = tile + len(taps) - 1
        if backward:
            # Output i sends to input `stride * i + tap - low`, so later taps read earlier outputs.
            shift, pixel = divmod(taps[-1] - low, stride)
            writes = range(pixel, stride * tile, stride)
            phases.append(_Phase(range(-shift, count - shift), taps[::-1], writes))
        else:
            pixel = first_tap - low
            phases.append(_Phase(range(pixel, pixel + stride * count, stride), taps, range(tile)))

    origin = min(phase.reads[0] for phase in phases)
    span = max(phase.reads[-1] for phase in phases) + 1 - origin
    length, step = (stride * tile, tile) if backward else (tile, stride * tile)
    inputs, weights, outputs = [], [], []
    for phase in phases:
        own = transforms(tile, len(phase.taps))
        inputs.append(own.inputs @ np.eye(span)[[read - origin for read in phase.reads]])
        weights.append(own.weights @ np.eye(kernel)[list(phase.taps)])
        outputs.append(own.outputs @ np.eye(length)[list(phase.writes)])
    return Axis(origin, step, Transforms(np.vstack(inputs), np.vstack(weights), np.vstack(outputs)))


def _combination(factors: Matrix, values: Sequence[Vector]) -> Vector:
    """`factors @ values`. It starts with a factor of 1, so that each other term is one step."""
    terms = [(float(f), value) for f, value in zip(factors, values, strict=True) if f]
    terms.sort(key=lambda term: term[0] != 1)
    (factor, result), *others = terms
    if factor != 1:
        result = result * factor
    for factor, value in others:
        result = result + (value if factor == 1 else value * factor)
    return result


def _are_paired(first: Matrix, second: Matrix) -> bool:
    """Whether two rows or columns differ only in some signs, as those of +a and -a do."""
    same, opposite = np.isclose(first, second), np.isclose(first, -second)
    return bool(np.all(same | opposite) and not same.all() and not opposite.all())


def multiply(matrix: Matrix, values: Sequence[Vector]) -> list[Vector]:
    """`matrix @ values`, sharing work between paired rows and between paired columns.

    The rows `[1, 2, 4]` and `[1, -2, 4]` are paired. With `even = a + 4 c` and `odd = 2 b`, their
    results are `even + odd` and `even - odd`.
    """
    matrix, values = matrix.copy(), list(values)
    if matrix.shape[0] < matrix.shape[1]:
        column = 0
        while column + 1 < len(values):
            first, second = matrix[:, column].copy(), matrix[:, column + 1].copy()
            if _are_paired(first, second):
                a, b = values[column : column + 2]
                values[column : column + 2] = a + b, a - b
                same = np.isclose(first, second)
                matrix[:, column], matrix[:, column + 1] = first * same, first * ~same
                column += 1
            column += 1
    results: list[Vector] = []
    while len(results) < len(matrix):
        row, *following = matrix[len(results) : len(results) + 2]
        if following and _are_paired(row, following[0]):
            same = np.isclose(row, following[0])
            even, odd = _combination(row * same, values), _combination(row * ~same, values)
            results += [even + odd, even - odd]
        else:
            results.append(_combination(row, values))
    return results


class Box:
    """The same vector at each position of a small box, such as a tile's pixels or points."""

    def __init__(self, first: Buffer, strides: Sequence[int]) -> None:
        self._first, self._strides = first, strides

    def read(self, position: Position) -> Vector:
        return self._first.load(dot(position, self._strides))

    def write(self, position: Position, value: Vector) -> None:
        self._first.store(dot(position, self._strides), value)


class Separable:
    """Applies one matrix along each axis of a small box of vectors, one axis after another."""

    def __init__(self, p: Program, matrices: Sequence[Matrix]) -> None:
        self._p, self._matrices = p, matrices
        self._is_small = math.prod(min(matrix.shape) for matrix in matrices) <= _IN_REGISTERS

    def apply(self, read: Read, write: Write) -> None:
        """Take each vector of the box from `read`, and give each resulting vector to `write`."""
        shape = [matrix.shape[1] for matrix in self._matrices]
        for axis, matrix in enumerate(self._matrices):
            shape[axis] = len(matrix)
            is_last = axis == len(shape) - 1
            next_read, put = (read, write) if is_last else self._room(tuple(shape))
            for others in self._each([*shape[:axis], *shape[axis + 1 :]]):
                line = [(*others[:axis], i, *others[axis:]) for i in range(max(matrix.shape))]
                values = [read(position) for position in line[: matrix.shape[1]]]
                for position, value in zip(line, multiply(matrix, values), strict=False):
                    put(position, value)
            read = next_read

    def _each(self, shape: Sequence[int]) -> Iterator[Position]:
        if self._is_small:
            yield from np.ndindex(*shape)
        else:
            with self._p.loops(*shape) as position:
                yield position

    def _room(self, shape: tuple[int, ...]) -> tuple[Read, Write]:
        """Where the box is between two axes: in registers if it is small, and else in memory."""
        if self._is_small:
            vectors: dict[Position, Vector] = {}
            return vectors.__getitem__, vectors.__setitem__
        width = self._p.width
        box = Box(self._p.private(*shape, width), strides_of(shape, width))
        return box.read, box.write
