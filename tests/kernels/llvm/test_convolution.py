"""The compiled `patches` and `winograd`, in checked mode, against `lax`."""

import os
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pytreenet import kernels

pytestmark = pytest.mark.sampled


def reference(x, w, *, stride, padding, dilation, groups):
    return lax.conv_general_dilated(x, w, stride, padding, None, dilation, None, groups)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0.3, 1, shape).astype("f")


def three_maps(f):
    def run(x, w, dy):
        y, pull_back = jax.vjp(f, x, w)
        return y, *pull_back(dy)

    return jax.jit(run)


def options_for(rank, **changes):
    ones = (1,) * rank
    return {"stride": ones, "padding": ((1, 1),) * rank, "dilation": ones, "groups": 1} | changes


def ours_and_theirs(algorithm, x, w, options):
    theirs = partial(reference, **options)
    dy = normal(2, *jax.eval_shape(theirs, x, w).shape)
    with kernels.use_conv_algorithm(algorithm):
        assert set(kernels.conv_algorithms(x.shape, w.shape, **options)) == {algorithm}
        lowered = three_maps(partial(kernels.conv, **options)).lower(x, w, dy)
    assert lowered.as_text().count("custom_call @pytreenet_") == 3
    return lowered.compile()(x, w, dy), three_maps(theirs)(x, w, dy)


def assert_matches_lax(algorithm, x_shape, w_shape, options):
    results = ours_and_theirs(algorithm, normal(0, *x_shape), normal(1, *w_shape), options)
    for actual, expected in zip(*map(jax.device_get, results), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())


def random_case(algorithm, seed):
    rng = random.Random(f"{algorithm} {seed}")
    rank, groups = (2, 1, 2, 3)[seed % 4], (1, 1, 3)[seed % 3]
    is_winograd = algorithm == "winograd"
    most_stride, most_dilation = (rng.choice((1, 1, 2, 3)), 1) if is_winograd else (3, 3)
    while True:
        options = {
            "stride": tuple(rng.randint(1, most_stride) for _ in range(rank)),
            "padding": tuple((rng.randint(-1, 4), rng.randint(-1, 4)) for _ in range(rank)),
            "dilation": tuple(rng.choice((1, 1, most_dilation)) for _ in range(rank)),
            "groups": groups,
        }
        kernel = [rng.randint(1, 7 if rank < 3 else 3) for _ in range(rank)]
        size = [rng.choice((1, 2, 5, 7, 12, 13, 24, 31)) for _ in range(rank)]
        inputs, outputs = (rng.choice((1, 3, 8, 16, 20, 33, 64, 83, 150)) for _ in range(2))
        x, w = (rng.randint(1, 5), groups * inputs, *size), (groups * outputs, inputs, *kernel)
        if any(n + low + high < 1 for n, (low, high) in zip(size, options["padding"], strict=True)):
            continue
        spare_taps = np.subtract(kernel, options["stride"])
        if is_winograd and (spare_taps.min() < 0 or spare_taps.max() == 0):
            continue
        y = jax.eval_shape(partial(reference, **options), jnp.empty(x), jnp.empty(w))
        is_small = max(np.prod(y.shape) * np.prod(w[1:]), np.prod(x) * outputs) < 3e7
        if y.size and max(kernel) > 1 and is_small:
            return x, w, options


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("algorithm", ["patches", "winograd"])
def test_random_shapes_match_lax(checked, algorithm, seed):
    assert_matches_lax(algorithm, *random_case(algorithm, seed + checked.width * 100))


NONE = ((0, 0), (0, 0))
EITHER = {
    "one pixel": ((1, 1, 1, 1), (1, 1, 3, 3), options_for(2)),
    "kernel larger than the image": (
        (2, 5, 2, 3),
        (3, 5, 7, 5),
        options_for(2, padding=((3, 3),) * 2),
    ),
    "large image": ((1, 2, 301, 1403), (3, 2, 3, 3), options_for(2)),
    "many channels": ((3, 300, 5, 4), (270, 300, 3, 3), options_for(2)),
    "two outputs of many channels": ((2, 1100, 5, 7), (2, 1100, 3, 3), options_for(2)),
    "three inputs, strided": ((2, 3, 17, 16), (37, 3, 4, 5), options_for(2, stride=(2, 3))),
    "whole vectors, no padding": ((2, 32, 26, 14), (16, 32, 3, 3), options_for(2, padding=NONE)),
}
STRIDED = {
    "pointwise": ((3, 700, 7, 9), (90, 700, 1, 1), options_for(2, padding=NONE)),
    "pointwise, strided": ((3, 5, 8, 7), (4, 5, 1, 1), options_for(2, stride=(2, 3))),
    "stride beyond the image": ((2, 3, 2, 3), (4, 3, 2, 2), options_for(2, stride=(5, 4))),
    "patchify": ((2, 3, 33, 48), (20, 3, 16, 16), options_for(2, stride=(16, 16), padding=NONE)),
    "long kernel": ((2, 2, 1500), (3, 2, 1251), options_for(1)),
    "large volume": ((1, 2, 5, 61, 49), (3, 2, 3, 3, 3), options_for(3, stride=(2, 2, 2))),
}


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [*(("winograd", name) for name in EITHER), *(("patches", name) for name in EITHER | STRIDED)],
)
def test_an_extreme_shape_matches_lax(checked, algorithm, name):
    assert_matches_lax(algorithm, *(EITHER | STRIDED)[name])


