"""A network of fused convolutions, norms and pools, used in many ways, on both back ends."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import pytreenet as ptn
from pytreenet import kernels, nn

pytestmark = [pytest.mark.sampled, pytest.mark.usefixtures("compiled")]

# Each layer's input is large enough to be given to a kernel.
X = np.random.default_rng(0).standard_normal((4, 3, 28, 24), "f")


@functools.cache
def network():
    layers = {
        "stem": nn.Conv2d(3, 12, 3, padding=1),
        "gate": nn.ReLU(),
        "pool": nn.MaxPool2d(3, 2, 1),
        "conv": nn.Conv2d(12, 20, 3, padding=1, bias=False),
        "batch": nn.BatchNorm2d(20),
        "relu": nn.ReLU(),
        "group": nn.GroupNorm(4, 20),
        "silu": nn.SiLU(),
        "mean": nn.AvgPool2d(2),
    }
    model, rng = nn.Sequential(layers).init(0), np.random.default_rng(1)
    names = [f"{layer}.{array}" for layer in ("batch", "group") for array in ("weight", "bias")]
    return model.with_arrays({name: rng.standard_normal(20, "f") for name in names})


@pytest.fixture(autouse=True)
def network_made_outside_any_trace():
    network()


def score(y):
    return jnp.sin(3 * y.astype("float32")).sum()


def step(model, x):
    """The output, the next model and the gradients."""

    def loss(model, x):
        model, y = model.step(x)
        return score(y), (y, model)

    gradients, results = jax.grad(loss, (0, 1), has_aux=True)(model, x)
    return results, gradients


def assert_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_allclose(a, e, rtol=0, atol=1e-4 * np.abs(e).max(initial=1))


def assert_same_on_both(function, *arguments):
    """Gives the result of the compiled back end."""
    actual = function(*arguments)
    with kernels.use_backend("jax"):
        assert_close(actual, function(*arguments))
    return actual


def test_the_network_is_fused_in_training_and_gives_what_jax_gives():
    text = jax.jit(step).lower(network(), X).compile().as_text()
    names = re.findall(r'custom_call_target="pytreenet_(\w+)_[0-9a-f]+"', text)
    assert {"channelwise_pool_gradient", "moments", "group_norm_grad", "sum_pool"} <= set(names)
    assert "max_pool" not in names
    assert_same_on_both(jax.jit(step), network(), X)


def test_an_eager_step_gives_what_a_jitted_one_gives():
    assert_close(step(network(), X), jax.jit(step)(network(), X))


def test_gradients_for_each_example_add_up_to_those_of_the_batch():
    model = network().eval()
    _, (each, _) = jax.jit(jax.vmap(step, (None, 0)))(model, X[:, None].repeat(4, 1))
    _, (total, _) = jax.jit(step)(model, X)
    assert_close(jax.tree.map(lambda gradient: gradient.sum(0) / 4, each), total)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_batch_stays_sharded(kind):
    sharding = NamedSharding(jax.make_mesh((2,), ("data",), (kind,)), jax.P("data"))
    arguments = network(), jax.device_put(X, sharding)
    program = jax.jit(step).lower(*arguments).compile()
    assert "all-gather" not in program.as_text()
    assert_close(program(*arguments), jax.jit(step)(network(), X))


def test_an_export_for_several_platforms_holds_no_kernel_and_runs():
    arrays_of_step = jax.jit(lambda x: jax.tree.leaves(step(network(), x)))
    expected = jax.tree.leaves(jax.jit(step)(network(), X))
    exported = jax.export.export(arrays_of_step, platforms=["cpu", "cuda", "tpu"])(X)
    assert "@pytreenet_" not in exported.mlir_module()
    assert_close(exported.call(X), expected)


def test_float64_is_left_to_jax():
    with jax.enable_x64():
        lowered = jax.jit(step).lower(network().double(), X.astype(float))
    assert "@pytreenet_" not in lowered.as_text()
    (y, _), (_, dx) = lowered.out_info
    assert y.dtype == dx.dtype == np.float64


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.long
def test_autocast_is_as_near_to_float32_as_on_the_jax_back_end(dtype):
    """A rounding can change a pool's winner, so the two need not agree with each other."""
    exact, actual = (jax.jit(step)(model, X) for model in (network(), network().autocast(dtype)))
    with kernels.use_backend("jax"):
        expected = jax.jit(step)(network().autocast(dtype), X)
    for truth, a, e in zip(*map(jax.tree.leaves, (exact, actual, expected)), strict=True):
        assert a.dtype == e.dtype
        ours, theirs = (np.linalg.norm(np.asarray(v, float) - np.asarray(truth)) for v in (a, e))
        assert ours <= 1.5 * theirs


def test_remat_changes_no_result():
    actual, expected = (jax.jit(step)(model, X) for model in (nn.Remat(network()), network()))
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, e)


def test_eval_shape_gives_the_types_of_a_real_step():
    types = jax.eval_shape(step, network(), X)
    results = jax.jit(step)(network(), X)
    for kind, array in zip(jax.tree.leaves(types), jax.tree.leaves(results), strict=True):
        assert (kind.shape, kind.dtype) == (array.shape, array.dtype)


def test_hooks_see_and_change_the_values_between_fused_layers():
    model = network().register_forward_hook(lambda _, args, y: 0.1 - y, at="stem")
    model = model.register_full_backward_pre_hook(lambda _, dy: (jnp.abs(dy[0]),), at="batch")
    model = model.register_full_backward_hook(lambda _, dx, dy: (dy[0],), at="silu")
    assert_same_on_both(jax.jit(step), model, X)


def test_inspect_has_the_value_and_gradient_between_fused_layers():
    @jax.jit
    def blobs(model, x):
        net = ptn.inspect(model, x, loss=score)
        return {name: (blob.data, blob.diff) for name, blob in net.blobs.items()}

    found = assert_same_on_both(blobs, network(), X)
    assert found["batch"][0].min() < 0 == found["relu"][0].min()
    assert found["stem"][1].any() and found["group"][1].any()


def test_an_edited_and_partly_frozen_model_gives_what_jax_gives():
    model = network().eval().set_submodule("gate", nn.Identity())
    model = model.set_submodule("group", nn.MaxPool2d(2)).requires_grad_(False, at="conv")
    assert_same_on_both(jax.jit(step), model, X)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_spoils_only_its_own_example_in_evaluation(value):
    x, model = X.copy(), network().eval()
    x[1, 2, 5, 7] = value
    (y, _), (_, dx) = jax.device_get(jax.jit(step)(model, x))
    (clean_y, _), (_, clean_dx) = jax.device_get(jax.jit(step)(model, X))
    assert np.isnan(y[1]).any()
    np.testing.assert_array_equal(y[[0, 2, 3]], clean_y[[0, 2, 3]])
    np.testing.assert_array_equal(dx[[0, 2, 3]], clean_dx[[0, 2, 3]])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_is_not_hidden_in_training(value):
    x = X.copy()
    x[1, 2, 5, 7] = value
    (y, model), _ = jax.jit(step)(network(), x)
    assert np.isnan(y).all() and np.isnan(model.batch.running_var).all()


def test_an_empty_batch_has_an_empty_output_and_gradients_of_zero():
    (y, _), gradients = jax.jit(step)(network().eval(), X[:0])
    assert y.shape == (0, 20, 7, 6)
    assert not any(gradient.any() for gradient in jax.tree.leaves(gradients))
