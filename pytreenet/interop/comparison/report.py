"""What `compare` returns: which layer departs first, why, and the table."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from pytreenet._base import printable
from pytreenet.display import Table
from pytreenet.extend import check_number

# The errors of all earlier layers together may be this many times the tolerance. A layer's own
# error that is this many times below the tolerance is taken for rounding.
_GROWTH = 10


class Row(NamedTuple):
    """One call of a layer. Its numbers are None if it could not be compared."""

    name: str  # the path, with "#1" for the second call
    path: str
    shapes: str = ""
    difference: float | None = None  # of the outputs, in a plain run
    own: float | None = None  # the same, when every earlier layer gives PyTorch's output
    input: float | None = None  # of the inputs, in that second run
    note: str = ""
    caller: str | None = None
    is_random: bool = False
    modes: tuple[bool, bool] = (False, False)  # whether ours and PyTorch's are in training mode
    unpaired: int = 0  # how many arrays of our output have no partner in PyTorch's


class _Path(str):
    """The model's own path is "", and `if comparison.first_mismatch:` must not pass over it."""

    def __bool__(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Each layer's difference from its original. Printing it shows a table.

    A difference is the largest `|ours - theirs| / (|theirs| + rms(theirs))` in a layer's output. A
    layer departs if its own difference is over `tolerance`. It also departs if its difference with
    all that it has inherited is over ten times that, unless no layer so far has added more than
    rounding does.
    """

    rows: tuple[Row, ...]  # in the order in which our layers finished
    tolerance: float
    unequal_arrays: tuple[str, ...]  # names in both `state_dict`s, with other values
    unpaired_arrays: tuple[str, ...]  # names in only one of them

    def __post_init__(self) -> None:
        if all(row.difference is None for row in self.rows):
            raise ValueError(
                "There is nothing to compare, because no layer on both sides gave an array. "
                "Return arrays, or tuples or dicts of them."
            )

    @property
    def first_mismatch(self) -> str | None:
        """The path of the first layer to finish that departs, or None. The model's own is ""."""
        row = self._first()
        return None if row is None else row.path or _Path()

    def with_tolerance(self, tolerance: float) -> "Comparison":
        """The same measurements, judged by another tolerance."""
        return dataclasses.replace(self, tolerance=check_number(tolerance, "tolerance", 0))

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _has_grown(self, row: Row) -> bool:
        return (row.difference or 0) > _GROWTH * self.tolerance

    def _first(self) -> Row | None:
        is_only_rounding = True
        for row in self.rows:
            own = row.own or 0
            is_only_rounding &= own <= self.tolerance / _GROWTH
            if own > self.tolerance or (self._has_grown(row) and not is_only_rounding):
                return row
        return None

    def _table(self) -> Table:
        first, lines = self._first(), []
        for row in self.rows:
            marks = ["FIRST MISMATCH"] if row is first else []
            if row is not first and (row.own or 0) > self.tolerance:
                marks.append("departs")
            if row.modes[0] != row.modes[1]:
                marks.append("modes differ")
            if any(_owner(name) == row.path for name in self.unequal_arrays):
                marks.append("weights differ")
            note = "; ".join(filter(None, [*marks, row.note]))
            numbers = _number(row.difference), _number(row.own)
            lines.append([row.name or "(model)", row.shapes, *numbers, note])
        sentences = self._agreement() if first is None else self._diagnosis(first)
        footer = "\n".join(map(printable, ["", *sentences, *self._warnings()]))
        return Table(("layer", "output", "difference", "own", "note"), lines, footer, words=5)

    def _agreement(self) -> list[str]:
        compared = sum(row.difference is not None for row in self.rows)
        sentences = [f"No layer departs, at a tolerance of {self.tolerance:.1g}."]
        if grown := list(filter(self._has_grown, self.rows)):
            sentences.append(
                "Each layer is right to within rounding, but the model magnifies that to "
                f"{_number(grown[-1].difference)} at {_called(grown[-1].name)}."
            )
        if compared < len(self.rows):
            sentences.append(f"Only {compared} of these {len(self.rows)} rows could be compared.")
        whole = next((row for row in self.rows if row.name == ""), None)
        if whole is not None and (whole.difference is None or whole.unpaired):
            part = "The" if whole.difference is None else "A part of the"
            sentences.append(
                f"{part} model's own output was not compared, so a fault there is unseen. "
                "Return arrays with the same names, or in the same order, on both sides."
            )
        return sentences

    def _diagnosis(self, row: Row) -> list[str]:
        """Sentences that name the first layer that departs, and the likeliest cause."""
        assert row.difference is not None and row.own is not None
        size = max(row.difference, row.own)
        how = f": {row.note}" if size == math.inf else f", by {_number(size)}"
        sentences = [f"The first to depart is {_called(row.name)}{how}.", self._cause(row)]
        whole = [each for each in self.rows if each.name == "" and each.difference is not None]
        if whole and not self._has_grown(whole[0]):
            sentences.append(f"The model's output differs by only {_number(whole[0].difference)}.")
        return sentences

    def _cause(self, row: Row) -> str:
        earlier = self.rows[: self.rows.index(row)]
        if (row.own or 0) <= self.tolerance:
            largest = max([*earlier, row], key=lambda each: each.own or 0)
            return (
                "No layer so far is off by itself, so small errors have grown with depth. The "
                f"largest is that of {_called(largest.name)}, {_number(largest.own)}."
            )
        if row.caller is not None and (row.input or 0) > self.tolerance:
            siblings = [each.name for each in earlier if each.caller == row.caller]
            place = f"between {siblings[-1]} and" if siblings else "before it calls"
            return (
                f"Its inputs differ already. Look at what {_called(row.caller)} does {place} "
                f"{row.name}."
            )
        if row.is_random:
            return "It draws random numbers, which the two never share. Call eval() on both."
        if row.modes[0] != row.modes[1]:
            ours, theirs = ("training" if mode else "eval" for mode in row.modes)
            return f"It is in {ours} mode here and in {theirs} mode in PyTorch."
        if own_arrays := [name for name in self.unequal_arrays if _is_within(name, row.path)]:
            return f"It has other values in {_some(own_arrays)}."
        children = [each for each in earlier if each.caller == row.path]
        if children and all(each.own is not None for each in children):
            return "Its layers agree, so look at what its own forward does with their outputs."
        return "Look at its options and its forward."

    def _warnings(self) -> list[str]:
        sentences = []
        if self.unequal_arrays:
            sentences.append(
                f"The weights differ: {_some(self.unequal_arrays)}. "
                "Use model = model.load_state_dict(torch_module.state_dict())."
            )
        if self.unpaired_arrays:
            sentences.append(f"Only one state_dict has {_some(self.unpaired_arrays)}.")
        if any(row.modes[0] != row.modes[1] for row in self.rows):
            sentences.append("The modes differ. Call eval() on both, or train() on both.")
        if both_nan := [row.name for row in self.rows if row.note == "NaN on both sides"]:
            sentences.append(f"Both give NaN from {_called(both_nan[0])} on, which hides faults.")
        return sentences


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1e}" if value else "0"


def _called(name: str) -> str:
    return name or "the model itself"


def _owner(array_name: str) -> str:
    return array_name.rpartition(".")[0]


def _is_within(array_name: str, path: str) -> bool:
    return not path or array_name.startswith(f"{path}.")


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
