"""Pools against loops over their windows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import kernels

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


def test_integers_can_be_pooled():
    x, case = -jnp.arange(1, 6).reshape(1, 1, 5), (None, (2,), (2,), ((1, 0),), (1,))
    assert pool("max", case)(x).ravel().tolist() == [-1, -2, -4]
    assert pool("sum", case)(x).ravel().tolist() == [-1, -5, -9]


def test_bfloat16_sums_accumulate_in_float32():
    x = jnp.array([[[256] + [1] * 8]], jnp.bfloat16)
    y = kernels.sum_pool(x, window=(9,), stride=(1,), padding=((0, 0),))
    assert y.dtype == jnp.bfloat16
    assert y.item() == 264
