"""The keys and values that a language model keeps, so that each new token costs one step."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytreenet._base import describe, is_traced
from pytreenet.extend import (
    Buffer,
    Module,
    as_array,
    check_int,
    check_number,
    require_stateful,
    stateful,
)
from pytreenet.kernels import append_to_cache, attend_to_cache, visible_in_cache
from pytreenet.nn._inputs import broadcasts_to
from pytreenet.nn._multihead import as_mask, cast_to_one_float_dtype
from pytreenet.nn.attention import scaled_dot_product_attention


class KVCache(Module):
    """Causal attention that can remember the keys and values of earlier calls.

        cache = cache.update(key, value)
        y = softmax(scale * query @ cache.keys.T, over the keys up to each query) @ cache.values

    A query is `(..., heads, time, size)`. Keys and values may have fewer heads, each of which
    serves a group of consecutive query heads.

    A new cache is not started. It then holds no arrays, and a call is plain causal attention, so
    the same `forward` serves training. `models.generate` starts every cache of a model. By hand,
    `start` or the first `update` does so, and from then on you call it through `step`. Under `jit`
    it is written in place, in a loop or if it is donated. Call it once before it is a loop's carry.

    `keys` and `values` are `(..., heads, capacity, size)`, and take their other sizes and their
    dtype from the first update. `length` counts the tokens, for all rows or for each. A token that
    does not fit raises an error. Under `jit`, where nothing can raise, it is dropped and its output
    is NaN. None of the three is saved with the model.

    Arguments:

    - `capacity`: the most tokens that a row can hold, which is usually the model's context.

    >>> x = jnp.ones((1, 2, 3, 4))
    >>> cache = nn.KVCache(8).update(x, x)
    >>> cache, y = cache.step(x, x, x)
    >>> int(cache.length), cache.keys.shape, cache.positions(2).tolist()
    (6, (1, 2, 8, 4), [6, 7])
    """

    keys: Any
    values: Any
    length: Any

    def __init__(self, capacity: int) -> None:
        self.capacity = check_int(capacity, "capacity")
        self.start_at_next_call = False
        self.keys = Buffer(None, persistent=False)
        self.values = Buffer(None, persistent=False)
        self.length = Buffer(None, persistent=False)

    @property
    def is_started(self) -> bool:
        return self.start_at_next_call or self.length is not None

    def start(self) -> Self:
        """An empty cache that remembers its calls. It gets its arrays at the first of them."""
        return self.replace(start_at_next_call=True, keys=None, values=None, length=None)

    def positions(self, time: int) -> jax.Array:
        """The next tokens' positions: `(time,)`, or `(..., time)` if each row has a length."""
        steps = jnp.arange(time, dtype=jnp.int32)
        if self.length is None:
            return steps
        lengths: jax.Array = self.length[..., None]
        return lengths + lax.expand_dims(steps, range(self.length.ndim))

    @stateful
    def update(self, key: Any, value: Any) -> None:
        """Append keys and values, each `(..., heads, time, size)`, after each row's tokens."""
        k, v = as_array(key, "key"), as_array(value, "value")
        if k.ndim < 3 or k.shape[:-1] != v.shape[:-1]:
            raise ValueError(
                "Expected a key and a value of shape (..., heads, time, size) that differ only in "
                f"their size, got {k.shape} and {v.shape}."
            )
        if self.length is None:
            self.length = jnp.zeros((), jnp.int32)
        if self.keys is None:
            self.keys, self.values = (self._room_for(x) for x in (k, v))
        for new, stored in ((k, self.keys), (v, self.values)):
            if _without_time(new) != _without_time(stored):
                raise ValueError(
                    f"This cache holds {describe(stored)}, and cannot take {describe(new)}. Only "
                    "the time may differ. For another batch or dtype, use a new cache."
                )
        lengths = self._lengths_of_rows(k)
        self.advance(k.shape[-2])
        self.keys, self.values = append_to_cache(self.keys, self.values, k, v, lengths)

    @stateful
    def advance(self, time: int) -> None:
        """Count so many tokens without storing them. This does nothing unless the cache is started.

        A model that needs positions outside its attention can keep one more cache just to count.
        """
        if not self.is_started:
            return
        if self.length is None:
            self.length = jnp.zeros((), jnp.int32)
        is_known = not is_traced(self.length)
        held = int(np.max(self.length, initial=0)) if is_known else 0
        if held + check_int(time, "time", 0) > self.capacity:
            raise ValueError(
                f"This cache has room for {max(self.capacity - held, 0)} more of its "
                f"{self.capacity} tokens, and got {time}. Give it a larger capacity."
            )
        self.length = self.length + time

    @stateful
    def truncate(self, length: Any) -> None:
        """Forget the tokens after the first `length`, which is one number or one for each row.

        This is how prompts of different lengths share a batch: pad them on the right, run them, and
        truncate each row to its prompt.
        """
        wanted = as_array(length, "length")
        if not jnp.issubdtype(wanted.dtype, jnp.integer):
            raise TypeError(f"length must hold integers, not {describe(wanted)}.")
        if not is_traced(wanted) and (np.asarray(wanted) < 0).any():
            raise ValueError(f"length must be at least 0, not {np.min(wanted)}.")
        if self.length is None:
            raise ValueError("This cache has seen no tokens, so it has nothing to forget.")
        if wanted.ndim and self.keys is not None and wanted.shape != self.keys.shape[:-3]:
            raise ValueError(
                f"Expected one length, or lengths of the batch's shape {self.keys.shape[:-3]}, got "
                f"{wanted.shape}."
            )
        self.length = jnp.clip(wanted, 0, self.length).astype(jnp.int32)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *,
        scale: float | None = None,
    ) -> jax.Array:
        """The options are those of `F.scaled_dot_product_attention`, and the attention is causal.

        `attn_mask` broadcasts to `(..., heads, time, keys)`. The number of keys is `capacity` if
        the cache is started, and otherwise `time`. Dropout acts only in training mode.
        """
        q, k, v = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
        _check_heads(q, k, v)
        q, k, v = cast_to_one_float_dtype(q, k, v)
        rate = check_number(dropout_p, "dropout_p", 0, 1) if self.training else 0.0
        options: dict[str, Any] = {
            "scale": 1 / math.sqrt(q.shape[-1]) if scale is None else check_number(scale, "scale"),
            "enable_gqa": True,
            "rng": self.next_key() if rate else None,
        }
        if not self.is_started:
            return scaled_dot_product_attention(q, k, v, attn_mask, rate, True, **options)

        require_stateful(self, "its keys and values")
        fits = self.positions(q.shape[-2]) < self.capacity
        self.update(k, v)
        lengths = self._lengths_of_rows(k) - q.shape[-2]
        if attn_mask is None and not rate:
            y = attend_to_cache(q, self.keys, self.values, lengths, scale=options["scale"])
        else:
            visible = visible_in_cache(lengths, q.shape[-2], self.capacity)
            mask = visible if attn_mask is None else _combined(attn_mask, visible, q)
            y = scaled_dot_product_attention(q, self.keys, self.values, mask, rate, **options)
        return jnp.where(jnp.broadcast_to(fits[..., None, :, None], y.shape), y, jnp.nan)

    def _room_for(self, x: jax.Array) -> jax.Array:
        """Zeros like x, and sharded as it is, for `capacity` tokens."""
        padding = [(0, 0)] * (x.ndim - 2) + [(0, self.capacity), (0, 0)]
        return jnp.pad(x[..., :0, :], padding)

    def _lengths_of_rows(self, key: jax.Array) -> jax.Array:
        if self.length.shape not in ((), key.shape[:-3]):
            raise ValueError(
                f"This cache has lengths for a batch of shape {self.length.shape}, and got a key "
                f"of shape {key.shape}. Expected (*batch, heads, time, size)."
            )
        return jnp.broadcast_to(self.length, key.shape[:-3])

    def extra_repr(self) -> str:
        return f"capacity={self.capacity}"


