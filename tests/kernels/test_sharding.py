"""Sharded inputs give what one device gives, under every kind of mesh axis."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pytreenet import kernels

pytestmark = [pytest.mark.sampled, pytest.mark.usefixtures("backend")]

ALGORITHMS = ("xla", "patches", "taps", "winograd")
EDGES = ((1, 1), (0, 1))
rng = np.random.default_rng(0)
X = rng.standard_normal((4, 2, 6, 5), "f")
PARAMS = tuple(rng.standard_normal(s, "f") for s in ((4, 2, 3, 2), (4,), (3, 4)))


def loss(params, x, axis_name=None):
    w, b, head = params
    x = jnp.tanh(kernels.conv(x, w, b, stride=(1, 1), padding=EDGES, dilation=(1, 1), groups=1) / 4)
    x = kernels.batch_norm(x, b, b, eps=1e-5, axis_name=axis_name)[0]
    x = kernels.max_pool(x, window=(2, 2), stride=(2, 2), padding=EDGES, dilation=(1, 1))
    x = kernels.sum_pool(x, window=(2, 2), stride=(1, 1), padding=EDGES)
    return jnp.sin(kernels.dense(x.mean((2, 3)), head)).sum()


step = jax.jit(jax.value_and_grad(loss, (0, 1)))


def mesh_of(kind):
    return jax.make_mesh((2,), ("data",), (kind,))


def assert_as_on_one_device(actual, f=step, args=(PARAMS, X)):
    with kernels.use_backend("jax"), kernels.use_conv_algorithm("xla"):
        expected = f(*args)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=0, atol=1e-4 * abs(e).max())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_batch_stays_sharded(kind, algorithm):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh), kernels.use_conv_algorithm(algorithm):
        args = jax.device_put(PARAMS, P()), jax.device_put(X, P("data"))
        compiled = step.lower(*args).compile()
        actual = compiled(*args)
    assert "all-gather" not in compiled.as_text()
    assert actual[1][1].sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 4)
    assert_as_on_one_device(actual)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_batch_stays_sharded_when_folded(kind):
    conv = partial(kernels.conv, stride=(2, 2), padding=EDGES, dilation=(1, 1), groups=1)
    f = jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(conv(x, w)).sum(), (0, 1)))
    with jax.set_mesh(mesh_of(kind)), kernels.use_conv_algorithm("folded"):
        args = jax.device_put(X, P("data")), jax.device_put(PARAMS[0], P())
        compiled = f.lower(*args).compile()
        actual = compiled(*args)
    assert "all-gather" not in compiled.as_text()
    assert_as_on_one_device(actual, f, (X, PARAMS[0]))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_batch_needs_no_mesh_context(kind):
    x = jax.device_put(X, NamedSharding(mesh_of(kind), P("data")))
    assert_as_on_one_device(step(PARAMS, x))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_weights_may_be_sharded(kind):
    with jax.set_mesh(mesh_of(kind)):
        w, x = jax.device_put((PARAMS[0], X), P("data"))
        actual = step((w, *PARAMS[1:]), x)
    assert_as_on_one_device(actual)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=["members", "examples"])
def test_a_vmapped_axis_may_be_sharded(kind, axes):
    each = jax.jit(jax.vmap(jax.value_and_grad(loss), axes))
    args = [
        v if axis is None else jax.tree.map(lambda a: np.stack([a, 1 - a]), v)
        for v, axis in zip((PARAMS, X), axes, strict=True)
    ]
    with jax.set_mesh(mesh_of(kind)):
        specs = [P() if axis is None else P("data") for axis in axes]
        actual = each(*map(jax.device_put, args, specs))
    assert_as_on_one_device(actual, each, args)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_shard_map_sums_the_gradient_of_replicated_weights(backend, algorithm):
    @partial(jax.shard_map, in_specs=(P(), P("data")), out_specs=P())
    def total(params, x):
        return jax.lax.psum(loss(params, x, "data"), "data")

    with jax.set_mesh(mesh_of(AxisType.Explicit)), kernels.use_conv_algorithm(algorithm):
        args = PARAMS, jax.device_put(X, P("data"))
        lowered = jax.jit(jax.value_and_grad(total, (0, 1))).lower(*args)
        actual = lowered.compile()(*args)
    if algorithm != "xla":
        assert ("@pytreenet_" in lowered.as_text()) == (backend == "llvm")
    assert_as_on_one_device(actual)


@pytest.mark.parametrize(
    ("x_spec", "w_spec"),
    [(P(), P("data")), (P(None, "data"), P(None, "data")), (P("data"), P("data"))],
    ids=["outputs", "inputs", "batch and outputs"],
)
def test_a_dense_product_may_be_split_along_any_explicit_axis(x_spec, w_spec):
    f = jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(kernels.dense(x, w)).sum(), (0, 1)))
    args = X[:, 0, :, 0], X[0, :, :, 1]
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        actual = f(*map(jax.device_put, args, (x_spec, w_spec)))
    assert_as_on_one_device(actual, f, args)
