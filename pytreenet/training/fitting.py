"""One call of `Trainer.fit`, from its checked arguments to its result."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytreenet.checkpoint import require_usable_path
from pytreenet.training import loop, resume
from pytreenet.training.attaching import attach_progress
from pytreenet.training.bootstrap import Bootstrapped
from pytreenet.training.callback import Callback
from pytreenet.training.callback_listener import Callbacks
from pytreenet.training.compiled import CompiledOf
from pytreenet.training.data import Loader, Source
from pytreenet.training.evaluation import prepare_data
from pytreenet.training.history import History
from pytreenet.training.length import Length
from pytreenet.training.listeners import (
    CatchingUp,
    ProgressBar,
    Saving,
    UserCallback,
    Validation,
    WatchingAxis,
    WatchingShapes,
)
from pytreenet.training.metrics import Metrics

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class FitArguments:
    """The arguments of `Trainer.fit`, checked and in the forms that the loop uses."""

    source: Source
    length: Length
    validation: Source | None
    metrics: Metrics
    callback: Callable[[Any, History], Any] | None
    callbacks: dict[str, Callback]
    nonfinite: str
    shuffle: bool
    progress: bool | None
    checkpoint: Path | None
    checkpoint_every: int | None


def fit(
    trainer: "Trainer", compiled_of: CompiledOf, arguments: FitArguments
) -> tuple["Trainer", History]:
    run = None
    try:
        run = _prepared_run(trainer, compiled_of, arguments)
        return run.train()
    except BaseException as error:
        # The run's own errors have the progress already. This one may be from before or after it.
        progress = (trainer, History()) if run is None else run.progress()
        attach_progress(error, *progress)
        raise


def _prepared_run(trainer: "Trainer", compiled_of: CompiledOf, arguments: FitArguments) -> loop.Run:
    if arguments.checkpoint is not None:
        require_usable_path(arguments.checkpoint)  # The first save may be hours away.
    source, validation, metrics = arguments.source, arguments.validation, arguments.metrics
    prepare_data(trainer, compiled_of(trainer), source, validation, metrics)
    trainer, position = resume.start(
        trainer,
        source,
        validation,
        arguments.shuffle,
        arguments.checkpoint,
        arguments.length,
        metrics,
    )
    if isinstance(source, Bootstrapped):
        source.draw(trainer.rng)  # A resumed run has the file's key.

    # The callbacks come first, so that the first save has their state.
    listeners: list[loop.Listener] = []
    if arguments.callbacks or position.callbacks:
        listeners.append(Callbacks(arguments.callbacks, has_validation=validation is not None))
    if arguments.checkpoint is not None:
        catching_up = CatchingUp(source, validation, position)
        source = catching_up.source
        listeners += [catching_up, Saving(arguments.checkpoint, arguments.checkpoint_every)]
    if isinstance(source, Loader):
        listeners += [WatchingAxis(), WatchingShapes()]
    if validation is not None:
        listeners.append(Validation(validation))
    if ProgressBar.is_wanted(arguments.progress):
        listeners.append(ProgressBar())
    if arguments.callback is not None:
        listeners.append(UserCallback(arguments.callback))
    job = loop.Job(
        source, arguments.length, metrics, listeners, arguments.nonfinite, arguments.checkpoint
    )
    return loop.Run(job, trainer, position, compiled_of)
