"""How `products.py` cuts a matrix product into tasks, steps and tiles."""

from dataclasses import dataclass

from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.tiles import tile_shape
from pytreenet.kernels.llvm.values import ceil_div, even_size, round_up

TASK_CYCLES = 40_000  # A smaller task is not worth handing to another thread.

_WIDEST_GROUP = 128
_LONGEST_STEP = 256  # The panels of a group then take 128 KB.
_TALLEST_BAND = 512

# A transposed left operand is copied too, so both copies and the sums must fit the cache.
_LONGEST_COPIED_STEP = 96  # A panel then takes at most 24 KB, and fits the first-level cache.
_TALLEST_COPIED_BAND = 256
_VECTORS_IN_A_COPIED_GROUP = 16  # Processors with wider vectors also have larger caches.

# Smaller tasks copy more in all. So a product is cut up only until it has this many.
_ENOUGH_TASKS = 8

# The inner dimension is cut only if a band is this short, and the sum this long.
_SHORT_BAND = 128
_SHORTEST_CUT_SUM = 512


@dataclass(frozen=True)
class Cut:
    """The sizes of a tile, of a task's band and group, and of a step.

    A small result of a long sum has too few blocks for all tasks. Then the inner dimension is cut
    into `parts` too, each of `share` elements, and each part gives a result of its own.
    """

    tile_rows: int
    tile_columns: int
    band: int
    group: int
    step: int
    share: int
    parts: int
    cycles: float

    @staticmethod
    def of(p: Program, left: Matrix, right: Matrix) -> "Cut":
        (rows, depth), columns = left.shape, right.shape[1]
        most_rows, tile_columns = tile_shape(p, columns)
        tile_rows = even_size(rows, most_rows)
        # Copying the right operand costs about as much as multiplying 8 more rows.
        cycles = (rows + 8) * depth * ceil_div(columns, p.width) / 2
        wanted = max(1, min(_ENOUGH_TASKS, int(cycles // TASK_CYCLES)))
        widest = _VECTORS_IN_A_COPIED_GROUP * p.width if left.transposed else _WIDEST_GROUP
        tallest = _TALLEST_COPIED_BAND if left.transposed else _TALLEST_BAND
        longest = _LONGEST_COPIED_STEP if left.transposed else _LONGEST_STEP

        bands, groups, parts = ceil_div(rows, tallest), ceil_div(columns, widest), 1
        while bands * groups * parts < wanted:
            band, group = rows // bands, columns // groups
            if left.transposed and band <= _SHORT_BAND and depth // parts >= _SHORTEST_CUT_SUM:
                parts *= 2
            elif band >= 2 * group or group < 2 * tile_columns:
                bands *= 2
            else:
                groups *= 2
        tasks = bands * groups * parts
        if left.transposed and tasks % 2 and 1 < tasks < 2 * _ENOUGH_TASKS:
            bands += 1  # One of two cores would be idle during the last of these few tasks.
        share = ceil_div(depth, parts)
        return Cut(
            tile_rows,
            tile_columns,
            band=round_up(ceil_div(rows, bands), tile_rows),
            group=round_up(ceil_div(columns, groups), tile_columns),
            step=even_size(share, longest),
            share=share,
            parts=ceil_div(depth, share),
            cycles=cycles,
        )
