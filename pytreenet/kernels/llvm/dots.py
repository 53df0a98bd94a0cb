"""A dense layer as dot products, with vectors along the inputs.

This copies nothing. It is for results with too few rows to pay for the panels of `products.py`, as
in text generation, or with too few columns to fill their tiles.

With few rows, the time is that of reading the weight from memory. A core reads fastest from several
long *streams* at once, since it foresees only a few lines of each. So a tile does not take
neighbouring rows of the weight. A core's rows are cut into as many runs as a tile has outputs, and
each tile takes the next row of every run.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from pytreenet.kernels.llvm import functions
from pytreenet.kernels.llvm.cuts import TASK_CYCLES
from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.products import Ending
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, ceil_div, even_size, round_up, smaller

_MOST_TASKS = 64  # These tasks cost nothing to start.
_BYTES_IN_A_LINE = 64
_BYTES_IN_A_TASK = 2**18  # A thread that has run out of work waits for at most so much.
_BYTES_AHEAD = 1280


def by_dots(p: Program, x: Buffer, weight: Buffer, bias: Buffer | None, *, relu: bool) -> None:
    """`x @ weight.T + bias`, and perhaps its ReLU."""
    product = _Dots(p, x, weight, Ending(bias, relu))
    if product.rows > product.outputs:
        product.write_by_rows()
    else:
        product.write_by_streams()


class _Dots:
    def __init__(self, p: Program, x: Buffer, weight: Buffer, ending: Ending) -> None:
        self.p, self.x, self.weight, self.ending = p, x, weight, ending
        (self.outputs, self.depth), self.rows = weight.shape, Matrix(x).shape[0]
        self.y = p.output((*x.shape[:-1], self.outputs))
        self.tile_rows = rows = even_size(self.rows, 4)
        # Besides the sums, registers hold the vectors of a tile's shorter side, and one more.
        fitting = [n for n in range(1, p.width + 1) if rows * n + min(rows, n) < p.registers]
        self.tile_outputs = even_size(self.outputs, max(fitting))
        work = self.rows * self.outputs / 2 + 4 * (self.rows + self.outputs)
        self.cycles = ceil_div(self.depth, p.width) * work

    def write_by_rows(self) -> None:
        """A task takes a band of the many rows, and all of the small weight."""
        p = self.p
        tasks = max(1, min(_MOST_TASKS, int(2 * self.cycles // TASK_CYCLES)))
        band = round_up(ceil_div(self.rows, tasks), self.tile_rows)
        with p.tasks(ceil_div(self.rows, band), cycles=self.cycles) as (task,):
            bottom = smaller((task + 1) * band, self.rows)
            for output, width in p.blocks(self.outputs, self.tile_outputs):
                weights = [self.weight.at((output + i) * self.depth) for i in range(width)]
                with p.loop(bottom, task * band, self.tile_rows) as top:
                    for row, height in p.block(top // self.tile_rows, self.rows, self.tile_rows):
                        for number, dots in enumerate(self.dots(row, height, weights)):
                            self.store(row + number, output, dots, width)

    def write_by_streams(self) -> None:
        """Each core has a group of the weight's rows, and a task takes a stretch of its streams.

        A thread runs its own tasks in order, so its streams go on from one to the next.
        """
        p, streams = self.p, self.tile_outputs
        run = ceil_div(self.outputs, p.cores * streams)
        group, tiles = run * streams, ceil_div(self.rows, self.tile_rows)
        bytes_in_a_step = streams * self.depth * self.weight.dtype.itemsize
        stretch = even_size(run, _BYTES_IN_A_TASK // bytes_in_a_step)
        counts = ceil_div(self.outputs, group), ceil_div(run, stretch)
        with (
            p.tasks(*counts, cycles=self.cycles) as (core, task),
            p.loop(smaller((task + 1) * stretch, run), task * stretch) as step,
        ):
            outputs = [core * group + stream * run + step for stream in range(streams)]
            if self.outputs % group:  # The last group's spare streams repeat the last output.
                outputs = [smaller(output, self.outputs - 1) for output in outputs]
            weights = [self.weight.at(output * self.depth) for output in outputs]
            with p.loop(tiles) as tile:
                look_ahead = functools.partial(self.look_ahead, weights, tile, tiles)
                for row, height in p.block(tile, self.rows, self.tile_rows):
                    for number, dots in enumerate(self.dots(row, height, weights, look_ahead)):
                        for lane, output in enumerate(outputs):
                            self.store(row + number, output, dots.shuffle([lane] * p.width), 1)

    def look_ahead(self, weights: Sequence[Buffer], tile: Int, tiles: int, at: Int) -> None:
        """Ask for a line of each stream. If several tiles meet a row, they share out the next."""
        if tiles == 1:
            ahead = at + _BYTES_AHEAD // self.weight.dtype.itemsize
        else:
            ahead = self.depth + (tile * self.depth + at) // tiles
        for weight in weights:
            weight.prefetch(ahead, is_near=True)

    def dots(
        self,
        top: Int,
        rows: int,
        weights: Sequence[Buffer],
        for_each_line: Callable[[Int], None] | None = None,
    ) -> list[Vector]:
        """For each of some rows of x, a vector of its dot products with the `weights`."""
        p, x = self.p, self.x.at(top * self.depth)
        sums = [[p.variable() for _ in weights] for _ in range(rows)]
        pairs = [*itertools.product(range(rows), range(len(weights)))]
        if rows < len(weights):  # The vectors of the shorter side stay in registers.
            pairs.sort(key=lambda pair: pair[1])
        for start, length in p.blocks(self.depth, _BYTES_IN_A_LINE // self.weight.dtype.itemsize):
            if for_each_line is not None:
                for_each_line(start)
            for offset in range(0, length, p.width):
                at, count = start + offset, min(p.width, length - offset)
                # Each vector is loaded when it is first needed.
                values = functools.cache(x.at(at).load)
                factors = functools.cache(functools.partial(Buffer.load, offset=at, count=count))
                for row, output in pairs:
                    value, running = values(row * self.depth, count), sums[row][output]
                    running.value = value.intrinsic("fma", factors(weights[output]), running.value)
        return [functions.sum_of_each([each.value for each in row]) for row in sums]

    def store(self, row: Int, output: Int, value: Vector, count: int) -> None:
        if self.ending.bias is not None:
            value += self.ending.bias.load(output, count)
        value = functions.relu(value) if self.ending.relu else value
        self.y.store(row * self.outputs + output, value, count)
