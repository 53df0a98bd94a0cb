"""Where a run is in its data, and how it gets back there after Ctrl-C or a kill."""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pytreenet._base import is_readable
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
from pytreenet.training.batching import Arrays, Batch, Loader, Source
from pytreenet.training.history import History
from pytreenet.training.measuring import Report
from pytreenet.training.members import is_ensemble
from pytreenet.training.metrics import Means, on_host


@dataclasses.dataclass
class Place:
    cut: list[int]  # how arrays are cut: examples, batch size, shuffled. Zeros for a loader
    epoch: int = 0
    done: int = 0  # batches of this epoch
    stopped: int = 0  # if a callback ended the run, the epochs that had been asked for
    restructured: bool = False  # whether a callback has changed what no file holds
    data: int = 0  # a checksum of the arrays
    hyperparams: int = 0  # and of the injected hyperparameters with which the run began
    openers: list[int] = dataclasses.field(default_factory=list)  # a loader's first batches' CRCs
    means: Means = dataclasses.field(default_factory=Means)
    history: History = dataclasses.field(default_factory=History)
    latest: dict[str, Any] = dataclasses.field(default_factory=dict)

    def record(self, report: Report) -> None:
        self.done, self.latest = self.done + 1, report.values
        self.means.add(report.values, report.weights)
        self.history.step_losses.append(on_host(report.values["loss"]))

    def next_epoch(self, stopped: int) -> None:
        self.epoch, self.done, self.means, self.stopped = self.epoch + 1, 0, Means(), stopped

    def mark(self, trainer: Any) -> Any:
        """The trainer, knowing its step count, the batches done and the cut, if within an epoch."""
        place = [int(trainer.steps), self.done, *self.cut] if self.done and any(self.cut) else 0
        return trainer.replace(place=trainer.place * 0 + np.asarray(place, np.int32))

    def batches(self, source: Source, trainer: Any, shuffle: bool) -> Iterator[Batch]:
        """What is left of this epoch."""
        if isinstance(source, Loader):
            return itertools.islice(self._noting_opener(source), self.done, None)
        # From the trainer alone, so that two runs of one epoch equal one run of two.
        seed = [*np.asarray(jax.random.key_data(trainer.rng)), int(trainer.steps) - self.done]
        batches = source.batches(np.random.default_rng(seed) if shuffle else None)
        return itertools.islice(batches, self.done, None)

    def _noting_opener(self, source: Loader) -> Iterator[Batch]:
        for index, batch in enumerate(source.batches()):
            if index == 0:
                if self.openers[self.epoch :] not in ([], [_checksum(batch)]):
                    _warn_of_order()
                self.openers[self.epoch :] = [_checksum(batch)]
            yield batch

    def wind_forward(self, source: Loader, validation: Source | None) -> None:
        """Run new loaders through the finished epochs, so that their shuffling catches up.

        PyTorch's draw from one global generator, so the validation loader counts too.
        """
        if len(self.openers) > 1 and len(set(self.openers)) == 1:
            return  # it gives the same order every time
        for opener in self.openers[: self.epoch]:
            batches = source.batches()
            if _checksum(next(batches)) != opener:
                del self.openers[self.epoch :]
                return _warn_of_order()
            collections.deque(batches, maxlen=0)
            if isinstance(validation, Loader):
                collections.deque(validation.batches(), maxlen=0)


def _checksum(batch: Batch) -> int:
    """An array that is split among processes is left out: they must all reach one sum."""
    seen = (x for x in jax.tree.leaves(batch) if is_readable(x))
    return sum(encode(leaf)[1]["crc32"] for leaf in seen)


def _warn_of_order() -> None:
    warnings.warn(
        "The loader does not give the batches that it gave before the checkpoint, so this run "
        "will differ from an unbroken one. Seed the loader, and make it anew before fit.",
        stacklevel=2,
    )


