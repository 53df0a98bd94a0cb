"""Which axis of each array in a batch holds the examples."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from pytreenet._base import check_int

Batch = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class BatchAxis:
    """A trainer's `batch_axis`: one axis, one for each item of a batch, or None if it has none.

    One axis is that of the batch's first array. Another array has its examples on the same axis if
    that has the same length, and otherwise first. So with `batch_axis=1`, inputs of shape
    `(time, batch, features)` go with targets of `(time, batch)`, `(batch, classes)` or `(batch,)`.
    """

    given: int | tuple[int, ...] | None = None
    prefers_first: bool = False  # whether such an array has them first if both lengths fit

    @classmethod
    def checked(cls, given: Any) -> Self:
        if isinstance(given, tuple | list) and given:
            return cls(tuple(check_int(axis, "batch_axis", 0) for axis in given))
        return cls(None if given is None else check_int(given, "batch_axis", 0))

    @property
    def first(self) -> int:
        """The axis for the first item of a batch."""
        return self.given[0] if isinstance(self.given, tuple) else self.given or 0

    def of_leaves(self, batch: Batch) -> list[int | None]:
        """The axis of each of the batch's leaves. A scalar has None: it belongs to all examples."""
        if isinstance(self.given, tuple):
            return self._by_item(self.given, batch)
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
        axis = self.first
        lengths = [shape[axis] for shape in shapes if len(shape) > axis]
        if not lengths and any(shapes):
            raise ValueError(
                f"batch_axis={axis}, but the batch's arrays have the shapes {shapes}. "
                "Name an axis that they have."
            )

        axes: list[int | None] = []
        for shape in shapes:
            fits = len(shape) > axis and shape[axis] == lengths[0]
            if fits and self.prefers_first and axis in axes:
                fits = shape[0] != lengths[0]
            axes.append(None if not shape else axis if fits else 0)
        return axes

    def resolved(self, function: Callable[[Batch], object], batch: Batch) -> Self:
        """If an array fits both axes, the reading with which `function` takes a larger batch too.

        In a batch of three, a target of `(3, 3)` may be `(time, batch)` or `(batch, classes)`.
        """
        readings = [dataclasses.replace(self, prefers_first=each) for each in (False, True)]
        if readings[0].of_leaves(batch) == readings[1].of_leaves(batch):
            return self
        return next((each for each in readings if each.trace_doubled(function, batch)), self)

    @staticmethod
    def _by_item(given: tuple[int, ...], batch: Batch) -> list[int | None]:
        if len(batch) > len(given):  # It may have fewer, since `predict` takes no target.
            raise ValueError(
                f"batch_axis={given} is for {len(given)} items, but the batch has {len(batch)}. "
                "Give an axis for each input, and one for the target."
            )
        axes: list[int | None] = []
        for position, (item, axis) in enumerate(zip(batch, given, strict=False)):
            for shape in map(np.shape, jax.tree.leaves(item)):
                if 0 < len(shape) <= axis:
                    raise ValueError(
                        f"batch_axis={given} names axis {axis} of item {position}, whose shape is "
                        f"{shape}. Name an axis that it has."
                    )
                axes.append(axis if shape else None)
        return axes

    def lengths(self, batch: Batch) -> list[int]:
        """The number of examples in each array of the batch that is not a scalar."""
        pairs = zip(jax.tree.leaves(batch), self.of_leaves(batch), strict=True)
        return [np.shape(leaf)[axis] for leaf, axis in pairs if axis is not None]

    def count(self, batch: Batch) -> int:
        """The examples in the batch's first array. A batch with no array counts as one."""
        return next(iter(self.lengths(batch)), 1)

    def doubled(self, batch: Batch) -> Batch:
        """The shapes of a batch with twice as many examples."""
        leaves, structure = jax.tree.flatten(batch)
        for position, axis in enumerate(self.of_leaves(batch)):
            if axis is not None:
                shape = list(leaves[position].shape)
                shape[axis] *= 2
                leaves[position] = jax.ShapeDtypeStruct(tuple(shape), leaves[position].dtype)
        shapes: Batch = jax.tree.unflatten(structure, leaves)
        return shapes

    def trace_doubled(self, function: Callable[[Batch], object], batch: Batch) -> bool:
        """Trace `function` on twice as many examples, to see which sizes follow their number.

        Nothing is computed. The result is false if the function does not take that batch.
        """

        def run(other_batch: Batch) -> None:
            function(other_batch)

        try:
            jax.eval_shape(run, self.doubled(batch))
        except Exception:  # A model that works at only one batch size may raise anything.
            return False
        return True
