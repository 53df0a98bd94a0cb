"""Attention and embeddings."""

import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.gathering import checked_index
from pytreenet.interop.operators.operands import Rng, Size, Tensor, cast, index_dtype, spoiled
from pytreenet.interop.operators.reductions import vector_norm
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F


@implements("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    rng: Rng,
) -> Tensor:
    draws = rng() if dropout_p else None
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa, rng=draws
    )


@implements("embedding")
def embedding(
    weight: Tensor, ids: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return F.embedding(ids, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


@implements("one_hot")
def one_hot(labels: Tensor, classes: Size) -> Tensor:
    if classes == -1:
        raise NotImplementedError("the number of classes depends on data. Pass num_classes=")
    labels = checked_index(labels, classes)[..., None]
    rows = labels == jnp.arange(classes).reshape(*[1] * (labels.ndim - 1), classes)
    return spoiled(labels >= classes, cast(rows, index_dtype()))


@implements("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """The other three results only serve PyTorch's backward pass, and are None."""
    bags = F.embedding_bag(
        ids,
        weight,
        offsets,
        scale_grad_by_freq=scale_grad_by_freq,
        mode=("sum", "mean", "max")[mode],
        per_sample_weights=sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=None if padding_idx is None or padding_idx < 0 else padding_idx,
    )
    return bags, None, None, None


@implements("embedding_renorm_", "embedding_renorm")
def embedding_renorm(weight: Tensor, ids: Tensor, max_norm: float, order: float) -> Tensor:
    """The table, with each row that `ids` names cut down to `max_norm`."""
    fixed = lax.stop_gradient(weight)
    norms = vector_norm(fixed, order, 1, keepdim=True)
    is_used = jnp.zeros((len(weight), 1), bool).at[ids].set(True)
    return jnp.where(
        is_used & (norms > max_norm), fixed * max_norm / (norms + 1e-7) + (weight - fixed), weight
    )
