"""A dense layer that is too small to share among threads, as each member of an ensemble often is.

One task computes the whole value, or all the gradients, and reads its operands where they lie.
Fetching such a layer into the cache takes about as long as its arithmetic. So while a task
multiplies, it prefetches the arrays of the next member, which the same thread usually takes next.
"""

from collections.abc import Sequence

from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.products import Ending, Step, add_products
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile, tile_shape
from pytreenet.kernels.llvm.values import ceil_div, even_size, ravel, round_up, smaller, where

_MOST_ELEMENTS = 8192  # Two members' arrays of this size fit even a small second-level cache.
_STRETCH = 8  # A tile prefetches a few lines for each stretch of so many products.


def suits(rows: int, inputs: int, outputs: int) -> bool:
    return max(rows * inputs, rows * outputs, inputs * outputs) <= _MOST_ELEMENTS


def value(p: Program, x: Buffer, weight: Buffer, bias: Buffer | None, *, relu: bool) -> None:
    """`x @ weight.T + bias`, and perhaps its ReLU."""
    outputs, inputs = weight.shape
    y = p.output((*x.shape[:-1], outputs))
    panel = p.private(inputs, round_up(outputs, p.width))
    with p.tasks(1, cycles=_cycles(p, y, weight)):
        Matrix(weight, transposed=True).pack(p, panel, panel.shape[1], inputs, outputs)
        _multiply(p, y, Matrix(x), panel, Ending(bias, relu), ahead=[x, weight, y])


def gradients(
    p: Program,
    dy: Buffer,
    rectified: Buffer | None,
    weight: Buffer | None,
    x: Buffer | None,
    *,
    of_bias: bool,
) -> None:
    """What `dense.gradients` gives. If the layer ends in a ReLU, `rectified` is its result."""
    outputs = dy.shape[-1]
    other = weight or x
    assert other is not None
    inputs = other.shape[-1]
    # After a ReLU, the products read a copy of dy, so dx can go where dy is already in the cache.
    spent = dy if rectified is not None and inputs == outputs else None
    dx = None if weight is None else p.output((*dy.shape[:-1], inputs), reuse=spent)
    d_weight = None if x is None else p.output((outputs, inputs))
    d_bias = p.output((outputs,)) if x is not None and of_bias else None
    # If there are two products, each fetches about half of the next member's arrays.
    products = sum(each is not None for each in (dx, d_weight))
    arrays = dy, weight, dx if spent is None else None, rectified, x, d_weight
    ahead = [each for each in arrays if each is not None]
    share = ceil_div(len(ahead), products)
    with p.tasks(1, cycles=products * _cycles(p, dy, other)):
        passed = _before_relu(p, dy, rectified, d_bias)
        if dx is not None and weight is not None:
            _multiply(p, dx, Matrix(passed), weight, Ending(), ahead[:share])
            del ahead[:share]
        if d_weight is not None and x is not None:
            _multiply(p, d_weight, Matrix(passed, transposed=True), x, Ending(), ahead)


def _cycles(p: Program, y: Buffer, operand: Buffer) -> float:
    """The rough cost of one product."""
    return y.size * ceil_div(operand.shape[-1], p.width) / 2


def _before_relu(p: Program, dy: Buffer, rectified: Buffer | None, sums: Buffer | None) -> Buffer:
    """The part of `dy` that the ReLU, if any, lets through. Its rows are added up in `sums`."""
    passed = dy if rectified is None else p.private(*dy.shape)
    if rectified is None and sums is None:
        return passed
    rows, columns = Matrix(dy).shape
    for first, width in p.blocks(columns, 4 * p.width):
        totals = {at: p.variable() for at in range(0, width, p.width)}
        with p.loop(rows) as row:
            for at, total in totals.items():
                place, count = row * columns + first + at, width - at
                vector = dy.load(place, count)
                if rectified is not None:
                    vector = where(rectified.load(place, count) <= 0.0, 0.0, vector)
                    passed.store(place, vector, count)
                total.value += vector
        if sums is not None:
            for at, total in totals.items():
                sums.store(first + at, total.value, width - at)
    return passed


def _multiply(
    p: Program, result: Buffer, left: Matrix, right: Buffer, ending: Ending, ahead: Sequence[Buffer]
) -> None:
    """`left @ right` with its `ending`. Meanwhile, the next member's `ahead` are fetched."""
    (rows, depth), columns = left.shape, result.shape[-1]
    most_rows, tile_columns = tile_shape(p, columns)
    tile_rows, stretch = even_size(rows, most_rows), _STRETCH
    counts = ceil_div(columns, tile_columns), ceil_div(rows, tile_rows), ceil_div(depth, stretch)
    turns = counts[0] * counts[1] * counts[2]
    # Each turn of the innermost loop below prefetches the next few lines of each buffer.
    following = [(each.of_next_member(), ceil_div(each.size, turns * LINE)) for each in ahead]
    stride, whole = right.shape[-1], Step(depth, goes_on=False, is_last=True)
    for column, width in p.blocks(columns, tile_columns):
        for row, height in p.blocks(rows, tile_rows):
            tile = Tile(p, height, width)
            with p.loop(counts[2]) as number:
                turn = ravel((column // tile_columns, row // tile_rows, number), counts)
                for buffer, lines in following:
                    place = buffer.at(turn * (lines * LINE))
                    with p.loop(lines) as line:
                        place.prefetch(line * LINE)
                k = number * stretch
                length = stretch if depth % stretch == 0 else smaller(stretch, depth - k)
                factors = right.at(k * stride + column)
                add_products(p, tile, left.at(row, k), factors, stride, length, padded=False)
            places = [result.at((row + i) * columns + column) for i in range(height)]
            ending.store(p, tile, places, column, whole)
