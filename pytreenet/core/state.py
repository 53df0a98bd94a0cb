"""A model's arrays as a flat dict by dotted name, out and in."""

import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.core import meshes
from pytreenet.core.arrays import (
    describe,
    detach,
    is_array,
    is_inexact,
    is_traced,
    to_jax,
)
from pytreenet.core.drafts import Entry, draft_of
from pytreenet.core.errors import nearest
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node
from pytreenet.core.unrolling import Roller, unrolled
from pytreenet.core.walking import (
    by_name,
    has_open_shapes,
    leaves,
    nodes,
    own_leaves,
    places,
    require_built,
    require_initialised,
)

Shape = tuple[int, ...]


def trainable(root: Node) -> dict[str, Any]:
    require_initialised(root)
    return by_name(
        (path, value)
        for path, role, value in leaves(root)
        if not (role.buffer or role.frozen) and (is_inexact(value) or not is_array(value))
    )


def export(root: Node, keep_vars: bool) -> dict[str, Any]:
    def shown(dtype: Any, value: Any) -> Any:
        if keep_vars or not isinstance(value, jax.Array | np.ndarray):
            return value
        return detach(value) if dtype is None else value.astype(dtype)

    require_initialised(root)
    found = leaves(root, aliases=True)
    kept = by_name((path, shown(role.export, v)) for path, role, v in found if role.persistent)
    return unrolled(root, kept)


def put(root: Node, arrays: Mapping[str, Any]) -> None:
    """Write some arrays into a draft. Their dtype stays, unless it would make a float an int."""
    _require_mapping(arrays, "with_arrays")
    real, roller = entries_of(root), Roller(root, arrays)
    entries = roller.spread(real)
    for name, value in arrays.items():
        if name not in entries:
            require_built(root)
            raise KeyError(f"{type(root).__name__} has no array {name!r}.{nearest(name, entries)}")
        if problem := _misfit(name, entries[name], _shape(name, value)):
            raise ValueError(f"with_arrays cannot use {problem}.")
    write(root, *roller.gather(real, arrays, arrays.__getitem__), _can_stand_in, keep_device=True)


def load(root: Node, state: Mapping[str, Any], strict: bool, assign: bool) -> None:
    _require_mapping(state, "load_state_dict")
    require_built(root)
    everything = entries_of(root)
    real = {name: entry for name, entry in everything.items() if entry.slot.role.persistent}
    roller = Roller(root, state)
    entries = roller.spread(real)
    shapes = {name: _shape(name, v) if name in entries else () for name, v in state.items()}
    chosen = fit(root, entries, shapes, strict, stacklevel=5)
    write(
        root,
        *roller.gather(real, chosen, state.__getitem__),
        lambda new, old: assign and _can_stand_in(new, old),
        keep_device=assign,
    )
    fill_unsaved(everything, real)


