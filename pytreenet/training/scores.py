"""Metrics that are modules, on their way from the compiled step to a value for the whole data.

The step gives a summary of each batch, and the host puts those together.

| metric | a batch's summary | what the host keeps |
|---|---|---|
| most stock ones | a few sums | their totals, in float64 |
| `AUROC` | a row for each example | all rows |
| a user's | the output and the target | the arrays of the metric, which it updates with them |
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pytreenet import metrics as stock
from pytreenet._base import describe
from pytreenet.core import Module
from pytreenet.training.members import fill_rows
from pytreenet.training.metrics import Metrics, has_state
from pytreenet.training.tally import on_host


class Summary(NamedTuple):
    """Marks a metric's summary among a batch's values, which are otherwise scalars."""

    content: Any


# For each metric's name, the content of a summary for each microbatch.
Summaries = dict[str, list[Any]]


def summarised(name: str, metric: Any, output: Any, target: Any) -> Summary:
    if _is_stock(metric):
        return Summary(stock.summary_of(metric, output, target))
    after = jax.eval_shape(_updated, metric, output, target)
    if jax.tree.structure(after) != jax.tree.structure(metric):  # type: ignore[operator]
        raise TypeError(
            f"The update of the metric {name!r} must give the next metric, with the same fields, "
            f"and it gave {describe(after)}. Mark it @ptn.stateful, return nothing from it, and "
            "start each field that it writes as an array."
        )
    return Summary((output, target))


def shape_of_result(metric: Any, summary: Any, member_axes: int) -> tuple[int, ...] | None:
    """The shape of one model's result, from the shapes of a summary. None if that cannot be known.

    The summary of an ensemble has one of `member_axes`, and a single model's has none.
    """
    of_one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[member_axes:], x.dtype), summary)
    if _is_stock(metric):
        return np.shape(stock.result_of(metric, np.zeros(of_one.shape)))
    try:
        return tuple(jax.eval_shape(lambda pair: _updated(metric, *pair).compute(), of_one).shape)
    except Exception:  # A user's `compute` runs on the host, and may fail in any way when traced.
        return None


def _is_stock(metric: Any) -> bool:
    """A subclass with an `update` or a `compute` of its own is a user's metric."""
    methods = type(metric).update, type(metric).compute
    is_ours = all(method.__module__.startswith(stock.__name__) for method in methods)
    return is_ours and isinstance(metric, stock.Summed | stock.Collected)


@jax.jit
def _updated(metric: Any, output: Any, target: Any) -> Any:
    return metric.update(output, target)


@dataclasses.dataclass
class RunningScores:
    """What the host keeps for each metric. `add` changes no value in place, so copies may share."""

    metrics: Metrics = ()
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add(self, summaries: Summaries | None, left_out: np.ndarray) -> None:
        """`left_out` has a bool for each member, or is one bool, and is true for a skipped step."""
        for name, parts in (summaries or {}).items():
            metric = dict(self.metrics)[name].value
            add: Callable[..., Any] = _add_to_users
            if _is_stock(metric):
                add = _add_rows if isinstance(metric, stock.Collected) else _add_sums
            for summary in parts:
                self.kept[name] = add(metric, self.kept.get(name), summary, left_out)

    def result(self, members: tuple[int, ...]) -> dict[str, Any]:
        """Each metric's value. `members` is `(n,)` for an ensemble, and else empty."""
        results = {}
        for name, metric in self._modules().items():
            if name in self.kept:
                each = _results(name, metric, self.kept[name], members)
                results[name] = on_host(np.stack(each) if members else each[0])
        return results

    def _modules(self) -> Mapping[str, Any]:
        return {name: each.value for name, each in self.metrics if has_state(each.value)}


def _zeroed(summary: Any, left_out: np.ndarray) -> np.ndarray:
    """A stock metric takes a summary of zeros for one of no examples."""
    return np.asarray(fill_rows(left_out, 0, summary) if left_out.any() else summary)


def _add_sums(metric: Any, total: Any, summary: Any, left_out: np.ndarray) -> Any:
    summary = _zeroed(summary, left_out).astype(np.float64)
    return stock.merged(metric, np.zeros_like(summary) if total is None else total, summary)


def _add_rows(metric: Any, parts: Any, summary: Any, left_out: np.ndarray) -> Any:
    """A part is joined to the one before it once it is as long, so that there are only a few."""
    parts = [*(parts or ()), _zeroed(summary, left_out)]
    stock.require_room(metric, sum(part.size for part in parts))
    while len(parts) > 1 and parts[-1].size >= parts[-2].size:
        parts[-2:] = [np.concatenate(parts[-2:], axis=-2)]
    return parts


def _add_to_users(metric: Module, kept: Any, pair: Any, left_out: np.ndarray) -> Any:
    """`kept` has the metric's leaves for each member."""
    leaves, structure = jax.tree.flatten(metric)
    kept = list(kept or [leaves] * left_out.size)
    for number, index in enumerate(np.ndindex(left_out.shape)):
        if not left_out[index]:
            output, target = jax.tree.map(lambda array, index=index: array[index], pair)
            before = jax.tree.unflatten(structure, kept[number])
            kept[number] = jax.tree.leaves(_updated(before, output, target))
    return kept


def _results(name: str, metric: Any, kept: Any, members: tuple[int, ...]) -> list[Any]:
    """The value for each member, or a list of one value."""
    if _is_stock(metric):
        total = np.concatenate(kept, axis=-2) if isinstance(metric, stock.Collected) else kept
        return [stock.result_of(metric, total[index]) for index in np.ndindex(members)]
    values = [jax.tree.unflatten(jax.tree.structure(metric), each).compute() for each in kept]
    if not (isinstance(values[0], int | float) or hasattr(values[0], "dtype")):
        raise TypeError(
            f"The metric {name!r} computed {describe(values[0])}. Return a number or one array."
        )
    return values
