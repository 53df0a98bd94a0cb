"""Asking for the algorithm, overriding it, and what other platforms get."""

import itertools
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import kernels, nn

OPTIONS = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "groups": 1}
X, W = jax.ShapeDtypeStruct((9, 64, 19, 22), "f"), jax.ShapeDtypeStruct((48, 64, 3, 3), "f")
conv = partial(kernels.conv, **OPTIONS)
gradients = jax.jit(jax.grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1)))


def chosen(x=X.shape, w=W.shape, **changes):
    return kernels.conv_algorithms(x, w, **OPTIONS | changes)


def convolutions(f, platform, *args):
    text = jax.export.export(f, platforms=[platform])(*args).mlir_module()
    return text.count("stablehlo.convolution")


def test_each_family_of_shapes_gets_its_algorithm(jax_backend):
    assert set(chosen()) == {"winograd"}
    assert set(chosen(w=(48, 64, 1, 1))) == {"patches"}
    assert set(chosen(w=(64, 1, 3, 3), groups=64)) == {"taps"}
    assert chosen(w=(128, 64, 3, 3), stride=(2, 2)).forward == "patches"
    assert set(chosen(w=(48, 64, 2, 2), stride=(2, 2))) == {"folded"}
    assert set(chosen(dilation=(2, 2))) == {"xla"}


def test_each_family_of_shapes_gets_its_compiled_kernel(compiled):
    assert set(chosen()) == {"winograd"}
    assert set(chosen(w=(48, 64, 1, 1))) == {"patches"}
    assert set(chosen(w=(64, 1, 3, 3), groups=64)) == {"taps"}
    assert set(chosen(stride=(2, 2))) == {"patches"}
    assert set(chosen(dilation=(2, 2))) == {"patches"}


@pytest.mark.parametrize("taps", [2, 3, 5, 7])
@pytest.mark.parametrize("shape", [(0,), (0, 1), (1, 0), (1, 0, 1)])
def test_winograd_runs_along_a_single_axis_only_on_request(backend, shape, taps):
    kernel, ones = [size or taps for size in shape], (1,) * len(shape)
    options = {"stride": ones, "padding": ((0, 0),) * len(shape), "dilation": ones}
    for batch, channels, side in itertools.product((1, 32), (16, 64, 512), (12, 200)):
        x, w = (batch, channels, *[side] * len(shape)), (channels, channels, *kernel)
        assert "winograd" not in chosen(x, w, **options)
        if taps <= 3:
            with kernels.use_conv_algorithm("winograd"):
                assert set(chosen(x, w, **options)) == {"winograd"}


@pytest.mark.parametrize(
    "options",
    [{}, {"dilation": 2}, {"stride": 2}, {"groups": 4}, {"groups": 128}],
    ids=["plain", "dilated", "strided", "grouped", "depthwise"],
)
@pytest.mark.sampled
def test_a_causal_convolutions_past_is_exactly_independent_of_its_future(backend, options):
    layer, now = nn.Conv1d(128, 128, 5, **options).init(0), 101
    reach, past = 4 * options.get("dilation", 1), -(-now // options.get("stride", 1))
    x = np.random.default_rng(0).standard_normal((8, 128, 200), "f")

    @jax.jit
    def output_and_gradient(x):
        y, pull_back = jax.vjp(lambda x: layer(jnp.pad(x, ((0, 0), (0, 0), (reach, 0)))), x)
        return y, *pull_back(jnp.zeros_like(y).at[..., :past].set(1))

    y, gradient = jax.device_get(output_and_gradient(x))
    assert gradient[..., :now].any() and not gradient[..., now:].any()
    for future in (1e6, np.nan):
        x[..., now:] = future
        changed, _ = jax.device_get(output_and_gradient(x))
        np.testing.assert_array_equal(changed[..., :past], y[..., :past])
        assert (changed[..., past:] != y[..., past:]).all()


def test_a_strided_image_that_is_causal_along_one_axis_is_not_folded(jax_backend):
    strided = {"x": (8, 128, 64, 64), "w": (128, 128, 4, 4), "stride": (2, 2)}
    assert "folded" in chosen(padding=((1, 1), (1, 1)), **strided)
    for edges in ((3, 0), (2, 0)):
        assert not {"folded", "winograd"} & set(chosen(padding=((1, 1), edges), **strided))


def test_a_large_weight_gets_patches_on_an_image_smaller_than_its_kernel(jax_backend):
    same = {"w": (192, 192, 3, 3), "padding": ((3, 3), (3, 3)), "dilation": (3, 3)}
    assert chosen(x=(16, 192, 4, 4), **same)[:2] == ("patches", "patches")
    assert "patches" not in chosen(x=(16, 192, 16, 16), **same)[:2]


def test_a_wide_kernels_weight_gradient_is_right_on_a_batch_that_does_not_halve(jax_backend):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((33, 24, n, n), "f") for n in (24, 20))
    w, valid = jnp.zeros((24, 24, 5, 5)), ((0, 0), (0, 0))
    ours = jax.jit(jax.grad(lambda w: (conv(x, w, padding=valid) * y).sum()))
    assert chosen(x.shape, w.shape, padding=valid).weight_grad == "winograd"
    assert "stablehlo.while" in ours.lower(w).as_text()
    wanted = jax.grad(lambda w: (jax.lax.conv(x, w, (1, 1), valid) * y).sum())(w)
    np.testing.assert_allclose(ours(w), wanted, atol=1e-4 * abs(wanted).max())


