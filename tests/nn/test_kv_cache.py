import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pytreenet as ptn
from pytreenet import nn

step = jax.jit(nn.KVCache.step)


def heads(time, batch=(2,), seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(*batch, n, time, 6)).astype("f") for n in (4, 2, 2)]


def causal_attention(q, k, v, bias=0.0, scale=6**-0.5):
    k, v = np.repeat(k, 2, -3), np.repeat(v, 2, -3)
    scores = np.where(np.tri(q.shape[-2]), scale * q @ k.swapaxes(-1, -2) + bias, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def piece(arrays, start, stop):
    return [x[..., start:stop, :] for x in arrays]


def test_a_new_cache_is_causal_attention_that_stores_nothing():
    arrays = heads(5)
    cache, y = step(nn.KVCache(3), *arrays)
    assert_allclose(y, causal_attention(*arrays), atol=1e-5)
    assert not jax.tree.leaves(cache) and not cache.is_started


@pytest.mark.parametrize("backend", [None, "jax"])
@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_pieces_give_what_the_whole_text_gives(batch, backend):
    arrays, cache, outputs = heads(7, batch), nn.KVCache(7).start(), []
    with ptn.kernels.use_backend(backend):
        for start, stop in (0, 5), (5, 6), (6, 7):
            assert cache.positions(stop - start).tolist() == list(range(start, stop))
            cache, y = step(cache, *piece(arrays, start, stop))
            outputs.append(y)
    assert_allclose(np.concatenate(outputs, -2), causal_attention(*arrays), atol=1e-5)
    assert_array_equal(cache.keys, arrays[1])


def test_a_cache_is_a_value():
    def token(number):
        return [jnp.full((1, 1, 1), number)] * 2

    first = nn.KVCache(3).update(*token(1.0))
    second, other = first.update(*token(2.0)), first.update(*token(7.0))
    found = [(int(each.length), each.keys.ravel().tolist()) for each in (first, second, other)]
    assert found == [(1, [1, 0, 0]), (2, [1, 2, 0]), (2, [1, 7, 0])]
    assert second.start().positions(1) == 0 and second.state_dict() == {}


def test_a_donated_cache_is_written_in_place():
    _, k, v = heads(1)
    update = jax.jit(nn.KVCache.update, donate_argnums=0)
    cache = nn.KVCache(64).update(k, v)
    address = cache.keys.unsafe_buffer_pointer()
    cache = update(cache, k, v)
    assert cache.keys.unsafe_buffer_pointer() == address and cache.length == 2


@pytest.mark.parametrize("backend", [None, "jax"])
def test_truncating_hides_padding_whatever_it_holds(backend):
    arrays = heads(6)
    padded = [x[..., :5, :].copy() for x in arrays]
    for x in padded:
        x[0, :, 2:] = np.nan
    following = [np.stack([x[0, :, 2:3], x[1, :, 5:6]]) for x in arrays]
    with ptn.kernels.use_backend(backend):
        cache = step(nn.KVCache(7).start(), *padded)[0].truncate(np.array([2, 99]))
        assert cache.positions(1).tolist() == [[2], [5]]
        _, y = step(cache, *following)
    assert_allclose(y[:, :, 0], causal_attention(*arrays)[[0, 1], :, [2, 5]], atol=1e-5)


@pytest.mark.parametrize("backend", [None, "jax"])
def test_a_token_that_does_not_fit_raises_or_is_nan_and_moves_nothing(backend):
    arrays = heads(8)
    with ptn.kernels.use_backend(backend):
        cache = nn.KVCache(6).update(*piece(arrays[1:], 0, 4))
        with pytest.raises(ValueError, match="room for 2 more of its 6 tokens, and got 4"):
            cache.step(*piece(arrays, 4, 8))
        full, y = step(cache, *piece(arrays, 4, 8))
    assert_allclose(y[:, :, :2], causal_attention(*arrays)[:, :, 4:6], atol=1e-5)
    assert np.isnan(y[:, :, 2:]).all()
    assert_array_equal(full.keys, arrays[1][:, :, :6])


def test_a_mask_and_a_scale_join_the_causal_mask():
    arrays, bias = heads(5), np.random.default_rng(1).normal(size=(4, 5, 7)).astype("f")

    @jax.jit
    def run(arrays, bias):
        cache = nn.KVCache(7).update(*piece(arrays[1:], 0, 3))
        return cache.step(*piece(arrays, 3, 5), bias[:, 3:], scale=0.3)[1]

    expected = causal_attention(*arrays, bias[..., :5], 0.3)[:, :, 3:]
    assert_allclose(run(arrays, bias), expected, atol=1e-5)


def test_gradients_and_vmap_pass_through_a_cache_that_members_share():
    arrays = heads(5, ())

    def cached(q, k, v):
        cache = nn.KVCache(8).update(*piece(arrays[1:], 0, 4))
        return (cache.step(q, k, v)[1] ** 2).sum()

    def whole(*last):
        joined = [jnp.concatenate([x[:, :4], y], 1) for x, y in zip(arrays, last, strict=True)]
        return (nn.KVCache(8)(*joined)[:, 4:] ** 2).sum()

    members = heads(1, (3,), seed=1)
    found, expected = (
        jax.jit(jax.vmap(lambda *x, f=f: (f(*x), jax.grad(f, (0, 1, 2))(*x))))(*members)
        for f in (cached, whole)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), found, expected)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda c, q, k, v: c(q, k, v), RuntimeError, "step"),
        (lambda c, q, k, v: c.update(k[:1], v[:1]), ValueError, "use a new cache"),
        (lambda c, q, k, v: c.update(k.astype("f2"), v), ValueError, "cannot take float16"),
        (lambda c, q, k, v: c.update(k[0, 0], v[0, 0]), ValueError, "heads, time, size"),
        (lambda c, q, k, v: c.step(q[:, :3], k, v), ValueError, "divide the query's"),
        (lambda c, q, k, v: c.step(q[:, :, :1], k, v), ValueError, "for the same tokens"),
        (lambda c, q, k, v: c.step(q, k, v, np.ones((2, 2), bool)), ValueError, "its capacity"),
        (lambda c, q, k, v: c.truncate(-1), ValueError, "at least 0"),
        (lambda c, q, k, v: c.truncate([1, 1, 1]), ValueError, r"batch's shape \(2,\)"),
        (lambda c, q, k, v: c.start().truncate(0), ValueError, "nothing to forget"),
    ],
)
def test_misuse_is_refused(use, error, message):
    q, k, v = heads(2)
    with pytest.raises(error, match=message):
        use(nn.KVCache(8).update(k, v), q, k, v)
