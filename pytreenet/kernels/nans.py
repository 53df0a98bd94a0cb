"""Keep a NaN in sight, where XLA would drop it or JAX's checks would miss it.

On a CPU, JAX 0.10 hands a large reduction, and any `maximum` or `minimum` just before it, to a
library whose maximum ignores NaN. So `jnp.maximum(x, 0).sum()` can be finite although x is all NaN.
That library takes neither `clamp` nor `where`, so the functions here are written with those.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@partial(jax.jit, static_argnames="ceiling")
def relu(x: Array, ceiling: float = np.inf) -> Array:
    """`min(max(x, 0), ceiling)`. As in PyTorch, a NaN passes, and so does the gradient at a NaN."""
    if x.dtype in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        return _clamped(x, ceiling)
    return jnp.where(x <= 0, 0, x if ceiling == np.inf else jnp.minimum(x, ceiling))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _clamped(x: Array, ceiling: float) -> Array:
    # With a `where` here, XLA would no longer cancel the transposes between two convolutions.
    return lax.clamp(lax.full_like(x, 0, shape=()), x, lax.full_like(x, ceiling, shape=()))


@_clamped.defjvp
def _clamped_jvp(
    ceiling: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (change,) = primals, tangents
    is_flat = x <= 0 if ceiling == np.inf else (x <= 0) | (x >= ceiling)
    return _clamped(x, ceiling), jnp.where(is_flat, 0, change)


def maximum(first: Array, second: Array) -> Array:
    """The larger value, or NaN if either is NaN."""
    return jnp.where((first >= second) | jnp.isnan(first), first, second)


def checkable(y: Array) -> Array:
    """The result y of one of our primitives, such that `checkify` reports a NaN in it.

    `checkify` looks only at the results of JAX's own arithmetic. XLA removes the product with 1.
    """
    return lax.mul(y, np.ones((), y.dtype)) if jnp.issubdtype(y.dtype, jnp.floating) else y
