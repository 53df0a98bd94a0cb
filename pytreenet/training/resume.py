"""Where a run is in its data, and how it gets back there after Ctrl-C or a kill.

The position is stored in two forms, which are both in users' files and so cannot change:
`Cursor` in the trainer's field `place`, and `StoredRun` in the manifest of a file that `fit` wrote.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, Self, TypedDict

import jax
import numpy as np

from pytreenet._base import is_readable, warn_user
from pytreenet.checkpoint import (
    EXTRA,
    CheckpointError,
    encode,
    holds_checkpoint,
    is_orbax_path,
    opened,
    restore,
    write_checkpoint,
)
from pytreenet.core import Module
from pytreenet.training import members
from pytreenet.training.data import Arrays, Batch, Loader, Source
from pytreenet.training.history import History
from pytreenet.training.loss import Report
from pytreenet.training.tally import PLAIN_MEAN, on_host
from pytreenet.training.tally import RunningTallies as RunningMeans

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


class Batching(NamedTuple):
    """How whole arrays are cut into batches. All three numbers are zero for a loader."""

    examples: int = 0
    batch_size: int = 0
    shuffled: int = 0

    @classmethod
    def of(cls, source: Source, shuffle: bool) -> Self:
        if isinstance(source, Loader):
            return cls()
        return cls(source.size, source.batch_size, int(shuffle))

    @property
    def is_loader(self) -> bool:
        return self.examples == 0

    def describe(self) -> str:
        if self.is_loader:
            return "a loader"
        order = "shuffled" if self.shuffled else "unshuffled"
        return f"{self.examples} {order} examples in batches of {self.batch_size}"


class Cursor(NamedTuple):
    """The five ints of `Trainer.place`. They are zero between epochs, and always for a loader.

    A trainer that was stopped at step 4, one batch into an epoch over 10 shuffled examples in
    batches of 4, has `[4, 1, 10, 4, 1]`. The next `fit` skips that one batch, but only if the
    trainer is still at step 4 and the data is cut in the same way.
    """

    steps: int = 0
    batches_done: int = 0
    examples: int = 0
    batch_size: int = 0
    shuffled: int = 0

    @property
    def batching(self) -> Batching:
        return Batching(self.examples, self.batch_size, self.shuffled)


class StoredMeans(TypedDict):
    """`RunningMeans` in the manifest. The loss's weight is `examples`, and is not in `weights`."""

    sums: dict[str, Any]
    examples: Any
    weights: NotRequired[dict[str, Any]]  # The oldest files lack this key.


class StoredRun(TypedDict):
    """The manifest's key "fit", in format version 1. `Position` explains the values.

    The release refuses a key that it does not know, so a new key needs a new format version.
    """

    cut: list[int]
    epoch: int
    done: int
    stopped: int
    restructured: bool
    data: int
    hyperparams: int
    openers: list[int]
    means: StoredMeans
    history: dict[str, list[Any]]