def _without_time(x: jax.Array) -> tuple[Any, ...]:
    return x.shape[:-2], x.shape[-1], x.dtype


def _check_heads(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    fit = min(q.ndim, k.ndim) >= 3 and k.shape[:-1] == v.shape[:-1]
    fit = fit and (q.shape[:-3], q.shape[-2:]) == (k.shape[:-3], k.shape[-2:])
    if not fit or q.shape[-3] % k.shape[-3]:
        raise ValueError(
            "Expected a query, key and value of shape (..., heads, time, size), for the same "
            f"tokens, with key heads that divide the query's. Got {q.shape}, {k.shape} and "
            f"{v.shape}."
        )


def _combined(attn_mask: Any, visible: jax.Array, q: jax.Array) -> jax.Array:
    """The user's mask, which also hides the keys that are not `visible`."""
    mask, shape = as_mask(attn_mask, "attn_mask"), (*q.shape[:-1], visible.shape[-1])
    if not broadcasts_to(mask.shape, shape):
        raise ValueError(
            f"Expected an attn_mask that broadcasts to {shape}, got {mask.shape}. A cache that has "
            "started has as many keys as its capacity."
        )
    mask = lax.expand_dims(mask, range(visible.ndim - mask.ndim))
    return jnp.where(visible, mask, False if mask.dtype == bool else -jnp.inf)
