"""A table of vectors, looked up by integer id."""

import functools
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from pytreenet._base import describe, gathered, is_array, is_inexact, sharded_like, widened
from pytreenet.extend import (
    Module,
    Parameter,
    as_array,
    check_device,
    check_flag,
    check_floating_dtype,
    check_int,
    check_number,
    declare_parameter,
    require_indices,
    require_stateful,
)
from pytreenet.nn._arguments import changed_options
from pytreenet.nn._distributions import normal
from pytreenet.nn._inputs import require_rank
from pytreenet.nn._parameters import Initializer, choose_initializer
from pytreenet.nn.distance import p_norm


def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> jax.Array:
    """`weight[input]`, for ids of any shape. `nn.Embedding` explains the options.

    An id that is negative or too large raises an error. If the ids are traced, as under `jit`, such
    an id gives a row of NaN instead. `max_norm` shortens the rows that are returned. A function
    cannot store them in the table, as the layer does.
    """
    table = as_table(weight)
    ids, padding = _as_ids(input, len(table)), check_padding_idx(padding_idx, len(table))
    rows = _look_up(table, ids)
    if max_norm is not None:
        rows = _shortened(rows, _check_max_norm(max_norm), check_number(norm_type, "norm_type"))
    if check_flag(scale_grad_by_freq, "scale_grad_by_freq"):
        uses = _look_up(_count_uses(ids, len(table)), ids)
        fixed = lax.stop_gradient(rows)
        rows = fixed + (widened(rows - fixed) / uses).astype(rows.dtype)
    if padding is None:
        return rows
    return jnp.where((ids == padding)[..., None], lax.stop_gradient(rows), rows)


def dequantized_embedding(
    input: Any, integers: jax.Array, scale: jax.Array, padding_idx: int | None
) -> jax.Array:
    """`embedding` for the table `integers * scale[:, None]`, which is never computed whole."""
    ids = _as_ids(input, len(integers))
    scales = embedding(ids, gathered(scale)[:, None], padding_idx)  # NaN for an id out of range
    return _look_up(integers, ids, fill_value=0).astype(scale.dtype) * scales


def _as_ids(input: Any, rows: int) -> jax.Array:
    ids = as_array(input)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"Ids must be integers, not {describe(ids)}. Use ids.astype(int).")
    require_indices(input if is_array(input) else ids, "id", rows)
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


def _look_up(table: jax.Array, ids: jax.Array, fill_value: float = jnp.nan) -> jax.Array:
    return table.at[ids].get(
        mode="fill",
        fill_value=fill_value,
        wrap_negative_indices=False,
        out_sharding=_sharding_of_rows(ids, table),
    )


def _count_uses(ids: jax.Array, rows: int) -> jax.Array:
    """How often each row is looked up, as a column of floats."""
    counts = (
        jnp.zeros(rows, jnp.int32)
        .at[gathered(ids)]
        .add(1, mode="drop", wrap_negative_indices=False)
    )
    return counts.astype(jnp.float32)[:, None]


def _shortened(rows: jax.Array, max_norm: float, norm_type: float) -> jax.Array:
    """Scale each row that is too long down to `max_norm`. The gradient passes through unscaled."""
    fixed = lax.stop_gradient(rows)
    norms = p_norm(widened(fixed), norm_type, [rows.ndim - 1])
    factors = jnp.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return (fixed * factors).astype(rows.dtype) + (rows - fixed)


def _check_max_norm(max_norm: Any) -> float:
    return check_number(max_norm, "max_norm", 0)


def as_table(weight: Any) -> jax.Array:
    table = as_array(weight, "The table")
    require_rank(table, 2, "a table")
    if not is_inexact(table):
        raise TypeError(f"The table must hold floats, not {describe(table)}. Use astype(float).")
    return table


def check_padding_idx(padding_idx: int | None, rows: int) -> int | None:
    """Return `padding_idx` as a non-negative row, or None."""
    if padding_idx is None:
        return None
    index = check_int(padding_idx, "padding_idx", -rows)
    if index >= rows:
        raise ValueError(f"padding_idx must be below num_embeddings, {rows}, not {index}.")
    return index % rows


def _sharding_of_rows(ids: jax.Array, table: jax.Array) -> NamedSharding | None:
    """The sharding of `table[ids]`, which JAX cannot infer under Explicit mesh axes.

    The rows are sharded like their ids, and the columns like the table's columns. For example, ids
    with `P("data")` and a table with `P(None, "model")` give `P("data", "model")`.
    """
    ids_sharding, table_sharding = jax.typeof(ids).sharding, jax.typeof(table).sharding
    if not any(ids_sharding.spec) and not any(table_sharding.spec):
        return None
    column_spec = table_sharding.spec[1]
    column_mesh_axes = set(jax.tree.leaves(column_spec))
    ids_mesh_axes = set(jax.tree.leaves(tuple(ids_sharding.spec)))
    if column_mesh_axes & ids_mesh_axes:  # One mesh axis cannot split two axes of an array.
        column_spec = None
    mesh = ids_sharding.mesh if any(ids_sharding.spec) else table_sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*ids_sharding.spec, column_spec))


