"""Loading an optimizer's `rate_factor`, a field that is there only once a callback has set it.

The state that is loaded decides whether the optimizer has that field afterwards.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np

from pytreenet._base import dotted, warn_if_discarded
from pytreenet.core import Buffer, Module, editing, fields_of, walk_arrays, walk_nodes

Shapes = Mapping[str, tuple[int, ...]]


class HoldsOptimizers:
    """A mixin for a module that is an optimizer or has some."""

    __slots__ = ()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Self:
        """`Module.load_state_dict`, which also takes on the state's factor of the rate, or none."""
        matched: Any = self
        if isinstance(state_dict, Mapping) and matched._draft is None:
            with editing(matched) as matched:
                for prefix, optimizer in _optimizers_in(matched):
                    shapes = {name: np.shape(x) for name, x in _under(prefix, state_dict).items()}
                    match_factor(optimizer, shapes, is_whole=strict)
        loaded: Self = Module.load_state_dict(matched, state_dict, strict, assign)
        warn_if_discarded("load_state_dict")
        return loaded


class MayHaveFactor(HoldsOptimizers):
    """The mixin of `Optimizer` itself."""

    __slots__ = ()

    if TYPE_CHECKING:
        rate_factor: Any


def match_factor(optimizer: Any, shapes: Shapes, is_whole: bool) -> None:
    """Give the draft of an optimizer a factor if its arrays to load have one, and otherwise none.

    With no arrays at all, the optimizer is being left out, unless the state `is_whole`.
    """
    has_factor = any(name == "rate_factor" for name, _, _ in fields_of(optimizer))
    if "rate_factor" in shapes and not has_factor:
        optimizer.rate_factor = Buffer(jnp.ones(shapes["rate_factor"], jnp.float32), cast=False)
    elif "rate_factor" not in shapes and has_factor and (shapes or is_whole):
        del optimizer.rate_factor


def match_stateless_rules(trainer: Module, shapes: Shapes) -> None:
    """On a trainer's draft: drop the factors that a whole trainer's file with these shapes lacks.

    A rule such as plain SGD has no arrays, so its optimizer alone cannot tell whether it is loaded.
    """
    has_model = any(name.startswith("model.") for name in shapes)
    if not (has_model and {"rng", "steps", "place"} <= shapes.keys()):
        return
    for prefix, optimizer in _optimizers_in(trainer):
        if [dotted(path) for path, _, _ in walk_arrays(optimizer)] == ["rate_factor"]:
            match_factor(optimizer, _under(prefix, shapes), is_whole=True)


def _optimizers_in(root: Module) -> list[tuple[str, Any]]:
    """Each optimizer, with what the names of its arrays start with."""
    return [
        (f"{dotted(path)}." if path else "", node)
        for path, node in walk_nodes(root)
        if isinstance(node, MayHaveFactor)
    ]


def _under(prefix: str, items: Mapping[str, Any]) -> dict[str, Any]:
    """The items whose names start with `prefix`, by the rest of their names."""
    names = [name for name in items if isinstance(name, str) and name.startswith(prefix)]
    return {name.removeprefix(prefix): items[name] for name in names}
