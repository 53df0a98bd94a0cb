"""The dense product against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import kernels


@pytest.mark.parametrize("batch", [(), (1,), (4,), (2, 3), (0,)])
def test_value_and_gradients_match_numpy(batch):
    rng = np.random.default_rng(0)
    x, w, b, g = (rng.standard_normal(s, "f") for s in ((*batch, 7), (5, 7), (5,), (*batch, 5)))
    y, pullback = jax.vjp(kernels.dense, x, w, b)
    rows = g.reshape(-1, 5)
    expected = x @ w.T + b, g @ w, rows.T @ x.reshape(-1, 7), rows.sum(0)
    for actual, wanted in zip((y, *pullback(g)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("batch", [1, 4096])
def test_narrow_types_accumulate_in_float32_in_both_passes(dtype, batch):
    inputs = 4096 // batch
    arrays = jnp.ones((batch, inputs), dtype), jnp.ones((2, inputs), dtype), jnp.zeros(2, dtype)
    y, pullback = jax.vjp(kernels.dense, *arrays)
    _, dw, db = pullback(jnp.ones_like(y))
    assert y.dtype == dw.dtype == dtype
    assert (y == inputs).all() and (dw == batch).all() and (db == batch).all()
