"""Optimizers, the trainer and its loop. docs/architecture.md says what each file here is for."""

from pytreenet.training.axes import weight_axes
from pytreenet.training.history import History, NonFiniteError
from pytreenet.training.optimizer import Optimizer
from pytreenet.training.sharding import shard
from pytreenet.training.trainer import Trainer

__all__ = ["History", "NonFiniteError", "Optimizer", "Trainer", "shard", "weight_axes"]