def _with_zero_row(
    init: Initializer, row: int, key: jax.Array, shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    return jnp.asarray(init(key, shape, dtype)).at[row].set(0)


class Table(Module):
    """The base of `Embedding` and `EmbeddingBag`. It owns the table and the options of a lookup."""

    __weight_axes__: ClassVar = {"weight": (0, 1)}

    weight: jax.Array

    # A layer has these as fields only where they differ, so it equals one from an older pickle.
    max_norm = cast(float | None, None)
    norm_type = 2.0
    scale_grad_by_freq = False
    sparse = False

    def _set_options(
        self, max_norm: Any, norm_type: Any, scale_grad_by_freq: Any, sparse: Any
    ) -> None:
        if max_norm is not None:
            self.max_norm = _check_max_norm(max_norm)
        if check_number(norm_type, "norm_type") != 2:
            self.norm_type = float(norm_type)
        if check_flag(scale_grad_by_freq, "scale_grad_by_freq"):
            self.scale_grad_by_freq = True
        if check_flag(sparse, "sparse"):
            self.sparse = True

    def _declare_table(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        given: Any,
        device: Any,
        dtype: Any,
        weight_init: Initializer | None,
    ) -> None:
        shape = (
            check_int(num_embeddings, "num_embeddings"),
            check_int(embedding_dim, "embedding_dim"),
        )
        self.padding_idx = check_padding_idx(padding_idx, shape[0])
        if given is None:
            init = choose_initializer(weight_init, normal(1.0), "weight_init")
            if self.padding_idx is not None:
                init = functools.partial(_with_zero_row, init, self.padding_idx)
            self.weight = declare_parameter(shape, init, device, dtype)
            return
        table = as_table(given)
        if table.shape != shape:
            raise ValueError(f"Expected a _weight of shape {shape}, got {table.shape}.")
        if weight_init is not None:
            raise ValueError("_weight and weight_init both give the table. Pass only one of them.")
        if dtype is not None:
            table = table.astype(check_floating_dtype(dtype, "dtype="))
        self.weight = table if device is None else jax.device_put(table, check_device(device))

    @property
    def num_embeddings(self) -> int:
        return self.weight.shape[-2]

    @property
    def embedding_dim(self) -> int:
        return self.weight.shape[-1]

    def _apply_max_norm(self, input: Any) -> float | None:
        """In training, shorten the table's used rows. Return the limit that is left to apply."""
        if self.max_norm is None or not self.training:
            return self.max_norm
        require_stateful(self, "the rows that max_norm shortens")
        table = as_table(self.weight)
        is_used = _count_uses(_as_ids(input, len(table)), len(table)) > 0
        short = _shortened(table, self.max_norm, self.norm_type)
        self.weight = sharded_like(jnp.where(is_used, short, table), table)
        return None

    def extra_repr(self) -> str:
        changed = changed_options(
            self,
            padding_idx=None,
            max_norm=None,
            norm_type=2,
            scale_grad_by_freq=False,
            sparse=False,
        )
        return ", ".join([str(self.num_embeddings), str(self.embedding_dim), *changed])


class Embedding(Table):
    """Looks up a learned vector for each integer id.

        y = weight[ids]

    The ids may have any shape `(...)`, and the output is `(..., embedding_dim)`. An id that is
    negative or too large raises an error, or gives a row of NaN under `jit`. `weight` is
    `(num_embeddings, embedding_dim)` and starts standard normal.

    Arguments:

    - `num_embeddings`: the number of rows in the table.
    - `embedding_dim`: the size of each row.
    - `padding_idx`: a row that starts as zeros and gets no gradient. It may count from the end.
    - `max_norm`: a row that is looked up is first scaled down to at most this norm. In training
      mode the layer stores the shorter row in its table, so call it through `step`.
    - `norm_type`: the order of that norm.
    - `scale_grad_by_freq`: whether a row's gradient is divided by the number of its uses in a call.
    - `sparse`: accepted and ignored. Gradients are dense.
    - `_weight`: a table to start from, with which the layer needs no `init`.
    - `_freeze`: whether training leaves the table as it is.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.
    - `weight_init`: a function of `(key, shape, dtype)` that replaces the default initialiser.

    >>> y = nn.Embedding(4, 2, padding_idx=0).init(0)(jnp.array([3, 1, 0]))
    >>> y.shape, y[2].tolist()
    ((3, 2), [0.0, 0.0])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
    ) -> None:
        self._declare_table(
            num_embeddings, embedding_dim, padding_idx, _weight, device, dtype, weight_init
        )
        self._set_options(max_norm, norm_type, scale_grad_by_freq, sparse)
        if check_flag(_freeze, "_freeze"):
            self.weight = Parameter(self.weight, requires_grad=False)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """Make a layer from a table `(num_embeddings, embedding_dim)`. The layer needs no `init`.

        With `freeze`, training leaves the table as it is.
        """
        table = as_table(embeddings)
        options = {
            "max_norm": max_norm,
            "norm_type": norm_type,
            "scale_grad_by_freq": scale_grad_by_freq,
            "sparse": sparse,
        }
        # A subclass's constructor need not take the options that are at their defaults.
        changed: Any = {
            name: value for name, value in options.items() if value != getattr(Table, name)
        }
        layer = cls(table.shape[0], table.shape[1], padding_idx, **changed).replace(weight=table)
        return layer.requires_grad_(not freeze)

    def forward(self, input: Any) -> jax.Array:
        max_norm = self._apply_max_norm(input)
        return embedding(
            input, self.weight, self.padding_idx, max_norm, self.norm_type, self.scale_grad_by_freq
        )
