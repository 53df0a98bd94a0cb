"""What a trainer has learned: the arrays of its model, its optimizer and its moving average.

For an ensemble each of these arrays has a row for each member, so members can be picked, put back
or held still by moving rows. The frozen parameters that its members share are not among them.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, dotted
from pytreenet.core import Module, members_of, walk_arrays
from pytreenet.training import members
from pytreenet.training.sharding import ShardingPlan, run_on_mesh

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def learned_arrays(trainer: "Trainer") -> dict[str, Any]:
    """The arrays by their names in the trainer. A callback's factor of the rate is not learned."""
    prefixes = f"model.{members.name_prefix(trainer.model)}", "optimizer.", "average."
    shared = _shared_arrays(trainer)
    return {
        dotted(path): array
        for path, _, array in walk_arrays(trainer)
        if dotted(path).startswith(prefixes)
        and path[-1] != "rate_factor"
        and dotted(path) not in shared
    }


def _shared_arrays(trainer: "Trainer") -> dict[str, Any]:
    return {f"model.{name}": array for name, array in members.shared_arrays(trainer.model).items()}


def _sharing_with(original: "Trainer", result: "Trainer") -> "Trainer":
    """The result of a compiled function, without the copies that it has made of shared arrays."""
    shared = _shared_arrays(original)
    return result.with_arrays(shared) if shared else result


def with_learning_of(trainer: "Trainer", other: "Trainer", chosen: Any) -> "Trainer":
    """`trainer`, in which the `chosen` members have what they had learned in `other`.

    `chosen` has a bool for each member, or is one bool for a single model.
    """
    result: Trainer = _with_learning_of(trainer._plan, trainer, other, np.asarray(chosen))
    return _sharing_with(trainer, result)


@functools.partial(jax.jit, static_argnums=0)
def _with_learning_of(plan: ShardingPlan | None, *arguments: Any) -> Any:
    def mix(trainer: "Trainer", other: "Trainer", chosen: jax.Array) -> "Trainer":
        theirs, mixed = learned_arrays(other), {}
        for name, ours in learned_arrays(trainer).items():
            if name in theirs and theirs[name].shape == ours.shape:  # A buffer may have grown.
                rows = jnp.expand_dims(chosen, tuple(range(chosen.ndim, ours.ndim)))
                mixed[name] = jnp.where(rows, theirs[name], ours)
        return trainer.with_arrays(mixed)

    return run_on_mesh(plan, mix, *arguments)


def members_that_differ(first: "Trainer", second: "Trainer") -> np.ndarray:
    """For each member of two ensembles of one size, whether its parameters are not the same."""
    return np.asarray(_members_that_differ(first._plan, first, second))


@functools.partial(jax.jit, static_argnums=0)
def _members_that_differ(plan: ShardingPlan | None, *trainers: "Trainer") -> jax.Array:
    def differ(first: Module, second: Module) -> jax.Array:
        pairs = zip(first.parameters(), second.parameters(), strict=False)
        return ~jnp.stack([jnp.array_equal(*pair, equal_nan=True) for pair in pairs]).all()

    def compare(first: "Trainer", second: "Trainer") -> jax.Array:
        return members.compare_each(differ, first.model, second.model)

    return run_on_mesh(plan, compare, *trainers)


def selected(trainer: "Trainer", indices: Any) -> "Trainer":
    """`Trainer.select`."""
    rows = member_indices(trainer.model, indices, "select")
    if not rows.size:
        raise ValueError("select got no member. Keep at least one.")
    try:
        result: Trainer = _selected(trainer._plan, trainer, rows)
    except ValueError as error:
        if trainer._plan is None:
            raise
        raise ValueError(
            f"The trainer's sharding rules cannot split {rows.size} members over its mesh of "
            f"{dict(trainer._plan.mesh.shape)}. Select a number that they can, or make a new "
            "Trainer from trainer.model[indices]."
        ) from error
    return _sharing_with(trainer, result)


def member_indices(model: Module, given: Any, method: str) -> np.ndarray:
    """A user's list of indices, or of one bool for each member, as indices from 0."""
    ensemble = members_of(model)
    if ensemble is None:
        raise TypeError(
            f"{method} is for the members of an ensemble, and this trainer has one "
            f"{type(model).__name__}. Train an nn.Ensemble."
        )
    indices = np.asarray(given)
    if indices.dtype == bool and indices.shape == (ensemble.n,):
        return np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(
            f"{method} takes a list of indices, such as [2, 0], or a bool for each of the "
            f"{ensemble.n} members, not {describe(given)}."
        )
    outside = indices[(indices < -ensemble.n) | (indices >= ensemble.n)]
    if outside.size:
        raise IndexError(
            f"There is no member {outside[0]}. Use indices from 0 to {ensemble.n - 1}."
        )
    return indices.astype(np.int32) % ensemble.n


@functools.partial(jax.jit, static_argnums=0)
def _selected(plan: ShardingPlan | None, *arguments: Any) -> Any:
    def select(trainer: "Trainer", rows: jax.Array) -> "Trainer":
        def take(tree: Any) -> Any:
            return jax.tree.map(lambda array: array[rows], tree)

        ensemble = members_of(trainer.model)
        assert ensemble is not None
        split = ensemble.rows()
        stack = split.stack(take(split.mapped))
        model = trainer.model.replace(**{ensemble.field: stack}, n=len(rows))
        trainer = trainer.replace(model=model, optimizer=take(trainer.optimizer))
        if trainer.average is not None:
            trainer = trainer.replace(average=take(trainer.average))
        return trainer

    return run_on_mesh(plan, select, *arguments)
