"""Showing an optax rule the blocks of a stack, so that they get the update of plain layers.

The model, the gradients and the rule's state always hold a stack as one array. Say that is
`block.weight`, of shape (12, 8, 4). The rule sees it in the first view that gives the right update:

| view | the rule sees | right for |
|---|---|---|
| whole | the array as it is | elementwise rules, and norms of all parameters together |
| folded | one array of (96, 4) | those rules, if a mask reads `ndim` |
| apart | 12 arrays of (8, 4), each under the key `block.weight` | norms and shapes of each array |
| nested | a dict of those 12 under `block.weight` | the same, if a mask is a fixed dict by name |

In the last two views the update's compile time grows with the number of blocks.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from pytreenet._base import dotted, gathered, sharded_like, warn_user
from pytreenet.core import Module, walk_nodes
from pytreenet.training.rule_parts import numbers_missing_axis
from pytreenet.training.rule_traces import (
    Trace,
    formulas,
    is_blind_to_blocks,
    reads_positions,
    trace_rule,
    treats_blocks_alike,
)
from pytreenet.training.rules import Arrays

Shape = tuple[int, ...]


class Kind(enum.Enum):
    FOLDED = enum.auto()
    APART = enum.auto()
    NESTED = enum.auto()


class BlockName(str):
    """A parameter's name, as the key of one of its blocks.

    It equals the plain name, so masks and labels read it as that. It differs from the keys of the
    other blocks, so one dict can hold them all.
    """

    block: int

    def __new__(cls, name: str, block: int) -> Self:
        self = super().__new__(cls, name)
        self.block = block
        return self

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) and self.block == getattr(other, "block", self.block)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: str) -> bool:
        return (str(self), self.block) < (str(other), getattr(other, "block", self.block))

    __hash__ = str.__hash__


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter's type, with its shape cut into the axes of its stacks and those of a block."""

    name: str
    stack: Shape
    block: Shape
    dtype: Any

    @property
    def whole(self) -> Shape:
        return *self.stack, *self.block

    @property
    def folded(self) -> Shape:
        return math.prod((*self.stack, *self.block[:1])), *self.block[1:]


