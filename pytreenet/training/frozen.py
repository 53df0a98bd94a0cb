"""Keeping a model's frozen parameters out of what a compiled step copies.

`jit` gives each result a buffer of its own, also if it is an argument that has not changed. For a
large base under small adapters, every step would then copy the base. So the frozen parameters
enter a step apart from the trainer, are never donated, and do not come out of it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax

from pytreenet._base import dotted
from pytreenet.core import Module, frozen_positions, is_frozen_parameter, walk_arrays

M = TypeVar("M", bound=Module)
T = TypeVar("T")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Kept:
    """Stands in a pytree for the array at this position of a list that is kept elsewhere."""

    position: int


def with_kept(tree: T, positions: dict[int, int]) -> T:
    """The pytree with a `Kept` for some leaves. `positions` has theirs, by the leaf's index."""
    if not positions:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    for index, position in positions.items():
        leaves[index] = Kept(position)
    result: T = jax.tree.unflatten(structure, leaves)
    return result


def filled_in(tree: T, arrays: Sequence[Any]) -> T:
    """The pytree with one of the `arrays` for each `Kept`."""
    if not arrays:
        return tree
    result: T = jax.tree.map(
        lambda leaf: arrays[leaf.position] if isinstance(leaf, Kept) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, Kept),
    )
    return result


def find_frozen(tree: Any, arrays: Mapping[int, Any]) -> dict[int, int]:
    """The `positions` for `with_kept`, of the frozen parameters that are among these very `arrays`.

    A buffer or an output may be such an array too. It is left alone, as it needs its own copy.
    """
    if not arrays:
        return {}
    position_by_id = {id(array): position for position, array in arrays.items()}
    found, start = {}, 0
    for part in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Module)):
        leaves = jax.tree.leaves(part)
        for index in frozen_positions(part) if isinstance(part, Module) else ():
            if id(leaves[index]) in position_by_id:
                found[start + index] = position_by_id[id(leaves[index])]
        start += len(leaves)
    return found


class Splitter:
    """Takes the frozen parameters out of a trainer and of its successors.

    If the first trainer has none, the later ones are not searched, so their steps cost no more.
    Only the first decides that. A step must leave out all that the copy before it has left out,
    or it would donate the user's own arrays.
    """

    def __init__(self) -> None:
        self._latest: tuple[Any, list[int]] = None, []  # a structure, and its frozen leaves
        self._finds_none = False

    def split(self, trainer: M) -> tuple[M, list[Any]]:
        """The trainer with a `Kept` for each frozen parameter, and the list of those."""
        if self._finds_none:
            return trainer, []
        leaves, structure = jax.tree.flatten(trainer)
        known, indices = self._latest
        if known is None or structure != known:
            indices = list(frozen_positions(trainer))
            self._latest = structure, indices
            self._finds_none = known is None and not indices
        positions = {index: position for position, index in enumerate(indices)}
        return with_kept(trainer, positions), [leaves[index] for index in indices]


def frozen_parameters(model: Module) -> dict[str, Any]:
    arrays = walk_arrays(model)
    return {dotted(path): array for path, role, array in arrays if is_frozen_parameter(role, array)}
