"""A model as text, in PyTorch's style."""

import contextlib
import itertools
import sys
import textwrap
from typing import Any

import numpy as np

from pytreenet._base import describe, is_array, is_readable, printable, printable_lines
from pytreenet.core.classes import overrides
from pytreenet.core.differing import differing_keys, exact_values, terms_key
from pytreenet.core.fields import Role, Undrawn
from pytreenet.core.layout import Kind, Node, Packed
from pytreenet.core.reading import fields_of, settings_of


def render(node: Any, parent_trains: bool = True) -> str:
    name, extra = class_name(node), extra_repr_of(node)
    trains, marks_of_mode = mode_marks(node, parent_trains)
    rows = [
        (printable(key), _child_text(value, trains))
        for key, _, value in fields_of(node)
        if has_own_line(node, value)
    ]
    lines = [*extra.splitlines(), *_collapse(rows)]
    if rows or len(lines) > 1:
        body = textwrap.indent("\n".join(lines), "  ")
        text = f"{name}(\n{body}\n)"
    else:
        text = f"{name}({extra})"
    marks = _marks(node) + marks_of_mode
    return f"{text} [{', '.join(marks)}]" if marks else text


def mode_marks(node: Any, parent_trains: bool) -> tuple[bool, list[str]]:
    """Whether the node is in training mode, and a mark if its parent is in the other."""
    if isinstance(node, Packed) or settings_of(node).training == parent_trains:
        return parent_trains, []
    return not parent_trains, ["eval mode" if parent_trains else "training mode"]


def class_name(node: Any) -> str:
    if treedef := settings_of(node).treedef:
        return printable(treedef.node_data()[0].__name__)
    return "tuple" if isinstance(node, Packed) else printable(type(node).__name__)


def extra_repr_of(node: Any) -> str:
    try:
        return printable_lines(node.extra_repr())
    except Exception:  # JAX may have put anything in the leaves, and a repr must not fail.
        return own_fields(node)


def own_repr(node: Any) -> str | None:
    """The repr of a module whose class writes its own, unless that fails."""
    try:
        return printable_lines(repr(node)) if overrides(type(node), "__repr__") else None
    except Exception:
        return None


def shortened(text: str, most: int) -> str:
    """The text cut to about `most` lines, because a notebook stores all that it shows."""
    lines, half = text.splitlines(), most // 2
    if len(lines) > most + 1:
        lines[half:-half] = [f"  ... {len(lines) - 2 * half:,} more lines, which print() shows"]
    return "\n".join(lines)


def shows_html() -> bool:
    """False in IPython's terminal, which asks for every format and uses the text."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell is None or "text/html" in shell.display_formatter.active_types


def has_own_line(node: Any, value: Any) -> bool:
    """Whether the field is a child, or a function among a container's items."""
    return isinstance(value, Node) or (node._lists_functions and callable(value))


def _child_text(value: Any, parent_trains: bool) -> str:
    if not isinstance(value, Node):
        return value_text(value)
    return own_repr(value) or render(value, parent_trains)


def _collapse(rows: list[tuple[str, str]]) -> list[str]:
    """A line for each child. Numbered neighbours that print alike share one, as in `(0-3): 4 x`."""

    def likeness(row: tuple[str, str]) -> tuple[bool, str]:
        key, text = row
        return key.isdigit(), text

    lines = []
    for (is_numbered, text), group in itertools.groupby(rows, likeness):
        keys = [key for key, _ in group]
        if is_numbered and len(keys) > 1:
            lines.append(f"({keys[0]}-{keys[-1]}): {len(keys)} x {text}")
        else:
            lines += [f"({key}): {text}" for key in keys]
    return lines


def _marks(node: Any) -> list[str]:
    """The words in brackets after a module."""
    settings = settings_of(node)
    arrays = [(slot.role, value) for _, slot, value in fields_of(node) if slot.kind is Kind.LEAF]
    frozen = [role.frozen for role, _ in arrays if not role.buffer]
    marks = []
    if settings.unbuilt or any(isinstance(value, Undrawn) for _, value in arrays):
        marks.append("uninitialised")
    if settings.remat:
        marks.append("remat")
    if any(frozen):
        marks.append("frozen" if all(frozen) else "partly frozen")
    return marks


def own_fields(node: Any) -> str:
    """The default `extra_repr`: the arrays and the public static values."""
    texts = {
        key: value_text(value, slot.role)
        for key, slot, value in fields_of(node)
        if not has_own_line(node, value) and not (slot.static and str(key).startswith("_"))
    }
    for name in differing_keys(node):
        texts.pop(terms_key(name), None)
        with contextlib.suppress(RuntimeError):  # The array may have been donated.
            if (values := exact_values(node, name)) is not None:
                texts[name] = numbers_text(values)
    parts = [f"{printable(key)}={text}" for key, text in texts.items()]
    fits_one_line = sum(map(len, parts)) < 80
    return ", ".join(parts) if fits_one_line else ",\n".join(parts)


def numbers_text(values: np.ndarray) -> str:
    """Each model's number on one line, such as "[0.1, 0.6]"."""
    if not values.ndim:
        return f"{float(values):.6g}"
    return textwrap.shorten(f"[{', '.join(map(numbers_text, values))}]", 200, placeholder=" ...]")


def value_text(value: Any, role: Role | None = None) -> str:
    if not is_array(value):
        return printable(getattr(value, "__name__", None) or textwrap.shorten(repr(value), 80))
    text = describe(value)
    is_real = getattr(value.dtype, "kind", None) in ("b", "i", "u", "f")
    is_deleted = hasattr(value, "is_deleted") and is_readable(value) and value.is_deleted()
    has_values = hasattr(value, "tolist") and is_readable(value) and not is_deleted
    if is_real and has_values and value.size <= 4:
        numbers = np.ravel(value.tolist()).tolist()  # JAX's ravel would be traced under jit.
        text += f"({', '.join(f'{number:.6g}' for number in numbers)})"
    return f"buffer {text}" if role and role.buffer else text
