"""Scaled dot-product attention (Vaswani et al., 2017), alone and with several heads."""

import math
import numbers
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pytreenet._base import widened
from pytreenet.extend import (
    Module,
    as_array,
    check_flag,
    check_int,
    check_number,
    declare_parameter,
)
from pytreenet.kernels import Options, attend
from pytreenet.nn._arguments import changed_options, require_rng
from pytreenet.nn._distributions import normal, xavier_uniform
from pytreenet.nn._inputs import broadcasts_to
from pytreenet.nn._multihead import Multihead, as_mask, cast_to_one_float_dtype
from pytreenet.nn.dropout import rate_of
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
        batch = jnp.broadcast_shapes(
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
        mask = as_mask(attn_mask, "attn_mask")
        if not broadcasts_to(mask.shape, scores_shape):
            raise ValueError(
                f"Expected an attn_mask that broadcasts to {scores_shape}, got {mask.shape}."
            )
        masks.append(mask)
    rate = check_number(dropout_p, "dropout_p", 0, 1)

    q, k, v = cast_to_one_float_dtype(q, k, v)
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


def multi_head_attention_forward(
    query: Any,
    key: Any,
    value: Any,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Any,
    out_proj_bias: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Any = None,
    static_v: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    rng: Any = None,
) -> tuple[jax.Array, jax.Array | None]:
    """`nn.MultiheadAttention` with given arrays, for inputs with time first.

    `use_separate_proj_weight` takes the three `*_proj_weight` in place of `in_proj_weight`.
    `static_k` and `static_v`, each `(batch * num_heads, S, head_dim)`, take the place of the
    projected keys and values. Dropout in training needs a key as `rng=`.

    >>> x, packed, out = jnp.ones((3, 2, 4)), jnp.ones((12, 4)), jnp.eye(4)
    >>> arrays = packed, None, None, None, False, 0.0, out, None
    >>> output, weights = F.multi_head_attention_forward(x, x, x, 4, 2, *arrays)
    >>> output.shape, weights.shape
    ((3, 2, 4), (2, 3, 3))
    """
    size = _check_embed_dim(embed_dim_to_check, num_heads)
    if (bias_k is None) != (bias_v is None):
        raise ValueError("bias_k and bias_v add one key with its value. Pass both or neither.")
    if bias_k is not None and (static_k is not None or static_v is not None):
        raise ValueError(
            "bias_k and bias_v cannot join static_k or static_v. Append them yourself."
        )
    is_separate = check_flag(use_separate_proj_weight, "use_separate_proj_weight")
    kdim, vdim = (
        as_array(x).shape[-1] if is_separate and as_array(x).ndim else size for x in (key, value)
    )

    def checked(name: str, given: Any, shape: tuple[int, ...], is_used: bool) -> jax.Array | None:
        array = as_array(given, name) if is_used else None
        if array is not None and array.shape != shape:
            raise ValueError(f"Expected {name} of shape {shape}, got {array.shape}.")
        return array

    attention = Multihead(
        name="multi_head_attention_forward",
        embed_dim=size,
        kdim=kdim,
        vdim=vdim,
        num_heads=num_heads,
        add_zero_attn=check_flag(add_zero_attn, "add_zero_attn"),
        batch_first=False,
        in_proj_weight=checked("in_proj_weight", in_proj_weight, (3 * size, size), not is_separate),
        q_proj_weight=checked("q_proj_weight", q_proj_weight, (size, size), is_separate),
        k_proj_weight=checked("k_proj_weight", k_proj_weight, (size, kdim), is_separate),
        v_proj_weight=checked("v_proj_weight", v_proj_weight, (size, vdim), is_separate),
        in_proj_bias=checked("in_proj_bias", in_proj_bias, (3 * size,), in_proj_bias is not None),
        bias_k=_as_extra_row(bias_k, "bias_k", size),
        bias_v=_as_extra_row(bias_v, "bias_v", size),
        out_proj=lambda x: linear(x, out_proj_weight, out_proj_bias),
        static_k=None if static_k is None else as_array(static_k, "static_k"),
        static_v=None if static_v is None else as_array(static_v, "static_v"),
    )
    rate = check_number(dropout_p, "dropout_p", 0, 1) if check_flag(training, "training") else 0.0
    return attention(
        query,
        key,
        value,
        key_padding_mask=key_padding_mask,
        need_weights=need_weights,
        attn_mask=attn_mask,
        average_attn_weights=average_attn_weights,
        is_causal=is_causal,
        rate=rate,
        rng=_dropout_key(rng, rate),
    )


def _check_embed_dim(embed_dim: Any, num_heads: Any) -> int:
    size = check_int(embed_dim, "embed_dim")
    if size % check_int(num_heads, "num_heads"):
        raise ValueError(f"embed_dim, {size}, must be a multiple of num_heads, {num_heads}.")
    return size


def _as_extra_row(given: Any, name: str, size: int) -> jax.Array | None:
    row = None if given is None else as_array(given, name)
    if row is not None and row.shape not in ((1, 1, size), (1, size), (size,)):
        raise ValueError(f"Expected {name} of shape (1, 1, {size}), got {row.shape}.")
    return row


def _dropout_key(rng: Any, rate: float) -> jax.Array | None:
    return require_rng(rng, "Attention with dropout") if rate else None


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
        self.embed_dim = size = _check_embed_dim(embed_dim, num_heads)
        self.num_heads = check_int(num_heads, "num_heads")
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
        attention = Multihead(
            name=type(self).__name__,
            embed_dim=self.embed_dim,
            kdim=self.kdim,
            vdim=self.vdim,
            num_heads=self.num_heads,
            add_zero_attn=self.add_zero_attn,
            batch_first=self.batch_first,
            in_proj_weight=self.in_proj_weight,
            q_proj_weight=self.q_proj_weight,
            k_proj_weight=self.k_proj_weight,
            v_proj_weight=self.v_proj_weight,
            in_proj_bias=self.in_proj_bias,
            bias_k=self.bias_k,
            bias_v=self.bias_v,
            out_proj=self.out_proj,
        )
        rate = rate_of(self, "dropout") if self.training else 0.0
        return attention(
            query,
            key,
            value,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            rate=rate,
            rng=self.next_key() if rate != 0 else None,
        )

    def extra_repr(self) -> str:
        size = self.embed_dim
        changed = changed_options(
            self, dropout=0, add_zero_attn=False, kdim=size, vdim=size, batch_first=False
        )
        return ", ".join([f"embed_dim={size}", f"num_heads={self.num_heads}", *changed])