@dataclasses.dataclass
class Position:
    """How far a run has come, and what is needed to tell that a later `fit` is the same run.

    | field | meaning |
    |---|---|
    | `epoch` | the number of finished epochs |
    | `batches_done`, `means` | the accepted steps of the current epoch, and their running means |
    | `stopped_with_epochs` | if a callback ended the run, the epochs that were asked for; else 0 |
    | `structure_changed` | whether a callback changed a static value, which no file holds |
    | `data_checksum` | the checksum of the whole arrays, or 0 for a loader |
    | `hyperparams_checksum` | that of the injected hyperparameters with which the run began |
    | `first_batch_checksums` | for a loader, that of its first batch in each epoch so far |
    """

    batching: Batching
    epoch: int = 0
    batches_done: int = 0
    stopped_with_epochs: int = 0
    structure_changed: bool = False
    data_checksum: int = 0
    hyperparams_checksum: int = 0
    first_batch_checksums: list[int] = dataclasses.field(default_factory=list)
    means: RunningMeans = dataclasses.field(default_factory=RunningMeans)
    history: History = dataclasses.field(default_factory=History)

    def is_finished(self, epochs: int) -> bool:
        return self.epoch >= epochs or self.stopped_with_epochs > 0

    def record_step(self, report: Report) -> None:
        self.batches_done += 1
        self.means.add(report.tallies)
        self.history.step_losses.append(on_host(report.values["loss"]))

    def next_epoch(self, stopped_with_epochs: int) -> None:
        # Python handles Ctrl-C at a call, so no call may come between these assignments.
        means = RunningMeans()
        self.epoch += 1
        self.batches_done = 0
        self.means = means
        self.stopped_with_epochs = stopped_with_epochs

    def store_cursor_in(self, trainer: "Trainer") -> "Trainer":
        """Store the mid-epoch position in `trainer.place`. It is zero between epochs."""
        if self.batches_done == 0 or self.batching.is_loader:
            return _with_cursor(trainer, Cursor())
        return _with_cursor(trainer, Cursor(int(trainer.steps), self.batches_done, *self.batching))

    def rest_of_epoch(self, source: Source, trainer: "Trainer") -> Iterator[Batch]:
        """The batches of the current epoch that are not yet done."""
        if isinstance(source, Loader):
            batches = self._checking_first_batch(source)
        elif self.batching.shuffled:
            # The order follows from the trainer alone, so two runs of one epoch equal a run of two.
            steps_at_start = int(trainer.steps) - self.batches_done
            seed = [*np.asarray(jax.random.key_data(trainer.rng)), steps_at_start]
            batches = source.batches(np.random.default_rng(seed))
        else:
            batches = source.batches()
        return itertools.islice(batches, self.batches_done, None)

    def _checking_first_batch(self, loader: Loader) -> Iterator[Batch]:
        """The loader's batches. Warn if this epoch began with another batch before a resume."""
        for index, batch in enumerate(loader.batches()):
            if index == 0:
                checksum, recorded = _checksum(batch), self.first_batch_checksums[self.epoch :]
                if recorded and recorded != [checksum]:
                    _warn_of_other_batches()
                self.first_batch_checksums[self.epoch :] = [checksum]
            yield batch

    def fast_forward(self, loader: Loader, validation: Source | None) -> None:
        """Run new loaders through the finished epochs, so that their shuffling catches up.

        PyTorch's loaders draw from one global generator, so the validation loader must run too.
        """
        checksums = self.first_batch_checksums
        if len(checksums) > 1 and len(set(checksums)) == 1:
            return  # The loader gives the same order in every epoch.
        for checksum in checksums[: self.epoch]:
            batches = loader.batches()
            if _checksum(next(batches)) != checksum:
                del checksums[self.epoch :]  # The current epoch then does not warn again.
                _warn_of_other_batches()
                return
            _exhaust(batches)
            if isinstance(validation, Loader):
                _exhaust(validation.batches())

    def to_stored(self) -> StoredRun:
        sums, weights = self.means.as_plain_means()
        loss_weight = weights.pop("loss")
        return StoredRun(
            cut=list(self.batching),
            epoch=self.epoch,
            done=self.batches_done,
            stopped=self.stopped_with_epochs,
            restructured=self.structure_changed,
            data=self.data_checksum,
            hyperparams=self.hyperparams_checksum,
            openers=self.first_batch_checksums,
            means=StoredMeans(sums=sums, examples=loss_weight, weights=weights),
            history=self.history,
        )

    @classmethod
    def from_stored(cls, stored: StoredRun, step_losses: np.ndarray, model: Module) -> Self:
        history = History()
        history.update(members.history_from_json(model, stored["history"]))
        history.step_losses = [on_host(loss) for loss in step_losses]
        means = stored["means"]
        weights = {"loss": means["examples"], **means.get("weights", {})}
        return cls(
            batching=Batching(*stored["cut"]),
            epoch=stored["epoch"],
            batches_done=stored["done"],
            stopped_with_epochs=stored["stopped"],
            structure_changed=stored["restructured"],
            data_checksum=stored["data"],
            hyperparams_checksum=stored["hyperparams"],
            first_batch_checksums=stored["openers"],
            means=RunningMeans(
                {
                    n: {PLAIN_MEAN: (on_host(v), on_host(weights.get(n, weights["loss"])))}
                    for n, v in means["sums"].items()
                }
            ),
            history=history,
        )


def _with_cursor(trainer: "Trainer", cursor: Cursor) -> "Trainer":
    # We compute the new array from the old one, so that it stays on the same devices.
    return trainer.replace(place=trainer.place * 0 + np.asarray(cursor, np.int32))


