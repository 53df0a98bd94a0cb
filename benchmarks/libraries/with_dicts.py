"""No library at all: a dense network as dicts under `jax.jit`, the floor for dispatch."""

import jax
import jax.numpy as jnp
import optax

from benchmarks import workloads as spec
from benchmarks.libraries.jitting import ADAM, cross_entropy, training_runner
from benchmarks.libraries.runner import Runner


def runner(workload: spec.Workload) -> Runner:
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

    states = []
    for weights in workload.weights():
        layers = [spec.within(weights, index) for index in range(len(workload.layers))]
        params = jax.tree.map(lambda w: jnp.asarray(w.T), layers)
        states.append((params, ADAM.init(params)))
    return training_runner(workload, step, states)
