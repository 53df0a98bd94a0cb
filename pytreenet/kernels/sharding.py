"""Let a kernel run under every kind of mesh axis without a sharding rule for each of its steps."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def batch_parallel(
    kernel: Callable[..., Array], x: Array, *others: Array | None, kept: int = 1
) -> Array:
    """`kernel(x, *others)`, whose result has x's rank and its sharding along `kept` leading axes.

    Auto axes need no help. Explicit axes become Auto axes for the length of the call.
    """
    types = [jax.typeof(v) for v in (x, *others) if v is not None]
    args = varying_alike(x, *others)
    meshes = [t.sharding.mesh for t in types if AxisType.Explicit in t.sharding.mesh.axis_types]
    if not meshes:
        return kernel(*args)
    mesh = meshes[0]
    out = NamedSharding(mesh, PartitionSpec(*tuple(types[0].sharding.spec)[:kept]))
    result: Array = jax.sharding.auto_axes(kernel, axes=mesh.explicit_axes, out_sharding=out)(*args)
    return result


def varying_alike(*arrays: Array | None) -> Any:
    """Under `shard_map`, make all arrays vary over the same axes, as JAX's own operations do.

    The transpose of that step sums a replicated weight's gradient across devices.
    """
    varying = frozenset().union(*(jax.typeof(v).mat.varying for v in arrays if v is not None))
    return jax.tree.map(lambda v: _vary(v, varying), arrays)


def _vary(v: Array, axes: frozenset[str]) -> Array:
    missing = tuple(sorted(axes - jax.typeof(v).mat.varying, key=str))
    return lax.pcast(v, missing, to="varying") if missing else v