@pytest.mark.parametrize(
    ("x", "w", "stride", "padding"),
    [
        ((8, 128, 64, 64), (128, 128, 4, 4), (2, 2), ((1, 1), (2, 0))),
        ((2, 128, 16, 32, 32), (128, 128, 3, 3, 3), (2, 1, 1), ((1, 0), (1, 1), (1, 1))),
    ],
)
def test_a_causal_axis_with_a_stride_gets_winograd_only_on_request(compiled, x, w, stride, padding):
    def chosen(padding):
        options = options_for(len(stride), stride=stride, padding=padding)
        return set(kernels.conv_algorithms(x, w, **options))

    assert chosen(((1, 1),) * len(stride)) == {"winograd"}
    assert chosen(padding) == {"patches"}
    with kernels.use_conv_algorithm("winograd"):
        assert chosen(padding) == {"winograd"}


def test_a_transposed_convolution_that_doubles_an_image_is_not_taken_for_causal(compiled):
    options = options_for(2, stride=(2, 2), padding=((1, 0), (1, 0)))
    assert "winograd" in kernels.conv_algorithms((8, 256, 64, 64), (256, 256, 3, 3), **options)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("algorithm", ["patches", "winograd"])
def test_nan_and_infinity_reach_what_they_reach_in_lax(checked, algorithm, value):
    x, w = normal(0, 3, 20, 9, 14), normal(1, 19, 20, 3, 3)
    x[1, 7, 4, 13] = value
    ours, theirs = jax.device_get(ours_and_theirs(algorithm, x, w, options_for(2)))
    for actual, expected in zip(ours, theirs, strict=True):
        assert not np.isfinite(actual[~np.isfinite(expected)]).any()
        if algorithm == "patches":
            np.testing.assert_allclose(actual, expected, atol=1e-3)
    # Winograd spreads it within its tiles, but to no other example and no other channel's weights.
    assert np.isfinite(ours[0][[0, 2]]).all() and np.isfinite(np.delete(ours[2], 7, 1)).all()


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, 0)])
@pytest.mark.parametrize("algorithm", ["patches", "winograd"])
def test_members_are_one_call_for_each_map(checked, algorithm, axes):
    x, w, dy = normal(0, 3, 2, 5, 9, 6), normal(1, 3, 8, 5, 3, 3), normal(2, 3, 2, 8, 9, 6)
    x = x if axes[0] == 0 else x[0]
    ours, theirs = (
        jax.jit(jax.vmap(three_maps(partial(f, **options_for(2))), axes))
        for f in (kernels.conv, reference)
    )
    with kernels.use_conv_algorithm(algorithm):
        text = ours.lower(x, w, dy).as_text()
        for actual, expected in zip(ours(x, w, dy), theirs(x, w, dy), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert text.count("custom_call @pytreenet_") == 3 and "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dilation": (-1, 1)}, "at least 1"),
        ({"dilation": (1, 0)}, "at least 1"),
        ({"stride": (0, 1)}, "at least 1"),
        ({"stride": (1,)}, "2 spatial axes"),
    ],
)
def test_impossible_windows_are_refused_before_any_kernel_runs(change, cause):
    with pytest.raises(ValueError, match=cause):
        kernels.conv(normal(0, 1, 2, 5, 5), normal(1, 3, 2, 3, 3), **options_for(2, **change))
    options = options_for(2, **change)
    del options["groups"]
    with pytest.raises(ValueError, match=cause):
        kernels.max_pool(normal(0, 1, 2, 5, 5), window=(2, 2), **options)


@pytest.mark.parametrize("algorithm", ["patches", "winograd"])
def test_the_bits_are_the_same_on_any_number_of_cores(compiled, algorithm, monkeypatch):
    x, w, dy = normal(0, 2, 40, 30, 27), normal(1, 24, 40, 3, 3), normal(2, 2, 24, 30, 27)
    texts, results = [], []
    for cores in (1, 7):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: range(cores))
        jax.clear_caches()
        with kernels.use_conv_algorithm(algorithm):
            lowered = three_maps(partial(kernels.conv, **options_for(2))).lower(x, w, dy)
        texts.append(lowered.as_text())
        results.append(lowered.compile()(x, w, dy))
    assert texts[0] != texts[1]
    jax.tree.map(np.testing.assert_array_equal, *results)
