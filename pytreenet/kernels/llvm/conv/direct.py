"""The compiled form of `patches`: a matrix product over windows that are never laid out as rows.

`y[window, out] = sum(patch[window's offset + step's offset] * panel[step, out])`, where a step is
a channel and a tap. Tables of offsets stand for any rank, stride and dilation. The input gradient
is the same sum over y. In the weight gradient, windows and steps change places.

It is direct arithmetic, and it is faster than any algorithm in JAX on every kind of shape. A large
convolution with one tap needs no tables, and goes to `pointwise.py`.
"""

import math
from dataclasses import replace

from jax import Array

from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.geometry import Geometry, Ints, flipped, taps_first, taps_last
from pytreenet.kernels.llvm.conv import pointwise, weights
from pytreenet.kernels.llvm.conv.direct_phases import WindowTable, divides_rows, phases_of, reach_of
from pytreenet.kernels.llvm.conv.direct_products import AlongColumns, best_product
from pytreenet.kernels.llvm.conv.direct_weight_grad import correlate
from pytreenet.kernels.llvm.conv.windows import Blocks, Patch, Places, blocks_in_cache, dot
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.llvm.values import Int, ceil_div, even_size

_WINDOWS = 512  # A block has up to this many windows, which share the cost of packing a panel.
_FEWEST_HALVED = 256  # A block of fewer windows is not halved just to make more tasks.
_COLUMNS = 256  # A task has up to this many result channels, which share the copy of a patch.
_FEWEST_ROWS = 6  # A tile with fewer rows would keep the multipliers waiting.
_MOST_SPAN = 100_000  # A patch must hold all the pixels under one window.
_WORTH_MIRRORING = 0.75  # Mirroring must leave less of the work, to pay for flipping the result.


def applies(role: str, problem: Problem) -> bool:
    g = problem.geometry
    return math.prod(g.span) <= _MOST_SPAN and math.prod(g.stride) <= _MOST_SPAN


def wins(role: str, problem: Problem) -> bool:
    return True


def cycles(role: str, problem: Problem) -> float:
    """A rough time for one group, for other algorithms to compare their own time with."""
    g, lanes = problem.geometry, problem.lanes
    channels, columns = problem.inputs, problem.outputs
    if role == "input_grad" or (role == "weight_grad" and _mirrors(g, channels, columns, lanes)):
        channels, columns = columns, channels
    sizes = lanes, g.taps, channels, columns
    product = AlongColumns if role == "weight_grad" else best_product(*sizes)
    packing = 8  # Packing the weights takes as long as this many windows.
    return (problem.windows + packing) * product.cycles(*sizes)


def forward(x: Array, w: Array, g: Geometry, target: Target) -> Array:
    kernel = pointwise.convolve if pointwise.suits(g, len(x), *w.shape[-2:]) else _convolve
    y: Array = launch(kernel, target, x, taps_last(w), g=g, backward=False)[0]
    return y


def input_grad(y: Array, w: Array, g: Geometry, target: Target) -> Array:
    kernel = pointwise.convolve if pointwise.suits(g, len(y), *w.shape[-2:]) else _convolve
    x: Array = launch(kernel, target, y, taps_last(w), g=g, backward=True)[0]
    return x


