"""A row of equal blocks that compiles once."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, gathered, is_array, to_jax
from pytreenet.extend import Module, Partition, Stacked, StackLift, split_arrays

# From a block and its first input: the block's output.
Apply = Callable[[Any, Any], Any]


class Scan(Stacked, child="block", numbered=True):
    """`n` blocks in a row under `lax.scan`, so that compile time does not grow with `n`.

    Give one block that `init` has not yet drawn and `n`, or a list of drawn ones, or a stack. Each
    block's output is the next one's first input, and any other inputs go to every block. It equals
    `nn.Sequential` of the blocks, down to its dropout masks and the names in its `state_dict`.
    `scan[i]` is a plain block, and `block` the stack.

    >>> model = nn.Scan(nn.Linear(4, 4, bias=False), 2).init(0)
    >>> model.block.weight.shape, list(model.state_dict())
    ((2, 4, 4), ['0.weight', '1.weight'])
    """

    block: Any

    def __init__(self, block: Module | Iterable[Module], n: int | None = None) -> None:
        super().__init__(block, n)

    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        loop = _Loop(self, lambda block, x: block(x, *args, **kwargs))
        if loop.lift.needs_unrolling:
            output = loop.unrolled(input, self.n)
        else:
            try:
                output = loop.scanned(input, start=0)
            except _CarryChanged:  # Under autocast, for one, only the first block gets float32.
                output = loop.scanned(loop.unrolled(input, 1), start=1)
        loop.lift.finish(*loop.changes)
        return output

    def extra_repr(self) -> str:
        return f"n={self.n}"


class _CarryChanged(ValueError):
    """A block's output differs in type from its input, which `lax.scan` does not allow."""


class _Loop:
    """One call of a `Scan`: some blocks one by one, and then the rest under `lax.scan`."""

    def __init__(self, scan: Scan, apply: Apply) -> None:
        self.n, self.apply, self.lift = scan.n, apply, StackLift(scan)
        self.arrays = [gathered(array, 1) for array in self.lift.arrays]
        self.changes: list[Any] = []

    def unrolled(self, x: Any, count: int) -> Any:
        """The output of the first `count` blocks."""
        rows_of_each_array = [list(array[:count]) for array in self.arrays]
        for index in range(count):
            arrays = [rows[index] for rows in rows_of_each_array]
            x, changes = self.lift.run(arrays, self._applied_to(x), index)
            self.changes.append(changes)
        return x

    def scanned(self, x: Any, start: int) -> Any:
        """The output of the blocks from `start` on."""
        among = range(start, self.n)
        if not among:
            return x

        def body(carry: Partition, each: tuple[jax.Array, list[Any]]) -> tuple[Partition, Any]:
            index, arrays = each

            def next_carry(block: Any) -> Partition:
                output = self.apply(block, carry.merge())
                after = _as_carry(output)
                if _type_of(after) != _type_of(carry):
                    raise _CarryChanged(
                        f"The block of {self.lift.name} turns {describe(carry.merge())} into "
                        f"{describe(output)}, but a scanned block must give what it takes, in "
                        "structure, shape, dtype and sharding. Put blocks that differ in "
                        "nn.Sequential."
                    )
                return after

            return self.lift.run(arrays, next_carry, index, among=among)

        arrays = [array[start:] if start else array for array in self.arrays]
        carry, changes = jax.lax.scan(body, _as_carry(x), (jnp.arange(start, self.n), arrays))
        self.changes.append(changes)
        return carry.merge()

    def _applied_to(self, x: Any) -> Callable[[Any], Any]:
        return lambda block: self.apply(block, x)


def _as_carry(value: Any) -> Partition:
    """The value with no weakly typed array, which would make `lax.scan` trace the block twice."""
    if isinstance(value, int | float | complex) or is_array(value):
        value = to_jax(value, "The input")
    return jax.tree.map(lambda array: to_jax(array, "The input"), split_arrays(value))  # type: ignore[no-any-return]


def _type_of(carry: Partition) -> Any:
    """All that `lax.scan` needs to be the same from one block to the next."""
    types = [jax.typeof(array) for array in carry.arrays]
    facts = [(each.shape, each.dtype, tuple(each.sharding.spec), each.mat) for each in types]
    return jax.tree.structure(carry), facts
