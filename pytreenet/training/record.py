"""What a checkpoint records of a run's data and settings, to tell that a later `fit` is that run.

The record is the manifest's key "run". Older files lack it, and what a file lacks is not compared.
"""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import optax

from pytreenet._base import warn_user
from pytreenet.training import checksums
from pytreenet.training.batch_axis import BatchAxis
from pytreenet.training.data import Arrays, Batch, Loader, Source
from pytreenet.training.metrics import Metrics
from pytreenet.training.optimizers import each_optimizer

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

# A checksum of a function depends on the insides of Python and optax.
_VERSIONS = f"Python {sys.version_info.major}.{sys.version_info.minor}, optax {optax.__version__}"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `Trainer` and `fit` that decide a run, as numbers by name."""

    values: dict[str, int]
    functions: dict[str, int]
    metrics: dict[str, int]
    validation: int | None  # This is the checksum of the arrays, or -1 for a loader.
    versions: str = _VERSIONS

    @classmethod
    def of(
        cls,
        trainer: "Trainer",
        data: dict[str, int],
        validation: Source | None,
        metrics: Metrics,
    ) -> Self:
        """`data` has the checksum of each whole array, or else a loader's length."""
        rules = tuple(each.tx.update for each in each_optimizer(trainer.optimizer))
        loss = trainer.objective if trainer.loss is None else trainer.loss
        validation_checksum = None if validation is None else -1
        if isinstance(validation, Arrays):
            validation_checksum = checksums.of_columns(validation.columns)
        return cls(
            values={
                **data,
                "accumulate": trainer.accumulate,
                "batch_axis": BatchAxis(trainer.batch_axis).first,
                "ema": 0 if trainer.average is None else round(trainer.average.decay * 1e9),
            },
            functions={
                "the loss": checksums.of_function(loss),
                "the optax rule": checksums.of_function(rules),
            },
            metrics={name: checksums.of_function(metric.value) for name, metric in metrics},
            validation=validation_checksum,
        )

    def changes_since(self, old: Self, has_validated: bool, is_mid_epoch: bool) -> list[str]:
        """The names of what differs. Validation may be added, and so may a metric between epochs.

        The history then has NaN for the earlier epochs, which misleads nobody.
        """
        changes = _differing(self.values, old.values)
        metrics = [name for name in old.metrics if name not in self.metrics]
        if is_mid_epoch:
            metrics += [name for name in self.metrics if name not in old.metrics]
        if self.versions == old.versions:
            changes += _differing(self.functions, old.functions)
            metrics += _differing(self.metrics, old.metrics)
        if has_validated and old.validation not in (None, self.validation):
            changes.append("the validation data")
        return changes + [f"the metric {name!r}" for name in metrics]


def _differing(new: dict[str, int], old: dict[str, int]) -> list[str]:
    return [name for name in new if name in old and new[name] != old[name]]


