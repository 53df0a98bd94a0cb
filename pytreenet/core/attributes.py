"""Getting, setting and deleting a module's attributes, on top of `reading` and `assignment`."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

from pytreenet._base import nearest
from pytreenet._fingerprints import is_config
from pytreenet.core.assignment import assign, holds_dynamic, is_dynamic, remove, writable
from pytreenet.core.classes import check_name, declared_role, expose, wants_array
from pytreenet.core.drafts import Entry, Mode, draft_of, snapshot
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Kind, Layout, Node, Packed, Slot, Unbuilt, assemble
from pytreenet.core.reading import keys_of, read, settings_of
from pytreenet.core.static import Static
from pytreenet.core.untied import note_assigned, note_read


def get_attribute(node: Node, name: str) -> Any:
    """`Module.__getattr__`. Python calls it when neither the class nor `__dict__` has `name`."""
    if name == "_state":  # JAX is flattening a draft.
        if node._draft is None:
            raise AttributeError(f"This {type(node).__name__} was not made by its constructor.")
        return snapshot(node)._state
    if name in keys_of(node):
        value = read(node, name)
        note_read(value)
        return value
    if isinstance(getattr(type(node), name, None), property | functools.cached_property):
        return object.__getattribute__(node, name)  # This raises the property's own error.
    if name.startswith("_"):
        hint = ""
    elif settings_of(node).unbuilt:
        hint = " It has not been built yet: use model = model.init(key, example_input)."
    else:
        hint = nearest(name, map(str, keys_of(node)))
    raise AttributeError(f"{type(node).__name__} has no attribute {name!r}.{hint}")


def set_attribute(node: Node, name: str, value: Any) -> None:
    """`Module.__setattr__`."""
    if name == "__orig_class__":  # `typing` tries to set this on an instance of a generic class.
        raise AttributeError(name)
    cls = type(node)
    if name != "training" and isinstance(inspect.getattr_static(cls, name, None), property):
        object.__setattr__(node, name, value)
        return
    draft = writable(node, name)
    if name == "training":
        if draft.scope.mode is not Mode.EDIT:
            raise TypeError(f"{draft.name()} cannot change its mode in a call. Use model.eval().")
        draft.settings = draft.settings._replace(training=bool(value))
        return
    old = draft.entry(name)
    if old is None:
        check_name(cls, name)
        expose(cls, name)
    vars(node).pop(name, None)
    is_leaf = wants_array(cls, name) or (old is not None and old.slot.kind is Kind.LEAF)
    if draft.scope.mode is Mode.EDIT and not is_leaf and _may_still_change(value):
        # The constructor may still fill this list or rebind what this lambda captures, so the value
        # stays an ordinary attribute until `settle`. An empty entry holds its place in the order.
        vars(node)[name] = value
        if old is None:
            empty = Slot(Kind.STATIC, declared_role(cls, name), Static(None))
            draft.entries[name] = Entry(empty, None)
        return
    if old is None or old.value is not value:
        note_assigned(value)
    assign(draft, name, value)
    field = getattr(cls, "__dataclass_fields__", {}).get(name)
    if field and value is field.default and holds_dynamic(value):
        _give_own_origins(draft.entries[name], object())


def _may_still_change(value: Any) -> bool:
    if isinstance(value, list | dict | set | types.FunctionType):
        return True
    return not is_dynamic(value) and is_config(value) and not holds_dynamic(value)


def _give_own_origins(entry: Entry, mark: object) -> None:
    """Make this copy of a field's default no twin of the others, so that `init` draws it afresh."""
    if isinstance(entry.value, Undrawn):
        entry.value = dataclasses.replace(entry.value, origin=(mark, entry.value.origin))
    elif isinstance(entry.value, Node):
        draft = draft_of(entry.value)
        if unbuilt := draft.settings.unbuilt:
            draft.settings = draft.settings._replace(unbuilt=Unbuilt((mark, unbuilt.origin)))
        for child in draft.entries.values():
            _give_own_origins(child, mark)


def delete_attribute(node: Node, name: str) -> None:
    """`Module.__delattr__`."""
    draft = writable(node, name)
    if name not in draft.entries:
        raise AttributeError(f"{type(node).__name__} has no field {name!r}.")
    vars(node).pop(name, None)
    remove(draft, name)


def settle(node: Node, final: bool) -> None:
    """Turn the ordinary attributes that `set_attribute` left in `__dict__` into fields.

    At the end of an edit (`final`) they all become fields. Before that, only those that hold an
    array or a module do.
    """
    attributes = vars(node)
    if len(attributes) == 1 or draft_of(node).scope.mode is not Mode.EDIT:
        return  # The one attribute is `_draft`.
    for name, value in list(attributes.items()):
        is_cache = isinstance(getattr(type(node), name, None), functools.cached_property)
        if name != "_draft" and not is_cache and (final or holds_dynamic(value)):
            check_name(type(node), name)
            expose(type(node), name)
            del attributes[name]
            assign(draft_of(node), name, value)


def replace_fields(node: Node, changes: Mapping[str, Any]) -> None:
    for name, value in changes.items():
        if name != "training" and name not in keys_of(node):
            hint = nearest(name, map(str, keys_of(node)))
            raise TypeError(f"{type(node).__name__} has no field {name!r} to replace.{hint}")
        set_attribute(node, name, value)


def add_field(node: Node, name: str, value: Any, what: str) -> None:
    """Register a "parameter", "buffer" or "submodule". It never replaces another kind."""
    if not isinstance(name, str) or not name or "." in name:
        raise ValueError(f"A {what}'s name must be a non-empty string with no dot, not {name!r}.")
    old = draft_of(node).entry(name)
    if old is not None and old.value is not None:
        array = "buffer" if old.slot.role.buffer else "parameter"
        kind = {Kind.LEAF: array, Kind.CHILD: "submodule", Kind.STATIC: "field"}[old.slot.kind]
        if kind != what:
            raise ValueError(f"{draft_of(node).name(name)} is already a {kind}. Use another name.")
    set_attribute(node, name, value)


def restore(cls: type[Node], layout: Layout, values: tuple[Any, ...]) -> Any:
    """Unpickle a module. Pickles name this function, so it keeps its name and arguments."""
    if not issubclass(cls, Mapping | Packed):  # Their keys are items, not attributes.
        for key in layout.slots:
            # A property, such as an adapted layer's `weight`, stands in front of its field.
            if not isinstance(inspect.getattr_static(cls, str(key), None), property):
                expose(cls, str(key))
    return assemble(cls, layout, values)
