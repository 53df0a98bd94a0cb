"""What `summary` gives, and how it prints."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from pytreenet._base import describe
from pytreenet.display import Table
from pytreenet.inspection.observer import base_of
from pytreenet.inspection.views import Named

_HEADER = "name", "class", "output", "parameters", "bytes", "FLOPs"
_MOST_ROWS = 80


@dataclasses.dataclass(frozen=True)
class Cost:
    """One call of a layer. Each number includes the layers within it.

    `bytes` is the size of the parameters and the buffers. For a module with no call seen,
    `output` and `flops` are None.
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
    def __init__(self, costs: Sequence[Cost]) -> None:
        super().__init__("layer", {cost.name: cost for cost in costs})

    def _table(self) -> Table:
        return Table(_HEADER, [*map(_cells, self.values())], words=3)


class Summary:
    """The whole model's `output`, `parameters`, `trainable`, `bytes` and `flops`.

    `layers` has the same for each call, by name or position, in the order in which they began.
    """

    def __init__(self, total: Cost, layers: Costs, notes: Sequence[str]) -> None:
        self._total, self._notes, self.layers = total, notes, layers
        self.output, self.bytes, self.flops = total.output, total.bytes, total.flops or 0
        self.parameters, self.trainable = total.parameters, total.trainable

    def _table(self) -> Table:
        rows, whole = _shortened([*self.layers.values()])
        frozen = self.parameters - self.trainable
        footer = [
            f"{self.parameters:,} parameters: {self.trainable:,} trainable, {frozen:,} frozen. "
            "A multiply-add is 2 FLOPs.",
            *self._notes,
            *["Some rows are left out: .layers has all."] * (not whole),
        ]
        total = ["total", *_cells(self._total)[1:]]
        return Table(_HEADER, [*rows, total], "\n".join(footer), words=3)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def _cells(cost: Cost) -> list[str]:
    first = base_of(cost.name) == cost.name  # a second call has no arrays of its own
    return [
        "  " * (cost._depth - 1) + cost.name,
        cost.kind,
        "no call seen" if cost.flops is None else describe(cost.output),
        f"{cost.parameters:,}" if first and cost.parameters else "",
        _scaled(cost.bytes, "B") if first and cost.bytes else "",
        _scaled(cost.flops, "") if cost.flops else "",
    ]


def _scaled(number: int, unit: str) -> str:
    """To three figures, in powers of 1000."""
    rounded = float(f"{number:.3g}")
    power = min((len(f"{rounded:.0f}") - 1) // 3, 6)
    return f"{rounded / 1000**power:g} {' kMGTPE'[power].strip()}{unit}".strip()


def _shortened(costs: list[Cost]) -> tuple[list[list[str]], bool]:
    """The rows, and whether they are all. Repeats go first, then depth, then the middle."""
    if len(costs) <= _MOST_ROWS:
        return [*map(_cells, costs)], True
    for depth in range(max(cost._depth for cost in costs), 0, -1):
        rows = _folded([cost for cost in costs if cost._depth <= depth], 1)
        if len(rows) <= _MOST_ROWS:
            return rows, False
    half = _MOST_ROWS // 4
    gap = [f"({len(rows) - 2 * half:,} more)", *[""] * 5]
    return [*rows[:half], gap, *rows[-half:]], False


def _folded(costs: list[Cost], depth: int) -> list[list[str]]:
    """Of numbered layers in a row that are alike throughout, only the first is spelled out."""
    starts = [index for index, cost in enumerate(costs) if cost._depth == depth]
    layers = [costs[start:stop] for start, stop in itertools.pairwise([*starts, len(costs)])]

    def likeness(layer: list[Cost]) -> Any:
        stem, _, last = layer[0].name.rpartition(".")
        facts = [(c.kind, describe(c.output), c.parameters, c.bytes, c.flops) for c in layer]
        return stem, last.isdigit() or last, facts

    rows = []
    for _, group in itertools.groupby(layers, likeness):
        (first, *within), *others = group
        rows += [_cells(first), *_folded(within, depth + 1)]
        if others:
            name = f"({len(others):,} more like {first.name})"
            rows.append(["  " * (depth - 1) + name, *[""] * 5])
    return rows
