import numpy as np
import pytest
from jax import lax

from pytreenet import nn

OPTIONS = dict(kernel_size=(2, 3), dilation=(2, 1), padding=(1, 2), stride=(3, 2))
X = np.random.default_rng(0).standard_normal((2, 3, 7, 6), np.float32)


def test_unfold_gives_the_patches_of_a_convolution_for_any_batch_axes():
    wanted = lax.conv_general_dilated_patches(X, (2, 3), (3, 2), [(1, 1), (2, 2)], None, (2, 1))
    np.testing.assert_allclose(nn.Unfold(**OPTIONS)(X[None]), wanted.reshape(1, 2, 18, 12), 1e-6)


def test_fold_adds_each_value_where_unfold_read_it():
    places = np.asarray(nn.Unfold(**OPTIONS)(np.arange(1, X.size + 1).reshape(X.shape)))
    columns = np.random.default_rng(1).standard_normal(places.shape, np.float32)
    wanted = np.bincount(places.ravel(), columns.ravel(), X.size + 1)[1:]  # Place 0 is padding.
    np.testing.assert_allclose(nn.Fold((7, 6), **OPTIONS)(columns).ravel(), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Unfold(2, stride=0), "stride must be at least 1"),
        (lambda: nn.Unfold(8)(X), r"at least \(8, 8\)"),
        (lambda: nn.Fold(2, 3)(X), "No patch fits"),
        (lambda: nn.Fold((3, 4), 2)(X), r"channels \* 4, 6\)"),
        (lambda: nn.Fold(3, 2)(np.zeros((4, 5))), "holds 2 by 2 patches"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
