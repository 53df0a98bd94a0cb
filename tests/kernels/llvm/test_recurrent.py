"""The recurrent kernels against a plain loop that JAX differentiates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid

from pytreenet.kernels.recurrent import Inputs, _Recurrence, recur

pytestmark = pytest.mark.sampled

GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def problem(mode, steps, batch, hidden, masked):
    rng, size = np.random.default_rng(0), GATES[mode] * hidden
    drive, bypass = rng.standard_normal((2, steps, batch, size), "f")
    state = tuple(rng.standard_normal((2 if mode == "LSTM" else 1, batch, hidden), "f"))
    weight = rng.standard_normal((size, hidden), "f") / hidden**0.5
    running = rng.random((steps, batch, 1)) < 0.7 if masked else None
    return weight, Inputs(drive, bypass if mode == "GRU" else None, None, state), running


def plain(mode, weight, inputs, running, reverse):
    def step(state, now):
        drive, bypass, live = now
        gates = jnp.split(drive + state[0] @ weight.T, GATES[mode], -1)
        if mode == "LSTM":
            c = sigmoid(gates[1]) * state[1] + sigmoid(gates[0]) * jnp.tanh(gates[2])
            new = sigmoid(gates[3]) * jnp.tanh(c), c
        elif mode == "GRU":
            r, z, n = jnp.split(bypass, 3, -1)
            z, n = sigmoid(z + gates[1]), jnp.tanh(n + sigmoid(r + gates[0]) * gates[2])
            new = (z * state[0] + (1 - z) * n,)
        else:
            new = (jnp.tanh(gates[0]) if mode == "RNN_TANH" else jax.nn.relu(gates[0]),)
        live = True if live is None else live
        kept = jax.tree.map(lambda a, b: jnp.where(live, a, b), new, state)
        return kept, jnp.where(live, new[0], 0)

    steps = inputs.drive, inputs.bypass, running
    return jax.lax.scan(step, inputs.state, steps, reverse=reverse)[::-1]


def gradient(f, argnums=(0, 1), read=lambda results: results):
    def loss(*arrays):
        results = f(*arrays)
        return sum(jnp.sin(each).sum() for each in jax.tree.leaves(read(results))), results

    return jax.grad(loss, argnums, has_aux=True)


def assert_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        largest = np.abs(np.nan_to_num(e, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(a, e, rtol=0, atol=2e-5 * largest, strict=True)


def compare(transform, mode, reverse, *arrays):
    """Check a transform of the layer, and give the program that it lowers to."""
    ours, theirs = (
        jax.jit(transform(lambda *each, f=f: f(mode, *each, reverse))) for f in (recur, plain)
    )
    assert_close(ours(*arrays), theirs(*arrays))
    return ours.lower(*arrays).as_text()


@pytest.mark.parametrize(
    ("mode", "steps", "batch", "hidden", "masked", "reverse"),
    [
        ("LSTM", 5, 19, 21, True, False),
        ("LSTM", 3, 37, 190, False, True),
        ("GRU", 4, 3, 35, True, True),
        ("RNN_TANH", 1, 1, 1, False, False),
        ("RNN_RELU", 9, 1, 150, True, False),
    ],
)
def test_values_and_gradients_match_a_loop(checked, mode, steps, batch, hidden, masked, reverse):
    text = compare(gradient, mode, reverse, *problem(mode, steps, batch, hidden, masked))
    assert "@pytreenet_forward" in text and "@pytreenet_backward" in text


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
def test_nan_stays_in_its_sequence_and_infinity_saturates(checked, mode):
    weight, inputs, _ = problem(mode, 4, 5, 6, False)
    inputs.drive[1, 0, 2], inputs.drive[2, 3, 1], inputs.drive[0, 4, 7] = np.nan, np.inf, -np.inf
    assert "@pytreenet_forward" in compare(lambda f: f, mode, False, weight, inputs, None)


def over_drives(f):
    def run(weight, inputs, running):
        drives = jnp.stack([inputs.drive, -inputs.drive, 1 - inputs.drive])
        return jax.vmap(lambda drive: f(weight, inputs._replace(drive=drive), running))(drives)

    return run


def over_weights(f):
    return lambda weight, *others: jax.vmap(lambda w: f(w, *others))(jnp.stack([weight, -weight]))


def tangent(f):
    return lambda w, inputs, running: jax.jvp(lambda *a: f(*a, running), (w, inputs), (w, inputs))


TRANSFORMS = {
    "grad of the outputs alone": lambda f: gradient(f, read=lambda results: results[0]),
    "grad of the last h alone": lambda f: gradient(f, 1, read=lambda results: results[1][0]),
    "grad of vmap": lambda f: gradient(over_drives(f)),
    "vmap of grad": lambda f: over_drives(gradient(f)),
    "grad of an ensemble": lambda f: gradient(over_weights(f)),
    "jvp of vmap": lambda f: tangent(over_drives(f)),
    "grad of grad": lambda f: gradient(gradient(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_on_a_loop(compiled, name):
    text = compare(TRANSFORMS[name], "LSTM", True, *problem("LSTM", 4, 3, 5, True))
    assert "@pytreenet_" in text or name == "grad of grad"
    if name == "grad of vmap":
        assert "3x20x5" not in text  # which would be a weight gradient for each example


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
def test_the_kernel_saves_what_its_jax_version_saves(compiled, mode):
    weight, inputs, running = problem(mode, 4, 3, 5, True)
    operation = _Recurrence(mode, reverse=True)
    arrays = inputs.drive, inputs.bypass, running, *(*inputs.state, None)[:2], weight
    found = jax.jit(lambda *each: operation.forward(compiled, each, save=True))(*arrays)
    assert_close(found, [*operation.reference(*arrays), *operation.saved(*arrays)])
