"""One model's loss on one batch, and what is reported with it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import collect_notes, current_notes, describe
from pytreenet.core import Mode, Module, draft_of, running, with_plain_dicts
from pytreenet.training.batch_axis import Batch, BatchAxis
from pytreenet.training.checks import Checks, with_checks
from pytreenet.training.frozen import frozen_parameters
from pytreenet.training.metrics import (
    Metrics,
    accuracy,
    has_state,
    in_eval_mode,
    require_classes_on_axis_one,
)
from pytreenet.training.objectives import Objectives, run_objective
from pytreenet.training.pooling import tallies_of
from pytreenet.training.scores import Summaries, Summary, summarised
from pytreenet.training.tally import Tally
from pytreenet.training.terms import Kind, Term
from pytreenet.training.tracing import Measure, Values, follow

M = TypeVar("M", bound=Module)
T = TypeVar("T")

PairFunction = Callable[[Any, Any], Any]  # A loss or a metric takes the output and the target.


class Report(NamedTuple):
    """The loss and the metrics of one batch, and the tallies by which batches add up.

    The metrics that are modules have `summaries` and no values. The host sets `left_out` if the
    step does not count: it is then one bool, or has one for each member of an ensemble.
    """

    values: Values
    tallies: dict[str, Tally]
    checks: Checks
    summaries: Summaries | None = None
    left_out: Any = None

    def names(self) -> list[str]:
        """The names that the history gets from such reports."""
        return [*self.values, *(self.summaries or ())]

    def mask_of_left_out(self) -> np.ndarray:
        if self.left_out is None:
            return np.zeros(np.shape(self.values["loss"]), bool)
        return np.asarray(self.left_out)


class Criterion(NamedTuple):
    """What a trainer measures: its `loss` or its `objective`, of which one is None, and metrics."""

    loss: PairFunction | None
    objective: Callable[..., Any] | None
    microbatches: int
    batch_axis: BatchAxis
    metrics: Metrics = ()
    written: set[str] | None = None  # `measure_model` adds the frozen parameters that are written.

    def in_eval_mode(self) -> Self:
        """A loss, an objective or a metric may be a module that reads `self.training`."""

        def switched(function: Any) -> Any:
            has_mode = isinstance(function, Module | Objectives)
            return function.eval() if has_mode else function

        metrics = in_eval_mode(self.metrics)
        return self._replace(
            loss=switched(self.loss), objective=switched(self.objective), metrics=metrics
        )

    def measure(self, draft: Module, batch: Batch) -> Values:
        """Run the loss or the objective on a draft of the model."""
        if self.objective is not None:
            loss, reported = run_objective(self.objective, draft, batch)
        else:
            loss, reported = self._run_loss(draft, batch)
        if getattr(loss, "shape", None) != ():
            raise ValueError(
                f"The loss must be a scalar array, not {describe(loss)}. Return its mean."
            )
        values: dict[str, Any] = {"loss": loss}
        for name, value in reported.items():
            is_summary = isinstance(value, Summary)
            values[name] = value if is_summary else jnp.mean(jnp.asarray(value, jnp.float32))
        return values

    def measure_model(self, model: M, batch: Batch, key: jax.Array) -> tuple[Values, M]:
        """`measure` on a frozen model. The second result is the model with its next buffers."""
        with stepping(model, key) as draft:
            before = {} if self.written is None else frozen_parameters(draft)
            values = self.measure(draft, batch)
            if self.written is not None and before:
                after = frozen_parameters(draft)
                self.written.update(name for name in before if after.get(name) is not before[name])
        return values, draft

    def for_batch(self, model: Module, batch: Batch, key: jax.Array) -> Self:
        """The criterion with a batch axis that leaves no doubt about this batch's arrays."""
        axis = self.batch_axis.resolved(self._trial(model, key), batch)
        return self._replace(batch_axis=axis)

    def _trial(self, model: Module, key: jax.Array) -> Measure[None]:
        """`measure_model` for a further trace, whose notes must not reach the trainer."""

        def measure(batch: Batch) -> tuple[Values, None]:
            with collect_notes():
                return _split(self.measure_model(model, batch, key)[0])[0], None

        return measure

    def report(
        self, measure: Measure[T], model: Module, batch: Batch, key: jax.Array
    ) -> tuple[Report, T]:
        """The report on `measure(batch)`, and its other result.

        `measure` gives the values of `measure_model` for these arguments, and anything besides.
        """

        def checked(batch: Batch) -> tuple[Values, tuple[T, Checks, Summaries]]:
            (measured, other), checks = with_checks(measure, batch, self.batch_axis)
            values, summaries = _split(measured)
            return values, (other, checks, summaries)

        is_jit_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        follower = _follow_eagerly if is_jit_disabled else follow
        found, (other, checks, summaries) = follower(checked, batch)
        tallies = self.tallies(found, model, batch, key, knows_examples=not checks.time_first)
        values = {name: term.value for name, term in found.items()}
        return Report(values, tallies, checks, summaries or None), other

    def tallies(
        self,
        found: dict[str, Term],
        model: Module,
        batch: Batch,
        key: jax.Array,
        knows_examples: bool = True,
    ) -> dict[str, Tally]:
        """The tallies of the terms that `follow` has found for these arguments."""
        axis = self.for_batch(model, batch, key).batch_axis
        return tallies_of(found, self._trial(model, key), batch, axis, knows_examples)

    def _run_loss(self, draft: Any, batch: Batch) -> tuple[Any, Mapping[str, Any]]:
        assert self.loss is not None
        if len(batch) < 2:
            raise ValueError(
                f"With loss=, a batch is a tuple of inputs and then the target, not "
                f"{describe(batch)}. Pass (xs, ys); for any other shape, use objective=."
            )
        *inputs, target = with_plain_dicts(batch)
        output = draft(*inputs)
        if self.batch_axis.first == 0:
            _require_one_target_per_input(batch, output)
        loss = self.loss(output, target)
        _refuse_broadcast(self.loss, "The loss", output, target)
        reported = {}
        for name, metric in self.metrics:
            if metric.value is accuracy:
                require_classes_on_axis_one(self.loss, output, target)
            reported[name] = _run_metric(name, metric.value, output, target)
        return loss, reported


def _split(measured: Mapping[str, Any]) -> tuple[Values, Summaries]:
    """The scalars among what `Criterion.measure` gave, and the summaries."""
    summaries = {name: [v.content] for name, v in measured.items() if isinstance(v, Summary)}
    return {name: v for name, v in measured.items() if name not in summaries}, summaries


@contextlib.contextmanager
def stepping(model: M, key: jax.Array) -> Iterator[M]:
    """A draft of the model for a stateful call. It is the next model after the block."""
    with running(model, Mode.STEP, key) as draft:
        yield draft
        current_notes().has_written = bool(draft_of(draft).scope.writes)


def _follow_eagerly(measure: Measure[T], batch: Batch) -> tuple[dict[str, Term], T]:
    """`follow` under `jax.disable_jit`, where the user's code expects to see real values."""
    values, other = measure(batch)
    try:
        return follow(measure, batch)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # It cannot do without them.
        return {name: Term(value, Kind.UNKNOWN) for name, value in values.items()}, other


def _run_metric(name: str, metric: PairFunction, output: Any, target: Any) -> Any:
    try:
        if has_state(metric):
            return summarised(name, metric, output, target)
        value = metric(output, target)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(f"The metric {name!r} runs under jit. Write it with jax.numpy.")
        raise
    _refuse_broadcast(metric, f"The metric {name!r}", output, target)
    return value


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
