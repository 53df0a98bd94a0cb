"""Optimizers, the trainer and its loop. docs/architecture.md says what each file here is for."""

from pytreenet.training.axes import weight_axes
from pytreenet.training.callback import Callback, Run
from pytreenet.training.history import History, NonFiniteError, figure_of, is_number
from pytreenet.training.learned import learned_arrays, members_that_differ, with_learning_of
from pytreenet.training.optimizer import Optimizer
from pytreenet.training.rate_factor import rate_factor_of, require_scalable_rule, scaled_by
from pytreenet.training.sharding import shard
from pytreenet.training.trainer import Trainer
from pytreenet.training.update import model_for_evaluation

__all__ = [
    "Callback",
    "History",
    "NonFiniteError",
    "Optimizer",
    "Run",
    "Trainer",
    "figure_of",
    "is_number",
    "learned_arrays",
    "members_that_differ",
    "model_for_evaluation",
    "rate_factor_of",
    "require_scalable_rule",
    "scaled_by",
    "shard",
    "weight_axes",
    "with_learning_of",
]
