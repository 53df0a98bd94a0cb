"""Sharding over a mesh: a model's arrays by name, and from those a whole trainer's."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pytreenet._base import (
    describe,
    device_put,
    dotted,
    is_traced,
    printable,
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
    is_shared,
    match_names,
    number_leaves,
    unrolled_arrays,
    walk_arrays,
)
from pytreenet.training import members
from pytreenet.training.average import Average
from pytreenet.training.batch_axis import Batch, BatchAxis
from pytreenet.training.optimizer import Optimizer, held_trees
from pytreenet.training.optimizers import map_optimizers, optimizer_for

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

M = TypeVar("M", bound=Module)
T = TypeVar("T")

Rule = PartitionSpec | str
Rules = Mapping[str, Rule] | None
Shape = tuple[int, ...]

REPLICATED = PartitionSpec()
AXIS_ZERO = BatchAxis()


def shard(model: M, mesh: Mesh, rules: Rules = None, *, inputs: tuple[Any, ...] = ()) -> M:
    """The model with its arrays on `mesh`. What `init` or `load` fills later goes straight there.

    `rules` maps dotted paths or globs to a `PartitionSpec`, or to the name of a mesh axis, which
    splits an array's longest axis that it divides. The first match counts, and an array with none
    is copied to every device. Lazy layers need `inputs`, the example inputs, to be built from.
    """
    if not isinstance(model, Module):
        raise TypeError(f"shard takes a module, not {describe(model)}. Use jax.device_put.")
    plan = ShardingPlan.checked(mesh, rules, None)
    with editing(model) as model:
        if has_lazy_layers(model):
            if not isinstance(inputs, tuple) or not inputs:
                raise ValueError(
                    f"This {type(model).__name__} has lazy layers, whose shapes are not known yet. "
                    "Pass its example inputs as a tuple: inputs=(x,)."
                )
            build_lazy_layers(model, (inputs, {}))
        for entry, spec in plan.specs_by_entry(model, must_match=True).items():
            entry.value = _with_sharding(entry.value, NamedSharding(mesh, spec))
    warn_if_discarded("shard", "model", "ptn")
    return model


def _with_sharding(value: Any, sharding: NamedSharding) -> Any:
    if isinstance(value, Undrawn):
        return dataclasses.replace(value, placement=sharding)
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(sharding=sharding)
    return device_put(value, sharding)


@dataclasses.dataclass(frozen=True)
class ShardingPlan:
    """A mesh, the rules for a model's arrays, and the spec by which a batch is sharded.

    That spec starts at each array's `batch_axis`. A user's own spec starts at axis 0, whatever
    the trainer's batch axis.
    """

    mesh: Mesh
    rules: tuple[tuple[str, Rule], ...]
    batch: PartitionSpec
    batch_axis: BatchAxis = AXIS_ZERO

    @classmethod
    def checked(
        cls, mesh: Any, rules: Rules, batch: PartitionSpec | None, batch_axis: BatchAxis = AXIS_ZERO
    ) -> Self:
        """The plan for a user's arguments."""
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise TypeError(
                f"Expected a mesh, not {describe(mesh)}. "
                "Use jax.make_mesh((jax.device_count(),), ('data',))."
            )
        if not isinstance(rules, Mapping | None):
            raise TypeError(f"Sharding rules are a dict by name, such as {{'*': {rules!r}}}.")
        if not isinstance(batch, PartitionSpec | None):
            raise TypeError(f"batch_sharding must be a PartitionSpec, not {batch!r}.")
        if batch is None:
            batch = PartitionSpec("data" if "data" in mesh.axis_names else mesh.axis_names[0])
        else:
            batch_axis = AXIS_ZERO
        pairs = tuple((rules or {}).items())
        for name, rule in [*pairs, ("the batch", batch)]:
            _check_rule(name, rule, mesh)
        return cls(mesh, pairs, batch, batch_axis)

    def __reduce__(self) -> tuple[Any, ...]:
        """A device does not pickle, so a pickle has the devices' ids."""
        mesh = self.mesh.device_ids, self.mesh.axis_names, self.mesh.axis_types
        return _restored_plan, (*mesh, self.rules, self.batch, self.batch_axis)

    def _shard_count(self, mesh_axes: Any) -> int:
        """Into how many shards one entry of a spec cuts its axis: None, a name, or several."""
        return math.prod(self.mesh.shape[axis] for axis in jax.tree.leaves(mesh_axes))

    def _divides(self, spec: PartitionSpec, shape: Shape) -> bool:
        if len(spec) > len(shape):
            return False
        pairs = zip(shape, spec, strict=False)
        return all(size % self._shard_count(mesh_axes) == 0 for size, mesh_axes in pairs)

    # A model, its optimizer and its trainer

    def specs_by_entry(self, draft: Module, must_match: bool = False) -> dict[Entry, PartitionSpec]:
        """The spec of each array of a draft. With `must_match`, a useless rule is an error.

        The first rule that matches an array counts. On a mesh whose axis "model" has two devices,
        `{"0.bias": P(), "0": "model"}` replicates `0.bias`, and gives `P(None, "model")` to a
        `0.weight` of shape (4, 6). It replicates `1.weight` too, which no rule matches.
        """
        entries = array_entries(draft)
        scan_axes = {each.stored_name: dict(each.indices) for each in unrolled_arrays(draft)}
        specs: dict[Entry, PartitionSpec] = {}
        for glob, rule in self.rules:
            try:
                names = {glob} if glob in entries else match_names(entries, glob, True, "rule")
            except ValueError:
                if must_match:
                    raise
                continue
            unclaimed = sorted(name for name in names if entries[name] not in specs)
            if must_match and not unclaimed and glob != "*":
                raise ValueError(f"Earlier rules take all that {glob!r} matches. Put it first.")
            for name in unclaimed:
                entry = entries[name]
                shape = entry.value.shape
                if isinstance(rule, str):
                    spec = self._along_longest_axis(rule, shape, scan_axes.get(name, ()))
                elif is_shared(entry.slot.role, entry.value) and not self._divides(rule, shape):
                    spec = PartitionSpec(None, *rule[1:])  # Every member needs its one row.
                else:
                    spec = rule
                if not self._divides(spec, shape):
                    raise ValueError(
                        f"{printable(name)} has shape {shape}, which the rule {glob!r}: {rule} "
                        f"cannot split over a mesh of {dict(self.mesh.shape)}. "
                        "Put a rule for it first, such as P()."
                    )
                specs.setdefault(entry, spec)  # A tied array has several names.
        return {entry: specs.get(entry, REPLICATED) for entry in entries.values()}

    def _along_longest_axis(
        self, mesh_axis: str, shape: Shape, scan_axes: Collection[int]
    ) -> PartitionSpec:
        """Shard the longest axis that divides evenly, but never an axis that a scan runs over."""
        shards = self._shard_count(mesh_axis)
        candidates = [
            axis for axis, size in enumerate(shape) if size % shards == 0 and axis not in scan_axes
        ]
        if not candidates:
            return REPLICATED
        longest = max(candidates, key=lambda axis: shape[axis])
        axes_before = [None] * longest
        return PartitionSpec(*axes_before, mesh_axis)

    def _shapes_and_specs(self, model: Module) -> dict[str, tuple[Shape, PartitionSpec]]:
        with editing(model) as draft:
            specs = self.specs_by_entry(draft)
            entries = array_entries(draft)
            return {name: (entry.value.shape, specs[entry]) for name, entry in entries.items()}

    def _model_specs(self, model: Module) -> Any:
        """A pytree like `model`, with a spec for each leaf."""
        by_name = self._shapes_and_specs(model)
        # We go by position, because one array may be two leaves that are sharded differently.
        numbered = number_leaves(model)
        specs = {number: by_name[dotted(path)][1] for path, _, number in walk_arrays(numbered)}
        return jax.tree.map(specs.get, numbered)

    def _optimizer_specs(self, optimizer: Module, model: Module) -> Any:
        return map_optimizers(
            lambda each: self._specs_like(model, each, held_trees(each)), optimizer
        )

    def _specs_like(self, model: Module, holder: Optimizer | Average, trees: Any) -> Any:
        """Each array in `trees` is sharded like the parameter whose name and shape it has."""
        parameters, prefix = self._shapes_and_specs(model), members.name_prefix(model)

        def spec_of(path: tuple[Any, ...], leaf: Any) -> PartitionSpec:
            for step in path:
                name = prefix + str(getattr(step, "key", ""))
                if name in parameters:
                    shape, spec = parameters[name]
                    if shape == leaf.shape:
                        return spec
            return REPLICATED

        specs = jax.tree.leaves(jax.tree.map_with_path(spec_of, trees))
        return jax.tree.unflatten(jax.tree.structure(holder), specs)

    def trainer_specs(self, trainer: "Trainer") -> Any:
        """A pytree like `trainer`. All but its model, optimizer and average is replicated."""

        def specs_of(field: Any) -> Any:
            if field is trainer.optimizer:
                return self._optimizer_specs(field, trainer.model)
            if isinstance(field, Average):
                return self._specs_like(trainer.model, field, field.arrays)
            if field is trainer.model:
                return self._model_specs(field)
            return jax.tree.map(lambda _: REPLICATED, field)

        return jax.tree.map(specs_of, trainer, is_leaf=lambda node: node is not trainer)

    def model_and_optimizer(self, model: M, tx: Any, whole_stacks: bool = False) -> tuple[M, Any]:
        """The sharded model, and a new optimizer whose state is never whole on any device."""

        def construct(model: Module) -> Any:
            return optimizer_for(model, tx, whole_stacks)

        jax.eval_shape(lambda: construct(model))  # This raises the optimizer's errors first.
        model = shard(model, self.mesh, dict(self.rules))

        def make_optimizer(model: Module) -> Any:
            specs_of = functools.partial(self._optimizer_specs, model=model)
            return with_auto_axes(self.mesh, construct, specs_of, model)

        # The rule may not read the model's values, but the model tells `jit` which devices to use.
        return model, jax.jit(make_optimizer, keep_unused=True)(model)

    def back_on_mesh(self, trainer: "Trainer") -> "Trainer":
        """A trainer that comes from a pickle has all of its arrays on one device."""
        if getattr(getattr(trainer.steps, "sharding", None), "mesh", None) == self.mesh:
            return trainer

        def place(array: Any, spec: PartitionSpec) -> Any:
            return device_put(array, NamedSharding(self.mesh, spec))

        placed: Trainer = jax.tree.map(place, trainer, self.trainer_specs(trainer))
        return placed

    def replicate(self, tree: T) -> T:
        sharding = NamedSharding(self.mesh, REPLICATED)
        copies: T = jax.tree.map(lambda leaf: device_put(leaf, sharding), tree)
        return copies

    # Batches

    def shards_per_batch(self) -> int:
        """Into how many shards the examples of a batch are cut."""
        return self._shard_count(tuple(self.batch)[:1])

    def batch_array_spec(self, shape: Shape, examples_axis: int) -> PartitionSpec:
        """An array of a batch that does not divide evenly is replicated."""
        axes_before = [None] * (0 if self.batch_axis == AXIS_ZERO else examples_axis)
        spec = PartitionSpec(*[*axes_before, *self.batch][: len(shape)])
        return spec if self._divides(spec, shape) else REPLICATED

    def shard_batch(self, batch: Batch) -> Batch:
        """The batch on the mesh. An array that is on the mesh already stays as it is."""

        def shard_leaf(leaf: Any, axis: int | None) -> Any:
            if is_traced(leaf) or not hasattr(leaf, "shape"):
                return leaf
            sharding = getattr(leaf, "sharding", None)
            if getattr(sharding, "mesh", None) == self.mesh:
                return leaf
            spec = self.batch_array_spec(leaf.shape, axis or 0)
            return device_put(leaf, NamedSharding(self.mesh, spec))

        leaves, structure = jax.tree.flatten(batch)
        axes = self.batch_axis.of_leaves(batch)
        sharded: Batch = jax.tree.unflatten(structure, map(shard_leaf, leaves, axes))
        return sharded


