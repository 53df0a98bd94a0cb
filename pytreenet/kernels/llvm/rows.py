"""Stream through a channels-last array with full vectors, however few its channels are."""

import math
from collections.abc import Iterator

from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, ceil_div, even_size, round_up, smaller

_LONGEST_ROW = 256  # A row is longer only if a single pixel has more channels.
_ELEMENTS_IN_A_TASK = 32_768
_FEWEST_ROWS_IN_A_TASK = 8
_MOST_TASKS = 32  # Each task has a row of partial sums, and one thread adds those rows up.
_SHORT_SUM = 1024  # A sum of this many rows needs no cutting to stay accurate.


class Rows:
    """An array `(..., channels)` seen as rows of `repeats` whole pixels, shared out among tasks.

    With 20 channels and 16 lanes, a row of 12 pixels is 15 full vectors. A *table* has an entry for
    each column of such a row, so it holds a value for each channel 12 times over.
    """

    def __init__(self, p: Program, array: Buffer) -> None:
        self._p, self.channels = p, array.shape[-1]
        self.pixels = array.size // self.channels
        most = max(1, _LONGEST_ROW // self.channels)
        divisors = [count for count in range(1, most + 1) if self.pixels % count == 0]
        self.repeats = max(divisors, key=lambda n: (n * self.channels % p.width == 0, n))
        self._length, self._rows = self.repeats * self.channels, self.pixels // self.repeats
        share = max(
            _ELEMENTS_IN_A_TASK // self._length,
            _FEWEST_ROWS_IN_A_TASK,
            ceil_div(self._rows, _MOST_TASKS),
        )
        # Rounding errors grow with the length of a sum, so a huge sum is cut into more tasks.
        self._share = even_size(self._rows, min(share, max(_SHORT_SUM, math.isqrt(self.pixels))))
        self.tasks = ceil_div(self._rows, self._share)
        self.vectors = self._rows * ceil_div(self._length, p.width)
        self._table_size = round_up(self._length, 16)  # Tasks then share no cache line.

    def count(self, task: Int) -> Int:
        """The number of rows that a task has."""
        return smaller(self._share, self._rows - task * self._share)

    def of_task(self, task: Int) -> Iterator[tuple[Int, Int]]:
        """Each row of a task, as its number within the task and its offset in the array."""
        with self._p.loop(self.count(task)) as number:
            yield number, (task * self._share + number) * self._length

    def columns(self) -> Iterator[tuple[Int, int]]:
        """Each vector of a row, as its first column and its number of lanes."""
        return self._p.blocks(self._length, self._p.width)

    def each_channel(self) -> Iterator[tuple[Int, int]]:
        """A phase of one task that visits each vector of channels, like `columns`."""
        with self._p.tasks(1, cycles=0):
            yield from self._p.blocks(self.channels, self._p.width)

    def table(self) -> Buffer:
        return self._p.shared(self._table_size)

    def repeat(self, table: Buffer, channel: Int, lanes: int, value: Vector) -> None:
        """Set a table's entries for a vector of channels."""
        with self._p.loop(self.repeats) as pixel:
            table.store(pixel * self.channels + channel, value, lanes)

    def partials(self) -> Buffer:
        """A table for each task, in which it sums its rows."""
        return self._p.shared(self.tasks, self._table_size)

    def zeroed(self, partials: Buffer, task: Int) -> Buffer:
        """A task's own table among `partials`, set to zero."""
        partials.fill(task * self._table_size, self._table_size)
        return partials.at(task * self._table_size)

    def parts(self, channel: Int) -> Iterator[tuple[Int, Int]]:
        """Each place in `partials` that holds a part of a channel, as its task and its offset."""
        with self._p.loops(self.tasks, self.repeats) as (task, pixel):
            yield task, task * self._table_size + pixel * self.channels + channel

    def total(self, partials: Buffer, channel: Int, lanes: int) -> Vector:
        """The sum of all parts of a vector of channels."""
        total = self._p.variable()
        for _, offset in self.parts(channel):
            total.value = total.value + partials.load(offset, lanes)
        return total.value
