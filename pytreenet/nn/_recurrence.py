"""From the weights and input of a recurrent layer to its arithmetic, in `kernels/recurrent.py`.

Autocast and sharding are handled here.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import gathered, widened
from pytreenet.extend import cast_operands
from pytreenet.kernels import Inputs, State, cell, recur
from pytreenet.nn.linear import linear

GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class Weights(NamedTuple):
    """One direction of one layer, under PyTorch's names and in its order."""

    weight_ih: jax.Array
    weight_hh: jax.Array
    bias_ih: jax.Array | None = None
    bias_hh: jax.Array | None = None
    weight_hr: jax.Array | None = None


@functools.partial(jax.jit, static_argnames="mode")
def advance(mode: str, weights: Weights, x: jax.Array, state: State | None) -> State:
    """The state after one step on `x`, `(batch, features)`. None starts from zeros."""
    weight, inputs = _prepare(mode, weights, x, state)
    return cell(mode, weight.T, inputs)


# Jitted, or each call outside jit would compile its loop afresh.
@functools.partial(jax.jit, static_argnames=("mode", "reverse"))
def unroll(
    mode: str,
    weights: Weights,
    x: jax.Array,
    state: State | None,
    running: jax.Array | None,
    reverse: bool,
) -> tuple[jax.Array, State]:
    """Each step's `h` and the last state, for `x` of shape `(time, batch, features)`.

    Where `running`, `(time, batch, 1)`, is false, the state is kept and the output is zero.
    """
    weight, inputs = _prepare(mode, weights, x, state)
    return recur(mode, weight, inputs, running, reverse)


def _prepare(
    mode: str, weights: Weights, x: jax.Array, state: State | None
) -> tuple[jax.Array, Inputs]:
    # Weights that are split over devices are gathered once, and not at every step.
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = map(gathered, weights)
    if mode == "GRU":  # the reset gate scales the state's share alone, so the two stay apart
        bypass = linear(x, weight_ih, bias_ih)
        drive = _zeros_like(bypass)
        if bias_hh is not None:
            drive += lax.expand_dims(bias_hh, range(drive.ndim - 1))
    else:
        bias = None if bias_ih is None or bias_hh is None else bias_ih + bias_hh
        drive, bypass = linear(x, weight_ih, bias), None

    # Under autocast only the products narrow: rounding the state would compound over time.
    dtype = jnp.result_type(x, weight_hh, *(state or ()))
    sizes = (weight_hh.shape[1], len(weight_hh) // 4)[: 2 if mode == "LSTM" else 1]
    # Cut from the drive, so that a carry is sharded like the batch from the first step on.
    first = drive[0] if drive.ndim == 3 else drive
    start = tuple(_zeros_like(first[:, :size]).astype(dtype) for size in sizes)
    if state is not None:
        start = tuple(zeros + given for zeros, given in zip(start, state, strict=True))
    _, weight_hh, weight_hr = cast_operands(start[0], weight_hh, weight_hr)
    return weight_hh, Inputs(widened(drive), bypass, weight_hr, start)


def _zeros_like(x: jax.Array) -> jax.Array:
    """Outside `jax.set_mesh`, `jnp.zeros_like` drops an Explicit sharding on JAX 0.12."""
    return jnp.where(False, lax.stop_gradient(x), 0)
