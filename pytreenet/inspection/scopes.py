"""Marking each equation of a jaxpr with the layer that made it, so that an error can name it."""

import re
from typing import Any

import jax

from pytreenet.core import Draft, Run, View
from pytreenet.inspection.observer import Args, Kwargs, Observer


class LayerScopes(Observer):
    """Under `watch`, puts each call of a layer into a `jax.named_scope` that `innermost` reads."""

    view, unrolls = View.SUMMARY, False

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[str] = []

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        kind = type(draft.node).__name__
        self.labels.append(f"{self.layer_name(draft.path)} ({kind})" if draft.path else kind)
        with jax.named_scope(f"ptn_layer_{len(self.labels) - 1}"):
            return run(args, kwargs)

    def innermost(self, name_stack: str) -> str | None:
        """The layer that an equation with this name stack belongs to, as in "head.0 (Linear)"."""
        numbers = re.findall(r"ptn_layer_(\d+)", name_stack)
        return self.labels[int(numbers[-1])] if numbers else None
