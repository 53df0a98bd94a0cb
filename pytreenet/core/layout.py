"""How a frozen module is stored: a tuple of children and a `Layout` that says what they are.

That pair is exactly what JAX wants from a pytree, so flattening is one attribute read and
unflattening is one write. Nothing is checked here, because JAX may put anything in the leaves.

Users' pickles name the classes of this file, so they keep their names and their fields.
"""

import dataclasses
import enum
import json
import operator
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from pytreenet._base import KeyPath, dotted, is_array, printable
from pytreenet._fingerprints import NO_TRACE, Reach, members_of, note_trace, package_of
from pytreenet.core.fields import Role
from pytreenet.core.static import Static


class Kind(enum.Enum):
    """What a field holds."""

    LEAF = enum.auto()  # an array
    CHILD = enum.auto()  # a module or a container
    STATIC = enum.auto()  # any other value, which is part of the structure


@dataclasses.dataclass(frozen=True)
class Rank:
    """How many axes a leaf had when it was assigned. With more, its module has become a stack.

    For a child, this is how many axes of a stack the child had already. All ranks are equal,
    because shapes are no part of a pytree's structure.
    """

    axes: int = dataclasses.field(default=0, compare=False)


class Slot(NamedTuple):
    """One field. A static None and a container keep a role too, for the arrays they may get."""

    kind: Kind
    role: Role
    static: Static | None = None
    rank: Rank = Rank()


@dataclasses.dataclass(frozen=True)
class Unbuilt:
    """Marks a lazy layer. Copies share `origin`, and `site` tells them apart while `init` runs."""

    origin: Hashable = dataclasses.field(default_factory=object, compare=False, repr=False)
    site: object = None


@dataclasses.dataclass(frozen=True)
class Example:
    """The shapes that a lazy layer was built from, as JSON, so that `load` can build it again.

    All examples are equal, because the batch size that `init` saw is no part of the structure.
    """

    json: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, inputs: Any) -> Self:
        try:
            return cls(json.dumps(_encode(inputs)))
        except TypeError:  # An input is not plain data, so `load` will need a model that is built.
            return cls()

    def inputs(self) -> Any:
        return _decode(json.loads(self.json or "null"))


