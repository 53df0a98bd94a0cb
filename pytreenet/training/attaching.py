"""Putting a run's progress on any exception, so that the exception still pickles.

A process pool pickles the exception of a worker, attributes and all. But a trainer holds an optax
rule, which is made of local functions that `pickle` refuses. So the exception gets a
`__reduce_ex__` of its own, which pickles our attributes one by one and leaves out those that fail.

Pickles name `_rebuild`, `_Fragile` and `_unpickle`, so those keep their names.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pytreenet.training.history import History, NonFiniteError

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

_NOTE = "The trainer after step "


def attach_progress(error: BaseException, trainer: "Trainer", history: History) -> None:
    """Give the error `.trainer` and `.history`, so that the work so far is not lost.

    We write to the error's `__dict__`, because its class may refuse `setattr`, as a frozen
    dataclass does.
    """
    if vars(error).get("trainer") is trainer:
        return
    _set_attributes(error, {"trainer": trainer, "history": history})
    where = ".trainer"
    if hasattr(getattr(type(error), "trainer", None), "__set__"):  # A property hides ours.
        carrier = RuntimeError("This error holds the progress of fit.")
        _set_attributes(carrier, {"trainer": trainer, "history": history})
        carrier.__cause__, carrier.__context__ = error.__cause__, error.__context__
        BaseException.__setattr__(error, "__cause__", carrier)
        where = ".__cause__.trainer"
    # The error may have come through another call of `fit`, whose note is no longer true.
    notes = vars(error).get("__notes__", [])
    notes[:] = [note for note in notes if not str(note).startswith(_NOTE)]
    if history.step_losses and not isinstance(error, NonFiniteError):  # That says so itself.
        add_note(error, f"{_NOTE}{trainer.steps} is this error's {where}.")


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, for any class of error, and never the same note twice."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def _set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    vars(error).update(attributes, __reduce_ex__=functools.partial(_reduce, error))


def _reduce(error: BaseException, protocol: int) -> Any:
    """What the error's class would pickle, but with our attributes passed to `_rebuild`."""
    usual = type(error).__reduce_ex__(error, protocol)
    if isinstance(usual, str):
        return usual
    make, arguments, *rest = usual
    names = ["trainer", "history", *(["batch"] if isinstance(error, NonFiniteError) else [])]
    if rest and isinstance(rest[0], dict):
        ours = {*names, "__notes__", "__reduce_ex__"}
        rest[0] = {name: value for name, value in rest[0].items() if name not in ours} or None
    attributes = {name: _Fragile(vars(error)[name]) for name in names if name in vars(error)}
    return _rebuild, (make, arguments, attributes, vars(error).get("__notes__", [])), *rest


def _rebuild(
    make: Callable[..., BaseException],
    arguments: tuple[Any, ...],
    attributes: dict[str, "_Fragile"],
    notes: list[str],
) -> BaseException:
    error = make(*arguments)
    _set_attributes(error, {name: each.value for name, each in attributes.items()})
    if notes:
        vars(error)["__notes__"] = list(notes)
    for name, each in attributes.items():
        if each.failure:
            add_note(
                error,
                f"In this copy of the error .{name} is None, because it did not survive pickling "
                f"({each.failure}). Install cloudpickle, or give fit a checkpoint= to resume from.",
            )
    return error


@dataclasses.dataclass
class _Fragile:
    """A value that becomes None, with the reason, if it cannot be pickled or unpickled."""

    value: Any
    failure: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        failures = []
        for dumps in _picklers():
            try:
                return _unpickle, (dumps(self.value),)
            except Exception as error:
                failures.append(str(error) or type(error).__name__)
        return _Fragile, (None, failures[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Fragile":
        return _Fragile(copy.deepcopy(self.value, memo))


def _picklers() -> Iterator[Callable[[Any], bytes]]:
    """`pickle`, and then those that can store local functions. Ray has a cloudpickle of its own."""
    yield pickle.dumps
    with contextlib.suppress(ImportError):
        importlib.import_module("cloudpickle")
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2] in ("cloudpickle", "dill") and hasattr(module, "dumps"):
            yield module.dumps


def _unpickle(pickled: bytes) -> _Fragile:
    try:
        return _Fragile(pickle.loads(pickled))
    except Exception as error:  # This process may lack the model's class, or the mesh's devices.
        return _Fragile(None, str(error) or type(error).__name__)
