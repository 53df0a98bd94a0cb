"""Choosing the next token from its logits."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import gathered, widened
from pytreenet.extend import check_int, check_key, check_number

# This id stands where a prompt was empty, or the logits held NaN or had no finite maximum.
FAILED_TOKEN = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """How tokens are chosen. With no `key` it is greedy. Only a new `top_k` compiles again."""

    key: jax.Array | None
    temperature: float
    top_p: float | None
    repetition_penalty: float | None
    top_k: int | None = dataclasses.field(metadata={"static": True})

    def choose(self, logits: jax.Array, texts: jax.Array, lengths: jax.Array, step: Any) -> Any:
        """A token for each row of logits. The row's text so far is `texts[row, : lengths[row]]`."""
        logits = widened(gathered(logits))
        if self.repetition_penalty is not None:
            logits = _penalised(logits, texts, lengths, self.repetition_penalty)
        best = logits.max(-1, keepdims=True)
        usable = jnp.isfinite(best[:, 0]) & ~jnp.isnan(logits).any(-1)
        if self.key is None:
            chosen = logits.argmax(-1)
        elif self.top_k is None:
            chosen = self._draw(logits, best, jax.random.fold_in(self.key, step))
        else:
            likeliest, tokens = lax.top_k(logits, min(self.top_k, logits.shape[-1]))
            places = self._draw(likeliest, best, jax.random.fold_in(self.key, step))
            chosen = jnp.take_along_axis(tokens, places[:, None], -1)[:, 0]
        return jnp.where(usable, chosen, FAILED_TOKEN).astype(jnp.int32)

    def _draw(self, logits: jax.Array, best: jax.Array, key: jax.Array) -> jax.Array:
        # The best logit is subtracted first, so that a tiny temperature cannot overflow.
        scaled = jnp.where(logits < best, (logits - best) / self.temperature, 0)
        if self.top_p is not None:
            scaled = jnp.where(_in_nucleus(scaled, self.top_p), scaled, -jnp.inf)
        return jax.random.categorical(key, scaled)


def check_sampler(
    temperature: Any, top_k: Any, top_p: Any, repetition_penalty: Any, rng: Any
) -> Sampler:
    """The sampler for these arguments of `generate`."""
    if top_k is not None:
        top_k = check_int(top_k, "top_k")
    if temperature is not None and math.isinf(check_number(temperature, "temperature", 0)):
        raise ValueError("temperature must be finite.")
    if top_p is not None:
        top_p = float(check_number(top_p, "top_p", 0, 1))
    penalty = None
    if repetition_penalty is not None:
        penalty = float(check_number(repetition_penalty, "repetition_penalty"))
        if not 0 < penalty < math.inf:
            raise ValueError(
                f"repetition_penalty must be above 0 and finite, not {penalty}. 1 is no penalty."
            )
    if temperature == 0 or all(option is None for option in (temperature, top_k, top_p, rng)):
        return Sampler(None, 1.0, None, penalty, None)
    if rng is None:
        raise ValueError(
            "Sampling with temperature, top_k or top_p draws random numbers. Pass rng=key."
        )
    top_p = None if top_p == 1 else top_p
    return Sampler(check_key(rng, "rng"), float(temperature or 1), top_p, penalty, top_k)


def _penalised(
    logits: jax.Array, texts: jax.Array, lengths: jax.Array, penalty: float
) -> jax.Array:
    """Lower the logit of each token that a row has had, as Keskar et al. (2019) do."""
    rows, vocab_size = logits.shape
    is_real = jnp.arange(texts.shape[1])[None, :] < lengths[:, None]
    had = jnp.where(is_real, texts, vocab_size)
    has_had = (
        jnp.zeros(logits.shape, bool).at[jnp.arange(rows)[:, None], had].set(True, mode="drop")
    )
    return jnp.where(has_had, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def _in_nucleus(logits: jax.Array, top_p: float) -> jax.Array:
    """True at the fewest tokens whose chances add up to `top_p`, and at any that tie with those.

    XLA's sort would take about as long as a small model. So this finds the least chance that is
    kept, one bit at a time: positive floats have the order of their bits.
    """
    chances = jax.nn.softmax(logits).astype(jnp.float32)
    bits = lax.bitcast_convert_type(chances, jnp.int32)
    highest = bits.max(-1, keepdims=True)

    def try_bit(number: jax.Array, least: jax.Array) -> jax.Array:
        higher = least | (2**29 >> number).astype(jnp.int32)
        kept = jnp.where(bits >= higher, chances, 0).sum(-1, keepdims=True)
        return jnp.where((kept >= top_p) & (higher <= highest), higher, least)

    # A chance is below 2, so its two highest bits are zero.
    least: jax.Array = lax.fori_loop(0, 30, try_bit, jnp.zeros_like(highest))
    return bits >= least
