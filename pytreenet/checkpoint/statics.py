"""Recording a model's plain static values, and warning when a file is loaded under other ones.

Weights that were trained with two attention heads also fit a model of four, and there they compute
something else. So the manifest has values such as `{"h.0.attn.num_heads": 2}`. It leaves out what a
correct program may change between saving and loading.
"""

import collections
import dataclasses
import enum
import fnmatch
import hashlib
import json
import math
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pytreenet._base import KeyPath, dotted, warn_user
from pytreenet.checkpoint import naming
from pytreenet.checkpoint.used_names import UsedNames
from pytreenet.core import (
    Module,
    Resumable,
    ShownModule,
    View,
    differing_keys,
    exact_values,
    fields_of,
    shown_modules,
)

# A field with such a name says how to train or run a model, and not what its weights mean.
_FREE_NAMES = """
    *drop* *momentum* lr *_lr learning_rate weight_decay init *_init init_* seed padding_idx
    reduction ignore_index label_smoothing
    batch_first batch_size in_axes axis_name max_len max_length max_seq_len *_token_id
    *dtype device *remat* *checkpointing unroll *flash* use_cache chunk_size
    name names *_dir *path verbose debug _ranks
"""
_FREE_FIELD = re.compile("|".join(map(fnmatch.translate, _FREE_NAMES.split())), re.IGNORECASE)
# A layer of such a class does nothing in eval mode, or is no part of the prediction.
_FREE_CLASS = re.compile(r"Drop|Loss$|^Identity$")
_CONFIG_CLASS = re.compile(r"(config|cfg|namespace|args|options|params|settings)$", re.IGNORECASE)

_LONGEST_VALUE = 200  # A value whose JSON has more characters is recorded as a hash.
_DEEPEST_CONFIG = 4
_MOST_REPORTED = 5
_NOT_PLAIN = object()


def record(
    model: Module, view: View, saved: Collection[str], unsaved: Iterable[str]
) -> dict[str, Any]:
    """The manifest's "statics": the values in those modules whose arrays are all `saved`."""
    values = _values_of(model, view)
    whole = naming.within_whole_modules(values, {name: name for name in saved}, unsaved)
    return {name: values[name] for name in whole}


def warn_of_differences(
    path: Path,
    recorded: Mapping[str, Any],
    model: Module,
    array_names: Mapping[str, str | None],
    unfilled: Iterable[str],
) -> None:
    """Warn of each recorded value that differs in `model`, within the modules that came whole.

    `array_names` has the model's name for each of the file's arrays, or None if the array was not
    loaded. `unfilled` has the model's other arrays. So a model that gets a new head may also have a
    new `num_classes`, while the layers of its backbone are still compared.
    """
    names = naming.within_whole_modules(recorded, array_names, unfilled)
    if not names:
        return
    ours: dict[str, Any] = {}
    for view in (View.STORED, View.STATE_DICT):
        ours |= _values_of(model, view) | _differing_values_of(model, view)
    differences = collections.defaultdict(list)  # by the field's own name
    for old, new in names.items():
        if new in ours and _differ(recorded[old], ours[new]):
            text = f"{new} is {recorded[old]!r} in the file and {ours[new]!r} here"
            differences[new.rpartition(".")[2]].append(text)
    if not differences:
        return
    shown = [texts[0] for texts in differences.values()][:_MOST_REPORTED]
    others = sum(map(len, differences.values())) - len(shown)
    if others:
        shown.append(f"and {others} more")
    warn_user(
        f"{path} was saved from a model with other settings, so its weights may compute something "
        f"else in this one: {'; '.join(shown)}. Build the model as it was saved. To change a "
        "setting on purpose, load first and then use replace or apply."
    )


