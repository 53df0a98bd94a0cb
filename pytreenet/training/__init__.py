"""Optimizers, the trainer and its loop.

| file | job |
|---|---|
| `trainer` | `Trainer`: its fields, and the checks of its arguments |
| `optimizer` | `Optimizer`: an optax rule and its state |
| `data` | turns a user's arrays or loader into batches |
| `loss` | runs the loss or the objective on one batch |
| `metrics` | what `metrics=` takes, and means over batches |
| `compiled` | the jitted update, evaluation and prediction for one batch |
| `window` | queues steps on the device, and replays them after a NaN or a Ctrl-C |
| `loop` | the loops over batches, and the events that `fit` announces |
| `listeners` | what reacts to those events: saving, validation, the progress bar, the callback |
| `resume` | a run's position in its data, and the form in which that is stored |
| `history` | `History` and `NonFiniteError` |
| `debug` | `Trainer.inspect`, and the explanation of a NaN |
| `members` | all that is special about an ensemble |
| `sharding` | `shard`, and how a trainer and its batches are sharded over a mesh |
"""

from pytreenet.training.axes import weight_axes
from pytreenet.training.history import History, NonFiniteError
from pytreenet.training.optimizer import Optimizer
from pytreenet.training.sharding import shard
from pytreenet.training.trainer import Trainer

__all__ = ["History", "NonFiniteError", "Optimizer", "Trainer", "shard", "weight_axes"]
