import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import functional as F

SIZE = (7, 5, 4)
ROW = np.float32([[1, 2, 3, 4, 5, 6]])


def image(rank):
    return np.random.default_rng(rank).standard_normal((2, *SIZE[:rank]), np.float32) - 2


def pooled(x, reduce, bins):
    """Reduce each box that one `(start, stop)` of every axis marks out."""
    y = np.zeros((len(x), *map(len, bins)))
    for index in np.ndindex(y.shape[1:]):
        box = x[:, *(slice(*axis[i]) for axis, i in zip(bins, index, strict=True))]
        y[:, *index] = reduce(box.reshape(len(x), -1), axis=1)
    return y


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "reduce", "options"),
    [("Max", np.max, {}), ("Avg", np.mean, {"count_include_pad": False})],
)
def test_a_pool_reduces_the_part_of_each_window_inside_the_input(rank, kind, reduce, options):
    x = image(rank)
    wanted = pooled(
        x, reduce, [[(max(i - 1, 0), i + 2) for i in range(0, n, 2)] for n in SIZE[:rank]]
    )
    np.testing.assert_allclose(
        getattr(nn, f"{kind}Pool{rank}d")(3, 2, 1, **options)(x), wanted, 1e-5
    )
    function = getattr(F, f"{kind.lower()}_pool{rank}d")
    np.testing.assert_allclose(function(x, 3, 2, 1, **options), wanted, 1e-5)


@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        (nn.MaxPool1d(4), [4]),
        (nn.MaxPool1d(4, ceil_mode=True), [4, 6]),
        (nn.MaxPool1d(7, 2, ceil_mode=True), [6]),
        (nn.MaxPool1d(1, 3, ceil_mode=True), [1, 4]),  # no window starts past the end
        (nn.MaxPool1d(2, 1, dilation=3), [4, 5, 6]),
        (nn.AvgPool1d(3, 2, 1), [1, 3, 5]),
        (nn.AvgPool1d(3, 2, 1, True), [1, 3, 5, 3]),  # the padding counts, the overhang does not
        (nn.AvgPool1d(3, 2, 1, True, False), [1.5, 3, 5, 6]),
        (nn.AvgPool1d(3, divisor_override=2), [3, 7.5]),
    ],
)
def test_each_option_has_its_worked_value(layer, wanted):
    np.testing.assert_allclose(layer(ROW), [wanted], 1e-6)


@pytest.mark.parametrize("out", [(3,), (1, 1), (None, 1), (2, 7, 3)])
@pytest.mark.parametrize(("kind", "reduce"), [("Max", np.max), ("Avg", np.mean)])
def test_adaptive_bins_run_from_floor_to_ceiling(out, kind, reduce):
    rank, x = len(out), image(len(out))
    axes = [(n, m or n) for n, m in zip(SIZE, out, strict=False)]
    bins = [[(i * n // m, math.ceil((i + 1) * n / m)) for i in range(m)] for n, m in axes]
    layer, function = (
        getattr(nn, f"Adaptive{kind}Pool{rank}d")(out),
        getattr(F, f"adaptive_{kind.lower()}_pool{rank}d"),
    )
    for y in jax.jit(lambda x: (layer(x), function(x, out)))(x):
        np.testing.assert_allclose(y, pooled(x, reduce, bins), 1e-5)


@pytest.mark.parametrize("layer", [nn.MaxPool2d(2), nn.AdaptiveMaxPool2d(1)])
def test_the_first_of_equal_maxima_takes_the_whole_gradient(layer):
    gradient = jax.jit(jax.grad(lambda x: layer(x).sum()))(np.float32([[[0, 1], [1, 1]]]))
    assert gradient.tolist() == [[[0, 1], [0, 0]]]


@pytest.mark.parametrize("layer", [nn.AdaptiveAvgPool1d(4), nn.AdaptiveMaxPool1d(4)])
def test_a_nan_reaches_only_the_bins_that_hold_it(layer):
    assert np.isnan(jax.jit(layer)(np.where(ROW == 1, np.nan, ROW))).tolist() == [[1, 0, 0, 0]]


def test_pools_take_any_number_of_batch_axes():
    x = np.arange(48, dtype=np.float32).reshape(2, 3, 2, 4)
    np.testing.assert_array_equal(nn.MaxPool1d(2)(x), x[..., 1::2])
    np.testing.assert_array_equal(nn.AdaptiveAvgPool1d(2)(x), x[..., 1::2] - 0.5)


def test_averages_neither_wrap_integers_nor_overflow_half_precision():
    assert nn.AvgPool1d(2)(np.uint8([[255, 254]])).tolist() == [[254.5]]
    for layer in (nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1)):
        y = layer(np.float16([[60000, 60000]]))
        assert y.dtype == jnp.float16 and y.tolist() == [[60000]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.MaxPool2d(0), "kernel_size must be at least 1"),
        (lambda: nn.MaxPool2d(3, padding=2), "at most half"),
        (lambda: nn.AvgPool2d(2, divisor_override=0), "divisor_override must not be 0"),
        (lambda: nn.AdaptiveAvgPool2d((1, 2, 3)), "output_size must be one number or a tuple of 2"),
        (lambda: nn.AdaptiveAvgPool2d(-1), "output_size must be at least 0"),
        (lambda: nn.MaxPool2d(2)(ROW), r"\(\.\.\., channels, height, width\), got \(1, 6\)"),
        (lambda: nn.AvgPool1d(7)(ROW), r"at least \(7,\), got an input of shape \(1, 6\)"),
        (lambda: nn.MaxPool2d(2)(np.zeros((4, 8, 8, 1))), "channels-last"),
        (lambda: nn.AdaptiveAvgPool1d(1)(np.zeros((2, 0))), r"at least \(1,\)"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_repr_shows_the_windows_and_the_options_that_are_not_defaults():
    assert repr(nn.MaxPool1d(2)) == "MaxPool1d(kernel_size=(2,), stride=(2,), padding=(0,))"
    assert repr(nn.AvgPool1d(3, 2, 1, True)).endswith("padding=(1,), ceil_mode=True)")


@pytest.mark.parametrize(
    "layer", [nn.MaxPool2d((2, 3), return_indices=True), nn.AdaptiveMaxPool2d(1, True)]
)
def test_an_index_counts_row_by_row_to_the_first_maximum_or_the_last_nan(layer):
    nan, low = np.nan, -np.inf
    x = np.float32([[[0, 0, 7], [7, 0, 0]], [[nan, 9, 0], [0, nan, 0]], [[low] * 3] * 2])
    y, indices = jax.jit(layer)(x)
    np.testing.assert_array_equal(y.ravel(), [7, nan, low])
    assert indices.dtype == jnp.int32 and indices.ravel().tolist() == [2, 4, 0]


def test_an_index_never_points_into_the_padding():
    y, indices = F.max_pool1d(np.int32([[-5, -6, -7, -4]]), 3, 1, 1, 2, return_indices=True)
    assert y.tolist() == [[-4, -5]] and indices.tolist() == [[3, 0]]
    with pytest.raises(ValueError, match="only padding"):
        F.max_pool1d(np.zeros((1, 2)), 2, 1, 1, 3, return_indices=True)


@pytest.mark.parametrize("layer", [nn.AdaptiveAvgPool1d(0), nn.AdaptiveMaxPool1d(0)])
def test_an_adaptive_pool_may_have_no_bins(layer):
    assert jax.jit(layer)(ROW).shape == (1, 0)