@dataclasses.dataclass
class Record:
    """A run's settings, and the checksums of what its loaders gave.

    | field | meaning |
    |---|---|
    | `settings` | those with which the last step was taken |
    | `first_batches` | by epoch, the checksum of the loader's first batch; stored under "fit" |
    | `training`, `validation` | by finished epoch or validation, the checksum of that loader |
    | `trainers` | by step, the checksum of each trainer from which the run was resumed |
    """

    settings: Settings | None = None
    first_batches: list[int] = dataclasses.field(default_factory=list)
    training: dict[int, int] = dataclasses.field(default_factory=dict)
    validation: dict[int, int] = dataclasses.field(default_factory=dict)
    trainers: dict[int, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._validation_since_resume: dict[int, int] = {}
        self._has_warned = False

    def to_stored(self) -> dict[str, Any]:
        return {
            "settings": None if self.settings is None else dataclasses.asdict(self.settings),
            "training": list(self.training.items()),
            "validation": list(self.validation.items()),
            "trainers": list(self.trainers.items()),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any], first_batches: list[int]) -> Self:
        """Keys that we do not know are passed over, so that a later version can add some."""
        settings = stored.get("settings")
        if settings is not None:
            settings = Settings(*(settings[field.name] for field in dataclasses.fields(Settings)))
        by_number = (dict(stored.get(key, ())) for key in ("training", "validation", "trainers"))
        return cls(settings, first_batches, *by_number)

    def catch_up(self, epochs: int, source: Source, validation: Source | None) -> None:
        """Run new loaders through the finished epochs, so that their shuffling catches up.

        Epochs that were all alike are no reason to skip any, because the next one may differ.
        PyTorch's loaders draw from one global generator, so the validation loader must run too.
        """
        checksum = 0
        for epoch in range(epochs):
            if isinstance(source, Loader):
                if epoch == 0 or not is_list(source):
                    checksum = 0
                    for batch in self.batches_of_epoch(epoch, source):
                        if self._has_warned:
                            return
                        checksum = checksums.of_batch(batch, checksum)
                if self.training.get(epoch, checksum) != checksum:
                    self.warn_of_other_batches()
                    return
            self.repeat_validation(epoch, epochs, validation)

    def repeat_validation(self, entry: int, entries: int, validation: Source | None) -> None:
        """Run the validation loader as it was run for one of the history's finished `entries`."""
        if isinstance(validation, Loader) and (entry >= entries - 2 or not is_list(validation)):
            _exhaust(self.watched_validation(entry, validation).batches())

    def batches_of_epoch(self, epoch: int, loader: Loader) -> Iterator[Batch]:
        """The loader's batches. Warn if this epoch began with another batch before a resume."""
        batches = loader.batches()
        first = next(batches)
        checksum = checksums.of_arrays(first)
        if epoch >= len(self.first_batches):
            self.first_batches.append(checksum)
        elif self.first_batches[epoch] != checksum:
            self.warn_of_other_batches()
        return itertools.chain([first], batches)

    def warn_of_other_batches(self) -> None:
        if not self._has_warned:
            warn_user(
                "The loader does not give the batches that it gave before the checkpoint, so this "
                "run will differ from an unbroken one. Seed the loader, and make it anew before "
                "fit. For other data, name another file."
            )
            self._has_warned = True

    def watched_validation(self, epoch: int, loader: Loader) -> Loader:
        return _Watched(loader, lambda checksum: self._note_validation(epoch, checksum))

    def _note_validation(self, epoch: int, checksum: int) -> None:
        """Warn if the loader repeats itself, but not what it gave before the resume.

        A loader that differs in each epoch may only be shuffling, which does not change a score.
        """
        repeats_itself = self._validation_since_resume.get(epoch - 1) == checksum
        if repeats_itself and self.validation.get(epoch - 1, checksum) != checksum:
            warn_user(
                "The validation loader does not give the batches that it gave before the "
                "checkpoint, so the history mixes scores on two data sets. Pass the same "
                "validation data, or name another file."
            )
            self.validation.clear()  # One warning is enough.
        self._validation_since_resume[epoch] = checksum
        self.validation.setdefault(epoch, checksum)


class _Watched(Loader):
    """A loader that tells the checksum of each whole pass. The batches' order does not count."""

    def __init__(self, loader: Loader, on_pass: Callable[[int], None]) -> None:
        vars(self).update(vars(loader))
        self._on_pass = on_pass

    def batches(self) -> Iterator[Batch]:
        total = 0
        for batch in super().batches():
            total += checksums.of_batch(batch)
            yield batch
        self._on_pass(total)


class Interleaved(Loader):
    """A loader that calls `between(n)` once it has given `n` batches and is asked for the next."""

    def __init__(self, loader: Loader, between: Callable[[int], None]) -> None:
        vars(self).update(vars(loader))
        self._between, self._given = between, 0

    def batches(self) -> Iterator[Batch]:
        for batch in super().batches():
            yield batch
            self._given += 1
            self._between(self._given)


def is_list(loader: Loader) -> bool:
    """A list has no state to catch up, so we read it only as often as it takes to compare it."""
    return type(loader.source) is list


def _exhaust(batches: Iterator[Batch]) -> None:
    for _ in batches:
        pass
