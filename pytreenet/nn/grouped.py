"""Matrix products in groups of unequal size, as a mixture of experts needs them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import nan_where
from pytreenet.extend import as_array, cast_operands, check_floating_dtype
from pytreenet.nn._inputs import known_integers, namespace_of, require_values

# Both operands are matrices, and the groups lie along the axis that the product sums over.
_GROUPED_SUM = lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])


def grouped_mm(
    mat_a: Any, mat_b: Any, *, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> jax.Array:
    """One matrix product for each of `G` groups. `offs` holds the index at which each group ends.

    | `mat_a` | `mat_b` | result | `offs` cuts |
    |---|---|---|---|
    | `(M, K)` | `(G, K, N)` | `(M, N)` | the rows `M` |
    | `(G, M, K)` | `(K, N)` | `(M, N)` | the columns `N` |
    | `(M, K)` | `(K, N)` | `(G, M, N)` | the summed axis `K` |
    | `(G, M, K)` | `(G, K, N)` | `(G, M, N)` | nothing, and must be None |

    What lies past the last group gives zeros. Offsets that decrease or pass the end raise an error,
    or give NaN under `jit`. As in PyTorch, `bias` must be None.

    >>> experts = jnp.array([[[1.0]], [[10.0]]])
    >>> F.grouped_mm(jnp.array([[1.0], [2.0], [3.0]]), experts, offs=jnp.array([1, 3])).tolist()
    [[1.0], [20.0], [30.0]]
    """
    a, b = cast_operands(as_array(mat_a, "mat_a"), as_array(mat_b, "mat_b"))
    if bias is not None:
        raise ValueError("grouped_mm takes no bias. Add it to the result.")
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"Expected mat_a (M, K) or (G, M, K), and mat_b (K, N) or (G, K, N), got {a.shape} and "
            f"{b.shape}. For weights (G, N, K), pass mat_b.mT."
        )
    dtype = None if out_dtype is None else check_floating_dtype(out_dtype, "out_dtype=")
    if a.ndim == b.ndim == 3:
        if offs is not None or a.shape[0] != b.shape[0]:
            raise ValueError(
                f"Two stacks of matrices need equally many groups and no offs, got {a.shape} and "
                f"{b.shape}."
            )
        return jnp.matmul(a, b, preferred_element_type=dtype)
    if a.ndim == 3:
        return grouped_mm(b.T, a.mT, offs=offs, out_dtype=dtype).T
    if b.ndim == 3:
        sizes, is_bad = _group_sizes(offs, a.shape[0], b.shape[0])
        result = lax.ragged_dot(a, b, sizes, preferred_element_type=dtype)
    else:
        sizes, is_bad = _group_sizes(offs, a.shape[1], None)
        result = lax.ragged_dot_general(a, b, sizes, _GROUPED_SUM, preferred_element_type=dtype)
    return nan_where(is_bad, result)


def _group_sizes(offs: Any, length: int, groups: int | None) -> tuple[jax.Array, jax.Array]:
    """The size of each group along an axis of this length, and whether the offsets are bad."""
    ends = known_integers(offs, "offs")
    if ends.ndim != 1 or groups not in (None, ends.shape[0]):
        raise ValueError(f"Expected offs of shape ({groups or 'G'},), got {ends.shape}.")
    sizes = namespace_of(ends).diff(ends, prepend=0)
    rule = f"from the one before it to {length}. Use the cumulative sum of the groups' sizes."
    is_bad = require_values(ends, lambda ends: (sizes < 0) | (ends > length), "offs", rule)
    return jnp.asarray(sizes, jnp.int32), is_bad.any()
