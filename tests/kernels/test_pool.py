"""Pools against loops over their windows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import kernels
from pytreenet.kernels import pool_slices
from pytreenet.kernels.geometry import Geometry

pytestmark = pytest.mark.sampled

# size, window, stride, padding, dilation
CASES = [
    ((8, 6), (2, 2), (2, 2), ((0, 0), (0, 0)), (1, 1)),
    ((9, 7), (2, 3), (2, 3), ((0, 0), (0, 2)), (1, 1)),
    ((9, 8), (3, 3), (2, 2), ((1, 1), (1, 1)), (1, 1)),
    ((7, 9), (3, 2), (1, 4), ((1, 2), (0, 1)), (2, 1)),
    ((10, 7), (2, 2), (3, 2), ((1, 0), (1, 1)), (1, 1)),
    ((11,), (3,), (2,), ((1, 0),), (3,)),
    ((4, 5, 6), (2, 3, 2), (2, 1, 3), ((1, 0), (1, 1), (0, 0)), (1, 1, 1)),
    ((12, 11), (7, 5), (2, 1), ((3, 3), (2, 2)), (1, 2)),
    ((90, 3), (30, 2), (7, 1), ((9, 14), (0, 0)), (2, 1)),
]


def windows(size, window, stride, padding, dilation):
    """The output's shape, and for each window the flat places of its real elements, in order."""
    places = np.pad(np.arange(np.prod(size)).reshape(size), padding, constant_values=-1)
    span = [d * (k - 1) + 1 for k, d in zip(window, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(places, span)
    view = view[tuple(slice(None, None, step) for step in (*stride, *dilation))]
    return view.shape[: len(size)], [row[row >= 0] for row in view.reshape(-1, np.prod(window))]


def by_loops(kind, x, case):
    """The pool at x as a matrix of zeros and ones for each image, and the output's shape."""
    out, rows = windows(*case)
    flat = x.reshape(-1, np.prod(case[0]))
    matrix = np.zeros((len(flat), len(rows), flat.shape[1]), "f")
    for image, values in enumerate(flat):
        for i, row in enumerate(rows):
            matrix[image, i, row[values[row].argmax()] if kind == "max" else row] = 1
    return matrix, (*x.shape[:2], *out)


def pool(kind, case):
    options = dict(zip(("window", "stride", "padding"), case[1:4], strict=True))
    if kind == "max":
        return partial(kernels.max_pool, dilation=case[4], **options)
    return partial(kernels.sum_pool, **options)


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize("case", CASES)
def test_value_tangent_and_gradient_match_loops_with_ties_to_the_first(kind, case):
    case = case if kind == "max" else (*case[:4], (1,) * len(case[0]))
    rng = np.random.default_rng(0)
    x, t = rng.integers(-4, 0, (2, 2, 3, *case[0])).astype("f")
    matrix, shape = by_loops(kind, x, case)
    g, f = rng.integers(1, 9, shape).astype("f"), pool(kind, case)
    y, (primal, tangent), (gradient,) = jax.jit(
        lambda x, t, g: (f(x), jax.jvp(f, (x,), (t,)), jax.vjp(f, x)[1](g))
    )(x, t, g)
    for actual, v in (y, x), (primal, x), (tangent, t):
        np.testing.assert_array_equal(actual, (matrix @ v.reshape(6, -1, 1)).reshape(shape))
    np.testing.assert_array_equal(gradient, (g.reshape(6, 1, -1) @ matrix).reshape(x.shape))


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize(("case", "channels"), [(CASES[2], 2), (CASES[1], 2), (CASES[1], 33)])
def test_second_derivatives_under_vmap_match_loops(kind, case, channels):
    xs = np.random.default_rng(0).standard_normal((2, 1, channels, *case[0]), "f")
    gradient = jax.grad(lambda x: (pool(kind, case)(x) ** 2).sum() / 2)
    actual = jax.jit(jax.vmap(jax.grad(lambda x: (gradient(x) ** 2).sum() / 2)))(xs)
    for x, found in zip(xs, actual, strict=True):
        matrix = by_loops(kind, x, case)[0]
        hessian = matrix.swapaxes(1, 2) @ matrix
        expected = hessian @ hessian @ x.reshape(channels, -1, 1)
        np.testing.assert_allclose(found.ravel(), expected.ravel(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("k", [3, 31])
def test_a_nan_wins_and_padding_never_does(k):
    f = pool("max", (None, (k,), (k,), ((1, 0),), (1,)))
    x = jnp.full((1, 1, 2 * k - 1), -jnp.inf).at[0, 0, k].set(jnp.nan).at[0, 0, k + 1].set(5)
    y, pullback = jax.vjp(f, x)
    np.testing.assert_array_equal(y.ravel(), [-np.inf, np.nan])
    assert np.flatnonzero(pullback(jnp.ones_like(y))[0]).tolist() == [0, k]


def test_every_window_has_a_winner_however_xla_rounds_the_input(jax_backend):
    """Without optimisation, XLA rounds this norm differently in each loop that reads it."""
    rng = np.random.default_rng(0)
    x, (gain, shift) = rng.standard_normal((7, 33, 133), "f"), rng.standard_normal((2, 33), "f")
    f = pool("max", (None, (2,), (1,), ((1, 0),), (1,)))

    def loss(x, gain, shift):
        y, _, _ = kernels.batch_norm(x, gain, shift, eps=1e-3)
        return f(y).sum()

    lowered = jax.jit(jax.grad(loss, 2)).lower(x, gain, shift)
    program = lowered.compile({"xla_backend_optimization_level": 0})
    np.testing.assert_array_equal(program(x, gain, shift), 7 * 133)


def test_integers_can_be_pooled():
    x, case = -jnp.arange(1, 6).reshape(1, 1, 5), (None, (2,), (2,), ((1, 0),), (1,))
    assert pool("max", case)(x).ravel().tolist() == [-1, -2, -4]
    assert pool("sum", case)(x).ravel().tolist() == [-1, -5, -9]


def test_bfloat16_sums_accumulate_in_float32():
    x = jnp.array([[[256] + [1] * 8]], jnp.bfloat16)
    y = kernels.sum_pool(x, window=(9,), stride=(1,), padding=((0, 0),))
    assert y.dtype == jnp.bfloat16
    assert y.item() == 264


@pytest.mark.parametrize("side", [32, 224, 1000])
def test_the_sum_of_a_large_window_of_equal_values_is_accurate(backend, side):
    x, window = np.full((1, 8, side, side), 0.7, "f"), (side, side)
    y = kernels.sum_pool(x, window=window, stride=window, padding=((0, 0), (0, 0)))
    np.testing.assert_allclose(y, 0.7 * side**2, rtol=3e-5)


def value_and_gradient(f):
    def run(x, g):
        y, pull_back = jax.vjp(f, x)
        return y, pull_back(g)[0]

    return jax.jit(run)


def assert_kernels_match_loops(kind, case, batch, channels):
    case = case if kind == "max" else (*case[:4], (1,) * len(case[0]))
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 0, (batch, channels, *case[0])).astype("f")
    matrix, shape = by_loops(kind, x, case)
    g, images = rng.integers(1, 9, shape).astype("f"), batch * channels
    program = value_and_gradient(pool(kind, case)).lower(x, g).compile()
    assert "pytreenet_pool_gradient" in program.as_text()
    y, gradient = program(x, g)
    np.testing.assert_array_equal(y, (matrix @ x.reshape(images, -1, 1)).reshape(shape))
    np.testing.assert_array_equal(gradient, (g.reshape(images, 1, -1) @ matrix).reshape(x.shape))


COMPILED_CASES = [
    *CASES,
    ((1, 1), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1)),  # a window larger than the image
    ((17, 19), (16, 17), (16, 17), ((0, 0), (0, 0)), (1, 1)),  # more taps than a byte counts
    ((700,), (2,), (2,), ((0, 0),), (1,)),  # several tasks in one line
]


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize("number", range(len(COMPILED_CASES)))
def test_the_compiled_kernels_match_loops(checked, kind, number):
    channels = (2, 19, 8, 35)[number % 4]
    assert_kernels_match_loops(kind, COMPILED_CASES[number], 1 + number % 2, channels)


@pytest.mark.parametrize("kind", ["max", "sum"])
def test_the_compiled_kernels_match_loops_as_users_get_them(compiled, kind):
    assert_kernels_match_loops(kind, CASES[2], 7, 20)


def test_in_the_compiled_kernel_a_nan_wins_and_padding_never_does(checked):
    f = pool("max", (None, (3,), (3,), ((1, 0),), (1,)))
    x = np.array([[[-np.inf, -np.inf, 1, np.nan, np.inf], [2, np.inf, np.nan, 5, np.nan]]], "f")
    y, gradient = value_and_gradient(f)(x, np.ones((1, 2, 2), "f"))
    np.testing.assert_array_equal(y[0], [[-np.inf, np.nan], [np.inf, np.nan]])
    assert gradient[0].tolist() == [[1, 0, 0, 1, 0], [0, 1, 1, 0, 0]]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize("case", [CASES[2], CASES[6]])
def test_an_accelerator_gets_xlas_own_pool_and_gradient(platform, kind, case):
    x = jnp.zeros((8, 32, *case[0]))
    traced = value_and_gradient(pool(kind, case)).trace(x, jnp.zeros((8, 32, *windows(*case)[0])))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.reduce_window" in text
    assert ("stablehlo.select_and_scatter" in text) == (kind == "max")
    assert "pytreenet_" not in text
    assert text.count("stablehlo.slice") <= 1  # JAX crops the padding off the gradient


@pytest.mark.parametrize("case", [CASES[1], CASES[2], CASES[6]])
def test_the_accelerators_max_pool_matches_loops_with_ties_to_the_first(case):
    x = np.random.default_rng(0).integers(-4, 0, (2, 3, *case[0])).astype("f")
    matrix, shape = by_loops("max", x, case)

    def native(x):
        y = pool_slices.reduce_window(jax.lax.max, -np.inf, jnp.moveaxis(x, 1, -1), Geometry(*case))
        return jnp.moveaxis(y, -1, 1)

    y, gradient = value_and_gradient(native)(x, np.ones(shape, "f"))
    np.testing.assert_array_equal(y, (matrix @ x.reshape(6, -1, 1)).reshape(shape))
    np.testing.assert_array_equal(gradient, matrix.sum(1).reshape(x.shape))
