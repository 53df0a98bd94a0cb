"""Drawing a model's outline as a foldable tree. Importing this file imports treescope.

A mark is a few words in the comment that ends a line, such as "frozen" or "eval mode".
"""

import contextlib
import html
import math
import warnings
from typing import Any

import jax
import numpy as np
import treescope
from treescope import rendering_parts as parts

from pytreenet._base import is_array, is_traced
from pytreenet.core import (
    Node,
    Packed,
    class_name,
    extra_repr_of,
    mode_marks,
    own_repr,
    settings_of,
    shortened,
    size_of_stack,
    snapshot,
    value_text,
)
from pytreenet.display.outline import (
    GAP,
    WIDTH,
    Line,
    has_extra_repr,
    outline_of,
    pictured_shard,
    statics_have_own_lines,
    statics_text,
)

with warnings.catch_warnings():  # treescope's set-up reads all of NumPy's names, even old ones.
    warnings.simplefilter("ignore", DeprecationWarning)
    treescope.type_registries.update_registries_for_imports()


def draw_page(model: Node) -> str:
    """The tree as HTML. Where scripts do not run, as on GitHub, the page shows the model's repr."""
    root = parts.build_full_line_with_annotations(draw_tree(model, ""))
    with _following_the_page_theme():
        drawn = treescope.lowering.render_to_html_as_root(root, compressed=True)
    return (
        f'<div style="overflow-x:auto">{drawn}'
        "<style>treescope-container:defined ~ .ptn-text {display: none}</style>"
        f'<pre class="ptn-text">{html.escape(shortened(repr(model), 60))}</pre></div>'
    )


def _following_the_page_theme() -> contextlib.AbstractContextManager[Any]:
    """A context in which treescope is light or dark as the page is, unless the user has chosen."""
    theme = getattr(treescope, "theme", None)  # Older versions of treescope are always light.
    if theme is not None and theme.get() == "light":  # "light" is the default.
        return theme.set_scoped("auto")  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def draw_tree(model: Node, access: str | None) -> Any:
    """The tree as a treescope part. Its copy buttons give code that starts with `access`."""
    model = snapshot(model)
    return _draw_line(outline_of(model), access, _root_marks(model))


def _draw_line(
    line: Line, root_access: str | None, extra_marks: list[str], parent_trains: bool = True
) -> Any:
    """The treescope part for a line and all that lies beneath it."""
    if line.value is GAP:
        return _comment(line.name)
    if line.tied_to is not None:
        head, marks, rows = parts.text(f"tied to {line.tied_to}"), [], []
    elif isinstance(line.value, Node):
        trains, marks_of_mode = mode_marks(line.value, parent_trains)
        head = _module_title(line.value)
        marks = [*_module_marks(line), *marks_of_mode, *extra_marks]
        rows = [_draw_line(child, root_access, [], trains) for child in line.children]
    else:
        head = parts.text(value_text(line.value))
        marks = _array_marks(line)
        rows = _draw_array(line.value, line.pictured_numbers)

    access = None if root_access is None else root_access + line.access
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
    """Grey text. It is darker than treescope's own comments, which are hard to read."""
    return parts.custom_text_color(parts.text(text), "color-mix(in srgb, currentColor 62%, #0000)")


def _module_title(node: Node) -> Any:
    """The class name on a coloured badge, and then the settings in brackets."""
    name = class_name(node)
    if isinstance(node, Packed):
        return parts.text("..." if name.startswith("_") else name)
    custom_repr = own_repr(node)
    if custom_repr is not None and "\n" not in custom_repr:
        name, bracket, rest = custom_repr.partition("(")
        details = bracket + rest
    elif statics_have_own_lines(node):
        details = ""
    else:
        settings = extra_repr_of(node) if has_extra_repr(node) else statics_text(node)
        details = f"({' '.join(settings.split())})" if settings else ""
    colour = treescope.formatting_util.color_from_string(class_name(node))
    badge = parts.build_one_line_tree_node(_clipped(name), background_color=colour).renderable
    return parts.siblings(badge, _clipped(details))


def _clipped(text: str) -> str:
    return text if len(text) <= WIDTH else f"{text[: WIDTH - 3]}..."


def _root_marks(model: Node) -> list[str]:
    try:
        return [f"a stack of {size_of_stack(model)}"]
    except (ValueError, AttributeError):  # The model is no stack, or its leaves are not arrays.
        return []


def _module_marks(line: Line) -> list[str]:
    marks = []
    if line.parameters and not line.is_lazy:
        marks.append("1 parameter" if line.parameters == 1 else f"{line.parameters:,} parameters")
    if line.frozen_parameters:
        is_all_frozen = line.frozen_parameters == line.parameters
        marks.append("frozen" if is_all_frozen else f"{line.frozen_parameters:,} frozen")
    tied_arrays = [
        child for child in line.children if child.tied_to and child.role and is_array(child.value)
    ]
    for child in tied_arrays[:2]:
        marks.append(_clipped(f"{child.name} is tied to {child.tied_to}"))
    if line.is_lazy:
        marks.append("lazy")
    elif line.is_undrawn:
        marks.append("uninitialised")
    if settings_of(line.value).remat:
        marks.append("remat")
    if line.is_cut:
        marks.append("display it alone for more")
    return marks


def _array_marks(line: Line) -> list[str]:
    array, marks = line.value, []
    if line.role and line.role.buffer:
        marks.append("buffer")
    elif line.role and line.role.frozen:
        marks.append("frozen")
    if line.is_undrawn:
        marks.append("uninitialised")
    elif is_traced(array):
        marks.append("traced")
    elif isinstance(array, jax.Array) and array.is_deleted():
        marks.append("deleted")
    elif isinstance(array, jax.Array) and not array.is_fully_replicated:
        spec = getattr(array.sharding, "spec", None)
        marks.append("sharded" if spec is None else f"sharded {tuple(spec)}")
    return marks


def _draw_array(array: Any, numbers: int) -> list[Any]:
    """The rows beneath an array's line: any caption, and a picture of at most `numbers` numbers."""
    if not numbers:
        return []
    corner = _corner(pictured_shard(array), numbers)
    notes = []
    if corner.shape != array.shape:
        slices = ", ".join(f":{size}" for size in corner.shape)
        notes.append(f"the corner [{slices}]")
    if np.iscomplexobj(corner):
        corner = np.abs(corner)
        notes.append("magnitudes")
    with np.errstate(all="ignore"):
        figure = treescope.render_array(corner if corner.dtype == bool else corner.astype(float))
    picture = treescope.figures.treescope_part_from_display_object(figure)
    return [_comment(", ".join(notes)), picture] if notes else [picture]


def _corner(shard: Any, numbers: int) -> np.ndarray:
    """A copy of the shard's first corner, with at most `numbers` numbers.

    Only that corner leaves an accelerator.
    """
    sizes = [min(size, WIDTH) for size in shard.shape]
    while math.prod(sizes) > numbers:
        sizes[sizes.index(max(sizes))] -= 1
    if isinstance(shard, jax.Array) and all(device.platform == "cpu" for device in shard.devices()):
        shard = np.asarray(shard)  # This is a view, and NumPy slices it without compiling.
    with jax.ensure_compile_time_eval():
        return np.array(shard[tuple(slice(size) for size in sizes)])
