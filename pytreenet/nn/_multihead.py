"""The one computation behind `MultiheadAttention` and `multi_head_attention_forward`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, divisible
from pytreenet.extend import (
    as_array,
    cast_operands,
    note_sequences,
)
from pytreenet.kernels import Options, attend, attention_weights, usable_target
from pytreenet.nn._inputs import require_rank
from pytreenet.nn.dropout import ArrayRate, drop
from pytreenet.nn.linear import linear


def as_mask(value: Any, name: str) -> jax.Array:
    mask = as_array(value, name)
    if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.floating):
        raise TypeError(
            f"{name} must be boolean or floating, not {describe(mask)}. Use {name}.astype(bool)."
        )
    return mask


def cast_to_one_float_dtype(*heads: jax.Array) -> list[jax.Array]:
    return cast_operands(*(x.astype(jnp.result_type(x, 1.0)) for x in heads))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Multihead:
    """The arrays and options of an attention with several heads, under the layer's names."""

    name: str  # what a warning calls it
    embed_dim: int
    kdim: int
    vdim: int
    num_heads: int
    add_zero_attn: bool
    batch_first: bool
    in_proj_weight: Any
    q_proj_weight: Any
    k_proj_weight: Any
    v_proj_weight: Any
    in_proj_bias: Any
    bias_k: Any
    bias_v: Any
    out_proj: Callable[[jax.Array], jax.Array]
    static_k: Any = None
    static_v: Any = None

    @property
    def head_dim(self) -> int:
        return self.embed_dim // self.num_heads

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        *,
        key_padding_mask: Any,
        need_weights: bool,
        attn_mask: Any,
        average_attn_weights: bool,
        is_causal: bool,
        rate: float | ArrayRate,
        rng: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array | None]:
        inputs = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
        batch, num_queries, num_keys = self._check_input_shapes(*inputs)
        if batch:
            note_sequences(self.name, num_queries, batch[0])
        stored = self._stored_heads(batch)
        if stored:
            num_keys = self._check_stored_lengths(stored, num_keys)
        masks = self._check_masks(key_padding_mask, attn_mask, batch, num_queries, num_keys)
        require_rank(self.in_proj_weight, 2, "in_proj_weight")
        require_rank(self.in_proj_bias, 1, "in_proj_bias")

        time_axis = self._time_axis(inputs[0].ndim)
        extra_keys = self._num_extra_keys()
        is_self_attention = query is key and key is value
        if is_self_attention and not stored and self._uses_packed_projection(inputs[0]):
            packed = linear(inputs[0], self.in_proj_weight, self.in_proj_bias)
            heads = [packed.reshape(*packed.shape[:-1], 3 * self.num_heads, self.head_dim)]
        else:
            heads = [self._split_heads(x) for x in self._project(*inputs)]
            heads = [stored.get(place, x) for place, x in enumerate(heads)]
        if extra_keys:
            q, k, v = heads
            k = self._append_extra_keys(k, self.bias_k, time_axis)
            v = self._append_extra_keys(v, self.bias_v, time_axis)
            heads = [q, k, v]
            masks = [_pad_mask(mask, extra_keys) for mask in masks]

        options = Options(time_axis, 1 / math.sqrt(self.head_dim), bool(is_causal), extra_keys)
        heads = cast_to_one_float_dtype(*heads)
        if isinstance(rate, ArrayRate):
            attended = _attend_at_array_rate(heads, masks, rng, options, rate)
        else:
            options = dataclasses.replace(options, rate=rate)
            attended = attend(heads, masks, rng, options)
        output = self.out_proj(attended.reshape(*attended.shape[:-2], self.embed_dim))
        if not need_weights:
            return output, None
        if isinstance(rate, ArrayRate):
            weights = drop(0, attention_weights(heads, masks, None, options), rate, True, rng)
        else:
            weights = attention_weights(heads, masks, rng, options)
        if average_attn_weights:
            weights = weights.mean(-3)
        return output, weights

    def _stored_heads(self, batch: tuple[int, ...]) -> dict[int, jax.Array]:
        """`static_k` and `static_v` with time first, by their place among query, key and value."""
        stored = {}
        for place, name in ((1, "static_k"), (2, "static_v")):
            if (x := getattr(self, name)) is None:
                continue
            rows = math.prod(batch) * self.num_heads
            if x.ndim != 3 or x.shape[::2] != (rows, self.head_dim):
                raise ValueError(
                    f"Expected {name} of shape ({rows}, S, {self.head_dim}), got {x.shape}."
                )
            stored[place] = jnp.moveaxis(x.reshape(*batch, self.num_heads, *x.shape[1:]), -2, 0)
        return stored

    def _check_stored_lengths(self, stored: dict[int, jax.Array], num_keys: int) -> int:
        """Return the number of keys, which stored ones decide."""
        keys, values = (stored[place].shape[0] if place in stored else num_keys for place in (1, 2))
        if keys != values:
            raise ValueError(f"Expected as many values as keys, got {values} and {keys}.")
        return keys

    def _num_extra_keys(self) -> int:
        """The number of keys that `add_bias_kv` and `add_zero_attn` append, from 0 to 2."""
        return int(self.bias_k is not None) + int(self.add_zero_attn)

    def _uses_packed_projection(self, x: jax.Array) -> bool:
        """Whether one matrix product should make the queries, keys and values together.

        Only the compiled kernels can read the packed result without copying its three parts.
        """
        if self.in_proj_weight is None or self._num_extra_keys():
            return False
        return usable_target(x, self.in_proj_weight) is not None

    def _time_axis(self, rank: int) -> int:
        return 1 if self.batch_first and rank == 3 else 0

    def _check_input_shapes(
        self, q: jax.Array, k: jax.Array, v: jax.Array
    ) -> tuple[tuple[int, ...], int, int]:
        """Return the batch shape, which may be empty, and the numbers of queries and of keys."""
        time_axis = self._time_axis(q.ndim)
        if q.ndim in (2, 3) and q.ndim == k.ndim == v.ndim and k.shape[:-1] == v.shape[:-1]:
            query_batch = q.shape[:time_axis] + q.shape[time_axis + 1 : -1]
            key_batch = k.shape[:time_axis] + k.shape[time_axis + 1 : -1]
            features = q.shape[-1], k.shape[-1], v.shape[-1]
            if query_batch == key_batch and features == (self.embed_dim, self.kdim, self.vdim):
                return query_batch, q.shape[time_axis], k.shape[time_axis]
        form = "(batch, {}, {})" if self.batch_first else "({}, batch, {})"
        raise ValueError(
            f"Expected a query {form.format('L', self.embed_dim)}, a key "
            f"{form.format('S', self.kdim)} and a value {form.format('S', self.vdim)}, or all "
            f"without the batch axis, got {q.shape}, {k.shape} and {v.shape}."
        )

    def _check_masks(
        self,
        key_padding_mask: Any,
        attn_mask: Any,
        batch: tuple[int, ...],
        num_queries: int,
        num_keys: int,
    ) -> list[jax.Array]:
        """Return the given masks in the kernel's form.

        Each result broadcasts to `(*batch, heads, queries, keys)`. A boolean mask is inverted,
        because for the kernel true means that a key is visible.
        """
        masks = []
        if key_padding_mask is not None:
            mask = as_mask(key_padding_mask, "key_padding_mask")
            expected = (*batch, num_keys)
            if mask.shape != expected:
                raise ValueError(
                    f"Expected a key_padding_mask of shape {expected}, got {mask.shape}."
                )
            masks.append(mask[..., None, None, :])
        if attn_mask is not None:
            mask = as_mask(attn_mask, "attn_mask")
            shared_shape = (num_queries, num_keys)
            per_head_shape = (math.prod(batch) * self.num_heads, num_queries, num_keys)
            if mask.shape == per_head_shape:
                mask = mask.reshape(*batch, self.num_heads, num_queries, num_keys)
            elif mask.shape != shared_shape:
                raise ValueError(
                    f"Expected an attn_mask of shape {shared_shape} or {per_head_shape}, "
                    f"got {mask.shape}."
                )
            masks.append(mask)
        return [~mask if mask.dtype == bool else mask for mask in masks]

    def _project(self, *inputs: jax.Array) -> list[jax.Array]:
        weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        if self.in_proj_weight is not None:
            weights = jnp.split(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else jnp.split(self.in_proj_bias, 3)
        return [
            linear(x, weight, bias) for x, weight, bias in zip(inputs, weights, biases, strict=True)
        ]

    def _split_heads(self, x: jax.Array) -> jax.Array:
        heads: jax.Array = divisible(x, self.num_heads)
        return heads.reshape(*x.shape[:-1], self.num_heads, self.head_dim)

    def _append_extra_keys(
        self, x: jax.Array, learned: jax.Array | None, time_axis: int
    ) -> jax.Array:
        """Append the rows of `add_bias_kv` and `add_zero_attn` to the keys or to the values.

        With both options, the keys `[k0, k1]` become `[k0, k1, bias_k, 0]`. That is computed as
        `[k0, k1, 0, 0] + [0, 0, bias_k, 0]`, in which the second term broadcasts over the batch.
        """

        def pad_time(array: jax.Array, before: int, after: int) -> jax.Array:
            widths = [(0, 0)] * x.ndim
            widths[time_axis] = (before, after)
            return jnp.pad(array, widths)

        extra_keys = self._num_extra_keys()
        extended = pad_time(x, 0, extra_keys)
        if learned is not None:
            leading_ones = (1,) * (x.ndim - 2)
            row = learned.reshape(*leading_ones, self.num_heads, self.head_dim)
            extended += pad_time(row.astype(x.dtype), x.shape[time_axis], extra_keys - 1)
        return extended


def _attend_at_array_rate(
    heads: list[jax.Array], masks: list[jax.Array], rng: Any, options: Options, rate: ArrayRate
) -> jax.Array:
    """`attend`, whose kernels take only a Python rate. This holds all of the weights at once.

    `drop` draws the mask that the kernels would.
    """
    q, k, v = heads if len(heads) == 3 else jnp.split(heads[0], 3, -2)
    values = jnp.moveaxis(v, options.time, -2)
    if masks or options.causal:
        # Zero times NaN is NaN. From the scores, a NaN reaches only the queries that see it.
        zero_if_finite = (jax.lax.stop_gradient(values) * 0).sum(-1, values.dtype)
        masks = [zero_if_finite[..., None, :], *masks]
        values = jnp.where(jnp.isfinite(values), values, 0)
    weights = drop(0, attention_weights([q, k, v], masks, None, options), rate, True, rng)
    wide = jnp.promote_types(v.dtype, jnp.float32)
    sums = jnp.einsum("...ls,...sv->...lv", weights, values, preferred_element_type=wide)
    return jnp.moveaxis(sums.astype(v.dtype), -2, options.time)


def _pad_mask(mask: jax.Array, extra_keys: int) -> jax.Array:
    """Add columns to `mask` for `extra_keys` more keys, which every query sees."""
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, extra_keys)]
    # A visible key is True in a boolean mask, and 0 in a float mask.
    is_boolean = mask.dtype == bool
    return jnp.pad(mask, widths, constant_values=is_boolean)
