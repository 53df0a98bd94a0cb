"""A model as text, in PyTorch's style."""

import itertools
import sys
import textwrap
from typing import Any

import numpy as np

from pytreenet.core.arrays import describe, is_array, is_readable
from pytreenet.core.classes import overrides
from pytreenet.core.drafts import fields_of, settings_of
from pytreenet.core.fields import Role, Undrawn
from pytreenet.core.layout import Kind, Node
from pytreenet.core.reading import Packed


def render(node: Any, parent_trains: bool = True) -> str:
    name, extra = class_name(node), extra_of(node)
    trains, mode_marks = mode_of(node, parent_trains)
    rows = [(k, _child(value, trains)) for k, _, value in fields_of(node) if is_row(node, value)]
    lines = [*extra.splitlines(), *_collapse(rows)]
    if rows or len(lines) > 1:
        text = f"{name}(\n{textwrap.indent(chr(10).join(lines), '  ')}\n)"
    else:
        text = f"{name}({extra})"
    marks = _marks(node) + mode_marks
    return text + (f" [{', '.join(marks)}]" if marks else "")


def mode_of(node: Any, parent_trains: bool) -> tuple[bool, list[str]]:
    """Whether the node is in training mode, and a mark if its parent is in the other."""
    if isinstance(node, Packed) or settings_of(node).training == parent_trains:
        return parent_trains, []
    return not parent_trains, ["eval mode" if parent_trains else "training mode"]


def class_name(node: Any) -> str:
    if treedef := settings_of(node).treedef:
        return str(treedef.node_data()[0].__name__)
    return "tuple" if isinstance(node, Packed) else type(node).__name__


def extra_of(node: Any) -> str:
    try:
        return str(node.extra_repr())
    except Exception:  # JAX may have put anything in the leaves, and a repr must not fail
        return own_fields(node)


def own_repr(node: Any) -> str | None:
    """The repr of a module whose class writes its own, unless that fails."""
    try:
        return repr(node) if overrides(type(node), "__repr__") else None
    except Exception:
        return None


def shortened(text: str, most: int) -> str:
    """At most about `most` lines, for a notebook to keep."""
    lines, half = text.splitlines(), most // 2
    if len(lines) > most + 1:
        lines[half:-half] = [f"  ... {len(lines) - 2 * half:,} more lines, which print() shows"]
    return "\n".join(lines)


def shows_html() -> bool:
    """False in IPython's terminal, which asks for every format and uses the text."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell is None or "text/html" in shell.display_formatter.active_types


def is_row(node: Any, value: Any) -> bool:
    return isinstance(value, Node) or (node._lists_functions and callable(value))


def _child(value: Any, parent_trains: bool) -> str:
    if not isinstance(value, Node):
        return value_text(value)
    return own_repr(value) or render(value, parent_trains)


def _collapse(rows: list[tuple[Any, str]]) -> list[str]:
    lines = []
    for (numbered, text), group in itertools.groupby(rows, lambda r: (str(r[0]).isdigit(), r[1])):
        keys = [key for key, _ in group]
        if numbered and len(keys) > 1:
            lines.append(f"({keys[0]}-{keys[-1]}): {len(keys)} x {text}")
        else:
            lines += [f"({key}): {text}" for key in keys]
    return lines


def _marks(node: Any) -> list[str]:
    arrays = [(slot.role, value) for _, slot, value in fields_of(node) if slot.kind is Kind.LEAF]
    waiting = settings_of(node).unbuilt or any(isinstance(v, Undrawn) for _, v in arrays)
    frozen = [role.frozen for role, _ in arrays if not role.buffer]
    marks = ["uninitialised"] * bool(waiting) + ["remat"] * bool(settings_of(node).remat)
    return marks + (["frozen" if all(frozen) else "partly frozen"] if any(frozen) else [])


def own_fields(node: Any) -> str:
    """The default `extra_repr`: the arrays and the public static values."""
    parts = [
        f"{key}={value_text(value, slot.role)}"
        for key, slot, value in fields_of(node)
        if not is_row(node, value) and not (slot.static and str(key).startswith("_"))
    ]
    return (", " if sum(map(len, parts)) < 80 else ",\n").join(parts)


def value_text(value: Any, role: Role | None = None) -> str:
    if not is_array(value):
        return getattr(value, "__name__", None) or textwrap.shorten(repr(value), 80)
    text = describe(value)
    numeric = getattr(value.dtype, "kind", None) in ("b", "i", "u", "f")
    visible = numeric and hasattr(value, "tolist") and is_readable(value)
    if visible and value.size <= 4 and not getattr(value, "is_deleted", bool)():
        numbers = np.ravel(value.tolist()).tolist()  # JAX's ravel would be traced under jit
        text += f"({', '.join(f'{number:.6g}' for number in numbers)})"
    return f"buffer {text}" if role and role.buffer else text
