"""What the core's messages share: names for paths, spelling hints, and the discard warning."""

import difflib
import dis
import sys
import warnings
from collections.abc import Hashable, Iterable
from types import FrameType

Path = tuple[Hashable, ...]


class DiscardedResultWarning(UserWarning):
    """A method that returns the next model was used as a bare statement, so it did nothing."""


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message: the closest known name, or else the first few."""
    names = [each for each in known if each]
    if close := difflib.get_close_matches(name, names, n=1):
        return f" Did you mean {close[0]!r}?"
    if not names:
        return ""
    return f" It has: {', '.join(names[:8])}{', ...' if len(names) > 8 else '.'}"


def not_stateful(name: str, what: str) -> RuntimeError:
    return RuntimeError(
        f"{name} writes {what} outside a stateful call. "
        "Use model, y = model.step(x), or model.eval() for inference. A module that forward "
        "constructs is outside the step too: make it a field."
    )


def uninitialised(name: str, lazy: bool = False) -> RuntimeError:
    cause, inputs = ("built", ", example_input") if lazy else ("drawn", "")
    return RuntimeError(f"{name} has not been {cause} yet. Use model = model.init(key{inputs}).")


def warn_if_discarded(method: str, result: str = "model", receiver: str = "model") -> None:
    """Warn if the caller of the function that calls this one throws its result away."""
    if _pops_result(sys._getframe(1).f_back):
        warnings.warn(
            f"{method}() returns a new object and leaves this one as it is, so this statement "
            f"does nothing. Keep the result: {result} = {receiver}.{method}(...).",
            DiscardedResultWarning,
            stacklevel=3,
        )


def is_discarded() -> bool:
    """Whether the caller of the function that calls this one throws its result away."""
    return _pops_result(sys._getframe(1).f_back)


def _pops_result(frame: FrameType | None) -> bool:
    """Whether the frame is in a call whose next instruction is POP_TOP. False when unsure."""
    if frame is None or sys.implementation.name != "cpython" or frame.f_lasti < 0:
        return False
    operations, at = frame.f_code.co_code[::2], frame.f_lasti // 2
    cache = bytes([dis.opmap["CACHE"]])
    current, following = operations[: at + 1].rstrip(cache), operations[at + 1 :].lstrip(cache)
    if not current or not following:
        return False
    return dis.opname[current[-1]].startswith("CALL") and dis.opname[following[0]] == "POP_TOP"
