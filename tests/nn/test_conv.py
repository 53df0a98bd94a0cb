import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import functional as F


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def loaded(layer):
    return layer.load_state_dict({name: normal(*v.shape) for name, v in layer.named_parameters()})


def correlate(x, layer, stride=1, dilation=1, groups=1):
    """The definition, one tap at a time, on an input that is padded already."""
    weight, bias = np.asarray(layer.weight), np.asarray(layer.bias)
    kernel, y = weight.shape[2:], 0
    for tap in np.ndindex(kernel):
        axes = zip(tap, kernel, x.shape[2:], strict=True)
        seen = x[
            ..., *(slice(t * dilation, n - (k - 1 - t) * dilation, stride) for t, k, n in axes)
        ]
        pairs = zip(np.split(seen, groups, 1), np.split(weight[..., *tap], groups), strict=True)
        y = y + np.concatenate([np.einsum("ni...,oi->no...", a, w) for a, w in pairs], 1)
    return y + bias.reshape(-1, *[1] * len(kernel))


@pytest.mark.parametrize("kernel", [(3,), (3, 2), (2, 1, 3)])
def test_conv_is_a_cross_correlation(kernel):
    rank = len(kernel)
    layer = loaded(getattr(nn, f"Conv{rank}d")(4, 6, kernel, 2, 1, 2, 2))
    x = normal(2, 4, *(8, 5, 6)[:rank])
    wanted = correlate(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * rank), layer, 2, 2, 2)
    np.testing.assert_allclose(layer(x), wanted, atol=1e-4)
    function = getattr(F, f"conv{rank}d")
    np.testing.assert_allclose(function(x, layer.weight, layer.bias, 2, 1, 2, 2), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")],
)
def test_same_padding_puts_the_odd_pixel_last_in_every_mode(mode, numpy_mode):
    layer, x = (
        loaded(nn.Conv2d(2, 3, (4, 3), padding="same", padding_mode=mode)),
        normal(1, 2, 6, 5),
    )
    wanted = correlate(np.pad(x, [(0, 0), (0, 0), (1, 2), (1, 1)], numpy_mode), layer)
    np.testing.assert_allclose(layer(x), wanted, atol=1e-4)


def test_conv_takes_any_number_of_batch_axes():
    layer, x = loaded(nn.Conv1d(2, 3, 3, padding="valid")), normal(6, 2, 7)
    wanted = correlate(x, layer)
    np.testing.assert_allclose(layer(x[0]), wanted[0], atol=1e-4)
    np.testing.assert_allclose(layer(x.reshape(2, 3, 2, 7)), wanted.reshape(2, 3, 3, 5), atol=1e-4)


def test_conv_takes_integer_pixels():
    layer, x = loaded(nn.Conv1d(1, 2, 2)), np.uint8([[[255, 200, 3]]])
    np.testing.assert_allclose(layer(x), correlate(x.astype(float), layer), rtol=1e-4)


def test_conv_transpose_does_not_flip_its_kernel():
    layer = nn.ConvTranspose1d(1, 1, 2, 2, bias=False).load_state_dict({"weight": [[[1, 10]]]})
    assert layer([[1.0, 2.0]]).tolist() == [[1, 10, 2, 20]]


@pytest.mark.parametrize("kernel", [(3,), (3, 2), (2, 3, 2)])
def test_conv_transpose_adds_a_kernel_for_each_pixel(kernel):
    rank, size = len(kernel), (4, 3, 2)[: len(kernel)]
    layer = loaded(getattr(nn, f"ConvTranspose{rank}d")(3, 2, kernel, 2, 1, 1))
    x, full = (
        normal(3, *size),
        np.zeros((2, *(2 * n + k - 1 for n, k in zip(size, kernel, strict=True)))),
    )
    for pixel in np.ndindex(size):
        patch = (slice(2 * p, 2 * p + k) for p, k in zip(pixel, kernel, strict=True))
        full[:, *patch] += np.tensordot(x[:, *pixel], layer.weight, 1)
    wanted = full[:, *[slice(1, -1)] * rank] + np.reshape(layer.bias, (2, *[1] * rank))
    np.testing.assert_allclose(layer(x), wanted, atol=1e-4)
    function = getattr(F, f"conv_transpose{rank}d")
    np.testing.assert_allclose(function(x, layer.weight, layer.bias, 2, 1, 1), wanted, atol=1e-4)


