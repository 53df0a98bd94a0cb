"""A parametrised layer is a value like any other: it draws, trains, stacks, saves and loads."""

import copy
import pickle
from typing import ClassVar

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from pytreenet.nn import init, utils

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
W = np.random.default_rng(1).normal(size=(3, 4)).astype("float32")
LINEAR = nn.Linear(4, 3).replace(weight=W, bias=np.arange(3.0))
NORMS = [utils.weight_norm, utils.spectral_norm]

drawn = jax.jit(lambda model, *inputs: model.init(0, *inputs))
step = jax.jit(lambda model, x: model.step(x, rng=0))


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


class Own(ptn.Module):
    """Has a Keras-style `call`, a weight with its inputs first, and reads that weight twice."""

    __weight_axes__: ClassVar = {"w": (0, 1)}

    def build(self, x):
        self.w = ptn.Parameter(shape=(x.shape[-1], 3), init=jax.nn.initializers.normal(1.0))

    def call(self, x):
        return x @ self.w, x @ self.w


class LowRank(ptn.Module):
    def __init__(self):
        self.down = ptn.Parameter(shape=(1, 4), init=init.ones())
        self.up = ptn.Parameter(shape=(3, 1), init=init.constant(2))

    def forward(self, weight):
        return weight + self.up @ self.down


class Exp(ptn.Module):
    offset: jax.Array

    def forward(self, x):
        return jnp.exp(x) + self.offset

    def right_inverse(self, weight):
        return jnp.log(weight - self.offset)


def test_weight_norm_keeps_the_weight_and_splits_it_by_the_formula():
    layer = utils.weight_norm(LINEAR)
    assert isinstance(layer, nn.Linear) and (layer.in_features, layer.out_features) == (4, 3)
    close(layer.parametrizations.weight.original0, np.linalg.norm(W, axis=1, keepdims=True))
    close(layer(X), X @ W.T + np.arange(3))
    unit = layer.with_arrays({"parametrizations.weight.original0": np.ones((3, 1), "float32")})
    close(unit.weight, W / np.linalg.norm(W, axis=1, keepdims=True))
    assert type(LINEAR) is nn.Linear and list(LINEAR.state_dict()) == ["weight", "bias"]


def test_an_undrawn_layer_starts_as_a_drawn_one_would():
    he = jax.nn.initializers.he_normal()  # This needs the layer's axes to find the fan-in.
    layer = utils.weight_norm(nn.Linear(200, 10, weight_init=he))
    assert (layer.in_features, layer.weight.shape) == (200, (10, 200))
    with pytest.raises(RuntimeError, match="has not been drawn"):
        layer(np.ones(200))
    arrays = drawn(layer).parametrizations.weight
    close(arrays.original0[:, 0], np.linalg.norm(arrays.original1, axis=1))
    assert abs(arrays.original1.std() - 0.1) < 0.01
    spectral = drawn(utils.spectral_norm(nn.Conv1d(2, 3, 2)))
    close(np.linalg.norm(spectral.weight.reshape(3, 4), 2), 1, 1e-3)


def test_lazy_layers_are_parametrised_when_they_are_built(tmp_path):
    def net():
        return nn.Sequential(
            utils.spectral_norm(nn.Dense(5, "relu")), utils.weight_norm(Own(), "w")
        )

    model = drawn(net(), X).eval()
    arrays = model[1].parametrizations.w
    close(arrays.original0[:, 0], np.linalg.norm(arrays.original1, axis=1))
    close(np.linalg.norm(model[0].weight, 2), 1, 1e-2)
    hidden = np.maximum(X @ model[0].weight.T + model[0].bias[None], 0)
    close(step(model, X)[1][0], hidden @ arrays.original1)
    ptn.save(tmp_path / "net.safetensors", model)
    assert ptn.tree_equal(ptn.load(tmp_path / "net.safetensors", net().eval()), model)
    assert ptn.weight_axes(model)["1.parametrizations.w.original1"].outputs == (-1,)
    assert ptn.weight_axes(model)["1.parametrizations.w.original0"] is None
    with pytest.raises(ValueError, match="build did not assign 'v'"):
        utils.weight_norm(Own(), "v").init(0, X)


def test_spectral_norm_iterates_once_in_a_training_step_and_never_otherwise():
    layer = utils.spectral_norm(LINEAR)
    close(layer.weight, W / np.linalg.norm(W, 2), 1e-3)
    v = np.float32([1, 0, 0, 0])
    layer = layer.with_arrays({"parametrizations.weight.0._v": v})
    u = W @ v / np.linalg.norm(W @ v)
    v = W.T @ u / np.linalg.norm(W.T @ u)
    stepped, y = step(layer, X)
    close(stepped.parametrizations.weight[0]._v, v)
    close(y, X @ W.T / (u @ W @ v) + np.arange(3))
    assert ptn.tree_equal(step(layer.eval(), X)[0], layer.eval())
    with pytest.raises(RuntimeError, match=r"singular vectors outside a stateful call"):
        layer(X)


