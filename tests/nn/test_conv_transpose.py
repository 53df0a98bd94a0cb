import numpy as np
import pytest

from pytreenet import nn

X = np.random.default_rng(0).standard_normal((2, 4, 3, 2), np.float32)


def test_a_lazy_layer_draws_and_computes_what_the_plain_layer_does():
    options = dict(kernel_size=(2, 3), stride=2, groups=2)
    lazy = nn.LazyConvTranspose2d(6, **options)
    assert lazy.in_channels is None and lazy.out_channels == 6
    lazy, plain = lazy.init(0, X, output_size=(7, 6)), nn.ConvTranspose2d(4, 6, **options).init(0)
    np.testing.assert_array_equal(lazy.weight, plain.weight)
    np.testing.assert_array_equal(lazy(X), plain(X))


def test_a_lazy_layer_refuses_channels_that_its_groups_do_not_divide():
    with pytest.raises(ValueError, match="multiple of groups=3"):
        nn.LazyConvTranspose2d(6, 2, groups=3).init(0, X)
