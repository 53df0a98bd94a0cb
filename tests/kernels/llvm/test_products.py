"""Products over chosen lines: a dense layer's idle rows, and a convolution with one tap."""

import jax
import numpy as np
import pytest

from pytreenet import kernels
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm import dense, idle_rows, products
from pytreenet.kernels.llvm.conv import pointwise
from pytreenet.kernels.llvm.launch import launch


def integers(*shapes):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype("f") for shape in shapes]


def assert_equal(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small products search for idle rows and prefetch, as large ones do."""
    monkeypatch.setattr(idle_rows, "are_worth_finding", lambda *_: True)
    monkeypatch.setattr(products, "_CACHED", 0)


def gradients(p, dy, w, x):
    """A kernel of its own, so that no other test gets the code that `as_if_large` made."""
    dense.gradients(p, dy, w, x, of_bias=True)


def plain_gradients(dy, w, x):
    with np.errstate(invalid="ignore"):
        return np.einsum("ro,oi->ri", dy, w), np.einsum("ro,ri->oi", dy, x), dy.sum(0)


# One element; several bands and steps, with tails; a long sum in parts.
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (523, 70, 263), (2101, 41, 33)])
def test_any_rows_of_the_gradient_may_be_zero(checked, as_if_large, rows, inputs, outputs):
    x, w, full = integers((rows, inputs), (outputs, inputs), (rows, outputs))
    full[1::3, :-1] = 0  # Only the last element shows that these rows are not idle.
    full[2::9], full[2::9, :2] = 0, [3, -3][:outputs]  # The sum of these rows hides it.
    rng = np.random.default_rng(1)
    for busy in {0, 1, rows // 2, max(rows - 7, 0), rows - 1, rows}:
        dy = full * (rng.permutation(rows) < busy)[:, None]
        assert_equal(launch(gradients, checked, dy, w, x), plain_gradients(dy, w, x))


def test_nan_and_infinity_reach_the_results_of_rows_of_zeros(checked, as_if_large):
    x, w, dy = integers((523, 70), (263, 70), (523, 263))
    dy[100:400] = 0
    x[150, 69], x[399, 0], w[262, 5], w[0, 68] = np.nan, np.inf, np.nan, -np.inf
    dy[200, 262], dy[201, 0] = np.nan, np.inf
    assert_equal(launch(gradients, checked, dy, w, x), plain_gradients(dy, w, x))


def test_only_the_busy_rows_and_one_idle_row_matter(checked):
    def order(p, dy, x):
        rows, result = idle_rows.put_last(p, dy, x), p.output((7,))
        with p.tasks(1, cycles=0):
            result.store(0, p.vector(rows.count()), 1)
            for i in range(6):
                result.store(1 + i, p.vector(rows.place(i)), 1)

    dy, x = np.zeros((6, 21), "f"), np.ones((6, 19), "f")
    dy[1, 20], dy[2], x[4, 18] = 1e-30, -0.0, np.inf
    count, *rows = launch(order, checked, dy, x)[0].tolist()
    assert (count, rows[:2], sorted(rows[2:])) == (3, [1, 4], [0, 2, 3, 5])


def test_a_large_layer_leaves_out_padding_for_each_member_of_a_vmap(compiled, monkeypatch):
    calls, put_last = [], idle_rows.put_last
    monkeypatch.setattr(idle_rows, "put_last", lambda *a: calls.append(a) or put_last(*a))
    x, w, dy = integers((3, 100, 512), (2, 448, 512), (2, 3, 100, 448))
    dy[0, :, 60:], dy[1, 1:] = 0, 0

    def pull_back(w, dy):
        return jax.vjp(kernels.dense, x, w)[1](dy)

    expected = dy @ w[:, None], dy.reshape(2, 300, 448).mT @ x.reshape(300, 512)
    assert_equal(jax.jit(jax.vmap(pull_back))(w, dy), expected)
    assert len(calls) == 1


@pytest.mark.parametrize(("size", "stride"), [((9, 11), (1, 1)), ((14, 20), (2, 3)), ((99,), (2,))])
def test_a_convolution_with_one_tap_is_a_product(checked, as_if_large, size, stride):
    ones = (1,) * len(size)
    g = Geometry(size, ones, stride, ((0, 0),) * len(size), ones, 1)
    x, w, dy = integers((3, *size, 70), (37, 70, 1), (3, *g.out, 37))
    under_windows = (slice(None), *(slice(None, None, step) for step in stride))
    dx = np.zeros_like(x)
    dx[under_windows] = dy @ w[..., 0]
    dw = dy.reshape(-1, 37).T @ x[under_windows].reshape(-1, 70)

    y = launch(pointwise.convolve, checked, x, w, g=g, backward=False)
    assert_equal(y, [x[under_windows] @ w[..., 0].T])
    assert_equal(launch(pointwise.convolve, checked, dy, w, g=g, backward=True), [dx])
    assert_equal(launch(pointwise.correlate, checked, x, dy, g=g), [dw.reshape(37, 70, *ones)])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_large_convolution_with_one_tap_agrees_with_xla(compiled, stride):
    x, w, dy = integers((2, 256, 15 * stride, 20 * stride), (224, 256, 1, 1), (2, 224, 15, 20))
    options = {"stride": (stride,) * 2, "padding": ((0, 0),) * 2, "dilation": (1, 1), "groups": 1}
    assert pointwise.suits(Geometry(x.shape[2:], (1, 1), **options), 2, 256, 224)

    @jax.jit
    def both_passes(x, w, dy):
        y, pull_back = jax.vjp(lambda x, w: kernels.conv(x, w, **options), x, w)
        return y, *pull_back(dy)

    with kernels.use_conv_algorithm("xla"):
        expected = both_passes(x, w, dy)
    assert_equal(both_passes(x, w, dy), expected)
