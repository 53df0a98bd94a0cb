"""The gradients of a whole batch, from microbatches that run one after another.

The loss is a formula in a few sums over the examples, as `tally.py` explains. So its gradient is
the gradient of each sum, times the formula's slope in that sum. We go over the microbatches twice:

1. The first pass adds up the sums, which gives the slopes.
2. The second pass differentiates each microbatch's sums, with those slopes.

The slope of `total / divisor` in `total` is `1 / divisor`, and a divisor usually follows from the
labels alone. The compiler then drops the model from the first pass, which costs next to nothing.
"""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from pytreenet.core import Module
from pytreenet.training.batch_axis import Batch, BatchAxis
from pytreenet.training.checks import Checks
from pytreenet.training.loss import Criterion, Report
from pytreenet.training.scores import Summaries
from pytreenet.training.sharding import ShardingPlan
from pytreenet.training.tally import Tally, added, value_of

C = TypeVar("C")

Gradients = dict[str, jax.Array]


class _Group(NamedTuple):
    """Microbatches of one length, stacked along a new first axis, and their keys."""

    microbatches: Batch
    keys: jax.Array


def accumulated(
    criterion: Criterion,
    plan: ShardingPlan | None,
    model: Module,
    batch: Batch,
    key: jax.Array,
    loss_scale: jax.Array | None,
) -> tuple[Gradients, Module, Report]:
    """`gradients.gradients`, for a batch that is cut into `criterion.microbatches` parts."""
    groups = _groups(criterion.for_batch(model, batch, key), plan, batch, key)
    parameters = model.trainable_parameters()

    @functools.partial(jax.jit, inline=True)  # The two passes then share one trace.
    def run(model: Module, microbatch: Batch, key: jax.Array) -> tuple[Module, Report]:
        measure = functools.partial(criterion.measure_model, model, key=key)
        report, after = criterion.report(measure, model, microbatch, key)
        return after, report

    _, first_pass = _scan(run, model, groups)
    first_pass.checks.warn_if_time_first()
    scale = 1.0 if loss_scale is None else loss_scale
    slopes = jax.grad(lambda tally: value_of(tally) * scale)(first_pass.tallies["loss"])

    def add_gradients(
        carry: tuple[Gradients, Module], microbatch: Batch, key: jax.Array
    ) -> tuple[tuple[Gradients, Module], Report]:
        sums, model = carry

        def share_of_loss(parameters: Gradients) -> tuple[jax.Array, tuple[Module, Report]]:
            after, report = run(model.with_arrays(parameters), microbatch, key)
            tally = report.tallies["loss"]
            products = jax.tree.map(jnp.multiply, tally, {each: slopes[each] for each in tally})
            return functools.reduce(jnp.add, jax.tree.leaves(products)), (after, report)

        # An earlier microbatch may have written a parameter, as an embedding's `max_norm` does.
        current = model.trainable_parameters()
        grads, (after, report) = jax.grad(share_of_loss, has_aux=True)(current)
        return (jax.tree.map(jnp.add, sums, grads), after), report

    zeros = {name: jnp.zeros(each.shape, _sum_dtype(each)) for name, each in parameters.items()}
    (sums, model), report = _scan(add_gradients, (zeros, model), groups)
    grads = {name: sums[name].astype(each.dtype) for name, each in parameters.items()}
    return grads, model, report


def _sum_dtype(array: jax.Array) -> Any:
    return jnp.promote_types(array.dtype, jnp.float32)


def _scan(
    function: Callable[[C, Batch, jax.Array], tuple[C, Report]], carry: C, groups: list[_Group]
) -> tuple[C, Report]:
    """Run `function` on each microbatch. The report is that of the whole batch."""
    all_tallies, checks = [], Checks()
    summaries: Summaries = {}
    for group in groups:
        carry, stacked = jax.lax.scan(lambda carry, each: function(carry, *each), carry, group)
        all_tallies.append(jax.tree.map(jnp.sum, stacked.tallies))
        checks = stacked.checks
        for name, parts in (stacked.summaries or {}).items():
            for index in range(len(group.keys)):
                summaries.setdefault(name, []).extend(jax.tree.map(itemgetter(index), parts))
    return carry, whole_report(all_tallies, checks)._replace(summaries=summaries or None)


def whole_report(parts: list[dict[str, Tally]], checks: Checks) -> Report:
    """The report of a batch, from the tallies of its parts."""
    tallies = {name: functools.reduce(added, (part[name] for part in parts)) for name in parts[0]}
    return Report({name: value_of(tally) for name, tally in tallies.items()}, tallies, checks)


def _groups(
    criterion: Criterion, plan: ShardingPlan | None, batch: Batch, key: jax.Array
) -> list[_Group]:
    """A scan needs equal shapes, so each length of microbatch gets its own.

    Ten examples in four microbatches have the lengths [3, 3, 2, 2]. One group has the examples 0 to
    5 as (2, 3, ...), and a second one has the examples 6 to 9 as (2, 2, ...).
    """
    lengths = _lengths(criterion, batch)
    groups = []
    for length in sorted(set(lengths), reverse=True):
        first, count = lengths.index(length), lengths.count(length)
        start = sum(lengths[:first])
        examples = slice(start, start + count * length)
        stacked = _stacked(batch, criterion.batch_axis, examples, count, plan)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(count))
        groups.append(_Group(stacked, keys))
    return groups


def microbatches_and_keys(
    criterion: Criterion, batch: Batch, key: jax.Array
) -> list[tuple[Batch, jax.Array]]:
    """The microbatches that `accumulated` runs, one by one."""
    return [
        jax.tree.map(lambda stacked, index=index: stacked[index], tuple(group))
        for group in _groups(criterion, None, batch, key)
        for index in range(len(group.keys))
    ]


def _lengths(criterion: Criterion, batch: Batch) -> list[int]:
    """The lengths are as equal as they can be. The longer ones come first, and none is zero."""
    sizes = set(criterion.batch_axis.lengths(batch))
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"accumulate cuts a batch along its examples, but its arrays have the lengths "
            f"{sorted(sizes)}. Give each array one row for each example, or if they are on "
            "another axis, pass batch_axis=."
        )
    count = criterion.microbatches
    shortest, left_over = divmod(sizes.pop(), count)
    lengths = [shortest + 1 if index < left_over else shortest for index in range(count)]
    return [length for length in lengths if length > 0]


def _stacked(
    batch: Batch, batch_axis: BatchAxis, examples: slice, count: int, plan: ShardingPlan | None
) -> Batch:
    """Those examples with a first axis of `count` microbatches, each sharded as a batch is."""

    def stack(array: Any, axis: int | None) -> Any:
        if axis is None:
            return jnp.broadcast_to(array, (count,))
        array = jax.lax.slice_in_dim(array, examples.start, examples.stop, axis=axis)
        length = array.shape[axis] // count
        array = array.reshape(*array.shape[:axis], count, length, *array.shape[axis + 1 :])
        array = jnp.moveaxis(array, axis, 0)
        if plan is None:
            return array
        spec = PartitionSpec(None, *plan.batch_array_spec(array.shape[1:], axis))
        return jax.lax.with_sharding_constraint(array, spec)

    leaves, structure = jax.tree.flatten(batch)
    stacked: Batch = jax.tree.unflatten(structure, map(stack, leaves, batch_axis.of_leaves(batch)))
    return stacked
