"""A model's arrays as a flat dict by dotted name, on the way out and on the way in.

Everything that writes arrays into a model by name takes the same five steps:

1. A `Source` offers arrays by name, from a dict or from a file.
2. `Source.renamed` turns its names into the model's.
3. A check compares the names and shapes with the model's `Targets`. No array has been read yet.
4. Each array is read, and goes through the caller's `transform`.
5. `load_arrays` writes it into the draft.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import (
    detach,
    device_put,
    dotted,
    is_array,
    is_inexact,
    is_traced,
    nearest,
    printable,
    same_values,
    to_jax,
    warn_user,
)
from pytreenet.core.differing import differing_names, make_plain, make_room_for_numbers
from pytreenet.core.drafts import Entry, draft_of
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node
from pytreenet.core.rng import derive_key
from pytreenet.core.traversal import (
    ShownArray,
    View,
    array_entries,
    by_name,
    has_open_shapes,
    own_arrays,
    require_built,
    require_initialised,
    shown_modules,
    unrolled_arrays,
    walk_arrays,
    walk_nodes,
)

Shape = tuple[int, ...]

# From an array's name, its value and the entry that it goes to: the value to write.
Transform = Callable[[str, Any, Entry], Any]


# On the way out


def trainable_arrays(root: Node) -> dict[str, Any]:
    require_initialised(root)
    return by_name(
        (path, value)
        for path, role, value in walk_arrays(root)
        if not (role.buffer or role.frozen) and (is_inexact(value) or not is_array(value))
    )


def export_state(root: Node, keep_vars: bool) -> dict[str, Any]:
    """`Module.state_dict`."""

    def exported(value: Any, dtype: Any) -> Any:
        if keep_vars or not isinstance(value, jax.Array | np.ndarray):
            return value
        return detach(value) if dtype is None else value.astype(dtype)

    require_initialised(root)
    stored = by_name(
        (path, exported(value, role.export))
        for path, role, value in walk_arrays(root, aliases=True)
        if role.persistent
    )
    unrolled = unrolled_arrays(root)
    if not unrolled:
        return stored
    return by_name(
        ((array.name,), array.cut_from(stored[array.stored_name]))
        for array in unrolled
        if array.stored_name in stored
    )


def tree_equal(first: Any, second: Any) -> bool:
    """Whether two models, or any pytrees, have equal structures, shapes, dtypes and values.

    NaN equals NaN here, so a model always equals itself. The values must be concrete.
    """
    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    return structure == other and all(map(same_values, ours, theirs))  # type: ignore[operator]


# A layer's own rules


class LoadingRules:
    """A mixin for a layer that also reads files of older versions of itself.

    `load_state_dict` and `ptn.load` follow its rules, wherever the layer is in a model.

    >>> class Scale(extend.LoadingRules, ptn.Module):
    ...     weight: jax.Array
    ...     def rename_on_load(self, name):
    ...         return "weight" if name == "gamma" else name
    >>> float(nn.Sequential(Scale(1.0)).load_state_dict({"0.gamma": 2.0})[0].weight)
    2.0
    """

    __slots__ = ()

    def rename_on_load(self, name: str) -> str | None:
        """Today's name for the array that a file calls `name`, or None to drop that array.

        Both names start at this layer, as those of its own `state_dict` do.
        """
        return name

    def optional_on_load(self) -> Iterable[str]:
        """The names of this layer's arrays that a file may lack.

        Such an array keeps its value. If `init` has not drawn it, it is drawn with a fixed key.
        """
        return ()


def renaming_layers(root: Node) -> dict[str, Any]:
    """The layers that have a `rename_on_load` of their own, under each name that a file may use."""

    def renames(node: Node) -> bool:
        is_mixed_in = isinstance(node, LoadingRules)
        return is_mixed_in and type(node).rename_on_load is not LoadingRules.rename_on_load  # type: ignore[attr-defined]

    if not any(renames(node) for _, node in walk_nodes(root, aliases=True)):
        return {}
    return {
        dotted(module.path): module.node
        for view in (View.STORED, View.STATE_DICT)
        for module in shown_modules(root, view)
        if renames(module.node)
    }


def renamed_by_layers(layers: Mapping[str, Any], name: str) -> str | None:
    """`name` after the rule of each of the `layers` that it lies in, the outermost layer first."""
    if not layers or not isinstance(name, str):
        return name
    start = 0
    while True:
        prefix = name[:start]
        layer = layers.get(prefix.removesuffix("."))
        if layer is not None:
            # Through the class, because a field of the layer might have the method's name.
            inner = type(layer).rename_on_load(layer, name[start:])
            if inner is None:
                return None
            name = prefix + inner
        start = name.find(".", start) + 1
        if start == 0:
            return name


def _optional_names(root: Node) -> set[str]:
    """A number such as a dropout rate is optional too, since a plain model's file has none."""
    return differing_names(root) | {
        dotted((*path, name))
        for path, node in walk_nodes(root, aliases=True)
        if isinstance(node, LoadingRules)
        for name in type(node).optional_on_load(node)
    }


