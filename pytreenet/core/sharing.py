"""Frozen parameters that all the models of a stack share.

Such an array has one row in place of one for each model, so it broadcasts. It keeps its name and
its number of axes, and only the code that takes a model's rows needs to know.
"""

from collections.abc import Sequence
from typing import Any

import jax

from pytreenet._base import dotted, is_inexact
from pytreenet.core.fields import Role, Undrawn
from pytreenet.core.layout import Node
from pytreenet.core.traversal import number_leaves, walk_arrays


def is_frozen_parameter(role: Role, value: Any) -> bool:
    """Whether the array is a parameter that does not train, as one of integers never does."""
    if role.buffer:
        return False
    return role.frozen or not (isinstance(value, Undrawn) or is_inexact(value))


def is_shared(role: Role, value: Any) -> bool:
    return is_frozen_parameter(role, value) and value.shape[:1] == (1,)


def shares_frozen(holder: Node) -> bool:
    """Whether this `Stacked` layer lets its models share their frozen parameters."""
    return bool(getattr(holder, "__shares_frozen__", False))


def frozen_positions(root: Node) -> dict[int, str]:
    """The name of each frozen parameter, by its position among the leaves."""
    leaves = jax.tree.leaves(root)
    return {
        position: dotted(path)
        for path, role, position in walk_arrays(number_leaves(root))
        if isinstance(position, int) and is_frozen_parameter(role, leaves[position])
    }


class Rows:
    """A stack's leaves, split into those to map over and those that its models share.

    `mapped` has the arrays with a row for each model. `names` has the names of the others, by
    their position among the leaves.
    """

    def __init__(self, stack: Node, may_share: bool) -> None:
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(stack)
        frozen = frozen_positions(stack) if may_share else {}
        self.names = {at: name for at, name in frozen.items() if self.leaves[at].shape[:1] == (1,)}
        self.mapped = [leaf for at, leaf in enumerate(self.leaves) if at not in self.names]

    def shared(self) -> dict[int, Any]:
        """The shared arrays as one model has them, by their position among the leaves."""
        return {position: self.leaves[position].squeeze(0) for position in sorted(self.names)}

    def leaves_of_model(self, rows: Sequence[Any]) -> list[Any]:
        """All the leaves of the model that has these rows of `mapped`."""
        leaves = list(rows)
        for position, array in self.shared().items():
            leaves.insert(position, array)
        return leaves

    def model(self, rows: Sequence[Any]) -> Any:
        return self.structure.unflatten(self.leaves_of_model(rows))

    def stack(self, mapped: Sequence[Any]) -> Any:
        """The stack with other arrays in place of `mapped`."""
        given = iter(mapped)
        return self.structure.unflatten(
            leaf if position in self.names else next(given)
            for position, leaf in enumerate(self.leaves)
        )
