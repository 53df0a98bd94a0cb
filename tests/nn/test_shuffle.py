import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import functional as F

X = np.arange(2 * 8 * 3 * 5).reshape(2, 8, 3, 5)


def test_each_channel_of_a_group_fills_one_corner_of_the_squares():
    wanted = np.zeros((2, 2, 6, 10), int)
    for i, j in np.ndindex(2, 2):
        wanted[..., i::2, j::2] = X[:, 2 * i + j :: 4]
    np.testing.assert_array_equal(nn.PixelShuffle(2)(X), wanted)
    np.testing.assert_array_equal(nn.PixelUnshuffle(2)(wanted), X)


def test_channel_shuffle_takes_one_channel_from_each_group_in_turn():
    for y in (nn.ChannelShuffle(2)(X), F.native_channel_shuffle(X, 2)):
        np.testing.assert_array_equal(y, X[:, [0, 4, 1, 5, 2, 6, 3, 7]])


@pytest.mark.parametrize("layer", [nn.PixelShuffle(3), nn.PixelUnshuffle(3), nn.ChannelShuffle(3)])
def test_a_size_that_does_not_divide_is_named(layer):
    with pytest.raises(ValueError, match=r"multiple.*\(2, 8, 3, 5\)"):
        layer(X)
