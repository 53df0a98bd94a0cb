"""The products of a dense layer: `y = x @ weight.T + bias`, and its gradients.

`by_panels` and `gradients` use `products.py`, which copies the right operand into panels, and
sweeps register tiles of the result over them. `by_dots` copies nothing, and is for results with too
few rows to pay for that copy, or too few columns to fill a tile. An operand that has come through a
ReLU goes to `sparse.py`, which skips its zeros. Other large gradients leave out the rows that
`idle_rows.py` finds.

All of these are direct arithmetic in float32. A narrow weight is widened as it is loaded.
"""

import functools
import itertools

from pytreenet.kernels.llvm import functions, idle_rows, products, sparse
from pytreenet.kernels.llvm.cuts import TASK_CYCLES
from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.products import Ending
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Vector, ceil_div, even_size, round_up, smaller

_MOST_TASKS = 64  # `by_dots` may have many tasks, since they cost nothing to start.
_BYTES_IN_A_LINE = 64


def by_panels(
    p: Program,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    *,
    relu: bool,
    has_zeros: bool = False,
) -> None:
    """`x @ weight.T + bias`, and perhaps its ReLU, for many rows and outputs.

    `has_zeros` says that much of `x` is likely to be zero. It is only a hint, for speed.
    """
    y = p.output((*x.shape[:-1], weight.shape[0]))
    _multiply(p, y, Matrix(x), Matrix(weight, transposed=True), Ending(bias, relu), None, has_zeros)


def gradients(
    p: Program,
    dy: Buffer,
    weight: Buffer | None,
    x: Buffer | None,
    *,
    of_bias: bool,
    has_zeros: bool = False,
) -> None:
    """`dy @ weight` if there is a weight. Then, if there is an x, `dy.T @ x` and `dy.sum(0)`.

    `has_zeros` is the hint of `by_panels`, about `dy`.
    """
    outputs, inputs = dy.shape[-1], next(each for each in (weight, x) if each).shape[-1]
    rows = None
    if not has_zeros and idle_rows.are_worth_finding(Matrix(dy).lines, inputs, outputs):
        rows = idle_rows.put_last(p, dy, x)
    if weight is not None:
        dx = p.output((*dy.shape[:-1], inputs))
        if rows is None:
            _multiply(p, dx, Matrix(dy), Matrix(weight), Ending(), None, has_zeros)
        else:
            products.multiply(p, dx, Matrix(dy, chosen=rows), Matrix(weight), Ending(), into=rows)
            idle_rows.fill_in(p, dx, rows)
    if x is not None:
        d_weight = p.output((outputs, inputs))
        d_bias = p.output((outputs,)) if of_bias else None
        left, right = Matrix(dy, transposed=True, chosen=rows), Matrix(x, chosen=rows)
        _multiply(p, d_weight, left, right, Ending(), d_bias, has_zeros)


def _multiply(
    p: Program,
    result: Buffer,
    left: Matrix,
    right: Matrix,
    ending: Ending,
    sums: Buffer | None,
    has_zeros: bool,
) -> None:
    if has_zeros and sparse.suits(p, left, right):
        sparse.multiply(p, result, left, right, ending, sums)
    else:
        products.multiply(p, result, left, right, ending, sums)


def by_dots(p: Program, x: Buffer, weight: Buffer, bias: Buffer | None, *, relu: bool) -> None:
    """`x @ weight.T + bias`, and perhaps its ReLU, as dot products with vectors along the inputs.

    With few rows, the time is that of reading the weight from memory, which happens once.
    """
    (outputs, depth), rows = weight.shape, Matrix(x).shape[0]
    y = p.output((*x.shape[:-1], outputs))
    tile_rows = even_size(rows, 4)
    # Besides the sums, registers hold the vectors of a tile's shorter side, and one more.
    fitting = [n for n in range(1, 9) if tile_rows * n + min(tile_rows, n) < p.registers]
    tile_outputs = even_size(outputs, max(fitting))
    cycles = ceil_div(depth, p.width) * (rows * outputs / 2 + 4 * (rows + outputs))
    tasks = max(1, min(_MOST_TASKS, int(2 * cycles // TASK_CYCLES)))
    # The tasks share out the longer side of the result.
    bands, groups = (tasks, 1) if rows > outputs else (1, tasks)
    band = round_up(ceil_div(rows, bands), tile_rows)
    group = round_up(ceil_div(outputs, groups), tile_outputs)

    with (
        p.tasks(ceil_div(rows, band), ceil_div(outputs, group), cycles=cycles) as (i, j),
        p.loop(smaller((j + 1) * group, outputs), j * group, tile_outputs) as left,
        p.loop(smaller((i + 1) * band, rows), i * band, tile_rows) as top,
    ):
        for output, width in p.block(left // tile_outputs, outputs, tile_outputs):
            for row, height in p.block(top // tile_rows, rows, tile_rows):
                dots = _dots(p, x.at(row * depth), weight.at(output * depth), height, width)
                for number, value in enumerate(dots):
                    if bias is not None:
                        value += bias.load(output, width)
                    value = functions.relu(value) if relu else value
                    y.store((row + number) * outputs + output, value, width)


def _dots(p: Program, x: Buffer, weight: Buffer, rows: int, outputs: int) -> list[Vector]:
    """For each of some rows of x, a vector of its dot products with some rows of the weight."""
    depth = weight.shape[1]
    following, line_size = weight.at(outputs * depth), _BYTES_IN_A_LINE // weight.dtype.itemsize
    sums = [[p.variable() for _ in range(outputs)] for _ in range(rows)]
    pairs = [*itertools.product(range(rows), range(outputs))]
    if rows < outputs:  # The vectors of the shorter side stay in registers.
        pairs.sort(key=lambda pair: pair[1])
    for at, count in p.blocks(depth, p.width):
        # With one row, the loads run far enough ahead by themselves.
        if rows > 1:
            for line in range(0, outputs * p.width, line_size):
                following.prefetch(at * outputs + line)
        values = functools.cache(x.at(at).load)  # Each vector is loaded when it is first needed.
        factors = functools.cache(weight.at(at).load)
        for row, output in pairs:
            value, factor = values(row * depth, count), factors(output * depth, count)
            sums[row][output].value = value.intrinsic("fma", factor, sums[row][output].value)
    return [functions.sum_of_each([each.value for each in row]) for row in sums]
