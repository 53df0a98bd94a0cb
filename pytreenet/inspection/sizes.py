"""The parameters and bytes of each module, for the rows of a summary."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from pytreenet._base import KeyPath, dotted, is_inexact
from pytreenet.core import (
    Module,
    View,
    number_leaves,
    own_arrays,
    shown_modules,
    walk_arrays,
    walk_ties,
)
from pytreenet.inspection.costs import Cost
from pytreenet.inspection.observer import layer_of


@dataclasses.dataclass
class _ModuleFacts:
    class_name: str
    parent: str
    # The positions, among the model's leaves, of all arrays in the module or beneath it. A tied
    # array has one position, so it counts once.
    positions: set[int]


class Sizes:
    """Knows which arrays each module holds, by the name that the module has in a summary."""

    def __init__(self, model: Module) -> None:
        numbered = number_leaves(model)
        self._arrays = jax.tree.leaves(model)
        self._roles = {position: role for _, role, position in walk_arrays(numbered)}
        self._modules: dict[str, _ModuleFacts] = {}

        aliases = {alias for alias, _ in walk_ties(model)}
        positions_beneath: dict[KeyPath, set[int]] = {}
        for module in shown_modules(numbered, View.SUMMARY):
            path = module.stored_path
            positions_beneath[path] = set()
            own = {position for _, _, position in own_arrays(module.node)}
            for length in range(len(path) + 1):  # The arrays count here and in every ancestor.
                if path[:length] in positions_beneath:
                    positions_beneath[path[:length]].update(own)
            if path not in aliases:  # A call of an alias has its source's name.
                class_name, parent = type(module.node).__name__, dotted(module.parent_path)
                facts = _ModuleFacts(class_name, parent, positions_beneath[path])
                self._modules.setdefault(dotted(module.path), facts)

    def cost(self, name: str, class_name: str, depth: int, output: Any, flops: int | None) -> Cost:
        """The row for the call `name`, with its layer's parameters and bytes filled in."""
        module = self._modules.get(layer_of(name))
        parameters = trainable = total_bytes = 0
        for position in module.positions if module else ():
            array, role = self._arrays[position], self._roles[position]
            size = math.prod(array.shape)
            total_bytes += size * array.dtype.itemsize
            if not role.buffer:
                parameters += size
                if not role.frozen and is_inexact(array):
                    trainable += size
        return Cost(name, class_name, output, parameters, trainable, total_bytes, flops, depth)

    def with_uncalled_modules(self, rows: list[Cost]) -> Iterator[Cost]:
        """The rows of the calls, and a row for each module that has arrays but was never called.

        Such a row comes last among the rows beneath the module's nearest called ancestor.
        """
        uncalled = self._uncalled_by_ancestor({layer_of(row.name) for row in rows})

        def uncalled_beneath(row: Cost) -> Iterator[Cost]:
            for name in uncalled.get(row.name, ()):
                class_name = self._modules[name].class_name
                yield self.cost(name, class_name, row._depth + 1, output=None, flops=None)

        ancestors: list[Cost] = []  # the rows that may still get more rows beneath them
        for row in rows:
            while ancestors and ancestors[-1]._depth >= row._depth:
                yield from uncalled_beneath(ancestors.pop())
            ancestors.append(row)
            yield row
        while ancestors:
            yield from uncalled_beneath(ancestors.pop())

    def _uncalled_by_ancestor(self, called: set[str]) -> dict[str, list[str]]:
        """The outermost modules with arrays and no call inside, by their nearest called ancestor.

        A `ModuleList` is never called itself, but it is not among these if any of its items is.
        """
        has_call_inside: set[str] = set()
        for name in called & self._modules.keys():
            while name not in has_call_inside:
                has_call_inside.add(name)
                name = self._modules[name].parent

        uncalled = collections.defaultdict[str, list[str]](list)
        for name, module in self._modules.items():
            is_outermost_uncalled = name not in has_call_inside and module.parent in has_call_inside
            if is_outermost_uncalled and module.positions:
                ancestor = module.parent
                while ancestor not in called:
                    ancestor = self._modules[ancestor].parent
                uncalled[ancestor].append(name)
        return uncalled
