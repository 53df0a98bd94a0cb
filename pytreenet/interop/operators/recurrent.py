"""RNN, LSTM and GRU, over a sequence or for one step."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet import kernels
from pytreenet._base import gathered, widened
from pytreenet.extend import cast_operands
from pytreenet.interop.operators.operands import Rng, Tensor, cast
from pytreenet.interop.operators.sampling import dropout
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F


class _Weights(NamedTuple):
    """The weights of one direction of one layer."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor = None
    hidden_bias: Tensor = None
    projection: Tensor = None


def _kernel_inputs(mode: str, weights: _Weights, x: Tensor, state: Sequence[Tensor]) -> Any:
    """The hidden weight and the kernel's other inputs. A GRU keeps its two biases apart."""
    weights = _Weights(*map(gathered, weights))
    projected = F.linear(x, weights.input, weights.input_bias)
    drive, bypass = (jnp.zeros_like(projected), projected) if mode == "GRU" else (projected, None)
    drive = widened(drive)
    if weights.hidden_bias is not None:
        drive += jax.lax.broadcast_to_rank(weights.hidden_bias, drive.ndim)
    dtype = jnp.result_type(x, weights.hidden, *state)
    state = tuple(cast(part, dtype) for part in state)
    _, hidden, projection = cast_operands(state[0], weights.hidden, weights.projection)
    return hidden, kernels.Inputs(drive, bypass, projection, state)


@functools.partial(jax.jit, static_argnames=("mode", "reverse"))
def _run_direction(
    mode: str, weights: _Weights, x: Tensor, state: Sequence[Tensor], reverse: bool
) -> Any:
    hidden, inputs = _kernel_inputs(mode, weights, x, state)
    return kernels.recur(mode, hidden, inputs, None, reverse)


def _grouped(arrays: Sequence[Tensor], groups: int, has_biases: bool) -> list[_Weights]:
    """PyTorch's flat list of weights, cut into those of each direction of each layer."""
    size = len(arrays) // groups
    parts = [list(arrays[start : start + size]) for start in range(0, len(arrays), size)]
    return [
        _Weights(*(part if has_biases else [*part[:2], None, None, *part[2:]])) for part in parts
    ]


def _family(name: str) -> None:
    mode = name.upper()

    @implements(f"{name}.input")
    def over_sequence(
        x: Tensor,
        initial: Any,
        arrays: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        p: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        rng: Rng,
    ) -> tuple[Tensor, ...]:
        directions = 2 if bidirectional else 1
        weights = _grouped(arrays, layers * directions, has_biases)
        x = x.swapaxes(0, 1) if batch_first else x
        last_states = []
        for layer in range(layers):
            x = dropout(x, p, train and layer > 0, rng=rng)
            outputs = []
            for direction in range(directions):
                row = layer * directions + direction
                state = [part[row] for part in jax.tree.leaves(initial)]
                output, state = _run_direction(mode, weights[row], x, state, direction == 1)
                outputs.append(output)
                last_states.append(state)
            x = jnp.concatenate(outputs, -1)
        stacked = [jnp.stack(parts) for parts in zip(*last_states, strict=True)]
        return x.swapaxes(0, 1) if batch_first else x, *stacked

    @implements(f"{name}_cell")
    def one_step(x: Tensor, state: Any, *weights: Tensor) -> Any:
        hidden, inputs = _kernel_inputs(mode, _Weights(*weights), x, jax.tree.leaves(state))
        state = kernels.cell(mode, hidden.T, inputs)
        return state if mode == "LSTM" else state[0]


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _family(_name)
