"""What the JAX libraries share: the loss, the optimizer, and how a step is compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.libraries.runner import Runner
from benchmarks.workloads import LEARNING_RATE, Workload

ADAM = optax.adam(LEARNING_RATE)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _batch(workload: Workload, channels_last: bool) -> tuple[jax.Array, jax.Array]:
    x, y = workload.batch()
    if channels_last and len(workload.shape) == 4:
        x = jnp.moveaxis(x, -3, -1)
    return jnp.asarray(x), jnp.asarray(y)


def _compile(jitted: Any, arguments: tuple, equinox: Any) -> Any:
    compiled = jitted.lower(*arguments).compile()
    return compiled.compiled if equinox else compiled


def inference_runner(
    workload: Workload,
    forward: Callable,
    model: Any,
    *,
    channels_last: bool = False,
    equinox: Any = None,
) -> Runner:
    """Compile `forward(model, x) -> logits`. The weights are arguments, and not constants."""
    x, _ = _batch(workload, channels_last)
    jitted = equinox.filter_jit(forward) if equinox else jax.jit(forward)
    return Runner(
        step=lambda: jitted(model, x).block_until_ready(),
        compile=lambda: _compile(jitted, (model, x), equinox),
    )


def training_runner(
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
    batch = _batch(workload, channels_last)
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

    return Runner(run, lambda: _compile(jitted, (batch, state), equinox))
