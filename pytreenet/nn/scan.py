"""A row of equal blocks that compiles once."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, gathered, is_array, to_jax
from pytreenet.extend import Module, Partition, Stacked, StackLift, split_arrays

# This function takes a block and the block's first input, and returns the block's output.
Apply = Callable[[Any, Any], Any]


class Scan(Stacked, child="block", numbered=True):
    """Runs `n` blocks in a row under `lax.scan`, so that compile time does not grow with `n`.

        for block in blocks:
            x = block(x, *args, **kwargs)

    A block's output must have the structure and shapes of its first input. Any other inputs go to
    every block. The result equals that of an `nn.Sequential` of the blocks, including the dropout
    masks and the names in `state_dict`. `scan[i]` is one plain block. `scan.block` is the stack, in
    which every array has a first axis of `n`.

    Arguments:

    - `block`: one block that `init` has not yet drawn, a list of drawn blocks of one architecture,
      or a stack of blocks. The blocks of a list may differ in their dropout rates.
    - `n`: the number of blocks. It is required with one undrawn block.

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
            except _CarryChanged:
                # The first block may change the type. Under autocast, for example, it turns float32
                # into bfloat16. That block then runs before the loop.
                output = loop.scanned(loop.unrolled(input, 1), start=1)
        loop.lift.finish(*loop.changes, in_order=True)
        return output

    def extra_repr(self) -> str:
        return f"n={self.n}"


class _CarryChanged(ValueError):
    """A block's output differs in type from its input, which `lax.scan` does not allow."""


class _Loop:
    """One call of a `Scan`. The first blocks may run unrolled, and the rest under `lax.scan`."""

    def __init__(self, scan: Scan, apply: Apply) -> None:
        self.n = scan.n
        self.apply = apply
        self.lift = StackLift(scan)
        self.arrays = [gathered(array, 1) for array in self.lift.arrays]
        self.changes: list[Any] = []

    def unrolled(self, x: Any, count: int) -> Any:
        """Run the first `count` blocks in a Python loop, and return the last output."""
        rows_of_each_array = [list(array[:count]) for array in self.arrays]
        for index in range(count):
            arrays = [rows[index] for rows in rows_of_each_array]
            x, changes = self.lift.run(arrays, self._applied_to(x), index)
            self.changes.append(changes)
        return x

    def scanned(self, x: Any, start: int) -> Any:
        """Run the blocks from `start` on under `lax.scan`, and return the last output."""
        indices = range(start, self.n)
        if not indices:
            return x

        def body(carry: Partition, row: tuple[jax.Array, list[Any]]) -> tuple[Partition, Any]:
            index, arrays = row

            def next_carry(block: Any) -> Partition:
                output = self.apply(block, carry.merge())
                after = _as_carry(output)
                if _carry_type(after) != _carry_type(carry):
                    raise _CarryChanged(
                        f"The block of {self.lift.name} turns {describe(carry.merge())} into "
                        f"{describe(output)}, but a scanned block must give what it takes, in "
                        "structure, shape, dtype and sharding. Put blocks that differ in "
                        "nn.Sequential."
                    )
                return after

            return self.lift.run(arrays, next_carry, index, among=indices)

        arrays = [array[start:] if start else array for array in self.arrays]
        carry, changes = jax.lax.scan(body, _as_carry(x), (jnp.arange(start, self.n), arrays))
        self.changes.append(changes)
        return carry.merge()

    def _applied_to(self, x: Any) -> Callable[[Any], Any]:
        return lambda block: self.apply(block, x)


def _as_carry(value: Any) -> Partition:
    """Make `value` a carry with no weak types, which would make `lax.scan` trace a block twice."""
    if isinstance(value, int | float | complex) or is_array(value):
        value = to_jax(value, "The input")
    carry: Partition = jax.tree.map(lambda array: to_jax(array, "The input"), split_arrays(value))
    return carry


def _carry_type(carry: Partition) -> Any:
    """Everything about a carry that `lax.scan` needs to be the same from one block to the next."""
    array_types = []
    for array in carry.arrays:
        aval = jax.typeof(array)
        # `mat` records the manual axes of a `shard_map` over which the array varies.
        array_types.append((aval.shape, aval.dtype, tuple(aval.sharding.spec), aval.mat))
    return jax.tree.structure(carry), array_types
