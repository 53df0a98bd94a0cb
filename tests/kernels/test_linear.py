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


@pytest.mark.parametrize("batch", [(1,), (2, 3)])
def test_few_rows_under_a_large_weight_match_the_plain_product_under_every_transform(batch):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(s, "f") for s in ((*batch, 260), (257, 260)))

    def results(f, x, w):
        def loss(x, w):
            return jnp.sin(f(x, w) / 16).sum()

        return (
            jax.jvp(f, (x, w), (jnp.cos(x), jnp.sin(w))),
            jax.grad(loss, (0, 1))(x, w),
            jax.grad(lambda w: (jax.grad(loss)(x, w) ** 2).sum())(w),
            jax.vmap(f, (0, None))(jnp.stack([x, 1 - x]), w),
            jax.vmap(f, (None, 0))(x, jnp.stack([w, 1 - w])),
        )

    both = [jax.jit(results, static_argnums=0)(f, x, w) for f in (kernels.dense, jnp.inner)]
    for actual, expected in zip(*map(jax.tree.leaves, both), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max(), strict=True)
    for platform, swapped in (("cpu", True), ("cuda", False)):
        text = jax.export.export(kernels.dense, platforms=[platform])(x, w).mlir_module()
        assert ("optimization_barrier" in text) == swapped


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("batch", [1, 4096])
def test_narrow_types_accumulate_in_float32_in_both_passes(dtype, batch):
    inputs = 4096 // batch
    arrays = jnp.ones((batch, inputs), dtype), jnp.ones((2, inputs), dtype), jnp.zeros(2, dtype)
    y, pullback = jax.vjp(kernels.dense, *arrays)
    _, dw, db = pullback(jnp.ones_like(y))
    assert y.dtype == dw.dtype == dtype
    assert (y == inputs).all() and (dw == batch).all() and (db == batch).all()
