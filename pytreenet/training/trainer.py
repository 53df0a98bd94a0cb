"""`Trainer`: a model, its optimizer and its random state, as one value."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Never, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

from pytreenet._base import check_flag, check_int, check_key, is_array, is_traced, warn_if_discarded
from pytreenet.checkpoint import PathLike, as_path
from pytreenet.core import Buffer, Module, Resumable, Static
from pytreenet.inspection import Globs, Inspection
from pytreenet.training import debug, evaluation, fitting, learned, members, resume, rule_parts
from pytreenet.training.average import Average
from pytreenet.training.batch_axis import BatchAxis
from pytreenet.training.bootstrap import bootstrapped
from pytreenet.training.callback import Callback
from pytreenet.training.callback_listener import checked_callbacks
from pytreenet.training.compiled import Compiled
from pytreenet.training.data import Arrays, Source, as_batch, as_source, holds_arrays
from pytreenet.training.history import History
from pytreenet.training.length import Length
from pytreenet.training.metrics import Metrics, MetricsArgument, as_metrics
from pytreenet.training.nonfinite import checked_mode
from pytreenet.training.objectives import Objectives, checked_objectives
from pytreenet.training.optimizer import hyperparameter_names
from pytreenet.training.optimizers import Optimizers, each_optimizer, optimizer_for
from pytreenet.training.rate_factor import rate_factor_of, scaled_by
from pytreenet.training.sharding import Rules, ShardingPlan, current_rules
from pytreenet.training.stored_factor import HoldsOptimizers, Shapes, match_stateless_rules
from pytreenet.training.update import model_for_evaluation

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _hide_misplaced(method: F) -> F:
    """Leave `*misplaced` out of the method's signature. It is there only to give a clear error."""
    signature = inspect.signature(method)
    shown = [each for each in signature.parameters.values() if each.name != "misplaced"]
    vars(method)["__signature__"] = signature.replace(parameters=shown)
    return method