def test_output_size_picks_among_the_sizes_that_the_stride_allows():
    layer, x = loaded(nn.ConvTranspose2d(1, 2, 3, (2, 3))), normal(1, 1, 4, 3)
    for size in [(10, 9), (1, 2, 9, 11)]:
        assert jax.eval_shape(lambda size=size: layer(x, size)).shape == (1, 2, *size[-2:])
    with pytest.raises(ValueError, match=r"output_size must be from \(9, 9\) to \(10, 11\)"):
        layer(x, output_size=(11, 9))


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [
        (nn.Conv2d(40, 60, (3, 2), groups=2), 20 * 6),
        (nn.LazyConv2d(60, (3, 2), groups=2), 20 * 6),
        (nn.ConvTranspose2d(40, 60, (3, 2), groups=2), 30 * 6),
    ],
)
def test_weight_and_bias_start_uniform_within_one_over_root_fan_in(layer, fan_in):
    layer = layer.init(0, np.zeros((40, 4, 4)))
    weight, bias = np.asarray(layer.weight) * fan_in**0.5, np.asarray(layer.bias) * fan_in**0.5
    assert 0.99 < abs(weight).max() <= 1 and 0.9 < abs(bias).max() <= 1
    assert weight.std() == pytest.approx(3**-0.5, rel=0.03)
    assert (layer.in_channels, layer.out_channels, layer.kernel_size) == (40, 60, (3, 2))


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
def test_jaxs_initialisers_scale_by_the_true_fan_in(cls):
    he = jax.nn.initializers.variance_scaling(2, "fan_in", "uniform")
    layer = cls(20, 60, (3, 2), weight_init=he, bias_init=jax.nn.initializers.ones).init(0)
    assert np.std(np.asarray(layer.weight)) == pytest.approx((2 / 120) ** 0.5, rel=0.03)
    assert layer.bias.tolist() == [1] * 60


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_lazy_conv_is_a_conv_once_it_has_weights(rank):
    conv, x = loaded(getattr(nn, f"Conv{rank}d")(2, 3, 2)), normal(1, 2, *(4, 3, 2)[:rank])
    lazy = getattr(nn, f"LazyConv{rank}d")(3, 2)
    with pytest.raises(RuntimeError, match="init"):
        lazy(x)
    lazy = lazy.load_state_dict(conv.state_dict())
    assert isinstance(lazy, type(conv))
    np.testing.assert_allclose(lazy(x), correlate(x, conv), atol=1e-4)


def test_dtype_and_device_reach_the_parameters():
    device = jax.devices()[1]
    layer = nn.LazyConv1d(2, 3, device=device, dtype=jnp.bfloat16).init(0, normal(1, 5))
    assert {(p.dtype.name, p.device) for p in layer.parameters()} == {("bfloat16", device)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2d(0, 4, 3), "in_channels must be at least 1"),
        (lambda: nn.Conv2d(None, 4, 3), "in_channels must be an int"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "in_channels must be a multiple of groups=2"),
        (lambda: nn.LazyConv2d(3, 3, groups=2), "out_channels must be a multiple of groups=2"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "kernel_size must be one number or a tuple of 2"),
        (lambda: nn.Conv2d(3, 4, 2.5), "kernel_size must be an int"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride must be at least 1"),
        (lambda: nn.Conv2d(3, 4, 3, padding=-1), "padding must be at least 0"),
        (lambda: nn.Conv2d(3, 4, 3, padding="full"), "padding must be one of"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), "needs a stride of 1"),
        (lambda: nn.Conv2d(3, 4, 3, padding_mode="edge"), "padding_mode must be one of"),
        (lambda: nn.Conv2d(3, 4, 3, bias="no"), "bias must be True or False"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, 2, output_padding=2), "less than the stride"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, padding="same"), "padding must be an int"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, padding_mode="reflect"), "padding_mode"),
    ],
)
def test_an_impossible_argument_fails_at_construction(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Conv2d(3, 4, 3), (2, 5, 8, 7), r"\(\.\.\., 3, height, width\), got \(2, 5, 8, 7\)"),
        (nn.Conv2d(3, 4, 3), (2, 8, 7, 3), r"channels-last. Use jnp.moveaxis\(x, -1, -3\)"),
        (nn.Conv2d(1, 4, 3), (5, 8, 7), r"jnp.expand_dims\(x, -3\)"),
        (nn.Conv2d(3, 4, 3), (3, 7), r"got \(3, 7\)"),
        (nn.Conv2d(3, 4, 5, padding=(1, 0)), (3, 4, 4), r"at least \(3, 5\)"),
        (nn.Conv1d(1, 1, 3, padding=3, padding_mode="reflect"), (1, 3), "at least 4, got 3"),
        (nn.ConvTranspose2d(3, 4, 3), (2, 8, 7, 3), "channels-last"),
        (nn.ConvTranspose1d(3, 4, 2, padding=2), (3, 2), "leaves no output"),
    ],
)
def test_a_wrong_input_gives_expected_against_received(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        loaded(layer)(np.zeros(shape))


def test_a_lazy_conv_refuses_channels_that_its_groups_do_not_divide():
    with pytest.raises(ValueError, match="multiple of groups=2, got 3"):
        nn.LazyConv1d(4, 3, groups=2).init(0, np.zeros((3, 8)))


def test_the_function_refuses_a_bias_that_would_broadcast():
    with pytest.raises(ValueError, match=r"bias of shape \(4,\), got \(1,\)"):
        F.conv1d(normal(2, 5), normal(4, 2, 3), normal(1))


def test_repr_shows_the_options_that_are_not_defaults():
    assert repr(loaded(nn.Conv2d(2, 4, 3, padding=1, groups=2, bias=False))) == (
        "Conv2d(2, 4, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), groups=2, bias=False)"
    )
