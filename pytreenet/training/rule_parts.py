"""The parts of an optax rule that its state does not show, and warnings about their settings.

optax builds each part as a closure, which has its maker in its name and its settings in its cells.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import optax

from pytreenet._base import warn_user
from pytreenet.core import Module
from pytreenet.training import members
from pytreenet.training.axes import weight_axes


def parts_of(tx: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """For each of optax's closures in a rule, the function that made it and the values it holds."""
    waiting, seen = [tx.init, tx.update], {}
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item  # This holds the item, so that no other item can take its id.
        if isinstance(item, tuple | list):
            waiting += item
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(getattr(item, "__self__", item), optax.MultiSteps):
            waiting.append(getattr(item, "__self__", item).inner_opt)
        elif inspect.isfunction(item) and str(item.__module__).startswith("optax."):
            values = _cells_of(item)
            yield item.__qualname__.partition(".")[0], values
            waiting += values.values()
            if "inner_factory" in values and "numeric_hps" in values:
                # A user's factory may fail on numbers, since optax gives it arrays.
                with contextlib.suppress(Exception):
                    waiting.append(_injected_rule(values))


def _cells_of(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


def _injected_rule(values: dict[str, Any]) -> Any:
    """The rule that `optax.inject_hyperparams` makes anew in each step, at its first settings."""
    scheduled = {name: schedule(schedule.init()) for name, schedule in values["sched_hps"].items()}
    return values["inner_factory"](**values["other_hps"], **values["numeric_hps"], **scheduled)


def has_lookahead(tx: Any) -> bool:
    return any(maker == "lookahead" for maker, _ in parts_of(tx))


def numbers_missing_axis(tx: Any, parameters: dict[str, Any]) -> bool:
    """Whether muon's dimension numbers name an axis that these lack. muon would wrap it around."""
    for _, values in parts_of(tx):
        numbers = values.get("muon_weight_dimension_numbers")
        numbers = numbers(parameters) if callable(numbers) else numbers
        for name, axes in numbers.items() if isinstance(numbers, dict) else ():
            if any(axis >= parameters[name].ndim for axis in jax.tree.leaves(axes)):
                return True
    return False


def warn_of_assumed_layout(tx: Any, model: Module) -> None:
    """Warn of a rule that takes a weight's last axis for its outputs, where that is wrong."""
    parts = list(parts_of(tx))
    clip_axes = [values.get("axis") for maker, values in parts if maker == "adaptive_grad_clip"]
    has_plain_clip = bool(clip_axes) and all(axis is None for axis in clip_axes)
    has_plain_muon = any(
        values.get("muon_weight_dimension_numbers") == optax.contrib.MuonDimensionNumbers()
        for maker, values in parts
        if maker == "muon"
    ) and any(values.get("consistent_rms", ()) is None for _, values in parts)
    if not (has_plain_clip or has_plain_muon):
        return
    parameters = members.by_member_names(model, model.trainable_parameters())
    for name, axes in weight_axes(model).items():
        if axes is None or axes.outputs == (-1,):
            continue
        shape = parameters[name].shape[-1 - len(axes.inputs) :]
        outputs = shape[axes.outputs[0]]
        # The clip takes a single row whole, and muon's scale is the same for a square matrix.
        if has_plain_clip and outputs > 1:
            rule, argument = "adaptive_grad_clip", "axis="
        elif has_plain_muon and len(shape) == 2 and shape[0] != shape[1]:
            rule, argument = "muon", "muon_weight_dimension_numbers="
        else:
            continue
        warn_user(
            f"{rule} takes a weight's last axis for its outputs, but {name} has them on axis "
            f"{axes.outputs[0]}. Give it {argument} from ptn.weight_axes(model), as in "
            "docs/optimizers.md."
        )
        return


def warn_of_plateau_by_batch(tx: Any, steps_per_epoch: int | None) -> None:
    """Warn if `reduce_on_plateau` would take the noise between batches for a plateau."""
    sizes = [values.get("accumulation_size") for _, values in parts_of(tx)]
    if steps_per_epoch != 1 and any(isinstance(size, int) and size == 1 for size in sizes):
        warn_user(
            "reduce_on_plateau gets each batch's loss, whose noise it takes for a plateau, so the "
            f"learning rate falls to zero. Give it accumulation_size={steps_per_epoch or 'n'}, the "
            "steps of an epoch, or pass fit callbacks=[callbacks.ReduceLROnPlateau()] instead."
        )
