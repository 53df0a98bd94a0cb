"""Neural networks for JAX. A model is a value: a frozen dataclass and a pytree."""

import importlib
from typing import TYPE_CHECKING

from pytreenet.core import containers as _containers  # noqa: F401  (tells Module how to hold a list)
from pytreenet.core.calling import stateful
from pytreenet.core.errors import DiscardedResultWarning
from pytreenet.core.fields import Buffer, Parameter, field
from pytreenet.core.module import Module
from pytreenet.core.stacking import stack, unstack
from pytreenet.core.state import tree_equal

__all__ = [
    "Buffer",
    "CheckpointError",
    "DiscardedResultWarning",
    "History",
    "Inspection",
    "Module",
    "NonFiniteError",
    "Optimizer",
    "Parameter",
    "Trainer",
    "field",
    "inspect",
    "kernels",
    "load",
    "models",
    "nn",
    "save",
    "shard",
    "stack",
    "stateful",
    "summary",
    "tree_equal",
    "unstack",
]

if TYPE_CHECKING:
    from pytreenet import kernels, models, nn
    from pytreenet.checkpoint.format import CheckpointError
    from pytreenet.checkpoint.loading import load
    from pytreenet.checkpoint.saving import save
    from pytreenet.inspection.net import Inspection, inspect
    from pytreenet.inspection.summary import summary
    from pytreenet.training.history import History, NonFiniteError
    from pytreenet.training.optimizer import Optimizer
    from pytreenet.training.sharding import shard
    from pytreenet.training.trainer import Trainer
else:
    # All but the core is imported on first use, which keeps `import pytreenet` quick.
    _HOMES = {
        "CheckpointError": "checkpoint.format",
        "History": "training.history",
        "Inspection": "inspection.net",
        "NonFiniteError": "training.history",
        "Optimizer": "training.optimizer",
        "Trainer": "training.trainer",
        "inspect": "inspection.net",
        "load": "checkpoint.loading",
        "save": "checkpoint.saving",
        "shard": "training.sharding",
        "summary": "inspection.summary",
    }

    def __getattr__(name: str) -> object:
        if name in ("kernels", "models", "nn"):
            return importlib.import_module(f"pytreenet.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'pytreenet' has no attribute {name!r}", name=name)
        globals()[name] = getattr(importlib.import_module(f"pytreenet.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__]
