"""What `summary` returns, and how that prints.

Users' pickles name these classes and their attributes.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from pytreenet._base import describe
from pytreenet.display import Table
from pytreenet.inspection.observer import layer_of
from pytreenet.inspection.views import Named

_HEADER = "name", "class", "output", "parameters", "bytes", "FLOPs"
_MOST_ROWS = 80
_SI_PREFIXES = "", "k", "M", "G", "T", "P", "E"


@dataclasses.dataclass(frozen=True)
class Cost:
    """One call of a layer. Each number includes the layers within it.

    `kind` is the layer's class name, and `output` has the output's shapes. `bytes` is the size of
    the parameters and the buffers. If no call of a module was seen, `output` and `flops` are None.
    """

    name: str
    kind: str
    output: Any
    parameters: int
    trainable: int
    bytes: int
    flops: int | None
    _depth: int = dataclasses.field(repr=False)


class Costs(Named[Cost]):
    """The cost of each call, by name or position."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        super().__init__("layer", {cost.name: cost for cost in costs})

    def _table(self) -> Table:
        return Table(_HEADER, [_cells(cost) for cost in self.values()], words=3)


class Summary:
    """The whole model's `output`, `parameters`, `trainable`, `bytes` and `flops`.

    `layers` has the same for each call, by name or position, in the order in which calls began.
    """

    def __init__(self, total: Cost, layers: Costs, notes: Sequence[str]) -> None:
        self._total, self._notes, self.layers = total, notes, layers
        self.output, self.bytes, self.flops = total.output, total.bytes, total.flops or 0
        self.parameters, self.trainable = total.parameters, total.trainable

    def _table(self) -> Table:
        costs = list(self.layers.values())
        is_too_long = len(costs) > _MOST_ROWS
        rows = _shortened_rows(costs) if is_too_long else [_cells(cost) for cost in costs]
        frozen = self.parameters - self.trainable
        footer = [
            f"{self.parameters:,} parameters: {self.trainable:,} trainable, {frozen:,} frozen. "
            "A multiply-add is 2 FLOPs.",
            *self._notes,
        ]
        if is_too_long:
            footer.append("Some rows are left out: .layers has all.")
        total = ["total", *_cells(self._total)[1:]]
        return Table(_HEADER, [*rows, total], "\n".join(footer), words=3)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def _cells(cost: Cost) -> list[str]:
    """The table's row for one call. Only a layer's first call shows its parameters and bytes."""
    is_first_call = layer_of(cost.name) == cost.name
    return [
        _indented(cost.name, cost._depth),
        cost.kind,
        "no call seen" if cost.flops is None else describe(cost.output),
        f"{cost.parameters:,}" if is_first_call and cost.parameters else "",
        _with_si_prefix(cost.bytes, "B") if is_first_call and cost.bytes else "",
        _with_si_prefix(cost.flops, "") if cost.flops else "",
    ]


def _indented(text: str, depth: int) -> str:
    return "  " * (depth - 1) + text


def _remark(text: str) -> list[str]:
    """A row with text in its first column only."""
    return [text] + [""] * (len(_HEADER) - 1)


def _with_si_prefix(number: int, unit: str) -> str:
    """The number to three figures, in powers of 1000: "46.8 MB" for 46,796,608 and "B"."""
    rounded = float(f"{number:.3g}")
    digits = len(f"{rounded:.0f}")
    power = min((digits - 1) // 3, len(_SI_PREFIXES) - 1)
    return f"{rounded / 1000**power:g} {_SI_PREFIXES[power]}{unit}".strip()


def _shortened_rows(costs: list[Cost]) -> list[list[str]]:
    """At most `_MOST_ROWS` rows. Repeated layers go first, then the deepest, then the middle."""
    for depth in range(max(cost._depth for cost in costs), 0, -1):
        rows = _rows_without_repeats([cost for cost in costs if cost._depth <= depth], 1)
        if len(rows) <= _MOST_ROWS:
            return rows
    at_each_end = _MOST_ROWS // 4
    gap = _remark(f"({len(rows) - 2 * at_each_end:,} more)")
    return [*rows[:at_each_end], gap, *rows[-at_each_end:]]


def _rows_without_repeats(costs: list[Cost], depth: int) -> list[list[str]]:
    """The rows for the calls at `depth` and beneath, where a run of equal layers shows its first.

    So twelve equal blocks become the rows of "h.0", and then "(11 more like h.0)".
    """
    starts = [index for index, cost in enumerate(costs) if cost._depth == depth]
    subtrees = [costs[start:stop] for start, stop in itertools.pairwise([*starts, len(costs)])]
    rows = []
    for _, equal_subtrees in itertools.groupby(subtrees, _likeness):
        shown, *repeats = equal_subtrees
        rows.append(_cells(shown[0]))
        rows += _rows_without_repeats(shown[1:], depth + 1)
        if repeats:
            rows.append(_remark(_indented(f"({len(repeats):,} more like {shown[0].name})", depth)))
    return rows


def _likeness(subtree: list[Cost]) -> tuple[Any, ...]:
    """A key that is equal for numbered siblings whose rows differ only in their names."""
    parent, _, last = subtree[0].name.rpartition(".")
    figures = [
        (cost.kind, describe(cost.output), cost.parameters, cost.bytes, cost.flops)
        for cost in subtree
    ]
    return parent, None if last.isdigit() else last, figures