def _exhaust(batches: Iterator[Batch]) -> None:
    for _ in batches:
        pass


def _checksum(arrays: Batch) -> int:
    """An array that is split among processes is left out, because they must all reach one sum."""
    readable = [array for array in jax.tree.leaves(arrays) if is_readable(array)]
    return sum(encode(array)[1]["crc32"] for array in readable)


def _hyperparams_checksum(optimizer: Module) -> int:
    state = optimizer.state_dict()
    return _checksum(tuple(value for name, value in state.items() if ".hyperparams." in name))


def _warn_of_other_batches() -> None:
    warn_user(
        "The loader does not give the batches that it gave before the checkpoint, so this run "
        "will differ from an unbroken one. Seed the loader, and make it anew before fit."
    )


def start(
    trainer: "Trainer",
    source: Source,
    validation: Source | None,
    shuffle: bool,
    path: Path | None,
    epochs: int,
) -> tuple["Trainer", Position]:
    """The trainer and the position to go on from: the file's, or else the trainer's own.

    While a run goes on, only its `Position` counts, so the trainer's cursor is set to zero.
    """
    position = _position_in_trainer(trainer, source, shuffle)
    if path is not None:
        if isinstance(source, Arrays):
            position.data_checksum = _checksum(source.columns)
        position.hyperparams_checksum = _hyperparams_checksum(trainer.optimizer)
        if exists(path):
            trainer, position = _resume(path, trainer, position, epochs)
            if isinstance(source, Loader) and not position.is_finished(epochs):
                position.fast_forward(source, validation)
    return _with_cursor(trainer, Cursor()), position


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
    notes = {"fit": position.to_stored()}
    write_checkpoint(path, trainer, notes=notes, extras={"step_losses": step_losses})


def _resume(
    path: Path, given: "Trainer", fresh: Position, epochs: int
) -> tuple["Trainer", Position]:
    """The file's trainer and position. `given` and `fresh` are what `fit` would start from."""
    trainer, position = _load(path, given, fresh)
    if int(given.steps) > trainer.steps:
        raise CheckpointError(
            f"{path} holds step {trainer.steps}, and resuming from it would undo this "
            f"trainer's {given.steps} steps. Name another file to go on from here."
        )
    if epochs > position.stopped_with_epochs:
        position.stopped_with_epochs = 0  # Asking for more epochs restarts a run that was stopped.

    # The given trainer may be the one that began the run, or the one that the run has reached.
    known_hyperparams = position.hyperparams_checksum, _hyperparams_checksum(trainer.optimizer)
    if position.is_finished(epochs):
        warn_user(
            f"{path} holds a finished run of {position.epoch} epochs, which fit returns as it is. "
            "Ask for more epochs to go on, or name another file to start afresh."
        )
    elif fresh.hyperparams_checksum not in known_hyperparams:
        warn_user(
            f"{path} has its own hyperparameters, which replace this trainer's. To change them, "
            "use ptn.load(path, trainer).with_hyperparams(...) and fit with another file."
        )
    elif position.structure_changed:
        warn_user(
            f"{path} is a run whose callback changed a mode or another static value, and a file "
            "holds only arrays. Make the same change to this trainer, or the run will differ."
        )
    return trainer, position


def _load(path: Path, like: "Trainer", fresh: Position) -> tuple["Trainer", Position]:
    if path.is_dir() and not is_orbax_path(path):
        raise IsADirectoryError(f"{path} is a folder. Name a file: {path / 'run.safetensors'}")
    with opened(path) as checkpoint:
        stored: StoredRun | None = checkpoint.manifest.get("fit")
        if stored is None:
            raise CheckpointError(
                f"{path} was not written by fit, which would overwrite it. "
                "Open it with ptn.load, and give fit another path."
            )
        step_losses = checkpoint.read(f"{EXTRA}step_losses")
        position = Position.from_stored(stored, step_losses, like.model)
        if position.batching != fresh.batching:
            raise CheckpointError(
                f"{path} is a run on {position.batching.describe()}, and this one is on "
                f"{fresh.batching.describe()}. Pass the same data, or another path."
            )
        if position.data_checksum != fresh.data_checksum:
            raise CheckpointError(f"{path} is a run on other data. Pass the same, or another path.")
        return restore(checkpoint, like), position
