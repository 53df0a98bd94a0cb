"""The state of callbacks and metrics, as a run's file holds it: JSON, and arrays beside it.

`{"best": np.zeros(3), "seen": (1, 2)}` becomes the JSON below, and a list of one array.

    {"dict": [["best", {"numpy": 0}], ["seen", {"tuple": [1, 2]}]]}
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def copied(state: Any) -> Any:
    """A copy that later changes do not reach. It raises TypeError if a file cannot hold `state`."""
    arrays: list[Any] = []
    return decoded(encoded(state, arrays), arrays.__getitem__)


def encoded(state: Any, arrays: list[Any]) -> Any:
    """`state` as JSON. Its arrays are appended to `arrays`, and the JSON has their positions."""
    if isinstance(state, jax.Array):
        arrays.append(state)
        return {"jax": len(arrays) - 1}
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biuf":
        if isinstance(state, np.generic):
            return {"scalar": [state.dtype.name, state.item()]}
        arrays.append(state.copy())
        return {"numpy": len(arrays) - 1}
    if state is None or type(state) in (bool, int, float, str):
        return state
    if type(state) is dict:
        return {"dict": [[encoded(part, arrays) for part in item] for item in state.items()]}
    if type(state) in _SEQUENCES.values():
        return {type(state).__name__: [encoded(item, arrays) for item in state]}
    raise TypeError(f"a file cannot hold a {type(state).__name__}")


def decoded(stored: Any, read_array: Callable[[int], Any]) -> Any:
    """The reverse of `encoded`."""
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "jax":
        array = read_array(content)
        return array if isinstance(array, jax.Array) else jnp.asarray(array)
    if kind == "numpy":
        return np.array(read_array(content))
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    if kind == "dict":
        return {decoded(key, read_array): decoded(value, read_array) for key, value in content}
    return _SEQUENCES[kind](decoded(item, read_array) for item in content)
