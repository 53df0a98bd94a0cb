"""Letting one piece of code run on meshes with Explicit axes and with Auto ones."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def automatic(
    mesh: Mesh, function: Callable[..., Any], specs: Callable[[Any], Any], *args: Any
) -> Any:
    """Within `jit`: `function(*args)`, with the compiler choosing every sharding on the way.

    `specs(result)` gives a `PartitionSpec` for each leaf of the result. `jax.sharding.auto_axes`
    would need those before the call, and leaves Auto axes open.
    """
    auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    with jax.sharding.use_abstract_mesh(auto.abstract_mesh):
        result = function(*(jax.sharding.reshard(args, PartitionSpec()) if _typed(mesh) else args))
        wanted = specs(result)
        result = jax.lax.with_sharding_constraint(result, wanted)
    if not _typed(mesh):
        return result
    return jax.sharding.reshard(result, jax.tree.map(lambda s: _explicit(mesh, s), wanted))


def _typed(mesh: Mesh) -> bool:
    return bool(mesh.explicit_axes)


def _explicit(mesh: Mesh, spec: PartitionSpec) -> NamedSharding:
    kept = (tuple(a for a in jax.tree.leaves(axes) if a in mesh.explicit_axes) for axes in spec)
    return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in kept)))


def put(array: Any, placement: Any) -> Any:
    """`jax.device_put`, which by itself cannot spread a typed key over several processes."""
    if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.device_put(array, placement)
    data = jax.device_put(jax.random.key_data(array), placement)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))


# Under Auto axes, and with no mesh, an array's type has no sharding and the rest does nothing.


def gathered(array: Any, axes: int | None = None) -> Any:
    """`array`, whole on every device along its first `axes` axes, or along all."""
    if not isinstance(array, jax.Array):
        return array
    spec = tuple(jax.typeof(array).sharding.spec)
    return _as(array, array, [None if axes is None or i < axes else s for i, s in enumerate(spec)])


def divisible(array: Any, parts: int) -> Any:
    """`array`, ready to have its last axis cut into `parts`: gathered along it if need be."""
    sharding = jax.typeof(array).sharding
    if parts % math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(sharding.spec[-1])) == 0:
        return array
    return _as(array, array, (*tuple(sharding.spec)[:-1], None))


def sharded_like(array: Any, other: Any) -> Any:
    return _as(array, other, jax.typeof(other).sharding.spec)


def _as(array: Any, on_mesh: Any, spec: Any) -> Any:
    mesh, now = jax.typeof(on_mesh).sharding.mesh, jax.typeof(array).sharding.spec
    if not mesh.explicit_axes or tuple(spec) == tuple(now):
        return array
    if isinstance(on_mesh, jax.Array) and not isinstance(on_mesh, jax.core.Tracer):
        mesh = getattr(on_mesh.sharding, "mesh", mesh)
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def mapped_alike(stack: Any, *others: Any) -> Any:
    """The arguments of a `vmap`, which wants all first axes sharded one way: as the stack's are."""
    arrays = jax.tree.leaves(stack)
    leads = {jax.typeof(array).sharding.spec[0] for array in arrays}
    if len(leads) != 1 or (lead := leads.pop()) is None:
        return jax.tree.map(lambda leaf: gathered(leaf, 1), (stack, *others))
    taken = set(jax.tree.leaves(lead))

    def follow(leaf: jax.Array) -> Any:
        own = tuple(jax.typeof(leaf).sharding.spec)[1:]
        rest = (None if taken & set(jax.tree.leaves(axes)) else axes for axes in own)
        return _as(leaf, arrays[0], (lead, *rest))

    return stack, *jax.tree.map(follow, others)


def row(table: Any, position: jax.Array) -> Any:
    """`table[position]`. JAX has no rule for that where `vmap` hides a sharded axis."""
    table = jnp.asarray(table)
    if not jax.typeof(position).sharding.mesh.explicit_axes:
        return jax.lax.dynamic_index_in_dim(table, position, keepdims=False)
    chosen = jax.lax.broadcasted_iota(position.dtype, table.shape, 0) == position
    return jnp.where(chosen, gathered(table, 1), 0).sum(0).astype(table.dtype)
