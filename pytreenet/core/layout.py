"""How a frozen module is stored: a tuple of children and a `Layout` that says what they are.

That pair is exactly what JAX wants from a pytree, so flattening is one attribute read and
unflattening is one write. Nothing is decided here: JAX may put anything in the leaves.
"""

import dataclasses
import enum
import operator
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from pytreenet.core.errors import Path, dotted
from pytreenet.core.examples import Example
from pytreenet.core.fields import Role
from pytreenet.core.static import Static

if TYPE_CHECKING:
    from pytreenet.core.drafts import Draft


class Kind(enum.Enum):
    LEAF = enum.auto()
    CHILD = enum.auto()
    STATIC = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rank:
    """How many axes a leaf was given with: one more makes its module a stack.

    For a child, how many axes of a stack it had already.

    All ranks are equal, because shapes are no part of a pytree's structure.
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
    """Marks a lazy layer. Copies share `origin`; `site` tells them apart while `init` runs."""

    origin: Hashable = dataclasses.field(default_factory=object, compare=False, repr=False)
    site: object = None


class Hook(NamedTuple):
    when: str
    function: Static
    with_kwargs: bool = False


class Settings(NamedTuple):
    """The structure of a module apart from its fields."""

    training: bool = True
    autocast: Any = None
    hooks: tuple[Hook, ...] = ()
    remat: Static | None = None  # holds the policy, if `forward` runs under `jax.checkpoint`
    unbuilt: Unbuilt | None = None
    example: Example = Example()
    treedef: Any = None  # of the foreign pytree that a `Packed` stands for
    items: Role | None = None  # what a container's new arrays become


Tie = tuple[Path, Path]  # alias, source. The alias is stored as None, so there is one leaf.


class Layout:
    """`twins` pairs the paths of undrawn copies, which `init` treats differently from strangers."""

    __slots__ = ("_key", "positions", "settings", "slots", "ties", "twins")

    def __init__(
        self,
        slots: dict[Hashable, Slot],
        settings: Settings,
        ties: tuple[Tie, ...],
        twins: tuple[Tie, ...],
    ) -> None:
        self.slots, self.settings, self.ties, self.twins = slots, settings, ties, twins
        dynamic = (key for key, slot in slots.items() if slot.kind is not Kind.STATIC)
        self.positions = {key: position for position, key in enumerate(dynamic)}
        self._key = tuple(slots.items()), settings, ties, twins

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return False
        if self._key is not other._key:
            if self._key != other._key:
                return False
            other._key = self._key  # every later jitted call compares these two in one step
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
            marks = " (buffer)" * slot.role.buffer + " (frozen)" * slot.role.frozen
            parts.append(f"{key}={slot.static}" if slot.static else f"{key}{marks}")
        settings = zip(Settings._fields, self.settings, Settings(), strict=True)
        parts += [f"{name}={value}" for name, value, default in settings if value != default]
        parts += [f"{dotted(alias)} is {dotted(source)}" for alias, source in self.ties]
        return ", ".join(parts)


State = tuple[tuple[Any, ...], Layout]


class Node:
    """The storage beneath `Module`: `_state` when frozen, `_draft` while it may change."""

    __slots__ = ("__dict__", "__weakref__", "_state")
    _state: State
    _draft: "Draft | None" = None

    def _path_key(self, key: Hashable) -> Any:
        if str(key).isdigit():
            return jax.tree_util.SequenceKey(int(str(key)))
        return jax.tree_util.GetAttrKey(str(key))

    def _settle(self, final: bool) -> None:
        """Take in what a constructor has left in `__dict__`."""


set_state = vars(Node)["_state"].__set__


def assemble(cls: type[Node], layout: Layout, values: tuple[Any, ...]) -> Any:
    node = object.__new__(cls)
    set_state(node, (values, layout))
    return node


def register(cls: type[Node]) -> None:
    new = object.__new__

    def unflatten(layout: Layout, values: Any) -> Node:  # `assemble`, less one call
        node = new(cls)
        set_state(node, (tuple(values), layout))
        return node

    def flatten_with_keys(node: Node) -> tuple[list[tuple[Any, Any]], Layout]:
        values, layout = node._state
        return list(zip(map(node._path_key, layout.positions), values, strict=True)), layout

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_with_keys, unflatten, operator.attrgetter("_state")
    )
