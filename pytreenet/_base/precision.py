"""The dtype in which matrix products and convolutions compute under `Module.autocast`."""

from typing import Any

import jax
import jax.numpy as jnp

# This is a JAX context, so that a jitted helper inside `forward` is traced once for each dtype.
compute_dtype: Any = jax.make_user_context(None)


def autocast_dtype() -> Any:
    """The dtype that `Module.autocast` has set for the running layer, or None."""
    return compute_dtype.value


def cast_operands(*arrays: Any) -> list[Any]:
    """The operands of a matrix product or a convolution, all in one dtype.

    That is the dtype of `Module.autocast` if one is set, and otherwise the operands' common dtype.
    None, as for a missing bias, passes through.

    >>> x, w = extend.cast_operands(jnp.ones(3, jnp.float16), jnp.ones((3, 2)))
    >>> (x @ w).dtype.name
    'float32'
    """
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    if autocast_dtype() is not None and jnp.issubdtype(dtype, jnp.floating):
        dtype = autocast_dtype()
    return [None if array is None else array.astype(dtype) for array in arrays]


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least float32, for the sums in norms, softmax and losses."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
