"""Which axes of the inputs are free, from `shapes=` and the example."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from pytreenet._base import describe, nearest
from pytreenet.interop.exporting.call import Input
from pytreenet.interop.exporting.sizes import as_line, is_fixed

Shapes = str | Sequence[str | None] | Mapping[str, str | None] | None


@dataclasses.dataclass(frozen=True)
class FreeAxes:
    """Each input's shape as text, such as `("b", "2*t", "8")`, and the example's sizes."""

    shapes: list[tuple[str, ...]]
    example: dict[str, int]


def free_axes(shapes: Shapes, inputs: Sequence[Input]) -> FreeAxes:
    """Read `shapes=`, and check it against the example."""
    found = FreeAxes([], {})
    for each, spec in zip(inputs, _spec_of_each(shapes, inputs), strict=True):
        sizes = [str(size) for size in _parse(spec, each)]
        found.shapes.append(tuple(sizes))
        for axis, size in enumerate(sizes):
            _solve(size, each, axis, found.example)
    return found


def _spec_of_each(shapes: Shapes, inputs: Sequence[Input]) -> list[list[str]]:
    """For each array, the entries of its spec. An array with no spec has a free axis 0."""
    arguments = list(dict.fromkeys(each.argument for each in inputs))
    if isinstance(shapes, str):
        longest = max(each.example.ndim for each in inputs)
        entries = _entries(shapes, longest, "any input")
        return [entries[: each.example.ndim] for each in inputs]
    if isinstance(shapes, list | tuple):
        if len(shapes) != len(arguments):
            raise ValueError(
                f"shapes has {len(shapes)} entries, but the inputs are {', '.join(arguments)}. "
                "Give one string for all of them, or one for each."
            )
        shapes = dict(zip(arguments, shapes, strict=True))
    if not isinstance(shapes, Mapping | None):
        raise TypeError(f'shapes must be a string such as "b, t", not {describe(shapes)}.')

    given = shapes or {}
    known = list(dict.fromkeys([*arguments, *(each.name for each in inputs)]))
    for name in given.keys() - known:
        raise ValueError(f"shapes names {name!r}, which is no input.{nearest(str(name), known)}")
    specs = [given.get(each.name, given.get(each.argument)) for each in inputs]
    pairs = list(zip(inputs, specs, strict=True))
    entries_given = [None if s is None else _entries(s, x.example.ndim, x.name) for x, s in pairs]

    # First axes of one size share a name, as they most likely count the same examples.
    name_of_size: dict[int, str] = {}
    for each, own in zip(inputs, entries_given, strict=True):
        if own and own[0].isidentifier() and own[0] != "_":
            name_of_size.setdefault(len(each.example), own[0])
    taken = {entry for own in entries_given for entry in own or ()}
    names = (name for i in range(len(inputs) + len(taken)) if (name := _batch_name(i)) not in taken)
    for each, own in zip(inputs, entries_given, strict=True):
        if own is None and each.example.ndim and len(each.example) not in name_of_size:
            name_of_size[len(each.example)] = next(names)
    return [
        [name_of_size[size] for size in each.example.shape[:1]] if own is None else own
        for each, own in zip(inputs, entries_given, strict=True)
    ]


def _batch_name(index: int) -> str:
    return f"batch_{index + 1}" if index else "batch"


def _entries(spec: object, rank: int, owner: str) -> list[str]:
    if not isinstance(spec, str):
        raise TypeError(
            f'Each entry of shapes must be a string such as "b, t", not {describe(spec)}.'
        )
    entries = [entry.strip() for entry in spec.strip(" ()[]").split(",")]
    while entries and entries[-1] in ("", "..."):
        entries.pop()
    if len(entries) > rank:
        raise ValueError(
            f"shapes={spec!r} has {len(entries)} axes, and {owner} has at most {rank}."
        )
    return entries


def _parse(entries: list[str], each: Input) -> tuple[object, ...]:
    """The sizes of all the input's axes. Those with no entry, or with "_", are the example's."""
    sizes: list[object] = list(each.example.shape)
    for axis, entry in enumerate(entries):
        if entry == "_":
            continue
        try:
            (sizes[axis],) = jax.export.symbolic_shape(entry)
            is_valid = is_fixed(sizes[axis]) or as_line(sizes[axis]) is not None
        except (ValueError, SyntaxError, ArithmeticError):
            is_valid = False
        if not is_valid:
            raise ValueError(
                f"shapes has {entry!r} for axis {axis} of {each.name}. Expected a name such as "
                '"t", a multiple such as "8*t" or "2*t + 1", or "_" for a fixed size.'
            )
    return tuple(sizes)


def _solve(size: str, each: Input, axis: int, values: dict[str, int]) -> None:
    """Note the value that this axis of the example gives to the name in its size."""
    actual = each.example.shape[axis]
    problem = f"shapes has {size!r} for axis {axis} of {each.name}, where the example has {actual}"
    line = as_line(size)
    if line is None:
        if int(size) != actual:
            raise ValueError(f'{problem}. Write "_" for a fixed size.')
        return
    name, factor, offset = line
    value, rest = divmod(actual - offset, factor)
    if rest or value < 1:
        raise ValueError(f"{problem}. Give an example in which {name} is a whole number above 0.")
    if values.setdefault(name, value) != value:
        raise ValueError(
            f"{problem}, but {name} is {values[name]} on an earlier axis. Give each input a spec "
            'of its own, as in shapes=["b, s", "b, t"].'
        )
