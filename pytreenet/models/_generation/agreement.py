"""Comparing what a user's model gives with its caches and without them."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet import nn
from pytreenet._base import gathered, is_traced
from pytreenet.models._generation.caches import Stored, empty_caches, run_with_caches

# Few models have an axis of these sizes, along which the positions could broadcast by mistake.
_ROWS = 3
_PIECE = 5

# In float32, rounding alone moves the logits by far less than this share of their range.
_TOLERANCE = 3e-4
_TOLERANCE_IN_16_BITS = 0.1

_passed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def has_only_our_layers(model: nn.Module) -> bool:
    return all(type(each).__module__.startswith("pytreenet.") for each in model.modules())


def require_agreement(model: nn.Module, context: int) -> Any:
    """Raise if the caches change the logits. A traced verdict cannot raise, and is returned."""
    is_our_architecture = type(model).__module__.startswith("pytreenet.models.")
    piece = min(_PIECE, (context - 1) // 2)
    if not piece or model in _passed or (is_our_architecture and has_only_our_layers(model)):
        return True
    with jax.default_matmul_precision("highest"):
        agrees = _agrees(model, piece)
    if is_traced(agrees):
        return agrees
    if not agrees:
        raise ValueError(
            f"{type(model).__name__} gives other logits from its caches than for the whole text, "
            "so the generated text would not be its own. Take every position from a cache's "
            "positions(), which here are (batch, time), and mix tokens only by calling an "
            "nn.KVCache, one for each attention call. If the difference is meant, pass check=False."
        )
    _passed.add(model)
    return True


@functools.partial(jax.jit, static_argnames="piece")
def _agrees(model: nn.Module, piece: int) -> jax.Array:
    """Read a piece, then another from a different place in each row, and then one more token."""
    model, capacity = model.float().autocast(None).eval(), 2 * piece + 1
    # Any vocabulary has the tokens 0 and 1, and the key only fixes a mixture of them.
    ids = jax.random.randint(jax.random.key(0), (_ROWS, capacity), 0, 2, jnp.int32)
    rows = jnp.arange(_ROWS, dtype=jnp.int32)
    second = jnp.maximum(piece - rows, 0)
    last = second + piece

    def read(caches: list[Stored], first: jax.Array) -> tuple[list[Stored], None]:
        tokens = jnp.take_along_axis(ids, first[:, None] + jnp.arange(piece)[None, :], 1)
        return run_with_caches(model, caches, capacity, tokens, first)[0], None

    caches, _ = lax.scan(read, empty_caches(model, _ROWS, capacity), jnp.stack([0 * rows, second]))
    _, from_caches, _ = run_with_caches(model, caches, capacity, ids[rows, last][:, None], last)
    _, whole = nn.Module.step(model, ids)

    # A model may still narrow its values itself, and may rule a token out with a logit of -inf.
    is_narrow = any(x.dtype.itemsize == 2 for x in jax.tree.leaves((model, caches, whole)))
    expected, found = (
        jnp.nan_to_num(gathered(x).astype(jnp.float32), neginf=0) for x in (whole, from_caches)
    )
    expected, found = expected[rows, last], found[:, 0]
    tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
    return jnp.abs(found - expected).max() <= tolerance * jnp.ptp(expected)
