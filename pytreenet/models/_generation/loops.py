"""The compiled loops. Every length in them is an array, so that a new one compiles nothing.

The caches hold all of a text but its last token. Reading a prompt therefore needs no logits, and
the compiler drops the work for them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet import nn
from pytreenet.models._generation.caches import Stored, run_with_caches
from pytreenet.models._generation.sampling import Sampler

# This id ends a row if a cache did not take the last token exactly once.
MISCOUNTED_TOKEN = -2

# A prompt is read in pieces of one of these sizes. Each size is one compilation.
_PIECE_SIZES = 16, 64, 256

# One pass over the weights takes about as long as the arithmetic for so many tokens.
_TOKENS_FOR_A_PASS = 16

# A cache's capacity is a power of two, and at least this many tokens for the whole batch.
_FEWEST_TOKENS = 256


class Texts(NamedTuple):
    """A row's text is `tokens[row, : lengths[row]]`. It is `done` once it has ended or failed."""

    tokens: jax.Array
    lengths: jax.Array
    done: jax.Array


def capacity_for(tokens: int, batch: int, context: int) -> int:
    """The capacity for texts of so many `tokens`. Nearby lengths get the same."""
    wanted = max(tokens, _FEWEST_TOKENS // batch, _PIECE_SIZES[0])
    return min(1 << (wanted - 1).bit_length(), context)


def piece_size(tokens: int, batch: int, capacity: int) -> int:
    """The size that reads so many `tokens` of each row the fastest, with its padding."""

    def cost(size: int) -> int:
        return math.ceil(tokens / size) * (batch * size + _TOKENS_FOR_A_PASS)

    return min((min(size, capacity) for size in _PIECE_SIZES), key=cost)


@functools.cache
def compiled(in_place: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two loops. `in_place` has them overwrite the caches, which cannot work under `vmap`."""
    donated = ["caches"] if in_place else []
    return (
        jax.jit(_read_prompts, static_argnames="size", donate_argnames=donated),
        jax.jit(_add_tokens, donate_argnames=donated),
    )


def _read_prompts(
    model: nn.Module, caches: list[Stored], texts: Texts, cached: jax.Array, size: int
) -> list[Stored]:
    """Fill the caches, which have the first `cached` tokens of each row, `size` at a time."""
    capacity, wanted = texts.tokens.shape[1], texts.lengths - 1

    def read_piece(state: tuple[list[Stored], jax.Array]) -> tuple[list[Stored], jax.Array]:
        caches, cached = state
        first = jnp.minimum(cached, capacity - size)  # The last piece may repeat some tokens.
        ids = jnp.take_along_axis(texts.tokens, first[:, None] + jnp.arange(size)[None, :], 1)
        caches, _, _ = run_with_caches(model, caches, capacity, ids, first)
        return caches, jnp.minimum(first + size, wanted)

    return lax.while_loop(lambda state: (state[1] < wanted).any(), read_piece, (caches, cached))[0]


_State = tuple[list[Stored], Texts, jax.Array]


def _add_tokens(
    model: nn.Module,
    caches: list[Stored],
    texts: Texts,
    sampler: Sampler,
    end_tokens: jax.Array,
    first_step: int,
    last_step: int,
) -> tuple[list[Stored], Texts]:
    """For each step from the first to the last, add a token to every row that is not done."""
    capacity = texts.tokens.shape[1]

    def add_one(state: _State) -> _State:
        caches, (tokens, lengths, done), step = state
        latest = jnp.take_along_axis(tokens, lengths[:, None] - 1, 1)
        ids = jnp.where(done[:, None], 0, latest)  # A row that failed has no token to run.
        caches, logits, is_counted = run_with_caches(model, caches, capacity, ids, lengths - 1)
        chosen = sampler.choose(logits[:, 0], tokens, lengths, step)
        chosen = jnp.where(is_counted, chosen, MISCOUNTED_TOKEN)
        is_next = (jnp.arange(capacity)[None, :] == lengths[:, None]) & ~done[:, None]
        ends = (chosen < 0) | jnp.isin(chosen, end_tokens)
        texts = Texts(jnp.where(is_next, chosen[:, None], tokens), lengths + ~done, done | ends)
        return caches, texts, step + 1

    def is_unfinished(state: _State) -> jax.Array:
        _, texts, step = state
        return (step <= last_step) & ~texts.done.all()

    caches, texts, _ = lax.while_loop(
        is_unfinished, add_one, (caches, texts, jnp.int32(first_step))
    )
    return caches, texts
