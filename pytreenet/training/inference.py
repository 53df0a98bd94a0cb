"""Evaluating and predicting over a whole data set, a batch at a time."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.core.arrays import describe
from pytreenet.core.calling import forward_of
from pytreenet.training.batching import Batch, Loader, Source, size_of
from pytreenet.training.metrics import Means, Metrics


def evaluate(trainer: Any, source: Source, metrics: Metrics) -> dict[str, float]:
    results, sizes = [], []
    for index, batch in enumerate(source.batches()):
        values, limits = trainer._compiled.evaluate(trainer, batch, index, metrics)
        limits.enforce(batch)
        results.append(values)
        sizes.append(limits.weight(batch))
    means = Means()
    for values, size in zip(jax.device_get(results), sizes, strict=True):
        means.add(values, size)
    return means.result()


def predict(trainer: Any, source: Source) -> Any:
    outputs = []
    for index, whole in enumerate(source.batches()):
        batch = _inputs(trainer.model, whole) if isinstance(source, Loader) else whole
        output, limits = trainer._compiled.predict(trainer, batch, index)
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