# On the way in


def _ignore(placements: Mapping[str, Any]) -> None:
    pass


def _as_jax(value: Any, name: str) -> Any:
    return to_jax(value, printable(name))


@dataclasses.dataclass(frozen=True)
class Source:
    """Arrays by name. Their shapes can be known without reading them."""

    names: Collection[str]
    shape_of: Callable[[str], Shape]
    read: Callable[[str], Any]
    # This is told which arrays will be read, and the device or sharding that each one goes to.
    prefetch: Callable[[Mapping[str, Any]], None] = _ignore

    @classmethod
    def of_dict(cls, arrays: Mapping[str, Any], method: str) -> Self:
        if not isinstance(arrays, Mapping):
            raise TypeError(
                f"{method} takes a dict of arrays by name, not {type(arrays).__name__}. "
                "Pass model.state_dict()."
            )

        def shape_of(name: str) -> Shape:
            value = arrays[name]
            return tuple(value.shape if hasattr(value, "shape") else _as_jax(value, name).shape)

        return cls(arrays.keys(), shape_of, arrays.__getitem__)

    def renamed(self, rename: Callable[[str], str | None]) -> "Source":
        """The same arrays under new names. Where `rename` gives None, the array is dropped."""
        old_names = old_names_by_new(self.names, rename)
        return Source(
            old_names.keys(),
            lambda name: self.shape_of(old_names[name]),
            lambda name: self.read(old_names[name]),
            lambda placements: self.prefetch({old_names[n]: p for n, p in placements.items()}),
        )

    def transposed(self, is_chosen: Callable[[str], Any]) -> "Source":
        """The same arrays, of which the chosen ones have their axes reversed."""
        return Source(
            self.names,
            lambda name: self.shape_of(name)[::-1] if is_chosen(name) else self.shape_of(name),
            lambda name: self.read(name).T if is_chosen(name) else self.read(name),
        )


def old_names_by_new(names: Iterable[str], rename: Callable[[str], str | None]) -> dict[str, str]:
    old_names: dict[str, str] = {}
    for old in names:
        new = rename(old)
        if new is not None and old_names.setdefault(new, old) != old:
            raise ValueError(
                f"rename maps both {printable(old_names[new])} and {printable(old)} to "
                f"{printable(new)}, as if they are the same parameter. Drop one."
            )
    return old_names


