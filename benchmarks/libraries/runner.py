"""What the libraries share: a training step that can be timed, and how JAX ones are made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import LEARNING_RATE, Workload

ADAM = optax.adam(LEARNING_RATE)


@dataclass
class Runner:
    step: Callable[[], Any]  # trains, waits for every result, and returns the losses
    compile: Callable[[], Any] | None = None  # traces and compiles; returns the executable


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def jax_runner(
    workload: Workload,
    step: Callable,
    states: list,
    *,
    channels_last: bool = False,
    equinox: Any = None,
) -> Runner:
    """Compile `step(state, x, y) -> (state, loss)`, vmapped or scanned as the workload asks.

    `states` has a state for each member. The state is donated. Given the `equinox` module, its
    filtered transforms are used.
    """
    x, y = workload.batch()
    if channels_last and len(workload.shape) == 4:
        x = jnp.moveaxis(x, -3, -1)
    batch = jnp.asarray(x), jnp.asarray(y)
    state = states[0]
    if workload.members:
        state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        step = jax.vmap(step, (0, None, None))

    def call(batch: tuple, state: Any) -> tuple:
        if not workload.scan:
            return step(state, *batch)
        if not equinox:
            return jax.lax.scan(lambda state, batch: step(state, *batch), state, batch)
        arrays, static = equinox.partition(state, equinox.is_array)

        def advance(arrays: Any, batch: tuple) -> tuple:
            state, loss = step(equinox.combine(arrays, static), *batch)
            return equinox.filter(state, equinox.is_array), loss

        arrays, losses = jax.lax.scan(advance, arrays, batch)
        return equinox.combine(arrays, static), losses

    if equinox:
        jitted = equinox.filter_jit(call, donate="all-except-first")
    else:
        jitted = jax.jit(call, donate_argnums=1)

    def run() -> jax.Array:
        nonlocal state
        state, loss = jitted(batch, state)
        return loss.block_until_ready()  # the results of one call become ready together

    def build() -> Any:
        compiled = jitted.lower(batch, state).compile()
        return compiled.compiled if equinox else compiled

    return Runner(run, build)
