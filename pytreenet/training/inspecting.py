"""The next training step, seen from inside."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import detach, is_array, take_row
from pytreenet.core import array_entries, draft_of, split_arrays, using_rng
from pytreenet.inspection import Globs, Inspection, Outcome, as_net, gather
from pytreenet.training import accumulating, members, steps
from pytreenet.training.batching import Batch
from pytreenet.training.measuring import measure


def next_step(
    trainer: Any, batch: Batch, patch: Mapping[str, Any], only: Globs, lean: bool = False
) -> Inspection:
    def run(trainer: Any, batch: Batch) -> Inspection:
        size = trainer.model.n if members.is_ensemble(trainer.model) else 0

        def one(model: Any, batch: Batch, rng: jax.Array, position: Any = None) -> Inspection:
            own = {k: _for_member(v, size, position) for k, v in patch.items()} if size else patch
            return _inspect(trainer, model, batch, steps.step_key(trainer, rng), own, only, lean)

        return members.for_each(trainer, trainer.model, batch, one, jnp.arange(size))  # type: ignore[no-any-return]

    if trainer._plan is None:
        return run(trainer, batch)
    compiled = jax.jit(lambda *args: steps.on_mesh(run, *args))
    return compiled(trainer, steps.placed(trainer, batch))  # type: ignore[no-any-return]


def _for_member(patch: Any, size: int, position: jax.Array) -> Any:
    """An array shaped like the whole ensemble's blob gives each member its row."""
    if not is_array(patch):
        return patch
    return lambda blob: (
        take_row(patch, position) if patch.shape == (size, *jnp.shape(blob)) else patch
    )


def _inspect(
    trainer: Any,
    model: Any,
    batch: Batch,
    key: jax.Array,
    patch: Mapping[str, Any],
    only: Globs,
    lean: bool,
) -> Inspection:
    pieces = [(batch, key)]
    if trainer.accumulate > 1:
        sizes = accumulating.sizes(batch, trainer.accumulate)
        pieces = [
            (accumulating.rows(batch, sum(sizes[:i]), size), jax.random.fold_in(key, i))
            for i, size in enumerate(sizes)
        ]

    def program(draft: Any) -> Outcome:
        reports = []
        for piece, piece_key in pieces:
            with using_rng(draft_of(draft), piece_key):
                reports.append(measure(trainer, draft, piece, ()))
            for entry in array_entries(draft).values():  # each microbatch has its own gradient
                entry.value = detach(entry.value) if entry.slot.role.buffer else entry.value
        values = reports[0].values
        if len(reports) > 1:
            values = accumulating.combined(jax.tree.map(lambda *x: jnp.stack(x), *reports)).values
        return Outcome(None, values["loss"], values)

    findings = gather(model, program, patch, only, differentiate=True, lean=lean)
    outputs = [found.data for found in findings.found if found.is_root]
    output = outputs[0] if outputs else None
    if len(pieces) == len(outputs) > 1:
        output = split_arrays(output).map(
            _joined, *(split_arrays(each).arrays for each in outputs[1:])
        )
    findings = findings._replace(outcome=findings.outcome._replace(output=output))
    return as_net(findings, program, patch, None)


def _joined(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts) if parts[0].ndim else jnp.stack(parts)