def test_float64_and_the_highest_precision_get_direct_arithmetic(backend):
    with kernels.use_conv_algorithm("winograd"):
        assert "winograd" not in chosen(dtype="float64")
        with jax.default_matmul_precision("highest"):
            assert "winograd" not in chosen()


def test_the_highest_precision_is_exact_on_integers_even_after_a_fast_call(backend):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, v.shape).astype("f") for v in (X, W))
    exact = jax.lax.conv(x, w, (1, 1), "SAME")
    assert not np.array_equal(conv(x, w), exact)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_array_equal(conv(x, w), exact)


def test_the_highest_precision_is_exact_inside_a_folded_convolution(backend):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, s).astype("f") for s in ((9, 32, 35, 38), (48, 32, 7, 7)))
    exact = jax.lax.conv(x, w, (2, 2), ((1, 1), (1, 1)))
    with kernels.use_conv_algorithm("folded"):
        fast = conv(x, w, stride=(2, 2))
        with jax.default_matmul_precision("highest"):
            np.testing.assert_array_equal(conv(x, w, stride=(2, 2)), exact)
    assert 0 < abs(fast - exact).max() <= 1e-4 * abs(exact).max()


def test_an_override_reaches_a_function_that_jit_has_already_traced(backend):
    assert convolutions(gradients, "cpu", X, W) == 0
    with kernels.use_conv_algorithm("xla"):
        assert convolutions(gradients, "cpu", X, W) == 3
        with kernels.use_conv_algorithm(None):
            assert convolutions(gradients, "cpu", X, W) == 0
    assert convolutions(gradients, "cpu", X, W) == 0


def test_an_override_reaches_a_function_that_jit_has_already_run(backend):
    x, w = jnp.zeros((64, 1, 8, 8)).at[0, 0, 0, 0].set(jnp.nan), jnp.ones((1, 1, 3, 3))
    spoiled = jax.jit(lambda: jnp.isnan(conv(x, w)).sum())
    assert spoiled() == 4
    with kernels.use_conv_algorithm("winograd"):
        assert spoiled() > 4  # a NaN fills its tile
    assert spoiled() == 4


def test_gradients_keep_an_override_made_inside_the_function(backend):
    def loss(x, w):
        with kernels.use_conv_algorithm("xla"):
            return (conv(x, w) ** 2).sum()

    assert convolutions(jax.jit(jax.grad(loss, (0, 1))), "cpu", X, W) == 3


def test_an_override_that_does_not_apply_leaves_the_automatic_choice(backend):
    automatic = chosen(dilation=(2, 2))
    with kernels.use_conv_algorithm("winograd"):
        assert chosen(dilation=(2, 2)) == automatic


def test_an_override_stays_in_its_thread(backend):
    seen = []

    def look():
        with kernels.use_backend(backend):
            seen.extend(chosen())

    with kernels.use_conv_algorithm("xla"):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    assert set(seen) == {"winograd"}


def test_an_unknown_algorithm_is_an_error_that_lists_the_known():
    with (
        pytest.raises(ValueError, match=r"'winograd'.*got 'fft'"),
        kernels.use_conv_algorithm("fft"),
    ):
        pass


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_xlas_own_convolution(backend, platform):
    assert set(chosen(platform=platform)) == {"xla"}
    text = jax.export.export(gradients, platforms=[platform])(X, W).mlir_module()
    assert text.count("stablehlo.convolution") == 3
    assert not any(op in text for op in ("dot_general", "scatter", "barrier"))
    members = [jax.ShapeDtypeStruct((4, *v.shape), "f") for v in (X, W)]
    text = jax.export.export(jax.jit(jax.vmap(gradients)), platforms=[platform])(*members)
    assert "stablehlo.while" not in text.mlir_module()


def test_an_export_for_any_batch_size_runs(backend):
    def net(x):
        y = kernels.batch_norm(conv(x, jnp.ones((3, 2, 3, 3)), jnp.ones(3)), None, None, eps=1e-5)[
            0
        ]
        return kernels.max_pool(
            y, window=(2, 2), stride=(2, 2), padding=((0, 0),) * 2, dilation=(1, 1)
        )

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 6, 4"), "f")
    exported = jax.export.export(jax.jit(net))(shape)
    x = np.random.default_rng(0).standard_normal((5, 2, 6, 4), "f")
    np.testing.assert_allclose(exported.call(x), net(x), atol=1e-5)
