import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from pytreenet import nn
from pytreenet.nn.functional import scaled_dot_product_attention as attention


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


Q, K, V = random(2, 4, 3, 6), random(2, 4, 5, 6), random(2, 4, 5, 7)
X, MEMORY = random(2, 3, 8), random(2, 5, 8)
ALLOWED = np.array([[1, 0, 1, 1, 0], [0, 1, 0, 0, 0], [1, 1, 1, 0, 1]], bool)
CAUSAL = np.tri(3, 5, dtype=bool)


def close(actual, expected, tolerance=1e-5):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == wanted.shape
        assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def filled(layer):
    rng = np.random.default_rng(1)
    shapes = {name: array.shape for name, array in layer.named_parameters()}
    return layer.load_state_dict({k: rng.uniform(-0.7, 0.7, v) for k, v in shapes.items()})


def additive(allowed):
    return np.where(allowed, 0, -np.inf)


def numpy_weights(q, k, added=0, scale=None):
    powers = np.exp(q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + added)
    return powers / powers.sum(-1, keepdims=True)


def numpy_heads(layer, query, key, value, added):
    """One example, a head at a time. `added` is `(heads, L, S)`."""
    p = {name: np.asarray(array, "f8") for name, array in layer.state_dict().items()}
    matrices = [p.get(f"{name}_proj_weight") for name in "qkv"]
    matrices = p["in_proj_weight"].reshape(3, 8, 8) if "in_proj_weight" in p else matrices
    biases = p.get("in_proj_bias", np.zeros(24)).reshape(3, 8)
    q, k, v = (x @ w.T + b for x, w, b in zip([query, key, value], matrices, biases, strict=True))
    if "bias_k" in p:
        k, v = np.vstack([k, p["bias_k"][0]]), np.vstack([v, p["bias_v"][0]])
    if layer.add_zero_attn:
        k, v = np.vstack([k, np.zeros(8)]), np.vstack([v, np.zeros(8)])
    added = np.pad(added, [(0, 0), (0, 0), (0, len(k) - len(key))])
    heads = [slice(0, 4), slice(4, 8)]
    weights = [numpy_weights(q[:, h], k[:, h], a) for h, a in zip(heads, added, strict=True)]
    joined = np.hstack([w @ v[:, h] for w, h in zip(weights, heads, strict=True)])
    return joined @ p["out_proj.weight"].T + p.get("out_proj.bias", 0), np.stack(weights)


@pytest.mark.parametrize(
    "options, added",
    [
        ({}, 0),
        ({"scale": 0.9}, 0),
        ({"attn_mask": ALLOWED}, additive(ALLOWED)),
        ({"attn_mask": random(4, 1, 5)}, random(4, 1, 5)),
        ({"is_causal": True}, additive(CAUSAL)),
        ({"is_causal": True, "attn_mask": ALLOWED}, additive(CAUSAL & ALLOWED)),
    ],
)
def test_attention_follows_its_formula(options, added):
    close(attention(Q, K, V, **options), numpy_weights(Q, K, added, options.get("scale")) @ V)


def test_attention_has_the_derivatives_of_the_plain_formula():
    def plain(q, k, v, mask):
        return jax.nn.softmax(q @ k.mT / 6**0.5 + mask) @ v

    def derivatives(function):
        first = jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2, 3))
        return jax.jit(lambda *args: jax.jvp(first, args, args))(Q, K, V, random(2, 1, 3, 5))

    close(derivatives(attention), derivatives(plain))


def test_leading_axes_broadcast_or_may_be_absent():
    close(attention(Q, K[0, :1], V[0, 0]), numpy_weights(Q, K[0, 0]) @ V[0, 0])
    close(attention(Q[0, 0], K[0, 0], V[0, 0]), numpy_weights(Q[0, 0], K[0, 0]) @ V[0, 0])


def test_grouped_queries_share_key_heads_in_runs():
    expected = numpy_weights(Q, K[:, [0, 0, 1, 1]]) @ V[:, [0, 0, 1, 1]]
    close(attention(Q, K[:, :2], V[:, :2], enable_gqa=True), expected)


