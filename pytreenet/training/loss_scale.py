"""Dynamic loss scaling, which keeps small gradients from rounding to zero in float16."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet.core import Module, settings_of, walk_nodes

_LARGEST_FIRST_SCALE, _LARGEST_SCALE = 2.0**16, 2.0**24
_HEADROOM = 4.0  # The first scale is this many times smaller than one that does not overflow.
_STEPS_BEFORE_DOUBLING = 2000


class LossScale(NamedTuple):
    """Files name these fields, and pickles name the class."""

    scale: jax.Array  # a power of two, or 0 until the first step has chosen one
    good_steps: jax.Array  # the steps since the scale last changed
    skipped_steps: jax.Array


def computes_in_float16(model: Module) -> bool:
    autocasts = [settings_of(node).autocast for _, node in walk_nodes(model)]
    dtypes = [parameter.dtype for parameter in model.trainable_parameters().values()]
    return any(dtype == jnp.float16 for dtype in [*autocasts, *dtypes])


def unchosen_scale(shape: tuple[int, ...]) -> LossScale:
    return LossScale(*(jnp.zeros(shape, dtype) for dtype in (jnp.float32, jnp.int32, jnp.int32)))


def all_finite(grads: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(grad).all() for grad in jax.tree.leaves(grads)]).all()


def current_scale(state: LossScale, gradients_at: Callable[[jax.Array], Any]) -> jax.Array:
    """The scale for this step. The first step tries ever smaller ones, and so is never skipped."""

    def try_smaller(search: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scale = search[0] / _HEADROOM
        return scale, all_finite(gradients_at(scale * _HEADROOM)) | (scale <= 1)

    is_chosen = state.scale > 0
    start = jnp.where(is_chosen, state.scale, _LARGEST_FIRST_SCALE * _HEADROOM)
    scale, _ = jax.lax.while_loop(lambda search: ~search[1], try_smaller, (start, is_chosen))
    return jax.lax.stop_gradient(scale)


def after_step(state: LossScale, scale: jax.Array, grads: Any) -> tuple[LossScale, jax.Array]:
    """The next state, and whether to skip the step that gave `grads` at `scale`.

    At a scale of 1 the scale is not to blame. That step is taken, and `fit` then reports it.
    """
    skips = ~all_finite(grads) & (scale > 1)
    good_steps = jnp.where(skips, 0, state.good_steps + 1)
    doubles = good_steps >= _STEPS_BEFORE_DOUBLING
    scale = jnp.where(skips, scale / 2, jnp.where(doubles, scale * 2, scale))
    after = LossScale(
        scale=jnp.minimum(scale, _LARGEST_SCALE),
        good_steps=jnp.where(doubles, 0, good_steps),
        skipped_steps=state.skipped_steps + skips,
    )
    return after, skips
