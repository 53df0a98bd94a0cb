import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pytreenet import nn
from pytreenet.nn import functional as F

TABLE = np.float32([[9, 9], [1, -2], [3, -6], [5, -1]])
IDS, OFFSETS = np.array([1, 2, 0, 0, 3]), np.array([0, 3, 3, 4])


@pytest.mark.parametrize("mode, first", [("sum", [4, -8]), ("mean", [2, -4]), ("max", [3, -2])])
def test_a_bag_leaves_padding_out_and_an_empty_one_gives_zeros(mode, first):
    layer = nn.EmbeddingBag.from_pretrained(TABLE, mode=mode, padding_idx=0)
    rows = np.array([[1, 2, 0], [0, 0, 0], [0, 0, 0], [0, 3, 0]])
    for bags in jax.jit(lambda offsets: (layer(IDS, offsets), layer(rows)))(OFFSETS):
        assert_allclose(bags, [first, [0, 0], [0, 0], [5, -1]])


def test_weights_scale_each_id_and_ids_past_the_last_offset_are_in_no_bag():
    layer = nn.EmbeddingBag(4, 2, mode="sum", _weight=TABLE, include_last_offset=True)
    bags = jax.jit(layer)(IDS, np.array([0, 2, 3]), np.float32([2, 1, -1, 7, 7]))
    assert_array_equal(bags, [[5, -10], [-9, -9]])


@pytest.mark.parametrize("offsets", [[1, 2], [0, 6], [0, -1]])
def test_bad_offsets_raise_when_known_and_give_nan_when_traced(offsets):
    with pytest.raises(ValueError, match="offsets holds"):
        F.embedding_bag(IDS, TABLE, offsets)
    assert np.isnan(jax.jit(F.embedding_bag)(IDS, TABLE, np.array(offsets))).all()


def test_a_traced_id_out_of_range_spoils_only_its_own_maximum():
    bags = jax.jit(lambda ids: F.embedding_bag(ids, TABLE, mode="max"))(np.array([[1, 4], [1, 2]]))
    assert_array_equal(bags, [[np.nan, np.nan], [3, -2]])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((IDS,), "and no offsets"),
        ((IDS[None], OFFSETS), "and offsets"),
        ((IDS, OFFSETS, IDS), "sum"),
    ],
)
def test_a_call_of_the_wrong_form_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: nn.EmbeddingBag.from_pretrained(TABLE)(*arguments))