def test_a_parent_that_reads_the_weight_itself_also_updates_the_vectors():
    class Parent(ptn.Module):
        fc: ptn.Module

        def forward(self, x):
            return x @ self.fc.weight.T

    layer = utils.spectral_norm(LINEAR).with_arrays({"parametrizations.weight.0._v": np.ones(4)})
    assert ptn.tree_equal(step(Parent(layer), X)[0].fc, step(layer, X)[0])


@pytest.mark.long
@pytest.mark.exhaustive
def test_a_weight_is_computed_once_in_a_call():
    layer = utils.parametrize(Own(), "w", nn.Dropout(0.5))
    first, second = step(drawn(layer, X), X)[1]
    assert np.array_equal(first, second)
    assert not np.allclose(first, step(drawn(layer, X).eval(), X)[1][0])


def test_modules_chain_and_may_have_parameters_of_their_own():
    layer = utils.parametrize(LINEAR.requires_grad_(False), "weight", LowRank())
    layer = drawn(utils.spectral_norm(utils.parametrize(layer, "bias", Exp(-1.0))))
    close(layer.weight, (W + 2) / np.linalg.norm(W + 2, 2), 1e-3)
    close(layer.parametrizations.bias.original, np.log([1, 2, 3]))
    trained = {name.removeprefix("parametrizations.") for name in layer.trainable_parameters()}
    assert trained == {"weight.0.down", "weight.0.up", "bias.0.offset"}
    undrawn = nn.Linear(4, 3, bias_init=init.ones())
    close(drawn(utils.parametrize(undrawn, "bias", Exp(-1.0))).bias, np.ones(3))


def test_removing_gives_the_plain_layer_back():
    frozen = LINEAR.requires_grad_(False, at="weight").eval()
    layer = utils.spectral_norm(utils.weight_norm(frozen, "bias"))
    assert not any(module.training for module in layer.modules())
    half = utils.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert np.array_equal(half.weight, W) and list(half.parametrizations) == ["bias"]
    plain = utils.remove_parametrizations(nn.Sequential(layer))[0]
    assert jax.tree.structure(plain) == jax.tree.structure(frozen)
    close(plain(X), layer(X))


@pytest.mark.long
@pytest.mark.exhaustive
def test_assigning_a_weight_starts_the_parametrization_again():
    close(utils.weight_norm(LINEAR).replace(weight=2 * W).weight, 2 * W)

    def reset(module):
        if isinstance(module, nn.Linear):
            module.weight = ptn.Parameter(shape=(3, 4), init=init.constant(0.5))

    layer = drawn(nn.Sequential(utils.weight_norm(LINEAR)).apply(reset))[0]
    close(layer.parametrizations.weight.original0, np.ones((3, 1)))


@pytest.mark.sampled
@pytest.mark.parametrize("norm", NORMS)
def test_pickles_and_copies_keep_the_class(norm):
    undrawn = norm(nn.Linear(4, 3))
    layer = drawn(undrawn)
    for other in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert ptn.tree_equal(other, layer)
    assert pickle.loads(pickle.dumps(type(layer))) is type(layer)
    assert ptn.tree_equal(undrawn, norm(nn.Linear(4, 3)))
    assert ptn.tree_equal(drawn(pickle.loads(pickle.dumps(undrawn))), layer)


def block():
    return nn.Sequential(utils.spectral_norm(nn.Linear(4, 4)), utils.weight_norm(nn.Linear(4, 4)))


def test_a_scan_computes_what_its_blocks_do(tmp_path):
    scan = drawn(nn.Scan(block(), 2))
    stepped, y = step(scan, X)
    listed, expected = step(nn.Sequential(*scan), X)
    close(y, expected)
    for name, array in listed.state_dict().items():
        close(stepped.state_dict()[name], array)
    weights = scan.block[1].weight
    close(weights[1], scan[1][1].weight)
    assert not np.allclose(weights[0], weights[1])
    ptn.save(tmp_path / "scan.safetensors", stepped)
    assert ptn.tree_equal(ptn.load(tmp_path / "scan.safetensors", nn.Scan(block(), 2)), stepped)
    with pytest.raises(ValueError, match="is a stack"):
        _ = utils.remove_parametrizations(scan)