def fit(
    root: Node,
    entries: dict[str, Entry],
    shapes: Mapping[str, Shape],
    strict: bool,
    stacklevel: int,
    hint: str | None = None,
) -> dict[str, Entry]:
    """The entries that arrays of these names and shapes go to. One error lists every misfit."""
    chosen = {name: entry for name, entry in entries.items() if name in shapes}
    covered = set(chosen.values())  # one name of a tied array is enough
    missing = [n for n, entry in entries.items() if entry not in covered and not _is_counter(n)]
    unexpected = [name for name in shapes if name not in entries]
    skipped = [
        f"{label}: {', '.join(map(str, names))}"
        for label, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    misfits = [p for name, entry in chosen.items() if (p := _misfit(name, entry, shapes[name]))]
    if misfits or (strict and skipped):
        lines = [*(skipped if strict else ()), *(f"wrong size: {problem}" for problem in misfits)]
        fix = "Build the model as it was saved" + ("." if misfits else ", or pass strict=False.")
        title = f"The state does not fit {type(root).__name__}."
        raise ValueError("\n  ".join([title, *lines, hint or fix]))
    if skipped:
        message = f"These keys were skipped. {'; '.join(skipped)}. {hint or ''}"
        warnings.warn(message.strip(), stacklevel=stacklevel)
    return chosen


def write(
    root: Node,
    entries: dict[str, Entry],
    fetch: Callable[[str], Any],
    keep_dtype: Callable[[Any, Any], bool],
    keep_device: bool,
) -> None:
    """Fill the entries one at a time. What a value does not keep, it takes from the model."""
    waiting = [node for _, node in nodes(root) if has_open_shapes(node)]
    written: dict[Entry, str] = {}
    for name, entry in entries.items():
        old, new = entry.value, to_jax(fetch(name), name)
        if isinstance(new, jax.Array) and hasattr(old, "dtype"):
            if new.dtype != old.dtype and not keep_dtype(new, old):
                new = new.astype(old.dtype)
            if not keep_device and (placement := placement_of(old)) and not is_traced(new):
                new = meshes.put(new, placement)
        if entry not in written:
            entry.value, written[entry] = new, name
        elif not (is_traced(new) or is_traced(old) or _same(old, new)):
            raise ValueError(
                f"{written[entry]} and {name} are tied but were given different values. "
                "Leave one of the two out."
            )
    for node in waiting:  # a lazy layer whose open sizes are all known now needs no build
        if not any(isinstance(value, Undrawn) for _, _, value in own_leaves(node)):
            draft_of(node).settings = draft_of(node).settings._replace(unbuilt=None)


def fill_unsaved(everything: dict[str, Entry], saved: Container[str]) -> None:
    """Make what a state need not hold, so that a full load needs no `init`."""
    for name, entry in everything.items():
        value = entry.value
        wanted = name not in saved or _is_counter(name)
        if wanted and isinstance(value, Undrawn) and None not in value.shape:
            entry.value = value.draw(jax.random.key(0), name)


def entries_of(root: Node) -> dict[str, Entry]:
    """A draft's arrays under each of their names, sources before their aliases."""
    found = [(name, draft.entries, key) for name, (draft, key) in places(root).items()]
    found.sort(key=lambda place: place[1][place[2]].is_alias(place[1], place[2]))
    return {name: entries[key] for name, entries, key in found}


def _can_stand_in(new: Any, old: Any) -> bool:
    """An integer in a float's place would stop training, and `jax.grad` of the model."""
    return is_inexact(new) or not is_inexact(old)


def _is_counter(name: str) -> bool:
    """Older PyTorch files have no batch counts, and PyTorch lets that pass."""
    return name.rpartition(".")[2] == "num_batches_tracked"


def _require_mapping(arrays: Any, method: str) -> None:
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"{method} takes a dict of arrays by name, not {type(arrays).__name__}. "
            "Pass model.state_dict()."
        )


def _shape(name: str, value: Any) -> Shape:
    return tuple(value.shape) if hasattr(value, "shape") else to_jax(value, name).shape


def _misfit(name: str, entry: Entry, shape: Shape) -> str | None:
    wanted = getattr(entry.value, "shape", shape)
    sizes = zip(wanted, shape, strict=False)
    if len(wanted) == len(shape) and all(want in (None, size) for want, size in sizes):
        return None
    return f"{name} of shape {shape}, where the model has {wanted}"


def placement_of(value: Any) -> Any:
    if isinstance(value, Undrawn):
        return value.placement
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.sharding
    placed = isinstance(value, jax.Array) and not is_traced(value) and value.committed
    return value.sharding if placed else None


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if not (is_array(first) and is_array(second)):
        return not is_array(first) and not is_array(second) and bool(first == second)
    if describe(first) != describe(second):
        return False
    if jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
        first, second = jax.random.key_data(first), jax.random.key_data(second)
    first, second = np.asarray(first), np.asarray(second)
    return bool(np.all((first == second) | ((first != first) & (second != second))))


def tree_equal(first: Any, second: Any) -> bool:
    """Whether two models, or any pytrees, have equal structures, shapes, dtypes and values.

    NaN equals NaN here, so a model always equals itself. The values must be concrete.
    """
    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    return structure == other and all(map(_same, ours, theirs))  # type: ignore[operator]


def zeros_like(value: Any) -> Any:
    """What `jax.grad` gives for a leaf that the loss does not depend on."""
    return jnp.zeros_like(value) if is_inexact(value) else np.zeros(value.shape, jax.dtypes.float0)
