"""Neural networks for JAX. A model is a value: a frozen dataclass and a pytree."""

from pytreenet import models, nn
from pytreenet.checkpoint.format import CheckpointError
from pytreenet.checkpoint.loading import load
from pytreenet.checkpoint.saving import save
from pytreenet.core.calling import stateful
from pytreenet.core.errors import DiscardedResultWarning
from pytreenet.core.fields import Buffer, Parameter, field
from pytreenet.core.module import Module
from pytreenet.core.stacking import stack, unstack
from pytreenet.core.state import tree_equal
from pytreenet.inspection.net import Inspection, inspect
from pytreenet.inspection.summary import summary
from pytreenet.training.history import History, NonFiniteError
from pytreenet.training.optimizer import Optimizer
from pytreenet.training.sharding import shard
from pytreenet.training.trainer import Trainer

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
