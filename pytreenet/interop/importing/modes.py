"""A PyTorch class may write its own `train`, most often to keep its BatchNorms in eval mode."""

from typing import Any

import torch

from pytreenet._base import dotted, printable
from pytreenet.core import walk_nodes
from pytreenet.interop.importing.copying import without_weights
from pytreenet.interop.importing.source import own_attributes
from pytreenet.interop.importing.trees import is_plain


def set_modes(draft: Any, mode: bool) -> None:
    """Give each module of a draft the mode that the original's `train(mode)` gives it."""
    original = without_weights(draft._source.module, "meta")
    before = plain_settings(original)
    original.train(mode)
    changed = [name for name, value in plain_settings(original).items() - before.items()]
    if changed:
        raise NotImplementedError(
            f"{type(draft).__name__}.train({mode}) changes {printable(min(changed))} in PyTorch, "
            f"and an import follows only the modes. Call module.train({mode}) before from_torch."
        )
    modes = {name: part.training for name, part in original.named_modules(remove_duplicate=False)}
    frozen = {name for name, tensor in original.named_parameters() if not tensor.requires_grad}
    was_frozen = {
        name for name, tensor in draft._source.module.named_parameters() if not tensor.requires_grad
    }
    for path, module in walk_nodes(draft):
        module.training = modes.get(dotted(path), mode)
    if newly_frozen := (frozen - was_frozen) & dict(draft.named_parameters()).keys():
        draft.requires_grad_(False, at=sorted(newly_frozen))


def plain_settings(root: torch.nn.Module) -> dict[str, Any]:
    """The numbers, flags and strings that the model keeps as attributes, by dotted name."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in root.named_modules()
        for name, value in own_attributes(module).items()
        if is_plain(value) and not isinstance(value, slice) and value == value
    }
