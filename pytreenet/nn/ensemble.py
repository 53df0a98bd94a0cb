"""Many models of one architecture, run as one."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import mapped_alike
from pytreenet.extend import (
    Module,
    Partition,
    Stacked,
    StackLift,
    check_flag,
    independent_members,
    split_arrays,
    split_by_member,
)
from pytreenet.nn._arguments import changed_options

Axes = int | None | Sequence[int | None]


class Ensemble(Stacked, child="members"):
    """Runs `n` models under `jax.vmap`, each with its own weights, statistics and random draws.

        y[i] = ensemble[i](x)

    The inputs are those of one model, and every output gains a first axis of `n`. `ensemble[i]` is
    one plain model. `ensemble.members` is the stack, in which every array has a first axis of `n`.

    Arguments:

    - `model`: one model that `init` has not yet drawn, a list of drawn models of one architecture,
      or a stack of models. The models of a list may differ in their dropout rates.
    - `n`: the number of members. It is required with one undrawn model.
    - `in_axes`: how the members share the positional inputs. None gives every member the same
      inputs. An int names the axis that has one entry for each member. A tuple has an int or None
      for each input. Keyword inputs are always shared.
    - `share_frozen`: whether the members hold each frozen parameter once, with a first axis of 1.
      Several adapters from `nn.utils.lora` can then train over one base. Buffers are never shared.

    >>> ensemble = nn.Ensemble(nn.Linear(3, 2), 5).init(0)
    >>> ensemble(jnp.ones((4, 3))).shape, ensemble[0].weight.shape
    ((5, 4, 2), (2, 3))
    """

    members: Any
    in_axes: Axes

    share_frozen = False  # This is a field only if it is true, as in older pickles.

    def __init__(
        self,
        model: Module | Iterable[Module],
        n: int | None = None,
        *,
        in_axes: Axes = None,
        share_frozen: bool = False,
    ) -> None:
        axes = in_axes if isinstance(in_axes, list | tuple) else [in_axes]
        if not all(axis is None or type(axis) is int for axis in axes):
            raise TypeError(f"in_axes must be None, an int or a tuple of those, not {in_axes!r}.")
        if check_flag(share_frozen, "share_frozen"):
            self.share_frozen = True
        super().__init__(model, n)
        self.in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @property
    def __shares_frozen__(self) -> bool:
        return self.share_frozen

    def build(self, *args: Any, **kwargs: Any) -> None:
        inputs, inputs_of = split_by_member(args, self.in_axes, self.n)
        first_members_inputs = inputs_of([array[0] for array in inputs])
        super().build(*first_members_inputs, **kwargs)

    @independent_members(in_axes=lambda self: self.in_axes)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        lift = StackLift(self)
        inputs, inputs_of = split_by_member(args, self.in_axes, self.n)

        def run_member(
            arrays: list[Any], rows: list[Any], index: jax.Array
        ) -> tuple[Partition, Any]:
            """Run one member, given its own arrays and its rows of the mapped inputs."""

            def call(member: Any) -> Any:
                return member(*inputs_of(rows), **kwargs)

            output, changes = lift.run(arrays, call, index)
            return split_arrays(output), changes

        mapped_arguments = mapped_alike(lift.arrays, inputs, jnp.arange(self.n))
        outputs, changes = jax.vmap(run_member)(*mapped_arguments)
        lift.finish(changes, in_order=True)
        return outputs.merge()

    def extra_repr(self) -> str:
        return ", ".join([f"n={self.n}", *changed_options(self, in_axes=None, share_frozen=False)])
