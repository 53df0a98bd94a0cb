"""How a run ends, whatever ends it and whatever else goes wrong meanwhile.

Say that Ctrl-C comes, then a second Ctrl-C, and the disk is full. The second one is held. The
queued steps are accepted, the save fails, the listeners are closed all the same, and `fit` raises
the save's `OSError` with the trainer on it.
"""

import collections
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from pytreenet.training.attaching import add_note, attach_progress
from pytreenet.training.history import History, NonFiniteError

if TYPE_CHECKING:
    from pytreenet.training.loop import Listener, Run
    from pytreenet.training.trainer import Trainer

_TRIES = 3  # A task that raises may only have been interrupted, so it is tried again.


class Ending:
    """The tasks that end a run, and the errors that came before and during them."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._errors: list[BaseException] = []
        self._tasks: collections.deque[Callable[[], object]] = collections.deque()

    def train(self) -> tuple["Trainer", History]:
        """Run the loop, and then the tasks. Return the progress, or raise an error that has it."""
        run = self._run
        self._tasks += [
            run.signals.hold_all,
            run.accept_queued_steps,
            run.undo_unfinished_change,
            *(functools.partial(self._announce, listener) for listener in run.job.listeners),
            *(listener.close for listener in run.job.listeners),
            run.signals.raise_if_terminated,
            self._explain,
            run.signals.restore,
        ]
        try:
            try:
                run.train_epochs()
            except BaseException as error:
                # Python runs a signal's handler at a call, so this line must come before any.
                run.signals.holding = True
                self._record(error)
            self._do_tasks()
        except BaseException as error:  # This one came between two tasks.
            self._record(error)
            self._do_tasks()
        if (worst := self._explain()) is not None:
            raise worst
        return run.progress()

    def _do_tasks(self) -> None:
        while self._tasks:
            for tries in range(1, _TRIES + 1):
                try:
                    self._tasks[0]()
                    break
                except BaseException as error:
                    self._record(error, is_given_up=tries == _TRIES)
            self._tasks.popleft()

    def _record(self, error: BaseException, is_given_up: bool = False) -> None:
        """Ctrl-C is no error, unless it has kept a task from being done."""
        if _is_ctrl_c(error):
            self._run.history.interrupted = True
        if is_given_up or not _is_ctrl_c(error):
            self._errors.append(error)

    def _announce(self, listener: "Listener") -> None:
        if self._errors:
            listener.on_error(self._run, self._errors)
        elif self._run.history.interrupted:
            listener.on_interrupt(self._run)

    def _explain(self) -> BaseException | None:
        """The error to raise, if any, with the progress and a note for each other error."""
        if not self._errors:
            return None
        worst = min(self._errors, key=_rank)
        attach_progress(worst, *self._run.progress())
        others, self._errors = self._errors, [worst]
        for text in dict.fromkeys(map(_summary, others)):
            if text != _summary(worst):
                note = f"As fit ended, there was also this error. {text}"
                add_note(worst, note)
                if isinstance(worst, SystemExit):  # Python prints no notes for that.
                    print(note, file=sys.stderr, flush=True)
        return worst


def _rank(error: BaseException) -> int:
    """An exit must end the program, and a NaN in a queued step came before any other error."""
    if isinstance(error, SystemExit):
        return 0
    return 1 if isinstance(error, NonFiniteError) else 2


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _is_ctrl_c(error: BaseException | None) -> bool:
    """JAX wraps an interrupt that lands in one of its callbacks in an error of its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False
