import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pytreenet.kernels import append_to_cache, attend_to_cache


@pytest.mark.parametrize(
    ("time", "size", "dtype"),
    [
        (1, 20, jnp.float32),
        (19, 8, jnp.float32),
        (2, 7, jnp.bfloat16),
        pytest.param(3, 150, jnp.float16, marks=pytest.mark.long),
        pytest.param(70, 20, jnp.bfloat16, marks=pytest.mark.long),
    ],
)
def test_each_row_is_written_and_read_up_to_its_own_length(checked, time, size, dtype):
    rng, capacity = np.random.default_rng(0), 210
    lengths = np.array([0, 16, 101, capacity - time, capacity - 1], np.int32)
    q, k, v, keys, values = (
        rng.normal(size=(5, heads, length, size)).astype(dtype)
        for heads, length in [(4, time), (2, time), (2, time), (2, capacity), (2, capacity)]
    )
    for row, length in enumerate(lengths):
        keys[row, :, length:] = values[row, :, length:] = np.nan

    @jax.jit
    def run(q, k, v, keys, values, lengths):
        keys, values = append_to_cache(keys, values, k, v, lengths)
        return keys, values, attend_to_cache(q, keys, values, lengths, scale=0.3)

    assert run.lower(q, k, v, keys, values, lengths).as_text().count("@pytreenet_") == 2
    found = [np.asarray(x, float) for x in run(q, k, v, keys, values, lengths)]
    q, k, v, keys, values = (x.astype(float) for x in (q, k, v, keys, values))
    for row, length in enumerate(lengths):
        for i in range(min(time, capacity - length)):
            keys[row, :, length + i], values[row, :, length + i] = k[row, :, i], v[row, :, i]
            seen = [np.repeat(x[row, :, : length + i + 1], 2, 0) for x in (keys, values)]
            weights = np.exp(0.3 * np.einsum("hd,hsd->hs", q[row, :, i], seen[0]))
            expected = np.einsum("hs,hsd->hd", weights / weights.sum(1, keepdims=True), seen[1])
            assert_allclose(found[2][row, :, i], expected, atol=1e-5, rtol=jnp.finfo(dtype).eps)
    assert_array_equal(found[0], keys)
    assert_array_equal(found[1], values)
