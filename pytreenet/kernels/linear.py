"""The matrix product of a dense layer."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from pytreenet.kernels.algorithms.fusion import total


@jax.jit
def dense(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, for x `(..., in)` and weight `(out, in)`.

    XLA's own product, which is near the machine's peak. On a CPU, up to 32 rows under a large
    weight are computed as `(weight @ x.T).T`, up to twice as fast. bfloat16 and float16 accumulate
    in float32 and are rounded once, after the bias.
    """
    out = _out_sharding(x, weight)
    if out is not None and jax.typeof(weight).sharding.mesh.empty:
        # Without a mesh on the weight, JAX cannot tell where its gradient belongs.
        weight = jax.sharding.reshard(weight, NamedSharding(out.mesh, PartitionSpec()))
    y = _thin_product(x, weight) if _is_thin(x, weight) else _product(x, weight, out)
    if bias is not None:
        y = y + lax.expand_dims(bias.astype(y.dtype), range(y.ndim - 1))
    return y.astype(x.dtype)


def _product(x: Array, weight: Array, out: NamedSharding | None = None) -> Array:
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    wide = jnp.promote_types(x.dtype, jnp.float32) if floating else x.dtype
    axes = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x, weight, axes, preferred_element_type=wide, out_sharding=out)


def _is_thin(x: Array, weight: Array) -> bool:
    """A lone vector does not count: it is usually one example of many, under vmap."""
    if x.ndim < 2 or not all(isinstance(n, int) for n in (*x.shape, *weight.shape)):
        return False
    plain = all(v.dtype == jnp.float32 and jax.typeof(v).sharding.mesh.empty for v in (x, weight))
    return plain and 0 < math.prod(x.shape[:-1]) <= 32 and min(weight.shape) >= 256


@jax.custom_jvp
def _thin_product(x: Array, weight: Array) -> Array:
    """XLA's CPU product first repacks its right operand, so that should be the small one."""

    def swapped(x: Array, weight: Array) -> Array:
        # Without the barrier, XLA would swap the operands back.
        y: Array = lax.optimization_barrier(_product(weight, x.reshape(-1, x.shape[-1])))
        return y.T.reshape(*x.shape[:-1], len(weight))

    y: Array = lax.platform_dependent(x, weight, cpu=swapped, default=_product)
    return y


@partial(_thin_product.defjvp, symbolic_zeros=True)
def _thin_product_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The gradients keep the plain order."""
    (x, weight), (dx, dweight) = primals, tangents
    pairs = [p for p in ((dx, weight), (x, dweight)) if SymbolicZero not in map(type, p)]
    return _thin_product(x, weight), total(_product(*pair) for pair in pairs)


def _out_sharding(x: Array, weight: Array) -> NamedSharding | None:
    """Under Explicit axes: x's sharding of the batch, and the weight's of the outputs if it can."""
    ours, theirs = jax.typeof(x).sharding, jax.typeof(weight).sharding
    mesh = theirs.mesh if ours.mesh.empty else ours.mesh
    if not mesh.explicit_axes:
        return None
    batch, outputs = tuple(ours.spec)[:-1], theirs.spec[0]
    clash = set(jax.tree.leaves(batch)) & set(jax.tree.leaves(outputs))
    return NamedSharding(mesh, PartitionSpec(*batch, None if clash else outputs))