class Trainer(HoldsOptimizers, Resumable):
    """Trains a model with an optax rule, in whatever mode the model is in.

    Give either `loss(output, target)`, for batches of inputs and then a target, or
    `objective(model, *batch)`, which gets a draft of the model and returns the loss or
    `(loss, {name: metric})`. `rng` seeds the shuffling and the model's draws.

    For several optimizers, as a GAN has, `tx` and `objective` are dicts by the dotted path of a
    part of the model. A step updates each part in the order of `tx`. `ema` is the decay of a moving
    average of the model, such as 0.999: see `averaged`.

    `batch_axis` is the axis of the data that holds the examples, 0 by default: 1 for sequences
    with time first, or a tuple with an axis for each item of a batch.

    Each member of an `nn.Ensemble` trains as if alone. `accumulate` cuts each batch into that many
    microbatches, for one update in less memory. With a `mesh`, batches are split as
    `batch_sharding` says, by default over the axis "data" or else the first, and the model and
    the optimizer's state are sharded by the rules in `sharding` (see `ptn.shard`). With no rules,
    the model stays sharded as it is. `whole_stacks` is as for `Optimizer`.

    >>> xs = jnp.linspace(-1, 1, 64)[:, None]
    >>> trainer = ptn.Trainer(nn.Linear(1, 1).init(0), optax.sgd(0.5), loss=F.mse_loss)
    >>> trainer, history = trainer.fit((xs, 3 * xs), epochs=20)
    >>> round(trainer.model.weight.item(), 2)
    3.0
    """

    # Each is a field only if it is needed, so that older pickles keep a new trainer's structure.
    batch_axis = None
    average = None

    def __init__(
        self,
        model: Module,
        tx: optax.GradientTransformation | Mapping[str, optax.GradientTransformation],
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        objective: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        rng: Any = 0,
        accumulate: int = 1,
        mesh: Mesh | None = None,
        sharding: Rules = None,
        batch_sharding: PartitionSpec | None = None,
        batch_axis: int | tuple[int, ...] | None = None,
        whole_stacks: bool = False,
        ema: float | None = None,
    ) -> None:
        if (loss is None) == (objective is None):
            raise TypeError("Trainer needs loss=fn(output, target) or objective=fn(model, *batch).")
        if isinstance(tx, Mapping) or isinstance(objective, Mapping):
            objective = _checked_parts(checked_objectives(tx, objective))
        members.require_no_shared_parameters(model)
        axis, plan = BatchAxis.checked(batch_axis), None
        if mesh is not None:
            rules = current_rules(model, mesh) if sharding is None else sharding
            plan = ShardingPlan.checked(mesh, rules, batch_sharding, axis)
            model, optimizer = plan.model_and_optimizer(model, tx, whole_stacks=whole_stacks)
        elif sharding is not None or batch_sharding is not None:
            raise TypeError("sharding= and batch_sharding= name a mesh's axes. Pass mesh= too.")
        else:
            optimizer = optimizer_for(model, tx, whole_stacks)
        # Users' files and pickles hold these fields, so they keep their names and their order.
        self.model: Any = model
        self.optimizer: Any = optimizer
        self.loss = _checked_function(loss, "loss")
        self.objective = _checked_function(objective, "objective")
        self.rng = Buffer(check_key(rng, "rng"), cast=False)
        self.steps = Buffer(jnp.zeros((), jnp.int32), cast=False)
        self.place = Buffer(jnp.asarray(resume.Cursor(), jnp.int32), cast=False)
        self.accumulate = check_int(accumulate, "accumulate")
        if batch_axis is not None:
            self.batch_axis = axis.given
        self._plan = None if plan is None else _static(plan)
        self._compiled = _static(Compiled(plan))
        if ema is not None:
            self.average = Average(model, ema, self._placed)
        if plan is not None:
            for name in ("loss", "objective", "rng", "steps", "place"):
                value = getattr(self, name)
                if isinstance(value, jax.Array | Module):
                    setattr(self, name, plan.replicate(value))

    @property
    def averaged(self) -> Any:
        """The moving average of the model, in eval mode. Validation and `predict` use it.

        It has running statistics of its own, and takes its other buffers from `model`.
        """
        if self.average is None:
            raise AttributeError("This trainer keeps no average. Pass Trainer(..., ema=0.999).")
        return model_for_evaluation(self)

    def step(self, *batch: Any) -> tuple[Self, jax.Array]:
        """One compiled update. Gives the next trainer, and the loss from before the update."""
        batch = as_batch(batch)
        trainer, report = self._compiled.update(self, batch)
        report.checks.enforce(batch)
        warn_if_discarded("step", "trainer, loss", "trainer")
        return trainer, report.values["loss"]

    def inspect(
        self,
        *batch: Any,
        patch: Mapping[str, Any] | None = None,
        only: Globs = None,
        part: str | None = None,
    ) -> Inspection:
        """What `step(*batch)` would compute, with the same random draws. See `ptn.inspect`.

        `losses` has the loss and an objective's metrics. A microbatch after the first is a further
        call of each layer, and an ensemble's values have a first axis of members. With several
        optimizers, `part` is the path of the one whose update to look at.
        """
        if isinstance(self.optimizer, Optimizers) and part is None:
            raise TypeError(
                f"A step has several updates. Pass part= one of {self.optimizer.paths}."
            )
        self._require_several_optimizers(part)
        batch, patch = as_batch(batch), {} if patch is None else patch
        return debug.inspect_step(self, self._plan, batch, patch, only, part=part)

    @_hide_misplaced
    def fit(
        self,
        data: Any,
        *misplaced: Never,
        epochs: int = 1,
        batch_size: int | None = None,
        validation: Any = None,
        metrics: MetricsArgument = None,
        callback: Callable[[Self, History], Any] | None = None,
        shuffle: bool = True,
        progress: bool | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        steps: int | None = None,
        validate_every: int | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        nonfinite: str = "raise",
        bootstrap: bool = False,
    ) -> tuple[Self, History]:
        """Train for some epochs, or for some `steps`. Gives the next trainer and the history.

        `data` and `validation` are each a tuple of arrays, cut into batches of `batch_size` (32 by
        default), or anything that gives batches each time it is iterated. With `steps`, `data` may
        be an endless iterator. The history gets an entry after each epoch, or else every
        `validate_every` steps, and at the end.

        `metrics` is a name such as "accuracy", a module of `pytreenet.metrics`, a function of
        `(output, target)`, or a list or dict of those. `callbacks` are from `pytreenet.callbacks`.
        The short form, `callback(trainer, history)`, runs after each entry; it may return True to
        stop, or a trainer to go on with.

        `checkpoint` is a file to resume from, if it exists, and to save to: after each epoch, and
        every minute or `checkpoint_every` steps. The run's length then counts from its start.

        Ctrl-C returns the progress so far. A NaN or infinity raises `NonFiniteError`, unless
        `nonfinite` is "skip", which undoes that step, or "retire", which stops that member of an
        ensemble. `bootstrap` gives each member its own resample of the arrays in `data`.
        """
        _refuse_misplaced("fit", misplaced)
        self._require_concrete("fit")
        length = Length.checked(epochs, steps, validate_every)
        if callback is not None and not callable(callback):
            raise TypeError("callback must be one function of (trainer, history).")
        if validation is not None:
            size = batch_size if holds_arrays(validation) else None
            validation = self._source(validation, size, "validation", length.most_entries)
        source = self._source(data, batch_size, "data", length.epochs or 1)
        if check_flag(bootstrap, "bootstrap"):
            source = bootstrapped(source, self.model, self.rng)
        if checkpoint_every is not None:
            checkpoint_every = check_int(checkpoint_every, "checkpoint_every")
            if checkpoint is None:
                raise TypeError("checkpoint_every needs a file. Pass checkpoint=path too.")
        arguments = fitting.FitArguments(
            source=source,
            length=length,
            validation=validation,
            metrics=self._metrics(metrics),
            callback=callback,
            callbacks=checked_callbacks(callbacks),
            nonfinite=checked_mode(nonfinite, self.model),
            shuffle=shuffle,
            progress=progress,
            checkpoint=None if checkpoint is None else as_path(checkpoint),
            checkpoint_every=checkpoint_every,
        )
        for optimizer in each_optimizer(self.optimizer):
            rule_parts.warn_of_plateau_by_batch(optimizer.tx, source.length())
        trainer: Trainer = copy.copy(self)  # If `self` is a draft, the copy is frozen.
        if self._plan is not None:
            trainer = self._plan.back_on_mesh(trainer)
        trainer, history = fitting.fit(trainer, Trainer._compiled_functions, arguments)
        warn_if_discarded("fit", "trainer, history", "trainer")
        return cast(Self, trainer), history

    @_hide_misplaced
    def evaluate(
        self,
        data: Any,
        *misplaced: Never,
        batch_size: int | None = None,
        metrics: MetricsArgument = None,
    ) -> dict[str, Any]:
        """The loss and the metrics on all of `data`, in evaluation mode, at any batch size."""
        _refuse_misplaced("evaluate", misplaced)
        self._require_concrete("evaluate")
        source = self._source(data, batch_size, "data")
        return evaluation.evaluate(self, self._compiled, source, self._metrics(metrics))

    def predict(self, data: Any, *, batch_size: int | None = None, rng: Any = None) -> Any:
        """The model's outputs for an array, a tuple of inputs or a loader, in evaluation mode.

        `rng`, a key or an int, is for a model that draws in that mode too. Without it, the draws
        follow from the trainer's own key, and are the same at every call.
        """
        self._require_concrete("predict")
        if isinstance(data, list) and data and is_array(data[0]):
            raise ValueError(
                "A list of arrays could be examples, batches or inputs. "
                "Pass np.stack(examples), iter(batches) or tuple(inputs)."
            )
        source = self._source(data, batch_size, "data")
        trainer = self if rng is None else self.replace(rng=self._placed(check_key(rng, "rng")))
        return evaluation.predict(trainer, self._compiled, source)

    def with_hyperparams(self, part: str | None = None, /, **values: Any) -> Self:
        """See `Optimizer.with_hyperparams`. With several optimizers, `part` may name just one.

        `lr_factor=1` takes back the reductions that `ReduceLROnPlateau` has made.
        """
        self._require_several_optimizers(part)
        injected = any(
            "lr_factor" in hyperparameter_names(o) for o in each_optimizer(self.optimizer)
        )
        if "lr_factor" in values and part is None and not injected:
            factor = jnp.broadcast_to(values.pop("lr_factor"), rate_factor_of(self).shape)
            warn_if_discarded("with_hyperparams", "trainer", "trainer")
            return cast(Self, scaled_by(self, factor)).with_hyperparams(**values)
        if part is None:
            optimizer = self.optimizer.with_hyperparams(**values)
        else:
            changed = self.optimizer[part].with_hyperparams(**values)
            optimizer = self.optimizer.with_part(part, changed)
        warn_if_discarded("with_hyperparams", "trainer", "trainer")
        return self.replace(optimizer=optimizer)

    def select(self, members: Sequence[int] | Any) -> Self:
        """These members of an ensemble, in this order, with their optimizer state and averages.

        An index may repeat, and a bool for each member works too. The random draws go by a
        member's new place, so two copies soon differ if the model has dropout.

        >>> ensemble = nn.Ensemble(nn.Linear(1, 1), 4).init(0)
        >>> len(ptn.Trainer(ensemble, optax.adam(0.1), loss=F.mse_loss).select([3, 3, 0]).model)
        3
        """
        trainer = learned.selected(copy.copy(self), members)
        warn_if_discarded("select", "trainer", "trainer")
        return cast(Self, trainer)

    def _require_several_optimizers(self, part: str | None) -> None:
        if part is not None and not isinstance(self.optimizer, Optimizers):
            raise TypeError(f"This trainer has one optimizer, and no part {part!r}. Leave it out.")

    def __match_file__(self, shapes: Shapes) -> None:
        match_stateless_rules(self, shapes)

    def _placed(self, value: T) -> T:
        return value if self._plan is None else self._plan.replicate(value)

    def _compiled_functions(self) -> Compiled:
        return self._compiled

    def _source(self, data: Any, batch_size: int | None, name: str, passes: int = 1) -> Source:
        batch_axis = BatchAxis(self.batch_axis)
        source = as_source(data, batch_size, name, batch_axis, passes)
        is_list_of_arrays = isinstance(data, list) and len(data) > 0 and all(map(is_array, data))
        if is_list_of_arrays and self.loss is not None:
            raise ValueError(
                f"{name} is a list, which is taken for batches, and these have no target. "
                "Pass (xs, ys), as a tuple."
            )
        if not isinstance(source, Arrays):
            return source
        members.require_examples_first(self.model, source.columns, batch_axis, name)
        shards = 1 if self._plan is None else self._plan.shards_per_batch()
        left_over = source.batch_size % shards
        if left_over and source.batch_size < source.size:
            raise ValueError(
                f"batch_size={source.batch_size} does not divide among {shards} devices. "
                f"Use {source.batch_size - left_over + shards}."
            )
        return source

    def _metrics(self, metrics: MetricsArgument) -> Metrics:
        resolved = as_metrics(metrics)
        if resolved and self.objective is not None:
            raise TypeError(
                "metrics= needs loss=. Have the objective return (loss, {name: value})."
            )
        return resolved

    def _require_concrete(self, method: str) -> None:
        if any(map(is_traced, jax.tree.leaves(self))):
            raise TypeError(f"{method} is a Python loop and cannot be traced. Use trainer.step.")

    def __repr__(self) -> str:
        return f"Trainer(steps={self.steps}, model={self.model!r})"


