"""Telling the weights that a rule has just trained from any that a user has put in their place.

A rule such as `lookahead` has its result elsewhere than in the weights that it trains. That result
must not stand in for other weights, such as pruned ones or the best so far. So the optimizer keeps
a few numbers of each weight: its first elements and the sum of its magnitudes.
"""

import jax
import jax.numpy as jnp

from pytreenet.training.rules import Arrays

_ELEMENTS = 15


def marks_of(weights: Arrays) -> jax.Array:
    """A row for each weight."""
    rows = []
    for name in sorted(weights):
        magnitudes = jnp.abs(weights[name]).astype(jnp.float32).ravel()
        rows.append(jnp.append(jnp.resize(magnitudes, (_ELEMENTS,)), magnitudes.sum()))
    return jnp.stack(rows)


def are_as_marked(weights: Arrays, marks: jax.Array) -> jax.Array:
    """Marks of zero stand for any weights: there was no step yet, or an older file lacks them.

    We allow for rounding, because the compiler may compute a weight twice, in two ways.
    """
    return ~marks.any() | jnp.allclose(marks_of(weights), marks, rtol=1e-4, atol=1e-7)