@dataclasses.dataclass(frozen=True)
class BlockView:
    """A view other than the whole one. Pickles of an optimizer name this class and its parts."""

    kind: Kind
    parameters: tuple[Parameter, ...]

    def rule(self, tx: Any) -> Any:
        """`tx`, as a rule that takes whole stacks and keeps its state as whole stacks."""

        def init(parameters: Arrays) -> Any:
            return self._join(tx.init(self.show(parameters)))

        def update(grads: Arrays, state: Any, parameters: Arrays, **extra: Any) -> Any:
            shown = self.show(parameters)
            # A fixed mask hides a whole nested dict, and a function each block, so we ask the rule.
            is_nested = self.kind is Kind.NESTED
            like = jax.eval_shape(tx.init, shown) if is_nested else self._keys_for(state)
            extra = {key: self._show_extra(key, value, parameters) for key, value in extra.items()}
            results = tx.update(self.show(grads), self._split(state, like), shown, **extra)
            updates, after = self._join(results)
            return _sharded_as(updates, parameters), _sharded_as(after, state)

        return optax.GradientTransformationExtraArgs(init, update)

    def show(self, arrays: Arrays) -> Any:
        """A dict by name, as the rule sees it."""
        return self._split(arrays, self._keys_for(arrays))

    def _keys_for(self, tree: Any) -> Any:
        """`tree`, in which each dict by name has the keys of this view, and zeros for values."""
        stacked = self._stacked()

        def is_by_name(node: Any) -> bool:
            return isinstance(node, dict) and not stacked.keys().isdisjoint(node)

        def keys_for(node: Any) -> Any:
            if not is_by_name(node):
                return node
            keys: dict[str, Any] = {name: 0 for name in node if name not in stacked}
            for name in stacked.keys() & node:
                count = math.prod(stacked[name].stack)
                blocks: dict[str, Any] = {BlockName(name, block): 0 for block in range(count)}
                keys |= {name: blocks} if self.kind is Kind.NESTED else blocks
            return keys

        return jax.tree.map(keys_for, tree, is_leaf=is_by_name)

    def _show_extra(self, keyword: str, value: Any, parameters: Arrays) -> Any:
        if isinstance(value, dict) and value.keys() == parameters.keys():
            return self.show(value)
        if keyword not in ("value_fn", "obj_fn", "grad_fn") or value is None:
            return value

        @functools.wraps(value)  # A line search reads the function's signature.
        def on_shown(shown: Any, *args: Any, **kwargs: Any) -> Any:
            result = value(self._join(shown), *args, **kwargs)
            return self.show(result) if keyword == "grad_fn" else result

        return on_shown

    def _stacked(self) -> dict[str, Parameter]:
        return {each.name: each for each in self.parameters if each.stack}

    def _split(self, tree: Any, like: Any) -> Any:
        """`tree` in this view, in which it has the structure of `like`."""
        if self.kind is Kind.FOLDED:
            return self._reshape(tree, lambda each: (each.whole, each.folded))
        stacked = self._stacked()

        def split(keys: Any, node: Any) -> Any:
            if not _has_blocks(keys):
                return node
            if self.kind is Kind.NESTED:
                node = {str(next(iter(keys))): node}
            blocks = {name: _unstack(stacked[name], node[name]) for name in stacked.keys() & node}
            return {
                key: blocks[key][key.block] if isinstance(key, BlockName) else node[key]
                for key in keys
            }

        return jax.tree.map(split, like, tree, is_leaf=_has_blocks)

    def _join(self, tree: Any) -> Any:
        """The reverse of `_split`."""
        if self.kind is Kind.FOLDED:
            return self._reshape(tree, lambda each: (each.folded, each.whole))
        stacked = self._stacked()

        def join(node: Any) -> Any:
            if not _has_blocks(node):
                return node
            groups: dict[str, list[Any]] = {}
            for key in sorted(node):
                groups.setdefault(str(key), []).append(node[key])
            joined = {
                name: _stack(stacked[name], group) if name in stacked else group[0]
                for name, group in groups.items()
            }
            return joined.popitem()[1] if self.kind is Kind.NESTED else joined

        return jax.tree.map(join, tree, is_leaf=_has_blocks)

    def _reshape(self, tree: Any, shapes: Callable[[Parameter], tuple[Shape, Shape]]) -> Any:
        """Give each array that has a stack's name and the first of its `shapes` the second."""
        stacked = self._stacked()

        def reshape(path: tuple[Any, ...], array: Any) -> Any:
            for step in path:
                if each := stacked.get(getattr(step, "key", "")):
                    old, new = shapes(each)
                    if array.shape == old:
                        return gathered(array, len(each.stack) + 1).reshape(new)
            return array

        return jax.tree.map_with_path(reshape, tree)


def _has_blocks(node: Any) -> bool:
    return isinstance(node, dict) and any(isinstance(key, BlockName) for key in node)


def _axes_before(shape: Shape, end: Shape) -> int:
    """Where a stack's axes go. They follow axes such as L-BFGS's history, and else come first."""
    start = len(shape) - len(end)
    return start if start >= 0 and shape[start:] == end else 0


def _unstack(parameter: Parameter, tree: Any) -> list[Any]:
    """Each block's part of a tree of arrays that belong to the parameter."""
    count = math.prod(parameter.stack)

    def rows_of(array: Any) -> tuple[Any, ...]:
        start = _axes_before(array.shape, parameter.whole)
        stop = start + len(parameter.stack)
        return jnp.unstack(jax.lax.collapse(gathered(array, stop), start, stop), axis=start)

    arrays, structure = jax.tree.flatten(tree)
    rows = [rows_of(array) for array in arrays]
    return [jax.tree.unflatten(structure, [each[i] for each in rows]) for i in range(count)]


def _stack(parameter: Parameter, trees: list[Any]) -> Any:
    def stack(*rows: Any) -> Any:
        shape = jnp.shape(rows[0])
        start = _axes_before(shape, parameter.block)
        return jnp.stack(rows, start).reshape(*shape[:start], *parameter.stack, *shape[start:])

    return jax.tree.map(stack, *trees)


