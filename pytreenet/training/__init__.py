"""Optimizers, the trainer and its loop."""

from pytreenet.training.history import History, NonFiniteError
from pytreenet.training.optimizer import Optimizer
from pytreenet.training.sharding import shard
from pytreenet.training.trainer import Trainer

__all__ = ["History", "NonFiniteError", "Optimizer", "Trainer", "shard"]
