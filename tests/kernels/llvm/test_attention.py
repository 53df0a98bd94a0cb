"""The attention kernels against the formula in NumPy's float64."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet.kernels import attention as module
from pytreenet.kernels.attention import attend
from pytreenet.kernels.attention_jax import Options
from pytreenet.nn import functional as F

pytestmark = pytest.mark.sampled


class Case(NamedTuple):
    heads: tuple[int, ...]  # the batch, and then the query heads
    queries: int
    keys: int
    size: int
    value_size: int
    time: int
    group: int = 1
    masks: tuple[tuple[type, tuple[int, ...]], ...] = ()
    causal: bool = False
    open_keys: int = 0
    rate: float = 0.0
    packed: bool = False


CASES = {
    "one of everything": Case((1,), 1, 1, 1, 1, 0),
    "packed, in whole vectors": Case((3, 3), 64, 64, 32, 32, 1, packed=True),
    "tails, groups and parts": Case((1, 4), 301, 203, 5, 19, 2, group=2, causal=True),
    "open keys and dropout": Case((2, 2), 37, 195, 7, 3, 0, causal=True, open_keys=2, rate=0.3),
    "keys that no query sees": Case((9,), 5, 200, 83, 70, 1, causal=True),
    "whole masks": Case(
        (2, 3), 70, 197, 4, 6, 1, masks=((bool, (2, 1, 70, 197)), (float, (70, 197)))
    ),
    "broadcast masks": Case(
        (2, 3), 19, 195, 3, 3, 2, masks=((bool, (2, 1, 1, 195)), (bool, (3, 19, 1)), (float, (1,)))
    ),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(module, "FEWEST_QUERIES", 0)
    monkeypatch.setattr(module, "_FEWEST_SCORES", 0)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "f") for shape in shapes]


def assert_close(actual, expected, tolerance=1e-5):
    for a, e in zip(actual, expected, strict=True):
        assert a.shape == e.shape
        bound = tolerance * max(1, np.abs(e).max())
        np.testing.assert_allclose(np.asarray(a, "d"), e, rtol=0, atol=bound, equal_nan=False)


def in_numpy(q, k, v, d_output, added, scale, gains=1.0):
    """The output and three gradients, for arrays `(..., heads, time, size)`."""
    group = q.shape[-3] // k.shape[-3]
    q, d_output = np.asarray(q, "d"), np.asarray(d_output, "d")
    k, v = (np.repeat(np.asarray(x, "d"), group, -3) for x in (k, v))
    scores = scale * q @ k.swapaxes(-1, -2) + added
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1)
    d_weights = d_output @ v.swapaxes(-1, -2) * gains
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    of_keys = d_scores.swapaxes(-1, -2) @ q, (weights * gains).swapaxes(-1, -2) @ d_output
    summed = [x.reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3) for x in of_keys]
    return (weights * gains) @ v, d_scores @ k, *summed


def with_kernels(heads, d_output, options, masks=(), rng=None):
    def run(heads, d_output, masks):
        output, back = jax.vjp(lambda heads: attend(heads, masks, rng, options), heads)
        return output, *back(d_output)[0]

    lowered = jax.jit(run).lower(heads, d_output, masks)
    assert lowered.as_text().count("custom_call @pytreenet_attention") == 2
    return lowered.compile()(heads, d_output, masks)


def check(case):
    key_heads = (*case.heads[:-1], case.heads[-1] // case.group)
    q, k, v, d_output = normal(
        (*case.heads, case.queries, case.size),
        (*key_heads, case.keys, case.size),
        (*key_heads, case.keys, case.value_size),
        (*case.heads, case.queries, case.value_size),
    )
    added, masks = np.zeros((*case.heads, case.queries, case.keys)), []
    for kind, shape in case.masks:
        (mask,) = normal(shape)
        masks.append(mask > -0.5 if kind is bool else mask)
        added += np.where(masks[-1], 0, -np.inf) if kind is bool else mask
    if case.causal:
        seen = np.tri(case.queries, case.keys, dtype=bool)
        seen[:, case.keys - case.open_keys :] = True
        added += np.where(seen, 0, -np.inf)
    rng = jax.random.key(3) if case.rate else None
    gains = np.asarray(F.dropout(np.ones(added.shape, "f"), case.rate, rng=rng))
    output, *gradients = in_numpy(q, k, v, d_output, added, 0.4, gains)

    heads = [q, k, v]
    if case.packed:
        heads, gradients = [np.concatenate(heads, -3)], [np.concatenate(gradients, -3)]
    heads, (d_output,), expected = (
        [np.moveaxis(x, -2, case.time) for x in arrays]
        for arrays in (heads, [d_output], [output, *gradients])
    )
    options = Options(case.time, 0.4, case.causal, case.open_keys, case.rate)
    assert_close(with_kernels(heads, d_output, options, masks, rng), expected)


@pytest.mark.parametrize("name", CASES)
def test_the_output_and_the_gradients_match_numpy(checked, name):
    check(CASES[name])


def test_a_long_input_matches_numpy_as_users_get_the_kernels(compiled):
    check(Case((1, 2), 1100, 1100, 24, 24, 1, causal=True, rate=0.1, packed=True))


def test_extreme_masks_and_scores_give_what_the_formula_does(checked):
    q, k, v, d_output = normal((1, 6, 4), (1, 200, 4), (1, 200, 4), (1, 6, 4))
    mask = np.zeros((6, 200), "f")
    mask[0] = -np.inf  # zeros
    mask[1] = np.finfo("f").min  # swallows the scores, which leaves equal weights
    mask[2, :195] = -np.inf  # whole blocks pass before the first key is seen
    mask[3, 199], mask[4, 0] = 1e30, 1e30
    found = with_kernels([q, k, v], d_output, Options(1, 0.5), [mask])
    assert_close(found, in_numpy(q, k, v, d_output, mask, 0.5))
    assert not found[0][0, 0].any() and not found[1][0, 0].any()


def test_nan_and_infinity_reach_the_results_that_depend_on_them(checked):
    q, k, v, d_output = normal((4, 21, 5), (4, 230, 5), (4, 230, 3), (4, 21, 3))
    q[0, 20, 4], k[1, 229, 0], v[2, 7, 1], q[3, 0, 0] = np.nan, np.nan, np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = in_numpy(q, k, v, d_output, 0, 0.5)
    found = with_kernels([q, k, v], d_output, Options(1, 0.5))
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(wanted))
    np.testing.assert_array_equal(found[0][2, :, 1], np.inf)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 1e-2), (jnp.float16, 2e-3)])
def test_half_precision_is_read_as_it_is_stored(checked, dtype, tolerance):
    check_half_precision(dtype, tolerance)


def test_float16_is_read_rightly_by_optimised_code_too(compiled):
    check_half_precision(jnp.float16, 2e-3)


def check_half_precision(dtype, tolerance):
    q, k, v, d_output, mask = (x.astype(dtype) for x in normal(*[(2, 13, 11)] * 4, (13, 13)))
    found = with_kernels([q, k, v], d_output, Options(1, 0.3), [mask])
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    assert_close(found, in_numpy(q, k, v, d_output, mask.astype("d"), 0.3), tolerance)


def test_one_core_gives_the_same_bits_as_many(compiled, monkeypatch):
    *heads, d_output = normal(*[(2, 400, 8)] * 4)
    results = []
    for cores in (1, 4):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: range(cores))
        attend.clear_cache()
        results.append(with_kernels(heads, d_output, Options(1, 0.3, causal=True)))
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)
