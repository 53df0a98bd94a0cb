"""No library at all: a dense network as dicts under `jax.jit`, the floor for dispatch."""

import jax
import jax.numpy as jnp
import optax

from benchmarks import workloads as spec
from benchmarks.libraries.runner import ADAM, Runner, cross_entropy, jax_runner


def runners(workload: spec.Workload) -> dict[str, Runner]:
    if not all(isinstance(layer, spec.Linear) or layer == "relu" for layer in workload.layers):
        return {}

    def step(state, x, y):
        def loss_fn(params):
            h = x
            for p in params:
                h = h @ p["weight"] + p["bias"] if p else jax.nn.relu(h)
            return cross_entropy(h, y)

        params, moments = state
        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, moments = ADAM.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    members = jax.tree.map(lambda w: jnp.asarray(w.T), workload.weights())
    return {"dicts": jax_runner(workload, step, [(p, ADAM.init(p)) for p in members])}
