"""Evaluating and predicting over a whole data set, a batch at a time."""

import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_inexact
from pytreenet.core import axis_of_each_input, forward_of, with_plain_dicts
from pytreenet.training.batching import Arrays, Batch, Loader, Source, size_of
from pytreenet.training.members import is_ensemble
from pytreenet.training.metrics import Means, Metrics
from pytreenet.training.steps import placed


def evaluate(trainer: Any, source: Source, metrics: Metrics) -> dict[str, Any]:
    reports = []
    for index, batch in enumerate(source.batches()):
        reports.append(trainer._compiled.evaluate(trainer, placed(trainer, batch), index, metrics))
        reports[-1].limits.enforce(batch)
    means = Means()
    for report in jax.device_get(reports):
        means.add(report.values, report.weights)
    result = means.result()
    seen = source.columns if isinstance(source, Arrays) and np.isnan(result["loss"]).any() else ()
    if any(is_inexact(x) and np.isnan(x).any() for x in jax.tree.leaves(seen)):
        warnings.warn("The loss is NaN, and the data holds NaN. Clean the data.", stacklevel=3)
    return result


def predict(trainer: Any, source: Source) -> Any:
    outputs, several = [], is_ensemble(trainer.model)
    model, axis = (trainer.model.members, 1) if several else (trainer.model, 0)
    for index, whole in enumerate(source.batches()):
        batch = _inputs(model, whole) if isinstance(source, Loader) else whole
        output, limits = trainer._compiled.predict(trainer, placed(trainer, batch), index)
        limits.enforce(batch)
        own_rows = several and axis_of_each_input(trainer.model.in_axes, len(batch), True)[0] == 0
        size = jax.tree.leaves(batch)[0].shape[1] if own_rows else size_of(batch)
        for leaf in jax.tree.leaves(output):
            if leaf.shape[axis : axis + 1] != (size,):
                raise ValueError(
                    f"predict joins outputs along their first axis, but a batch of "
                    f"{size} gave {describe(leaf)}. Call the model yourself."
                )
        outputs.append(output)
    # Joined on the host: XLA would compile a concatenation for each number of batches.
    return with_plain_dicts(
        jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts, axis)), *outputs)
    )


def _inputs(model: Any, batch: Batch) -> Batch:
    """A loader's batch, without its target if it has one item more than `forward` can take."""
    parameters = inspect.signature(forward_of(model)).parameters.values()
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    required = sum(p.default is p.empty for p in positional)
    if len(batch) <= max(required, 1) or any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return batch
    if len(batch) > len(positional):
        return batch[:-1]
    raise ValueError(
        f"The last item of the batch could be a target, or forward's "
        f"{positional[len(batch) - 1].name}. Pass predict the inputs as a tuple of arrays."
    )
