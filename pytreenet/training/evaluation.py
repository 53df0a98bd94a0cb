"""The loops that evaluate and predict on a data set, and the checks of one before training."""

import inspect
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_inexact, warn_user
from pytreenet.core import Module, forward_of, with_plain_dicts
from pytreenet.training import members
from pytreenet.training.compiled import Compiled
from pytreenet.training.data import Arrays, Batch, Loader, Source
from pytreenet.training.metrics import Metrics, RunningMeans

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def prepare_data(
    trainer: "Trainer",
    compiled: Compiled,
    source: Source,
    validation: Source | None,
    metrics: Metrics,
) -> None:
    """Find what is wrong with whole arrays before the first step, and not after an epoch.

    If the last batch of `source` is too short to train on, it is joined to the batch before it.
    """
    if isinstance(source, Arrays):
        first_batch = source.take(slice(source.batch_size))
        compiled.trace_update(trainer, first_batch, metrics).enforce(source.columns)
        left_over = source.size % source.batch_size
        has_lone_example = 0 < left_over < 2 * trainer.accumulate  # It may be in a microbatch.
        if has_lone_example and source.size > left_over:
            try:
                compiled.trace_update(trainer, source.take(slice(left_over)), metrics)
            except ValueError:  # BatchNorm cannot train on one example.
                source.join_last_two_batches()
    if isinstance(validation, Arrays):
        first_batch = validation.take(slice(validation.batch_size))
        compiled.trace_evaluate(trainer, first_batch, metrics).enforce(validation.columns)


def evaluate(
    trainer: "Trainer", compiled: Compiled, source: Source, metrics: Metrics
) -> dict[str, Any]:
    reports = []
    for index, batch in enumerate(source.batches()):
        report = compiled.evaluate(trainer, batch, index, metrics)
        report.index_checks.enforce(batch)
        reports.append(report)
    means = RunningMeans()
    for report in jax.device_get(reports):
        means.add(report.values, report.weights)
    result = means.result()
    if np.isnan(result["loss"]).any() and isinstance(source, Arrays) and _has_nan(source.columns):
        warn_user("The loss is NaN, and the data holds NaN. Clean the data.")
    return result


def _has_nan(columns: Batch) -> bool:
    return any(is_inexact(array) and np.isnan(array).any() for array in jax.tree.leaves(columns))


def predict(trainer: "Trainer", compiled: Compiled, source: Source) -> Any:
    model = trainer.model
    axis = members.example_axis_of_outputs(model)
    outputs = []
    for index, batch in enumerate(source.batches()):
        if isinstance(source, Loader):
            batch = _without_target(members.called_module(model), batch)
        output, index_checks = compiled.predict(trainer, batch, index)
        index_checks.enforce(batch)
        _require_row_per_example(output, axis, members.examples_in(model, batch))
        outputs.append(output)
    # We join on the host, because XLA would compile a concatenation for each number of batches.
    joined = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts, axis)), *outputs)
    return with_plain_dicts(joined)


def _require_row_per_example(output: Any, axis: int, examples: int) -> None:
    for leaf in jax.tree.leaves(output):
        if leaf.ndim <= axis or leaf.shape[axis] != examples:
            raise ValueError(
                f"predict joins outputs along their first axis, but a batch of "
                f"{examples} gave {describe(leaf)}. Call the model yourself."
            )


def _without_target(model: Module, batch: Batch) -> Batch:
    """A loader's batch without its last item, if `forward` cannot take that many.

    For `forward(x, mask=None)`, a batch of one item is all inputs, and a batch of three ends in a
    target. A batch of two is an error, because its last item could be either.
    """
    parameters = inspect.signature(forward_of(model)).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return batch
    positional = [
        each
        for each in parameters
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    required = [each for each in positional if each.default is each.empty]
    if len(batch) <= max(len(required), 1):
        return batch
    if len(batch) > len(positional):
        return batch[:-1]
    raise ValueError(
        f"The last item of the batch could be a target, or forward's "
        f"{positional[len(batch) - 1].name}. Pass predict the inputs as a tuple of arrays."
    )
