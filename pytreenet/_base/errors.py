"""What messages share: names for paths, spelling hints, and warnings that point at users' code."""

import difflib
import dis
import os
import sys
import warnings
from collections.abc import Hashable, Iterable
from types import FrameType

# The way from a model to a field, such as ("blocks", "0", "weight").
KeyPath = tuple[Hashable, ...]

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class DiscardedResultWarning(UserWarning):
    """A method that returns the next model was used as a bare statement, so it did nothing."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def printable(text: object) -> str:
    """The text with each control character spelt out as `repr` does, so no terminal obeys it.

    Names and paths may come from a stranger's file. Text that is printable already stays as it is.
    """
    text = str(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def printable_lines(text: object) -> str:
    """`printable`, for a text whose line breaks are meant."""
    return "\n".join(map(printable, str(text).split("\n")))


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message: the closest known name, or else the first few."""
    names = [each for each in known if each]
    if close := difflib.get_close_matches(name, names, n=1):
        return f" Did you mean {close[0]!r}?"
    if not names:
        return ""
    return f" It has: {printable(', '.join(names[:8]))}{', ...' if len(names) > 8 else '.'}"


def warn_user(message: str) -> None:
    """Give a warning that points at the line of the user's code that called the library.

    The message is one line, so any control character in it is a name's, and is shown as text.
    """
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), stacklevel=level)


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
    # An instruction takes two bytes, of which the first is the operation. CACHE entries are filler.
    operations, position = frame.f_code.co_code[::2], frame.f_lasti // 2
    filler = bytes([dis.opmap["CACHE"]])
    so_far = operations[: position + 1].rstrip(filler)
    to_come = operations[position + 1 :].lstrip(filler)
    if not so_far or not to_come:
        return False
    return dis.opname[so_far[-1]].startswith("CALL") and dis.opname[to_come[0]] == "POP_TOP"
