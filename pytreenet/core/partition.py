"""Carrying any Python value through a JAX transform, with its dicts in their own order.

JAX sorts the keys of a dict, and a model may depend on their order. Everything here stores a
dict's keys, in order, as part of the structure.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from pytreenet.core.layout import Node
from pytreenet.core.static import Static


class Ordered(dict[Any, Any]):
    """A dict whose order is part of its pytree structure."""


jax.tree_util.register_pytree_with_keys(
    Ordered,
    lambda self: ([(jax.tree_util.DictKey(key), item) for key, item in self.items()], tuple(self)),
    lambda keys, items: Ordered(zip(keys, items, strict=True)),
)


def with_ordered_dicts(tree: Any) -> Any:
    """The tree with an `Ordered` for each plain dict."""
    return _retyped(tree, dict, Ordered)


def with_plain_dicts(tree: Any) -> Any:
    """The reverse of `with_ordered_dicts`, for handing the tree to a user's code."""
    return _retyped(tree, Ordered, dict)


def _retyped(tree: Any, old: Any, new: Any) -> Any:
    def convert(item: Any) -> Any:
        if isinstance(item, dict) and type(item) is old:
            return new((key, _retyped(value, old, new)) for key, value in item.items())
        return item

    return jax.tree.map(convert, tree, is_leaf=lambda x: type(x) is old or isinstance(x, Node))


def jit_in_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, where the dicts among the arguments and the results keep their order."""

    @jax.jit
    @functools.wraps(function)
    def compiled(*args: Any) -> Any:
        return with_ordered_dicts(function(*with_plain_dicts(args)))

    return lambda *args: with_plain_dicts(compiled(*with_ordered_dicts(args)))


class Partition:
    """A value that `split_arrays` has split into its `arrays` and all the rest.

    It is a pytree whose leaves are just those arrays, so it can enter and leave any JAX transform.
    """

    __slots__ = ("arrays", "plan")  # Pickles of an `Inspection` hold these two names.

    def __init__(self, plan: Any, arrays: Iterable[Any]) -> None:
        self.plan, self.arrays = plan, tuple(arrays)

    def merge(self) -> Any:
        """The value again."""
        return _build(self.plan, self.arrays)

    def map(self, function: Callable[..., Any], *others: Iterable[Any]) -> Any:
        """The value, with `function` applied to each array and to its partners in `others`."""
        rows = zip(self.arrays, *others, strict=True)
        return _build(self.plan, tuple(function(*row) for row in rows))


jax.tree_util.register_pytree_node(Partition, lambda self: (self.arrays, self.plan), Partition)


def split_arrays(value: Any) -> Partition:
    """Wrap any value so that it can pass through a JAX transform. `merge` unwraps it.

    Unlike JAX's own flattening, this leaves strings and Python numbers as they are, keeps dicts in
    order, and looks inside plain dataclasses.

    >>> given = extend.split_arrays({"name": "a", "value": jnp.ones(2)})
    >>> jax.jit(lambda inside: inside)(given).merge()["name"]
    'a'
    """
    return _Splitter(distinct=False, copy_drafts=False).split(value)


def split_distinct_arrays(value: Any) -> Partition:
    """`split_arrays`, where an array that occurs twice is held once."""
    return _Splitter(distinct=True, copy_drafts=False).split(value)


def copy_as_it_is(value: Any) -> Any:
    """A copy that later changes cannot reach: drafts are frozen, and lists and dicts are new."""
    return _Splitter(distinct=False, copy_drafts=True).split(value).merge()


class _Splitter:
    """Takes the arrays out of a value, and makes a plan for putting it together again.

    | item | plan |
    |---|---|
    | an array | its position in `arrays` |
    | a dict | `(its keys, the plans of its values)` |
    | a plain dataclass that holds arrays | `(its class, (the plan of a dict of its fields,))` |
    | any other pytree | `(its treedef, the plans of its children)` |
    | anything else | the item itself, in a `Static` |

    So `{"x": array, "n": 3}` has the plan `(("x", "n"), (0, Static(3)))`.
    """

    def __init__(self, distinct: bool, copy_drafts: bool) -> None:
        self.distinct, self.copy_drafts = distinct, copy_drafts
        self.arrays: list[Any] = []
        self.positions: dict[int, int] = {}

    def split(self, value: Any) -> Partition:
        plan = self._plan(value)
        return Partition(plan, self.arrays)

    def _plan(self, item: Any) -> Any:
        if isinstance(item, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            if not self.distinct or id(item) not in self.positions:
                self.positions[id(item)] = len(self.arrays)
                self.arrays.append(item)
            return self.positions[id(item)]
        if type(item) is dict:
            return tuple(item), tuple(map(self._plan, item.values()))
        if isinstance(item, Node) and item._draft is not None and not self.copy_drafts:
            return Static(item)  # The draft stays the live object that it is.
        if not jax.tree_util.all_leaves([item]):
            children, treedef = jax.tree.flatten(item, lambda child: child is not item)
            return treedef, tuple(map(self._plan, children))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = {f.name: getattr(item, f.name, None) for f in dataclasses.fields(item)}
            fields |= getattr(item, "__dict__", {})
            if split_arrays(fields).arrays:
                return type(item), (self._plan(fields),)
        return Static(item)


def _build(plan: Any, arrays: tuple[Any, ...]) -> Any:
    if isinstance(plan, int):
        return arrays[plan]
    if isinstance(plan, Static):
        return plan.value
    structure, children = plan
    items = [_build(child, arrays) for child in children]
    if type(structure) is tuple:
        return dict(zip(structure, items, strict=True))
    if isinstance(structure, type):
        instance: Any = object.__new__(structure)
        for name, value in items[0].items():
            object.__setattr__(instance, name, value)
        return instance
    return structure.unflatten(items)
