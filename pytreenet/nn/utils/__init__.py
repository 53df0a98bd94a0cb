"""The parts of `torch.nn.utils` that make sense for values. Each returns its result.

| file | job |
|---|---|
| `parametrized` | a layer whose weight is computed by modules: `parametrize`, and undoing it |
| `_originals` | the arrays from which such a weight is computed, and how they start |
| `parametrizations` | `weight_norm`, `spectral_norm` and `orthogonal` |
| `adapters`, `quantization` | `lora` and `merge_lora`; `quantize` |
| `_variants`, `_rewriting` | adapted and quantised layers; changing a model's layers |
| `clipping`, `vectors` | clipping gradients; all parameters as one vector |
| `fusion` | folding a batch norm into the layer before it |
| `rnn` | padding sequences to one length |
"""

from typing import TYPE_CHECKING, Any

from pytreenet.nn.utils import parametrizations, rnn
from pytreenet.nn.utils.adapters import lora, merge_lora
from pytreenet.nn.utils.clipping import clip_grad_norm, clip_grad_value, get_total_norm
from pytreenet.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval
from pytreenet.nn.utils.parametrizations import orthogonal, spectral_norm, weight_norm
from pytreenet.nn.utils.parametrized import parametrize, remove_parametrizations
from pytreenet.nn.utils.quantization import quantize
from pytreenet.nn.utils.vectors import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm",
    "clip_grad_value",
    "fuse_conv_bn_eval",
    "fuse_linear_bn_eval",
    "get_total_norm",
    "lora",
    "merge_lora",
    "orthogonal",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "quantize",
    "remove_parametrizations",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]

_IN_PLACE_OF = {
    "clip_grad_norm_": "grads, norm = nn.utils.clip_grad_norm(grads, max_norm), or in a Trainer "
    "optax.chain(optax.clip_by_global_norm(max_norm), rule)",
    "clip_grad_value_": "grads = nn.utils.clip_grad_value(grads, clip_value)",
    "remove_spectral_norm": "layer = nn.utils.remove_parametrizations(layer)",
    "remove_weight_norm": "layer = nn.utils.remove_parametrizations(layer)",
    "prune": 'nn.utils.parametrize(layer, "weight", module), with a module that applies a mask',
    "skip_init": "the constructor itself, which draws nothing until init",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        fix = f". Use {_IN_PLACE_OF[name]}." if name in _IN_PLACE_OF else ""
        raise AttributeError(f"module 'pytreenet.nn.utils' has no attribute {name!r}{fix}")
