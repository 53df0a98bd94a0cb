import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pytreenet import nn
from pytreenet.nn import functional as F

POINTS = np.float32([[3, 0, -4], [0, 0, 0], [1, 2, 2]])


@pytest.mark.parametrize("p", [2, 0, 0.5, np.inf, -1, -np.inf])
def test_a_distance_is_numpys_norm_and_has_a_finite_gradient_at_zero(p):
    layer = nn.PairwiseDistance(p, eps=0)
    distances, gradient = jax.jit(
        lambda x: (layer(x, POINTS[1]), jax.grad(lambda x: layer(x, POINTS[1]).sum())(x))
    )(POINTS)
    with np.errstate(divide="ignore"):
        assert_allclose(distances, np.linalg.norm(POINTS, p, axis=1), rtol=1e-5)
    assert np.isfinite(gradient).all()


def test_the_cosine_broadcasts_and_is_zero_for_a_vector_of_zeros():
    cosines = jax.jit(nn.CosineSimilarity(-1))(POINTS[:, None], POINTS[None])
    assert_allclose(cosines, [[1, 0, -1 / 3], [0, 0, 0], [-1 / 3, 0, 1]], atol=1e-6)


def test_inputs_that_do_not_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"x1\[:, None\]"):
        F.pairwise_distance(POINTS, POINTS[:2])
