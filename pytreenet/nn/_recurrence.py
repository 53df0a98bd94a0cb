"""Prepares a recurrent layer's weights and input for the arithmetic in `kernels/recurrent.py`.

This file handles autocast and sharding.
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

GATE_COUNTS = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class Weights(NamedTuple):
    """The weights of one direction of one layer, under PyTorch's names and in PyTorch's order."""

    weight_ih: jax.Array
    weight_hh: jax.Array
    bias_ih: jax.Array | None = None
    bias_hh: jax.Array | None = None
    weight_hr: jax.Array | None = None


@functools.partial(jax.jit, static_argnames="mode")
def run_cell(mode: str, weights: Weights, x: jax.Array, state: State | None) -> State:
    """Return the state after one step on `x`, `(batch, features)`. A state of None is zeros."""
    weight, inputs = _kernel_inputs(mode, weights, x, state)
    return cell(mode, weight.T, inputs)


# Without this jit, every eager call would compile the loop again.
@functools.partial(jax.jit, static_argnames=("mode", "reverse"))
def run_sequence(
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
    weight, inputs = _kernel_inputs(mode, weights, x, state)
    return recur(mode, weight, inputs, running, reverse)


def _kernel_inputs(
    mode: str, weights: Weights, x: jax.Array, state: State | None
) -> tuple[jax.Array, Inputs]:
    # Weights that are split over devices are gathered once, and not at every step.
    """Project the input for all steps at once, and make the initial state.

    A kernel computes the gates as `drive + h @ weight_hh.T`. For an RNN or an LSTM, `drive` is the
    projected input plus both biases. A GRU's reset gate scales only the term that comes from the
    state, so there `drive` is only `bias_hh`, and the projected input goes in `bypass`.
    """
    # Sharded weights are gathered once here, and not at every step.
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = map(gathered, weights)
    if mode == "GRU":
        bypass = linear(x, weight_ih, bias_ih)
        drive = _zeros_like(bypass)
        if bias_hh is not None:
            drive += lax.expand_dims(bias_hh, range(drive.ndim - 1))
    else:
        bias = None if bias_ih is None or bias_hh is None else bias_ih + bias_hh
        drive, bypass = linear(x, weight_ih, bias), None

    # Autocast narrows only the products, because rounding the state would compound over time.
    state_dtype = jnp.result_type(x, weight_hh, *(state or ()))
    state_sizes = [weight_hh.shape[1]]
    if mode == "LSTM":
        state_sizes.append(len(weight_hh) // GATE_COUNTS["LSTM"])  # This is the size of `c`.
    # The zeros are made from a slice of `drive`, so that the state is sharded like the batch.
    first_step = drive[0] if drive.ndim == 3 else drive
    initial = tuple(_zeros_like(first_step[:, :size]).astype(state_dtype) for size in state_sizes)
    if state is not None:
        initial = tuple(zeros + given for zeros, given in zip(initial, state, strict=True))
    _, weight_hh, weight_hr = cast_operands(initial[0], weight_hh, weight_hr)
    return weight_hh, Inputs(widened(drive), bypass, weight_hr, initial)


def _zeros_like(x: jax.Array) -> jax.Array:
    """Zeros with the shape, dtype and sharding of `x`.

    On JAX 0.12, `jnp.zeros_like` drops an Explicit sharding outside `jax.set_mesh`.
    """
    return jnp.where(False, lax.stop_gradient(x), 0)
