"""Activations and softmaxes."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.operands import (
    DType,
    Scalar,
    Tensor,
    also_for_scalars,
    cast,
    is_empty,
    is_exact,
    pointwise,
)
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F


def _plain(name: str, function: Callable[[Tensor], Tensor]) -> None:
    implements(name)(lambda x: function(x))


_plain("relu", F.relu)
_plain("selu", F.selu)
_plain("silu", F.silu)
_plain("mish", F.mish)
_plain("hardsigmoid", F.hardsigmoid)
_plain("hardswish", F.hardswish)
_plain("log_sigmoid", F.logsigmoid)

implements("gelu")(F.gelu)
implements("glu")(F.glu)
implements("celu")(F.celu)
implements("leaky_relu")(F.leaky_relu)
implements("softplus")(F.softplus)
implements("prelu")(F.prelu)


@implements("_prelu_kernel")
def prelu_of_aligned(x: Tensor, weight: Tensor) -> Tensor:
    return pointwise(lambda x, weight: jnp.where(x > 0, x, weight * x), x, weight)


@implements("elu")
def elu(x: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Tensor:
    def function(x: Tensor) -> Tensor:
        return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))

    return pointwise(function, x)


@implements("hardtanh")
def hardtanh(x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    if is_exact(x.dtype):
        limits = jnp.iinfo(x.dtype)
        return jnp.clip(x, max(int(low), limits.min), min(int(high), limits.max))
    return jnp.where(x >= high, high, jnp.where(x <= low, min(low, high), x))


@implements("relu6")
def relu6(x: Tensor) -> Tensor:
    return hardtanh(x, 0, 6) if is_exact(x.dtype) else F.relu6(x)


@implements("threshold")
def threshold(x: Tensor, limit: Scalar, value: Scalar) -> Tensor:
    return jnp.where(x <= cast(limit, x.dtype), cast(value, x.dtype), x)


@implements("hardshrink")
def hardshrink(x: Tensor, limit: Scalar) -> Tensor:
    return jnp.where(abs(x) <= limit, 0, x)


@implements("softshrink")
def softshrink(x: Tensor, limit: Scalar) -> Tensor:
    return jnp.where(abs(x) <= limit, 0, x - jnp.sign(x) * limit)


@implements("softmax.int", "special_softmax")
@also_for_scalars
def softmax(x: Tensor, dim: int, dtype: DType = None) -> Tensor:
    x = x if dtype is None else cast(x, dtype)
    return x if is_empty(x) else F.softmax(x, dim)


@implements("log_softmax.int", "special_log_softmax")
@also_for_scalars
def log_softmax(x: Tensor, dim: int, dtype: DType = None) -> Tensor:
    x = x if dtype is None else cast(x, dtype)
    return x if is_empty(x) else F.log_softmax(x, dim)


@implements("_softmax")
def softmax_widening(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return softmax(x, dim, jnp.float32 if half_to_float else None)


@implements("_log_softmax")
def log_softmax_widening(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return log_softmax(x, dim, jnp.float32 if half_to_float else None)


@implements("_safe_softmax")
@also_for_scalars
def safe_softmax(x: Tensor, dim: int, dtype: DType = None) -> Tensor:
    """A row in which everything is masked gives zeros."""
    is_hidden = (lax.stop_gradient(x) == -jnp.inf).all(dim, keepdims=True)
    return jnp.where(is_hidden, 0, softmax(jnp.where(is_hidden, 0, x), dim, dtype))
