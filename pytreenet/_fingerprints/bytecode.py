"""What a function's code does with names from outside it, as its bytecode shows."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Literal, NamedTuple

Root = Literal["global", "closure", "import", "other"]

_ROOTS: dict[str, Root] = {
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "LOAD_FROM_DICT_OR_GLOBALS": "global",
    "LOAD_DEREF": "closure",
    "LOAD_CLASSDEREF": "closure",
    "LOAD_FROM_DICT_OR_DEREF": "closure",
}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW")
_COLLECTING_METHODS = ("append", "extend", "add")
_CALLBACKS = ("io_callback", "pure_callback")


class Use(NamedTuple):
    """One mention of a name, with the attributes that follow it.

    | code | root | names | reads |
    |---|---|---|---|
    | `x * CFG.model.scale` | "global" | ("CFG", "model", "scale") | True |
    | `calls.append(1)`, `calls += 1` or `calls[0] = 1` | "closure" | ("calls",) | False |
    | `self.scale` | "other" | ("scale",) | True |
    | `from ..conf import scale` | "import" | ("..conf",) | True |
    """

    root: Root
    names: tuple[str, ...]
    reads: bool  # False if the code only counts or collects there, so its result cannot change


@functools.lru_cache(4096)
def uses_in(code: types.CodeType) -> tuple[Use, ...]:
    """Each distinct use in the code and in its inner functions, in order."""
    return tuple(dict.fromkeys(_uses(code)))


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The attributes that the code may read. Its strings count, since `getattr` takes them."""
    names = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    for use in uses_in(code):
        names.update(use.names if use.reads else ())
    return frozenset(names)


def _uses(code: types.CodeType) -> Iterator[Use]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    position, is_callback = 0, False
    while position < len(steps):
        step = steps[position]
        position += 1
        if step.opname == "IMPORT_NAME":
            level = steps[position - 3].argval  # The level and the names to import come before.
            yield Use("import", ("." * level + step.argval,), True)
        elif isinstance(step.argval, types.CodeType):
            yield from map(_on_host, uses_in(step.argval)) if is_callback else uses_in(step.argval)
            is_callback = False
        elif step.opname.startswith("CALL"):
            is_callback = False
        elif step.opname in _ROOTS or step.opname in _ATTRIBUTE_LOADS:
            names = [step.argval]
            while steps[position].opname in _ATTRIBUTE_LOADS:
                names.append(steps[position].argval)
                position += 1
            root, following = _ROOTS.get(step.opname, "other"), steps[position : position + 3]
            if is_callback:
                yield _on_host(Use(root, tuple(names), True))
            elif (
                len(names) > 1 and names[-1] in _COLLECTING_METHODS and _is_dropped(steps, position)
            ):
                yield Use(root, tuple(names[:-1]), False)
            else:
                is_updated = position >= 2 and _updates_attribute(steps[position - 2 :])
                yield Use(root, tuple(names), not is_updated and not _writes(following, names[-1]))
            is_callback = names[-2:] == ["debug", "callback"] or names[-1] in _CALLBACKS
        elif step.opname.startswith("LOAD_FAST") and not _is_captured(code, step):
            is_callback = False


def _is_captured(code: types.CodeType, step: dis.Instruction) -> bool:
    """Whether the step loads a variable for an inner function to capture."""
    return step.argval in code.co_cellvars + code.co_freevars


def _on_host(use: Use) -> Use:
    """A callback looks at its globals whenever it runs, so compiled code keeps none of them."""
    return use._replace(reads=False) if use.root == "global" else use


def _is_dropped(steps: list[dis.Instruction], position: int) -> bool:
    """Whether the call whose arguments begin at `position` is a statement of its own."""
    depth = 2  # The method and its object are on the stack.
    for step in steps[position:]:
        if depth < 2 and step.opname != "CALL":  # In Python 3.11, PRECALL has taken the arguments.
            return step.opname == "POP_TOP"
        depth += dis.stack_effect(step.opcode, step.arg)
    return False


def _updates_attribute(steps: list[dis.Instruction]) -> bool:
    """Whether these steps fetch the `n` of `thing.n += ...`."""
    return steps[0].opname == "COPY" and steps[0].arg == 1 and steps[1].opname == "LOAD_ATTR"


def _writes(following: list[dis.Instruction], name: str) -> bool:
    """Whether the steps that follow the load of `name` only write to it."""
    if len(following) < 3:
        return False
    first, second, third = following
    if first.opname == "STORE_ATTR" or _updates_attribute(following):
        return True
    if first.opname not in _SIMPLE_LOADS:
        return False
    sets_item = second.opname == "STORE_SUBSCR"
    updates_item = (second.opname, second.arg) == (third.opname, third.arg) == ("COPY", 2)
    updates_name = second.argrepr == "+=" and third.opname in ("STORE_GLOBAL", "STORE_DEREF")
    return sets_item or updates_item or (updates_name and third.argval == name)
