"""The matrix product of a dense layer."""

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.jit
def dense(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, for x `(..., in)` and weight `(out, in)`."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (1,)), ((), ())), preferred_element_type=wide)
    if bias is not None:
        y = y + lax.expand_dims(bias.astype(wide), range(y.ndim - 1))
    return y.astype(x.dtype)
