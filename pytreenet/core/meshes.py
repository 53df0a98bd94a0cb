"""Letting one piece of code run on meshes with Explicit axes and with Auto ones."""

from collections.abc import Callable
from typing import Any

import jax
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


def mapped_alike(tree: Any) -> Any:
    """Under Explicit axes, `vmap` needs the first axis of all its arguments sharded one way."""
    shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree))
    lead = next((sharding for sharding in shardings if sharding.spec[0] is not None), None)
    if lead is None:
        return tree
    taken = set(jax.tree.leaves(lead.spec[0]))

    def follow(leaf: jax.Array) -> jax.Array:
        own = tuple(jax.typeof(leaf).sharding.spec)[1:]
        rest = (None if taken & set(jax.tree.leaves(axes)) else axes for axes in own)
        spec = PartitionSpec(lead.spec[0], *rest)
        return jax.sharding.reshard(leaf, NamedSharding(lead.mesh, spec))  # type: ignore[no-any-return]

    return jax.tree.map(follow, tree)
