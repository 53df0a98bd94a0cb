"""The compiled bias and batch norm, alone and with an activation and a pool, against `lax`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from pytreenet import kernels, nn
from pytreenet.kernels.channelwise import add_bias
from pytreenet.nn import functional as F

pytestmark = pytest.mark.sampled

EPS = 1e-3


def spread(v, x):
    return v.reshape(1, -1, *[1] * (x.ndim - 2))


def normalised(x, weight, bias, mean, var):
    y = (x - spread(mean, x)) / jnp.sqrt(spread(var, x) + EPS)
    return y * spread(weight, x) + spread(bias, x)


def by_batch(x, weight, bias, *_):
    axes = (0, *range(2, x.ndim))
    return normalised(x, weight, bias, x.mean(axes), x.var(axes))


# For each first step: our function and its formula, of `(x, weight, bias, mean, var)`.
FIRST = {
    "bias": (lambda x, w, b, m, v: add_bias(x, b), lambda x, w, b, m, v: x + spread(b, x)),
    "batch": (lambda x, w, b, m, v: kernels.batch_norm(x, w, b, eps=EPS)[0], by_batch),
    "bare": (
        lambda x, *_: kernels.batch_norm(x, None, None, eps=EPS)[0],
        lambda x, w, *_: by_batch(x, jnp.ones_like(w), jnp.zeros_like(w)),
    ),
    "given": (
        lambda x, w, b, m, v: kernels.batch_norm_inference(x, m, v, w, b, eps=EPS),
        normalised,
    ),
}


def pools(window, stride, edge):
    def ours(x):
        rank = x.ndim - 2
        options = {"window": (window,) * rank, "stride": (stride,) * rank, "dilation": (1,) * rank}
        return kernels.max_pool(x, padding=((edge, edge),) * rank, **options)

    def theirs(x):
        rank = x.ndim - 2
        edges = ((0, 0), (0, 0), *((edge, edge),) * rank)
        windows, strides = (1, 1, *(window,) * rank), (1, 1, *(stride,) * rank)
        return lax.reduce_window(x, -np.inf, lax.max, windows, strides, edges)

    return ours, theirs


LATER = {
    "relu": (F.relu, jax.nn.relu),
    "silu": (F.silu, jax.nn.silu),
    "gelu": (F.gelu, partial(jax.nn.gelu, approximate=False)),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), jax.nn.gelu),
    "halve": pools(2, 2, 0),
    "overlap": pools(3, 2, 1),
    "same": pools(3, 1, 1),
}


def chains(steps):
    """Our function and the reference for steps such as "batch relu halve"."""
    first, *later = steps.split()

    def run(side, *arrays):
        y = FIRST[first][side](*arrays)
        for name in later:
            y = LATER[name][side](y)
        return y

    return partial(run, 0), partial(run, 1)


def inputs(shape):
    rng = np.random.default_rng(0)
    weight, bias, mean = rng.standard_normal((3, shape[1]), "f")
    x, var = rng.normal(1, 2, shape), rng.uniform(0.5, 2, shape[1])
    return x.astype("f"), weight, bias, mean, var.astype("f")


def with_gradients(f):
    def run(*arrays):
        y, pull_back = jax.vjp(f, *arrays)
        return y, pull_back(np.random.default_rng(1).standard_normal(y.shape, "f"))

    return run


def kernels_and_results(f, *arrays):
    """The names of the kernels that remain in the compiled program, and its results."""
    program = jax.jit(f).lower(*arrays).compile()
    names = re.findall(r'custom_call_target="pytreenet_(\w+)_[0-9a-f]+"', program.as_text())
    return sorted(names), program(*arrays)


def assert_close(actual, expected, tolerance=2e-5):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        scale = max(np.abs(np.nan_to_num(e, posinf=0, neginf=0)).max(), 1)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale)


CASES = [
    ("bias", (3, 20, 4, 6)),
    ("bias relu", (5, 1, 7)),
    ("bias relu halve", (2, 8, 7, 6)),
    ("bias overlap relu", (2, 19, 5, 1)),
    ("bias halve", (1, 3, 4, 2, 5)),
    ("batch", (37, 300)),
    ("batch relu", (7, 20, 31, 19)),  # several tasks, the last of them shorter
    ("batch relu halve", (3, 33, 38, 41)),
    ("batch relu overlap", (2, 17, 2, 9)),
    ("bare overlap", (3, 5, 11)),
    ("given", (1, 7, 1, 1)),
    ("given relu", (2, 24, 3, 5)),
    ("given relu overlap", (2, 16, 6, 5)),
    ("bias gelu", (3, 21, 4, 5)),
    ("bias gelu_tanh", (7, 9)),
    ("batch silu", (3, 19, 5, 4)),
    ("given gelu", (2, 5, 3, 7)),
]


@pytest.mark.parametrize(("steps", "shape"), CASES)
def test_a_chain_is_one_kernel_each_way_and_matches_lax(checked, steps, shape):
    (ours, theirs), arrays = chains(steps), inputs(shape)
    names, results = kernels_and_results(with_gradients(ours), *arrays)
    is_pooled = "halve" in steps or "overlap" in steps
    backward = "channelwise_pool_gradient" if is_pooled else "channelwise_gradient"
    statistics = ["moments"] if steps.startswith(("batch", "bare")) else []
    assert names == ["channelwise", backward, *statistics]
    assert_close(results, jax.jit(with_gradients(theirs))(*arrays))


@pytest.mark.parametrize("steps", ["bias gelu halve", "batch halve silu", "bias silu relu"])
def test_a_step_that_cannot_join_runs_after_the_kernel(checked, steps):
    """A SiLU or a GELU does not keep values in order, so it cannot change places with a pool."""
    arrays = inputs((2, 11, 6, 4))
    assert_close(*(jax.jit(with_gradients(f))(*arrays) for f in chains(steps)))


@pytest.mark.parametrize("steps", ["batch relu", "given relu overlap", "bias gelu"])
def test_a_chain_that_saves_nothing_matches_lax(checked, steps):
    (ours, theirs), arrays = chains(steps), inputs((2, 11, 6, 5))
    assert_close(jax.jit(ours)(*arrays), jax.jit(theirs)(*arrays))


@pytest.mark.parametrize("steps", ["bias relu", "batch relu", "given relu halve", "bias gelu"])
def test_nan_and_infinity_go_where_they_go_on_the_jax_back_end(checked, steps):
    ours, (x, *rest) = with_gradients(chains(steps)[0]), inputs((2, 5, 4, 6))
    x[0, 0, 1, 1], x[1, 1, 2, 3], x[1, 2, 0, 0] = np.nan, np.inf, -np.inf
    y, (dx, _, dbias, *_) = jax.jit(ours)(x, *rest)
    with kernels.use_backend("jax"):
        expected, (expected_dx, _, expected_dbias, *_) = jax.jit(ours)(x, *rest)
    assert np.isnan(y[0, 0]).any() and np.isfinite(y[:, 3:]).all()
    assert_close((y, dx, dbias), (expected, expected_dx, expected_dbias))


@pytest.mark.parametrize("first", [1e5, 0.0], ids=["typical", "an outlier"])
def test_statistics_are_accurate_far_from_zero_whatever_the_first_pixel(checked, first):
    x = inputs((64, 3, 32, 32))[0] + np.float32(1e5)
    x[0, :, 0, 0] = first
    y, mean, var = kernels.batch_norm(x, None, None, eps=EPS)
    exact = x.astype("d")
    centred = exact - exact.mean((0, 2, 3), keepdims=True)
    assert_close(y, centred / np.sqrt(exact.var((0, 2, 3), keepdims=True) + EPS), 1e-5)
    np.testing.assert_allclose(mean, exact.mean((0, 2, 3)), rtol=1e-6)
    np.testing.assert_allclose(var, exact.var((0, 2, 3)), rtol=1e-5)


def test_constant_data_gives_the_bias_and_no_variance(checked):
    bias = np.array([1, 0.25, -4], "f")
    y, _, var = kernels.batch_norm(jnp.full((1001, 3), 12345.678), None, bias, eps=EPS)
    np.testing.assert_array_equal(var, 0)
    np.testing.assert_array_equal(y, np.tile(bias, (1001, 1)))


@pytest.mark.parametrize("steps", ["batch relu", "given relu halve"])
def test_one_value_for_all_channels_is_broadcast_and_not_read_past_its_end(checked, steps):
    (ours, theirs), (x, *parameters) = chains(steps), inputs((2, 11, 6, 5))
    arrays = x, *(v[:1] for v in parameters)
    assert_close(*(jax.jit(with_gradients(f))(*arrays) for f in (ours, theirs)))


@pytest.mark.parametrize(
    "steps",
    ["bias relu", "bias gelu", "batch", "batch relu", "batch silu", "given relu", "batch same"],
)
def test_the_input_may_be_its_own_cotangent(compiled, steps):
    """A kernel overwrites one of these two arguments while it still reads the other."""

    def pulled_back(f, x, *parameters):
        x = jnp.moveaxis(jnp.sin(x), -1, 1)
        return jax.vjp(f, x, *parameters)[1](x)

    x, *parameters = inputs((4, 20, 16, 14))
    arrays = np.moveaxis(x, 1, -1), *parameters
    assert_close(*(jax.jit(partial(pulled_back, f))(*arrays) for f in chains(steps)))


def test_the_statistics_have_gradients(compiled):
    x = inputs((8, 5, 16, 16))[0]
    ours = with_gradients(lambda x: jnp.stack(kernels.batch_norm(x, None, None, eps=EPS)[1:]))
    theirs = with_gradients(lambda x: jnp.stack([x.mean((0, 2, 3)), x.var((0, 2, 3))]))
    names, (y, (dx,)) = kernels_and_results(ours, x)
    expected, (expected_dx,) = jax.jit(theirs)(x)
    assert names == ["moments"]
    assert_close((y, dx * x.size), (expected, expected_dx * x.size))


def gradient(f):
    return jax.grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), (0, 1, 2))


def members(f, axes):
    def run(*arrays):
        pairs = zip(arrays, axes, strict=True)
        return jax.vmap(f, axes)(*(v if a is None else jnp.stack([v, 2 * v], a) for v, a in pairs))

    return run


def scanned(f):
    def run(x, *rest):
        body = jax.checkpoint(lambda _, x: (None, f(x, *rest)))
        return lax.scan(body, None, jnp.stack([x, -x]))[1]

    return run


def on_two_devices(f):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=(P("data"), *[P()] * 4), out_specs=P("data"))


TRANSFORMS = {
    "vmap of grad": lambda f: members(gradient(f), (1, 0, 0, None, None)),
    "grad of vmap over weights": lambda f: gradient(members(f, (None, 0, None, None, None))),
    "scan of checkpoint": lambda f: gradient(scanned(f)),
    "shard_map": lambda f: gradient(on_two_devices(f)),
    "jvp": lambda f: lambda *arrays: jax.jvp(f, arrays, tuple(map(jnp.cos, arrays))),
    "grad of grad": lambda f: gradient(lambda *arrays: gradient(f)(*arrays)[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_fused_chain_works_under_a_transform(compiled, name):
    ours, theirs = map(TRANSFORMS[name], chains("batch relu halve"))
    arrays = inputs((4, 20, 16, 14))
    with jax.checking_leaks():
        names, results = kernels_and_results(ours, *arrays)
    assert "max_pool" not in names
    assert "channelwise" in names or name == "grad of grad"
    assert_close(results, jax.jit(theirs)(*arrays), 1e-4)


def test_a_result_that_is_also_read_elsewhere_keeps_its_value_and_gradient(compiled):
    def both(side, *arrays):
        z = FIRST["batch"][side](*arrays)
        return z * LATER["relu"][side](z)

    arrays = inputs((4, 20, 16, 14))
    assert_close(*(jax.jit(with_gradients(partial(both, side)))(*arrays) for side in (0, 1)))


def test_a_training_step_of_layers_is_fused_and_finds_each_statistic_once(compiled):
    first = nn.Conv2d(2, 8, 1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 20, 1, bias=False), nn.BatchNorm2d(20), nn.ReLU(), nn.MaxPool2d(2)
    model, x = nn.Sequential(*first, *second).init(0), inputs((4, 2, 32, 28))[0]

    @partial(jax.grad, has_aux=True)
    def step(model, x):
        model, y = model.step(x)
        return jnp.sin(y).mean(), model

    names, results = kernels_and_results(step, model, x)
    ours = [name for name in names if re.search("channelwise|moments|pool", name)]
    assert ours == [*["channelwise"] * 2, *["channelwise_pool_gradient"] * 2, "moments"]
    with kernels.use_backend("jax"):
        assert_close(results, jax.jit(step)(model, x))


def test_an_empty_batch_has_an_empty_result_and_no_gradient(checked):
    y, (_, _, dbias, *_) = jax.jit(with_gradients(chains("bias relu halve")[0]))(
        *inputs((0, 3, 4, 6))
    )
    assert y.shape == (0, 3, 2, 3)
    np.testing.assert_array_equal(dbias, 0)


def test_the_gradient_of_a_bias_stays_accurate_over_millions_of_pixels(compiled):
    pixels = 2_000_003  # a prime, so that no two pixels share a vector
    x = jnp.zeros((1, 1, pixels))
    gradient = jax.jit(lambda b: jax.vjp(lambda b: add_bias(x, b), b)[1](x + 0.1)[0])
    assert "@pytreenet_channelwise_gradient" in gradient.lower(jnp.zeros(1)).as_text()
    np.testing.assert_allclose(gradient(jnp.zeros(1)), 0.1 * pixels, rtol=3e-5)
