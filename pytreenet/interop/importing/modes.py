"""A PyTorch class may write its own `train`, most often to keep its BatchNorms in eval mode."""

import glob
from typing import Any

from pytreenet._base import dotted, printable
from pytreenet.core import walk_nodes
from pytreenet.interop.importing.copying import without_weights
from pytreenet.interop.importing.source import Source, own_attributes


def set_modes(draft: Any, mode: bool) -> None:
    """Give each module of a draft the mode that the original's `train(mode)` gives it."""
    source = draft._source
    if mode not in source.effects_of_train:
        source.effects_of_train[mode] = _effects_of_train(source, mode)
    modes, newly_frozen = source.effects_of_train[mode]
    for path, module in walk_nodes(draft):
        module.training = modes.get(dotted(path), mode)
    if present := newly_frozen & dict(draft.named_parameters()).keys():
        draft.requires_grad_(False, at=[glob.escape(name) for name in present])


def modes_of(module: Any) -> dict[str, bool]:
    return {name: part.training for name, part in module.named_modules(remove_duplicate=False)}


def _effects_of_train(source: Source, mode: bool) -> tuple[dict[str, bool], set[str]]:
    """The mode of each submodule after `train(mode)`, and the parameters that it freezes."""
    module = without_weights(source.module, "cpu")
    settings, frozen = _settings(module), _frozen(module)
    module.train(mode)
    if changed := _settings(module) - settings:
        raise NotImplementedError(
            f"{type(module).__name__}.train({mode}) changes {printable(min(changed)[0])} in "
            f"PyTorch, and an import follows only the modes. Call module.train({mode}) before "
            "from_torch."
        )
    return modes_of(module), _frozen(module) - frozen


def _frozen(module: Any) -> set[str]:
    return {name for name, tensor in module.named_parameters() if not tensor.requires_grad}


def _settings(root: Any) -> set[tuple[str, str]]:
    """The numbers, flags and strings that the model keeps as attributes, by dotted name."""
    return {
        (f"{path}.{name}".lstrip("."), repr(value))
        for path, module in root.named_modules()
        for name, value in own_attributes(module).items()
        if isinstance(value, int | float | str)
    }
