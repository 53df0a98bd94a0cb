"""Saying where a step stopped being finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.core import with_plain_dicts
from pytreenet.inspection import origin
from pytreenet.training import inspecting, members
from pytreenet.training.batching import Batch
from pytreenet.training.history import NonFiniteError
from pytreenet.training.measuring import Report
from pytreenet.training.metrics import on_host


def failure(trainer: Any, batch: Batch, report: Report, spoiled: Any) -> NonFiniteError:
    """`report` and `spoiled`, which tells of the update, have one value for each member."""
    loss = on_host(report.values["loss"])
    step, bad_loss = int(trainer.steps) + 1, ~np.isfinite(loss)
    bad = bad_loss if bad_loss.any() else spoiled
    value = np.ravel(loss)[np.argmax(bad)]
    cause = "The loss " + (f"of {members.named(bad)} " if np.ndim(loss) else "")
    cause += f"is {value}" if bad_loss.any() else f"is {value:.4g}, but the update is not finite,"
    layer, place = _first_layer(trainer, batch)
    clean = all(bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(batch))
    fix = "Try a lower learning rate." if step > 1 else "No update came before, so mend that part."
    if not np.all(report.weights["loss"]):
        fix = "Every label of its batch is ignored: drop such examples."
    fix = fix if clean else "Its batch is not finite: clean the data."
    error = NonFiniteError(
        f"{cause} at step {step}. {place}{fix} The last good trainer is this error's .trainer: "
        "look inside with error.trainer.inspect(*error.batch)."
    )
    error.step, error.batch, error.layer = step, with_plain_dicts(batch), layer
    return error


def _first_layer(trainer: Any, batch: Batch) -> tuple[str | None, str]:
    try:
        found = origin(inspecting.next_step(trainer, batch, {}, None, lean=True))
    except Exception as error:  # such as too little memory for every blob; the run must be kept
        return None, f"Inspecting that step failed ({type(error).__name__}). "
    return (None, "") if found is None else (found.name, f"It starts in {found}. ")
