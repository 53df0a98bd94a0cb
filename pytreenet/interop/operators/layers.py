"""Attention and embeddings."""

import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.gathering import checked_index
from pytreenet.interop.operators.operands import Rng, Size, Tensor, cast, index_dtype
from pytreenet.interop.operators.scattering import spoiled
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
    options = {"scale": scale, "enable_gqa": enable_gqa, "rng": rng() if dropout_p else None}
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)


@implements("embedding")
def embedding(
    weight: Tensor, ids: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    rows = F.embedding(ids, weight, None if padding_idx < 0 else padding_idx)
    if not scale_grad_by_freq:
        return rows
    counts = jnp.zeros(len(weight)).at[ids].add(1)[ids][..., None]
    fixed = lax.stop_gradient(rows)
    return fixed + cast((rows - fixed) / counts, rows.dtype)


@implements("one_hot")
def one_hot(labels: Tensor, classes: Size) -> Tensor:
    if classes == -1:
        raise NotImplementedError("the number of classes depends on data. Pass num_classes=")
    labels = checked_index(labels, classes)[..., None]
    rows = labels == jnp.arange(classes).reshape(*[1] * (labels.ndim - 1), classes)
    return spoiled(labels >= classes, cast(rows, index_dtype()))
