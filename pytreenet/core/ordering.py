"""Keeping the order of a dict's keys on the way through JAX, which sorts them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pytreenet.core.layout import Node


class Ordered(dict[Any, Any]):
    """A dict whose order is part of its pytree structure."""


jax.tree_util.register_pytree_with_keys(
    Ordered,
    lambda self: ([(jax.tree_util.DictKey(key), item) for key, item in self.items()], tuple(self)),
    lambda keys, items: Ordered(zip(keys, items, strict=True)),
)


def ordered(tree: Any) -> Any:
    """The tree with an `Ordered` for each plain dict."""
    return _retyped(tree, dict, Ordered)


def plain(tree: Any) -> Any:
    """The reverse of `ordered`, for handing the tree to a user's code."""
    return _retyped(tree, Ordered, dict)


def jit_in_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, where the dicts among the arguments and the results keep their order."""

    @jax.jit
    @functools.wraps(function)
    def compiled(*args: Any) -> Any:
        return ordered(function(*plain(args)))

    return lambda *args: plain(compiled(*ordered(args)))


def _retyped(tree: Any, old: Any, new: Any) -> Any:
    def convert(item: Any) -> Any:
        if isinstance(item, dict) and type(item) is old:
            return new((key, _retyped(value, old, new)) for key, value in item.items())
        return item

    return jax.tree.map(convert, tree, is_leaf=lambda x: type(x) is old or isinstance(x, Node))
