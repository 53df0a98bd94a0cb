import jax
import numpy as np
import pytest

from pytreenet import nn

VALUES = np.float32([[1, 2], [3, 4]])


def test_unpooling_keeps_only_the_maxima_at_the_size_of_the_pools_input():
    x = np.random.default_rng(0).standard_normal((2, 1, 3, 5, 7), np.float32)
    y = nn.MaxUnpool2d(2)(*nn.MaxPool2d(2, return_indices=True)(x), output_size=x.shape)
    maxima = x[..., :4, :6].reshape(2, 1, 3, 2, 2, 3, 2).max((-3, -1))
    np.testing.assert_array_equal(y, np.where(np.isin(x, maxima), x, 0))


def test_a_maximum_of_two_windows_is_written_once_and_both_get_its_gradient():
    y, pull_back = jax.vjp(lambda x: nn.MaxUnpool1d(2, 1)(x, [[1, 1]]), np.float32([[5, 5]]))
    assert y.tolist() == [[0, 5, 0]]
    assert pull_back(np.float32([[1, 2, 3]]))[0].tolist() == [[2, 2]]


@pytest.mark.parametrize("bad", [-1, 4])
def test_an_index_out_of_range_raises_or_makes_its_channel_nan(bad):
    indices = np.array([[0, bad], [1, 2]])
    with pytest.raises(ValueError, match=f"index {bad} is out of range"):
        nn.MaxUnpool1d(2)(VALUES, indices)
    y = jax.jit(nn.MaxUnpool1d(2))(VALUES, indices)
    np.testing.assert_array_equal(y, [[np.nan] * 4, [0, 3, 4, 0]])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((VALUES,), "integer indices"),
        ((np.int32([[0, 2]]),), r"input's shape \(2, 2\)"),
        ((np.int64([[0, 2**32 + 2]] * 2),), "4294967298"),
        ((np.int32([[0, 2]] * 2), (6,)), r"differ from \(4,\) by less than the stride"),
    ],
)
def test_a_bad_input_is_named(args, message):
    with pytest.raises(ValueError, match=message):
        nn.MaxUnpool1d(2)(VALUES, *args)
