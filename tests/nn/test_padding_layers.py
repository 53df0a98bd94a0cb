import jax
import numpy as np
import pytest

from pytreenet import nn

MODES = {"Zero": "constant", "Reflection": "reflect", "Replication": "edge", "Circular": "wrap"}
X = np.arange(1, 121).reshape(2, 3, 4, 5)


@pytest.mark.parametrize("kind", MODES)
def test_each_kind_pads_as_numpy_does(kind):
    one, two, three = (getattr(nn, f"{kind}Pad{rank}d") for rank in (1, 2, 3))
    results = jax.jit(lambda x: [one(2)(x), two((1, 2, 3, 0))(x), three(1)(x)])(X)
    for y, edges in zip(results, [[(2, 2)], [(3, 0), (1, 2)], [(1, 1)] * 3], strict=True):
        wanted = np.pad(X, [(0, 0)] * (4 - len(edges)) + edges, MODES[kind])
        np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize(("value", "dtype"), [(2**30 + 1, np.int32), (np.nan, np.float32)])
def test_a_constant_arrives_unchanged(value, dtype):
    y = nn.ConstantPad1d((1, -1), value)(np.array([1, 2], dtype))
    np.testing.assert_array_equal(y, [value, 1])


@pytest.mark.parametrize(
    ("args", "message"),
    [(((1, 2, 3), 0), "4 in all"), ((1.5, 0), "flat tuple of ints"), ((1, "0"), "Python number")],
)
def test_a_bad_argument_is_named(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.ConstantPad2d(*args)
