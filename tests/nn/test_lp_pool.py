import jax
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import functional as F


@pytest.mark.parametrize(
    ("p", "wanted"),
    [(1, [-1, 4]), (2, [5, 8**0.5]), (-2, [2.4, 2**0.5]), (np.inf, [4, 2]), (-np.inf, [3, 2])],
)
def test_each_power_has_its_worked_value(p, wanted):
    y = jax.jit(nn.LPPool1d(p, 2, ceil_mode=True))(np.float32([[3, -4, 2]]))
    np.testing.assert_allclose(y, [wanted], 1e-6)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_window_of_zeros_has_a_gradient_of_zero(jacobian):
    slopes = jax.jit(jacobian(lambda x: F.lp_pool2d(x, 2, (1, 2)).sum()))
    np.testing.assert_allclose(slopes(np.float32([[[0, 0, 3, 4]]])), [[[0, 0, 0.6, 0.8]]], 1e-6)


def test_the_powers_do_not_overflow_half_precision():
    y = jax.jit(lambda x: F.lp_pool3d(x, 2, (1, 1, 2)))(np.float16([[[[300, 400]]]]))
    assert y.dtype == np.float16 and y.item() == 500


def test_a_power_of_zero_is_refused():
    with pytest.raises(ValueError, match="norm_type must not be 0"):
        nn.LPPool1d(0, 2)
