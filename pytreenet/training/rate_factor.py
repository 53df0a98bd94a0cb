"""A factor on the updates of any rule, by which a callback lowers the learning rate."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from pytreenet.training import members, rules
from pytreenet.training.optimizer import has_field, with_rate_factor
from pytreenet.training.optimizers import each_optimizer, map_optimizers

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def rate_factor_of(trainer: "Trainer") -> np.ndarray:
    """The factor, which is 1 until a callback sets it. An ensemble has one for each member."""
    optimizer = each_optimizer(trainer.optimizer)[0]
    if has_field(optimizer, "rate_factor"):
        return np.asarray(optimizer.rate_factor)
    return np.ones(members.shape_of(trainer.model), np.float32)


def scaled_by(trainer: "Trainer", factor: Any) -> "Trainer":
    """The trainer with this factor in each of its optimizers."""
    placed = trainer._placed(jnp.asarray(factor, jnp.float32))
    optimizer = map_optimizers(lambda each: with_rate_factor(each, placed), trainer.optimizer)
    return trainer.replace(optimizer=optimizer)


def require_scalable_rule(trainer: "Trainer", asker: str) -> None:
    for optimizer in each_optimizer(trainer.optimizer):
        if rules.is_evaluated_elsewhere(optimizer.state):
            raise ValueError(
                f"{asker} scales each update, but an update of lookahead, sam or a schedule-free "
                "rule also moves between two sets of weights. Set the inner rule's rate with "
                "trainer.with_hyperparams, in a callback of your own."
            )
