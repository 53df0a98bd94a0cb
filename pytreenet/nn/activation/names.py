"""The names that an `activation=` argument takes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, nearest
from pytreenet.nn.activation.probabilities import log_softmax, softmax
from pytreenet.nn.activation.rectifiers import leaky_relu, relu, relu6
from pytreenet.nn.activation.shrinking import hardshrink, softshrink, tanhshrink
from pytreenet.nn.activation.smooth import celu, elu, gelu, glu, mish, selu, silu, softplus
from pytreenet.nn.activation.squashing import (
    hardsigmoid,
    hardswish,
    hardtanh,
    logsigmoid,
    sigmoid,
    softsign,
    tanh,
)


def identity(input: Any) -> Any:
    return input


def last_axis_softmax(input: Any) -> jax.Array:
    return softmax(input, -1)


def last_axis_log_softmax(input: Any) -> jax.Array:
    return log_softmax(input, -1)


_ACTIVATIONS_BY_NAME: dict[str, Callable[..., Any]] = {
    "celu": celu,
    "elu": elu,
    "exponential": jnp.exp,
    "gelu": gelu,
    "glu": glu,
    "hard_shrink": hardshrink,
    "hard_sigmoid": hardsigmoid,
    "hard_silu": hardswish,
    "hard_swish": hardswish,
    "hard_tanh": hardtanh,
    "identity": identity,
    "leaky_relu": leaky_relu,
    "linear": identity,
    "log_sigmoid": logsigmoid,
    "log_softmax": last_axis_log_softmax,
    "mish": mish,
    "relu": relu,
    "relu6": relu6,
    "selu": selu,
    "sigmoid": sigmoid,
    "silu": silu,
    "soft_shrink": softshrink,
    "softmax": last_axis_softmax,
    "softplus": softplus,
    "softsign": softsign,
    "swish": silu,
    "tanh": tanh,
    "tanh_shrink": tanhshrink,
}


def by_name(activation: Any) -> Callable[..., Any] | None:
    """The function that an `activation=` argument names. A callable or None passes through.

    Case and underscores do not count, so Keras's and PyTorch's spellings both work.
    """
    if isinstance(activation, type):
        name = activation.__name__
        raise TypeError(f"activation got the class {name}. Use {name}().")
    if activation is None or callable(activation):
        return activation  # type: ignore[no-any-return]
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a function, not {describe(activation)}.")
    for name, function in _ACTIVATIONS_BY_NAME.items():
        if name.replace("_", "") == activation.lower().replace("_", ""):
            return function
    suggestion = nearest(activation.lower(), _ACTIVATIONS_BY_NAME)
    raise ValueError(f"There is no activation {activation!r}.{suggestion}")
