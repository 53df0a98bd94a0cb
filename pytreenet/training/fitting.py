"""The training loop.

Steps are queued in windows and donate their buffers, and the device is waited for once a window.
The trainer from the window's start is kept, with the window's batches, so that after a NaN or a
Ctrl-C the steps can be replayed to just the right point. Nothing is added to the compiled step.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.core.arrays import describe
from pytreenet.training import inference, steps
from pytreenet.training.batching import Arrays, Batch, Source, size_of
from pytreenet.training.history import History, NonFiniteError
from pytreenet.training.metrics import Metrics, average
from pytreenet.training.progress import Progress

_WINDOW_SECONDS = 0.5
_WINDOW_STEPS = 4, 64
_WINDOW_BYTES = 2**28  # of batches kept for a replay


@jax.jit
def _copy(trainer: Any) -> Any:
    """Buffers that are safe to donate: not the caller's, and one for each leaf."""
    return jax.tree.map(jnp.copy, trainer)


@jax.jit
def _spoiled(before: Any, after: Any) -> jax.Array:
    """Whether a parameter that was finite no longer is."""
    pairs = zip(*(m.trainable_parameters().values() for m in (before, after)), strict=True)
    return jnp.array([(jnp.isfinite(old) & ~jnp.isfinite(new)).any() for old, new in pairs]).any()


class _Run:
    """The trainer's way through the batches. `good` is always safe to hand out."""

    def __init__(self, trainer: Any, metrics: Metrics, history: History) -> None:
        self.good, self.metrics, self.history = trainer, metrics, history
        self.live: Any = None  # the trainer after the window, unless a step was cut short
        self.window: list[tuple[Batch, steps.Values]] = []
        self.length, self.opened = _WINDOW_STEPS[0], 0.0
        self.values: list[dict[str, Any]] = []
        self.sizes: list[int] = []

    def advance(self, batch: Batch) -> None:
        if not self.window:
            self.live, self.opened = _copy(self.good), time.perf_counter()
        live, self.live = self.live, None
        live, values, limits = steps.update_in_place(live, batch, self.metrics)
        limits.enforce(batch)
        self.window.append((batch, values))
        self.live = live

    def check(self) -> None:
        """Wait for the window's steps, and accept them or raise `NonFiniteError`."""
        window = self.window
        if not window:
            return
        if self.live is None:
            return self._replay()
        values, spoiled = jax.device_get(
            ([v for _, v in window], _spoiled(self.good.model, self.live.model))
        )
        if spoiled or not all(np.isfinite(np.float64(each["loss"])) for each in values):
            return self._replay()
        self.good, self.window = self.live, []
        for (batch, _), each in zip(window, values, strict=True):
            self._record(batch, each)
        pace = (time.perf_counter() - self.opened) / len(window)
        weight = sum(leaf.nbytes for leaf in jax.tree.leaves(window[0][0]))
        fitting = min(_WINDOW_SECONDS / max(pace, 1e-9), _WINDOW_BYTES / max(weight, 1))
        self.length = int(np.clip(fitting, *_WINDOW_STEPS))
        return None

    def _record(self, batch: Batch, values: dict[str, Any]) -> None:
        self.values.append(values)
        self.sizes.append(size_of(batch))
        self.history.step_losses.append(float(values["loss"]))

    def _replay(self) -> None:
        window, self.window = self.window, []
        for batch, _ in window:
            after, values, _ = steps.update_in_place(_copy(self.good), batch, self.metrics)
            loss = float(values["loss"])
            if not np.isfinite(loss):
                raise self._failure(f"The loss is {loss}", batch)
            if _spoiled(self.good.model, after.model):
                raise self._failure(f"The loss is {loss:.4g}, but the update is not finite,", batch)
            self.good = after
            self._record(batch, jax.device_get(values))

    def _failure(self, cause: str, batch: Batch) -> NonFiniteError:
        step = int(self.good.steps) + 1
        clean = all(bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(batch))
        fix = "Try a lower learning rate." if clean else "Its batch is not finite: clean the data."
        error = NonFiniteError(
            f"{cause} at step {step}. {fix} The last good trainer is this error's .trainer."
        )
        error.step, error.trainer, error.batch, error.history = step, self.good, batch, self.history
        return error

    def close_epoch(self) -> dict[str, float]:
        means = average(self.values, self.sizes)
        self.values, self.sizes = [], []
        return means


def fit(
    trainer: Any,
    source: Source,
    validation: Source | None,
    *,
    epochs: int,
    shuffle: bool,
    metrics: Metrics,
    callback: Callable[[Any, History], Any] | None,
    progress: bool | None,
) -> tuple[Any, History]:
    history = History()
    run = _Run(trainer, metrics, history)
    try:
        _vet(trainer, source, validation, metrics)
        with contextlib.closing(Progress(progress, epochs, source.length())) as bar:
            for epoch in range(epochs):
                for batch in source.batches(_shuffler(run.good) if shuffle else None):
                    if len(run.window) >= run.length:  # here, so that loading overlaps the steps
                        run.check()
                        bar.show(epoch, len(history.step_losses), run.values[-1])
                    run.advance(batch)
                run.check()
                means = run.close_epoch()
                if validation is not None:
                    measured = inference.evaluate(run.good, validation, metrics)
                    means |= {f"val_{name}": value for name, value in measured.items()}
                history.update({n: [*history.get(n, ()), value] for n, value in means.items()})
                bar.show(epoch, len(history.step_losses), means)
                if callback is not None and _stops(callback(run.good, history), run):
                    break
    except KeyboardInterrupt:
        history.interrupted = True
        run.check()
    except NonFiniteError:
        raise
    except Exception as error:
        run.check()
        if history.step_losses:
            vars(error).update(trainer=run.good, history=history)
            error.add_note(f"The trainer after step {run.good.steps} is this error's .trainer.")
        raise
    return run.good, history


def _vet(trainer: Any, source: Source, validation: Source | None, metrics: Metrics) -> None:
    """Find what is wrong with whole arrays before the first step, not after an epoch.

    The traces made here are the ones that the steps then use.
    """
    if isinstance(source, Arrays):
        first = source.take(slice(source.batch_size))
        steps.update_in_place.eval_shape(trainer, first, metrics)[2].enforce(source.columns)
        if source.size % source.batch_size == 1 and source.size > 1:
            try:
                steps.update_in_place.eval_shape(trainer, source.take(slice(1)), metrics)
            except ValueError:  # BatchNorm cannot train on the one example left over
                source.join_last()
    if isinstance(validation, Arrays):
        first = validation.take(slice(validation.batch_size))
        steps.evaluate.eval_shape(trainer, first, 0, metrics)[1].enforce(validation.columns)


def _shuffler(trainer: Any) -> np.random.Generator:
    """From the trainer alone, so that two runs of one epoch equal one run of two."""
    return np.random.default_rng(
        [*np.asarray(jax.random.key_data(trainer.rng)), int(trainer.steps)]
    )


def _stops(answer: Any, run: _Run) -> bool:
    if isinstance(answer, type(run.good)):
        run.good = answer
        return False
    if isinstance(answer, bool | None) or getattr(answer, "dtype", None) == np.bool_:
        return bool(answer)
    raise TypeError(
        f"The callback returned {describe(answer)}. "
        "Return None to go on, True to stop, or a trainer to go on with."
    )
