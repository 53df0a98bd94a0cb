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
from pytreenet.models._prompts import batch_of

# What fills a row once its logits hold NaN or give no token a chance, or if its prompt is empty.
_FAILED = -1


class Cache(nn.Module):
    """Appends its input to the earlier ones along `axis`, and gives them all, followed by zeros.

    Like any state it is written through `step`, which gives the next cache. Its size is fixed by
    the first call, so XLA updates it in place in a loop. The caller keeps within `capacity`.
    """

    def __init__(self, capacity: int, axis: int) -> None:
        self.capacity, self.axis = capacity, axis
        self.length = nn.Buffer(np.zeros((), np.int32), persistent=False)
        self.past = nn.Buffer(None, persistent=False)

    def forward(self, new: jax.Array) -> jax.Array:
        start, self.length = self.length, self.length + new.shape[self.axis]
        # A product drops batch axes of size 1, and for a reader that reshapes, XLA would repeat
        # the update on a copy. So the cache is stored without them.
        ones = [axis for axis, size in enumerate(new.shape[: self.axis]) if size == 1]
        part = lax.squeeze(new, ones)
        if self.past is None:
            padding = [(0, 0)] * part.ndim
            padding[self.axis] = 0, self.capacity - part.shape[self.axis]
            self.past = jnp.pad(part, padding)
            return new
        self.past = lax.dynamic_update_slice_in_dim(self.past, part, start, self.axis % part.ndim)
        return lax.expand_dims(self.past, ones)


def end_token(token: Any, vocab_size: int) -> int | None:
    if token is not None and (token := check_int(token, "eos_token_id", 0)) >= vocab_size:
        raise ValueError(f"eos_token_id must be below vocab_size, {vocab_size}, not {token}.")
    return token  # type: ignore[no-any-return]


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
    ids, real, longest = batch_of(input_ids, attention_mask, model.vocab_size, model.n_positions)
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
    if temperature == 0 or (temperature is None and top_k is None and rng is None):
        key, top_k = None, None
    elif rng is None:
        raise ValueError("Sampling with temperature or top_k draws random numbers. Pass rng=key.")
    else:
        key = check_key(rng, "rng")
    require_initialised(model)

    end = end_token(model.eos_token_id, model.vocab_size)
    prompts = (x.reshape(-1, x.shape[-1]) for x in (ids, real))
    tokens = _loop(model, *prompts, key, float(temperature or 1), add_caches, steps, top_k, end)
    if not is_traced(tokens) and (np.asarray(tokens) == _FAILED).any():
        raise FloatingPointError(
            "The logits held NaN or no finite best, so no token follows. Check the weights."
        )
    return tokens if ids.ndim == 2 else tokens[0]  # type: ignore[no-any-return]


class _State(NamedTuple):
    step: jax.Array
    buffers: dict[str, jax.Array]
    tokens: jax.Array
    latest: jax.Array
    done: jax.Array


@functools.partial(jax.jit, static_argnames=("add_caches", "steps", "top_k", "end"))
def _loop(
    model: Any,
    ids: jax.Array,
    real: jax.Array,
    key: jax.Array | None,
    temperature: jax.Array,
    add_caches: Callable[[Any, int], Any],
    steps: int,
    top_k: int | None,
    end: int | None,
) -> jax.Array:
    def emit(state: _State, model: nn.Module, logits: jax.Array) -> _State:
        step_key = None if key is None else jax.random.fold_in(key, state.step)
        chosen = _choose(logits[:, -1], step_key, temperature, top_k)
        latest = jnp.where(state.done, state.latest, chosen)
        done = (latest == _FAILED) if end is None else (latest == _FAILED) | (latest == end)
        # Written to the end of the row, which is then complete whenever the loop stops.
        tokens = jnp.where(jnp.arange(steps)[None, :] >= state.step, latest[:, None], state.tokens)
        return _State(state.step + 1, dict(model.named_buffers()), tokens, latest, done)

    def advance(state: _State) -> _State:
        # Only the buffers go round the loop, so the weights are never copied.
        return emit(state, *nn.Module.step(model.with_arrays(state.buffers), state.latest[:, None]))

    def unfinished(state: _State) -> jax.Array:
        return (state.step < steps) & ~state.done.all()

    model = add_caches(model.eval(), ids.shape[1] + steps - 1)
    model, logits = nn.Module.step(model, ids, real)
    blank = jnp.full((len(ids), steps), _FAILED, jnp.int32)
    start = _State(jnp.int32(0), {}, blank, blank[:, 0], done=~real.any(-1))
    return lax.while_loop(unfinished, advance, emit(start, model, logits)).tokens


def _choose(
    logits: jax.Array, key: jax.Array | None, temperature: jax.Array, top_k: int | None
) -> jax.Array:
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    best = logits.max(-1, keepdims=True)
    usable = jnp.isfinite(best[:, 0]) & ~jnp.isnan(logits).any(-1)
    if key is None:
        return jnp.where(usable, logits.argmax(-1), _FAILED).astype(jnp.int32)

    def draw(logits: jax.Array) -> jax.Array:
        # Measured from the best, so that no temperature is small enough to overflow.
        return jax.random.categorical(
            key, jnp.where(logits < best, (logits - best) / temperature, 0)
        )

    if top_k is None:
        chosen = draw(logits)
    else:
        likeliest, tokens = lax.top_k(logits, top_k)
        chosen = jnp.take_along_axis(tokens, draw(likeliest)[:, None], -1)[:, 0]
    return jnp.where(usable, chosen, _FAILED).astype(jnp.int32)
