"""Arithmetic on JAX's symbolic sizes, read from the text in which JAX prints and parses them."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

Size = Any  # An int, or a symbolic size such as `2*b + 1`.
Shape = tuple[Size, ...]

_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Pow": operator.pow,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}


def is_fixed(*sizes: Size) -> bool:
    return all(hasattr(size, "__index__") for size in sizes)


def fold(size: Size, leaf: Callable[[int | str], T], combine: Callable[[str, T, T], T]) -> T:
    """Compute a size, given what a number or a name is, and how two values combine.

    For `2*b`, this is `combine("Mult", leaf(2), leaf("b"))`. `_ON_INTEGERS` lists the operations.
    """

    def visit(node: ast.expr) -> T:
        match node:
            case ast.Constant(int(number)):
                return leaf(number)
            case ast.Name(name):
                return leaf(name)
            case ast.UnaryOp(ast.USub(), operand):
                return combine("Sub", leaf(0), visit(operand))
            case ast.BinOp(left, operation, right):
                return combine(type(operation).__name__, visit(left), visit(right))
            case ast.Call(ast.Name(function), [left, right]):
                return combine(function, visit(left), visit(right))
        raise ValueError(f"Cannot read the size {size}.")

    return visit(_parsed(str(size)))


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The size as a number, given a value for each name in it."""
    return fold(
        size,
        lambda leaf: values[leaf] if isinstance(leaf, str) else leaf,
        lambda operation, left, right: _ON_INTEGERS[operation](left, right),
    )


def names_in(size: Size) -> set[str]:
    return fold(
        size,
        lambda leaf: {leaf} if isinstance(leaf, str) else set(),
        lambda _, left, right: left | right,
    )


def as_line(size: Size) -> tuple[str, int, int] | None:
    """`(name, factor, offset)` if the size is `factor*name + offset`, and otherwise None."""
    names = names_in(size)
    if len(names) != 1:
        return None
    (name,) = names
    offset = evaluate(size, {name: 0})
    factor = evaluate(size, {name: 1}) - offset
    is_line = factor > 0 and "(" not in str(size) and "^" not in str(size)
    return (name, factor, offset) if is_line else None
