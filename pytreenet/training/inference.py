"""Evaluating and predicting over a whole data set, a batch at a time."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.core.arrays import describe
from pytreenet.core.calling import forward_of
from pytreenet.training import steps
from pytreenet.training.batching import Batch, Source, size_of
from pytreenet.training.metrics import Metrics, average


def evaluate(trainer: Any, source: Source, metrics: Metrics) -> dict[str, float]:
    results, sizes = [], []
    for index, batch in enumerate(source.batches()):
        values, limits = steps.evaluate(trainer, batch, index, metrics)
        limits.enforce(batch)
        results.append(values)
        sizes.append(size_of(batch))
    return average(jax.device_get(results), sizes)


def predict(trainer: Any, source: Source) -> Any:
    outputs = []
    for index, whole in enumerate(source.batches()):
        batch = _inputs(trainer.model, whole)
        output, limits = steps.predict(trainer, batch, index)
        limits.enforce(batch)
        for leaf in jax.tree.leaves(output):
            if leaf.shape[:1] != (size_of(batch),):
                raise ValueError(
                    f"predict joins outputs along their first axis, but a batch of "
                    f"{size_of(batch)} gave {describe(leaf)}. Call the model yourself."
                )
        outputs.append(output)
    # Joined on the host: XLA would compile a concatenation for each number of batches.
    return jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *outputs)


def _inputs(model: Any, batch: Batch) -> Batch:
    """The batch without its target, if it has one item more than `forward` can take."""
    kinds = [p.kind for p in inspect.signature(forward_of(model)).parameters.values()]
    positional = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    spare = inspect.Parameter.VAR_POSITIONAL not in kinds and len(batch) == positional + 1
    return batch[:-1] if spare and positional else batch
