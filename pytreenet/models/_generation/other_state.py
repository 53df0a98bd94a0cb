"""Refusing a model that keeps state outside its caches.

Generation runs a model on padding too, and only a cache can forget that again.
"""

from typing import Any

import jax
from jax.extend.core import Var

from pytreenet import nn
from pytreenet.extend import stateful


def step_without_other_state(model: nn.Module, ids: jax.Array) -> tuple[nn.Module, Any]:
    """`model.step(ids)`. It raises if that writes another array on which later logits depend."""
    written: list[str] = []

    def run(draft: nn.Module) -> list[Any]:
        before = _arrays_outside_caches(draft)
        logits = draft(ids)
        after = _arrays_outside_caches(draft)
        written.extend(name for name, array in after.items() if array is not before.get(name))
        return [logits]

    stepped, (logits,) = stateful(run)(model)
    if written and (names := _read_among(written, stepped, ids)):
        raise ValueError(
            f"{type(model).__name__} keeps state in {names[0]}, which is outside an nn.KVCache, so "
            "generate cannot keep padding out of it. For a position, use a cache's positions()."
        )
    return stepped, logits


def _arrays_outside_caches(model: nn.Module) -> dict[str, jax.Array]:
    caches = {path for path, module in model.named_modules() if isinstance(module, nn.KVCache)}
    arrays = (*model.named_parameters(), *model.named_buffers())
    return {name: array for name, array in arrays if name.rpartition(".")[0] not in caches}


def _read_among(names: list[str], model: nn.Module, ids: jax.Array) -> list[str]:
    """Those of the named arrays on which the logits depend. A hook may write and never read."""

    def logits_with(*arrays: jax.Array) -> Any:
        return nn.Module.step(model.with_arrays(dict(zip(names, arrays, strict=True))), ids)[1]

    arrays = _arrays_outside_caches(model)
    jaxpr = jax.make_jaxpr(logits_with)(*(arrays[name] for name in names)).jaxpr
    needed = {value for value in jaxpr.outvars if isinstance(value, Var)}
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(value for value in equation.invars if isinstance(value, Var))
    return [name for name, value in zip(names, jaxpr.invars, strict=True) if value in needed]
