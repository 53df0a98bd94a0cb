"""Lowering the learning rate when a value stops improving."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytreenet._base import check_int, check_number
from pytreenet.callbacks.watching import Watching
from pytreenet.training import Run, rate_factor_of, require_scalable_rule, scaled_by


class ReduceLROnPlateau(Watching):
    """Multiplies the rate by `factor` whenever a value has not improved for `patience` entries.

    It scales the updates of the rule, so it works on top of any schedule. Each member of an
    ensemble has its own factor. The product of the factors so far stays with the trainer, until
    `trainer.with_hyperparams(lr_factor=1)`. The history has each entry's as "lr_factor".

    Arguments:

    - `monitor`, `patience`, `min_delta`, `mode`: as for `EarlyStopping`.
    - `factor`: between 0 and 1.
    - `cooldown`: how many entries after a reduction do not count against the patience.
    - `min_factor`: the least that the product of the factors may become.

    >>> xs = jnp.ones((8, 1))
    >>> trainer = ptn.Trainer(nn.Linear(1, 1).init(0), optax.sgd(0.0), loss=F.mse_loss)
    >>> plateau = callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1)
    >>> trainer.fit((xs, xs), epochs=4, callbacks=[plateau])[1]["lr_factor"]
    [1.0, 1.0, 0.5, 0.25]
    """

    _logs = ("lr_factor",)

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
        cooldown: int = 0,
        min_factor: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.factor = check_number(factor, "factor", 0, 1)
        if self.factor in (0, 1):
            raise ValueError(f"factor must be between 0 and 1, such as 0.1, not {factor}.")
        self.patience = check_int(patience, "patience", 0)
        self.cooldown = check_int(cooldown, "cooldown", 0)
        self.min_factor = check_number(min_factor, "min_factor", 0, 1)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        require_scalable_rule(run.trainer, type(self).__name__)
        self._cooling: Any = np.asarray(0)  # the entries of the cooldown that are still to come

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        current = rate_factor_of(run.trainer)
        improved, is_cooling = self._has_improved(run, values), self._cooling > 0
        run.log("lr_factor", current)
        is_due = ~improved & ~is_cooling & (self.waited >= self.patience)
        self.waited = np.where(is_due | is_cooling, 0, self.waited)
        self._cooling = np.where(is_due, self.cooldown, np.maximum(self._cooling - 1, 0))
        if is_due.any():
            lowered = np.minimum(current, np.maximum(current * self.factor, self.min_factor))
            run.trainer = scaled_by(run.trainer, np.where(is_due, lowered, current))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "cooling": self._cooling}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._cooling = state["cooling"]
