import numpy as np
import pytest

from pytreenet import nn

X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Flatten(), (2, 60)),
        (nn.Flatten(0, -2), (24, 5)),
        (nn.Flatten(-2), (2, 3, 20)),
        (nn.Unflatten(2, (2, 2)), (2, 3, 2, 2, 5)),
        (nn.Unflatten(-1, [1, -1]), (2, 3, 4, 1, 5)),
    ],
)
def test_values_keep_their_row_major_order(layer, shape):
    np.testing.assert_array_equal(layer(X), X.reshape(shape), strict=True)


def test_an_empty_batch_flattens():
    assert nn.Flatten()(X[:0]).shape == (0, 60)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Flatten(2, 1), "comes after"),
        (lambda: nn.Flatten(-1, 1)(X), "comes after"),
        (lambda: nn.Flatten()(X.ravel()), r"start_dim=1 is out of range .* \(120,\)"),
        (lambda: nn.Unflatten(1, 3), "tuple of ints"),
        (lambda: nn.Unflatten(1, (-1, -1)), "only once"),
        (lambda: nn.Unflatten(1, (2, -1))(X), r"splits into \(2, -1\), got .* \(2, 3, 4, 5\)"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_scalar_flattens_to_one_value():
    assert nn.Flatten(0)(3.0).tolist() == [3.0]
