"""One gradient from a batch that is cut into microbatches, which run one after another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from pytreenet.training.batching import Batch
from pytreenet.training.measuring import Report
from pytreenet.training.sharding import Plan

# From a model, a batch and a key: the gradients, the next model and the report.
Differentiate = Callable[[Any, Batch, jax.Array], tuple[Any, Any, Report]]


def sizes(batch: Batch, parts: int) -> list[int]:
    """The microbatches' lengths: as equal as they can be, the longer ones first."""
    lengths = {len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"accumulate cuts a batch along its first axis, but its arrays have the lengths "
            f"{sorted(lengths)}. Give each one row an example."
        )
    size, longer = divmod(lengths.pop(), parts)
    return [size + 1] * longer + [size] * (parts - longer if size else 0)


def rows(batch: Batch, start: int, size: int) -> Batch:
    return jax.tree.map(lambda x: x[start : start + size] if jnp.ndim(x) else x, batch)  # type: ignore[no-any-return]


def accumulated(
    differentiate: Differentiate,
    parts: int,
    plan: Plan | None,
    model: Any,
    batch: Batch,
    key: jax.Array,
) -> tuple[Any, Any, Report]:
    """The mean of the microbatches' gradients by their weights, which is the whole batch's."""

    def body(carry: tuple[Any, Any], each: tuple[Batch, jax.Array]) -> tuple[Any, Report]:
        grads, model, report = differentiate(carry[1], each[0], jax.random.fold_in(key, each[1]))
        total = jax.tree.map(lambda t, g: t + _weighted(g, report.weights["loss"]), carry[0], grads)
        return (total, model), report

    parameters = model.trainable_parameters()
    zeros = {name: jnp.zeros(p.shape, _wide(p)) for name, p in parameters.items()}
    carry, reports, lengths = (zeros, model), [], sizes(batch, parts)
    for size in dict.fromkeys(lengths):  # one loop for each of the two lengths
        first, count = lengths.index(size), lengths.count(size)
        block = rows(batch, sum(lengths[:first]), count * size)
        cut = jax.tree.map(functools.partial(_cut, count, plan), block)
        carry, report = jax.lax.scan(body, carry, (cut, first + jnp.arange(count)))
        reports.append(report)
    report = combined(jax.tree.map(lambda *each: jnp.concatenate(each), *reports))
    weight = jnp.where(report.weights["loss"] > 0, report.weights["loss"], 1)
    grads = {name: (carry[0][name] / weight).astype(p.dtype) for name, p in parameters.items()}
    return grads, carry[1], report


def combined(reports: Report) -> Report:
    """One report from a stack of them."""
    weights = reports.weights
    totals = {name: weight.sum() for name, weight in weights.items()}
    values = {n: _weighted(v, weights[n]).sum() / totals[n] for n, v in reports.values.items()}
    return Report(values, totals, reports.limits)


def _cut(count: int, plan: Plan | None, array: jax.Array) -> jax.Array:
    if not jnp.ndim(array):
        return jnp.broadcast_to(array, (count,))
    array = array.reshape(count, len(array) // count, *array.shape[1:])
    if plan is None:
        return array
    spec = PartitionSpec(None, *plan.of_rows(array.shape[1:]))
    return jax.lax.with_sharding_constraint(array, spec)  # type: ignore[no-any-return]


def _weighted(value: jax.Array, weight: jax.Array) -> jax.Array:
    """A microbatch whose labels are all ignored has NaN for its mean, and counts for nothing."""
    return jnp.where(weight > 0, value.astype(_wide(value)) * weight, 0)


def _wide(array: jax.Array) -> Any:
    return jnp.promote_types(array.dtype, jnp.float32)