def _sharded_as(tree: Any, before: Any) -> Any:
    """`tree`, with each array sharded as the one that had its path and its shape before."""
    old = dict(jax.tree.leaves_with_path(before))

    def shard(path: Any, new: Any) -> Any:
        is_same = path in old and jnp.shape(new) == jnp.shape(old[path])
        return sharded_like(new, old[path]) if is_same else new

    return jax.tree.map_with_path(shard, tree)


# Choosing the view


def choose_view(tx: Any, model: Module, arrays: Mapping[str, Any]) -> BlockView | None:
    """The view in which `tx` updates the `arrays` of `model` rightly, or None for the whole one."""
    stacks = [
        dotted((*path, child.field, ""))
        for path, node in walk_nodes(model)
        if (child := type(node).__stacked_child__)
    ]
    parameters = []
    for name, array in sorted(arrays.items()):
        axes = sum(name.startswith(stack) for stack in stacks)
        parameters.append(Parameter(name, array.shape[:axes], array.shape[axes:], array.dtype))
    if not any(each.stack for each in parameters):
        return None
    kind = _Choice(tx, parameters, stacks).kind()
    return None if kind is None else BlockView(kind, tuple(parameters))


class _Choice:
    """The search for a view in which a rule computes the formulas that a plain layer would get.

    Tracing the rule on the shapes of a single block gives those formulas.
    """

    def __init__(self, tx: Any, parameters: list[Parameter], stacks: list[str]) -> None:
        self.tx, self.parameters, self.stacks = tx, parameters, stacks
        self.stacked = {each.name for each in parameters if each.stack}
        self.whole = self._types(lambda each: each.whole)
        self.one_block = self._types(lambda each: each.block)

    def kind(self) -> Kind | None:
        whole, one_block = trace_rule(self.tx, self.whole), trace_rule(self.tx, self.one_block)
        if one_block is None:
            return None  # The rule takes only whole stacks, or needs more than we can give it.
        wanted = formulas(one_block)
        if self._is_right(whole, self.whole, wanted) or self._was_written_for_stacks(whole):
            return None

        folded = self._types(lambda each: each.folded if each.stack else each.block)
        if self._is_right(trace_rule(self.tx, folded), folded, wanted):
            return Kind.FOLDED

        others = {name: each for name, each in self.one_block.items() if name not in self.stacked}
        pairs = {BlockName(name, i): self.one_block[name] for name in self.stacked for i in (0, 1)}
        apart = trace_rule(self.tx, others | pairs)
        if apart and treats_blocks_alike(apart):
            return Kind.APART

        singles = {name: {BlockName(name, 0): self.one_block[name]} for name in self.stacked}
        nested = trace_rule(self.tx, others | singles)
        if nested and formulas(nested) == wanted:
            return Kind.NESTED
        warn_user(
            f"The rule reads shapes or norms, but cannot take the blocks of {min(self.stacked)} "
            "one by one, so their update differs from that of plain layers. Write each mask and "
            "label as a function of the parameters, or accept this with whole_stacks=True."
        )
        return None

    def _types(self, shape_of: Callable[[Parameter], Shape]) -> dict[str, Any]:
        return {p.name: jax.ShapeDtypeStruct(shape_of(p), p.dtype) for p in self.parameters}

    def _is_right(self, trace: Trace | None, types: dict[str, Any], wanted: list[int]) -> bool:
        if trace is None:
            return False
        return formulas(trace) == wanted and is_blind_to_blocks(trace, types, self.stacked)

    def _was_written_for_stacks(self, whole: Trace | None) -> bool:
        """Whether the rule allows for the extra axis by itself, as it may by a stack's name."""
        if whole is None:
            return False
        if numbers_missing_axis(self.tx, self.one_block):
            return True
        renamed = {_plain_name(name, self.stacks): each for name, each in self.one_block.items()}
        plain = trace_rule(self.tx, renamed)
        if plain is None:
            return False
        has_rate_by_depth = reads_positions(whole) and not reads_positions(plain)
        return has_rate_by_depth or self._is_right(whole, self.whole, formulas(plain))


def _plain_name(name: str, stacks: list[str]) -> str:
    """The name in a plain loop's first block, such as `body.0.weight` for `body.block.weight`."""
    for stack in sorted(stacks, key=len, reverse=True):
        if name.startswith(stack):
            name = ".".join([*stack.split(".")[:-2], "0", name.removeprefix(stack)])
    return name
