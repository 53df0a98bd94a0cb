"""The shapes that a lazy layer was built from, kept so that `load` can build it again."""

import dataclasses
import json
from typing import Any, Self

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import is_array


@dataclasses.dataclass(frozen=True)
class Example:
    """All examples are equal: the batch size that `init` saw is no part of a model's structure."""

    json: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, inputs: Any) -> Self:
        try:
            return cls(json.dumps(_encode(inputs)))
        except TypeError:  # an input that is not plain data; such a model is loaded after `init`
            return cls()

    def inputs(self) -> Any:
        return _decode(json.loads(self.json or "null"))


def _encode(value: Any) -> Any:
    if is_array(value):
        return {"shape": list(value.shape), "dtype": jnp.dtype(str(value.dtype)).name}
    if type(value) is tuple:
        return {"tuple": [_encode(item) for item in value]}
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is dict:
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError(type(value))


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return [_decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "shape" in data:
        return jax.ShapeDtypeStruct(data["shape"], jnp.dtype(data["dtype"]))
    return tuple(_decode(data["tuple"])) if "tuple" in data else dict(_decode(data["dict"]))
