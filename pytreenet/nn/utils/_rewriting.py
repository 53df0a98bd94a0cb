"""Choosing a model's dense layers and changing them, wherever they are tied or stacked."""

import copy
import fnmatch
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import describe, nearest, printable
from pytreenet.extend import Module, Parameter, Undrawn
from pytreenet.nn.linear import Linear

M = TypeVar("M", bound=Module)

Globs = str | Iterable[str] | None


def field_path(layer_path: str, field: str) -> str:
    return f"{layer_path}.{field}" if layer_path else field


def name_of(model: Module, path: str) -> str:
    """How a message refers to the layer at `path`."""
    return printable(path or type(model).__name__)


def require_model(model: Any, function: str) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function} takes a model, not {describe(model)}. Pass the module itself.")


def dense_layers(model: Module, at: Globs) -> list[str]:
    """The paths of the dense layers at or beneath the paths or globs `at`, by default of all.

    A tied layer may be chosen under any of its paths, and comes once, under that of its source.
    """
    every_path = model.named_modules(remove_duplicate=False)
    paths = [path for path, layer in every_path if isinstance(layer, Linear)]
    if not paths:
        raise ValueError(f"This {type(model).__name__} has no nn.Linear, nor a subclass of it.")
    chosen = set(paths) if at is None else _matching(paths, at)
    for path in chosen:
        require_stored_weight(model, path)
    sources = _source_of_each_layer(model)
    chosen = {sources[path] for path in chosen}
    return [path for path in paths if path in chosen]


def _matching(paths: list[str], at: Any) -> set[str]:
    globs = list(at) if isinstance(at, Iterable) and not isinstance(at, str) else [at]
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f'at takes a glob such as "*.q_proj", or a list of them, not {at!r}.')
    chosen = set()
    for glob in globs:
        patterns = glob, field_path(glob, "*")
        found = {
            path
            for path in paths
            if path == glob or any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)
        }
        if not found:
            hint = nearest(glob, paths) or f" One of them is {printable(paths[0])!r}."
            raise ValueError(f"at={glob!r} matches no dense layer.{hint}")
        chosen |= found
    return chosen


def require_stored_weight(model: Module, path: str) -> None:
    layer: Any = model.get_submodule(path)
    if isinstance(getattr(layer, "parametrizations", None), Module):
        raise ValueError(
            f"{name_of(model, path)} is parametrized. "
            "Use nn.utils.remove_parametrizations(model) first."
        )
    if isinstance(layer, Linear) and layer.in_features is None:
        raise ValueError(
            f"{name_of(model, path)} is lazy and has no sizes yet. "
            "Use model.init(key, example_input) first."
        )


def _source_of_each_layer(model: Module) -> dict[str, str]:
    """For each path to a module, the path of the module that it is tied to, or else itself."""
    sources: dict[str, str] = {}

    def find(editor: "Editor") -> None:  # While a model is edited, tied modules are one object.
        by_id = {id(layer): path for path, layer in editor.model.named_modules()}
        for path, layer in editor.model.named_modules(remove_duplicate=False):
            sources[path] = by_id[id(layer)]

    edited(model, find)
    return sources


def tied_parameters(model: Module) -> dict[str, list[str]]:
    """For each parameter's name, the names of all that it is tied to, with the source first.

    Only ties between arrays count. A tied module's parameters come once, under their source.
    """
    # Two parameters may hold one array and not be tied, so each gets an object of its own.
    marked = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), model, is_leaf=_is_undrawn
    )
    groups = {id(mark): [name] for name, mark in marked.named_parameters()}
    layers = {path for path, _ in marked.named_modules()}
    aliases = {path for path, _ in marked.named_modules(remove_duplicate=False)} - layers
    for name, mark in marked.named_parameters(remove_duplicate=False):
        if name not in groups[id(mark)] and name.rpartition(".")[0] not in aliases:
            groups[id(mark)].append(name)
    return {name: group for group in groups.values() for name in group}


def _is_undrawn(value: Any) -> bool:
    return isinstance(value, Undrawn)


class Editor:
    """A model whose layers can be changed in place, while `edited` runs."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.arrays: dict[int, tuple[Undrawn, Any]] = {}  # by the id of the stand-in

    def layer(self, path: str) -> Any:
        return self.model.get_submodule(path)

    def stand_in(self, array: Any, axes: int) -> Any:
        """What to assign to a field that is to hold `array`, of which one layer has `axes` axes.

        A field takes any further axes for those of a stack only if it gets them later, so `edited`
        puts the array itself there at the end.
        """
        stand_in = Undrawn(array.shape[array.ndim - axes :], array.dtype, jax.nn.initializers.zeros)
        self.arrays[id(stand_in)] = stand_in, array
        return stand_in

    def parameter(self, array: Any, axes: int, trains: bool, cast: bool = True) -> Any:
        return Parameter(self.stand_in(array, axes), trains, cast=cast)

    def untie(self, names: list[str]) -> None:
        """Give each alias in a group from `tied_parameters` a field of its own."""
        for alias in names[1:]:
            path, _, field = alias.rpartition(".")
            array = self.model.get_parameter(alias)
            setattr(self.layer(path), field, array)

    def tie(self, names: list[str]) -> None:
        for alias in names[1:]:
            self.model.tie(alias, names[0])


class _Holder(Module):
    """A constructor may change the modules beneath it in place."""

    def __init__(self, model: Module, edit: Callable[[Any], None]) -> None:
        self.model = model
        edit(self.model)


def edited(model: M, edit: Callable[[Editor], None]) -> M:
    """The model after `edit` has changed it."""
    editor = Editor(None)

    def run(draft: Any) -> None:
        editor.model = draft
        edit(editor)

    def filled_in(leaf: Any) -> Any:
        return editor.arrays[id(leaf)][1] if id(leaf) in editor.arrays else leaf

    result = _Holder(copy.copy(model), run).model
    filled: M = jax.tree.map(filled_in, result, is_leaf=_is_undrawn)
    return filled.replace()  # An edit clears the structure of what it noted about the stand-ins.


def is_trainable(model: Module) -> Callable[[str], bool]:
    """A test of a parameter's name, which also works before `init`."""
    marked = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.float32), model, is_leaf=_is_undrawn
    )
    trainable = {id(mark) for mark in marked.trainable_parameters().values()}
    names = marked.named_parameters(remove_duplicate=False)
    return {name for name, mark in names if id(mark) in trainable}.__contains__
