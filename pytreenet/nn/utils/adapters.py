"""Low-rank adapters for dense layers: adding them, and merging them into the weights."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import warn_if_discarded
from pytreenet.extend import (
    Buffer,
    Module,
    Undrawn,
    check_int,
    check_number,
    require_initialised,
    stack_axes,
)
from pytreenet.nn._parameters import fan_in_uniform
from pytreenet.nn.dropout import Dropout
from pytreenet.nn.ensemble import Ensemble
from pytreenet.nn.utils._rewriting import (
    Editor,
    Globs,
    dense_layers,
    edited,
    field_path,
    is_trainable,
    name_of,
    require_model,
    tied_parameters,
)
from pytreenet.nn.utils._variants import (
    Int8,
    Int8Embedding,
    LoRAInt8Linear,
    LoRALinear,
    Variant,
    set_variant,
)

M = TypeVar("M", bound=Module)

_ADAPTER_ARRAYS = "lora_A", "lora_B"
_ADAPTER_FIELDS = *_ADAPTER_ARRAYS, "lora_alpha", "lora_dropout"


def lora(
    model: M, at: Globs = None, rank: int = 8, alpha: float | None = None, dropout: float = 0.0
) -> M:
    """Returns the model frozen, with a trainable correction of low rank in some dense layers.

        y = x @ weight.T + bias + (alpha / rank) * dropout(x) @ lora_A.T @ lora_B.T

    This is from Hu et al. (2021). `lora_A` is `(rank, in)` and `lora_B` is `(out, rank)`, both in
    at least float32. `init` draws `lora_A` as it does a `Linear`'s weight, and `lora_B` as zeros,
    so the model starts unchanged. All other arrays keep their names, and `only="*lora_*"` saves or
    loads the adapters alone. Adapters that the model has already go on training.

    Arguments:

    - `model`: any model. It may be quantised.
    - `at`: the paths or globs of the dense layers, or of modules that hold them. None means all.
    - `rank`: the rank of each correction.
    - `alpha`: the correction is scaled by `alpha / rank`. By default that is 1. The layer keeps it
      in the buffer `lora_alpha`, so it is saved and loaded with the adapter.
    - `dropout`: the rate of dropout on an adapter's input, in training mode.

    >>> model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)).init(0)
    >>> tuned = nn.utils.lora(model, at="0", rank=2).init(1)
    >>> {name: array.shape for name, array in tuned.trainable_parameters().items()}
    {'0.lora_A': (2, 4), '0.lora_B': (6, 2)}
    """
    require_model(model, "lora")
    warn_if_discarded("lora", "model", "nn.utils")
    rank, dropout = check_int(rank, "rank"), check_number(dropout, "dropout", 0, 1)
    alpha = float(rank if alpha is None else check_number(alpha, "alpha"))
    if not 0 < alpha < float("inf"):
        raise ValueError(f"alpha must be a positive number, such as the rank, not {alpha}.")
    paths = dense_layers(model, at)
    for path in paths:
        if any(hasattr(model.get_submodule(path), field) for field in _ADAPTER_FIELDS):
            raise ValueError(
                f"{name_of(model, path)} has an adapter already. "
                "Use nn.utils.merge_lora(model) first, or choose other layers with at=."
            )
    stacks = _stack_shapes(model, paths)

    def edit(editor: Editor) -> None:
        for path in paths:
            _add_adapter(editor, editor.layer(path), stacks[path], rank, alpha, dropout)

    earlier = _adapter_names(model)
    others = [name for name, _ in model.named_parameters() if name not in earlier]
    frozen = model.requires_grad_(False, at=others if earlier else None)
    return edited(frozen, edit)


def _adapter_names(model: Module) -> set[str]:
    adapted = [path for path, layer in model.named_modules() if isinstance(layer, LoRALinear)]
    return {field_path(path, field) for path in adapted for field in _ADAPTER_ARRAYS}


def _stored_weight(layer: Module) -> Any:
    return layer.get_parameter("weight_int8" if isinstance(layer, Int8) else "weight")


def _stack_shapes(model: Module, paths: list[str]) -> dict[str, list[int]]:
    """The sizes of the stacks that each layer is in. Members that share a weight each count."""
    shapes = {path: list(_stored_weight(model.get_submodule(path)).shape[:-2]) for path in paths}
    for holder_path, holder in model.named_modules():
        if isinstance(holder, Ensemble) and holder.share_frozen:
            for path in paths:
                if f"{path}.".startswith(field_path(holder_path, "members.")):
                    shapes[path][stack_axes(holder)] = holder.n
    return shapes


def _add_adapter(
    editor: Editor, layer: Any, stack: list[int], rank: int, alpha: float, dropout: float
) -> None:
    weight = _stored_weight(layer)
    outputs, inputs = weight.shape[-2:]
    dtype = jnp.promote_types(weight.dtype, jnp.float32)
    down = Undrawn((*stack, rank, inputs), dtype, fan_in_uniform(inputs))
    up = Undrawn((*stack, outputs, rank), dtype, jax.nn.initializers.zeros)
    layer.lora_A = editor.parameter(down, 2, trains=True)
    layer.lora_B = editor.parameter(up, 2, trains=True)
    layer.lora_alpha = Buffer(editor.stand_in(jnp.full(stack, alpha, jnp.float32), 0), cast=False)
    layer.lora_dropout = Dropout(dropout).train(layer.training) if dropout else None
    set_variant(layer, LoRAInt8Linear if isinstance(layer, Int8) else LoRALinear)


def merge_lora(model: M) -> M:
    """Returns the model with each adapter added into its layer's weight, and plain layers again.

        weight = weight + (alpha / rank) * lora_B @ lora_A

    The result computes what `model` does in eval mode, up to rounding. Hooks stay, and frozen
    parameters stay frozen. A merged weight is no longer tied, since its adapter changed only that
    one layer. All int8 weights become floats, in the dtype of the model's other parameters, because
    rounding them again would lose much of a small correction. `quantize` can then do so if wanted.

    >>> tuned = nn.utils.lora(nn.Linear(4, 6).init(0), rank=2).init(1)
    >>> nn.utils.merge_lora(tuned)
    Linear(in_features=4, out_features=6, bias=True) [frozen]
    """
    require_model(model, "merge_lora")
    warn_if_discarded("merge_lora", "model", "nn.utils")
    require_initialised(model)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, Variant)}
    if not any(isinstance(layer, LoRALinear) for layer in layers.values()):
        raise ValueError(
            f"This {type(model).__name__} has no adapter to merge. "
            "Pass the model from nn.utils.lora, or trainer.model."
        )
    ties, trains, dtype = tied_parameters(model), is_trainable(model), _float_dtype(model)
    # Each group has the names that the weights of some tied layers will have.
    groups: dict[str, list[str]] = {}
    for path, layer in layers.items():
        names = ties[field_path(path, "weight_int8" if isinstance(layer, Int8) else "weight")]
        groups[names[0]] = [name.removesuffix("_int8") for name in names]
    merged = {field_path(p, "weight") for p, each in layers.items() if isinstance(each, LoRALinear)}

    def edit(editor: Editor) -> None:
        for path in layers:
            set_variant(editor.layer(path), None)
        for source, names in groups.items():
            if not source.endswith("_int8"):
                editor.untie(names)
        for path, layer in layers.items():
            weight = _plain_weight(layer, dtype)
            _make_plain(editor, path, layer, weight, trains(field_path(path, "weight")))
        for names in groups.values():
            editor.tie([name for name in names if name not in merged])

    return edited(model, edit)


def _float_dtype(model: Module) -> Any:
    """The dtype of the model's parameters, apart from those that `lora` and `quantize` added."""
    added = *_ADAPTER_ARRAYS, "weight_scale", "weight_int8"
    arrays = [array for name, array in model.named_parameters() if not name.endswith(added)]
    dtypes = {array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)}
    return jnp.result_type(*dtypes) if dtypes else jnp.float32


def _plain_weight(layer: Any, dtype: Any) -> Any:
    weight = layer.weight
    if isinstance(layer, Int8):
        weight = weight.astype(dtype)
    # Without waiting, all layers' float32 sums might be held at once.
    return jax.block_until_ready(weight)


def _make_plain(editor: Editor, path: str, before: Module, weight: Any, trains: bool) -> None:
    """Give a layer its new weight, and delete the fields that the variant `before` had."""
    layer = editor.layer(path)
    fields = list(_ADAPTER_FIELDS) if isinstance(before, LoRALinear) else []
    if isinstance(before, Int8):
        fields += ["weight_int8", "weight_scale"]
    if isinstance(before, Int8Embedding):
        fields.append("output_like")
    for field in fields:
        delattr(layer, field)
    layer.weight = None  # The field forgets how many axes it had.
    layer.weight = editor.parameter(weight, 2, trains)
