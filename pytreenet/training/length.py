"""How long a run is, and when its history gets an entry."""

import dataclasses
from typing import Any, Self

from pytreenet._base import check_int

# At most this many steps are queued on the device. So a stop that follows from a step's result can
# always be made this many steps later, which unlike "as soon as possible" is the same in every run.
MOST_QUEUED_STEPS = 64


@dataclasses.dataclass(frozen=True)
class Length:
    """A run lasts for `epochs` or for `steps`, and the other of the two is None.

    The history gets an entry after each epoch, or else every `validate_every` steps. The run's
    last step always gets one.
    """

    epochs: int | None = None
    steps: int | None = None
    validate_every: int | None = None

    @classmethod
    def checked(cls, epochs: Any, steps: Any, validate_every: Any) -> Self:
        """The length for a user's arguments, where `epochs` is 1 unless it was given."""
        if validate_every is not None:
            validate_every = check_int(validate_every, "validate_every")
        epochs = check_int(epochs, "epochs", 0)
        if steps is None:
            return cls(epochs, None, validate_every)
        if epochs != 1:
            raise TypeError(
                f"fit got both epochs={epochs} and steps={steps}. Pass one: steps counts the whole "
                "run, and validate_every says how many steps lie between two validations."
            )
        return cls(None, check_int(steps, "steps", 0), validate_every)

    @property
    def total(self) -> int:
        return self.epochs or self.steps or 0

    @property
    def unit(self) -> str:
        return "epochs" if self.steps is None else "steps"

    @property
    def has_only_whole_epochs(self) -> bool:
        """Whether the history has exactly one entry for each epoch."""
        return self.steps is None and self.validate_every is None

    @property
    def most_entries(self) -> int:
        """How often validation may run. It is 2 for "more than once" if the data decides."""
        return self.total if self.has_only_whole_epochs else 2

    def has_entry_at(self, step: int) -> bool:
        if self.steps is not None and step >= self.steps:
            return True
        return self.validate_every is not None and step % self.validate_every == 0

    def has_entry_after_epoch(self, epochs_done: int) -> bool:
        return self.validate_every is None or epochs_done == self.epochs