def _refuse_misplaced(method: str, misplaced: tuple[Any, ...]) -> None:
    """Keras takes the inputs and the targets as two arguments, and its options by position."""
    if not misplaced:
        return
    if isinstance(misplaced[0], int):
        fix = f"Pass each option by name: trainer.{method}(data, batch_size=32)."
    else:
        fix = f"Pass the inputs and the targets as one tuple: trainer.{method}((xs, ys))."
    raise TypeError(
        f"{method} takes one positional argument, the data, but got {1 + len(misplaced)}. {fix}"
    )


def _static(value: T) -> T:
    """Wrap a field's value that may hide arrays. Reading the field gives the value itself."""
    return cast(T, Static(value))


def _checked_parts(objectives: Objectives) -> Any:
    for path, function in zip(objectives.paths, objectives.functions, strict=True):
        if function is None:
            raise TypeError(f"objective[{path!r}] must be a function, not None.")
        _checked_function(function, f"objective[{path!r}]")
    return objectives


def _checked_function(function: Any, name: str) -> Any:
    if isinstance(function, type):
        raise TypeError(f"{name} is the class {function.__name__}. Use {function.__name__}().")
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, such as F.cross_entropy, not {function!r}.")
    if isinstance(function, Module) and function.trainable_parameters():
        raise ValueError(
            f"{name} has parameters, which would not train. Put it in the model and use objective=."
        )
    # A function needs `Static`, because it may close over arrays, such as class weights.
    return function if isinstance(function, Module | None) else Static(function)
