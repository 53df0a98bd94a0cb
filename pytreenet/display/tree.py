"""A model as a foldable treescope tree. Importing this file imports treescope.

Notebooks keep what they display, so the lines and the pictured numbers each have a budget.
"""

import collections
import contextlib
import dataclasses
import html
import math
import warnings
from typing import Any

import jax
import numpy as np
import treescope
from treescope import rendering_parts as parts

from pytreenet._base import KeyPath, dotted, is_array, is_traced
from pytreenet.core import (
    Node,
    Packed,
    Role,
    Undrawn,
    class_name,
    extra_repr_of,
    fields_of,
    has_own_line,
    mode_marks,
    overrides,
    own_repr,
    settings_of,
    shortened,
    size_of_stack,
    snapshot,
    value_text,
    walk_ties,
)

_MOST_LINES = 1000
_MOST_OPEN = 40  # lines that show before any click
_HEAD, _TAIL = 28, 8  # of a long list
_MOST_NUMBERS = 10_000
_SMALLEST_PICTURE, _LARGEST_PICTURE = 64, 1024
_WIDTH = 100
_GAP = object()

with warnings.catch_warnings():  # treescope's set-up reads all of NumPy's names, old ones too
    warnings.simplefilter("ignore", DeprecationWarning)
    treescope.type_registries.update_registries_for_imports()


@dataclasses.dataclass(eq=False)
class _Line:
    """A module, an array or another value. The counts leave out what is tied to elsewhere."""

    name: str
    value: Any
    access: str = ""  # the code that reaches it from the root
    role: Role | None = None
    source: str | None = None
    below: "list[_Line]" = dataclasses.field(default_factory=list)
    parameters: int = 0
    frozen: int = 0
    undrawn: bool = False
    lazy: bool = False
    is_open: bool = False
    is_cut: bool = False
    numbers: int = 0  # how many of them to picture


def page(model: Node) -> str:
    """HTML. Where scripts do not run, as on GitHub, it shows the text."""
    root = parts.build_full_line_with_annotations(tree(model, ""))
    theme = getattr(treescope, "theme", None)  # older versions are always light
    follows = theme is not None and theme.get() == "light"  # its default
    with theme.set_scoped("auto") if theme and follows else contextlib.nullcontext():
        drawn = treescope.lowering.render_to_html_as_root(root, compressed=True)
    return (
        f'<div style="overflow-x:auto">{drawn}'
        "<style>treescope-container:defined ~ .ptn-text {display: none}</style>"
        f'<pre class="ptn-text">{html.escape(shortened(repr(model), 60))}</pre></div>'
    )


def tree(model: Node, access: str | None) -> Any:
    model = snapshot(model)
    root = _outline(_Line("", model), (), dict(walk_ties(model)))
    _ration(root)
    return _part(root, access, _root_marks(model))


def _outline(line: _Line, path: KeyPath, ties: dict[KeyPath, KeyPath]) -> _Line:
    node = line.value
    if path in ties:
        line.source = dotted(ties[path])
    elif isinstance(node, Node):
        fields = fields_of(node)
        listed = isinstance(node, Packed) or (not _described(node) and len(_statics(node)) > _WIDTH)
        for (key, slot, value), (name, step) in zip(fields, _names(node, fields), strict=True):
            public = listed and not str(key).startswith("_")
            if not slot.static or public or has_own_line(node, value):
                child = _Line(name, value, line.access + step, None if slot.static else slot.role)
                line.below.append(_outline(child, (*path, key), ties))
        line.parameters = sum(each.parameters for each in line.below)
        line.frozen = sum(each.frozen for each in line.below)
        line.undrawn = any(each.undrawn for each in line.below)
        line.lazy = bool(settings_of(node).unbuilt) or any(each.lazy for each in line.below)
    elif line.role and is_array(node):
        line.undrawn, line.lazy = isinstance(node, Undrawn), None in node.shape
        if not (line.role.buffer or line.lazy):
            line.parameters = math.prod(node.shape)
            line.frozen = line.parameters * line.role.frozen
    return line