def _differ(first: Any, second: Any) -> bool:
    """Whether two plain values surely differ. A stride of 2 equals one of [2, 2]."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) != len(second) or any(map(_differ, first, second))
    if isinstance(second, list):
        return _differ(second, first)
    if isinstance(first, list):
        return not first or any(_differ(item, second) for item in first)
    if isinstance(first, float) and isinstance(second, float):
        return not math.isclose(first, second, rel_tol=1e-6)  # One may have been a float32.
    if "same" in (first, second):  # Only the layer knows which number this padding stands for.
        return first in (0, "valid") or second in (0, "valid")
    return bool(first != second) and {first, second} != {"valid", 0}


# Finding the values


def _values_of(model: Module, view: View) -> dict[str, Any]:
    """The plain static values that give the model's weights their meaning, by dotted name."""
    modules = [(module.path, module.node) for module in _predicting_modules(model, view)]
    used_names = UsedNames({type(node) for _, node in modules})
    values: dict[str, Any] = {}
    for path, node in modules:
        cls, fields = type(node), fields_of(node)
        is_ours = cls.__module__.startswith("pytreenet.")
        if is_ours and all(slot.static for _, slot, _ in fields):  # This tells ReLU from Tanh.
            values[dotted((*path, "__class__"))] = cls.__name__
        for key, slot, value in fields:
            is_bookkeeping = is_ours and str(key).startswith("_")
            if not slot.static or slot.role.buffer or is_bookkeeping:
                continue
            if key == "padding" and _pads_nothing(node):
                values[dotted((*path, key))] = 0
            elif is_ours or not str(key).isidentifier() or key in used_names:
                values.update(_plain_values((*path, key), value, used_names, _DEEPEST_CONFIG))
    return dict(json.loads(json.dumps(values)))  # Then they are exactly what a file would give.


def _differing_values_of(model: Module, view: View) -> dict[str, Any]:
    """The numbers that differ among a stack's models, as lists."""
    found = {}
    for module in _predicting_modules(model, view):
        for key in differing_keys(module.node):
            if (values := exact_values(module.node, key)) is not None:
                for axis, index in sorted(module.indices, reverse=True):
                    values = np.asarray(values.take(index, axis))
                found[dotted((*module.path, key))] = values.tolist()
    return found


def _pads_nothing(layer: Any) -> bool:
    """Whether the layer's padding is "same" for a kernel of size 1."""
    is_same = isinstance(layer.padding, str) and layer.padding == "same"
    return is_same and not _differ(_as_plain(getattr(layer, "kernel_size", None)), 1)


def _predicting_modules(model: Module, view: View) -> Iterator[ShownModule]:
    """Each module, except for dropout, losses, and a trainer's other parts."""
    skipped: set[KeyPath] = set()
    trainers: set[KeyPath] = set()
    for module in shown_modules(model, view):
        path, parent = module.path, module.parent_path
        is_beside_model = parent in trainers and path != (*parent, "model")
        is_free = _FREE_CLASS.search(type(module.node).__name__) and not any(module.node.children())
        if parent in skipped or is_beside_model or is_free:
            skipped.add(path)
        elif isinstance(module.node, Resumable):
            trainers.add(path)
        else:
            yield module


def _plain_values(
    path: KeyPath, value: Any, used_names: Container[str], depth: int
) -> Iterator[tuple[str, Any]]:
    """The value under its dotted name if it is plain, or else the plain values of a config.

    A config often holds a whole script's options, even its passwords. So only the entries that the
    model's code uses are taken.
    """
    name = str(path[-1])
    is_amount_of_noise = "noise" in name.lower() and isinstance(value, int | float | np.number)
    if _FREE_FIELD.match(name) or is_amount_of_noise:
        return
    entries = _entries_of_config(value)
    if entries is not None:
        for key, entry in entries.items():
            if depth and isinstance(key, str) and key in used_names:
                yield from _plain_values((*path, key), entry, used_names, depth - 1)
    elif (plain := _as_plain(value)) is not _NOT_PLAIN:
        text = json.dumps(plain)
        if len(text) > _LONGEST_VALUE:
            plain = f"{text[:30]}... (hash {hashlib.sha256(text.encode()).hexdigest()[:12]})"
        yield dotted(path), plain


def _entries_of_config(value: Any) -> Mapping[Any, Any] | None:
    """The entries of a dict, a dataclass, a named tuple or another config, or else None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    cls = value if isinstance(value, type) else type(value)  # A class may serve as a config itself.
    return getattr(value, "__dict__", None) if _CONFIG_CLASS.search(cls.__name__) else None


def _as_plain(value: Any) -> Any:
    """The value as JSON holds it, or `_NOT_PLAIN`. A function of JAX's or ours gives its name."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float | np.floating):
        return float(value) if np.isfinite(value) else str(value)
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, list | tuple):
        items = [_as_plain(item) for item in value]
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    # A user's own function may have been renamed, so its name would prove nothing.
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    if package in ("jax", "pytreenet") and callable(value) and not isinstance(value, type):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else _NOT_PLAIN
    return _NOT_PLAIN