def start(
    trainer: Any,
    source: Source,
    validation: Source | None,
    shuffle: bool,
    path: Path | None,
    epochs: int,
) -> tuple[Any, Place]:
    """The trainer and the place to go on from: the file's, or else the trainer's own."""
    cut = [source.size, source.batch_size, int(shuffle)] if isinstance(source, Arrays) else [0] * 3
    steps, done, *marked = trainer.place.tolist()
    unfinished = steps == trainer.steps and marked == cut and done < (source.length() or 0)
    place = Place(cut, done=done if unfinished else 0)
    if path is not None:
        place.data = _checksum(source.columns) if isinstance(source, Arrays) else 0
        place.hyperparams = _hyperparams(trainer)
    if path is not None and exists(path):
        asked, taken = place.hyperparams, int(trainer.steps)
        trainer, place = _load(path, trainer, place)
        place.stopped *= epochs <= place.stopped
        if taken > trainer.steps:
            raise CheckpointError(
                f"{path} holds step {trainer.steps}, and resuming from it would undo this "
                f"trainer's {taken} steps. Name another file to go on from here."
            )
        if caveat := _caveat(trainer, place, asked, epochs):
            warnings.warn(f"{path} {caveat}", stacklevel=4)
        if isinstance(source, Loader) and place.epoch < epochs and not place.stopped:
            place.wind_forward(source, validation)
    return Place(cut).mark(trainer), place


def exists(path: Path) -> bool:
    """A run that was killed in its first save leaves an Orbax folder with nothing whole in it."""
    return holds_checkpoint(path) if is_orbax_path(path) else path.exists()


def _hyperparams(trainer: Any) -> int:
    state = trainer.optimizer.state_dict()
    return _checksum(tuple(value for name, value in state.items() if ".hyperparams." in name))


def _caveat(trainer: Any, place: Place, hyperparams: int, epochs: int) -> str | None:
    if place.stopped or place.epoch >= epochs:
        return (
            f"holds a finished run of {place.epoch} epochs, which fit returns as it is. "
            "Ask for more epochs to go on, or name another file to start afresh."
        )
    if hyperparams not in (place.hyperparams, _hyperparams(trainer)):
        return (
            "has its own hyperparameters, which replace this trainer's. To change them, use "
            "ptn.load(path, trainer).with_hyperparams(...) and fit with another file."
        )
    if place.restructured:
        return (
            "is a run whose callback changed a mode or another static value, and a file holds "
            "only arrays. Make the same change to this trainer, or the run will differ."
        )
    return None


def save(path: Path, trainer: Any, place: Place) -> None:
    run = vars(place) | {"means": dataclasses.asdict(place.means)}
    del run["latest"]
    losses = np.asarray(place.history.step_losses, np.float64)
    write_checkpoint(path, trainer, notes={"fit": run}, extras={"step_losses": losses})


def _load(path: Path, like: Any, now: Place) -> tuple[Any, Place]:
    if path.is_dir() and not is_orbax_path(path):
        raise IsADirectoryError(f"{path} is a folder. Name a file: {path / 'run.safetensors'}")
    with opened(path) as checkpoint:
        run = checkpoint.manifest.get("fit")
        if run is None:
            raise CheckpointError(
                f"{path} was not written by fit, which would overwrite it. "
                "Open it with ptn.load, and give fit another path."
            )
        if run["cut"] != now.cut:
            raise CheckpointError(
                f"{path} is a run on {_described(run['cut'])}, and this one is on "
                f"{_described(now.cut)}. Pass the same data, or another path."
            )
        if run["data"] != now.data:
            raise CheckpointError(f"{path} is a run on other data. Pass the same, or another path.")
        history = History()
        history.update(run["history"])
        if is_ensemble(like.model):
            history.update({n: [*map(on_host, each)] for n, each in history.items()})
        history.step_losses = [*map(on_host, checkpoint.read(f"{EXTRA}step_losses"))]
        place = Place(**run | {"means": Means(**run["means"]), "history": history})
        return restore(checkpoint, like), place


def _described(cut: list[int]) -> str:
    size, batch_size, shuffled = cut
    order = "shuffled" if shuffled else "unshuffled"
    return f"{size} {order} examples in batches of {batch_size}" if size else "a loader"
