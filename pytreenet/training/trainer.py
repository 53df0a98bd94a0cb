"""`Trainer`: a model, its optimizer and its random state, as one value."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from pytreenet.checkpoint.format import PathLike, as_path
from pytreenet.core.arrays import is_array, is_traced, to_numpy
from pytreenet.core.errors import warn_if_discarded
from pytreenet.core.fields import Buffer
from pytreenet.core.module import Module
from pytreenet.core.randomness import as_key
from pytreenet.core.static import Static
from pytreenet.nn._inputs import count
from pytreenet.training import fitting, inference, steps
from pytreenet.training.batching import as_source, holds_arrays
from pytreenet.training.history import History
from pytreenet.training.metrics import Metrics, MetricsArgument, as_metrics
from pytreenet.training.optimizer import Optimizer


class Trainer(Module):
    """Trains a model with an optax rule, in whatever mode the model is in.

    Give either `loss(output, target)`, for batches of inputs and then a target, or
    `objective(model, *batch)`, which gets a draft of the model and returns the loss or
    `(loss, {name: metric})`. `rng` seeds the shuffling and the model's draws.

    >>> xs = jnp.linspace(-1, 1, 64)[:, None]
    >>> trainer = ptn.Trainer(nn.Linear(1, 1).init(0), optax.sgd(0.5), loss=F.mse_loss)
    >>> trainer, history = trainer.fit((xs, 3 * xs), epochs=20)
    >>> round(trainer.model.weight.item(), 2)
    3.0
    """

    _resumable = True

    def __init__(
        self,
        model: Module,
        tx: optax.GradientTransformation,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        objective: Callable[..., Any] | None = None,
        rng: Any = 0,
    ) -> None:
        if (loss is None) == (objective is None):
            raise TypeError("Trainer needs loss=fn(output, target) or objective=fn(model, *batch).")
        self.model: Any = model
        self.optimizer = Optimizer(model, tx)
        self.loss = _function(loss, "loss")
        self.objective = _function(objective, "objective")
        self.rng = Buffer(as_key(rng, "rng"), cast=False)
        self.steps = Buffer(jnp.zeros((), jnp.int32), cast=False)
        # Within an epoch that was cut short: see `resuming.Place.mark`. Otherwise zeros.
        self.place = Buffer(jnp.zeros(5, jnp.int32), cast=False)
        self._compiled = steps.Compiled()

    def step(self, *batch: Any) -> tuple[Self, jax.Array]:
        """One compiled update. Gives the next trainer, and the loss from before the update."""
        batch = jax.tree.map(_for_jit, batch)
        trainer, values, limits = self._compiled.update(self, batch, ())
        limits.enforce(batch)
        warn_if_discarded("step", "trainer, loss", "trainer")
        return trainer, values["loss"]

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
        epochs = count(epochs, "epochs", 0)
        if callback is not None and not callable(callback):
            raise TypeError("callback must be one function of (trainer, history).")
        if validation is not None:
            size = batch_size if holds_arrays(validation) else None
            validation = as_source(validation, size, "validation", epochs)
        if checkpoint_every is not None:
            checkpoint_every = count(checkpoint_every, "checkpoint_every")
            if checkpoint is None:
                raise TypeError("checkpoint_every needs a file. Pass checkpoint=path too.")
        result = fitting.Fit(
            source=as_source(data, batch_size, "data", epochs),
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
    ) -> dict[str, float]:
        """The mean loss and metrics over `data`, in evaluation mode."""
        self._require_concrete("evaluate")
        return inference.evaluate(self, as_source(data, batch_size, "data"), self._metrics(metrics))

    def predict(self, data: Any, *, batch_size: int | None = None) -> Any:
        """The model's outputs for an array, a tuple of inputs or a loader, in evaluation mode."""
        self._require_concrete("predict")
        if isinstance(data, list) and data and is_array(data[0]):
            raise ValueError(
                "A list of arrays could be examples, batches or inputs. "
                "Pass np.stack(examples), iter(batches) or tuple(inputs)."
            )
        return inference.predict(self, as_source(data, batch_size, "data"))

    def with_hyperparams(self, **values: Any) -> Self:
        """See `Optimizer.with_hyperparams`."""
        optimizer = self.optimizer.with_hyperparams(**values)
        warn_if_discarded("with_hyperparams", "trainer", "trainer")
        return self.replace(optimizer=optimizer)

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


def _for_jit(leaf: Any) -> Any:
    foreign = is_array(leaf) and not isinstance(leaf, jax.Array)
    return to_numpy(leaf, "The batch") if foreign else leaf