def test_an_ensemble_trains_and_its_weights_stay_normalised():
    model = drawn(nn.Ensemble(block(), 2))
    trainer = ptn.Trainer(model, optax.sgd(0.1), loss=F.mse_loss)
    trainer, history = trainer.fit((X, X), epochs=10, batch_size=8, progress=False)
    assert (np.array(history["loss"][-1]) < np.array(history["loss"][0])).all()
    trainer = pickle.loads(cloudpickle.dumps(trainer))
    close(np.linalg.norm(trainer.model.members[0].weight, 2, (1, 2)), [1, 1], 2e-2)


@pytest.mark.long
@pytest.mark.exhaustive
def test_inspect_and_summary_show_the_computed_weight():
    model = nn.Sequential(utils.weight_norm(LINEAR))
    blob = ptn.inspect(model, X, loss=jnp.sum).blobs["0.parametrizations.weight"]
    close(blob.data, W)
    close(blob.diff, np.tile(X.sum(0), (3, 1)))
    assert ptn.summary(block(), X).parameters == 20 + 24


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.parametrize("norm", [*NORMS, utils.orthogonal])
def test_a_weight_may_be_sharded_or_narrow(norm):
    layer = norm(nn.Linear(4, 4).replace(weight=X[:4], bias=X[4]))
    expected = step(layer, X)[1]
    narrow = step(layer.bfloat16(), X.astype(jnp.bfloat16))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow)} == {"bfloat16"}
    close(narrow[1].astype("float32"), expected, 0.1)
    mesh = jax.make_mesh(
        (2,), ("model",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2]
    )
    with jax.set_mesh(mesh):
        sharded = jax.tree.map(lambda array: jax.device_put(array, jax.P("model")), layer)
        close(step(sharded, X)[1], expected)


@pytest.mark.long
@pytest.mark.exhaustive
def test_an_undrawn_weight_is_drawn_onto_its_sharding():
    mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P("model"))
    layer = utils.weight_norm(nn.Linear(4, 4, bias=False, device=sharding)).init(0)
    direction = layer.parametrizations.weight.original1
    assert direction.sharding.is_equivalent_to(sharding, 2)
    close(layer.weight, direction)


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["householder", "matrix_exp", "cayley"])
def test_orthogonal_starts_at_an_orthogonal_weight_and_stays_orthogonal(method):
    q = np.linalg.qr(W.T)[0].T
    layer = utils.orthogonal(LINEAR.replace(weight=q), orthogonal_map=method)
    close(layer.weight, q)
    moved = layer.with_arrays({"parametrizations.weight.original": W}).weight
    close(moved @ moved.T, np.eye(3))
    assert not np.allclose(moved, q, atol=0.1)


def test_mistakes_are_explained():
    class Twice(ptn.Module):
        def __init__(self):
            self.a, self.b = W, W
            self.tie("b", "a")

    normed = utils.weight_norm(LINEAR)
    for mistake, message in [
        (lambda: utils.weight_norm(LINEAR, "weigth"), "Did you mean 'weight'"),
        (lambda: utils.weight_norm(nn.BatchNorm1d(2), "running_var"), "is a buffer"),
        (lambda: utils.weight_norm(nn.Sequential(LINEAR), "0.weight"), "Pass the submodule '0'"),
        (lambda: utils.weight_norm(W), "Expected a layer"),
        (lambda: utils.weight_norm(LINEAR, dim=2), "dim=2 is not an axis"),
        (lambda: utils.weight_norm(normed), "must come first"),
        (lambda: utils.weight_norm(ptn.stack([LINEAR] * 2)), "is a stack"),
        (lambda: utils.weight_norm(Twice(), "a"), "b is tied to 'a'"),
        (lambda: utils.orthogonal(LINEAR, "bias"), "needs a real matrix"),
        (lambda: utils.parametrize(LINEAR, "weight", jnp.exp), "must be a module"),
        (lambda: utils.parametrize(LINEAR, "weight", nn.Flatten(0))(X), r"gave float32\[12\]"),
        (lambda: utils.remove_parametrizations(normed, "bias"), "no computed parameter 'bias'"),
        (lambda: utils.remove_parametrizations(normed, "weight", False), "several arrays"),
        (lambda: utils.remove_weight_norm, "Use layer = nn.utils.remove_parametrizations"),
    ]:
        with pytest.raises((TypeError, ValueError, AttributeError), match=message):
            mistake()
    with pytest.warns(ptn.DiscardedResultWarning, match="layer = nn.utils.spectral_norm"):
        utils.spectral_norm(LINEAR)