def _restored_plan(ids: np.ndarray, names: Any, types: Any, *fields: Any) -> ShardingPlan:
    """Pickles name this function."""
    by_id = {device.id: device for device in jax.devices()}
    if not by_id.keys() >= set(ids.flat):
        raise ValueError(
            f"The pickled trainer is on the devices {ids.ravel().tolist()}, and this process has "
            f"{list(by_id)}. Use ptn.save, and ptn.load with a trainer for these devices."
        )
    devices = np.array([by_id[number] for number in ids.flat]).reshape(ids.shape)
    return ShardingPlan(Mesh(devices, names, axis_types=types), *fields)


def _check_rule(name: str, rule: Any, mesh: Mesh) -> None:
    if not isinstance(rule, PartitionSpec | str):
        raise TypeError(
            f"The rule for {name} must be a PartitionSpec or an axis name, not {rule!r}."
        )
    axes = [rule] if isinstance(rule, str) else jax.tree.leaves(tuple(rule))
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"The rule for {name} names the axis {axis!r}, which the mesh lacks. "
                f"Use one of {mesh.axis_names}."
            )


def current_rules(model: Any, mesh: Any) -> dict[str, PartitionSpec]:
    """Rules that leave in place the arrays that are sharded over `mesh` already."""
    if not isinstance(model, Module):
        return {}  # `Optimizer` will say what is wrong.
    rules = {}
    for path, _, array in walk_arrays(model):
        sharding = None if is_traced(array) else getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh == mesh and any(sharding.spec):
            rules[dotted(path)] = sharding.spec
    return rules


def run_on_mesh(
    plan: ShardingPlan | None, function: Callable[..., T], trainer: "Trainer", *args: Any
) -> T:
    """`function(trainer, *args)`, inside `jit`. With no plan, it is a plain call.

    A trainer among the results is sharded by the plan, and all other results are replicated.
    """
    if plan is None:
        return function(trainer, *args)

    def is_trainer(node: Any) -> bool:
        return isinstance(node, type(trainer))

    def specs_of(result: Any) -> Any:
        return jax.tree.map(
            lambda node: plan.trainer_specs(node) if is_trainer(node) else REPLICATED,
            result,
            is_leaf=is_trainer,
        )

    result: T = with_auto_axes(plan.mesh, function, specs_of, trainer, *args)
    return result
