"""`Trainer`: a model, its optimizer and its random state, as one value."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pytreenet._base import check_int, check_key, device_put, is_array, is_traced, warn_if_discarded
from pytreenet.checkpoint import PathLike, as_path
from pytreenet.core import Buffer, Module, Resumable, Static, axis_of_each_input
from pytreenet.inspection import Globs, Inspection
from pytreenet.training import fitting, inference, inspecting, steps
from pytreenet.training.batching import Arrays, Source, as_batch, as_source, holds_arrays
from pytreenet.training.history import History
from pytreenet.training.members import is_ensemble
from pytreenet.training.metrics import Metrics, MetricsArgument, as_metrics
from pytreenet.training.optimizer import Optimizer
from pytreenet.training.sharding import Plan, Rules, rules_of, shard


class Trainer(Resumable):
    """Trains a model with an optax rule, in whatever mode the model is in.

    Give either `loss(output, target)`, for batches of inputs and then a target, or
    `objective(model, *batch)`, which gets a draft of the model and returns the loss or
    `(loss, {name: metric})`. `rng` seeds the shuffling and the model's draws.

    Each member of an `nn.Ensemble` trains as if alone. `accumulate` cuts each batch into that many
    microbatches, for one update in less memory. With a `mesh`, batches are split as
    `batch_sharding` says, by default over the axis "data" or else the first, and the model and
    the optimizer's state lie as the rules in `sharding` say (see `ptn.shard`), or with no rules as
    the model does already.

    >>> xs = jnp.linspace(-1, 1, 64)[:, None]
    >>> trainer = ptn.Trainer(nn.Linear(1, 1).init(0), optax.sgd(0.5), loss=F.mse_loss)
    >>> trainer, history = trainer.fit((xs, 3 * xs), epochs=20)
    >>> round(trainer.model.weight.item(), 2)
    3.0
    """

    def __init__(
        self,
        model: Module,
        tx: optax.GradientTransformation,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        objective: Callable[..., Any] | None = None,
        rng: Any = 0,
        accumulate: int = 1,
        mesh: Mesh | None = None,
        sharding: Rules = None,
        batch_sharding: PartitionSpec | None = None,
    ) -> None:
        if (loss is None) == (objective is None):
            raise TypeError("Trainer needs loss=fn(output, target) or objective=fn(model, *batch).")
        plan = None
        if mesh is not None:
            rules = rules_of(model, mesh) if sharding is None else sharding
            plan = Plan.of(mesh, rules, batch_sharding)
            model, optimizer = _on_mesh(plan, model, tx)
        elif sharding is not None or batch_sharding is not None:
            raise TypeError("sharding= and batch_sharding= name a mesh's axes. Pass mesh= too.")
        else:
            optimizer = Optimizer(model, tx)
        self.model: Any = model
        self.optimizer = optimizer
        self.loss = _function(loss, "loss")
        self.objective = _function(objective, "objective")
        self.rng = Buffer(check_key(rng, "rng"), cast=False)
        self.steps = Buffer(jnp.zeros((), jnp.int32), cast=False)
        # Within an epoch that was cut short: see `resuming.Place.mark`. Otherwise zeros.
        self.place = Buffer(jnp.zeros(5, jnp.int32), cast=False)
        self.accumulate = check_int(accumulate, "accumulate")
        self._plan: Any = plan and Static(plan)
        self._compiled = steps.Compiled()
        if plan is not None:
            whole = NamedSharding(plan.mesh, PartitionSpec())
            for name in ("loss", "objective", "rng", "steps", "place"):
                if isinstance(value := getattr(self, name), jax.Array | Module):
                    setattr(self, name, jax.tree.map(lambda x: device_put(x, whole), value))

    def step(self, *batch: Any) -> tuple[Self, jax.Array]:
        """One compiled update. Gives the next trainer, and the loss from before the update."""
        batch = as_batch(batch)
        trainer, report = self._compiled.update(self, steps.placed(self, batch), ())
        report.limits.enforce(batch)
        warn_if_discarded("step", "trainer, loss", "trainer")
        return trainer, report.values["loss"]

    def inspect(
        self, *batch: Any, patch: Mapping[str, Any] | None = None, only: Globs = None
    ) -> Inspection:
        """What `step(*batch)` would compute, with the same random draws. See `ptn.inspect`.

        `losses` has the loss and an objective's metrics. A microbatch after the first is a further
        call of each layer, and an ensemble's values have a first axis of members.
        """
        batch = as_batch(batch)
        return inspecting.next_step(self, batch, {} if patch is None else patch, only)

    def fit(
        self,
        data: Any,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        validation: Any = None,
        metrics: MetricsArgument = None,
        callback: Callable[[Self, History], Any] | None = None,
        shuffle: bool = True,
        progress: bool | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
    ) -> tuple[Self, History]:
        """Train for some epochs. Gives the next trainer and the history.

        `data` and `validation` are each a tuple of arrays, cut into batches of `batch_size` (32 by
        default), or anything that gives batches each time it is iterated. `metrics` is "accuracy",
        a function of `(output, target)`, or a list or dict of those. `callback(trainer, history)`
        runs after each epoch; it may return True to stop, or a trainer to go on with.

        `checkpoint` is a file to resume from, if it exists, and to save to: after each epoch, and
        every minute or `checkpoint_every` steps. `epochs` then counts from that run's start.

        Ctrl-C returns the progress so far. A NaN or infinity raises `NonFiniteError`.
        """
        self._require_concrete("fit")
        epochs = check_int(epochs, "epochs", 0)
        if callback is not None and not callable(callback):
            raise TypeError("callback must be one function of (trainer, history).")
        if validation is not None:
            size = batch_size if holds_arrays(validation) else None
            validation = self._source(validation, size, "validation", epochs)
        if checkpoint_every is not None:
            checkpoint_every = check_int(checkpoint_every, "checkpoint_every")
            if checkpoint is None:
                raise TypeError("checkpoint_every needs a file. Pass checkpoint=path too.")
        result = fitting.Fit(
            source=self._source(data, batch_size, "data", epochs),
            validation=validation,
            epochs=epochs,
            shuffle=shuffle,
            metrics=self._metrics(metrics),
            callback=callback,
            progress=progress,
            checkpoint=None if checkpoint is None else as_path(checkpoint),
            checkpoint_every=checkpoint_every,
        ).run(copy.copy(self))
        warn_if_discarded("fit", "trainer, history", "trainer")
        return result

    def evaluate(
        self, data: Any, *, batch_size: int | None = None, metrics: MetricsArgument = None
    ) -> dict[str, Any]:
        """The mean loss and metrics over `data`, in evaluation mode."""
        self._require_concrete("evaluate")
        return inference.evaluate(
            self, self._source(data, batch_size, "data"), self._metrics(metrics)
        )

    def predict(self, data: Any, *, batch_size: int | None = None) -> Any:
        """The model's outputs for an array, a tuple of inputs or a loader, in evaluation mode."""
        self._require_concrete("predict")
        if isinstance(data, list) and data and is_array(data[0]):
            raise ValueError(
                "A list of arrays could be examples, batches or inputs. "
                "Pass np.stack(examples), iter(batches) or tuple(inputs)."
            )
        return inference.predict(self, self._source(data, batch_size, "data"))

    def with_hyperparams(self, **values: Any) -> Self:
        """See `Optimizer.with_hyperparams`."""
        optimizer = self.optimizer.with_hyperparams(**values)
        warn_if_discarded("with_hyperparams", "trainer", "trainer")
        return self.replace(optimizer=optimizer)

    def _source(self, data: Any, batch_size: int | None, name: str, passes: int = 1) -> Source:
        source = as_source(data, batch_size, name, passes)
        listed = isinstance(data, list) and data and all(map(is_array, data))
        if listed and self.loss is not None:
            raise ValueError(
                f"{name} is a list, which is taken for batches, and these have no target. "
                "Pass (xs, ys), as a tuple."
            )
        if not isinstance(source, Arrays):
            return source
        if is_ensemble(self.model) and 0 in axis_of_each_input(
            self.model.in_axes, len(source.columns), True
        ):
            raise ValueError(
                f"{name} is cut into batches along axis 0, which in_axes gives to the members. "
                "Shape it (examples, members, ...) and use in_axes=1."
            )
        ways = self._plan.ways(tuple(self._plan.batch)[:1]) if self._plan else 1
        if source.batch_size % ways and source.batch_size < source.size:
            raise ValueError(
                f"batch_size={source.batch_size} does not divide among {ways} devices. "
                f"Use {source.batch_size + -source.batch_size % ways}."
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


def _on_mesh(plan: Plan, model: Module, tx: Any) -> tuple[Module, Optimizer]:
    """The sharded model, and its optimizer, whose state is never whole on any device."""
    jax.eval_shape(lambda: Optimizer(model, tx))  # for its errors
    model = shard(model, plan.mesh, dict(plan.rules))

    def start(model: Module) -> Any:
        return plan.run(lambda m: Optimizer(m, tx), lambda o: plan.of_optimizer(o, model), model)

    return model, jax.jit(start, keep_unused=True)(model)  # the model names the devices


def _function(function: Any, name: str) -> Any:
    if isinstance(function, type):
        raise TypeError(f"{name} is the class {function.__name__}. Use {function.__name__}().")
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, such as F.cross_entropy, not {function!r}.")
    if isinstance(function, Module) and function.trainable_parameters():
        raise ValueError(
            f"{name} has parameters, which would not train. Put it in the model and use objective=."
        )
    # Wrapped because it may close over arrays, such as class weights.
    return function if isinstance(function, Module | None) else Static(function)
