"""Float32 copies of 16-bit weights, in which updates too small for those weights add up."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import warn_user
from pytreenet.kernels import updated
from pytreenet.training.rules import Arrays


def is_narrow(array: Any) -> bool:
    return getattr(array, "dtype", None) in (jnp.float16, jnp.bfloat16)


def copies_of(parameters: Arrays) -> Arrays:
    """A float32 copy of each 16-bit array."""
    return {name: each.astype(jnp.float32) for name, each in parameters.items() if is_narrow(each)}


def rounded_like(arrays: Arrays, parameters: Arrays) -> Arrays:
    """`arrays`, in which those of 16-bit parameters have their dtypes again."""
    narrow = {name: each.dtype for name, each in parameters.items() if is_narrow(each)}
    return arrays | {name: arrays[name].astype(dtype) for name, dtype in narrow.items()}


def precise(parameters: Arrays, masters: Arrays) -> Arrays:
    """The parameters in float32. A weight that the user has set since the last step counts."""

    def combine(weight: jax.Array, master: jax.Array) -> jax.Array:
        # We compare bits, because XLA may skip a rounding whose result is widened again.
        bits = [each.astype(weight.dtype).view(jnp.uint16) for each in (weight, master)]
        wide = weight.astype(jnp.float32)
        return wide + jax.lax.stop_gradient(jnp.where(bits[0] == bits[1], master - wide, 0))

    narrow = [name for name in masters if is_narrow(parameters[name])]
    return parameters | {name: combine(parameters[name], masters[name]) for name in narrow}


def update_widely(
    update: Callable[[Arrays, Any], tuple[Arrays, Any]],
    init: Callable[[Arrays], Any],
    parameters: Arrays,
    state: Any,
) -> tuple[Arrays, Any]:
    """`update(parameters, state)`, also for a state that an older file held in 16 bits.

    Such a state is widened to the dtypes that `init` gives, and keeps its own dtypes afterwards.
    """
    narrow = {path for path, each in jax.tree.leaves_with_path(state) if is_narrow(each)}
    if not narrow:
        return updated(update, parameters, state)

    def cast(tree: Any, like: Any) -> Any:
        dtypes = {path: each.dtype for path, each in jax.tree.leaves_with_path(like)}
        return jax.tree.map_with_path(
            lambda path, x: x.astype(dtypes.get(path, x.dtype)) if path in narrow else x, tree
        )

    parameters, after = updated(update, parameters, cast(state, jax.eval_shape(init, parameters)))
    return parameters, cast(after, state)


def warn_if_missing(parameters: Arrays, masters: Collection[str]) -> None:
    for name, parameter in parameters.items():
        if is_narrow(parameter) and name not in masters:
            warn_user(
                f"{name} is {parameter.dtype}, and this optimizer has no float32 copy of it, so "
                "small updates are rounded away. Make a new optimizer or trainer, or train "
                f"model.float().autocast(jnp.{parameter.dtype})."
            )
            return
