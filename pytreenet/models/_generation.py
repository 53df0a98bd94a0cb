"""Text generation as one compiled loop, whose state is a set of caches."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytreenet import nn
from pytreenet._base import is_traced
from pytreenet.extend import check_int, check_key, check_number, require_initialised
from pytreenet.models._prompts import pad_prompts

# This id fills a row whose prompt is empty, or whose logits hold NaN or have no finite maximum.
_FAILED_TOKEN = -1


class Cache(nn.Module):
    """Appends its input to the earlier inputs along `axis`, and returns them all.

    The first call returns only its input. Later calls return `capacity` entries, with zeros in the
    unused part. With a capacity of 4, the inputs `[1, 2]` and `[3]` give `[1, 2]` and
    `[1, 2, 3, 0]`.

    Call a cache through `step`, which returns the next cache. The first call fixes the stored
    shape, so XLA can update the cache in place in a loop. The caller must stay within `capacity`.
    """

    def __init__(self, capacity: int, axis: int) -> None:
        self.capacity, self.axis = capacity, axis
        self.length = nn.Buffer(np.zeros((), np.int32), persistent=False)
        self.past = nn.Buffer(None, persistent=False)

    def forward(self, new: jax.Array) -> jax.Array:
        start = self.length
        self.length = start + new.shape[self.axis]
        # The cache is stored without its leading axes of size 1. A matrix product reshapes those
        # axes away, and XLA would then repeat the update on a copy of the cache.
        unit_axes = [axis for axis, size in enumerate(new.shape[: self.axis]) if size == 1]
        part = lax.squeeze(new, unit_axes)
        if self.past is None:
            padding = [(0, 0)] * part.ndim
            padding[self.axis] = 0, self.capacity - part.shape[self.axis]
            self.past = jnp.pad(part, padding)
            return new
        self.past = lax.dynamic_update_slice_in_dim(self.past, part, start, self.axis % part.ndim)
        return lax.expand_dims(self.past, unit_axes)


def check_eos_token_id(tokens: Any, vocab_size: int) -> int | tuple[int, ...] | None:
    """The end token, or a tuple of several, or None if nothing ends a text."""
    if isinstance(tokens, list | tuple):
        return tuple(_check_end_token(token, vocab_size) for token in tokens) or None
    return None if tokens is None else _check_end_token(tokens, vocab_size)


def _check_end_token(token: Any, vocab_size: int) -> int:
    token_id = check_int(token, "eos_token_id", 0)
    if token_id >= vocab_size:
        raise ValueError(f"eos_token_id must be below vocab_size, {vocab_size}, not {token_id}.")
    return token_id


def generate(
    model: Any,
    add_caches: Callable[[Any, int], Any],
    input_ids: Any,
    attention_mask: Any,
    max_new_tokens: int,
    temperature: float | None,
    top_k: int | None,
    rng: Any,
) -> jax.Array:
    """Check the arguments of `GPT2.generate` and run the loop."""
    steps = check_int(max_new_tokens, "max_new_tokens")
    ids, real, longest = pad_prompts(input_ids, attention_mask, model.vocab_size, model.n_positions)
    if longest + steps > model.n_positions:
        room = model.n_positions - longest
        fix = f"Ask for at most {room}." if room > 0 else "Shorten the prompt."
        raise ValueError(
            f"A prompt of {longest} tokens and {steps} new ones exceed the context of "
            f"{model.n_positions}. {fix}"
        )
    if top_k is not None:
        top_k = min(check_int(top_k, "top_k"), model.vocab_size)
    if temperature is not None and math.isinf(check_number(temperature, "temperature", 0)):
        raise ValueError("temperature must be finite.")
    asks_for_sampling = temperature is not None or top_k is not None or rng is not None
    if temperature == 0 or not asks_for_sampling:
        key, top_k = None, None
    elif rng is None:
        raise ValueError("Sampling with temperature or top_k draws random numbers. Pass rng=key.")
    else:
        key = check_key(rng, "rng")
    require_initialised(model)

    end = check_eos_token_id(model.eos_token_id, model.vocab_size)
    is_batch = ids.ndim == 2
    width = ids.shape[-1]
    ids, real = ids.reshape(-1, width), real.reshape(-1, width)
    temperature = float(temperature or 1)  # Greedy decoding ignores the temperature.
    tokens = _generation_loop(model, ids, real, key, temperature, add_caches, steps, top_k, end)
    if not is_traced(tokens) and (np.asarray(tokens) == _FAILED_TOKEN).any():
        raise FloatingPointError(
            "The logits held NaN or no finite best, so no token follows. Check the weights."
        )
    return tokens if is_batch else tokens[0]  # type: ignore[no-any-return]


class _LoopState(NamedTuple):
    """What one step of generation passes to the next.

    `buffers` holds the model's caches. `tokens` is the result so far, `(batch, steps)`. For each
    row, `latest` is the newest token, and `done` is true once the row has ended or failed.
    """

    step: jax.Array
    buffers: dict[str, jax.Array]
    tokens: jax.Array
    latest: jax.Array
    done: jax.Array


@functools.partial(jax.jit, static_argnames=("add_caches", "steps", "top_k", "end"))
def _generation_loop(
    model: Any,
    ids: jax.Array,
    real: jax.Array,
    key: jax.Array | None,
    temperature: jax.Array,
    add_caches: Callable[[Any, int], Any],
    steps: int,
    top_k: int | None,
    end: int | tuple[int, ...] | None,
) -> jax.Array:
    """Run the prompts once to fill the caches, and then feed the model one token at a time.

    `real` is false at the padding of `ids`, and `end` has the end tokens. A `key` of None chooses
    greedily. Each token is written from its step to the end of its row, so the result is complete
    whenever the loop stops. With 4 steps and an end token of 9, a row could be `[5, 5, 5, 5]` after
    one step and `[5, 9, 9, 9]` after two, when that row is done.
    """

    def append_token(state: _LoopState, model: nn.Module, logits: jax.Array) -> _LoopState:
        step_key = None if key is None else jax.random.fold_in(key, state.step)
        chosen = _choose_tokens(logits[:, -1], step_key, temperature, top_k)
        latest = jnp.where(state.done, state.latest, chosen)
        done = latest == _FAILED_TOKEN
        if end is not None:
            done |= jnp.isin(latest, np.asarray(end))
        from_this_step = jnp.arange(steps)[None, :] >= state.step
        tokens = jnp.where(from_this_step, latest[:, None], state.tokens)
        return _LoopState(state.step + 1, dict(model.named_buffers()), tokens, latest, done)

    def advance(state: _LoopState) -> _LoopState:
        # Only the buffers go round the loop, so the weights are never copied.
        with_caches = model.with_arrays(state.buffers)
        stepped, logits = nn.Module.step(with_caches, state.latest[:, None])
        return append_token(state, stepped, logits)

    def unfinished(state: _LoopState) -> jax.Array:
        return (state.step < steps) & ~state.done.all()

    model = add_caches(model.eval(), ids.shape[1] + steps - 1)
    model, logits = nn.Module.step(model, ids, real)
    blank = jnp.full((len(ids), steps), _FAILED_TOKEN, jnp.int32)
    start = _LoopState(jnp.int32(0), {}, blank, blank[:, 0], done=~real.any(-1))
    return lax.while_loop(unfinished, advance, append_token(start, model, logits)).tokens


def _choose_tokens(
    logits: jax.Array, key: jax.Array | None, temperature: jax.Array, top_k: int | None
) -> jax.Array:
    """Pick a token for each row of logits: the likeliest, or with a `key` a random draw."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    best = logits.max(-1, keepdims=True)
    usable = jnp.isfinite(best[:, 0]) & ~jnp.isnan(logits).any(-1)
    if key is None:
        return jnp.where(usable, logits.argmax(-1), _FAILED_TOKEN).astype(jnp.int32)

    def draw(logits: jax.Array) -> jax.Array:
        # The best logit is subtracted first, so that a tiny temperature cannot overflow.
        return jax.random.categorical(
            key, jnp.where(logits < best, (logits - best) / temperature, 0)
        )

    if top_k is None:
        chosen = draw(logits)
    else:
        likeliest, tokens = lax.top_k(logits, top_k)
        chosen = jnp.take_along_axis(tokens, draw(likeliest)[:, None], -1)[:, 0]
    return jnp.where(usable, chosen, _FAILED_TOKEN).astype(jnp.int32)
