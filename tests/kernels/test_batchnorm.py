"""Batch normalisation against its formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import kernels

batch_norm = partial(kernels.batch_norm, eps=1e-3)
WEIGHT, BIAS = np.array([0.5, -2, 3], "f"), np.array([1, 0.25, -4], "f")


def normal(*shape):
    return np.random.default_rng(0).normal(1, 2, shape).astype("f")


def formula(x, weight, bias):
    axes, shape = (0, *range(2, x.ndim)), (1, -1, *[1] * (x.ndim - 2))
    mean, var = x.mean(axes), x.var(axes)
    y = (x - mean.reshape(shape)) / (var.reshape(shape) + 1e-3) ** 0.5
    return y * weight.reshape(shape) + bias.reshape(shape), mean, var


def assert_close(actual, expected, tolerance=1e-5):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, "d"), e, rtol=0, atol=tolerance * abs(e).max())


@pytest.mark.parametrize("shape", [(7, 3), (4, 3, 5), (2, 3, 5, 4), (2, 3, 2, 3, 4)])
def test_output_and_statistics_match_the_formula(shape):
    x = normal(*shape)
    assert_close(batch_norm(x, WEIGHT, BIAS), formula(x, WEIGHT, BIAS))


def test_weight_and_bias_are_each_optional():
    x = normal(4, 3, 5)
    assert_close(batch_norm(x, None, BIAS), formula(x, np.ones(3), BIAS))
    assert_close(batch_norm(x, WEIGHT, None), formula(x, WEIGHT, np.zeros(3)))


def test_first_and_second_derivatives_of_every_result_match_the_formula():
    def derivatives(f, *args):
        gradient = jax.grad(lambda args: sum(jnp.sin(v).sum() for v in f(*args)))
        return jax.jvp(gradient, (args,), (jax.tree.map(jnp.cos, args),))

    args = normal(4, 3, 5), WEIGHT, BIAS
    assert_close(*(jax.jit(partial(derivatives, f))(*args) for f in (batch_norm, formula)), 1e-4)


def test_a_mean_far_beyond_the_deviation_costs_no_accuracy():
    x = normal(64, 3, 16, 16) + np.float32(1e5)
    assert_close(batch_norm(x, WEIGHT, BIAS), formula(x.astype("d"), WEIGHT, BIAS))


def test_constant_data_gives_the_bias_and_no_negative_variance():
    y, _, var = batch_norm(jnp.full((1001, 3), 12345.678), WEIGHT, BIAS)
    assert (var >= 0).all()
    np.testing.assert_allclose(y, np.tile(BIAS, (1001, 1)), atol=1e-4)


def test_bfloat16_data_has_float32_statistics():
    x = jnp.asarray(normal(64, 3, 50), jnp.bfloat16)
    y, mean, var = batch_norm(x, WEIGHT, BIAS)
    assert (y.dtype, mean.dtype, var.dtype) == (jnp.bfloat16, jnp.float32, jnp.float32)
    expected = formula(np.asarray(x, "d"), WEIGHT, BIAS)
    assert_close((mean, var), expected[1:])
    assert_close(y, expected[0], 2**-8)


def test_statistics_and_gradients_span_a_named_axis():
    def split(x, weight, bias):
        each = partial(batch_norm, weight=weight, bias=bias, axis_name="part")
        y, mean, var = jax.vmap(each, out_axes=(0, None, None), axis_name="part")(
            x.reshape(2, 3, 3, 5)
        )
        return y.reshape(x.shape), mean, var

    def results(f):
        loss = jax.value_and_grad(lambda *args: sum(jnp.sin(v).sum() for v in f(*args)), (0, 1, 2))
        return jax.jit(loss)(normal(6, 3, 5), WEIGHT, BIAS)

    assert_close(results(split), results(formula), 1e-4)


def test_inference_uses_the_given_statistics():
    x, mean, var = normal(4, 3, 5), np.array([1, 2, 3], "f"), np.array([4, 9, 0.25], "f")
    expected = (x - mean[:, None]) / np.sqrt(var + 0.5)[:, None]
    assert_close(kernels.batch_norm_inference(x, mean, var, None, None, eps=0.5), expected)
    y = kernels.batch_norm_inference(x, mean, var, WEIGHT, BIAS, eps=0.5)
    assert_close(y, expected * WEIGHT[:, None] + BIAS[:, None])
