"""The matrix product of a dense layer."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec


@jax.jit
def dense(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, for x `(..., in)` and weight `(out, in)`.

    XLA's own product, which is near the machine's peak. bfloat16 and float16 accumulate in float32
    and are rounded once, after the bias.
    """
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    wide = jnp.promote_types(x.dtype, jnp.float32) if floating else x.dtype
    out = _out_sharding(x, weight)
    if out is not None and jax.typeof(weight).sharding.mesh.empty:
        # Without a mesh on the weight, JAX cannot tell where its gradient belongs.
        weight = jax.sharding.reshard(weight, NamedSharding(out.mesh, PartitionSpec()))
    axes = (((x.ndim - 1,), (1,)), ((), ()))
    y = lax.dot_general(x, weight, axes, preferred_element_type=wide, out_sharding=out)
    if bias is not None:
        y = y + lax.expand_dims(bias.astype(wide), range(y.ndim - 1))
    return y.astype(x.dtype)


def _out_sharding(x: Array, weight: Array) -> NamedSharding | None:
    """Under Explicit axes: x's sharding of the batch, and the weight's of the outputs if it can."""
    ours, theirs = jax.typeof(x).sharding, jax.typeof(weight).sharding
    mesh = theirs.mesh if ours.mesh.empty else ours.mesh
    if not mesh.explicit_axes:
        return None
    batch, outputs = tuple(ours.spec)[:-1], theirs.spec[0]
    clash = set(jax.tree.leaves(batch)) & set(jax.tree.leaves(outputs))
    return NamedSharding(mesh, PartitionSpec(*batch, None if clash else outputs))
