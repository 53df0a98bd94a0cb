"""Folding a batch norm into the layer before it, for inference."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import describe, warn_if_discarded, widened
from pytreenet.extend import Module, Parameter, has_hooks, require_initialised
from pytreenet.nn.utils._originals import is_frozen
from pytreenet.nn.utils._variants import require_plain_weight
from pytreenet.nn.utils.parametrized import remove_parametrizations

M = TypeVar("M", bound=Module)


def fuse_conv_bn_eval(conv: M, bn: Module, transpose: bool | None = None) -> M:
    """Returns one convolution that computes `bn(conv(x))`, for a batch norm in eval mode.

        scale = bn.weight / sqrt(bn.running_var + bn.eps)
        weight, bias = conv.weight * scale, (conv.bias - bn.running_mean) * scale + bn.bias

    `transpose` is only checked, since the layer itself says whether it is transposed.

    >>> conv, bn = nn.Conv1d(2, 3, 1, bias=False).init(0), nn.BatchNorm1d(3).init(0).eval()
    >>> nn.utils.fuse_conv_bn_eval(conv, bn).bias.shape
    (3,)
    """
    warn_if_discarded("fuse_conv_bn_eval", "conv", "nn.utils")
    if transpose is not None and transpose != (_output_axis(conv) == 1):
        raise ValueError(f"transpose={transpose} does not fit a {describe(conv)}. Leave it out.")
    return _fused(conv, bn)


def fuse_linear_bn_eval(linear: M, bn: Module) -> M:
    """Returns one `Linear` that computes `bn(linear(x))` for an input `(batch, features)`.

    The formula is that of `fuse_conv_bn_eval`.

    >>> linear, bn = nn.Linear(2, 3).init(0), nn.BatchNorm1d(3).init(0).eval()
    >>> nn.utils.fuse_linear_bn_eval(linear, bn)
    Linear(in_features=2, out_features=3, bias=True)
    """
    warn_if_discarded("fuse_linear_bn_eval", "linear", "nn.utils")
    return _fused(linear, bn)


def _output_axis(layer: Any) -> int:
    axes = getattr(layer, "__weight_axes__", {}).get("weight")
    if axes not in ((1, 0), (0, 1)) or not hasattr(layer, "bias"):
        raise TypeError(f"Expected a convolution or a Linear first, not {describe(layer)}.")
    return int(axes[1])


def _fused(given: M, bn: Any) -> M:
    output_axis = _output_axis(given)
    require_plain_weight(given)
    _require_foldable(given, bn)
    layer: Any = remove_parametrizations(given)
    _require_stock_forward(layer)
    _require_stock_forward(remove_parametrizations(bn))
    weight, groups = widened(layer.weight), getattr(layer, "groups", 1)
    outputs = weight.shape[1] * groups if output_axis else weight.shape[0]
    if bn.running_mean.shape != (outputs,):
        raise ValueError(
            f"The layer has {outputs} outputs, and the norm's mean is {describe(bn.running_mean)}. "
            "Pass the norm that follows this layer."
        )
    scale = jax.lax.rsqrt(widened(bn.running_var) + bn.eps)
    if bn.weight is not None:
        scale *= bn.weight
    bias = ((0 if layer.bias is None else layer.bias) - widened(bn.running_mean)) * scale
    if bn.bias is not None:
        bias += bn.bias
    # A transposed weight is (in, out / groups, *kernel), and its rows belong to the groups in turn.
    if output_axis:
        scale = jnp.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
    weight *= jnp.expand_dims(scale, range(scale.ndim, weight.ndim))
    dtype = layer.weight.dtype
    trains = not is_frozen(layer, "weight" if layer.bias is None else "bias")
    fused: M = layer.replace(
        weight=weight.astype(dtype), bias=Parameter(bias.astype(dtype), trains)
    )
    return fused


def _require_foldable(layer: Any, bn: Any) -> None:
    if getattr(layer, "activation", None) is not None:
        raise ValueError(
            f"This {describe(layer)} applies its activation before the norm, so the two cannot be "
            "folded. Keep both layers."
        )
    if not isinstance(bn, Module) or getattr(bn, "running_mean", None) is None:
        raise TypeError(
            f"Expected a batch norm with running statistics second, not this {describe(bn)}."
        )
    if bn.training:
        raise ValueError("In training mode a norm uses each batch's statistics. Pass bn.eval().")
    if has_hooks(layer) or has_hooks(bn):
        raise ValueError("A hook on either layer would see or do something else. Remove it first.")
    require_initialised(bn)


def _require_stock_forward(layer: Module) -> None:
    """A subclass may standardise its weight or add an activation, which no new weight can do."""
    author = next(cls for cls in type(layer).__mro__ if vars(cls).keys() & {"forward", "call"})
    if not author.__module__.startswith("pytreenet.nn."):
        raise TypeError(
            f"{author.__name__} has a forward of its own, so one folded layer might compute "
            "something else. Keep both layers, or load their state into plain ones and fold those."
        )
