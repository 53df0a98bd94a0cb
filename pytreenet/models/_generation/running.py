"""`generate`, which checks its arguments on the host and then calls the compiled loops."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet import nn
from pytreenet._base import describe, is_traced
from pytreenet.extend import check_flag, check_int, require_initialised
from pytreenet.models._generation import loops
from pytreenet.models._generation.agreement import require_agreement
from pytreenet.models._generation.caches import context_of, empty_caches, resized
from pytreenet.models._generation.conversation import Conversation
from pytreenet.models._generation.loops import Texts
from pytreenet.models._generation.sampling import FAILED_TOKEN, check_sampler
from pytreenet.models._prompts import pad_prompts

_ANY_ID = 2**31 - 1  # This is the bound on the ids of a model that has no `vocab_size`.


@overload
def generate(
    model: Any, input_ids: Any, max_new_tokens: int, *, return_cache: Literal[True], **options: Any
) -> tuple[jax.Array, Conversation]: ...
@overload
def generate(model: Any, input_ids: Any, max_new_tokens: int, **options: Any) -> jax.Array: ...
def generate(  # type: ignore[misc]
    model: Any,
    input_ids: Any,
    max_new_tokens: int,
    *,
    attention_mask: Any = None,
    temperature: float | None = None,
    top_k: int | None = None,
    rng: Any = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    on_token: Callable[[Any], object] | None = None,
    cache: Conversation | None = None,
    return_cache: bool = False,
    check: bool = True,
) -> Any:
    """The tokens that follow each prompt, `(batch, max_new_tokens)`, without the prompt.

    The model maps ids `(batch, time)` to logits `(batch, time, vocab_size)`, and attends through
    `nn.KVCache`. It runs in eval mode.

    Arguments:

    - `input_ids`: a list of prompts of any lengths, an array `(batch, time)` whose padding
      `attention_mask` marks, or one prompt, which gives `(max_new_tokens,)`.
    - `rng`: with it, each token is drawn from `softmax(logits / temperature)`. Without it, or at
      temperature 0, each token is the likeliest.
    - `top_k`, `top_p`: limit the draw to so many of the likeliest tokens, and then to the fewest
      whose chances add up to `top_p`.
    - `repetition_penalty`: for each token that the row has had, divides a positive logit and
      multiplies a negative one.
    - `eos_token_id`: a token or a list of them, by default the model's attribute of that name. A
      row that reaches one repeats it. An empty list never stops early.
    - `on_token`: is called with each new token as soon as it is known, or for a batch with a list.
    - `return_cache`, `cache`: with the first, the result is `(tokens, cache)`. Pass that cache with
      the whole conversation as `input_ids`, and only the tokens that are new are read.
    - `check`: whether to run a few tokens with and without the caches first, and refuse a model
      whose logits differ. That is done once for each model that has layers of your own.

    >>> model = ptn.models.GPT2(11, n_positions=32, n_embd=8, n_layer=1, n_head=2).init(0)
    >>> ptn.models.generate(model, [[3, 1, 4], [1, 5]], 6, top_p=0.9, rng=0).shape
    (2, 6)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"generate takes a model first, not {describe(model)}.")
    steps = check_int(max_new_tokens, "max_new_tokens")
    vocab_size, context = getattr(model, "vocab_size", _ANY_ID), context_of(model)
    ids, prompt_lengths = pad_prompts(input_ids, attention_mask, vocab_size)
    is_batch, longest = ids.ndim == 2, ids.shape[-1]
    ids, prompt_lengths = ids.reshape(-1, longest), prompt_lengths.reshape(-1)
    _require_room(longest, steps, context)
    sampler = check_sampler(temperature, top_k, top_p, repetition_penalty, rng)
    end_tokens = _end_tokens(model, eos_token_id, vocab_size)
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be a function, not {describe(on_token)}.")
    # Under jit, even a constant is a tracer.
    is_transformed = any(map(is_traced, jax.tree.leaves((model, ids, sampler, jnp.zeros(())))))
    return_cache = check_flag(return_cache, "return_cache")
    if is_transformed and (return_cache or cache is not None or on_token is not None):
        raise TypeError(
            "on_token, cache and return_cache need the tokens on the host. Call generate outside "
            "jit and vmap: it compiles its own loops."
        )
    require_initialised(model)

    capacity = loops.capacity_for(longest + steps, len(ids), context)
    if cache is None:
        caches, cached = empty_caches(model, len(ids), capacity), np.zeros(len(ids), np.int32)
    elif isinstance(cache, Conversation):
        cached = cache.reusable(model, ids, prompt_lengths)
        caches = resized(cache.caches, capacity)
    else:
        raise TypeError(f"cache must come from return_cache=True, but it is {describe(cache)}.")

    read_prompts, add_tokens = loops.compiled(in_place=not is_transformed)
    agrees = require_agreement(model, context) if check_flag(check, "check") else True
    # Under jit, a model that fails the check gets empty prompts, which give failed tokens.
    texts = _as_texts(ids, prompt_lengths * agrees, capacity)
    unread = longest - 1 if is_traced(ids) else int((prompt_lengths - 1 - cached).max())
    if unread:
        size = loops.piece_size(unread, len(ids), capacity)
        caches = read_prompts(model, caches, texts, cached, size)
    if on_token is None:
        caches, texts = add_tokens(model, caches, texts, sampler, end_tokens, 0, steps - 1)
    else:
        for step in range(steps):
            caches, texts = add_tokens(model, caches, texts, sampler, end_tokens, step, step)
            latest = _new_tokens(texts, prompt_lengths + step, 1)[:, 0].tolist()
            on_token(latest if is_batch else latest[0])
            if np.asarray(texts.done).all():
                break

    tokens = _new_tokens(texts, prompt_lengths, steps)
    tokens = jax.device_put(tokens if is_batch else tokens[0])
    if not return_cache:
        return tokens
    cached = np.asarray(texts.lengths) - 1
    return tokens, Conversation(model, caches, np.asarray(texts.tokens), cached, prompt_lengths)


