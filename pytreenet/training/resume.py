"""Saving a run, and getting back to it: what `fit` refuses to resume, and what it warns of."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pytreenet._base import dotted, printable, warn_user
from pytreenet.checkpoint import (
    EXTRA,
    CheckpointError,
    holds_checkpoint,
    is_orbax_path,
    opened,
    restore,
    write_checkpoint,
)
from pytreenet.core import differing_names, walk_arrays
from pytreenet.training import checksums
from pytreenet.training.bootstrap import Bootstrapped
from pytreenet.training.data import Arrays, Source
from pytreenet.training.length import Length
from pytreenet.training.metrics import Metrics
from pytreenet.training.position import Batching, Position, with_cursor
from pytreenet.training.position import Cursor as Cursor
from pytreenet.training.record import Record, Settings

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def start(
    trainer: "Trainer",
    source: Source,
    validation: Source | None,
    shuffle: bool,
    path: Path | None,
    length: Length,
    metrics: Metrics = (),
) -> tuple["Trainer", Position]:
    """The trainer and the position to go on from: the file's, or else the trainer's own.

    While a run goes on, only its `Position` counts, so the trainer's cursor is set to zero.
    """
    position = _position_in_trainer(trainer, source, shuffle)
    if path is not None:
        data = _describe_data(source)
        if isinstance(source, Arrays):
            position.data_checksum = sum(data.values())
            data["bootstrap"] = int(isinstance(source, Bootstrapped))
        position.hyperparams_checksum = _hyperparams_checksum(trainer)
        position.record = Record()
        position.settings = Settings.of(trainer, data, validation, metrics)
        if exists(path):
            trainer, position = _resume(path, trainer, position, length)
    position.scores.metrics = metrics
    return with_cursor(trainer, Cursor()), position


def _describe_data(source: Source) -> dict[str, int]:
    """The checksum of each whole array, or else the loader's length if it has one."""
    if isinstance(source, Arrays):
        columns = checksums.by_path(source.columns)
        return {f"data{name}": checksums.of_array(column) for name, column in columns.items()}
    length = source.length()
    return {} if length is None else {"the loader's length": length}


def _hyperparams_checksum(trainer: "Trainer") -> int:
    """That of the rule's injected values, and of any rates that differ among the members."""
    state = trainer.optimizer.state_dict()
    injected = [value for name, value in state.items() if ".hyperparams." in name]
    names = differing_names(trainer.model)
    rates = [array for path, _, array in walk_arrays(trainer.model) if dotted(path) in names]
    return checksums.of_arrays([injected, rates])


def _position_in_trainer(trainer: "Trainer", source: Source, shuffle: bool) -> Position:
    cursor, position = Cursor(*trainer.place.tolist()), Position(Batching.of(source, shuffle))
    is_same_epoch = cursor.steps == trainer.steps and cursor.batching == position.batching
    if is_same_epoch and cursor.batches_done < (source.length() or 0):
        position.batches_done = cursor.batches_done
    return position


def exists(path: Path) -> bool:
    """A run that was killed in its first save leaves an Orbax folder with nothing whole in it."""
    return holds_checkpoint(path) if is_orbax_path(path) else path.exists()


def save(path: Path, trainer: "Trainer", position: Position) -> None:
    step_losses = np.asarray(position.history.step_losses, np.float64)
    arrays: list[Any] = []
    notes = position.to_manifest(arrays)
    extras = {f"state/{number}": array for number, array in enumerate(arrays)}
    write_checkpoint(path, trainer, notes=notes, extras={"step_losses": step_losses, **extras})


def _resume(
    path: Path, given: "Trainer", fresh: Position, length: Length
) -> tuple["Trainer", Position]:
    """The file's trainer and position. `given` and `fresh` are what `fit` would start from."""
    trainer, position = _load(path, given, fresh)
    if int(given.steps) > trainer.steps:
        raise CheckpointError(
            f"{path} holds step {trainer.steps}, and resuming from it would undo this "
            f"trainer's {given.steps} steps. Name another file to go on from here."
        )
    if position.stopped_with_epochs and length.total > position.stopped_with_epochs:
        position.stopped_with_epochs = 0  # Asking for a longer run restarts one that was stopped.
        if len(position.retired) == np.size(position.history["loss"][-1:]):
            position.revive(position.retired)

    position.settings = fresh.settings
    if position.record is not None and position.steps > 0:
        position.record.trainers[int(trainer.steps)] = _trainer_checksum(trainer)
    warning = _warning(given, fresh, trainer, position, length)
    if warning is not None:
        warn_user(f"{path} {warning}")
    return trainer, position


