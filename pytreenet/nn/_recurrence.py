"""The arithmetic of the recurrent layers: one step of each kind of cell, and the loop over time.

Every cell starts with `gates = drive + h @ weight_hh.T`. The drive, and a `bypass` that reaches the
cell beside the gates, depend on the input alone, so they are computed for all steps at once.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet.core.meshes import gathered
from pytreenet.nn._inputs import for_product, widened
from pytreenet.nn.linear import linear

State = tuple[jax.Array, ...]
"""`(h,)`, or `(h, c)` for an LSTM."""

GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class Weights(NamedTuple):
    """One direction of one layer, under PyTorch's names and in its order."""

    weight_ih: jax.Array
    weight_hh: jax.Array
    bias_ih: jax.Array | None = None
    bias_hh: jax.Array | None = None
    weight_hr: jax.Array | None = None


class _Inputs(NamedTuple):
    """What the loop takes besides `weight_hh`."""

    drive: jax.Array
    bypass: jax.Array | None
    weight_hr: jax.Array | None
    state: State


@functools.partial(jax.jit, static_argnames="mode")
def advance(mode: str, weights: Weights, x: jax.Array, state: State | None) -> State:
    """The state after one step on `x`, `(batch, features)`. None starts from zeros."""
    weight, inputs = _prepare(mode, weights, x, state)
    return _cell(mode, weight.T, inputs)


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
    outputs, last = _loop(mode, reverse, weight.T, inputs, running)
    return outputs if running is None else jnp.where(running, outputs, 0), last


def _prepare(
    mode: str, weights: Weights, x: jax.Array, state: State | None
) -> tuple[jax.Array, _Inputs]:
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
    _, weight_hh, weight_hr = for_product(start[0], weight_hh, weight_hr)
    return weight_hh, _Inputs(widened(drive), bypass, weight_hr, start)


def _zeros_like(x: jax.Array) -> jax.Array:
    """Outside `jax.set_mesh`, `jnp.zeros_like` drops an Explicit sharding on JAX 0.12."""
    return jnp.where(False, lax.stop_gradient(x), 0)


def _product(h: jax.Array, matrix: jax.Array) -> jax.Array:
    wide = jnp.promote_types(matrix.dtype, jnp.float32)
    contract = ((h.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(h.astype(matrix.dtype), matrix, contract, preferred_element_type=wide)


def _is_costly(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive in (lax.logistic_p, lax.tanh_p)


# Keep the activations for the backward pass, and not their slopes too: half as much for each step.
@functools.partial(jax.checkpoint, prevent_cse=False, policy=_is_costly)
def _lstm(gates: jax.Array, c: jax.Array) -> State:
    write, forget, candidate, read = jnp.split(gates, 4, -1)
    c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    return jax.nn.sigmoid(read) * jnp.tanh(c), c


def _cell(mode: str, matrix: jax.Array, inputs: _Inputs) -> State:
    drive, bypass, weight_hr, state = inputs
    gates = drive + _product(state[0], matrix)
    new: State
    if mode == "LSTM":
        h, c = _lstm(gates, state[1])
        new = h if weight_hr is None else _product(h, weight_hr.T), c
    elif bypass is not None:
        (h_reset, h_keep, h_new), (x_reset, x_keep, x_new) = (
            jnp.split(part, 3, -1) for part in (gates, bypass)
        )
        candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
        new = (candidate + jax.nn.sigmoid(x_keep + h_keep) * (state[0] - candidate),)
    else:
        new = (jnp.tanh(gates) if mode == "RNN_TANH" else jax.nn.relu(gates),)
    return tuple(part.astype(state[0].dtype) for part in new)


def _scan(
    mode: str, reverse: bool, matrix: jax.Array, inputs: _Inputs, running: jax.Array | None
) -> tuple[jax.Array, State]:
    def step(state: State, now: Any) -> tuple[State, jax.Array]:
        drive, bypass, live = now
        new = _cell(mode, matrix, _Inputs(drive, bypass, inputs.weight_hr, state))
        if live is not None:
            new = tuple(jnp.where(live, *pair) for pair in zip(new, state, strict=True))
        return new, new[0]

    steps = inputs.drive, inputs.bypass, running
    last, outputs = lax.scan(step, inputs.state, steps, reverse=reverse)
    return outputs, last


_loop = jax.custom_jvp(_scan, nondiff_argnums=(0, 1))


@_loop.defjvp
def _loop_jvp(mode: str, reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A change in the matrix acts as a change of `h[t - 1] @ change` in the drive.

    Written so, the matrix's gradient is one large product after the backward loop, and not a thin
    product and a sum the size of the matrix at each step.
    """
    (matrix, inputs, running), (d_matrix, d_inputs, _) = primals, tangents
    run = functools.partial(_scan, mode, reverse, matrix, running=running)
    (outputs, last), push = jax.linearize(run, inputs)
    first = inputs.state[0][None]
    before = jnp.concatenate([outputs[1:], first] if reverse else [first, outputs[:-1]])
    d_drive = d_inputs.drive + _product(before, d_matrix).astype(inputs.drive.dtype)
    return (outputs, last), push(d_inputs._replace(drive=d_drive))
