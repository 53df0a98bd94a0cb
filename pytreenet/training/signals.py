"""The signal handlers of a run, which keep a signal from cutting a save short.

Each of ours stands in front of the program's own handler, and passes the signal on, at once or
after a hold. A signal that would kill the process raises `Terminated` instead, and kills it once
the run is saved.
"""

import ctypes
import dataclasses
import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import jax

# A scheduler sends SIGTERM some seconds before it kills a job, and a closed terminal sends SIGHUP.
ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(SystemExit):
    """Leaves the loop after a signal that is to kill the process."""


@dataclasses.dataclass(frozen=True)
class _Handler:
    signals: "Signals"
    usual: Any  # the program's own handler, or SIG_DFL

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.signals.receive(self, number, frame)


class Signals:
    """One run's handlers. While `holding` is set, the signals that they catch have to wait.

    `save_is_due` is set by each of `ENDING_SIGNALS`, because the run may go on after one: the
    program's handler may return, or its loader may swallow `Terminated`.
    """

    def __init__(self) -> None:
        self.holding = False
        self.save_is_due = False
        self._handlers: dict[int, _Handler] = {}
        self._held: dict[int, tuple[_Handler, FrameType | None]] = {}
        self._fatal: int | None = None
        self._is_over = False

    def catch(self, numbers: Iterable[int], fatal_too: bool = False) -> None:
        """Catch those that have a handler in Python and, with `fatal_too`, those that have none.

        Only the main thread can. With several processes we catch nothing, because a save may wait
        for ever on the others, and a signal must be able to end that wait.
        """
        if threading.current_thread() is not threading.main_thread() or jax.process_count() > 1:
            return
        for number in numbers:
            usual = signal.getsignal(number)
            if usual is not None and usual is self._handlers.get(number):
                continue
            if callable(usual) or (fatal_too and _has_no_handler(number)):
                self._handlers[number] = _Handler(self, usual)
                signal.signal(number, self._handlers[number])

    def hold_all(self) -> None:
        """Hold every signal whose handler might raise, such as PyTorch's for a worker's death."""
        self.holding = True
        self.catch(signal.valid_signals())

    def hold_during(self, action: Callable[[], None]) -> None:
        """If `action` raises, the run is ending, so the hold stays."""
        was_holding, self.holding = self.holding, True
        action()
        if not was_holding:
            self.holding = False
            self._pass_on_held()

    def receive(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        if number in ENDING_SIGNALS:
            self.save_is_due = True
        if callable(handler.usual):
            self._held[number] = handler, frame
        else:
            self._fatal = number
        if self._is_over:  # The program kept our handler, and has put it back after the run.
            self._die_if_due()
        if self._is_over or not self.holding:
            self._pass_on_held()

    def restore(self) -> None:
        """Give the program its handlers back, and let each held signal do what it would have."""
        # Ctrl-C comes last, so that it cannot keep a fatal signal from its effect.
        for number in sorted(self._handlers, key=lambda number: number == signal.SIGINT):
            self._die_if_due()
            if signal.getsignal(number) is self._handlers[number]:  # A callback may have set one.
                signal.signal(number, self._handlers[number].usual)
        self._is_over = True
        self._die_if_due()
        self._pass_on_held()

    def raise_if_terminated(self) -> None:
        """The error ends the program if the signal cannot, as in a container's first process."""
        if self._fatal is not None:
            raise Terminated(128 + self._fatal)

    def _pass_on_held(self) -> None:
        self.raise_if_terminated()
        while self._held:
            number, (handler, frame) = self._held.popitem()
            handler.usual(number, frame)

    def _die_if_due(self) -> None:
        if self._fatal is not None:
            signal.signal(self._fatal, signal.SIG_DFL)
            signal.raise_signal(self._fatal)


def _has_no_handler(number: int) -> bool:
    """`signal.getsignal` misses a handler that C code has set, such as `faulthandler`'s."""
    handler_in_c = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
    return handler_in_c(("PyOS_getsig", ctypes.pythonapi))(number) is None


def _restore_in_child() -> None:
    """A loader's forked worker has no run to save, and must still die when it is terminated."""
    for number in signal.valid_signals():
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.usual)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