def weight_grad(x: Array, y: Array, g: Geometry, target: Target) -> Array:
    if _mirrors(g, x.shape[-1] // g.groups, y.shape[-1] // g.groups, target.width):
        return flipped(weight_grad(y, x, g.mirrored(), target), g.groups)
    is_product = pointwise.suits(g, len(x), x.shape[-1], y.shape[-1])
    kernel = pointwise.correlate if is_product else _correlate
    return taps_first(launch(kernel, target, x, y, g=g)[0])


def _mirrors(g: Geometry, inputs: int, outputs: int, lanes: int) -> bool:
    """Whether x and y should change places in a weight gradient, to fill the vectors along y.

    At a stride of 1, the convolution from y back to x has the same weight gradient, flipped.
    """
    as_it_is = inputs * ceil_div(outputs, lanes) * math.prod(g.out)
    mirrored = outputs * ceil_div(inputs, lanes) * math.prod(g.size)
    return max(g.stride) == 1 and outputs < lanes and mirrored < _WORTH_MIRRORING * as_it_is


def _flattened(g: Geometry, batch: int) -> Geometry:
    """A pointwise convolution sees the whole batch as one row of pixels."""
    if g.taps > 1 or max(g.stride) > 1 or any(edges != (0, 0) for edges in g.padding):
        return g
    return Geometry((batch * math.prod(g.size),), (1,), (1,), ((0, 0),), (1,), g.groups)


def _with_size(array: Buffer, size: Ints) -> Buffer:
    """The array as images of another size. A reshape outside the kernel would make XLA copy it."""
    channels = array.shape[-1]
    return replace(array, shape=(array.size // (math.prod(size) * channels), *size, channels))


def _correlate(p: Program, x: Buffer, y: Buffer, *, g: Geometry) -> None:
    result, g = weights.gradient_output(p, x, y, g), _flattened(g, x.shape[0])
    correlate(p, result, _with_size(x, g.size), _with_size(y, g.out), g)


class _Plan:
    """How `_convolve` is cut up. A task computes some panels for one block of windows."""

    def __init__(
        self, p: Program, source: Buffer, w: Buffer, result: Buffer, g: Geometry, backward: bool
    ) -> None:
        self._p = p
        self.channels, self.columns = w.shape[1], w.shape[0] // g.groups
        if backward:
            self.channels, self.columns = self.columns, self.channels
        step = (1,) * g.rank if backward else g.stride
        self.result = result
        self._phases = phases_of(g, backward)
        self._reach = reach_of(self._phases, step)

        sizes = g.taps, self.channels, self.columns
        self.product = best_product(p.width, *sizes)(p, *sizes)
        self._rows = self._tile_height()
        grid = (source.shape[0], *self._phases[0].windows)
        self.cycles = g.groups * math.prod(grid) * self.product.cycles(p.width, *sizes)
        self.panels = ceil_div(self.columns, self.product.width)
        self.blocks, self.panels_in_task = self._divide(grid, g.groups)

        self.patch = Patch(p, source, self.blocks, self._reach, self.product.chunk, may_alias=True)
        self.windows = WindowTable(
            p, self._phases, self.blocks, self.patch, self.result, self._rows
        )
        self.product.list_steps(self._phases, self.patch)

    def _tile_height(self) -> int:
        """A somewhat lower tile is the faster if it divides the rows of the result."""
        most = self.product.rows
        heights = range(max(_FEWEST_ROWS, most * 3 // 5), most + 1)
        return max((rows for rows in heights if divides_rows(rows, self._phases)), default=most)

    def _divide(self, grid: Ints, groups: int) -> tuple[Blocks, int]:
        """Large tasks repeat the least work, so they are halved only until there are enough."""
        most, together = _WINDOWS, even_size(self.panels, _COLUMNS // self.product.width)
        while True:
            blocks = blocks_in_cache(grid, self._reach, self.product.chunk, most, self._rows)
            tasks = groups * blocks.count * ceil_div(self.panels, together)
            if tasks >= weights.tasks_for(self.cycles):
                return blocks, together
            if together > 1:
                together = ceil_div(together, 2)
            elif blocks.size >= _FEWEST_HALVED or (tasks % 2 and blocks.size > 4 * self._rows):
                most = ceil_div(min(most, blocks.size), 2)
            else:
                return blocks, together

    def multiply(
        self, corner: tuple[Int, ...], patch: Buffer, result: Buffer, chunk: Int, columns: int
    ) -> None:
        """Multiply every window of a block by the panel."""
        with self._p.loop(len(self._phases)) as phase:
            count = self.windows.count(phase, corner)
            with self._p.loop(count, step=self._rows) as window:
                reads, writes = self.windows.tile(phase, window, count)
                places = Places(patch, reads), Places(result, writes)
                self.product.multiply(phase, chunk, *places, columns)


def _convolve(p: Program, source: Buffer, w: Buffer, *, g: Geometry, backward: bool) -> None:
    """The forward pass of x, or with `backward` the input gradient of y."""
    image = (*g.size, w.shape[1] * g.groups) if backward else (*g.out, w.shape[0])
    output = p.output((source.shape[0], *image))
    w, g = weights.with_flat_taps(w), _flattened(g, source.shape[0])
    before, after = (g.out, g.size) if backward else (g.size, g.out)
    plan = _Plan(p, _with_size(source, before), w, _with_size(output, after), g, backward)
    product = plan.product
    counts = plan.blocks.count, g.groups, ceil_div(plan.panels, plan.panels_in_task)
    with p.tasks(*counts, cycles=plan.cycles) as (block, group, part):
        corner = plan.blocks.corner(block)
        group_weights = w.at(group * (w.size // g.groups))
        result = plan.result.at(dot(corner, plan.windows.result_strides) + group * plan.columns)
        first_panel = part * plan.panels_in_task
        with p.loop(ceil_div(plan.channels, product.chunk)) as chunk:
            channel = group * plan.channels + chunk * product.chunk
            for _, count in p.block(chunk, plan.channels, product.chunk):
                plan.patch.load(corner, channel, count)
            patch = plan.patch.place(corner, channel)
            with p.loop(plan.panels_in_task) as turn, p.when(first_panel + turn < plan.panels):
                for column, columns in p.block(first_panel + turn, plan.columns, product.width):
                    for channels in p.block(chunk, plan.channels, product.chunk):
                        product.pack(group_weights, channels, (column, columns), backward)
                    plan.multiply(corner, patch, result.at(column), chunk, columns)
