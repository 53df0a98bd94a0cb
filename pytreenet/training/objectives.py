"""A trainer's `objective=`: one function, or one for each part of the model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from pytreenet._base import describe
from pytreenet.core import Module, with_plain_dicts
from pytreenet.training.batch_axis import Batch


def run_objective(
    objective: Callable[..., Any], draft: Module, batch: Batch
) -> tuple[Any, Mapping[str, Any]]:
    result = objective(draft, *with_plain_dicts(batch))
    if not isinstance(result, tuple) or len(result) != 2:
        return result, {}
    loss, reported = result
    if not isinstance(reported, Mapping) or "loss" in reported:
        raise TypeError(
            "objective must return the loss, or (loss, metrics) where metrics is a dict "
            f"with no key 'loss'. It returned {describe(result)}."
        )
    return loss, reported


class Objectives(NamedTuple):
    """The objective of each part. Called as one, they give their sum and all of their values."""

    paths: tuple[str, ...]
    functions: tuple[Callable[..., Any], ...]

    def __call__(self, model: Module, *batch: Any) -> tuple[Any, dict[str, Any]]:
        values: dict[str, Any] = {}
        for path, function in zip(self.paths, self.functions, strict=True):
            loss, reported = run_objective(function, model, batch)
            values |= with_path(path, {"loss": loss, **reported})
        return sum(values[f"{path}_loss"] for path in self.paths), values

    def eval(self) -> Self:
        switched = (each.eval() if isinstance(each, Module) else each for each in self.functions)
        return self._replace(functions=tuple(switched))


def with_path(path: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """A part's values under their names in the history, such as "critic_loss"."""
    return {f"{path}_{name}": value for name, value in values.items()}


def checked_objectives(tx: Any, objective: Any) -> Objectives:
    """For a trainer whose `tx` or `objective` is a dict. The order is that of `tx`."""
    if not isinstance(objective, Mapping):
        raise TypeError(
            "tx is a dict, so objective= must be a dict with the same paths. For one loss with "
            "several rules, use optax.partition."
        )
    if not isinstance(tx, Mapping):
        raise TypeError("objective is a dict, so tx must be a dict with a rule for each path.")
    if not tx or tx.keys() != objective.keys() or not all(isinstance(path, str) for path in tx):
        raise ValueError(
            f"tx has the paths {list(tx)}, and objective has {list(objective)}. "
            "Give both the same dotted paths of the model."
        )
    return Objectives(tuple(tx), tuple(objective[path] for path in tx))
