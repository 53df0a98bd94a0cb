"""Finding and pairing the arrays in two values, and measuring how they differ."""

import dataclasses
import math
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_array

# A number of this size stands for minus infinity in an attention mask. It must not set the scale.
_MASKED = 1e9


def items_of(value: Any) -> Mapping[Any, Any] | list[Any] | None:
    """The items of a container, by name if they have names. Anything else gives None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def _has_numbers(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUT"
    return is_array(value)


def only_arrays(
    value: Any, convert: Callable[[Any], Any] = lambda array: array, takes_floats: bool = False
) -> Any:
    """The value as plain dicts and lists of converted arrays, with None for all else.

    With `takes_floats`, a Python float such as `loss.item()` counts as an array.
    """
    if takes_floats and isinstance(value, float):
        return np.asarray(value)
    items = items_of(value)
    if items is None:
        return convert(value) if _has_numbers(value) else None
    if isinstance(items, list):
        return [only_arrays(item, convert, takes_floats) for item in items]
    return {key: only_arrays(item, convert, takes_floats) for key, item in items.items()}


def arrays_in(tree: Any) -> list[Any]:
    """The arrays in a result of `only_arrays`, in order."""
    if not isinstance(tree, dict | list):
        return [] if tree is None else [tree]
    return [array for item in _as_list(tree) for array in arrays_in(item)]


def _as_list(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return list(tree.values())
    return tree if isinstance(tree, list) else [tree]


def pairs_of(ours: Any, theirs: Any) -> Iterator[tuple[Any, Any]]:
    """The arrays that stand for each other in two results of `only_arrays`.

    Items pair by name where both sides have names in common, and otherwise by position. A port
    often returns less than its original, such as the logits alone. Then each item of the shorter
    side pairs with the next item of the longer one that has its shapes.
    """
    if ours is None or theirs is None:
        return
    if not isinstance(ours, dict | list) and not isinstance(theirs, dict | list):
        yield ours, theirs
    elif isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() & theirs.keys():
        for key in ours:
            yield from pairs_of(ours[key], theirs.get(key))
    else:
        for our_item, their_item in _lined_up(_as_list(ours), _as_list(theirs)):
            yield from pairs_of(our_item, their_item)


def _lined_up(ours: list[Any], theirs: list[Any]) -> list[tuple[Any, Any]]:
    ours, theirs = ([item for item in side if arrays_in(item)] for side in (ours, theirs))
    if len(ours) > len(theirs):
        return [(our_item, their_item) for their_item, our_item in _lined_up(theirs, ours)]
    pairs, position = [], 0
    for index, item in enumerate(ours):
        last = len(theirs) - (len(ours) - index)  # This leaves a partner for each later item.
        alike = (at for at in range(position, last + 1) if _shapes(theirs[at]) == _shapes(item))
        position = next(alike, position) + 1
        pairs.append((item, theirs[position - 1]))
    return pairs


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays_in(tree)]


def broadcast(ours: Any, theirs: np.ndarray) -> tuple[Any, np.ndarray]:
    """The pair, where one side has the same row for each example and the other has it just once."""
    is_batch = ours.ndim == theirs.ndim > 1 and ours.shape[1:] == theirs.shape[1:]
    if is_batch and 1 in (len(ours), len(theirs)):
        ours, theirs = np.broadcast_arrays(ours, theirs)
    return ours, theirs


class Difference(NamedTuple):
    size: float  # This is infinite where the arrays differ in a way that no number tells.
    note: str = ""


def difference(ours: Any, theirs: np.ndarray) -> Difference:
    """The largest `|ours - theirs| / (|theirs| + rms(theirs))` among the elements.

    Each element counts relative to its own size, but one near zero counts relative to the typical
    size, since that is what its rounding error depends on.
    """
    ours = np.asarray(ours)
    if ours.shape != theirs.shape:
        return Difference(math.inf, f"shape {ours.shape} here and {theirs.shape} in PyTorch")
    if not any(jnp.issubdtype(array.dtype, jnp.inexact) for array in (ours, theirs)):
        count = np.count_nonzero(ours != theirs)
        return Difference(math.inf, f"{count} of {ours.size} differ") if count else Difference(0.0)
    wide = complex if np.iscomplexobj(ours) or np.iscomplexobj(theirs) else float
    ours, theirs = ours.astype(wide).ravel(), theirs.astype(wide).ravel()
    note = ""
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not finite.all():
        our_nan, their_nan = np.isnan(ours), np.isnan(theirs)
        if (our_nan != their_nan).any():
            side = "here" if (our_nan & ~their_nan).any() else "in PyTorch"
            return Difference(math.inf, f"NaN only {side}")
        if (ours != theirs)[~finite & ~our_nan].any():
            return Difference(math.inf, "infinite on one side")
        note = "NaN on both sides" if our_nan.any() else ""
        ours, theirs = ours[finite], theirs[finite]
    errors, sizes = np.abs(ours - theirs), np.abs(theirs)
    if not errors.any():
        return Difference(0.0, note)
    unmasked = sizes[sizes < _MASKED]
    typical = math.sqrt(np.square(unmasked).mean()) if unmasked.any() else 1.0
    return Difference(float((errors / (sizes + typical)).max()), note)


def rounding_of(array: Any) -> float:
    """The gap between 1 and the next number of the array's dtype."""
    return float(jnp.finfo(array.dtype).eps) if jnp.issubdtype(array.dtype, jnp.inexact) else 0.0


def input_difference(ours: list[Any], theirs: list[np.ndarray]) -> float | None:
    """How far two layers' inputs differ, or None if the arguments cannot be paired.

    A port may pass its arguments in another way, or pass others. So unless the two lists have the
    same shapes, each of our floating arrays is held against the nearest one of its shape.
    """
    if not ours or not theirs:
        return None
    if _shapes(ours) == _shapes(theirs):
        return max(difference(*pair).size for pair in zip(ours, theirs, strict=True))
    nearest = []
    for array in filter(rounding_of, ours):
        alike = [each for each in theirs if each.shape == array.shape]
        if alike:
            nearest.append(min(difference(array, each).size for each in alike))
    if not nearest and len(ours) == len(theirs):
        return math.inf
    return max(nearest, default=None)
