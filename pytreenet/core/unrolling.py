"""The names that a scanned stack's arrays have in a `state_dict`: those of the unrolled model.

The array stored as `body.block.weight` is shown as `body.0.weight`, `body.1.weight` and so on.
"""

import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from pytreenet.core.arrays import to_jax
from pytreenet.core.drafts import Entry, snapshot
from pytreenet.core.errors import Path, dotted
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node
from pytreenet.core.meshes import gathered
from pytreenet.core.walking import children, nodes, own_leaves


class Rolled(Node):
    """The base of `nn.Scan`, whose child `block` is a stack."""

    def _turns(self) -> tuple[int, int]:
        """The axis of the child's arrays along which the blocks lie, and their number."""
        raise NotImplementedError


class Part(NamedTuple):
    """An array of the unrolled model: its path there, and where to find it."""

    path: Path
    owner: int  # how much of the path leads to its module
    stored: str
    at: tuple[tuple[int, int], ...]  # each scan's axis, and the position along it

    def of(self, array: Any) -> Any:
        if not (at := dict(self.at)):
            return array
        axes = max(at) + 1
        return gathered(array, axes)[tuple(at.get(axis, slice(None)) for axis in range(axes))]


def parts(root: Node, unnamed: Any = ()) -> Iterator[Part]:
    """Every array under each of its names, in the unrolled model's order.

    The child of a module of the class `unnamed` adds nothing to the path.
    """

    def walk(node: Node, stored: Path, shown: Path, at: Any) -> Iterator[Part]:
        for path, _, _ in own_leaves(node):
            yield Part((*shown, *path), len(shown), dotted((*stored, *path)), at)
        for path, child in children(node):
            if isinstance(node, Rolled) and path == ("block",):
                axis, length = node._turns()
                for i in range(length):
                    yield from walk(child, (*stored, *path), (*shown, i), (*at, (axis, i)))
            else:
                step = () if isinstance(node, unnamed) and path == ("members",) else path
                yield from walk(child, (*stored, *path), (*shown, *step), at)

    return walk(root, (), (), ())


def scanned_parts(root: Node) -> list[Part]:
    """`parts`, or nothing for a model with no scan, whose names are as they are stored."""
    scanned = any(isinstance(node, Rolled) for _, node in nodes(root, aliases=True))
    return [*parts(snapshot(root))] if scanned else []


def unrolled(root: Node, arrays: dict[str, Any]) -> dict[str, Any]:
    """Arrays by their stored names, as the unrolled model has them."""
    if not (found := scanned_parts(root)):
        return arrays
    return {
        dotted(part.path): part.of(arrays[part.stored]) for part in found if part.stored in arrays
    }


class Roller:
    """Takes in arrays by name. A scanned one may come whole, or block by block."""

    def __init__(self, root: Node, given: Container[str]) -> None:
        self.blocks: dict[str, dict[str, Part]] = {}
        for part in scanned_parts(root):
            if part.at and part.stored not in given:
                self.blocks.setdefault(part.stored, {})[dotted(part.path)] = part

    def spread(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """The entries to check names and shapes against. Those of blocks are stand-ins."""
        spread: dict[str, Entry] = {}
        made: dict[Any, Entry] = {}
        for stored, entry in entries.items():
            if stored not in self.blocks:
                spread[stored] = entry
            for name, part in self.blocks.get(stored, {}).items():
                shape = tuple(n for a, n in enumerate(entry.value.shape) if a not in dict(part.at))
                thin = dataclasses.replace(entry, value=Undrawn(shape, entry.value.dtype, _never))
                spread[name] = made.setdefault((entry, part.at), thin)
        return spread

    def gather(
        self, entries: dict[str, Entry], chosen: Container[str], fetch: Callable[[str], Any]
    ) -> tuple[dict[str, Entry], Callable[[str], Any]]:
        """The real entries that the chosen names reach, and how to get each one's whole array."""

        def whole(stored: str) -> Any:
            if stored not in self.blocks:
                return fetch(stored)
            blocks, old = self.blocks[stored], entries[stored].value
            if isinstance(old, Undrawn) and (gap := [n for n in blocks if n not in chosen]):
                raise ValueError(
                    f"{gap[0]} is not given, and a scan's blocks are drawn all at once. "
                    "Call init before you load only some of them."
                )
            new = {n: to_jax(fetch(n), n) if n in chosen else p.of(old) for n, p in blocks.items()}
            return _joined({blocks[name].at: array for name, array in new.items()})

        return {name: e for name, e in entries.items() if self.reaches(name, chosen)}, whole

    def reaches(self, stored: str, names: Container[str]) -> bool:
        return any(name in names for name in self.blocks.get(stored, [stored]))


def _joined(blocks: Mapping[Any, Any]) -> Any:
    axes = [axis for axis, _ in next(iter(blocks))]
    sizes = [position + 1 for _, position in max(blocks)]
    rows = jnp.stack([blocks[at] for at in sorted(blocks)])
    return jnp.moveaxis(rows.reshape(*sizes, *rows.shape[1:]), range(len(axes)), axes)


def _never(*args: Any) -> Any:
    raise AssertionError("A stand-in is never drawn.")
