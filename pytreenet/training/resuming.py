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

from pytreenet.checkpoint import loading, saving
from pytreenet.checkpoint.format import EXTRA, CheckpointError, encode
from pytreenet.checkpoint.reading import opened
from pytreenet.training.batching import Arrays, Batch, Loader, Source
from pytreenet.training.history import History
from pytreenet.training.metrics import Means


@dataclasses.dataclass
class Place:
    cut: list[int]  # how arrays are cut: examples, batch size, shuffled. Zeros for a loader
    epoch: int = 0
    done: int = 0  # batches of this epoch
    stopped: bool = False
    openers: list[int] = dataclasses.field(default_factory=list)  # a loader's first batches' CRCs
    means: Means = dataclasses.field(default_factory=Means)
    history: History = dataclasses.field(default_factory=History)
    latest: dict[str, Any] = dataclasses.field(default_factory=dict)

    def record(self, values: dict[str, Any], size: int) -> None:
        self.done, self.latest = self.done + 1, values
        self.means.add(values, size)
        self.history.step_losses.append(float(values["loss"]))

    def next_epoch(self, stopped: bool) -> None:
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

    def wind_forward(self, source: Loader) -> None:
        """Run a new loader through the finished epochs, so that its own shuffling catches up."""
        if len(self.openers) > 1 and len(set(self.openers)) == 1:
            return  # it gives the same order every time
        for opener in self.openers[: self.epoch]:
            batches = source.batches()
            if _checksum(next(batches)) != opener:
                del self.openers[self.epoch :]
                return _warn_of_order()
            collections.deque(batches, maxlen=0)


def _checksum(batch: Batch) -> int:
    return sum(encode(leaf)[1]["crc32"] for leaf in jax.tree.leaves(batch))


def _warn_of_order() -> None:
    warnings.warn(
        "The loader does not give the batches that it gave before the checkpoint, so this run "
        "will differ from an unbroken one. Seed the loader, and make it anew before fit.",
        stacklevel=2,
    )


def start(
    trainer: Any, source: Source, shuffle: bool, path: Path | None, epochs: int
) -> tuple[Any, Place]:
    """The trainer and the place to go on from: the file's, or else the trainer's own."""
    cut = [source.size, source.batch_size, int(shuffle)] if isinstance(source, Arrays) else [0] * 3
    if path is not None and path.exists():
        trainer, place = _load(path, trainer, cut)
        if place.stopped or place.epoch >= epochs:
            warnings.warn(
                f"{path} holds a finished run of {place.epoch} epochs, which fit returns as it "
                "is. To train afresh, delete the file or name another.",
                stacklevel=4,
            )
        elif isinstance(source, Loader):
            place.wind_forward(source)
    else:
        steps, done, *marked = trainer.place.tolist()
        unfinished = steps == trainer.steps and marked == cut and done < (source.length() or 0)
        place = Place(cut, done=done if unfinished else 0)
    return Place(cut).mark(trainer), place


def save(path: Path, trainer: Any, place: Place) -> None:
    run = {name: getattr(place, name) for name in ("cut", "epoch", "done", "stopped", "openers")}
    run |= {"means": dataclasses.asdict(place.means), "history": place.history}
    losses = np.asarray(place.history.step_losses, np.float64)
    saving.write(path, trainer, notes={"fit": run}, extras={"step_losses": losses})


def _load(path: Path, like: Any, cut: list[int]) -> tuple[Any, Place]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file: {path / 'run.safetensors'}")
    with opened(path) as checkpoint:
        run = checkpoint.manifest.get("fit")
        if run is None:
            raise CheckpointError(
                f"{path} was not written by fit, which would overwrite it. "
                "Open it with ptn.load, and give fit another path."
            )
        if run["cut"] != cut:
            raise CheckpointError(
                f"{path} is a run on {_described(run['cut'])}, and this one is on "
                f"{_described(cut)}. Pass the same data, or another path."
            )
        history = History()
        history.update(run["history"])
        history.step_losses = checkpoint.read(f"{EXTRA}step_losses").tolist()
        place = Place(**run | {"means": Means(**run["means"]), "history": history})
        return loading.restore(checkpoint, like), place


def _described(cut: list[int]) -> str:
    size, batch_size, shuffled = cut
    order = "shuffled" if shuffled else "unshuffled"
    return f"{size} {order} examples in batches of {batch_size}" if size else "a loader"
