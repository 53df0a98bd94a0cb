"""A causal layer's past does not change by one bit, whatever its future holds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import kernels, nn
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm.conv.winograd_matrices import transforms
from pytreenet.nn import functional as F

FUTURES = -9999, 1e9, np.inf, np.nan


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def filled(layer):
    """The layer in eval mode with small random arrays, which takes no compilation."""
    generator, shapes = np.random.default_rng(0), jax.eval_shape(lambda: layer.init(0))

    def draw(like):
        lowest = 0 if like.ndim == 1 else -0.1  # A vector may hold variances.
        return generator.uniform(lowest, 0.1, like.shape).astype(like.dtype)

    return jax.tree.map(draw, shapes).eval()


def assert_causal(function, x, axis, outputs_before=lambda now: now, nows=(9, 10, 11, 12)):
    """Spoil x from each of `nows` on. Four in a row cut a tile at each of its places."""
    function = jax.jit(function)
    clean = np.moveaxis(function(x), axis, 0)
    assert np.isfinite(clean).all()
    for now, future in itertools.product(nows, FUTURES):
        spoiled, past = x.copy(), outputs_before(now)
        np.moveaxis(spoiled, axis, 0)[now:] = future
        found = np.moveaxis(function(spoiled), axis, 0)
        assert np.array_equal(found[:past], clean[:past]), f"{future} from {now} on"
        if np.isnan(future):
            assert np.isnan(found[past]).any(), f"the NaN at {now} is lost"


def test_a_left_padded_conv1d_does_not_see_its_future(backend):
    layer = filled(nn.Conv1d(128, 128, 3))
    assert_causal(lambda x: layer(F.pad(x, (2, 0))), normal(16, 128, 256), 2, nows=(101, 102))


def causal_convolution(style, kernel, time, stride=1, groups=1):
    """A function that is causal along the spatial axis `time`, written in one of the usual ways."""
    rank, reach, weight = len(kernel), kernel[time] - 1, normal(48, 48 // groups, *kernel, seed=1)

    def along_time(value, others):
        return [value if axis == time else other for axis, other in enumerate(others)]

    halves, nothing = [k // 2 for k in kernel], [(0, 0)] * rank
    edges = along_time((reach, 0), [(half, half) for half in halves])
    options = {"stride": along_time(stride, [1] * rank), "groups": groups}
    conv, transposed = (getattr(F, f"{name}{rank}d") for name in ("conv", "conv_transpose"))

    def chomped(y, length):
        return jax.lax.slice_in_dim(y, 0, length, axis=2 + time)

    def function(x):
        length = x.shape[2 + time]
        match style:
            case "F.pad":
                return conv(F.pad(F.relu(x), sum(reversed(edges), ())), weight, **options)
            case "jnp.pad":
                return conv(jnp.pad(F.relu(x), [(0, 0), (0, 0), *edges]), weight, **options)
            case "time apart":
                x = jnp.pad(x, [(0, 0), (0, 0), *along_time((reach, 0), nothing)], "edge")
                return conv(x, weight, padding=along_time(0, halves), **options)
            case "half apart":
                apart = along_time((reach - halves[time], 0), nothing)
                y = conv(F.pad(x, sum(reversed(apart), ())), weight, padding=halves, **options)
                return chomped(y, length // stride)
            case "chomp":
                y = conv(x, weight, padding=along_time(reach, halves), **options)
                return chomped(y, length // stride)
            case "transposed":
                y = transposed(x, weight, padding=along_time(0, halves), **options)
                return chomped(y, length * stride)

    return function


@pytest.mark.parametrize(
    ("style", "kernel", "time", "stride", "groups"),
    [
        ("jnp.pad", (3, 3), 0, 1, 1),
        ("F.pad", (5, 5), 1, 1, 1),
        ("time apart", (3, 3, 3), 0, 1, 1),
        ("half apart", (3, 3), 1, 1, 1),
        ("chomp", (3, 4), 1, 1, 1),
        ("chomp", (5, 5), 0, 2, 1),
        ("chomp", (3, 3), 1, 2, 48),
        ("transposed", (5, 5), 1, 2, 1),
        ("transposed", (5,), 0, 3, 48),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_a_causal_convolution_does_not_see_its_future(backend, style, kernel, time, stride, groups):
    function = causal_convolution(style, kernel, time, stride, groups)
    x = normal(*(2, 48, 16, 12, 12) if len(kernel) == 3 else (4, 48, *[24] * len(kernel)))

    def outputs_before(now):
        return now * stride if style == "transposed" else -(-now // stride)

    assert_causal(function, x, 2 + time, outputs_before)


@pytest.mark.long
def test_short_tiles_are_right_and_send_no_gradient_to_the_future(backend):
    x, w, dy = normal(4, 64, 23, 20), normal(64, 64, 4, 3, seed=1), normal(4, 64, 26, 20, seed=2)
    dy[:, :, 9:] = 0
    options = {"stride": (1, 1), "padding": ((3, 3), (1, 1)), "dilation": (1, 1), "groups": 1}
    assert set(kernels.conv_algorithms(x.shape, w.shape, **options)) == {"winograd"}

    def three_maps(conv):
        return jax.jit(lambda x, w, dy: (conv(x, w), *jax.vjp(conv, x, w)[1](dy)))(x, w, dy)

    ours = three_maps(lambda x, w: kernels.conv(x, w, **options))
    theirs = three_maps(lambda x, w: jax.lax.conv(x, w, (1, 1), options["padding"]))
    for found, wanted in zip(ours, map(np.array, theirs), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * abs(wanted).max())
    assert not np.array(ours[1])[:, :, 9:].any()


@pytest.mark.parametrize("taps", range(2, 8))
def test_in_a_winograd_tile_of_two_each_output_reads_only_its_own_window(taps):
    inputs, weights, outputs = transforms(2, taps)
    reads = (outputs.T != 0) @ (inputs != 0)
    assert reads.tolist() == [[True] * taps + [False], [False] + [True] * taps]
    x, w = normal(taps + 1), normal(taps, seed=1)
    found = outputs.T @ ((weights @ w) * (inputs @ x))
    np.testing.assert_allclose(found, np.correlate(x, w), atol=1e-5)


def convolved(x):
    return F.conv2d(x, normal(2, 2, 3, 3), normal(2))


def normalized(x):
    return F.batch_norm(x, np.zeros(2, np.float32), np.ones(2, np.float32))


@pytest.mark.parametrize(
    ("before", "padding", "time_axes"),
    [
        (nn.Identity(), 1, ()),
        (lambda x: F.relu(convolved(x)), 0, ()),
        (lambda x: F.max_pool2d(F.relu(normalized(convolved(x))), 2), 0, ()),
        (nn.ReLU(), 0, (0, 1)),
        (lambda x: F.relu(2 * F.pad(x, (1, 1, 2, 0))), 0, (0, 1)),
        (lambda x: F.relu(normalized(F.pad(x, (1, 1, 2, 0)))), 0, (0,)),
        (lambda x: F.relu(convolved(F.pad(x, (3, 1, 4, 0)))), 0, (0,)),
        (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), 0, ()),
        (nn.Identity(), 0, (0, 1)),
        (nn.ReLU(), (1, 2), (1,)),
        (lambda x: F.relu(F.pad(x, (1, 1, 2, 0))), 0, (0,)),
        (lambda x: F.relu(convolved(x[..., 1:])), 0, (0, 1)),
    ],
)
def test_only_an_axis_that_may_be_time_gets_short_tiles(backend, before, padding, time_axes):
    def geometries(jaxpr):
        for equation in jaxpr.eqns:
            yield from (each for each in equation.params.values() if isinstance(each, Geometry))
            if "jaxpr" in equation.params:
                yield from geometries(equation.params["jaxpr"])

    weight = normal(2, 2, 3, 3)
    jaxpr = jax.make_jaxpr(lambda x: F.conv2d(before(x), weight, padding=padding))
    assert [g.time_axes for g in geometries(jaxpr(normal(1, 2, 8, 8)))][-1] == time_axes


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.long
def test_a_left_padded_pool_does_not_see_its_future(backend, pool):
    assert_causal(lambda x: pool(F.pad(x, (2, 0)), 3, 1), normal(4, 16, 9, 24), 3)


def masks(length):
    visible = np.tri(length, dtype=bool)
    return {
        "is_causal": {"is_causal": True},
        "boolean": {"attn_mask": visible},
        "float": {"attn_mask": np.where(visible, 0, -np.inf).astype("f")},
    }


@pytest.mark.parametrize(("mask", "length"), [("is_causal", 530), ("boolean", 40), ("float", 40)])
@pytest.mark.sampled
def test_causal_attention_does_not_see_its_future(backend, mask, length):
    def attend(x):
        q, k, v = x[:, :4], x[:, 4:6], x[:, 6:, :, :5]
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **masks(length)[mask])

    assert_causal(attend, normal(1, 8, length, 20), 2, nows=(1, length - 9))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_spoils_just_the_queries_that_see_its_key(backend, value):
    q, k, v = normal(3, 2, 2, 40, 20)
    v[1, 0, 17, 19] = value
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    expected = np.zeros(y.shape, bool)
    expected[1, 0, 17:] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize("queries", [1, 24])
@pytest.mark.sampled
def test_keys_that_are_padding_have_no_effect(backend, queries):
    layer, query = filled(nn.MultiheadAttention(16, 2)), normal(queries, 4, 16)
    is_padding = np.broadcast_to(np.arange(30) >= 21, (4, 30))
    attend = jax.jit(lambda memory: layer(query, memory, memory, is_padding))
    memory = normal(30, 4, 16, seed=1)
    clean = jax.device_get(attend(memory))
    for future in FUTURES:
        memory[21:] = future
        assert all(map(np.array_equal, attend(memory), clean))


SEQUENCE_LAYERS = {
    "lstm": (nn.LSTM(16, 24, 2), lambda layer, x: layer(x)[0]),
    "encoder": (nn.TransformerEncoderLayer(16, 2, 32), lambda layer, x: layer(x, is_causal=True)),
    "decoder": (
        nn.TransformerDecoderLayer(16, 2, 32, norm_first=True),
        lambda layer, x: layer(x, normal(5, 4, 16), masks(len(x))["float"]["attn_mask"]),
    ),
}


@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
@pytest.mark.sampled
def test_a_causal_sequence_layer_does_not_see_its_future(backend, name):
    layer, call = SEQUENCE_LAYERS[name]
    layer = filled(layer)
    assert_causal(lambda x: call(layer, x), normal(24, 4, 16), 0)


@pytest.mark.long
def test_gpt2_does_not_see_a_later_token_whose_embedding_is_nan(backend):
    model = filled(ptn.models.GPT2(11, n_positions=32, n_embd=16, n_layer=2, n_head=2))
    logits, ids = jax.jit(lambda ids: model(ids)), np.random.default_rng(0).integers(0, 11, (4, 32))
    clean = np.array(logits(ids))
    ids[:, 19] = 11  # An id out of range gives a row of NaN.
    found = np.array(logits(ids))
    assert np.array_equal(found[:, :19], clean[:, :19]) and np.isnan(found[:, 19:]).all()
