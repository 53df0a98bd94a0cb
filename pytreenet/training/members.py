"""All that is special about training an ensemble, whose members each train as if alone.

An ensemble is any model for which `members_of` gives members: an `nn.Ensemble`, or a user's own
`Stacked` layer that is marked with `independent_members`. The rest of this package is written for
one model. Unless a function here says otherwise, it takes a single model too, and then does the
plain thing.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_array, mapped_alike, printable, take_row
from pytreenet.core import (
    Members,
    Module,
    axis_of_each_input,
    members_of,
    require_stack_size,
    settings_of,
    split_by_member,
)
from pytreenet.training import frozen
from pytreenet.training.batch_axis import Batch, BatchAxis

T = TypeVar("T")


def is_ensemble(model: Module) -> bool:
    """A subclass with a `forward` of its own joins its members, and so is a single model."""
    return members_of(model) is not None


def count(model: Module) -> int | None:
    """The number of members, or None for a single model."""
    members = members_of(model)
    return None if members is None else members.n


def shape_of(model: Module) -> tuple[int, ...]:
    """The shape of an array with one number for each member, which is `()` for a single model."""
    size = count(model)
    return () if size is None else (size,)


# Running each member


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerMember:
    """The only item of a batch in which each member has its own examples, whatever its `in_axes`.

    `axes` has the axis of the members for each array of `batch`.
    """

    batch: Batch
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def _shared_out(batch: Batch, members: Members) -> tuple[list[Any], Callable[[list[Any]], Batch]]:
    """The arrays to map over, and a function that makes a member's batch from its rows of them."""
    if not (batch and isinstance(batch[0], PerMember)):
        return split_by_member(batch, members.in_axes, members.n, has_target=True)
    leaves, structure = jax.tree.flatten(batch[0].batch)
    arrays = [jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, batch[0].axes, strict=True)]
    return arrays, lambda rows: jax.tree.unflatten(structure, rows)


def for_each(
    function: Callable[..., T], model: Module, batch: Batch, rng: jax.Array, *more: Any
) -> T:
    """`function(model, batch, rng, *more)`, mapped over the members of an ensemble.

    Each member gets its share of the batch, a key of its own, and its row of each array in `more`.
    Every array of the result gains a first axis of members, of one row if they share that array.
    """
    members = members_of(model)
    if members is None:
        return function(model, batch, rng, *more)
    return _vmap(function, model, members, batch, rng, *more)


def for_each_with_patch(
    function: Callable[[Any, Batch, jax.Array, Mapping[str, Any]], T],
    model: Module,
    batch: Batch,
    rng: jax.Array,
    patch: Mapping[str, Any],
) -> T:
    """`for_each`, where `function` also gets the member's share of the `patch` of `inspect`."""
    members = members_of(model)
    if members is None:
        return function(model, batch, rng, patch)

    def run(member: Any, batch: Batch, rng: jax.Array, index: jax.Array) -> T:
        own = {name: _patch_for_member(value, members.n, index) for name, value in patch.items()}
        return function(member, batch, rng, own)

    return _vmap(run, model, members, batch, rng, jnp.arange(members.n))


def _patch_for_member(patch: Any, n: int, index: jax.Array) -> Any:
    """An array shaped like the whole ensemble's blob gives each member its row."""
    if not is_array(patch):
        return patch

    def replace(blob: Any) -> Any:
        has_row_per_member = patch.shape == (n, *jnp.shape(blob))
        return take_row(patch, index) if has_row_per_member else patch

    return replace


def _vmap(
    function: Callable[..., T],
    model: Module,
    members: Members,
    batch: Batch,
    rng: jax.Array,
    *more: Any,
) -> T:
    _require_nothing_skipped(model, members)
    require_stack_size(members.stack, members.n, (members.field,), members.share_frozen)
    arrays, batch_from = _shared_out(batch, members)
    stack = members.rows()

    def run(own: list[Any], rows: list[Any], *rest: Any) -> T:
        leaves = stack.leaves_of_model(own)
        result = function(stack.structure.unflatten(leaves), batch_from(rows), *rest)
        # `vmap` would repeat a shared array for each member.
        shared = {position: leaves[position] for position in stack.names}
        return frozen.with_kept(result, frozen.find_frozen(result, shared))

    keys = jax.random.split(rng, members.n)
    result = jax.vmap(run)(*mapped_alike(stack.mapped, arrays, keys, *more))
    return frozen.filled_in(result, stack.leaves) if stack.names else result


def _require_nothing_skipped(model: Module, members: Members) -> None:
    """The ensemble itself is never called, so nothing that wraps its call would run."""
    name = type(model).__name__
    if settings_of(model).hooks:
        raise ValueError(
            f"Trainer runs each member alone, and would skip the hooks on the {name} itself. "
            f'Register them with at="{members.field}".'
        )
    if settings_of(model).remat:
        raise ValueError(
            f"Trainer runs each member alone, and would skip the Remat around the {name}. "
            f"Put it inside: {name}(nn.Remat(model), n)."
        )