@pytest.mark.parametrize("form", [np.array, additive])
def test_a_query_that_sees_no_key_gives_zeros_and_leaves_the_other_rows_alone(form):
    @jax.jit
    def run(q, mask):
        output, back = jax.vjp(lambda *args: attention(*args, mask), q, K, V)
        return output, *back(jnp.ones_like(output))

    output, dq, *others = run(Q, form(ALLOWED & np.array([[True], [False], [True]])))
    assert_array_equal(output[:, :, 1], 0)
    assert_array_equal(dq[:, :, 1], 0)
    close((output[:, :, ::2], dq[:, :, ::2], *others), run(Q[:, :, ::2], form(ALLOWED[::2])))


def test_scores_that_overflow_half_precision_are_kept_in_float32():
    q, k = np.full((1, 4), 300, "f2"), np.array([[300] * 4, [299] * 4], "f2")
    output = attention(q, k, np.array([[2], [5]], "f2"))
    assert output.dtype == jnp.float16 and output.item() == 2


def test_attention_dropout_zeroes_weights_and_rescales_the_rest():
    q, identity = np.zeros((100, 2)), np.eye(100)
    weights = attention(q, q, identity, dropout_p=0.75, rng=jax.random.key(0))
    assert abs((weights == 0).mean() - 0.75) < 0.02
    assert_allclose(weights[weights != 0], 0.04, rtol=1e-6)
    with pytest.raises((TypeError, ValueError, RuntimeError), match="rng="):
        attention(q, q, identity, dropout_p=0.75)


@pytest.mark.parametrize(
    "args, options, error, message",
    [
        ((Q, V, V), {}, ValueError, r"Expected a query .* got \(2, 4, 3, 6\), \(2, 4, 5, 7\)"),
        ((Q, K[:, :2], V[:, :2]), {}, ValueError, "enable_gqa=True"),
        ((Q, K[:, :3], V[:, :3]), {"enable_gqa": True}, ValueError, "divide"),
        ((Q, K, V, ALLOWED.T), {}, ValueError, r"broadcasts to \(2, 4, 3, 5\), got \(5, 3\)"),
        ((Q[:1], K[:1], V[:1], random(2, 1, 3, 5)), {}, ValueError, "broadcasts to"),
        ((Q, K, V, ALLOWED.astype(int)), {}, TypeError, r"astype\(bool\)"),
        ((Q, K, V), {"dropout_p": -0.1}, ValueError, "dropout_p"),
    ],
)
def test_attention_refuses_inputs_that_do_not_fit(args, options, error, message):
    with pytest.raises(error, match=message):
        attention(*args, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False}, {"kdim": 5, "vdim": 7}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
def test_multihead_attention_matches_numpy_in_every_layout(options):
    layer = filled(nn.MultiheadAttention(8, 2, batch_first=True, **options))
    inputs = X, MEMORY[..., : layer.kdim], -MEMORY[..., : layer.vdim]
    padding, scores = ~ALLOWED[::2], random(4, 3, 5)
    added = scores.reshape(2, 2, 3, 5) + additive(~padding)[:, None, None] + additive(CAUSAL)
    examples = [numpy_heads(layer, *example) for example in zip(*inputs, added, strict=True)]
    output, weights = map(np.stack, zip(*examples, strict=True))

    def run(layer, inputs, padding, scores, average):
        return jax.jit(lambda: layer(*inputs, padding, True, scores, average, is_causal=True))()

    close(run(layer, inputs, padding, scores, False), (output, weights))
    close(run(layer, [x[1] for x in inputs], padding[1], scores[2:], False), examples[1])
    layer, inputs = layer.replace(batch_first=False), [x.swapaxes(0, 1) for x in inputs]
    close(run(layer, inputs, padding, scores, True), (output.swapaxes(0, 1), weights.mean(1)))


def test_a_true_entry_hides_a_key_from_multihead_attention():
    layer = filled(nn.MultiheadAttention(8, 2, batch_first=True))
    _, weights = layer(X, MEMORY, MEMORY, attn_mask=~ALLOWED)
    assert_array_equal(weights > 0, [ALLOWED, ALLOWED])
    assert layer(X, MEMORY, MEMORY, need_weights=False)[1] is None


