import jax
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import functional as F

# Three windows of two start at [0, 1, 3] for a sample below 1/3 or from 2/3, or else at [0, 2, 3].
X = np.tile(np.float32([[[0, 10, 20, 30, 40]]]), (600, 1, 1))
WINDOWS = (1, 2), (1, 3)


def test_the_first_sample_places_the_windows_along_the_width():
    samples = np.float32([[0.1, 0.5], [0.5, 0.1]])
    y, indices = F.fractional_max_pool2d_with_indices(X[:2], *WINDOWS, _random_samples=samples)
    assert y.tolist() == [[[10, 20, 40]], [[10, 30, 40]]]
    assert indices.tolist() == [[[1, 2, 4]], [[1, 3, 4]]]


def test_a_smaller_batch_uses_the_first_of_a_layers_samples():
    layer = nn.FractionalMaxPool2d(*WINDOWS, _random_samples=np.float32([[[0.5, 0]], [[0, 0]]]))
    assert layer(X[:1]).tolist() == layer(X[None, :1])[0].tolist() == [[[10, 30, 40]]]
    with pytest.raises(ValueError, match=r"shape \(3, 1, 2\)"):
        layer(X[:3, None])


def test_each_channel_draws_from_the_calls_key_in_training_only():
    layer = nn.FractionalMaxPool2d(*WINDOWS)
    first, again, other = (np.asarray(layer(X, rng=seed))[:, 0, 1] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert set(first) == {20, 30} and 150 < (first == 30).sum() < 250
    assert (np.asarray(layer.eval()(X)) == [10, 30, 40]).all()


def test_a_sample_that_is_not_finite_raises_or_makes_its_channel_nan():
    def run(samples):
        return F.fractional_max_pool2d(X[:2], *WINDOWS, _random_samples=samples)

    samples = np.float32([[np.nan, 0], [0, 0]])
    with pytest.raises(ValueError, match="must be finite"):
        run(samples)
    np.testing.assert_array_equal(jax.jit(run)(samples), [[[np.nan] * 3], [[10, 20, 40]]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.FractionalMaxPool2d(2), "either output_size or output_ratio"),
        (lambda: nn.FractionalMaxPool2d(2, output_ratio=1.5), "from 0 to 1"),
        (lambda: nn.FractionalMaxPool2d(1, output_ratio=0.5).eval()(X), "leaves nothing"),
        (lambda: nn.FractionalMaxPool2d((1, 2), (1, 5)).eval()(X), r"at least \(1, 6\)"),
        (lambda: F.fractional_max_pool2d(X, *WINDOWS), "needs rng="),
        (lambda: F.fractional_max_pool2d(X, *WINDOWS, _random_samples=X), r"shape \(600, 2\)"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
