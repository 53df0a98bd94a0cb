"""The loops that evaluate and predict on a data set, and the checks of one before training."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_inexact, pieces_of, warn_user
from pytreenet.core import Module, forward_of, signature_of, with_plain_dicts
from pytreenet.training import members
from pytreenet.training.batch_axis import BatchAxis
from pytreenet.training.checks import TimeFirstWatch
from pytreenet.training.compiled import Compiled
from pytreenet.training.data import Arrays, Batch, Loader, Source
from pytreenet.training.inference import Writes, carried_on
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics, in_eval_mode
from pytreenet.training.scores import RunningScores
from pytreenet.training.tally import RunningTallies

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

T = TypeVar("T")

# This many batches may wait on the device. More would only hold their memory.
_MOST_QUEUED = 8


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
        checks = compiled.trace_update(trainer, first_batch, metrics).checks
        checks.enforce(source.columns)
        checks.warn_if_time_first()
        left_over = source.size % source.batch_size
        has_lone_example = 0 < left_over < 2 * trainer.accumulate  # It may be in a microbatch.
        if has_lone_example and source.size > left_over:
            try:
                compiled.trace_update(trainer, source.take(slice(left_over)), metrics)
            except ValueError:  # BatchNorm cannot train on one example.
                source.join_last_two_batches()
    if isinstance(validation, Arrays):
        first_batch = validation.take(slice(validation.batch_size))
        compiled.trace_evaluate(trainer, first_batch, metrics).checks.enforce(validation.columns)


def evaluate(
    trainer: "Trainer", compiled: Compiled, source: Source, metrics: Metrics
) -> dict[str, Any]:
    def reports(trainer: "Trainer") -> Iterator[Report]:
        watch, writes = TimeFirstWatch(), None
        for index, batch in enumerate(source.batches()):
            with _noting_state(writes):
                report, writes = compiled.evaluate(trainer, batch, index, metrics)
            report.checks.enforce(batch)
            if isinstance(source, Loader):
                watch.add(report.checks)
            elif index == 1:
                report.checks.warn_if_time_first()
            trainer = carried_on(trainer, writes)
            yield report

    tallies, scores = RunningTallies(), RunningScores(in_eval_mode(metrics))
    for report in _on_host(reports(trainer)):
        tallies.add(report.tallies)
        scores.add(report.summaries, report.mask_of_left_out())
    result = tallies.result()
    result |= scores.result(np.shape(result["loss"]))
    if np.isnan(result["loss"]).any() and isinstance(source, Arrays) and _has_nan(source.columns):
        warn_user("The loss is NaN, and the data holds NaN. Clean the data.")
    return result


@contextlib.contextmanager
def _noting_state(writes: Writes) -> Iterator[None]:
    """A state that the batch before has left may not fit a shorter batch."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if writes is not None:
            error.add_note(
                "The model goes on from the buffers that it wrote in the batch before. If a state "
                "has a row for each example, use batches of one size, or reset it in forward."
            )
        raise


def _on_host(results: Iterable[T]) -> Iterator[T]:
    """Each result as NumPy arrays. We fetch it a few batches late, to keep the device busy."""
    queued: collections.deque[T] = collections.deque()
    for result in results:
        queued.append(result)
        if len(queued) > _MOST_QUEUED:
            yield jax.device_get(queued.popleft())
    yield from jax.device_get(list(queued))


def _has_nan(columns: Batch) -> bool:
    floats = filter(is_inexact, jax.tree.leaves(columns))
    return any(np.isnan(piece).any() for array in floats for piece in pieces_of(array))


def predict(trainer: "Trainer", compiled: Compiled, source: Source) -> Any:
    axes: list[int] = []

    def outputs(trainer: "Trainer") -> Iterator[Any]:
        writes = None
        for index, batch in enumerate(source.batches()):
            if isinstance(source, Loader):
                batch = _without_target(members.called_module(trainer.model), batch)
            with _noting_state(writes):
                output, checks, writes = compiled.predict(trainer, batch, index)
            checks.enforce(batch)
            if index == 0:
                axes.extend(_example_axes(trainer, compiled, batch, output))
            elif index == 1:
                checks.warn_if_time_first()
            _require_row_per_example(output, axes, _examples_in(trainer, batch))
            trainer = carried_on(trainer, writes)
            yield output

    # We join on the host, because XLA would compile a concatenation for each number of batches.
    parts = list(_on_host(outputs(trainer)))
    next_axis = iter(axes).__next__
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays, next_axis()), *parts)
    parts.clear()
    return with_plain_dicts(jax.tree.map(jnp.asarray, joined))


def _examples_in(trainer: "Trainer", batch: Batch) -> int:
    return members.examples_in(trainer.model, batch, BatchAxis(trainer.batch_axis))


def _example_axes(trainer: "Trainer", compiled: Compiled, batch: Batch, output: Any) -> list[int]:
    """For each array of an output, the axis of its examples: the batch axis, or else the first."""
    batch_axis, examples = BatchAxis(trainer.batch_axis), _examples_in(trainer, batch)
    first = members.example_axis_of_outputs(trainer.model)
    named = first + batch_axis.first
    shapes = [leaf.shape for leaf in jax.tree.leaves(output)]
    fits_both = any(len(each) > named and each[first] == each[named] == examples for each in shapes)
    if fits_both and named != first:  # A batch of another size tells them apart.
        output = compiled.trace_predict(trainer, batch_axis.doubled(batch))
        shapes, examples = [leaf.shape for leaf in jax.tree.leaves(output)], 2 * examples
    return [named if shape[named : named + 1] == (examples,) else first for shape in shapes]


def _require_row_per_example(output: Any, axes: list[int], examples: int) -> None:
    for leaf, axis in zip(jax.tree.leaves(output), axes, strict=False):
        if leaf.ndim <= axis or leaf.shape[axis] != examples:
            raise ValueError(
                f"predict joins outputs along their first axis, or the trainer's batch_axis, but a "
                f"batch of {examples} gave {describe(leaf)}. Call the model yourself."
            )


def _without_target(model: Module, batch: Batch) -> Batch:
    """A loader's batch without its last item, if `forward` cannot take that many.

    For `forward(x, mask=None)`, a batch of one item is all inputs, and a batch of three ends in a
    target. A batch of two is an error, because its last item could be either.
    """
    parameters = signature_of(forward_of(model)).parameters.values()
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