def test_an_example_that_is_all_padding_gives_the_output_bias_and_finite_gradients():
    layer = filled(nn.MultiheadAttention(8, 2, batch_first=True))
    padding = np.array([[True] * 3, [False] * 3])
    output, weights = layer(X, X, X, padding)
    assert_array_equal(weights[0], 0)
    close(output[0], np.tile(layer.out_proj.bias, (3, 1)))
    close(output[1], numpy_heads(layer, X[1], X[1], X[1], np.zeros((2, 3, 3)))[0])
    grads = jax.jit(jax.grad(lambda m, x: m(x, x, x, padding)[0].sum(), (0, 1)))(layer, X)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


def test_multihead_dropout_draws_only_in_training():
    layer = filled(nn.MultiheadAttention(8, 2, dropout=0.5))
    _, whole = layer.eval()(X, X, X, average_attn_weights=False)
    _, dropped = layer(X, X, X, average_attn_weights=False, rng=0)
    assert 0 < (dropped == 0).mean() < 1
    close(dropped, np.where(dropped == 0, 0, 2 * whole))
    with pytest.raises(RuntimeError, match="rng="):
        layer(X, X, X)


def test_multihead_attention_starts_xavier_uniform_with_zero_biases():
    layer = pickle.loads(pickle.dumps(nn.MultiheadAttention(96, 2, add_bias_kv=True))).init(0)
    assert 0.124 < abs(layer.in_proj_weight).max() <= (6 / (96 + 288)) ** 0.5
    assert 0.101 < abs(layer.out_proj.weight).max() <= 96**-0.5
    assert not layer.in_proj_bias.any() and not layer.out_proj.bias.any()
    assert abs(np.std([layer.bias_k, layer.bias_v]) * 96**0.5 - 1) < 0.2


def test_autocast_narrows_multihead_attention():
    layer = filled(nn.MultiheadAttention(8, 2, add_bias_kv=True))
    narrow, _ = jax.jit(layer.autocast(jnp.bfloat16))(X, X, X)
    assert narrow.dtype == jnp.bfloat16
    close(narrow.astype("f4"), jax.jit(layer)(X, X, X)[0], 0.05)


def test_a_batch_sharded_over_explicit_axes_gives_the_same_gradients():
    layer = filled(nn.MultiheadAttention(8, 2, add_bias_kv=True, batch_first=True))
    run = jax.jit(jax.grad(lambda m, x, pad: jnp.sin(m(x, x, x, pad, is_causal=True)[0]).sum()))
    expected = run(layer, MEMORY, ALLOWED[:2])
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        close(run(layer, *jax.device_put((MEMORY, ALLOWED[:2]), P("data"))), expected)


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((X[..., :7], X, X), {}, r"query \(batch, L, 8\).* got \(2, 3, 7\)"),
        ((X, MEMORY[:1], MEMORY[:1]), {}, r"got \(2, 3, 8\), \(1, 5, 8\)"),
        ((X, X, MEMORY), {}, "Expected a query"),
        ((X[0], X, X), {}, "Expected a query"),
        ((X, X, X), {"key_padding_mask": np.zeros((3, 2))}, r"\(2, 3\), got \(3, 2\)"),
        (
            (X, X, X),
            {"attn_mask": np.zeros((2, 3, 3))},
            r"\(3, 3\) or \(4, 3, 3\), got \(2, 3, 3\)",
        ),
    ],
)
def test_a_wrong_shape_gives_expected_against_received(args, options, message):
    with pytest.raises(ValueError, match=message):
        filled(nn.MultiheadAttention(8, 2, batch_first=True))(*args, **options)


def test_a_stack_of_models_needs_vmap():
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), filled(nn.MultiheadAttention(8, 2)))
    with pytest.raises(ValueError, match="vmap"):
        stack(X, X, X)


@pytest.mark.parametrize("options", [{"num_heads": 3}, {"dropout": 2}, {"kdim": 0}], ids=str)
def test_an_impossible_argument_fails_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nn.MultiheadAttention(**{"embed_dim": 8, "num_heads": 2} | options)
