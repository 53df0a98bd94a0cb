"""A model's parameters as one vector, and back."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import describe, gathered, warn_if_discarded
from pytreenet.extend import Module, as_array, require_initialised

M = TypeVar("M", bound=Module)


def parameters_to_vector(parameters: Module | Iterable[Any]) -> jax.Array:
    """The arrays of a list, a dict or a model's `parameters()`, flattened and joined in order.

    Frozen parameters are included, and a tied one comes once.

    >>> nn.utils.parameters_to_vector(nn.Linear(3, 2).init(0)).shape
    (8,)
    """
    if isinstance(parameters, Module):
        require_initialised(parameters)
        parameters = parameters.parameters()
    if isinstance(parameters, Mapping):
        parameters = parameters.values()
    flat = [gathered(as_array(array, "A parameter")).ravel() for array in parameters]
    return jnp.concatenate(flat) if flat else jnp.zeros(0)


def vector_to_parameters(vec: Any, model: M) -> M:
    """Returns the model with its parameters cut from `vec`. It undoes `parameters_to_vector`.

    >>> nn.utils.vector_to_parameters(jnp.arange(8.0), nn.Linear(3, 2)).bias.tolist()
    [6.0, 7.0]
    """
    warn_if_discarded("vector_to_parameters", "model", "nn.utils")
    if not isinstance(model, Module):
        raise TypeError(
            f"Expected a model, not {describe(model)}. Use model = vector_to_parameters(v, model)."
        )
    vector, old = gathered(as_array(vec, "The vector")), dict(model.named_parameters())
    size = sum(array.size for array in old.values())
    if vector.shape != (size,):
        raise ValueError(f"Expected a vector of the model's {size} parameters, got {vector.shape}.")
    new, start = {}, 0
    for name, array in old.items():
        new[name] = vector[start : start + array.size].reshape(array.shape).astype(array.dtype)
        start += array.size
    return model.with_arrays(new)