def _encode(value: Any) -> Any:
    if is_array(value):
        return {"shape": list(value.shape), "dtype": jnp.dtype(str(value.dtype)).name}
    if type(value) is tuple:
        return {"tuple": [_encode(item) for item in value]}
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is dict:
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError(type(value))


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return [_decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "shape" in data:
        return jax.ShapeDtypeStruct(data["shape"], jnp.dtype(data["dtype"]))
    if "tuple" in data:
        return tuple(_decode(data["tuple"]))
    return dict(_decode(data["dict"]))


class Hook(NamedTuple):
    when: str  # "forward_pre", "forward", "backward_pre" or "backward"
    function: Static
    with_kwargs: bool = False


class Settings(NamedTuple):
    """The structure of a module apart from its fields."""

    training: bool = True
    autocast: Any = None
    hooks: tuple[Hook, ...] = ()
    remat: Static | None = None  # the policy, if `forward` runs under `jax.checkpoint`
    unbuilt: Unbuilt | None = None
    example: Example = Example()
    treedef: Any = None  # the structure of the foreign pytree that a `Packed` stands for
    items: Role | None = None  # the role that a container gives to a new array


# The path of an alias, and the path of its source. The alias is stored as None, so that the two
# are one leaf for JAX.
Tie = tuple[KeyPath, KeyPath]


class Layout:
    """The structure of one module: its fields, its settings, and the ties beneath it.

    `twins` pairs the paths of undrawn copies of one module, which `init` gives equal arrays.
    `positions` tells where each field that is not static lies in the tuple of children.
    `live` has the static values that reach something mutable, and `reaches` has the user's code
    that the fields bring with them.
    """

    __slots__ = (
        "_key",
        "leaf_keys",
        "live",
        "positions",
        "reaches",
        "settings",
        "slots",
        "ties",
        "twins",
    )

    def __init__(
        self,
        slots: dict[Hashable, Slot],
        settings: Settings,
        ties: tuple[Tie, ...],
        twins: tuple[Tie, ...],
    ) -> None:
        self.slots, self.settings, self.ties, self.twins = slots, settings, ties, twins
        dynamic = [key for key, slot in slots.items() if slot.kind is not Kind.STATIC]
        self.positions = {key: position for position, key in enumerate(dynamic)}
        self.leaf_keys = [key for key in dynamic if slots[key].kind is Kind.LEAF]
        statics = [slot.static for slot in slots.values()]
        statics += [hook.function for hook in settings.hooks]
        self.live = [static for static in statics if static and static.can_go_stale]
        self.reaches = [static.reach for static in statics if static and any(static.reach)]
        if settings.treedef is not None and (members := list(_members_in(settings.treedef))):
            self.reaches.append(Reach(left_out=members))
        self._key = tuple(slots.items()), settings, ties, twins

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return False
        if self._key is not other._key:
            if self._key != other._key:
                return False
            other._key = self._key  # Every later jitted call then compares these two in one step.
        return True

    def __hash__(self) -> int:
        return len(self.slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.slots, self.settings, self.ties, self.twins)

    def __deepcopy__(self, memo: object) -> "Layout":
        return self

    def __repr__(self) -> str:
        """What JAX prints when two structures differ."""
        parts = []
        for key, slot in self.slots.items():
            if slot.static:
                parts.append(f"{key}={slot.static}")
            elif slot.role.buffer:
                parts.append(f"{key} (buffer)")
            else:
                parts.append(f"{key} (frozen)" if slot.role.frozen else f"{key}")
        settings = zip(Settings._fields, self.settings, Settings(), strict=True)
        parts += [f"{name}={value}" for name, value, default in settings if value != default]
        parts += [f"{dotted(alias)} is {dotted(source)}" for alias, source in self.ties]
        return printable(", ".join(parts))


def _members_in(treedef: Any) -> Iterator[tuple[type, str]]:
    """The methods and attributes of the user's classes in a foreign pytree."""
    if (node := treedef.node_data()) is not None:
        yield from ((node[0], name) for name, _ in members_of(node[0]))
    for child in treedef.children():
        yield from _members_in(child)


State = tuple[tuple[Any, ...], Layout]


class StackedChild(NamedTuple):
    """A class's declaration that one of its fields holds a stack. See `stacked.py`."""

    field: str
    numbered: bool  # whether each model of the stack is shown under its own number


class Node:
    """The storage beneath `Module`. It has `_state` when frozen, and `_draft` while it may change.

    No field of a user's can have a name that this class has. So any new name here has two
    underscores on each side.
    """

    __slots__ = ("__dict__", "__memo__", "__shown__", "__weakref__", "_state")
    __stacked_child__: ClassVar[StackedChild | None] = None

    _state: State
    _draft: Any = None  # a `drafts.Draft`

    def _path_key(self, key: Hashable) -> Any:
        """How `jax.tree_util.keystr` shows the field."""
        if str(key).isdigit():
            return jax.tree_util.SequenceKey(int(str(key)))
        return jax.tree_util.GetAttrKey(str(key))

    def __statics__(self) -> tuple[Any, ...]:
        """What a fingerprint looks into if a function reads this module as a global."""
        if self._draft:
            return ()
        values, layout = self._state
        return *layout.live, *(value for value in values if isinstance(value, Node))

    def _settle(self, final: bool) -> None:
        """Turn what a constructor has left in `__dict__` into fields. See `attributes.settle`."""


class Packed(Node):
    """The base of the hidden node that stores a tuple or a foreign pytree, item by item."""


# `Module` takes over attribute access, so we reach these slots through their descriptors.
set_state = vars(Node)["_state"].__set__
memo_slot = vars(Node)["__memo__"]  # See `drafts.memo_of`.
shown_slot = vars(Node)["__shown__"]  # See `reading.shown_values`.


def assemble(cls: type[Node], layout: Layout, values: tuple[Any, ...]) -> Any:
    """A frozen module from its parts. No constructor runs."""
    node = object.__new__(cls)
    set_state(node, (values, layout))
    return node


def code_in(node: Node) -> Iterator[Any]:
    """The classes and the user's functions in a frozen module and beneath it."""
    values, layout = node._state
    yield type(node)
    for reach in layout.reaches:
        yield from reach.functions
        yield from (cls for cls, _ in reach.left_out)
    for value in values:
        if isinstance(value, Node):
            yield from code_in(value)


def register(cls: type[Node]) -> None:
    """Make `cls` a pytree."""
    new, is_users_class = object.__new__, package_of(cls) != "pytreenet"

    # This repeats `assemble`, because it runs for every module that any jitted function returns.
    def unflatten(layout: Layout, values: Any) -> Node:
        node = new(cls)
        set_state(node, (tuple(values), layout))
        if is_users_class or layout.reaches or layout.live:
            trace = get_opaque_trace_state()
            if trace == NO_TRACE:
                return node
            # This is how an argument enters a transform, which may keep the code that it traces.
            note_trace(trace, cls, layout.reaches, layout.settings.unbuilt is not None)
            for static in layout.live:
                static.note_trace()
        return node

    def flatten_with_keys(node: Node) -> tuple[list[tuple[Any, Any]], Layout]:
        values, layout = node._state
        return list(zip(map(node._path_key, layout.positions), values, strict=True)), layout

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_with_keys, unflatten, operator.attrgetter("_state")
    )