class Targets:
    """The arrays of a draft that a source with the names `given` may fill.

    A numbered stack may come whole, as `body.block.weight`, or block by block, as `body.0.weight`
    and so on. `shown` has the entries to compare the source with, in whichever form it uses. The
    entry of one block is a stand-in with the block's shape.

    If there is a `wanted`, only the arrays that it names in either form take part.
    """

    def __init__(
        self, root: Node, given: Container[str], wanted: Container[str] | None = None
    ) -> None:
        self.root = root
        self.all_entries = array_entries(root)
        self._blocks: dict[str, dict[str, ShownArray]] = {}
        for array in unrolled_arrays(root):
            if array.indices and array.stored_name not in given:
                self._blocks.setdefault(array.stored_name, {})[array.name] = array
        self.stored = {
            name: entry
            for name, entry in self.all_entries.items()
            if wanted is None or name in wanted or self._is_among(name, wanted)
        }
        self.shown = self._shown_entries()

    def shown_names(self, stored_name: str) -> Iterable[str]:
        return self._blocks.get(stored_name, [stored_name])

    def _is_among(self, stored_name: str, names: Container[str]) -> bool:
        return any(name in names for name in self.shown_names(stored_name))

    def _shown_entries(self) -> dict[str, Entry]:
        shown: dict[str, Entry] = {}
        stand_ins: dict[Any, Entry] = {}  # Tied arrays share their stand-ins too.
        for stored_name, entry in self.stored.items():
            if stored_name not in self._blocks:
                shown[stored_name] = entry
            for name, block in self._blocks.get(stored_name, {}).items():
                stack_axes = dict(block.indices)
                shape = tuple(n for i, n in enumerate(entry.value.shape) if i not in stack_axes)
                undrawn = Undrawn(shape, entry.value.dtype, _never_drawn)
                stand_in = dataclasses.replace(entry, value=undrawn)
                shown[name] = stand_ins.setdefault((entry, block.indices), stand_in)
        return shown

    def optional(self) -> set[str]:
        """The shown names that a source may lack."""
        return {name for each in _optional_names(self.root) for name in self.shown_names(each)}

    def reached_by(self, names: Container[str]) -> dict[str, Entry]:
        """The stored arrays that these shown names fill, wholly or in part."""
        return {name: e for name, e in self.stored.items() if self._is_among(name, names)}

    def assemble(self, stored_name: str, given: Container[str], read: Callable[[str], Any]) -> Any:
        """A stored array's new value. Blocks that are not `given` keep their old values."""
        if stored_name not in self._blocks:
            return read(stored_name)
        blocks, old = self._blocks[stored_name], self.stored[stored_name].value
        left_out = [name for name in blocks if name not in given]
        if left_out and isinstance(old, Undrawn):
            raise ValueError(
                f"{printable(left_out[0])} is not given, and a scan's blocks are drawn all at "
                "once. Call init before you load only some of them."
            )
        by_indices = {
            block.indices: _as_jax(read(name), name) if name in given else block.cut_from(old)
            for name, block in blocks.items()
        }
        return _stack_blocks(by_indices)

    def draw_the_rest(self, only_optional: bool = False) -> None:
        """Draw the optional and the unsaved arrays that are undrawn, so that no `init` is due."""
        optional = _optional_names(self.root)
        for name, entry in self.all_entries.items():
            is_wanted = name in optional or not (only_optional or name in self.stored)
            if is_wanted and isinstance(entry.value, Undrawn) and None not in entry.value.shape:
                key = jax.random.key(0)
                key = derive_key(key, name) if name in optional else key
                entry.value = entry.value._draw(key, name)


def _never_drawn(*args: Any) -> NoReturn:
    raise AssertionError("A stand-in is never drawn.")


def _stack_blocks(blocks: Mapping[Any, Any]) -> Any:
    """One array from its blocks, which are keyed by their `ShownArray.indices`."""
    axes = [axis for axis, _ in next(iter(blocks))]
    sizes = [index + 1 for _, index in max(blocks)]
    rows = jnp.stack([blocks[indices] for indices in sorted(blocks)])
    return jnp.moveaxis(rows.reshape(*sizes, *rows.shape[1:]), range(len(axes)), axes)


