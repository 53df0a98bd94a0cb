"""Helpers for the options of layers: checking an axis, `inplace=`, and printing."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np

from pytreenet._base import describe, is_traced, warn_if_discarded
from pytreenet.extend import check_key

F = TypeVar("F", bound=Callable[..., Any])


def check_axis(dim: Any, argument: str = "dim") -> int:
    """Return `dim` as an int. A negative axis, which counts from the end, stays negative."""
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"{argument} must be an int, not {dim!r}. The last axis is -1.")
    return int(dim)


def resolve_axis(shape: Sequence[int], dim: Any, argument: str = "dim") -> int:
    """Return `dim` as a non-negative axis of an array of this shape."""
    axis = check_axis(dim, argument)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{argument}={dim} is out of range for an input of shape {tuple(shape)}.")
    return axis % len(shape)


def axes_to_reduce(shape: Sequence[int], dim: Any) -> tuple[int, ...]:
    """`dim` as the axes of a reduction. As in PyTorch, a scalar takes 0 or -1, and has none."""
    axis = resolve_axis(shape or (1,), dim)
    return (axis,) if shape else ()


def require_rng(rng: Any, what: str) -> jax.Array:
    """The key of a function that draws. `what` names the function in the error for no key."""
    if rng is None:
        raise ValueError(f"{what} needs rng=. In a module, pass rng=self.next_key().")
    return check_key(rng, "rng")


def changed_options(layer: Any, **defaults: Any) -> list[str]:
    """For `extra_repr`, "name=value" for each of the layer's options that is not at its default."""
    shown = []
    for name, default in defaults.items():
        value = getattr(layer, name)
        if isinstance(value, jax.Array):  # The number differs among the models of a stack.
            shown.append(f"{name}={_numbers_text(value)}")
        elif value != default:
            shown.append(f"{name}={value}")
    return shown


def _numbers_text(values: jax.Array) -> str:
    if is_traced(values) or not values.is_fully_addressable:
        return describe(values)
    formatter: Any = {"float_kind": "{:.6g}".format}
    text = np.array2string(np.asarray(values), separator=", ", threshold=32, formatter=formatter)
    return " ".join(text.split())


def warns_about_inplace(function: F) -> F:
    """Warn about `F.relu(x, inplace=True)` as a bare statement, which here would do nothing."""
    position = list(inspect.signature(function).parameters).index("inplace")

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        inplace = args[position] if len(args) > position else kwargs.get("inplace")
        if inplace:
            warn_if_discarded(function.__name__, "x", "F")
        return result

    return cast(F, run)
