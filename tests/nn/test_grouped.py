import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pytreenet.nn import functional as F

GENERATOR = np.random.default_rng(0)
A, B = GENERATOR.standard_normal((2, 3, 5, 5), np.float32)
ENDS, GROUPS = np.array([2, 2, 5]), [slice(0, 2), slice(2, 2), slice(2, 5)]
grouped_mm = jax.jit(F.grouped_mm)


@pytest.mark.parametrize(
    "a, b, expected",
    [
        (A[0], B, np.vstack([A[0, rows] @ b for rows, b in zip(GROUPS, B, strict=True)])),
        (A, B[0], np.hstack([a @ B[0, :, columns] for columns, a in zip(GROUPS, A, strict=True)])),
        (A[0], B[0], np.stack([A[0, :, part] @ B[0, part] for part in GROUPS])),
    ],
)
def test_each_group_is_one_matrix_product(a, b, expected):
    assert_allclose(grouped_mm(a, b, offs=ENDS), expected, atol=1e-5)


def test_two_stacks_need_no_offsets():
    assert_allclose(grouped_mm(A, B), A @ B, atol=1e-5)


@pytest.mark.parametrize("ends", [[2, 1, 5], [2, 3, 6]])
def test_bad_offsets_raise_when_known_and_give_nan_when_traced(ends):
    with pytest.raises(ValueError, match="cumulative sum"):
        F.grouped_mm(A[0], B, offs=ends)
    assert np.isnan(grouped_mm(A[0], B, offs=np.array(ends))).all()
