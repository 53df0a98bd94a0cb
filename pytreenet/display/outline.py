"""Which lines a model's tree has, which are open, and how much of each array is pictured.

A notebook stores all that it displays, so the lines and the pictured numbers each have a budget.
`tree.py` draws the outline that this file makes.
"""

import collections
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from pytreenet._base import KeyPath, dotted, is_array, is_traced, printable
from pytreenet.core import (
    Node,
    Packed,
    Role,
    Undrawn,
    fields_of,
    has_own_line,
    overrides,
    settings_of,
    value_text,
    walk_ties,
)

WIDTH = 100  # the most characters in a line's text, and the most numbers along a picture's side
GAP = object()  # the value of a line that stands for the middle of a long list

_MOST_LINES = 1000
_MOST_VISIBLE_LINES = 40  # before the user opens anything
_HEAD, _TAIL = 28, 8  # how many lines are kept at the two ends of a long list
_MOST_NUMBERS = 10_000  # in all pictures together
_SMALLEST_PICTURE, _LARGEST_PICTURE = 64, 1024


@dataclasses.dataclass(eq=False)
class Line:
    """One line of the tree: a module, an array or another value."""

    name: str
    value: Any
    access: str = ""  # the Python code that reaches the value from the root, such as ".fc.weight"
    role: Role | None = None  # None for a static value
    tied_to: str | None = None  # the source's name, if this line is an alias
    children: "list[Line]" = dataclasses.field(default_factory=list)

    # These cover the line and all beneath it, except for aliases.
    parameters: int = 0
    frozen_parameters: int = 0
    is_undrawn: bool = False
    is_lazy: bool = False

    # The budgets decide these.
    is_open: bool = False
    is_cut: bool = False  # whether its children were dropped
    pictured_numbers: int = 0


def outline_of(model: Node) -> Line:
    """The root line of a frozen model's tree, within the budgets."""
    root = Line("", model)
    _fill_in(root, (), dict(walk_ties(model)))
    arrays = _spend_lines(root)
    _spend_numbers(arrays)
    return root


# Making the lines


def _fill_in(line: Line, path: KeyPath, ties: dict[KeyPath, KeyPath]) -> None:
    """Give the line its children and its counts. `ties` has the source of each alias."""
    value = line.value
    if path in ties:
        line.tied_to = printable(dotted(ties[path]))
    elif isinstance(value, Node):
        _add_children(line, path, ties)
        children = line.children
        line.parameters = sum(child.parameters for child in children)
        line.frozen_parameters = sum(child.frozen_parameters for child in children)
        line.is_undrawn = any(child.is_undrawn for child in children)
        line.is_lazy = bool(settings_of(value).unbuilt) or any(child.is_lazy for child in children)
    elif line.role and is_array(value):
        line.is_undrawn, line.is_lazy = isinstance(value, Undrawn), None in value.shape
        if not line.role.buffer and not line.is_lazy:
            line.parameters = math.prod(value.shape)
            line.frozen_parameters = line.parameters if line.role.frozen else 0


def _add_children(line: Line, path: KeyPath, ties: dict[KeyPath, KeyPath]) -> None:
    node = line.value
    fields = fields_of(node)
    lists_statics = statics_have_own_lines(node)
    for (key, slot, value), (name, step) in zip(fields, _field_names(node, fields), strict=True):
        is_listed = lists_statics and not str(key).startswith("_")
        if not slot.static or is_listed or has_own_line(node, value):
            access, role = line.access + printable(step), None if slot.static else slot.role
            child = Line(printable(name), value, access, role)
            _fill_in(child, (*path, key), ties)
            line.children.append(child)


def _field_names(node: Node, fields: list[Any]) -> list[tuple[str, str]]:
    """Each field's name, and the code that reads the field: `("fc", ".fc")` or `("0", "[0]")`."""
    treedef = settings_of(node).treedef
    if treedef:  # The node stands for another library's pytree, which has names of its own.
        try:
            paths = jax.tree.leaves_with_path(treedef.unflatten(range(len(fields))))
            steps = [jax.tree_util.keystr(path) for path, _ in paths]
        except Exception:  # That library's `unflatten` may insist on arrays.
            steps = []
        if len(steps) == len(fields):
            return [(step.removeprefix("."), step) for step in steps]
    return [(str(key), str(node._path_key(key))) for key, _, _ in fields]


