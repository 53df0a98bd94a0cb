"""Scaled dot-product attention (Vaswani et al., 2017), alone and with several heads."""

import dataclasses
import math
import numbers
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, divisible, widened
from pytreenet.extend import (
    Module,
    as_array,
    cast_operands,
    check_flag,
    check_int,
    check_key,
    check_number,
    declare_parameter,
    note_sequences,
)
from pytreenet.kernels import Options, attend, attention_weights, usable_target
from pytreenet.nn._arguments import changed_options
from pytreenet.nn._distributions import normal, xavier_uniform
from pytreenet.nn._inputs import broadcasts_to, require_rank
from pytreenet.nn.dropout import ArrayRate, drop, rate_of
from pytreenet.nn.linear import Linear, linear


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    rng: Any = None,
) -> jax.Array:
    """`softmax(scale * query @ key.T + attn_mask) @ value`, with `scale = 1 / sqrt(E)` by default.

    The shapes are `(..., L, E)`, `(..., S, E)` and `(..., S, V)`. `attn_mask` broadcasts to
    `(..., L, S)`. A float mask is added, and a boolean mask is true where a query *may* see a key.
    `is_causal` also hides from query `i` the keys after `i`. A query that sees no key gives zeros.
    With `enable_gqa`, each key and value head (axis -3) serves a group of consecutive query heads.

    >>> x = jnp.ones((2, 4, 7, 8))
    >>> F.scaled_dot_product_attention(x, x, x, is_causal=True).shape
    (2, 4, 7, 8)
    """
    q, k, v = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
    given = f"got {q.shape}, {k.shape} and {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"Expected a query (..., L, E), a key (..., S, E) and a value (..., S, V), {given}."
        )
    if enable_gqa:
        if min(q.ndim, k.ndim, v.ndim) < 3 or any(q.shape[-3] % x.shape[-3] for x in (k, v)):
            raise ValueError(
                f"Expected key and value heads, on axis -3, that divide the query's, {given}."
            )
        if k.shape[-3] != v.shape[-3]:
            k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    core_axes = 3 if enable_gqa else 2  # This many trailing axes do not broadcast.
    try:
        batch = np.broadcast_shapes(
            q.shape[:-core_axes], k.shape[:-core_axes], v.shape[:-core_axes]
        )
    except ValueError:
        raise ValueError(
            f"Expected a query, key and value whose leading axes broadcast, {given}. "
            "For fewer key heads than query heads, pass enable_gqa=True."
        ) from None
    q, k, v = (jnp.broadcast_to(x, batch + x.shape[-core_axes:]) for x in (q, k, v))

    scores_shape = (*q.shape[:-1], k.shape[-2])
    masks = []
    if attn_mask is not None:
        mask = _as_mask(attn_mask, "attn_mask")
        if not broadcasts_to(mask.shape, scores_shape):
            raise ValueError(
                f"Expected an attn_mask that broadcasts to {scores_shape}, got {mask.shape}."
            )
        masks.append(mask)
    rate = check_number(dropout_p, "dropout_p", 0, 1)

    q, k, v = _cast_to_one_float_dtype(q, k, v)
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    elif not isinstance(scale, numbers.Real):
        # An array scale may be traced or learned, and the kernel takes only a Python number.
        q, scale = (widened(q) * scale).astype(q.dtype), 1.0
    # The kernel needs an axis of heads.
    heads = [x[None] if x.ndim == 2 else x for x in (q, k, v)]
    options = Options(heads[0].ndim - 2, float(scale), bool(is_causal), rate=rate)
    output: jax.Array = attend(heads, masks, _dropout_key(rng, rate), options)
    return output[0] if q.ndim == 2 else output


def _as_mask(value: Any, name: str) -> jax.Array:
    mask = as_array(value, name)
    if mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.floating):
        raise TypeError(
            f"{name} must be boolean or floating, not {describe(mask)}. Use {name}.astype(bool)."
        )
    return mask


def _cast_to_one_float_dtype(*heads: jax.Array) -> list[jax.Array]:
    return cast_operands(*(x.astype(jnp.result_type(x, 1.0)) for x in heads))


def _dropout_key(rng: Any, rate: float) -> jax.Array | None:
    if not rate:
        return None
    if rng is None:
        raise ValueError(
            "Attention with dropout needs rng=. In a module, pass rng=self.next_key()."
        )
    key: jax.Array = check_key(rng, "rng")
    return key


