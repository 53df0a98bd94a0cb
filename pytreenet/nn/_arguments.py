"""Checks for the options of the image layers, norms and activations."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from pytreenet._base import warn_if_discarded

F = TypeVar("F", bound=Callable[..., Any])


def axis_index(dim: Any, argument: str = "dim") -> int:
    """An axis, counted from either end."""
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"{argument} must be an int, not {dim!r}. The last axis is -1.")
    return int(dim)


def axis_of(shape: Sequence[int], dim: Any, argument: str = "dim") -> int:
    """`dim` as a non-negative axis of an array of this shape."""
    axis = axis_index(dim, argument)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{argument}={dim} is out of range for an input of shape {tuple(shape)}.")
    return axis % len(shape)


def never_in_place(function: F) -> F:
    """Warn about `F.relu(x, inplace=True)` as a bare statement, which here would do nothing."""

    position = [*inspect.signature(function).parameters].index("inplace")

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if kwargs.get("inplace") or any(args[position : position + 1]):
            warn_if_discarded(function.__name__, "x", "F")
        return result

    return cast(F, run)