def _names(node: Node, fields: list[Any]) -> list[tuple[str, str]]:
    """Each field's name, and the code that reads it."""
    if treedef := settings_of(node).treedef:
        try:
            paths = jax.tree.leaves_with_path(treedef.unflatten(range(len(fields))))
            steps = [jax.tree_util.keystr(path) for path, _ in paths]
        except Exception:  # another library's unflatten may insist on arrays
            steps = []
        if len(steps) == len(fields):
            return [(step.removeprefix("."), step) for step in steps]
    return [(str(key), str(node._path_key(key))) for key, _, _ in fields]


def _ration(root: _Line) -> None:
    """Spend the budgets from the top down, so that what is left out is the deepest."""
    queue, lines, visible, arrays = collections.deque([(root, True)]), 1, 1, []
    while queue:
        line, is_visible = queue.popleft()
        if (gap := len(line.below) - _HEAD - _TAIL) > _TAIL:
            line.below[_HEAD:-_TAIL] = [_Line(f"({gap:,} more)", _GAP)]
        if line.below and lines + len(line.below) > _MOST_LINES:
            line.below, line.is_cut = [], True
        lines += len(line.below)
        layers = any(_is_module(each.value) for each in line.below)
        fits = is_visible and layers and visible + len(line.below) <= _MOST_OPEN
        line.is_open = fits or line is root
        visible += len(line.below) * line.is_open
        queue.extend((each, line.is_open) for each in line.below)
        if line.role and not line.source and _shard_at_origin(line.value) is not None:
            arrays.append(line)
    if len(root.below) <= 4 and not any(each.below for each in root.below):
        for line in root.below:  # a single layer shows its pictures at once
            line.is_open = True
    left = _MOST_NUMBERS
    arrays.sort(key=lambda line: line.parameters == 0)
    arrays = sorted(arrays[: left // _SMALLEST_PICTURE], key=lambda line: line.value.size)
    for done, line in enumerate(arrays):  # what a small array does not need goes to the larger
        line.numbers = min(left // (len(arrays) - done), _LARGEST_PICTURE, line.value.size)
        left -= line.numbers


def _is_module(value: Any) -> bool:
    return isinstance(value, Node) and not isinstance(value, Packed)


def _part(line: _Line, start: str | None, marks: list[str], parent_trains: bool = True) -> Any:
    if line.value is _GAP:
        return _comment(line.name)
    access = None if start is None else start + line.access
    if line.source is not None:
        head, marks, rows = parts.text(f"tied to {line.source}"), [], []
    elif isinstance(line.value, Node):
        trains, of_mode = mode_marks(line.value, parent_trains)
        head, marks = _title(line.value), [*_module_marks(line), *of_mode, *marks]
        rows = [_part(each, start, [], trains) for each in line.below]
    else:
        head = parts.text(value_text(line.value))
        marks, rows = _array_marks(line), _picture(line.value, line.numbers)
    comment = _comment(f"  # {', '.join(marks)}") if marks else ""
    label = parts.siblings(f"{_clipped(line.name)}: " if line.name else "", head, comment)
    if not rows:
        return parts.build_one_line_tree_node(label, access)
    state = parts.ExpandState.EXPANDED if line.is_open else parts.ExpandState.COLLAPSED
    contents = parts.siblings(
        parts.build_copy_button(access),
        parts.fold_condition(expanded=parts.indented_children(rows)),
    )
    return parts.build_custom_foldable_tree_node(contents, None, label, state)


def _comment(text: str) -> Any:
    """treescope's own grey is too faint for what a reader came for."""
    return parts.custom_text_color(parts.text(text), "color-mix(in srgb, currentColor 62%, #0000)")


def _title(node: Any) -> Any:
    name = class_name(node)
    if isinstance(node, Packed):
        return parts.text("..." if name.startswith("_") else name)
    own = own_repr(node)
    if own is not None and "\n" not in own:
        name, bracket, rest = own.partition("(")
        details = bracket + rest
    else:
        extra = extra_repr_of(node) if _described(node) else _statics(node)
        hidden = not _described(node) and len(extra) > _WIDTH  # they have lines of their own
        details = f"({' '.join(extra.split())})" if extra and not hidden else ""
    colour = treescope.formatting_util.color_from_string(type(node).__name__)
    badge = parts.build_one_line_tree_node(_clipped(name), background_color=colour).renderable
    return parts.siblings(badge, _clipped(details))


def _described(node: Node) -> bool:
    return overrides(type(node), "extra_repr")


def _statics(node: Node) -> str:
    return ", ".join(
        f"{key}={value_text(value)}"
        for key, slot, value in fields_of(node)
        if slot.static and not str(key).startswith("_") and not has_own_line(node, value)
    )


def _clipped(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."


def _root_marks(model: Node) -> list[str]:
    try:
        return [f"a stack of {size_of_stack(model)}"]
    except (ValueError, AttributeError):  # no stack, or leaves that are no arrays
        return []


def _module_marks(line: _Line) -> list[str]:
    marks = []
    if line.parameters and not line.lazy:
        marks.append(f"{line.parameters:,} parameter{'s' * (line.parameters > 1)}")
    if line.frozen:
        marks.append("frozen" if line.frozen == line.parameters else f"{line.frozen:,} frozen")
    tied = [each for each in line.below if each.source and each.role and is_array(each.value)]
    marks += [_clipped(f"{each.name} is tied to {each.source}") for each in tied[:2]]
    marks += ["lazy"] if line.lazy else ["uninitialised"] * line.undrawn
    marks += ["remat"] * bool(settings_of(line.value).remat)
    return marks + ["display it alone for more"] * line.is_cut


def _array_marks(line: _Line) -> list[str]:
    array, role = line.value, line.role
    marks = [] if role is None else ["buffer"] if role.buffer else ["frozen"] * role.frozen
    if is_traced(array):
        return [*marks, "traced"]
    if isinstance(array, jax.Array) and array.is_deleted():
        return [*marks, "deleted"]
    if isinstance(array, jax.Array) and not array.is_fully_replicated:
        spec = getattr(array.sharding, "spec", None)
        marks.append("sharded" if spec is None else f"sharded {tuple(spec)}")
    return marks + ["uninitialised"] * line.undrawn


def _shard_at_origin(array: Any) -> Any:
    """The part of an array that starts at its first number, if that is worth a picture."""
    if is_traced(array) or not isinstance(array, jax.Array | np.ndarray) or array.size <= 4:
        return None
    if not (jax.numpy.issubdtype(array.dtype, np.number) or array.dtype == bool):
        return None
    if isinstance(array, np.ndarray):
        return array
    shards = () if array.is_deleted() else array.addressable_shards
    return next((s.data for s in shards if not any(axis.start for axis in s.index)), None)


def _picture(array: Any, numbers: int) -> list[Any]:
    """A corner of the array. No more than that leaves an accelerator."""
    if not numbers:
        return []
    shard = _shard_at_origin(array)
    sizes = [min(size, _WIDTH) for size in shard.shape]
    while math.prod(sizes) > numbers:
        sizes[sizes.index(max(sizes))] -= 1
    if isinstance(shard, jax.Array) and all(d.platform == "cpu" for d in shard.devices()):
        shard = np.asarray(shard)  # a view, so that no slice is compiled
    with jax.ensure_compile_time_eval():
        corner = np.array(shard[tuple(map(slice, sizes))])
    notes = [f"the corner [{', '.join(f':{n}' for n in sizes)}]"] * (corner.shape != array.shape)
    if np.iscomplexobj(corner):
        corner, notes = np.abs(corner), [*notes, "magnitudes"]
    with np.errstate(all="ignore"):
        figure = treescope.render_array(corner if corner.dtype == bool else corner.astype(float))
    caption = [_comment(", ".join(notes))] * bool(notes)
    return [*caption, treescope.figures.treescope_part_from_display_object(figure)]
