import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from pytreenet.nn import functional as F

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")],
)
def test_amounts_start_at_the_last_axis(mode, numpy_mode):
    np.testing.assert_array_equal(
        F.pad(X, (3, 0, 1, 2), mode), np.pad(X, [(1, 2), (3, 0)], numpy_mode)
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_a_sharded_batch_stays_sharded(mode):
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        x = jax.device_put(X[:2], PartitionSpec("data"))
        y = jax.eval_shape(lambda x: F.pad(x, (2, 0), mode), x)
    assert y.shape == (2, 6) and y.sharding.spec[0] == "data"


def test_a_negative_amount_crops():
    assert F.pad([1, 2, 3], (-1, 2), value=9).tolist() == [2, 3, 9, 9]
    assert F.pad([1, 2, 3], (-1, 2), "circular").tolist() == [2, 3, 2, 3]
    assert F.pad([1, 2, 3], (-1, 2), "reflect").tolist() == [2, 3, 2, 1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (((1, 2, 3),), "two amounts an axis"),
        (((1,) * 6,), "at most the 2 axes"),
        ((((1, 1), (2, 2)),), "flat tuple"),
        (((1, 1), "edge"), "mode must be one of"),
        (((1, 1), "reflect", 2.0), "value= has no meaning"),
        (((4, 0), "reflect"), "at least 5, got 4"),
        (((5, 0), "circular"), "at least 5, got 4"),
        (((-3, -2),), "crops more"),
    ],
)
def test_a_bad_argument_is_named(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        F.pad(X, *args)