def check_eos_token_id(tokens: Any, vocab_size: int) -> int | tuple[int, ...] | None:
    """The end token, or a tuple of several, or None if nothing ends a text."""
    if isinstance(tokens, list | tuple) or np.ndim(tokens) == 1:
        return tuple(_check_end_token(token, vocab_size) for token in tokens) or None
    return None if tokens is None else _check_end_token(tokens, vocab_size)


def _check_end_token(token: Any, vocab_size: int) -> int:
    token_id = check_int(token, "eos_token_id", 0)
    if token_id >= vocab_size:
        raise ValueError(f"eos_token_id must be below vocab_size, {vocab_size}, not {token_id}.")
    return token_id


def _end_tokens(model: nn.Module, given: Any, vocab_size: int) -> np.ndarray:
    tokens = getattr(model, "eos_token_id", None) if given is None else given
    checked = check_eos_token_id(tokens, vocab_size)
    return np.array(FAILED_TOKEN if checked is None else checked, np.int32).reshape(-1)


def _require_room(longest: int, steps: int, context: int) -> None:
    if longest + steps > context:
        room = context - longest
        fix = f"Ask for at most {room}." if room > 0 else "Shorten the prompt."
        raise ValueError(
            f"A prompt of {longest} tokens and {steps} new ones exceed the context of "
            f"{context}. {fix}"
        )


def _as_texts(ids: Any, lengths: Any, capacity: int) -> Texts:
    """The prompts, with room to grow. An empty one, under `jit`, becomes one failed token."""
    xp: Any = jnp if is_traced(lengths) or is_traced(ids) else np
    is_empty = lengths == 0
    ids = xp.where(is_empty[:, None], FAILED_TOKEN, ids)
    tokens = xp.pad(ids, [(0, 0), (0, capacity - ids.shape[1])])
    return Texts(tokens, xp.maximum(lengths, 1), is_empty)


def _new_tokens(texts: Texts, first: Any, count: int) -> Any:
    """So many tokens of each row from `first` on. A row that has ended repeats its last token."""
    xp: Any = jnp if is_traced(texts.tokens) else np
    places = first[:, None] + xp.arange(count)[None, :]
    last = xp.asarray(texts.lengths)[:, None] - 1
    tokens = xp.take_along_axis(xp.asarray(texts.tokens), xp.minimum(places, last), 1)
    if is_traced(tokens):
        return jnp.maximum(tokens, FAILED_TOKEN)
    if (tokens == loops.MISCOUNTED_TOKEN).any():
        raise ValueError(
            "The model does not add each token to each of its caches exactly once. Give every "
            "attention call its own nn.KVCache, also where layers share their weights."
        )
    if (tokens == FAILED_TOKEN).any():
        raise FloatingPointError(
            "The logits held NaN or no finite best, so no token follows. Check the weights, and "
            "that every id is in the vocabulary."
        )
    return tokens
