"""Comparing what a user's model gives with its caches and without them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet import nn
from pytreenet._base import warn_user
from pytreenet.models._generation.caches import Stored, empty_caches, run_with_caches

_TOKENS = 4

# Rounding alone moves the logits by far less than this share of their range.
_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 0.1


def warn_if_caches_change_the_logits(model: nn.Module, context: int) -> None:
    """Run a few tokens together, and then one by one. An architecture must pass once."""
    checked = _verdict_on(jax.tree.structure(model))
    if checked or type(model).forward.__module__.startswith("pytreenet.models."):
        return
    with jax.default_matmul_precision("highest"):
        disagrees = _disagrees(model, min(_TOKENS, context))
    if isinstance(disagrees, jax.core.Tracer):
        return
    if not disagrees:
        checked.append(True)
        return
    warn_user(
        f"{type(model).__name__} gives other logits one token at a time than for the whole text, so "
        "the generated text is not the model's. Take every position from an nn.KVCache's "
        "positions(), and mix tokens only by calling a cache."
    )


@functools.lru_cache(16)
def _verdict_on(structure: Any) -> list[bool]:
    """A list that stays empty until a model of this structure has passed."""
    return []


@functools.partial(jax.jit, static_argnames="count")
def _disagrees(model: nn.Module, count: int) -> jax.Array:
    ids = jnp.arange(count, dtype=jnp.int32) % 2  # Any vocabulary has the tokens 0 and 1.
    _, together = nn.Module.step(model.eval(), ids[None])

    def run_one(caches: list[Stored], position: jax.Array) -> tuple[list[Stored], jax.Array]:
        token = ids[position].reshape(1, 1)
        caches, logits, _ = run_with_caches(model, caches, count, token, position[None])
        return caches, logits

    empty = empty_caches(model, 1, count)
    _, one_by_one = lax.scan(run_one, empty, jnp.arange(count, dtype=jnp.int32))
    is_narrow = any(x.dtype.itemsize == 2 for x in jax.tree.leaves((model, empty, together)))
    tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
    # A model may rule a token out with a logit of -inf.
    expected, found = (
        jnp.nan_to_num(x.astype(jnp.float32), neginf=0) for x in (together[0], one_by_one[:, 0, 0])
    )
    return jnp.abs(found - expected).max() > tolerance * jnp.ptp(expected)
