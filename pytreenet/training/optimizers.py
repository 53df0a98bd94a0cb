"""Several optimizers, each with its own objective and its own part of the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax

from pytreenet._base import nearest, printable, warn_if_discarded
from pytreenet.core import Module, match_names
from pytreenet.training import members
from pytreenet.training.optimizer import Optimizer, hyperparameter_names
from pytreenet.training.stored_factor import HoldsOptimizers

M = TypeVar("M", bound=Module)


class Optimizers(HoldsOptimizers, Module):
    """An `Optimizer` for each part of a model. `optimizers["critic"]` is one of them."""

    def __init__(self, model: Module, rules: Mapping[str, Any], whole_stacks: bool) -> None:
        self.paths = tuple(rules)
        self.parts: Sequence[Optimizer] = [
            Optimizer(only_training(model, _names_at(model, path)), rule, whole_stacks=whole_stacks)
            for path, rule in rules.items()
        ]
        self.require_all_covered(model)

    def __getitem__(self, path: str) -> Optimizer:
        return self.parts[self.index_of(path)]

    def index_of(self, path: str) -> int:
        if path not in self.paths:
            raise KeyError(f"There is no optimizer for {path!r}. Use one of {self.paths}.")
        return self.paths.index(path)

    def require_all_covered(self, model: Module) -> None:
        covered = {name for part in self.parts for name in part.names}
        for name in members.by_member_names(model, model.trainable_parameters()):
            if name not in covered:
                raise ValueError(
                    f"{printable(name)} is under none of the paths {self.paths}, so it would never "
                    "train. Give it an optimizer, or freeze it with requires_grad_(False, at=...)."
                )

    def evaluation_model(self, model: M) -> M:
        """See `Optimizer.evaluation_model`."""
        for part in self.parts:
            found = part.evaluation_model(only_training(model, part.names))
            model = model.with_arrays(found.trainable_parameters())
        return model.eval()

    def with_hyperparams(self, **values: Any) -> Self:
        """Set each hyperparameter in every optimizer that has it."""
        known = [hyperparameter_names(part) for part in self.parts]
        all_known = set[str]().union(*known)
        for name in values:
            if name not in all_known:
                hint = nearest(name, all_known) or " Use optax.inject_hyperparams."
                raise ValueError(f"No optimizer's state has a hyperparameter {name!r}.{hint}")
        parts = [
            part.with_hyperparams(**{name: values[name] for name in names & values.keys()})
            for part, names in zip(self.parts, known, strict=True)
        ]
        warn_if_discarded("with_hyperparams", "opt", "opt")
        return self.replace(parts=parts)

    def with_part(self, path: str, optimizer: Optimizer) -> Self:
        parts = list(self.parts)
        parts[self.index_of(path)] = optimizer
        return self.replace(parts=parts)

    def __repr__(self) -> str:
        return f"Optimizers({printable(', '.join(self.paths))})"


def optimizer_for(model: Module, tx: Any, whole_stacks: bool) -> Any:
    if isinstance(tx, Mapping) and isinstance(model, Module):
        return Optimizers(model, tx, whole_stacks)
    return Optimizer(model, tx, whole_stacks=whole_stacks)


def each_optimizer(optimizer: Optimizer | Optimizers) -> list[Optimizer]:
    return list(optimizer.parts) if isinstance(optimizer, Optimizers) else [optimizer]


def map_optimizers(function: Callable[[Optimizer], Any], optimizer: Any) -> Any:
    """A trainer's optimizer, with `function` applied to it or to each of its parts."""
    return jax.tree.map(function, optimizer, is_leaf=lambda node: isinstance(node, Optimizer))


def only_training(model: M, names: Sequence[str]) -> M:
    """The model with all parameters frozen but `names`, which are a member's in an ensemble."""
    prefix = members.name_prefix(model)
    others = model.trainable_parameters().keys() - {prefix + name for name in names}
    return model.requires_grad_(False, at=others)


def _names_at(model: Module, path: str) -> list[str]:
    """The trainable parameters under a path. A tied one counts under each of its names."""
    prefix = members.name_prefix(model)
    every_name = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    match_names((name.removeprefix(prefix) for name in every_name), path, True, "tx's path")
    under_path = model.requires_grad_(False).requires_grad_(True, at=prefix + (path or "*"))
    found = under_path.trainable_parameters().keys() & model.trainable_parameters().keys()
    if not found:
        raise ValueError(f"All parameters under {path!r} are frozen. Leave that path out of tx.")
    return [name.removeprefix(prefix) for name in found]
