"""Keep a NaN in sight, where XLA would drop it or JAX's checks would miss it.

On a CPU, JAX 0.10 hands a large reduction, and any `maximum` or `minimum` just before it, to a
library whose maximum ignores NaN. So `jnp.maximum(x, 0).sum()` can be finite although x is all NaN.
That library takes no `where`, so the functions here are written with comparisons.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.jit
def relu(x: Array) -> Array:
    """`max(x, 0)`. As in PyTorch, a NaN passes, and so does the gradient at a NaN."""
    return jnp.where(x <= 0, 0, x)


def maximum(first: Array, second: Array) -> Array:
    """The larger value, or NaN if either is NaN."""
    return jnp.where((first >= second) | jnp.isnan(first), first, second)


def nan_where(is_bad: Array, x: Array) -> Array:
    """x, with NaN where `is_bad`. It holds no NaN constant, which `jax.debug_nans` would report."""
    return jnp.where(is_bad, 0, x) / jnp.where(is_bad, 0, jnp.ones((), x.dtype))


def checkable(y: Array) -> Array:
    """The result y of one of our primitives, such that `checkify` reports a NaN in it.

    `checkify` looks only at the results of JAX's own arithmetic. XLA removes the product with 1.
    """
    return lax.mul(y, np.ones((), y.dtype)) if jnp.issubdtype(y.dtype, jnp.floating) else y
