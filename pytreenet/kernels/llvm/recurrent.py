"""A recurrent layer over a whole sequence, forward and backward through time.

A task takes a few sequences through every step, so that no step waits for another thread. A step
is one product with the packed `weight_hh`, which stays in the cache, and the cell's arithmetic.

The forward pass saves the gates before their activations, and the state before each step. The
backward pass computes the activations again, and writes the gates' gradient over the gates. The
weights' gradients are then large products over all steps, and are left to the dense kernels.

Sequences are `(..., time, batch, size)`, and states `(..., batch, size)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytreenet.kernels.llvm.functions import relu, sigmoid, tanh
from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.products import add_products
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import Tile
from pytreenet.kernels.llvm.values import (
    Int,
    Truth,
    Vector,
    ceil_div,
    even_size,
    round_up,
    smaller,
    where,
)

Vectors = Sequence[Vector]

# This takes the new state's gradient, and gives the gradients of the gates, the bypass and the old
# state. The old state's gradient leaves out what reaches h through the gates.
PullBack = Callable[[Vectors], tuple[Vectors, Vectors, Sequence[Vector | float]]]


def _lstm(gates: Vectors, bypass: Vectors, state: Vectors) -> tuple[Vectors, PullBack]:
    write, forget, read = (sigmoid(gates[i]) for i in (0, 1, 3))
    candidate = tanh(gates[2])
    c = forget * state[1] + write * candidate
    squashed = tanh(c)

    def pull_back(d_new: Vectors) -> tuple[Vectors, Vectors, Sequence[Vector | float]]:
        dh = d_new[0]
        dc = d_new[1] + dh * read * (1.0 - squashed * squashed)
        d_gates = (
            dc * candidate * write * (1.0 - write),
            dc * state[1] * forget * (1.0 - forget),
            dc * write * (1.0 - candidate * candidate),
            dh * squashed * read * (1.0 - read),
        )
        return d_gates, (), (0.0, dc * forget)

    return (read * squashed, c), pull_back


def _gru(gates: Vectors, bypass: Vectors, state: Vectors) -> tuple[Vectors, PullBack]:
    reset, keep = (sigmoid(bypass[i] + gates[i]) for i in (0, 1))
    candidate = tanh(bypass[2] + reset * gates[2])

    def pull_back(d_new: Vectors) -> tuple[Vectors, Vectors, Sequence[Vector | float]]:
        (dh,) = d_new
        d_candidate = dh * (1.0 - keep) * (1.0 - candidate * candidate)
        d_reset = d_candidate * gates[2] * reset * (1.0 - reset)
        d_keep = dh * (state[0] - candidate) * keep * (1.0 - keep)
        return (d_reset, d_keep, d_candidate * reset), (d_reset, d_keep, d_candidate), (dh * keep,)

    return (candidate + keep * (state[0] - candidate),), pull_back


def _rnn_tanh(gates: Vectors, bypass: Vectors, state: Vectors) -> tuple[Vectors, PullBack]:
    h = tanh(gates[0])
    return (h,), lambda d_new: ((d_new[0] * (1.0 - h * h),), (), (0.0,))


def _rnn_relu(gates: Vectors, bypass: Vectors, state: Vectors) -> tuple[Vectors, PullBack]:
    return (relu(gates[0]),), lambda d_new: ((where(gates[0] <= 0.0, 0.0, d_new[0]),), (), (0.0,))


_CELLS = {"LSTM": _lstm, "GRU": _gru, "RNN_TANH": _rnn_tanh, "RNN_RELU": _rnn_relu}


@dataclass(frozen=True)
class _Plan:
    """How the sequences are shared out: `rows` to a task, in tiles of `tile_rows`."""

    sequences: int
    steps: int
    batch: int
    rows: int
    tile_rows: int
    cycles: float

    @staticmethod
    def of(p: Program, gates: Buffer, weight: Buffer) -> "_Plan":
        steps, batch, size = gates.shape[-3:]
        sequences = gates.size // (steps * size)
        # A weight that outgrows the second-level cache needs more rows to pay for each reading.
        tallest = 8 if p.registers > 16 else 6
        most = tallest if weight.size <= 2**17 else 4 * tallest
        # The spare rows of the last task are multiplied too, and so smaller tasks may be faster.
        sizes = range(most, 2 * most // 3 - 1, -1)
        rows = min(sizes, key=lambda size: round_up(sequences, 2 * size))
        rows = even_size(sequences, min(rows, ceil_div(sequences, 2)))
        tile_rows = even_size(rows, tallest)
        cycles = steps * max(sequences, 4) * weight.size / p.width
        return _Plan(sequences, steps, batch, round_up(rows, tile_rows), tile_rows, cycles)

    @property
    def tasks(self) -> int:
        return ceil_div(self.sequences, self.rows)

    def line(self, sequence: Int, step: Int) -> Int:
        """The number of a sequence's row at a step."""
        return (sequence // self.batch * self.steps + step) * self.batch + sequence % self.batch


class _Packed:
    """The right operand of each step's product. The constructor adds a phase that packs it."""

    def __init__(self, p: Program, plan: _Plan, matrix: Matrix) -> None:
        self._p, self._plan = p, plan
        self._depth, self._columns = depth, columns = matrix.shape
        most = min(8, (p.registers - 1) // (plan.tile_rows + 1))
        self._stride = stride = even_size(ceil_div(columns, p.width), most) * p.width
        self._panels = p.shared(round_up(columns, stride), depth)
        with p.tasks(ceil_div(columns, stride), cycles=depth * columns / 4) as (number,):
            for column, width in p.block(number, columns, stride):
                matrix.at(0, column).pack(p, self._panels.at(column * depth), stride, depth, width)

    def multiply(self, result: Buffer, left: Buffer, add: bool) -> None:
        """`result = left @ matrix`, or `+=`, for private buffers with a task's rows."""
        p, plan = self._p, self._plan
        for column, width in p.blocks(self._columns, self._stride):
            with p.loop(plan.rows, step=plan.tile_rows) as top:
                corner = Matrix(result).at(top, column).buffer
                places = [corner.at(row * result.shape[1]) for row in range(plan.tile_rows)]
                tile, panel = Tile(p, plan.tile_rows, width), self._panels.at(column * self._depth)
                if add:
                    tile.load(places.__getitem__)
                add_products(p, tile, Matrix(left).at(top, 0), panel, self._stride, self._depth)
                tile.store(places.__getitem__)


@dataclass(frozen=True)
class _Units:
    """A vector of hidden units, `count` of them from `first` on, in rows of whole gates."""

    hidden: int
    first: Int
    count: int

    def _places(self, buffer: Buffer, row: Int) -> list[Buffer]:
        start = buffer.at(row * buffer.shape[-1] + self.first)
        return [start.at(gate) for gate in range(0, buffer.shape[-1], self.hidden)]

    def _all_places(self, buffers: Sequence[Buffer | None], row: Int) -> list[Buffer]:
        given = [buffer for buffer in buffers if buffer is not None]
        return [place for buffer in given for place in self._places(buffer, row)]

    def load(self, row: Int, *buffers: Buffer | None) -> list[Vector]:
        """These units of each gate in a row, of one buffer after another."""
        return [place.load(0, self.count) for place in self._all_places(buffers, row)]

    def store(self, row: Int, values: Vectors, *buffers: Buffer | None) -> None:
        """The inverse of `load`. If no buffer is given, the values are dropped."""
        places = self._all_places(buffers, row)
        if places:
            for place, value in zip(places, values, strict=True):
                place.store(0, value, self.count)

    def prefetch(self, row: Int, *buffers: Buffer | None) -> None:
        for buffer in buffers:
            for place in self._all_places([buffer], row):
                place.prefetch(0)


def _is_running(running: Buffer | None, line: Int) -> Truth:
    return True if running is None else running.integer(line) > 0


def forward(
    p: Program,
    weight: Buffer,
    drive: Buffer,
    bypass: Buffer | None,
    running: Buffer | None,
    *start: Buffer,
    mode: str,
    reverse: bool,
    save: bool,
) -> None:
    """Each step's h and the last state. With `save`, also the gates and the earlier states."""
    plan, (size, hidden) = _Plan.of(p, drive, weight), weight.shape
    y = p.output((*drive.shape[:-1], hidden))
    last = [p.output(part.shape) for part in start]
    all_gates = p.output(drive.shape, reuse=drive) if save else None
    before = [p.output(y.shape) for _ in start] if save else []
    packed = _Packed(p, plan, Matrix(weight, transposed=True))
    state, product = [p.private(plan.rows, hidden) for _ in start], p.private(plan.rows, size)

    with p.tasks(plan.tasks, cycles=plan.cycles) as (task,):
        first = task * plan.rows
        rows = smaller(plan.rows, plan.sequences - first)
        state[0].fill(0, state[0].size)  # The last task's spare rows are multiplied too.
        for own, given in zip(state, start, strict=True):
            p.copy(own, given.at(first * hidden), rows * hidden)
        with p.loop(plan.steps) as done:
            packed.multiply(product, state[0], add=False)
            with p.loop(rows) as row:
                line = plan.line(first + row, plan.steps - 1 - done if reverse else done)
                live, ahead = _is_running(running, line), -plan.batch if reverse else plan.batch
                for at, count in p.blocks(hidden, p.width):
                    units = _Units(hidden, at, count)
                    units.prefetch(line + ahead, drive, bypass, y, *before)
                    terms = zip(units.load(line, drive), units.load(row, product), strict=True)
                    gates, old = [a + b for a, b in terms], units.load(row, *state)
                    new, _ = _CELLS[mode](gates, units.load(line, bypass), old)
                    units.store(line, gates, all_gates)
                    units.store(line, old, *before)
                    units.store(line, [where(live, new[0], 0.0)], y)
                    kept = [where(live, *both) for both in zip(new, old, strict=True)]
                    units.store(row, kept, *state)
        for own, result in zip(state, last, strict=True):
            p.copy(result.at(first * hidden), own, rows * hidden)


def backward(
    p: Program,
    weight: Buffer,
    all_gates: Buffer,
    bypass: Buffer | None,
    running: Buffer | None,
    dy: Buffer | None,
    *states: Buffer,
    mode: str,
    reverse: bool,
) -> None:
    """The gradients of the gates, the first state, and the bypass if there is one.

    `states` are the parts of the state before each step, and then the gradients of the last state.
    """
    plan, (size, hidden) = _Plan.of(p, all_gates, weight), weight.shape
    before, d_last = states[: len(states) // 2], states[len(states) // 2 :]
    d_all_gates = p.output(all_gates.shape, reuse=all_gates)
    d_start = [p.output(part.shape) for part in d_last]
    d_all_bypass = None if bypass is None else p.output(bypass.shape, reuse=bypass)
    packed = _Packed(p, plan, Matrix(weight))
    d_state, d_product = [p.private(plan.rows, hidden) for _ in d_last], p.private(plan.rows, size)

    with p.tasks(plan.tasks, cycles=plan.cycles) as (task,):
        first = task * plan.rows
        rows = smaller(plan.rows, plan.sequences - first)
        for buffer in (d_state[0], d_product):  # The last task's spare rows are multiplied too.
            buffer.fill(0, buffer.size)
        for own, given in zip(d_state, d_last, strict=True):
            p.copy(own, given.at(first * hidden), rows * hidden)
        with p.loop(plan.steps) as done:
            with p.loop(rows) as row:
                line = plan.line(first + row, done if reverse else plan.steps - 1 - done)
                live, ahead = _is_running(running, line), plan.batch if reverse else -plan.batch
                for at, count in p.blocks(hidden, p.width):
                    units = _Units(hidden, at, count)
                    units.prefetch(line + ahead, all_gates, bypass, dy, *before)
                    gates, old = units.load(line, all_gates), units.load(line, *before)
                    _, pull_back = _CELLS[mode](gates, units.load(line, bypass), old)
                    carried = units.load(row, *d_state)
                    dh = sum(units.load(line, dy), carried[0])
                    d_gates, d_bypass, d_old = pull_back([dh, *carried[1:]])
                    d_gates = [where(live, value, 0.0) for value in d_gates]
                    units.store(line, d_gates, d_all_gates)
                    units.store(row, d_gates, d_product)
                    units.store(line, [where(live, value, 0.0) for value in d_bypass], d_all_bypass)
                    both = zip(d_old, carried, strict=True)
                    units.store(row, [where(live, new, kept) for new, kept in both], *d_state)
            packed.multiply(d_state[0], d_product, add=True)
        for own, result in zip(d_state, d_start, strict=True):
            p.copy(result.at(first * hidden), own, rows * hidden)
