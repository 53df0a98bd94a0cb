"""The capture for a call whose sizes `jax.export` leaves open.

Such a call is traced once for all sizes, so one capture has to serve every size that the model
takes. We look for a size at which PyTorch's code does something else, and refuse if there is one.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from pytreenet._base import printable
from pytreenet.interop.importing.captures import Capture, Request
from pytreenet.interop.importing.recording import Shapes
from pytreenet.interop.importing.sizes import is_free

_TRIED_SIZES = (*range(2, 258), *(2**power + more for power in range(9, 17) for more in (0, 1)))
_SIZE_WITHOUT_EXAMPLE = 8


def capture_with_free_sizes(request: Request, shapes: Shapes) -> Capture:
    free = [
        (at, axis)
        for at, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if is_free(size)
    ]
    example = request.module._source.examples.get(tuple(map(len, shapes)))
    hints = {
        str(shapes[at][axis]): max(example[at][axis], 2) if example else _SIZE_WITHOUT_EXAMPLE
        for at, axis in free
    }
    capture = request.capture(_with_numbers(shapes, hints), free)
    for name in hints:
        for size, place in _sizes_that_break(capture, shapes, hints, name):
            others = _with_numbers(shapes, hints | {name: size})
            if _does_something_else(request, capture, others):
                raise NotImplementedError(
                    f"{type(request.module).__name__} does something else when {name} is {size} "
                    f"than when it is {hints[name]}, at {printable(place)}. So that size cannot be "
                    "left free: give it a number in shapes=."
                )
    return capture


def _with_numbers(shapes: Shapes, numbers: dict[str, int]) -> Shapes:
    return tuple(tuple(numbers[str(x)] if is_free(x) else x for x in shape) for shape in shapes)


def _sizes_that_break(
    capture: Capture, shapes: Shapes, hints: dict[str, int], name: str
) -> Iterator[tuple[int, str]]:
    """For each place that has a condition on one free size, a few sizes that break the condition.

    These are the nearest ones to the example's on either side, and the nearest multiple of it.
    """
    found = set()
    tried = {*_TRIED_SIZES, 2 * hints[name], *_sizes_named_in(capture.conditions)}
    for size in sorted(tried, key=lambda x: abs(x - hints[name])):
        is_near = abs(size - hints[name]) <= 2 or size == 2 * hints[name]
        others = _with_numbers(shapes, hints | {name: size})
        place = capture.broken_condition(others, ask_layers=is_near)
        kind = place, size > hints[name], size == 2 * hints[name]
        if place is not None and kind not in found:
            found.add(kind)
            yield size, place


def _sizes_named_in(conditions: Iterable[Any]) -> Iterator[int]:
    """The sizes at which a condition such as `t == 384` or `4 * t < 3000` may turn."""
    for condition in conditions:
        numbers = {abs(int(atom)) for atom in condition.atoms() if atom.is_Integer} - {0}
        turns = {number // divisor for number in numbers for divisor in (1, *numbers)}
        near = (turn + step for turn in turns for step in (-1, 0, 1))
        yield from (size for size in near if 2 <= size <= _TRIED_SIZES[-1])


def _does_something_else(request: Request, capture: Capture, shapes: Shapes) -> bool:
    try:
        other = request.capture(shapes)
    except Exception:  # The model does not take these shapes, so it is no fault if a file does not.
        return False
    return other.work(shapes) != capture.work(shapes)