class MultiheadAttention(Module):
    """Lets each query gather values from the keys that match it, with several heads at once.

        q, k, v = the projected query, key and value, each split into heads
        weights = dropout(softmax(q @ k.T / sqrt(head_dim) + masks))
        output = out_proj(join_heads(weights @ v))

    A call takes a query `(L, batch, embed_dim)`, a key `(S, batch, kdim)` and a value
    `(S, batch, vdim)`. It returns the output, which is shaped like the query, and the weights
    `(batch, L, S)`. `forward` describes the masks.

    The three input projections start Xavier uniform, and the projections' biases start at zero. The
    input projections are packed in `in_proj_weight`, unless `kdim` or `vdim` differs from
    `embed_dim`.

    Arguments:

    - `embed_dim`: the number of features in the query and in the output.
    - `num_heads`: the number of heads. It must divide `embed_dim`, and the quotient is `head_dim`.
    - `dropout`: the dropout probability of the weights. In training mode, the call then needs
      `rng=`.
    - `bias`: whether the input and output projections have biases.
    - `add_bias_kv`: whether to append one learned key and value after the projection.
    - `add_zero_attn`: whether to append one key and value of zeros after the projection.
    - `kdim`, `vdim`: the numbers of features in the key and in the value. Both are `embed_dim` by
      default.
    - `batch_first`: whether the batch axis comes first in the inputs and in the output.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> query, memory = jnp.ones((3, 4)), jnp.ones((2, 4))
    >>> output, weights = nn.MultiheadAttention(4, 2).init(0)(query, memory, memory)
    >>> output.shape, weights.shape
    ((3, 4), (3, 2))
    >>> [round(weight, 3) for weight in weights[0].tolist()]  # Equal keys get equal weights.
    [0.5, 0.5]
    """

    __weight_axes__: ClassVar = {"*_proj_weight": (1, 0)}
    __may_differ__: ClassVar = ("dropout",)

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.embed_dim = size = check_int(embed_dim, "embed_dim")
        self.num_heads = check_int(num_heads, "num_heads")
        if size % num_heads:
            raise ValueError(f"embed_dim, {size}, must be a multiple of num_heads, {num_heads}.")
        self.kdim = size if kdim is None else check_int(kdim, "kdim")
        self.vdim = size if vdim is None else check_int(vdim, "vdim")
        self.dropout = check_number(dropout, "dropout", 0, 1)
        self.add_zero_attn = check_flag(add_zero_attn, "add_zero_attn")
        self.batch_first = check_flag(batch_first, "batch_first")
        bias, add_bias_kv = check_flag(bias, "bias"), check_flag(add_bias_kv, "add_bias_kv")

        def declare_if(wanted: bool, shape: tuple[int, ...], init: Any) -> Any:
            return declare_parameter(shape, init, device, dtype) if wanted else None

        packed = self.kdim == size and self.vdim == size
        zeros = jax.nn.initializers.zeros
        self.in_proj_weight = declare_if(packed, (3 * size, size), xavier_uniform)
        self.q_proj_weight = declare_if(not packed, (size, size), xavier_uniform)
        self.k_proj_weight = declare_if(not packed, (size, self.kdim), xavier_uniform)
        self.v_proj_weight = declare_if(not packed, (size, self.vdim), xavier_uniform)
        self.in_proj_bias = declare_if(bias, (3 * size,), zeros)
        self.bias_k = declare_if(add_bias_kv, (1, 1, size), normal(1 / math.sqrt(size)))
        self.bias_v = declare_if(add_bias_kv, (1, 1, size), normal(1 / math.sqrt(size)))
        self.out_proj = Linear(size, size, bias, device, dtype, bias_init=zeros)

    @property
    def head_dim(self) -> int:
        return self.embed_dim // self.num_heads

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Return the output, shaped like `query`, and the weights, or None without `need_weights`.

        `query` is `(L, batch, embed_dim)`, `key` is `(S, batch, kdim)` and `value` is
        `(S, batch, vdim)`. `batch_first` swaps the first two axes, and a single example has no
        batch axis. The weights are `(batch, L, S)`, or `(batch, num_heads, L, S)` without
        `average_attn_weights`.

        `key_padding_mask` is `(batch, S)`, and `attn_mask` is `(L, S)` or
        `(batch * num_heads, L, S)`. A float mask is added to the scores. A boolean mask is true
        where a key is *hidden*. `is_causal` also hides from query `i` the keys after `i`. A query
        that sees no key has weights of zero.
        """
        inputs = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
        batch, num_queries, num_keys = self._check_input_shapes(*inputs)
        if batch:
            note_sequences(type(self).__name__, num_queries, batch[0])
        masks = self._check_masks(key_padding_mask, attn_mask, batch, num_queries, num_keys)
        require_rank(self.in_proj_weight, 2, "in_proj_weight")
        require_rank(self.in_proj_bias, 1, "in_proj_bias")

        time_axis = self._time_axis(inputs[0].ndim)
        extra_keys = self._num_extra_keys()
        is_self_attention = query is key and key is value
        if is_self_attention and self._uses_packed_projection(inputs[0]):
            packed = linear(inputs[0], self.in_proj_weight, self.in_proj_bias)
            heads = [packed.reshape(*packed.shape[:-1], 3 * self.num_heads, self.head_dim)]
        else:
            heads = [self._split_heads(x) for x in self._project(*inputs)]
        if extra_keys:
            q, k, v = heads
            k = self._append_extra_keys(k, self.bias_k, time_axis)
            v = self._append_extra_keys(v, self.bias_v, time_axis)
            heads = [q, k, v]
            masks = [_pad_mask(mask, extra_keys) for mask in masks]

        rate = rate_of(self, "dropout") if self.training else 0.0
        options = Options(time_axis, 1 / math.sqrt(self.head_dim), bool(is_causal), extra_keys)
        heads = _cast_to_one_float_dtype(*heads)
        rng = self.next_key() if rate != 0 else None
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
            mask = _as_mask(key_padding_mask, "key_padding_mask")
            expected = (*batch, num_keys)
            if mask.shape != expected:
                raise ValueError(
                    f"Expected a key_padding_mask of shape {expected}, got {mask.shape}."
                )
            masks.append(mask[..., None, None, :])
        if attn_mask is not None:
            mask = _as_mask(attn_mask, "attn_mask")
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

    def extra_repr(self) -> str:
        size = self.embed_dim
        changed = changed_options(
            self, dropout=0, add_zero_attn=False, kdim=size, vdim=size, batch_first=False
        )
        return ", ".join([f"embed_dim={size}", f"num_heads={self.num_heads}", *changed])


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
    is_boolean = (
        mask.dtype == bool
    )  # A visible key is True in a boolean mask, and 0 in a float mask.
    return jnp.pad(mask, widths, constant_values=is_boolean)
