"""The arithmetic of the recurrent layers: one step of each kind of cell, and the loop over time.

Every cell starts with `gates = drive + h @ weight_hh.T`. The drive, and a `bypass` that reaches the
cell beside the gates, depend on the input alone, so they are computed for all steps beforehand.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet.kernels.backends import matmul_precision
from pytreenet.kernels.linear import dense_gradients
from pytreenet.kernels.llvm import recurrent as compiled
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.nans import relu
from pytreenet.kernels.operation import Arrays, Operation

State = tuple[jax.Array, ...]
"""`(h,)`, or `(h, c)` for an LSTM."""


class Inputs(NamedTuple):
    """What a cell or the loop takes besides `weight_hh`."""

    drive: jax.Array
    bypass: jax.Array | None
    weight_hr: jax.Array | None
    state: State


def recur(
    mode: str, weight_hh: jax.Array, inputs: Inputs, running: jax.Array | None, reverse: bool
) -> tuple[jax.Array, State]:
    """Each step's `h` and the last state, for a drive of shape `(time, batch, gates * hidden)`.

    Where `running`, `(time, batch, 1)`, is false, the state is kept and the output is zero.
    """
    if inputs.weight_hr is not None:
        return _recur_in_jax(mode, reverse, weight_hh, inputs, running)
    h, c = _h_and_c(inputs.state)
    outputs, *last = _Recurrence(mode, reverse)(
        inputs.drive, inputs.bypass, running, h, c, weight_hh
    )
    return outputs, tuple(last)


@dataclass(frozen=True)
class _Recurrence(Operation):
    """Takes `drive, bypass, running, h, c, weight_hh`, and gives every h and the last state."""

    mode: str
    reverse: bool
    example_inputs = 5

    def reference(self, *inputs: Any) -> tuple[jax.Array, ...]:
        def of_batch(inputs: Inputs, running: Any, weight: jax.Array) -> tuple[jax.Array, ...]:
            outputs, last = _recur_in_jax(self.mode, self.reverse, weight, inputs, running)
            return outputs, *last

        return _for_each_batch(of_batch, *inputs)

    def saved(self, *inputs: Any) -> tuple[jax.Array, ...]:
        """The gates, and the state before each step."""

        def of_batch(inputs: Inputs, running: Any, weight: jax.Array) -> tuple[jax.Array, ...]:
            def step(state: State, now: Any) -> tuple[State, State]:
                return _step(self.mode, weight.T, None, state, now), state

            steps = inputs.drive, inputs.bypass, running
            _, before = lax.scan(step, inputs.state, steps, reverse=self.reverse)
            return inputs.drive + _product(before[0], weight.T), *before

        return _for_each_batch(of_batch, *inputs)

    def suits(self, target: Target, *inputs: Any) -> bool:
        drive, bypass, _, *others = inputs
        return super().suits(target, drive, bypass, *others)

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Sequence[jax.Array]:
        drive, bypass, running, h, c, weight = inputs
        arrays = weight, drive, bypass, running, *_state(h, c)
        options = {"mode": self.mode, "reverse": self.reverse, "save": save}
        return [*launch(compiled.forward, target, *arrays, **options)]

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Sequence[jax.Array],
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        _, bypass, running, h, _, weight = inputs
        gates, *before = results[len(cotangents) :]
        d_last = [jnp.zeros_like(h) if d is None else d for d in cotangents[1:]]
        arrays = weight, gates, bypass, running, cotangents[0], *before, *d_last
        found = launch(compiled.backward, target, *arrays, mode=self.mode, reverse=self.reverse)
        d_bypass = None if bypass is None else found.pop()
        d_gates, *d_state = found
        dh, dc = _h_and_c(d_state)
        only_weight = False, wanted[-1], False
        _, d_weight, _ = dense_gradients(target, d_gates, before[0], weight, only_weight)
        return d_gates, d_bypass, None, dh, dc, d_weight


def _state(h: jax.Array, c: jax.Array | None) -> State:
    return (h,) if c is None else (h, c)


def _h_and_c(state: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array | None]:
    """The inverse of `_state`."""
    return state[0], (state[1] if len(state) > 1 else None)


def _for_each_batch(function: Callable[..., State], *arrays: Any) -> State:
    """Apply `function(inputs, running, weight_hh)` to the inputs of a `_Recurrence`."""
    drive, bypass, running, h, c, weight = arrays
    for _ in drive.shape[:-3]:
        function = jax.vmap(function, (0, 0, None))
    return function(Inputs(drive, bypass, None, _state(h, c)), running, weight)


def _recur_in_jax(
    mode: str, reverse: bool, weight_hh: jax.Array, inputs: Inputs, running: jax.Array | None
) -> tuple[jax.Array, State]:
    outputs, last = _loop(mode, reverse, matmul_precision(), weight_hh.T, inputs, running)
    if running is not None:
        outputs = jnp.where(running, outputs, 0)
    return outputs, last


def _product(h: jax.Array, matrix: jax.Array) -> jax.Array:
    wide = jnp.promote_types(matrix.dtype, jnp.float32)
    contract = ((h.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(h.astype(matrix.dtype), matrix, contract, preferred_element_type=wide)


def _is_costly(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive in (lax.logistic_p, lax.tanh_p)


# The backward pass keeps the activations but not their slopes, which halves the memory of a step.
@functools.partial(jax.checkpoint, prevent_cse=False, policy=_is_costly)
def _lstm(gates: jax.Array, c: jax.Array) -> State:
    write, forget, candidate, read = jnp.split(gates, 4, -1)
    c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    return jax.nn.sigmoid(read) * jnp.tanh(c), c


def cell(mode: str, matrix: jax.Array, inputs: Inputs) -> State:
    """The state after one step, in JAX. `matrix` is `weight_hh.T`."""
    drive, bypass, weight_hr, state = inputs
    gates = drive + _product(state[0], matrix)
    new: State
    if mode == "LSTM":
        h, c = _lstm(gates, state[1])
        new = h if weight_hr is None else _product(h, weight_hr.T), c
    elif bypass is not None:  # Only a GRU has a bypass.
        h_reset, h_keep, h_new = jnp.split(gates, 3, -1)
        x_reset, x_keep, x_new = jnp.split(bypass, 3, -1)
        candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
        new = (candidate + jax.nn.sigmoid(x_keep + h_keep) * (state[0] - candidate),)
    else:
        new = (jnp.tanh(gates) if mode == "RNN_TANH" else relu(gates),)
    return tuple(part.astype(state[0].dtype) for part in new)


def _step(
    mode: str, matrix: jax.Array, weight_hr: jax.Array | None, state: State, now: Any
) -> State:
    """The next state. `now` is one time step of the drive, the bypass and `running`."""
    drive, bypass, running = now
    new = cell(mode, matrix, Inputs(drive, bypass, weight_hr, state))
    if running is None:
        return new
    return tuple(jnp.where(running, *pair) for pair in zip(new, state, strict=True))


def _scan(
    mode: str,
    reverse: bool,
    precision: str | None,
    matrix: jax.Array,
    inputs: Inputs,
    running: jax.Array | None,
) -> tuple[jax.Array, State]:
    def step(state: State, now: Any) -> tuple[State, jax.Array]:
        new = _step(mode, matrix, inputs.weight_hr, state, now)
        return new, new[0]

    steps = inputs.drive, inputs.bypass, running
    with jax.default_matmul_precision(precision):
        last, outputs = lax.scan(step, inputs.state, steps, reverse=reverse)
    return outputs, last


_loop = jax.custom_jvp(_scan, nondiff_argnums=(0, 1, 2))


@_loop.defjvp
def _loop_jvp(
    mode: str, reverse: bool, precision: str | None, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    """A change in the matrix acts as a change of `h[t - 1] @ change` in the drive.

    Written so, the matrix's gradient is one large product after the backward loop, and not a thin
    product and a sum the size of the matrix at each step.
    """
    (matrix, inputs, running), (d_matrix, d_inputs, _) = primals, tangents
    run = functools.partial(_scan, mode, reverse, precision, matrix, running=running)
    (outputs, last), push = jax.linearize(run, inputs)
    first = inputs.state[0][None]
    before = jnp.concatenate([outputs[1:], first] if reverse else [first, outputs[:-1]])
    with jax.default_matmul_precision(precision):
        d_drive = d_inputs.drive + _product(before, d_matrix).astype(inputs.drive.dtype)
    return (outputs, last), push(d_inputs._replace(drive=d_drive))
