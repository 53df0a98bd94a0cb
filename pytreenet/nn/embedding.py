"""A table of vectors, looked up by integer id."""

import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from pytreenet._base import describe, is_array, is_inexact
from pytreenet.extend import Module, as_array, check_int, declare_parameter, require_indices
from pytreenet.nn._distributions import normal
from pytreenet.nn._inputs import require_rank
from pytreenet.nn._parameters import Initializer, choose_initializer


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> jax.Array:
    """`weight[input]`, for ids of any shape. The row `padding_idx` gets no gradient.

    An id that is negative or too large raises an error. If the ids are traced, as under `jit`, such
    an id gives a row of NaN instead.
    """
    ids, table = as_array(input), _as_table(weight)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"Ids must be integers, not {describe(ids)}. Use ids.astype(int).")
    padding = _check_padding_idx(padding_idx, len(table))
    require_indices(input if is_array(input) else ids, "id", len(table))
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    rows = table.at[ids].get(
        mode="fill",
        fill_value=jnp.nan,
        wrap_negative_indices=False,
        out_sharding=_sharding_of_rows(ids, table),
    )
    if padding is None:
        return rows
    return jnp.where((ids == padding)[..., None], jax.lax.stop_gradient(rows), rows)


def _as_table(weight: Any) -> jax.Array:
    table = as_array(weight, "The table")
    require_rank(table, 2, "a table")
    if not is_inexact(table):
        raise TypeError(f"The table must hold floats, not {describe(table)}. Use astype(float).")
    return table


def _check_padding_idx(padding_idx: int | None, rows: int) -> int | None:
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


class Embedding(Module):
    """Looks up a learned vector for each integer id.

        y = weight[ids]

    The ids may have any shape `(...)`, and the output is `(..., embedding_dim)`. An id that is
    negative or too large raises an error, or gives a row of NaN under `jit`. `weight` is
    `(num_embeddings, embedding_dim)` and starts standard normal.

    Arguments:

    - `num_embeddings`: the number of rows in the table.
    - `embedding_dim`: the size of each row.
    - `padding_idx`: a row that starts as zeros and gets no gradient. It may count from the end.
    - `max_norm`, `scale_grad_by_freq`, `sparse`: not supported. Any value but the default raises an
      error.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.
    - `weight_init`: a function of `(key, shape, dtype)` that replaces the default initialiser.

    >>> y = nn.Embedding(4, 2, padding_idx=0).init(0)(jnp.array([3, 1, 0]))
    >>> y.shape, y[2].tolist()
    ((3, 2), [0.0, 0.0])
    """

    __weight_axes__: ClassVar = {"weight": (0, 1)}

    weight: jax.Array

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        *,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: Any = None,
        dtype: Any = None,
        weight_init: Initializer | None = None,
    ) -> None:
        if max_norm is not None:
            raise NotImplementedError(
                "max_norm is not supported, because it rewrites the table during a lookup. "
                "Rescale the rows that the layer returns."
            )
        if scale_grad_by_freq or sparse:
            option = "sparse" if sparse else "scale_grad_by_freq"
            raise NotImplementedError(
                f"{option}=True is not supported: gradients are plain and dense. Leave it out."
            )
        shape = (
            check_int(num_embeddings, "num_embeddings"),
            check_int(embedding_dim, "embedding_dim"),
        )
        self.padding_idx = _check_padding_idx(padding_idx, shape[0])
        init = choose_initializer(weight_init, normal(1.0), "weight_init")
        if self.padding_idx is not None:
            init = functools.partial(_with_zero_row, init, self.padding_idx)
        self.weight = declare_parameter(shape, init, device, dtype)

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """Make a layer from a table `(num_embeddings, embedding_dim)`. The layer needs no `init`.

        With `freeze`, training leaves the table as it is.
        """
        table = _as_table(embeddings)
        layer = cls(table.shape[0], table.shape[1], padding_idx).replace(weight=table)
        return layer.requires_grad_(not freeze)

    @property
    def num_embeddings(self) -> int:
        return self.weight.shape[-2]

    @property
    def embedding_dim(self) -> int:
        return self.weight.shape[-1]

    def forward(self, input: Any) -> jax.Array:
        return embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
