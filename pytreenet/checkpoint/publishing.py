"""Writing a folder for another library, and telling whether a model still fits its config."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pytreenet._base import KeyPath, dotted, printable
from pytreenet.checkpoint.paths import PathLike, as_path
from pytreenet.checkpoint.saving import saved_arrays, storable
from pytreenet.checkpoint.writing import write_atomically
from pytreenet.core import Module, fields_of, settings_of

# These fields say how a model trains or generates, and change none of its logits in eval mode.
_FREE_FIELDS = {
    *("p", "dropout", "inplace", "momentum", "eos_token_id"),
    *("padding_idx", "scale_grad_by_freq", "sparse"),
}


def save_published(
    folder: PathLike,
    model: Module,
    configs: Mapping[str, Mapping[str, Any]],
    rename: Callable[[str], str | None],
    is_transposed: Callable[[str], Any] | None,
) -> None:
    """Write model.safetensors and JSON files. If that fails, the folder's files stay whole.

    `configs` has the contents of each JSON file, by the file's name.
    `rename` gives the file's name for each of ours, or None to leave the array out.
    `is_transposed(name)` says whether the file has an array's axes reversed, where `name` is ours.
    """
    folder = as_path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"{printable(folder)} is a file. Name a folder.")
    arrays = {}
    for name, (role, value) in saved_arrays(model).items():
        if (stored_name := rename(name)) is not None:
            array = np.asarray(storable(printable(name), role, value, is_orbax=False))
            is_reversed = is_transposed is not None and is_transposed(name)
            arrays[stored_name] = np.asarray(array.T if is_reversed else array, order="C")
    texts = {folder / file: json.dumps(each, indent=2) + "\n" for file, each in configs.items()}
    write_atomically(folder / "model.safetensors", arrays, {"format": "pt"}, texts)


def misfits(
    model: Module, expected: Module, is_same_layer: Callable[[Any, Any], bool]
) -> list[str]:
    """Each way in which `model` would compute something else than `expected` with its weights.

    `is_same_layer(layer, expected_layer)` judges the classes. Modes, freezing, ties, dtypes and
    dropout rates may differ.
    """
    return list(_misfits(model, expected, (), is_same_layer))


def _misfits(
    layer: Any, expected: Any, path: KeyPath, is_same_layer: Callable[[Any, Any], bool]
) -> Iterator[str]:
    name = dotted(path) or "the model"
    if not is_same_layer(layer, expected):
        yield f"{name} is a {type(layer).__name__}, not a plain {type(expected).__name__}"
        return
    if any(hook.when.startswith("forward") for hook in settings_of(layer).hooks):
        yield f"{name} has a forward hook"
    ours = {key: (slot, value) for key, slot, value in fields_of(layer)}
    for key, slot, wanted in fields_of(expected):
        if key in _FREE_FIELDS:
            continue
        if key not in ours:
            yield f"{dotted((*path, key))} is missing"
            continue
        our_slot, value = ours.pop(key)
        if isinstance(value, Module) and isinstance(wanted, Module):
            yield from _misfits(value, wanted, (*path, key), is_same_layer)
        elif _shown(value) != _shown(wanted):
            yield f"{dotted((*path, key))} is {_shown(value)}, not {_shown(wanted)}"
        elif slot.role.persistent and not our_slot.role.persistent:
            yield f"{dotted((*path, key))} is not persistent"
    for key, (slot, value) in ours.items():
        if not slot.static or str(key).isdigit():  # A function in a list of layers is static.
            yield f"{dotted((*path, key))} is new"
        elif key not in _FREE_FIELDS and hasattr(type(expected), str(key)):
            # An option such as `max_norm` is a field only when it is given.
            default = getattr(expected, str(key))
            if _shown(value) != _shown(default):
                yield f"{dotted((*path, key))} is {_shown(value)}, not {_shown(default)}"


def _shown(value: Any) -> str:
    if isinstance(value, Module):
        return f"a {type(value).__name__}"
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)
