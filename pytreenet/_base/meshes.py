"""Letting one piece of code run on meshes with Explicit axes and on meshes with Auto axes.

Under Explicit axes an array's sharding is part of its type, and JAX refuses an operation whose
result's sharding is unclear. Most functions here reshard an array to avoid that. Under Auto axes,
and with no mesh, they return their argument as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def with_auto_axes(
    mesh: Mesh, function: Callable[..., Any], specs: Callable[[Any], Any], *args: Any
) -> Any:
    """Inside `jit`, run `function(*args)` and let the compiler choose every sharding on the way.

    `specs(result)` gives a `PartitionSpec` for each leaf of the result. `jax.sharding.auto_axes`
    would need those before the call, and would leave the result's Auto axes unconstrained.
    """
    auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    with jax.sharding.use_abstract_mesh(auto.abstract_mesh):
        if mesh.explicit_axes:
            args = jax.sharding.reshard(args, PartitionSpec())
        result = function(*args)
        wanted = specs(result)
        result = jax.lax.with_sharding_constraint(result, wanted)
    if not mesh.explicit_axes:
        return result
    shardings = jax.tree.map(lambda spec: _explicit_part(mesh, spec), wanted)
    return jax.sharding.reshard(result, shardings)


def _explicit_part(mesh: Mesh, spec: PartitionSpec) -> NamedSharding:
    """The sharding `spec`, without the mesh's Auto axes."""
    kept = []
    for axes in spec:
        explicit = tuple(axis for axis in jax.tree.leaves(axes) if axis in mesh.explicit_axes)
        kept.append(explicit or None)
    return NamedSharding(mesh, PartitionSpec(*kept))


def device_put(array: Any, placement: Any) -> Any:
    """`jax.device_put`, which by itself cannot spread a typed key over several processes."""
    if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.device_put(array, placement)
    data = jax.device_put(jax.random.key_data(array), placement)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))


def gathered(array: Any, axes: int | None = None) -> Any:
    """`array`, whole on every device along its first `axes` axes, or along all of them."""
    if not isinstance(array, jax.Array):
        return array
    spec = _spec_of(array)
    whole = len(spec) if axes is None else min(axes, len(spec))
    return _resharded(array, array, (None,) * whole + spec[whole:])


def divisible(array: Any, parts: int) -> Any:
    """`array`, ready to have its last axis cut into `parts`. If need be, that axis is gathered."""
    mesh, spec = jax.typeof(array).sharding.mesh, _spec_of(array)
    shards = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(spec[-1]))
    if parts % shards == 0:
        return array
    return _resharded(array, array, (*spec[:-1], None))


def sharded_like(array: Any, other: Any) -> Any:
    """`array`, sharded as `other` is."""
    return _resharded(array, other, _spec_of(other))


def mapped_alike(stack: Any, *others: Any) -> Any:
    """The arguments of a `vmap`, with every first axis sharded as the first axes of `stack` are.

    `vmap` refuses arguments whose mapped axes are sharded in different ways.
    """
    arrays = jax.tree.leaves(stack)
    first_axes = {_spec_of(array)[0] for array in arrays}
    if len(first_axes) != 1 or first_axes == {None}:
        return jax.tree.map(lambda leaf: gathered(leaf, 1), (stack, *others))
    (first,) = first_axes
    taken = set(jax.tree.leaves(first))

    def follow(leaf: jax.Array) -> Any:
        # One mesh axis cannot split two axes of an array.
        rest = [None if taken & set(jax.tree.leaves(axes)) else axes for axes in _spec_of(leaf)[1:]]
        return _resharded(leaf, arrays[0], (first, *rest))

    return stack, *jax.tree.map(follow, others)


def take_row(table: Any, position: jax.Array) -> Any:
    """`table[position]`. JAX has no sharding rule for that where `vmap` hides a sharded axis."""
    table = jnp.asarray(table)
    if not jax.typeof(position).sharding.mesh.explicit_axes:
        return jax.lax.dynamic_index_in_dim(table, position, keepdims=False)
    chosen = jax.lax.broadcasted_iota(position.dtype, table.shape, 0) == position
    return jnp.where(chosen, gathered(table, 1), 0).sum(0).astype(table.dtype)


def _spec_of(array: Any) -> tuple[Any, ...]:
    return tuple(jax.typeof(array).sharding.spec)


def _resharded(array: Any, on_mesh: Any, spec: tuple[Any, ...]) -> Any:
    """`array`, sharded by `spec` on the mesh that the array `on_mesh` lies on."""
    mesh = jax.typeof(on_mesh).sharding.mesh
    if not mesh.explicit_axes or spec == _spec_of(array):
        return array
    if isinstance(on_mesh, jax.Array) and not isinstance(on_mesh, jax.core.Tracer):
        mesh = getattr(on_mesh.sharding, "mesh", mesh)  # Outside `jit` we need the real devices.
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))
