"""Neural networks for JAX. A model is a value: a frozen dataclass and a pytree."""

import importlib
from typing import TYPE_CHECKING

from pytreenet import _moved
from pytreenet._base import DiscardedResultWarning
from pytreenet.core import Buffer, Module, Parameter, field, stack, stateful, tree_equal, unstack

_moved.register_old_modules()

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
    "callbacks",
    "compare",
    "export",
    "extend",
    "field",
    "from_torch",
    "inspect",
    "kernels",
    "load",
    "metrics",
    "models",
    "nn",
    "read_metadata",
    "register_operator",
    "save",
    "shard",
    "stack",
    "stateful",
    "summary",
    "tree_equal",
    "unstack",
    "weight_axes",
]

if TYPE_CHECKING:
    from pytreenet import callbacks, extend, kernels, metrics, models, nn
    from pytreenet.checkpoint import CheckpointError, load, read_metadata, save
    from pytreenet.inspection import Inspection, inspect, summary
    from pytreenet.interop import compare, export, from_torch, register_operator
    from pytreenet.training import History, NonFiniteError, Optimizer, Trainer, shard, weight_axes
else:
    # All but the core is imported on first use, which keeps `import pytreenet` quick.
    _HOMES = {
        "CheckpointError": "checkpoint",
        "History": "training",
        "Inspection": "inspection",
        "NonFiniteError": "training",
        "Optimizer": "training",
        "Trainer": "training",
        "compare": "interop",
        "export": "interop",
        "from_torch": "interop",
        "inspect": "inspection",
        "load": "checkpoint",
        "read_metadata": "checkpoint",
        "register_operator": "interop",
        "save": "checkpoint",
        "shard": "training",
        "summary": "inspection",
        "weight_axes": "training",
    }

    def __getattr__(name: str) -> object:
        if name in ("callbacks", "extend", "kernels", "metrics", "models", "nn"):
            return importlib.import_module(f"pytreenet.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'pytreenet' has no attribute {name!r}", name=name)
        globals()[name] = getattr(importlib.import_module(f"pytreenet.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__]
