"""Where arrays lie on a mesh: by name for a model, and following from that for a trainer."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pytreenet._base import (
    describe,
    device_put,
    dotted,
    is_traced,
    warn_if_discarded,
    with_auto_axes,
)
from pytreenet.core import (
    Entry,
    Module,
    Undrawn,
    array_entries,
    build_lazy_layers,
    editing,
    has_lazy_layers,
    match_names,
    number_leaves,
    unrolled_arrays,
    walk_arrays,
)

M = TypeVar("M", bound=Module)

Rules = Mapping[str, PartitionSpec | str] | None
Shape = tuple[int, ...]

WHOLE = PartitionSpec()


def shard(model: M, mesh: Mesh, rules: Rules = None, *, inputs: tuple[Any, ...] = ()) -> M:
    """The model with its arrays on `mesh`. What `init` or `load` fills later goes straight there.

    `rules` maps dotted paths or globs to a `PartitionSpec`, or to the name of a mesh axis, which
    splits an array's longest axis that it divides. The first match counts, and an array with none
    is copied to every device. Lazy layers need `inputs`, the example inputs, to be built from.
    """
    if not isinstance(model, Module):
        raise TypeError(f"shard takes a module, not {describe(model)}. Use jax.device_put.")
    plan = Plan.of(mesh, rules, None)
    with editing(model) as model:
        if has_lazy_layers(model):
            if not isinstance(inputs, tuple) or not inputs:
                raise ValueError(
                    f"This {type(model).__name__} has lazy layers, whose shapes are not known yet. "
                    "Pass its example inputs as a tuple: inputs=(x,)."
                )
            build_lazy_layers(model, (inputs, {}))
        for entry, spec in plan.by_entry(model, must_match=True).items():
            entry.value = _put(entry.value, NamedSharding(mesh, spec))
    warn_if_discarded("shard", "model", "ptn")
    return model


def _put(value: Any, sharding: NamedSharding) -> Any:
    if isinstance(value, Undrawn):
        return dataclasses.replace(value, placement=sharding)
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(sharding=sharding)
    return device_put(value, sharding)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A mesh, the rules for a model's arrays, and how a batch is split."""

    mesh: Mesh
    rules: tuple[tuple[str, PartitionSpec | str], ...]
    batch: PartitionSpec

    @classmethod
    def of(cls, mesh: Any, rules: Rules, batch: PartitionSpec | None) -> Self:
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise TypeError(
                f"Expected a mesh, not {describe(mesh)}. "
                "Use jax.make_mesh((jax.device_count(),), ('data',))."
            )
        if not isinstance(rules, Mapping | None):
            raise TypeError(f"Sharding rules are a dict by name, such as {{'*': {rules!r}}}.")
        if not isinstance(batch, PartitionSpec | None):
            raise TypeError(f"batch_sharding must be a PartitionSpec, not {batch!r}.")
        first = "data" if "data" in mesh.axis_names else mesh.axis_names[0]
        batch = PartitionSpec(first) if batch is None else batch
        for name, rule in [*(rules or {}).items(), ("the batch", batch)]:
            if not isinstance(rule, PartitionSpec | str):
                raise TypeError(
                    f"The rule for {name} must be a PartitionSpec or an axis name, not {rule!r}."
                )
            for axis in [rule] if isinstance(rule, str) else jax.tree.leaves(tuple(rule)):
                if axis not in mesh.axis_names:
                    raise ValueError(
                        f"The rule for {name} names the axis {axis!r}, which the mesh lacks. "
                        f"Use one of {mesh.axis_names}."
                    )
        return cls(mesh, tuple((rules or {}).items()), batch)

    def ways(self, axes: Any) -> int:
        return math.prod(self.mesh.shape[axis] for axis in jax.tree.leaves(axes))

    def divides(self, spec: PartitionSpec, shape: Shape) -> bool:
        pairs = zip(shape, spec, strict=False)
        return len(spec) <= len(shape) and all(n % self.ways(axes) == 0 for n, axes in pairs)

    def by_entry(self, model: Module, must_match: bool = False) -> dict[Entry, PartitionSpec]:
        """The spec of each array of a draft."""
        entries, specs = array_entries(model), dict[Entry, PartitionSpec]()
        scanned = {each.stored_name: dict(each.indices) for each in unrolled_arrays(model)}
        for glob, rule in self.rules:
            try:
                names = {glob} if glob in entries else match_names(entries, glob, True, "rule")
            except ValueError:
                if must_match:
                    raise
                continue
            free = sorted(name for name in names if entries[name] not in specs)
            if must_match and not free and glob != "*":
                raise ValueError(f"Earlier rules take all that {glob!r} matches. Put it first.")
            for name in free:
                shape = entries[name].value.shape
                spec = self._spec(name, shape, scanned.get(name, ()), glob, rule)
                specs.setdefault(entries[name], spec)
        return {entry: specs.get(entry, WHOLE) for entry in entries.values()}

    def _spec(
        self, name: str, shape: Shape, scanned: Any, glob: str, rule: PartitionSpec | str
    ) -> PartitionSpec:
        if isinstance(rule, str):
            fitting = [axis for axis, size in enumerate(shape) if size % self.ways(rule) == 0]
            fitting = [axis for axis in fitting if axis not in scanned]  # a scan needs it whole
            longest = max(fitting, key=shape.__getitem__, default=None)
            return WHOLE if longest is None else PartitionSpec(*[None] * longest, rule)
        if not self.divides(rule, shape):
            raise ValueError(
                f"{name} has shape {shape}, which the rule {glob!r}: {rule} cannot split over a "
                f"mesh of {dict(self.mesh.shape)}. Put a rule for it first, such as P()."
            )
        return rule

    def of_model(self, model: Module) -> dict[str, tuple[Shape, PartitionSpec]]:
        with editing(model) as draft:
            specs = self.by_entry(draft)
            return {n: (e.value.shape, specs[e]) for n, e in array_entries(draft).items()}

    def of_optimizer(self, optimizer: Any, model: Module) -> Any:
        """An array of the state lies as does the parameter whose name and shape it has."""
        known, prefix = self.of_model(model), "members." * optimizer._per_member

        def spec(path: tuple[Any, ...], leaf: Any) -> PartitionSpec:
            names = (prefix + str(getattr(key, "key", "")) for key in path)
            found = (known[name] for name in names if name in known)
            return next((spec for shape, spec in found if shape == leaf.shape), WHOLE)

        specs = jax.tree.leaves(jax.tree.map_with_path(spec, optimizer.state))
        return jax.tree.unflatten(jax.tree.structure(optimizer), specs)

    def of_trainer(self, trainer: Any) -> Any:
        known = self.of_model(trainer.model)
        # By position, because one array may be two leaves that lie differently.
        numbered = number_leaves(trainer.model)
        specs = {i: known[dotted(path)][1] for path, _, i in walk_arrays(numbered)}

        def spec(part: Any) -> Any:
            if part is trainer.optimizer:
                return self.of_optimizer(part, trainer.model)
            return jax.tree.map(specs.get, numbered) if part is trainer.model else whole(part)

        return jax.tree.map(spec, trainer, is_leaf=lambda part: part is not trainer)

    def of_rows(self, shape: Shape) -> PartitionSpec:
        """An array of a batch that does not divide is whole on every device."""
        spec = PartitionSpec(*tuple(self.batch)[: len(shape)])
        return spec if self.divides(spec, shape) else WHOLE

    def placed(self, tree: Any) -> Any:
        """A batch on the mesh. One that is on it already stays as it is."""

        def put(leaf: Any) -> Any:
            there = is_traced(leaf) or getattr(getattr(leaf, "sharding", 0), "mesh", 0) == self.mesh
            if there or not hasattr(leaf, "shape"):
                return leaf
            return device_put(leaf, NamedSharding(self.mesh, self.of_rows(leaf.shape)))

        return jax.tree.map(put, tree)

    def run(self, function: Callable[..., Any], specs: Callable[[Any], Any], *args: Any) -> Any:
        return with_auto_axes(self.mesh, function, specs, *args)


def rules_of(model: Any, mesh: Any) -> dict[str, PartitionSpec]:
    """Rules that leave in place the arrays that are split over `mesh` already."""
    found = walk_arrays(model) if isinstance(model, Module) else ()
    shardings = {dotted(at): getattr(x, "sharding", None) for at, _, x in found if not is_traced(x)}
    on_mesh = {
        n: s for n, s in shardings.items() if isinstance(s, NamedSharding) and s.mesh == mesh
    }
    return {name: sharding.spec for name, sharding in on_mesh.items() if any(sharding.spec)}


def whole(tree: Any) -> Any:
    return jax.tree.map(lambda _: WHOLE, tree)
