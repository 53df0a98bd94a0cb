"""Sums, means and maxima of bags of embeddings."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from pytreenet._base import gathered, nan_where, widened
from pytreenet.extend import as_array, check_choice, check_flag
from pytreenet.nn._inputs import known_integers, namespace_of, require_values
from pytreenet.nn._parameters import Initializer
from pytreenet.nn.embedding import Table, as_table, check_padding_idx, embedding


def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> jax.Array:
    """`nn.EmbeddingBag` with a given table. As in `embedding`, `max_norm` leaves that unchanged.

    >>> table = jnp.array([[1.0], [2.0], [4.0]])
    >>> F.embedding_bag(jnp.array([0, 1, 2]), table, jnp.array([0, 2]), mode="sum").tolist()
    [[3.0], [4.0]]
    """
    ids, table, mode = as_array(input), as_table(weight), _check_mode(mode)
    bags = _bags_of(ids, offsets, check_flag(include_last_offset, "include_last_offset"))
    rows = widened(embedding(input, table, padding_idx, max_norm, norm_type, scale_grad_by_freq))
    if per_sample_weights is not None:
        rows *= _as_sample_weights(per_sample_weights, ids, mode)[..., None]
    padding = check_padding_idx(padding_idx, len(table))
    is_kept = jnp.ones_like(ids, bool) if padding is None else ids.astype(int) != padding
    is_kept = is_kept[..., None]
    counts = bags.sum(is_kept.astype(jnp.int32))
    if mode == "max":
        largest = jnp.where(counts > 0, bags.max(jnp.where(is_kept, rows, -jnp.inf)), 0)
        # On JAX 0.10, a maximum over a large array can miss a NaN.
        result = nan_where(bags.sum((is_kept & jnp.isnan(rows)).astype(jnp.int32)) > 0, largest)
    else:
        result = bags.sum(jnp.where(is_kept, rows, 0))
        if mode == "mean":
            result /= jnp.maximum(counts, 1)
    return nan_where(bags.is_bad, result).astype(table.dtype)


@dataclasses.dataclass(frozen=True)
class _Bags:
    """Which bag each id is in. Without `owners`, each row of the ids is one bag."""

    count: int
    owners: Any = None  # For the offsets [0, 2, 2] of three ids, this is [0, 0, 2].
    is_bad: Any = False  # whether the offsets are traced and wrong

    def sum(self, values: jax.Array) -> jax.Array:
        if self.owners is None:
            return values.sum(1)
        return jax.ops.segment_sum(gathered(values), self.owners, self.count)

    def max(self, values: jax.Array) -> jax.Array:
        if self.owners is None:
            return values.max(1, initial=-jnp.inf)
        return jax.ops.segment_max(gathered(values), self.owners, self.count)


def _bags_of(ids: jax.Array, offsets: Any, include_last_offset: bool) -> _Bags:
    if ids.ndim == 2 and offsets is None:
        return _Bags(ids.shape[0])
    if ids.ndim != 1 or offsets is None:
        raise ValueError(
            "Expected ids of shape (bags, length) and no offsets, or ids of shape (total,) and "
            f"offsets, got ids of shape {ids.shape} and {'no ' if offsets is None else ''}offsets."
        )
    starts, total = gathered(known_integers(offsets, "offsets")), ids.shape[0]
    if starts.ndim != 1 or (include_last_offset and starts.shape == (0,)):
        raise ValueError(f"Expected one offset for each bag, got shape {starts.shape}.")
    xp = namespace_of(starts)
    steps, is_first = xp.diff(starts, prepend=0), xp.arange(starts.shape[0]) == 0
    is_bad = require_values(
        starts,
        lambda starts: (steps < 0) | (starts > total) | (is_first & (starts != 0)),
        "offsets",
        f"from the one before it to {total}, and the first must be 0. Give where each bag begins.",
    )
    owners = jnp.searchsorted(starts, jnp.arange(total), side="right") - 1
    # An id past the last offset gets an owner past the last bag, which the reductions drop.
    return _Bags(starts.shape[0] - include_last_offset, owners, is_bad.any())


def _as_sample_weights(given: Any, ids: jax.Array, mode: str) -> jax.Array:
    weights = as_array(given, "per_sample_weights")
    if mode != "sum":
        raise ValueError(f'per_sample_weights needs mode="sum", not {mode!r}.')
    if weights.shape != ids.shape:
        raise ValueError(
            f"Expected per_sample_weights of the ids' shape, {ids.shape}, got {weights.shape}."
        )
    return weights


def _check_mode(mode: Any) -> str:
    return check_choice(mode, "mode", ("sum", "mean", "max"))


class EmbeddingBag(Table):
    """Looks up a learned vector for each id, and reduces each bag of ids to one vector.

        y[b] = mean(weight[id] for id in bags[b])    # or the sum, or the maximum

    A call takes ids `(bags, length)`. For bags of unequal length, it takes all ids end to end and
    `offsets`, which holds the index at which each bag begins. The output is
    `(bags, embedding_dim)`, and an empty bag gives zeros. With `mode="sum"`, a call may also take
    `per_sample_weights`, a factor for each id. A bad id or offset raises an error, or gives NaN
    under `jit`.

    Arguments:

    - `num_embeddings`, `embedding_dim`, `max_norm`, `norm_type`, `scale_grad_by_freq`, `sparse`,
      `_weight`, `device`, `dtype`, `weight_init`: as for `Embedding`.
    - `mode`: "mean", "sum" or "max".
    - `include_last_offset`: whether `offsets` has one more entry, at which the last bag ends. The
      ids after that are in no bag, so they can pad the input to a fixed shape.
    - `padding_idx`: an id that is left out of its bag. Its row starts as zeros.

    >>> layer = nn.EmbeddingBag(3, 1, _weight=jnp.array([[1.0], [2.0], [4.0]]), padding_idx=0)
    >>> layer(jnp.array([[1, 2], [2, 0]])).tolist()
    [[3.0], [4.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
    ) -> None:
        self._declare_table(
            num_embeddings, embedding_dim, padding_idx, _weight, device, dtype, weight_init
        )
        self._set_options(max_norm, norm_type, scale_grad_by_freq, sparse)
        self.mode = _check_mode(mode)
        self.include_last_offset = check_flag(include_last_offset, "include_last_offset")

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """Make a layer from a table `(num_embeddings, embedding_dim)`. The layer needs no `init`.

        With `freeze`, training leaves the table as it is.
        """
        table = as_table(embeddings)
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        layer = cls(
            table.shape[0], table.shape[1], *options, table, include_last_offset, padding_idx
        )
        return layer.requires_grad_(not freeze)

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> jax.Array:
        max_norm = self._apply_max_norm(input)
        return embedding_bag(
            input,
            self.weight,
            offsets,
            max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
