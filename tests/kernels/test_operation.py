"""A small `Operation` under every transform, beside its own JAX version."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pytreenet.kernels.llvm import functions
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.operation import Operation

pytestmark = pytest.mark.usefixtures("compiled")


def gate(p, x, gain):
    y, squashed = p.output(x.shape), p.output(x.shape)
    with p.tasks(1, cycles=0):
        for at, count in p.blocks(x.size, p.width):
            squashed.store(at, value := functions.tanh(x.load(at, count)), count)
            y.store(at, value * gain.load(at, count), count)


def gate_gradient(p, gain, squashed, dy):
    dx, dgain = p.output(dy.shape, reuse=dy), p.output(dy.shape)
    with p.tasks(1, cycles=0):
        for at, count in p.blocks(dy.size, p.width):
            value, change = squashed.load(at, count), dy.load(at, count)
            dx.store(at, change * gain.load(at, count) * (1.0 - value * value), count)
            dgain.store(at, change * value, count)


@dataclass(frozen=True)
class Gate(Operation):
    def reference(self, x, gain, absent):
        return (jnp.tanh(x) * gain,)

    def saved(self, x, gain, absent):
        return (jnp.tanh(x),)

    def forward(self, target, inputs, save):
        return launch(gate, target, *inputs[:2])[: 1 + save]

    def backward(self, target, inputs, results, cotangents, wanted):
        return *launch(gate_gradient, target, inputs[1], results[1], cotangents[0]), None


def ours(x, gain):
    return Gate()(x, gain, None)[0]


def theirs(x, gain):
    return jnp.tanh(x) * gain


def gradient(f, argnums=(0, 1)):
    return jax.grad(lambda x, gain: jnp.sin(f(x, gain)).sum(), argnums)


def scanned(f):
    step = jax.checkpoint(lambda x, gain: (f(x, gain), None))
    return lambda x, gain: jax.lax.scan(step, x, jnp.stack([gain, 1 - gain]))[0]


def transposed_twice(f):
    def run(x, gain):
        pull_back = jax.vjp(f, x, gain)[1]
        return jax.linear_transpose(pull_back, x)((gain, x))

    return run


X, GAIN = np.random.default_rng(0).standard_normal((2, 4, 4, 5), "f")

# Each transform, and the number of kernels that its program calls.
TRANSFORMS = {
    "value": (lambda f: f, 1),
    "grad": (gradient, 2),
    "grad in one input": (lambda f: gradient(f, 1), 2),
    "vmap of grad": (lambda f: jax.vmap(gradient(f), (1, 0)), 2),
    "grad of vmap": (lambda f: gradient(lambda x, g: jax.vmap(f, (0, None))(x, g[0])), 2),
    "grad of jit": (lambda f: gradient(jax.vmap(jax.vmap(jax.jit(f)))), 2),
    "scan of checkpoint": (lambda f: gradient(scanned(f)), 3),
    "jvp": (lambda f: lambda x, g: jax.jvp(f, (x, g), (g, x)), None),
    "jacobian": (lambda f: lambda x, g: (jax.jacrev(f)(x, g), jax.jacfwd(f)(x, g)), None),
    "grad of grad": (lambda f: gradient(gradient(f, 0)), None),
    "grad of jvp": (lambda f: gradient(lambda x, g: jax.jvp(f, (x, g), (g, x))[1]), None),
    "hessian": (lambda f: jax.jacfwd(gradient(f, 0)), None),
    "transposed twice": (transposed_twice, None),
}


def kernel_calls(lowered):
    return lowered.as_text().count("custom_call @pytreenet_")


def assert_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, atol=2e-5)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_in_jax(name):
    transform, calls = TRANSFORMS[name]
    assert_close(jax.jit(transform(ours))(X, GAIN), jax.jit(transform(theirs))(X, GAIN))
    if calls:
        assert kernel_calls(jax.jit(transform(ours)).lower(X, GAIN)) == calls


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_exported_program_holds_no_kernel(platform):
    step = jax.jit(gradient(ours))
    step(X, GAIN)
    exported = jax.export.export(step, platforms=[platform])(X, GAIN)
    assert "pytreenet_" not in exported.mlir_module()
    if platform == "cpu":
        assert_close(exported.call(X, GAIN), gradient(theirs)(X, GAIN))


def test_an_export_may_be_vmapped_over_a_symbolic_size():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 5"), "f")
    exported = jax.export.export(jax.jit(jax.vmap(gradient(ours))))(shape, shape)
    assert_close(exported.call(X, GAIN), gradient(theirs)(X, GAIN))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_input_stays_sharded(kind):
    sharding = NamedSharding(jax.make_mesh((2,), ("data",), (kind,)), P("data"))
    step = jax.jit(gradient(ours), in_shardings=sharding)
    assert "all-gather" not in step.lower(X, GAIN).compile().as_text()
    assert_close(step(X, GAIN), gradient(theirs)(X, GAIN))


def test_each_device_runs_the_kernels_under_shard_map():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    spread = partial(jax.shard_map, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    step = jax.jit(gradient(spread(ours)))
    assert kernel_calls(step.lower(X, GAIN[:1])) == 2
    assert_close(step(X, GAIN[:1]), gradient(theirs)(X, GAIN[:1]))
