"""Many models of one architecture, run as one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import describe, is_array, to_jax
from pytreenet.core.crossing import Crossing
from pytreenet.core.drafts import draft_of
from pytreenet.core.meshes import mapped_alike
from pytreenet.core.module import Module
from pytreenet.core.observing import observer_beneath
from pytreenet.core.parcels import Parcel, pack
from pytreenet.core.randomness import Turn
from pytreenet.nn._stacked import Stacked

Axes = int | None | Sequence[int | None]


class Ensemble(Stacked):
    """`n` models under `jax.vmap`, each with its own weights, statistics and random draws.

    Give one model that `init` has not yet drawn and `n`, or a list of drawn ones, or a stack.
    Outputs gain a first axis of `n`. `in_axes` is as for `jax.vmap`: None shares the positional
    inputs, an int is the axis that has one for each member, and a tuple says so input by input.
    Keyword inputs are shared. `ensemble[i]` is a plain model, and `members` the stack.

    >>> ensemble = nn.Ensemble(nn.Linear(3, 2), 5).init(0)
    >>> ensemble(jnp.ones((4, 3))).shape, ensemble[0].weight.shape
    ((5, 4, 2), (2, 3))
    """

    _child = "members"

    members: Any
    in_axes: Axes

    def __init__(
        self, model: Module | Iterable[Module], n: int | None = None, *, in_axes: Axes = None
    ) -> None:
        axes = in_axes if isinstance(in_axes, list | tuple) else [in_axes]
        if not all(axis is None or type(axis) is int for axis in axes):
            raise TypeError(f"in_axes must be None, an int or a tuple of those, not {in_axes!r}.")
        self._hold(model, n)
        self.in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def build(self, *args: Any, **kwargs: Any) -> None:
        rows, merge = self._split(args)
        self._build(merge([array[0] for array in rows]), kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        draft, crossing = draft_of(self), Crossing(self._checked())
        observer, (rows, merge) = observer_beneath(draft), self._split(args)
        found = observer.found if observer else []
        known = len(found)

        def member(arrays: list[Any], row: list[Any], position: jax.Array) -> tuple[Parcel, ...]:
            path = (*draft.path, Turn("members", range(self.n), position))
            result, written = crossing.run(
                arrays, path, lambda model: model(*merge(row), **kwargs), observer
            )
            return pack(result), written, pack(found[known:], unique=True)

        arguments = mapped_alike(crossing.arrays, rows, jnp.arange(self.n))
        result, written, seen = jax.vmap(member)(*arguments)
        crossing.finish(written.unpack())
        found[known:] = seen.unpack()
        return result.unpack()

    def _axes(self, inputs: int, batch: bool = False) -> tuple[int | None, ...]:
        """A tuple may end with an entry for the target. Without one, a batch's target is shared."""
        if not inputs and self.in_axes is not None:
            raise ValueError("in_axes is for positional inputs, and there are none. Pass them so.")
        if not isinstance(self.in_axes, Sequence):
            return (self.in_axes,) * inputs
        if not inputs - batch <= len(self.in_axes) <= inputs + 1:
            raise ValueError(
                f"in_axes is {self.in_axes}, for {inputs} positional inputs. Give each one entry."
            )
        return (*self.in_axes, None)[:inputs]

    def _split(
        self, args: tuple[Any, ...], batch: bool = False
    ) -> tuple[list[Any], Callable[[list[Any]], tuple[Any, ...]]]:
        """The arrays that have a row for each member, and how to make inputs from one's rows."""
        axes = self._axes(len(args), batch)
        parcels = {
            index: pack(to_jax(arg, "The input") if is_array(arg) else arg)
            for index, (arg, axis) in enumerate(zip(args, axes, strict=True))
            if axis is not None
        }
        rows = [self._rows(x, axes[i] or 0, i) for i, each in parcels.items() for x in each.arrays]

        def merge(row: list[Any]) -> tuple[Any, ...]:
            given = iter(row)
            own = {index: each.map(lambda _: next(given)) for index, each in parcels.items()}
            return tuple(own.get(index, arg) for index, arg in enumerate(args))

        return rows, merge

    def _rows(self, array: Any, axis: int, index: int) -> jax.Array:
        if not -array.ndim <= axis < array.ndim or array.shape[axis] != self.n:
            raise ValueError(
                f"Input {index} is {describe(array)}, but in_axes says that its axis {axis} has "
                f"one for each of {self.n} members. To share it, use replace(in_axes=None)."
            )
        return jnp.moveaxis(array, axis, 0)

    def extra_repr(self) -> str:
        return f"n={self.n}" + ("" if self.in_axes is None else f", in_axes={self.in_axes}")
