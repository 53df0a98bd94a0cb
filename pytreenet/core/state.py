"""A model's arrays as a flat dict by dotted name, out and in."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.core.arrays import (
    describe,
    detach,
    is_array,
    is_inexact,
    is_traced,
    to_jax,
    to_numpy,
)
from pytreenet.core.drafts import Entry, draft_of
from pytreenet.core.errors import nearest
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node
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
    return by_name((path, shown(role.export, v)) for path, role, v in found if role.persistent)


def put(root: Node, arrays: Mapping[str, Any]) -> None:
    """Write some arrays into a draft. Their dtype stays, unless it would make a float an int."""
    _require_mapping(arrays, "with_arrays")
    entries = _entries(root)
    for name, value in arrays.items():
        if name not in entries:
            require_built(root)
            raise KeyError(f"{type(root).__name__} has no array {name!r}.{nearest(name, entries)}")
        if problem := _misfit(name, entries[name], value):
            raise ValueError(f"with_arrays cannot use {problem}.")
    _write(root, entries, arrays, keep_dtype=True)


def load(root: Node, state: Mapping[str, Any], strict: bool, assign: bool) -> None:
    _require_mapping(state, "load_state_dict")
    require_built(root)
    entries = {name: entry for name, entry in _entries(root).items() if entry.slot.role.persistent}
    given = {name: value for name, value in state.items() if name in entries}
    covered = {entries[name] for name in given}  # one name of a tied array is enough
    missing = [name for name, entry in entries.items() if entry not in covered]
    counters = [name for name in missing if name.rpartition(".")[2] == "num_batches_tracked"]
    missing = [name for name in missing if name not in counters]
    unexpected = [name for name in state if name not in entries]
    skipped = [
        f"{label}: {', '.join(map(str, names))}"
        for label, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    misfits = [p for name, value in given.items() if (p := _misfit(name, entries[name], value))]
    if misfits or (strict and skipped):
        lines = [*(skipped if strict else ()), *(f"wrong size: {problem}" for problem in misfits)]
        fix = "Build the model as it was saved" + ("." if misfits else ", or pass strict=False.")
        raise ValueError(
            "\n  ".join([f"The state does not fit {type(root).__name__}.", *lines, fix])
        )
    if skipped:
        warnings.warn(f"load_state_dict skipped these keys. {'; '.join(skipped)}", stacklevel=4)
    given |= {name: 0 for name in counters if isinstance(entries[name].value, Undrawn)}
    _write(root, entries, given, keep_dtype=assign)

    # What a state dict never holds is drawn here, so that a full load needs no `init`.
    for name, entry in _entries(root).items():
        value = entry.value
        if isinstance(value, Undrawn) and name not in entries and None not in value.shape:
            entry.value = to_jax(value.init(jax.random.key(0), value.shape, value.dtype), name)


def _require_mapping(arrays: Any, method: str) -> None:
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"{method} takes a dict of arrays by name, not {type(arrays).__name__}. "
            "Pass model.state_dict()."
        )


def _entries(root: Node) -> dict[str, Entry]:
    """Sources before their aliases."""
    where = places(root).items()
    ordered = sorted(
        where, key=lambda p: p[1][0].entries[p[1][1]].is_alias(p[1][0].entries, p[1][1])
    )
    return {name: draft.entries[key] for name, (draft, key) in ordered}


def _misfit(name: str, entry: Entry, value: Any) -> str | None:
    shape = tuple(value.shape) if hasattr(value, "shape") else to_numpy(value, name).shape
    wanted = getattr(entry.value, "shape", shape)
    if len(wanted) == len(shape) and all(
        w in (None, s) for w, s in zip(wanted, shape, strict=True)
    ):
        return None
    return f"{name} of shape {shape}, where the model has {wanted}"


def _write(
    root: Node, entries: dict[str, Entry], arrays: Mapping[str, Any], keep_dtype: bool
) -> None:
    waiting = [node for _, node in nodes(root) if has_open_shapes(node)]
    written: dict[Entry, str] = {}
    for name, entry in entries.items():
        if name not in arrays:
            continue
        old, new = entry.value, to_jax(arrays[name], name)
        if isinstance(new, jax.Array) and hasattr(old, "dtype"):
            if not keep_dtype or (is_inexact(old) and not is_inexact(new)):
                new = new if new.dtype == old.dtype else new.astype(old.dtype)
            if not keep_dtype and (placement := _placement(old)) and not is_traced(new):
                new = jax.device_put(new, placement)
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


def _placement(value: Any) -> Any:
    if isinstance(value, Undrawn):
        return value.placement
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