def _warning(
    given: "Trainer", fresh: Position, loaded: "Trainer", position: Position, length: Length
) -> str | None:
    """The first reason why the resumed run may not be what the caller means."""
    if position.is_finished(length):
        done = position.epoch if length.steps is None else position.steps
        return (
            f"holds a finished run of {done} {length.unit}, which fit returns as it is. "
            f"Ask for more {length.unit} to go on, or name another file to start afresh."
        )
    # The given trainer may be the one that began the run, or the one that the run has reached.
    known_hyperparams = position.hyperparams_checksum, _hyperparams_checksum(loaded)
    if fresh.hyperparams_checksum not in known_hyperparams:
        return (
            "has its own hyperparameters, which replace this trainer's. To change them, "
            "use ptn.load(path, trainer).with_hyperparams(...) and fit with another file."
        )
    if _was_edited(given, loaded, position):
        return (
            f"had other arrays at step {given.steps} than this trainer has, and the file's replace "
            "them, so any edit is dropped. To go on from this trainer, name another file."
        )
    if position.structure_changed:
        return (
            "is a run whose callback changed a mode or another static value, and a file "
            "holds only arrays. Make the same change to this trainer, or the run will differ."
        )
    if changes := _changed_settings(position):
        return (
            f"is a run that differs from this one in {' and '.join(changes)}, so the result will "
            "be a mix of the two. Pass what that run had, or name another file."
        )
    return None


def _trainer_checksum(trainer: "Trainer") -> int:
    return checksums.of_module(with_cursor(trainer, Cursor()))


def _was_edited(given: "Trainer", loaded: "Trainer", position: Position) -> bool:
    """Whether `given` is a trainer that this run returned, but with other arrays.

    A trainer from the run's start only gives the file's arrays their structure, so it may have
    any seed. If the run has taken no step, only the key tells such a trainer from an edited one.
    """
    if position.steps == 0:
        keys = [checksums.of_arrays((each.rng, each.steps)) for each in (given, loaded)]
        return keys[0] == keys[1] and _trainer_checksum(given) != _trainer_checksum(loaded)
    assert position.record is not None
    expected = position.record.trainers.get(int(given.steps))
    return expected is not None and expected != _trainer_checksum(given)


def _changed_settings(position: Position) -> list[str]:
    if position.settings is None or position.record is None or position.record.settings is None:
        return []
    has_validated = bool(position.entry_steps) and "val_loss" in position.history
    is_mid_epoch = position.steps > position.steps_at_last_entry
    return position.settings.changes_since(position.record.settings, has_validated, is_mid_epoch)


def _load(path: Path, like: "Trainer", fresh: Position) -> tuple["Trainer", Position]:
    if path.is_dir() and not is_orbax_path(path):
        raise IsADirectoryError(
            printable(f"{path} is a folder. Name a file: {path / 'run.safetensors'}")
        )
    with opened(path) as checkpoint:
        if "fit" not in checkpoint.manifest:
            raise CheckpointError(
                f"{path} was not written by fit, which would overwrite it. "
                "Open it with ptn.load, and give fit another path."
            )
        step_losses = checkpoint.read(f"{EXTRA}step_losses")
        position = Position.from_manifest(
            checkpoint.manifest,
            step_losses,
            like.model,
            lambda number: checkpoint.read(f"{EXTRA}state/{number}"),
        )
        if position.batching != fresh.batching:
            raise CheckpointError(
                f"{path} is a run on {position.batching.describe()}, and this one is on "
                f"{fresh.batching.describe()}. Pass the same data, or another path."
            )
        if position.data_checksum != fresh.data_checksum:
            raise CheckpointError(f"{path} is a run on other data. Pass the same, or another path.")
        return restore(checkpoint, like), position
