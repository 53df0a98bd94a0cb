"""Where a run is in its data.

The position is stored in two forms, which are both in users' files and so cannot change:
`Cursor` in the trainer's field `place`, and `StoredRun` in the manifest of a file that `fit` wrote.
"""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, Self, TypedDict

import jax
import numpy as np

from pytreenet.core import Module
from pytreenet.training import checksums, members, stored_state
from pytreenet.training.data import Batch, Loader, Source
from pytreenet.training.history import History
from pytreenet.training.length import Length
from pytreenet.training.loss import Report
from pytreenet.training.record import Record, Settings
from pytreenet.training.scores import RunningScores
from pytreenet.training.tally import PLAIN_MEAN, RunningTallies, Tally, on_host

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
    """The epoch's values so far, each as a sum and a weight. The loss's weight is `examples`.

    This is for earlier releases to read. The key "run" has the tallies, which are exact.
    """

    sums: dict[str, Any]
    examples: Any
    weights: NotRequired[dict[str, Any]]  # The oldest files lack this key.


class StoredRun(TypedDict):
    """The manifest's key "fit", in format version 1. `Position` explains the values.

    The release refuses a key that it does not know, so new facts go under the key "run".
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
    | `epoch`, `steps` | the numbers of finished epochs and of accepted steps |
    | `batches_done` | the accepted steps of the current epoch |
    | `entry_steps` | the number of accepted steps at each finished entry of the history |
    | `tallies`, `scores` | the values of the steps since the last entry |
    | `skipped`, `retired` | what the history shows under these names |
    | `callbacks` | their states and the steps that they have not seen, as of the last save |
    | `diverged` | those of the retired members that had a step which was not finite |
    | `stop_at` | if the run is to end with its next entry, the latest step for that entry |
    | `stopped_with_epochs` | if it has ended so, the epochs or steps that were asked for; else 0 |
    | `structure_changed` | whether a callback changed a static value, which no file holds |
    | `data_checksum` | the checksum of the whole arrays, or 0 for a loader |
    | `hyperparams_checksum` | that of the injected hyperparameters with which the run began |
    | `batches_checksum` | that of a loader's accepted batches in this epoch, if it is known |
    | `record` | the other checksums, or None if the run has no checkpoint |
    | `settings` | those of this call of `fit`, which the record takes on with the next step |
    | `history_for_file` | while an epoch ends, the history from before the callback added to it |
    """

    batching: Batching
    epoch: int = 0
    steps: int = 0
    batches_done: int = 0
    entry_steps: tuple[int, ...] = ()
    skipped: tuple[int, ...] = ()
    retired: tuple[int, ...] = ()
    diverged: tuple[int, ...] = ()
    stop_at: int | None = None
    stopped_with_epochs: int = 0
    structure_changed: bool = False
    data_checksum: int = 0
    hyperparams_checksum: int = 0
    batches_checksum: int | None = 0
    record: Record | None = None
    settings: Settings | None = None
    history_for_file: dict[str, Any] | None = None
    tallies: RunningTallies = dataclasses.field(default_factory=RunningTallies)
    scores: RunningScores = dataclasses.field(default_factory=RunningScores)
    callbacks: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: History = dataclasses.field(default_factory=History)

    @property
    def steps_at_last_entry(self) -> int:
        return self.entry_steps[-1] if self.entry_steps else 0

    def is_finished(self, length: Length) -> bool:
        done = self.epoch if length.steps is None else self.steps_at_last_entry
        return done >= length.total or self.stopped_with_epochs > 0

    def copy(self) -> Self:
        """A copy for `go_back_to`. It shares the history and the record, which may be long."""
        return dataclasses.replace(
            self,
            tallies=RunningTallies(dict(self.tallies.by_name)),
            scores=RunningScores(self.scores.metrics, dict(self.scores.kept)),
        )

    def go_back_to(self, earlier: Self) -> None:
        vars(self).update(vars(earlier))
        del self.history.step_losses[self.steps :]
        self._show_in_history()

    def skip(self, step: int) -> None:
        self.skipped += (step,)
        self._show_in_history()

    def retire(self, members: Iterable[int]) -> None:
        self.retired = tuple(dict.fromkeys([*self.retired, *members]))
        self._show_in_history()

    def revive(self, members: Iterable[int]) -> None:
        revived = set(members)
        self.retired = tuple(member for member in self.retired if member not in revived)
        self.diverged = tuple(member for member in self.diverged if member not in revived)
        self._show_in_history()

    def _show_in_history(self) -> None:
        self.history.skipped, self.history.retired = list(self.skipped), list(self.retired)

    def record_step(self, batch: Batch, report: Report) -> None:
        self.steps += 1
        self.batches_done += 1
        self.tallies.add(report.tallies)
        if report.summaries:
            self.scores.add(report.summaries, report.mask_of_left_out())
        self.history.step_losses.append(on_host(report.values["loss"]))
        if self.record is not None:
            self.record.settings = self.settings
            if self.batching.is_loader:
                self.batches_checksum = checksums.of_batch(batch, self.batches_checksum or 0)

    def keep_history_for_file(self) -> None:
        if self.record is not None:
            self.history_for_file = {name: copy.copy(each) for name, each in self.history.items()}

    def training_values(self) -> dict[str, Any]:
        """The loss and the metrics of the steps since the last entry."""
        values = self.tallies.result()
        return values | self.scores.result(np.shape(values["loss"]))

    def next_entry(self) -> None:
        self.entry_steps += (self.steps,)
        self.tallies, self.scores = RunningTallies(), RunningScores(self.scores.metrics)
        self.history_for_file = None

    def ask_to_stop(self, latest_step: int) -> None:
        if self.stop_at is None:
            self.stop_at = latest_step

    def stop_if_asked(self, length: Length) -> None:
        if self.stop_at is not None:
            self.stopped_with_epochs, self.stop_at = length.total, None

    def next_epoch(self) -> None:
        if self.record is not None and self.batching.is_loader:
            self.record.training[self.epoch] = self.batches_checksum or 0
        self.epoch += 1
        self.batches_done = self.batches_checksum = 0

    def store_cursor_in(self, trainer: "Trainer") -> "Trainer":
        """Store the mid-epoch position in `trainer.place`. It is zero between epochs."""
        if self.batches_done == 0 or self.batching.is_loader:
            return with_cursor(trainer, Cursor())
        return with_cursor(trainer, Cursor(int(trainer.steps), self.batches_done, *self.batching))

    def rest_of_epoch(self, source: Source, trainer: "Trainer") -> Iterator[Batch]:
        """The batches of the current epoch that are not yet done."""
        if isinstance(source, Loader):
            return self._rest_of_loader(source)
        if self.batching.shuffled:
            # The order follows from the trainer alone, so two runs of one epoch equal a run of two.
            steps_at_start = int(trainer.steps) - self.batches_done
            seed = [*np.asarray(jax.random.key_data(trainer.rng)), steps_at_start]
            batches = source.batches(np.random.default_rng(seed))
        else:
            batches = source.batches()
        return itertools.islice(batches, self.batches_done, None)

    def _rest_of_loader(self, loader: Loader) -> Iterator[Batch]:
        if self.record is None:  # Only a checkpoint can put a run in the middle of a loader.
            return loader.batches()
        if self.batches_done == 0:  # The run has not trained on this epoch's first batch.
            del self.record.first_batches[self.epoch :]
        batches = self.record.batches_of_epoch(self.epoch, loader)
        checksum = skipped = 0
        for batch in itertools.islice(batches, self.batches_done):
            checksum, skipped = checksums.of_batch(batch, checksum), skipped + 1
        if self.batches_checksum is None:  # An older file has none.
            self.batches_checksum = checksum
        if skipped < self.batches_done or self.batches_checksum != checksum:
            self.record.warn_of_other_batches()
        return batches

    def to_manifest(self, arrays: list[Any]) -> dict[str, Any]:
        """The keys for the file's manifest. The arrays that they number are added to `arrays`."""
        assert self.record is not None
        manifest: dict[str, Any] = {"fit": self._to_stored(self.record)}
        if self.record.settings is not None:  # A new or an older file has none until its next step.
            manifest["run"] = {
                **self.record.to_stored(),
                "batches": self.batches_checksum,
                "tallies": self.tallies.by_name,
            }
        history = self.history_for_file or self.history
        matrices = [name for name in history if isinstance(_last(history[name]), np.ndarray)]
        manifest["progress"] = {
            "entries": self.entry_steps,
            "steps": self.history.steps,
            "skipped": self.skipped,
            "retired": self.retired,
            "diverged": self.diverged,
            "stop_at": self.stop_at,
            "arrays": matrices,
            "scores": stored_state.encoded(self.scores.kept, arrays),
            "callbacks": stored_state.encoded(self.callbacks, arrays),
        }
        return manifest

    def _to_stored(self, record: Record) -> StoredRun:
        sums, weights = self.tallies.as_plain_means()
        loss_weight = weights.pop("loss")
        return StoredRun(
            cut=list(self.batching),
            epoch=self.epoch,
            done=self.batches_done,
            stopped=self.stopped_with_epochs,
            restructured=self.structure_changed,
            data=self.data_checksum,
            hyperparams=self.hyperparams_checksum,
            openers=record.first_batches,
            means=StoredMeans(sums=sums, examples=loss_weight, weights=weights),
            history=self.history_for_file or self.history,
        )

    @classmethod
    def from_manifest(
        cls,
        manifest: Mapping[str, Any],
        step_losses: np.ndarray,
        model: Module,
        read_array: Callable[[int], Any],
    ) -> Self:
        stored: StoredRun = manifest["fit"]
        recorded = manifest.get("run", {})
        progress = manifest.get("progress") or _progress_of_older(stored, len(step_losses))
        history = History()
        history.update(stored["history"])
        for name, values in stored["history"].items():
            with contextlib.suppress(TypeError, ValueError):  # A callback may have stored anything.
                if members.is_ensemble(model) or name in progress["arrays"]:
                    history[name] = [on_host(value) for value in values]
        history.steps = progress["steps"]
        history.step_losses = [on_host(loss) for loss in step_losses]
        tallies = RunningTallies()
        tallies.add(recorded.get("tallies") or _as_tallies(stored["means"]))
        position = cls(
            batching=Batching(*stored["cut"]),
            epoch=stored["epoch"],
            steps=len(step_losses),
            batches_done=stored["done"],
            stopped_with_epochs=stored["stopped"],
            structure_changed=stored["restructured"],
            data_checksum=stored["data"],
            hyperparams_checksum=stored["hyperparams"],
            batches_checksum=recorded.get("batches"),
            record=Record.from_stored(recorded, stored["openers"]),
            entry_steps=tuple(progress["entries"]),
            skipped=tuple(progress["skipped"]),
            retired=tuple(progress["retired"]),
            diverged=tuple(progress["diverged"]),
            stop_at=progress["stop_at"],
            tallies=tallies,
            scores=RunningScores(kept=stored_state.decoded(progress["scores"], read_array) or {}),
            callbacks=stored_state.decoded(progress["callbacks"], read_array) or {},
            history=history,
        )
        position._show_in_history()
        return position


def _last(values: Any) -> Any:
    return values[-1] if isinstance(values, list) and values else None


def _progress_of_older(stored: StoredRun, steps: int) -> dict[str, Any]:
    """The key "progress" for a file that lacks it, and so has one entry for each epoch.

    Such a file does not say at which steps its epochs ended, so `history.steps` has None for them.
    """
    epochs = stored["epoch"]
    return {
        "entries": [max(steps - stored["done"], 0)] * epochs,
        "steps": [None] * epochs,
        "skipped": [],
        "retired": [],
        "diverged": [],
        "stop_at": None,
        "arrays": [],
        "scores": None,
        "callbacks": None,
    }


def _as_tallies(means: StoredMeans) -> dict[str, Tally]:
    weights, examples = means.get("weights", {}), means["examples"]
    return {
        name: {PLAIN_MEAN: (total, weights.get(name, examples))}
        for name, total in means["sums"].items()
    }


def with_cursor(trainer: "Trainer", cursor: Cursor) -> "Trainer":
    # We compute the new array from the old one, so that it stays on the same devices.
    return trainer.replace(place=trainer.place * 0 + np.asarray(cursor, np.int32))
