"""Treating each member of an ensemble as a model of its own."""

from collections.abc import Callable
from typing import Any

import jax

from pytreenet._base import mapped_alike
from pytreenet.core import members_of, require_stack_size, settings_of, split_by_member
from pytreenet.training.batching import Batch


def is_ensemble(model: Any) -> bool:
    """A subclass with a `forward` of its own joins its members, and so is one model."""
    return members_of(model) is not None


def for_each(
    trainer: Any, model: Any, batch: Batch, function: Callable[..., Any], *more: jax.Array
) -> Any:
    """`function(model, batch, rng)`. For an ensemble it is mapped over the members, and `more`."""
    if trainer.steps.ndim:
        raise ValueError("This is a stack of trainers. Step it with jax.vmap(ptn.Trainer.step).")
    if not is_ensemble(model):
        return function(model, batch, trainer.rng)
    if settings_of(model).hooks:
        raise ValueError(
            "Trainer runs each member alone, and would skip the hooks on the Ensemble itself. "
            'Register them with at="members".'
        )
    if settings_of(model).remat:
        raise ValueError("Trainer runs each member alone. Use nn.Ensemble(nn.Remat(model), n).")
    require_stack_size(model.members, model.n, ("members",))
    rows, merge = split_by_member(batch, model.in_axes, model.n, has_target=True)
    arguments = mapped_alike(model.members, rows, jax.random.split(trainer.rng, model.n), *more)
    return jax.vmap(lambda member, row, *rest: function(member, merge(row), *rest))(*arguments)


def named(flags: Any) -> str:
    """For a message: which members have their flag set."""
    found = [str(index) for index, flag in enumerate(flags) if flag]
    return f"member{'s' * (len(found) > 1)} {', '.join(found)}"
