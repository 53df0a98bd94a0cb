"""One model's loss on one batch, and what is reported with it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from pytreenet._base import IndexRange, Notes, collect_notes, describe, is_readable
from pytreenet.core import Module, with_plain_dicts
from pytreenet.training.data import Batch, size_of
from pytreenet.training.metrics import Metrics

Values = dict[str, jax.Array]
PairFunction = Callable[[Any, Any], Any]  # A loss or a metric takes the output and the target.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class IndexChecks:
    """The ranges that a batch's labels and ids must be in.

    Compiled code cannot raise. So tracing finds these ranges, and the compiled function returns
    them to its caller, which can see the batch's values.
    """

    ranges: tuple[tuple[int, IndexRange], ...]  # Each has its position among the batch's leaves.

    @classmethod
    def from_notes(cls, notes: Notes, batch: Batch) -> Self:
        """The checks that layers and losses asked for on arrays of the batch itself."""
        leaves = jax.tree.leaves(batch)
        ranges = []
        for checked, valid in notes.checks:
            for position, leaf in enumerate(leaves):
                if leaf is checked:
                    ranges.append((position, valid))
        return cls(tuple(ranges))

    def enforce(self, batch: Batch) -> None:
        if not self.ranges:
            return
        leaves = jax.tree.leaves(batch)
        for position, valid in self.ranges:
            # We skip an array that is split among processes, because a process that raised alone
            # would leave the others waiting. A bad index then gives NaN in every process.
            if is_readable(leaves[position]):
                valid.enforce(leaves[position])


class Report(NamedTuple):
    """The loss and the metrics of one batch, and how much each counts in a mean over batches."""

    values: Values
    weights: Values
    index_checks: IndexChecks


class Criterion(NamedTuple):
    """A trainer's `loss` or its `objective`, of which one is None, and its `accumulate`."""

    loss: PairFunction | None
    objective: Callable[..., Any] | None
    microbatches: int

    def measure(self, draft: Module, batch: Batch, metrics: Metrics) -> Report:
        """Run the loss or the objective on a draft of the model."""
        with collect_notes() as notes:
            if self.objective is not None:
                loss, reported = _run_objective(self.objective, draft, batch)
            else:
                assert self.loss is not None
                loss, reported = _run_loss(self.loss, draft, batch, metrics)
        if getattr(loss, "shape", None) != ():
            raise ValueError(
                f"The loss must be a scalar array, not {describe(loss)}. Return its mean."
            )
        if self.microbatches > 1 and any(loss is total for total in notes.sums):
            raise ValueError('accumulate averages the microbatches\' losses. Use reduction="mean".')
        values = {"loss": loss}
        for name, value in reported.items():
            values[name] = jnp.mean(jnp.asarray(value, jnp.float32))
        weights = _weights(notes, {"loss": loss, **reported}, size_of(batch))
        return Report(values, weights, IndexChecks.from_notes(notes, batch))


def _run_objective(
    objective: Callable[..., Any], draft: Module, batch: Batch
) -> tuple[Any, Mapping[str, Any]]:
    result = objective(draft, *with_plain_dicts(batch))
    if not isinstance(result, tuple) or len(result) != 2:
        return result, {}
    loss, reported = result
    if not isinstance(reported, Mapping) or "loss" in reported:
        raise TypeError(
            "objective must return the loss, or (loss, metrics) where metrics is a dict "
            f"with no key 'loss'. It returned {describe(result)}."
        )
    return loss, reported


def _run_loss(
    loss_function: PairFunction, draft: Any, batch: Batch, metrics: Metrics
) -> tuple[Any, Mapping[str, Any]]:
    if len(batch) < 2:
        raise ValueError(
            f"With loss=, a batch is a tuple of inputs and then the target, not "
            f"{describe(batch)}. Pass (xs, ys); for any other shape, use objective=."
        )
    *inputs, target = with_plain_dicts(batch)
    output = draft(*inputs)
    _require_one_target_per_input(batch, output)
    loss = loss_function(output, target)
    _refuse_broadcast(loss_function, "The loss", output, target)
    return loss, {name: _run_metric(name, metric.value, output, target) for name, metric in metrics}


def _run_metric(name: str, metric: PairFunction, output: Any, target: Any) -> Any:
    try:
        value = metric(output, target)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(f"The metric {name!r} runs under jit. Write it with jax.numpy.")
        raise
    _refuse_broadcast(metric, f"The metric {name!r}", output, target)
    return value


def _weights(notes: Notes, values: Mapping[str, Any], batch_size: int) -> Values:
    """How much each of a batch's values counts, so that the mean over batches is exact.

    Take a batch of 8 examples, of which 3 have an ignored label:

    | value | weight |
    |---|---|
    | a result of `loss_mean`, such as a cross-entropy | its own divisor: 5, with no class weights |
    | any other metric beside such a loss | the number of labels that the loss kept: 5 |
    | any other loss, and any other metric beside it | the batch's size: 8 |

    A loss of several terms is of the last kind. If it counted by one term's divisor, the other
    terms would be dropped wherever that term's labels are ignored.
    """
    mean_of_loss = notes.mean_of(values["loss"])
    default = batch_size if mean_of_loss is None else mean_of_loss.count
    weights = {}
    for name, value in values.items():
        mean = notes.mean_of(value)
        weights[name] = jnp.asarray(default if mean is None else mean.weight, jnp.float32)
    return weights


def _require_one_target_per_input(batch: Batch, output: Any) -> None:
    """A user's own loss might broadcast a loader's one target against many outputs."""
    inputs, target = batch[0], batch[-1]
    all_have_rows = all(getattr(each, "ndim", 0) for each in (inputs, target, output))
    if all_have_rows and len(output) == len(inputs) and len(target) != len(inputs):
        raise ValueError(
            f"The arrays of a batch differ in length: {len(inputs)} inputs and {len(target)} "
            "targets. Give each array one row for each example."
        )


def _refuse_broadcast(function: PairFunction, subject: str, output: Any, target: Any) -> None:
    """Raise if `function` broadcasts `(n, 1)` against `(n,)`, which gives a plausible wrong number.

    We trace the function and look for an `(n, n)` array. A pairwise loss makes one on purpose, and
    it does so for two flat arrays as well, which tells the two cases apart.
    """
    shapes = {getattr(output, "shape", ()), getattr(target, "shape", ())}
    n = max((shape[0] for shape in shapes if shape), default=0)
    if n < 2 or shapes != {(n,), (n, 1)}:
        return

    def makes_square(output: Any, target: Any) -> bool:
        try:
            equations = jax.make_jaxpr(lambda *pair: function(*pair))(output, target).eqns
        except (TypeError, ValueError, IndexError):
            return True  # The function needs the shapes that it was given, so they are meant.
        results = [result for equation in equations for result in equation.outvars]
        return any(getattr(result.aval, "shape", ()) == (n, n) for result in results)

    with collect_notes():  # The notes of these extra traces must not reach the trainer.
        if makes_square(output, target) and not makes_square(output.ravel(), target.ravel()):
            raise ValueError(
                f"{subject} compares every output with every target, because their shapes are "
                f"{output.shape} and {target.shape}. Give the target the output's shape."
            )