def check_fit(targets: Targets, source: Source, strict: bool, fix: str | None = None) -> None:
    """Raise one error that lists every misfit. Without `strict`, names that differ only warn."""
    given = {name: entry for name, entry in targets.shown.items() if name in source.names}
    covered = set(given.values())  # One name of a tied array is enough.
    optional = targets.optional()
    missing = [n for n, e in targets.shown.items() if e not in covered and n not in optional]
    unexpected = [name for name in source.names if name not in targets.shown]
    skipped = [
        f"{label}: {', '.join(map(str, names))}"
        for label, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    wrong_sizes = [
        f"wrong size: {problem}"
        for name, entry in given.items()
        if (problem := _wrong_size(name, entry, source.shape_of(name)))
    ]
    problems = [*skipped, *wrong_sizes] if strict else wrong_sizes
    if problems:
        if fix is None:
            fix = "Build the model as it was saved" + (
                "." if wrong_sizes else ", or pass strict=False."
            )
        title = f"The state does not fit {type(targets.root).__name__}."
        raise ValueError("\n  ".join(map(printable, [title, *problems, fix])))
    if skipped:
        warn_user(f"These keys were skipped. {'; '.join(skipped)}. {fix or ''}".strip())


def _wrong_size(name: str, entry: Entry, shape: Shape) -> str | None:
    wanted = getattr(entry.value, "shape", shape)
    sizes = zip(wanted, shape, strict=False)
    if len(wanted) == len(shape) and all(want in (None, size) for want, size in sizes):
        return None
    return f"{printable(name)} of shape {shape}, where the model has {wanted}"


def load_arrays(
    targets: Targets,
    source: Source,
    *,
    keeps_dtype: Callable[[Any, Any], bool],
    keeps_device: bool,
    transform: Transform | None = None,
) -> None:
    """Read the arrays of a checked source one at a time, and write them into the draft.

    A new value takes the old one's dtype unless `keeps_dtype(new, old)`, and the old one's device
    unless `keeps_device`.
    """
    given = {name: entry for name, entry in targets.shown.items() if name in source.names}
    source.prefetch({name: placement_of(entry.value) for name, entry in given.items()})

    def read(name: str) -> Any:
        value = source.read(name)
        return value if transform is None else transform(name, value, given[name])

    lazy_layers = [node for _, node in walk_nodes(targets.root) if has_open_shapes(node)]
    written: dict[Entry, str] = {}
    # Reading an array takes room for a few copies of it. The largest go first, while there is most.
    reached = targets.reached_by(given)
    for name in sorted(reached, key=lambda name: -_known_size(reached[name].value)):
        entry = reached[name]
        old, new = entry.value, _as_jax(targets.assemble(name, given, read), name)
        if isinstance(new, jax.Array) and hasattr(old, "dtype"):
            if new.dtype != old.dtype and not keeps_dtype(new, old):
                new = new.astype(old.dtype)
            if not keeps_device and (placement := placement_of(old)) and not is_traced(new):
                new = device_put(new, placement)
        if entry not in written:
            entry.value, written[entry] = new, name
        elif not (is_traced(new) or is_traced(old) or same_values(old, new)):
            raise ValueError(
                f"{printable(written[entry])} and {printable(name)} are tied but were given "
                "different values. Leave one of the two out."
            )
    for node in lazy_layers:  # A lazy layer that now has all of its arrays needs no `build`.
        if not any(isinstance(value, Undrawn) for _, _, value in own_arrays(node)):
            draft_of(node).settings = draft_of(node).settings._replace(unbuilt=None)


def _known_size(value: Any) -> int:
    """The number of a leaf's elements, where an axis that a lazy layer leaves open counts as 1."""
    return math.prod(size for size in getattr(value, "shape", ()) if isinstance(size, int))


def placement_of(value: Any) -> Any:
    """The device or sharding that a leaf has been put on, or None if JAX may choose."""
    if isinstance(value, Undrawn):
        return value.placement
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.sharding
    is_placed = isinstance(value, jax.Array) and not is_traced(value) and value.committed
    return value.sharding if is_placed else None


def _still_trains(new: Any, old: Any) -> bool:
    """An integer in a float's place would stop training, and `jax.grad` of the model."""
    return is_inexact(new) or not is_inexact(old)


def replace_arrays(root: Node, arrays: Mapping[str, Any]) -> None:
    """`Module.with_arrays`. Values keep their dtypes, unless that would make a float an int."""
    source = Source.of_dict(arrays, "with_arrays")
    targets = Targets(root, source.names)
    for name in source.names:
        if name not in targets.shown:
            require_built(root)
            hint = nearest(name, targets.shown)
            raise KeyError(f"{type(root).__name__} has no array {name!r}.{hint}")
        if problem := _wrong_size(name, targets.shown[name], source.shape_of(name)):
            raise ValueError(f"with_arrays cannot use {problem}.")
    load_arrays(targets, source, keeps_dtype=_still_trains, keeps_device=True)


def load_state(
    root: Node,
    source: Source,
    strict: bool = True,
    assign: bool = False,
    *,
    transform: Transform | None = None,
    fix: str | None = None,
) -> None:
    """`Module.load_state_dict`, from any source. `fix` ends the error about a misfit."""
    require_built(root)
    layers = renaming_layers(root)
    source = source.renamed(lambda name: renamed_by_layers(layers, name))
    numbers = make_room_for_numbers(root, source.names)
    persistent = {name for name, e in array_entries(root).items() if e.slot.role.persistent}
    targets = Targets(root, source.names, persistent)
    check_fit(targets, source, strict, fix)
    load_arrays(
        targets,
        source,
        keeps_dtype=lambda new, old: assign and _still_trains(new, old),
        keeps_device=assign,
        transform=transform,
    )
    targets.draw_the_rest()
    make_plain(root, numbers)
