"""Faults that users of similar libraries report, where no single layer's tests cover them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import kernels, nn
from pytreenet.nn import functional as F

X = np.float32([[1, -2, 3], [-4, 5, 6]])


@pytest.mark.parametrize("training", [True, False])
def test_a_model_with_a_function_and_dropout_passes_plain_jit_grad_and_scan(training):
    class Net(ptn.Module):
        def __init__(self):
            self.scale, self.act, self.drop = jnp.array(2.0), jax.nn.relu, nn.Dropout(0.5)

        def forward(self, x):
            return self.drop(self.act(self.scale * x))

    def descend(model, key):
        gradient = jax.grad(lambda m: m(X, rng=key).sum())(model)
        after = jax.tree.map(lambda w, g: w - 0.01 * g, model, gradient)
        return after, (gradient, model(X, rng=key) > 0)

    model, keys = Net().train(training), jax.random.split(jax.random.key(0), 3)
    after, (gradients, kept) = jax.jit(lambda m: jax.lax.scan(descend, m, keys))(model)
    expected = (np.asarray(kept) * X[None]).sum((1, 2)) * (2 if training else 1)
    assert [leaf.tolist() for leaf in jax.tree.leaves(gradients)] == [expected.tolist()]
    assert (np.sum(kept) < 12) == training
    assert after.scale == pytest.approx(2 - 0.01 * expected.sum())
    assert (after.act, after.drop.p, after.drop.training) == (jax.nn.relu, 0.5, training)


def test_built_in_layers_never_use_one_array_for_two_leaves():
    zeros = {"weight_init": jax.nn.initializers.zeros, "bias_init": jax.nn.initializers.zeros}
    layers = [nn.BatchNorm1d(2), nn.BatchNorm1d(2), nn.LayerNorm(2), nn.Linear(2, 2, **zeros)]
    undrawn = nn.Sequential(*layers, nn.GroupNorm(1, 2), nn.PReLU(2))
    for model in (undrawn.init(0), undrawn.to_empty()):
        leaves = jax.tree.leaves(model)
        assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves) == 17


def test_a_lazy_layer_first_called_in_a_branch_or_loop_is_usable():
    class Net(ptn.Module):
        def __init__(self):
            self.layers = [nn.Dense(3) for _ in range(4)]

        def forward(self, x):
            taken, skipped, looped, mapped = self.layers
            x = jax.lax.cond(True, lambda x: taken(x), lambda x: skipped(x), x)
            x = jax.lax.fori_loop(0, 2, lambda _, x: looped(x), x)
            return jax.vmap(jax.jit(lambda x: mapped(x)))(x)

    with jax.checking_leaks():
        model = Net().init(0, X)
    expected = X
    for layer in (model.layers[index] for index in (0, 2, 2, 3)):
        expected = expected @ np.asarray(layer.weight).T + np.asarray(layer.bias)
    np.testing.assert_allclose(jax.jit(Net.__call__)(model, X), expected, atol=1e-5)


def test_recording_on_three_steps_gives_one_record_a_call_and_one_trace():
    class Net(ptn.Module):
        def __init__(self):
            self.w = jnp.array(1.0)

        def forward(self, x):
            return self.record("hidden", self.w * x) + 1

    traces, seen = [], []

    @jax.jit
    def step(trainer):
        traces.append(None)
        return trainer.step(X)[0], trainer.inspect(X).blobs

    trainer = ptn.Trainer(Net(), optax.sgd(1), objective=lambda m, x: m(x).sum())
    for _ in range(3):
        trainer, blobs = step(trainer)
        seen += [blobs[name].data[0, 0] for name in blobs if "hidden" in name]
    assert seen == [1, -8, -17] and len(traces) == 1


def test_a_conv_and_its_gradients_keep_xlas_fast_layout_inside_a_loop():
    """Within a loop XLA leaves any other layout to scalar code. The benchmark has the times."""

    def turn(arrays, _):
        return jax.grad(lambda a: jnp.sin(F.conv2d(*a, padding=1)).sum())(arrays), None

    arrays = np.ones((2, 3, 5, 7), np.float32), np.ones((4, 3, 3, 3), np.float32)
    with kernels.use_conv_algorithm("xla"):
        text = jax.jit(lambda a: jax.lax.scan(turn, a, length=2)).lower(arrays).as_text()
    layouts = re.findall(r"dim_numbers = (\S.*?\]->\[.*?\])", text)
    assert layouts == ["[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"] * 3
