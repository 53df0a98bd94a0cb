"""Weights in 8 bits, with a scale for each output row."""

from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import describe, is_traced, printable, warn_if_discarded
from pytreenet.extend import Module, Undrawn
from pytreenet.nn.embedding import Embedding
from pytreenet.nn.linear import Linear
from pytreenet.nn.utils._rewriting import (
    Editor,
    Globs,
    dense_layers,
    edited,
    field_path,
    require_model,
    require_stored_weight,
    tied_parameters,
)
from pytreenet.nn.utils._variants import (
    Int8,
    Int8Embedding,
    Int8Linear,
    LoRAInt8Linear,
    LoRALinear,
    set_variant,
)

M = TypeVar("M", bound=Module)

_LARGEST = 127


def quantize(model: M, at: Globs = None) -> M:
    """Returns the model with int8 weights in its dense layers, which take a quarter of the memory.

        weight_scale = max(abs(weight), axis=1) / 127
        weight_int8 = round(weight / weight_scale[:, None])
        y = (x @ weight_int8.T) * weight_scale + bias

    These two frozen parameters take the place of `weight`, and no cast changes them. The product
    is computed in float32, and the output has the dtype of `x`. A weight that is tied to a chosen
    one, as an embedding is to its head, is quantised too and stays tied.

    Arguments:

    - `model`: any model. If it is undrawn, the result is only for `ptn.load` to fill.
    - `at`: the paths or globs of the dense layers, or of modules that hold them. None means all.

    >>> layer = nn.Linear(2, 1, bias=False).init(0).replace(weight=jnp.array([[254.0, -100.4]]))
    >>> small = nn.utils.quantize(layer)
    >>> small.weight_int8.tolist(), small.weight_scale.tolist()
    ([[127, -50]], [2.0])
    """
    require_model(model, "quantize")
    warn_if_discarded("quantize", "model", "nn.utils")
    paths, ties = dense_layers(model, at), tied_parameters(model)
    groups = {}
    for path in paths:
        if not isinstance(model.get_submodule(path), Int8):
            names = ties[field_path(path, "weight")]
            groups[names[0]] = [_layer_to_quantize(model, name, path) for name in names]
    # Each weight is done before the next one starts, so only one is ever widened to float32.
    arrays = {name: _quantized(model.get_parameter(name), name) for name in groups}

    def edit(editor: Editor) -> None:
        for name, group in groups.items():
            _store(editor, group, *arrays[name])

    return edited(model, edit)


def _layer_to_quantize(model: Module, name: str, chosen: str) -> str:
    """The path of the layer that has the parameter `name`, which `chosen` has as its weight."""
    path, _, field = name.rpartition(".")
    layer = dict(model.named_modules()).get(path) if path != chosen else model.get_submodule(path)
    is_embedding = isinstance(layer, Embedding) and layer.max_norm is None
    if field != "weight" or not (is_embedding or isinstance(layer, Linear)):
        raise ValueError(
            f"{printable(field_path(chosen, 'weight'))} is tied to {printable(name)}, which cannot "
            "be quantised: only a dense layer can, or an Embedding without max_norm. "
            "Choose the other layers with at=."
        )
    require_stored_weight(model, path)
    return path


def _quantized(weight: Any, name: str) -> tuple[Any, Any]:
    """The int8 array and the scales of one weight, or of a stack of weights."""
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        raise TypeError(
            f"{printable(name)} is {describe(weight)}, and only real floats can be quantised. "
            "Choose the other layers with at=."
        )
    if isinstance(weight, Undrawn):
        return (
            Undrawn(weight.shape, jnp.dtype(jnp.int8), _refuse_to_draw, placement=weight.placement),
            Undrawn(weight.shape[:-1], jnp.dtype(jnp.float32), _refuse_to_draw),
        )
    if isinstance(weight, jax.ShapeDtypeStruct):
        return tuple(jax.eval_shape(_round_rows, weight)[:2])
    integers, scale, is_finite = _round_rows(weight)
    if not is_traced(is_finite) and not is_finite:
        raise ValueError(
            f"{printable(name)} has a NaN or an infinity, which int8 cannot hold. "
            "Mend that weight, or choose the other layers with at=."
        )
    return integers, scale


@jax.jit
def _round_rows(weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A row of zeros gets the scale 0. One that is not finite gets NaN, which shows under jit."""
    weight = weight.astype(jnp.float32)
    is_finite = jnp.isfinite(weight).all(-1)
    scale = jnp.abs(weight).max(-1, initial=0) / _LARGEST
    steps = jnp.round(weight / jnp.where(scale > 0, scale, 1)[..., None])
    integers = jnp.clip(steps, -_LARGEST, _LARGEST).astype(jnp.int8)
    return integers, jnp.where(is_finite, scale, jnp.nan), is_finite.all()


def _refuse_to_draw(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> NoReturn:
    raise RuntimeError(
        "init cannot draw an int8 weight. Call init before quantize, or fill this model with "
        "ptn.load from the file of a quantised one."
    )


def _store(editor: Editor, paths: list[str], integers: Any, scale: Any) -> None:
    """Put the arrays in each of the layers, whose weights are tied if there are several."""
    layers = [editor.layer(path) for path in paths]
    variants = [_variant_for(layer) for layer in layers]
    dtype = layers[0].get_parameter("weight").dtype
    for layer in layers:
        set_variant(layer, None)
    editor.untie([field_path(path, "weight") for path in paths])
    for layer, variant in zip(layers, variants, strict=True):
        layer.weight = None  # This keeps the field's place, for `merge_lora`.
        layer.weight_int8 = editor.parameter(integers, 2, trains=False, cast=False)
        layer.weight_scale = editor.parameter(scale, 1, trains=False, cast=False)
        if variant is Int8Embedding:
            layer.output_like = editor.parameter(
                jnp.zeros(scale.shape[:-1], dtype), 0, trains=False
            )
        set_variant(layer, variant)
    for field in ("weight_int8", "weight_scale"):
        editor.tie([field_path(path, field) for path in paths])


def _variant_for(layer: Module) -> type:
    if isinstance(layer, Embedding):
        return Int8Embedding
    return LoRAInt8Linear if isinstance(layer, LoRALinear) else Int8Linear
