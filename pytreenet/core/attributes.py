"""Python's attribute protocol on top of `reading` and `writing`."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

from pytreenet.core.classes import check_name, declared_role, wants_array
from pytreenet.core.drafts import Entry, Mode, draft_of, keys_of, settings_of, snapshot
from pytreenet.core.errors import nearest
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Kind, Layout, Node, Slot, Unbuilt, assemble
from pytreenet.core.reading import Packed, expose, read
from pytreenet.core.static import Static
from pytreenet.core.writing import assign, holds_dynamic, remove, writable


def get(node: Node, name: str) -> Any:
    if name == "_state":  # JAX is flattening a draft
        if node._draft is None:
            raise AttributeError(f"This {type(node).__name__} was not made by its constructor.")
        return snapshot(node)._state
    if name in keys_of(node):
        return read(node, name)
    if isinstance(getattr(type(node), name, None), property | functools.cached_property):
        return object.__getattribute__(node, name)  # raise the property's own error
    hint = "" if name.startswith("_") else nearest(name, map(str, keys_of(node)))
    if not name.startswith("_") and settings_of(node).unbuilt:
        hint = " It has not been built yet: use model = model.init(key, example_input)."
    raise AttributeError(f"{type(node).__name__} has no attribute {name!r}.{hint}")


def put(node: Node, name: str, value: Any) -> None:
    if name == "__orig_class__":  # typing's note on a generic's instance
        raise AttributeError(name)
    cls = type(node)
    if name != "training" and isinstance(inspect.getattr_static(cls, name, None), property):
        return object.__setattr__(node, name, value)
    draft = writable(node, name)
    if name == "training":
        if draft.scope.mode is not Mode.EDIT:
            raise TypeError(f"{draft.name()} cannot change its mode in a call. Use model.eval().")
        draft.settings = draft.settings._replace(training=bool(value))
        return None
    old = draft.entries.get(name)
    if old is None:
        check_name(cls, name)
        expose(cls, name)
    vars(node).pop(name, None)
    is_leaf = wants_array(cls, name) or (old is not None and old.slot.kind is Kind.LEAF)
    open_ended = isinstance(value, list | dict | set | types.FunctionType) and not is_leaf
    if draft.scope.mode is Mode.EDIT and open_ended:
        # The constructor may still fill this list or rebind what this lambda captures, so it stays
        # an ordinary attribute until `settle`. The entry holds its place in the order.
        vars(node)[name] = value
        if old is None:
            draft.entries[name] = Entry(
                Slot(Kind.STATIC, declared_role(cls, name), Static(None)), None
            )
    else:
        assign(draft, name, value)
        field = getattr(cls, "__dataclass_fields__", {}).get(name)
        if field and value is field.default and holds_dynamic(value):
            _estrange(draft.entries[name], object())
    return None


def _estrange(entry: Entry, mark: object) -> None:
    """Give a field's default origins of its own, so that each instance is drawn afresh."""
    if isinstance(entry.value, Undrawn):
        entry.value = dataclasses.replace(entry.value, origin=(mark, entry.value.origin))
    elif isinstance(entry.value, Node):
        draft = draft_of(entry.value)
        if lazy := draft.settings.unbuilt:
            draft.settings = draft.settings._replace(unbuilt=Unbuilt((mark, lazy.origin)))
        for child in draft.entries.values():
            _estrange(child, mark)


def delete(node: Node, name: str) -> None:
    draft = writable(node, name)
    if name not in draft.entries:
        raise AttributeError(f"{type(node).__name__} has no field {name!r}.")
    vars(node).pop(name, None)
    remove(draft, name)


def settle(node: Node, final: bool) -> None:
    """Turn ordinary attributes into fields: all at the end, before that only those with arrays."""
    loose = vars(node)
    if len(loose) > 1 and draft_of(node).scope.mode is Mode.EDIT:
        for name, value in [*loose.items()]:
            cached = isinstance(getattr(type(node), name, None), functools.cached_property)
            if name != "_draft" and not cached and (final or holds_dynamic(value)):
                check_name(type(node), name)
                expose(type(node), name)
                del loose[name]
                assign(draft_of(node), name, value)


def replace(node: Node, changes: Mapping[str, Any]) -> None:
    for name, value in changes.items():
        if name != "training" and name not in keys_of(node):
            hint = nearest(name, map(str, keys_of(node)))
            raise TypeError(f"{type(node).__name__} has no field {name!r} to replace.{hint}")
        put(node, name, value)


def add(node: Node, name: str, value: Any, what: str) -> None:
    """Register a field by name, refusing to overwrite one of another kind."""
    if not isinstance(name, str) or not name or "." in name:
        raise ValueError(f"A {what}'s name must be a non-empty string with no dot, not {name!r}.")
    old = draft_of(node).entries.get(name)
    if old is not None and old.value is not None:
        array = "buffer" if old.slot.role.buffer else "parameter"
        kind = {Kind.LEAF: array, Kind.CHILD: "submodule", Kind.STATIC: "field"}[old.slot.kind]
        if kind != what:
            raise ValueError(f"{draft_of(node).name(name)} is already a {kind}. Use another name.")
    put(node, name, value)


def restore(cls: type[Node], layout: Layout, values: tuple[Any, ...]) -> Any:
    """Unpickle a module. Pickles name this function, so it keeps its name and arguments."""
    for key in layout.slots if not issubclass(cls, Mapping | Packed) else ():
        expose(cls, str(key))
    return assemble(cls, layout, values)