def require_no_shared_parameters(model: Module) -> None:
    """A parameter beside the stack belongs to no member, so no member's loss would train it."""
    members = members_of(model)
    if members is None:
        return
    if members.share_frozen:
        require_stack_size(members.stack, members.n, (members.field,), may_share=True)
    for name in model.trainable_parameters():
        if not name.startswith(f"{members.field}."):
            raise ValueError(
                f"Trainer trains each member of this {type(model).__name__} alone, but the "
                f"parameter {printable(name)} is outside {members.field}. Move it into the member."
            )


def with_stack(model: Module, stack: Module) -> Module:
    """The next `model`, from the model that `for_each` gave back for each member."""
    members = members_of(model)
    return stack if members is None else model.replace(**{members.field: stack})


def compare_each(function: Callable[[Any, Any], T], before: Module, after: Module) -> T:
    """`function(before, after)`, mapped over the members of two versions of an ensemble."""
    old, new = members_of(before), members_of(after)
    if old is None or new is None:
        return function(before, after)
    first, second = old.rows(), new.rows()

    def compare(ours: list[Any], theirs: list[Any]) -> T:
        return function(first.model(ours), second.model(theirs))

    return jax.vmap(compare)(first.mapped, second.mapped)


def shared_arrays(model: Module) -> dict[str, Any]:
    """The frozen parameters that an ensemble holds once for all members, by its names for them."""
    members = members_of(model)
    if members is None or not members.share_frozen:
        return {}
    stack = members.rows()
    return {f"{members.field}.{name}": stack.leaves[at] for at, name in stack.names.items()}


def require_still_shared(before: Module, after: Module) -> None:
    """An array that gained a row for each member could neither be undone nor loaded again."""
    now = shared_arrays(after)
    for name, array in shared_arrays(before).items():
        if now.get(name) is not array:
            raise ValueError(
                f"A step writes {name}, a frozen parameter that all members share. "
                "Leave share_frozen out, or make that array a buffer, which each member has."
            )


# Names and optimizer state


def name_prefix(model: Module) -> str:
    """What an ensemble's name for a parameter has before a member's name, such as "members."."""
    members = members_of(model)
    return "" if members is None else f"{members.field}."


def by_member_names(model: Module, arrays: Mapping[str, T]) -> dict[str, T]:
    prefix = name_prefix(model)
    return {name.removeprefix(prefix): array for name, array in arrays.items()}


def over_first_axis(function: Callable[..., T]) -> Callable[..., T]:
    """For ensembles only: `function`, mapped over arguments that have a row for each member."""
    return lambda *args: jax.vmap(function)(*mapped_alike(*args))


def with_row_per_member(model: Module, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that have a row for each member, as their losses do."""
    members = members_of(model)
    if members is None:
        return {}
    return {
        name: value
        for name, value in values.items()
        if getattr(value, "shape", ())[:1] == (members.n,)
    }


# Data and predictions


def require_examples_first(model: Module, columns: Batch, batch_axis: BatchAxis, name: str) -> None:
    """Whole arrays are cut along the batch axis, so the members' axis must come after that."""
    members, axis = members_of(model), batch_axis.first
    if members is not None and set(_member_axes(members, columns)) & set(range(axis + 1)):
        raise ValueError(
            f"{name} is cut into batches along axis {axis}, so in_axes must give the members a "
            f"later axis. Put theirs right after the examples' and use in_axes={axis + 1}."
        )


def called_module(model: Module) -> Module:
    """The module whose `forward` gets the inputs of a batch."""
    members = members_of(model)
    return model if members is None else members.stack


def example_axis_of_outputs(model: Module) -> int:
    return 1 if is_ensemble(model) else 0


def examples_in(model: Module, batch: Batch, batch_axis: BatchAxis) -> int:
    """The number of examples in a batch. The members' axis may come before theirs."""
    members = members_of(model)
    if members is not None and _member_axes(members, batch)[0] in range(batch_axis.first + 1):
        return int(jax.tree.leaves(batch)[0].shape[batch_axis.first + 1])
    return batch_axis.count(batch)


def _member_axes(members: Members, batch: Batch) -> tuple[int | None, ...]:
    return axis_of_each_input(members.in_axes, len(batch), has_target=True)


# Values with one number for each member


def fill_rows(mask: np.ndarray, number: float, array: Any) -> Any:
    """`array`, with `number` all over the rows of the members that are in the mask."""
    rows = np.expand_dims(mask, tuple(range(mask.ndim, np.ndim(array))))
    return np.where(rows, number, array)


def describe_loss(loss: Any, failed: Any) -> tuple[str, float]:
    """Words such as "The loss of members 0, 2", and the loss of the first member that `failed`."""
    if np.ndim(loss) == 0:
        return "The loss", loss
    indices = np.flatnonzero(failed)
    noun = "members" if len(indices) > 1 else "member"
    return f"The loss of {noun} {', '.join(map(str, indices))}", loss[indices[0]]


def short_text(value: Any) -> str:
    """A number for the progress bar. For an ensemble it is the range over the members."""
    numbers = np.ravel(value)  # A member that has retired has NaN, which fmin and fmax pass over.
    low, high = f"{float(np.fmin.reduce(numbers)):.4g}", f"{float(np.fmax.reduce(numbers)):.4g}"
    return low if low == high else f"{low}..{high}"