def has_extra_repr(node: Node) -> bool:
    return overrides(type(node), "extra_repr")


def statics_text(node: Node) -> str:
    """The node's public static fields in one line, such as "rate=0.5, name='a'"."""
    return ", ".join(
        f"{printable(key)}={value_text(value)}"
        for key, slot, value in fields_of(node)
        if slot.static and not str(key).startswith("_") and not has_own_line(node, value)
    )


def statics_have_own_lines(node: Node) -> bool:
    """Whether the static fields are listed beneath the node, and not in the node's title."""
    if isinstance(node, Packed):
        return True
    return not has_extra_repr(node) and len(statics_text(node)) > WIDTH


# Spending the budgets


def _spend_lines(root: Line) -> list[Line]:
    """Choose which lines stay and which start open. Return the lines that could have a picture.

    This goes level by level from the top, so the deepest lines are the ones that are left out. Take
    a list of 100 blocks with 30 layers each:

    1. The list keeps its first 28 blocks, a line "(64 more)", and its last 8. That makes 38 lines.
    2. The first 32 blocks keep their layers, which makes 998 lines. The other 4 blocks are cut.
    3. No block starts open, because 38 lines are visible already, and 30 more would pass 40.
    """
    lines = visible_lines = 1
    arrays = []
    queue = collections.deque([(root, True)])
    while queue:
        line, is_visible = queue.popleft()
        middle = len(line.children) - _HEAD - _TAIL
        if middle > _TAIL:
            line.children[_HEAD:-_TAIL] = [Line(f"({middle:,} more)", GAP)]
        if line.children and lines + len(line.children) > _MOST_LINES:
            line.children, line.is_cut = [], True
        lines += len(line.children)

        holds_layers = any(_is_module(child.value) for child in line.children)
        has_room = visible_lines + len(line.children) <= _MOST_VISIBLE_LINES
        line.is_open = line is root or (is_visible and holds_layers and has_room)
        if line.is_open:
            visible_lines += len(line.children)

        queue.extend((child, line.is_open) for child in line.children)
        if line.role and not line.tied_to and pictured_shard(line.value) is not None:
            arrays.append(line)

    is_single_layer = len(root.children) <= 4 and not any(child.children for child in root.children)
    if is_single_layer:  # Its pictures show at once.
        for child in root.children:
            child.is_open = True
    return arrays


def _spend_numbers(arrays: list[Line]) -> None:
    """Share the budget of pictured numbers among the arrays.

    If there are too many arrays for each to get the smallest picture, parameters come before
    buffers. The small arrays are served first, and what they do not need goes to the larger ones.
    """
    parameters_first = sorted(arrays, key=lambda line: line.parameters == 0)
    chosen = parameters_first[: _MOST_NUMBERS // _SMALLEST_PICTURE]
    numbers_left = _MOST_NUMBERS
    for served, line in enumerate(sorted(chosen, key=lambda line: line.value.size)):
        fair_share = numbers_left // (len(chosen) - served)
        line.pictured_numbers = min(fair_share, _LARGEST_PICTURE, line.value.size)
        numbers_left -= line.pictured_numbers


def _is_module(value: Any) -> bool:
    return isinstance(value, Node) and not isinstance(value, Packed)


def pictured_shard(array: Any) -> Any:
    """The shard that holds the array's first number, or None if the array gets no picture."""
    if is_traced(array) or not isinstance(array, jax.Array | np.ndarray) or array.size <= 4:
        return None
    if not (jax.numpy.issubdtype(array.dtype, np.number) or array.dtype == bool):
        return None
    if isinstance(array, np.ndarray):
        return array
    if array.is_deleted():
        return None
    for shard in array.addressable_shards:
        if not any(axis.start for axis in shard.index):
            return shard.data
    return None  # Another process has that shard.
