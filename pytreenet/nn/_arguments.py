"""Checks for the options of the image layers, norms and activations."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from pytreenet.core.arrays import describe
from pytreenet.core.errors import warn_if_discarded
from pytreenet.nn._inputs import count

F = TypeVar("F", bound=Callable[..., Any])


def each_axis(value: Any, rank: int, argument: str) -> tuple[Any, ...]:
    """One value for each of `rank` axes, given one for all or one for each."""
    values = tuple(value) if isinstance(value, list | tuple) or np.ndim(value) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{argument} must be one number or a tuple of {rank}, not {value!r}.")
    return values if len(values) == rank else values * rank


def sizes(value: Any, rank: int, argument: str, least: int = 1) -> tuple[int, ...]:
    """`each_axis`, for integers of at least `least`."""
    return tuple(count(size, argument, least) for size in each_axis(value, rank, argument))


def number(value: Any, argument: str, least: float = -math.inf, most: float = math.inf) -> float:
    """A Python number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a Python number, not {describe(value)}.")
    if not least <= float(value) <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{argument} must be {limits}, not {value}.")
    return float(value)


def flag(value: Any, argument: str) -> bool:
    """True or False. Anything else is usually another argument in the wrong position."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{argument} must be True or False, not {describe(value)}.")
    return bool(value)


def one_of(value: Any, options: Sequence[str], argument: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{argument} must be one of {tuple(options)}, not {value!r}.")
    return value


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
