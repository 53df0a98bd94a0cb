"""Attention on both back ends: its memory, its causality, and every transform of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pytreenet import kernels, nn
from pytreenet.kernels import attention_cudnn
from pytreenet.nn import functional as F
from pytreenet.nn.functional import scaled_dot_product_attention as attention

pytestmark = pytest.mark.sampled

LONG = 523  # so many queries and keys are cut into blocks by JAX too, with a shorter last one


def normal(*shapes, dtype="f"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "f").astype(dtype) for shape in shapes]


def assert_close(actual, expected, tolerance=2e-5):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == e.shape
        a, e = np.asarray(a, "d"), np.asarray(e, "d")
        bound = tolerance * np.abs(e).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=bound, equal_nan=False)


def formula(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, rng=None):
    k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += jnp.broadcast_to(mask, scores.shape)
    seen = jnp.broadcast_to(np.tri(*scores.shape[-2:], dtype=bool), scores.shape)
    weights = jax.nn.softmax(scores, where=seen if is_causal else None)
    return F.dropout(weights, dropout_p, rng=rng) @ v


def gradient(function):
    """The gradient of a loss in every argument."""
    return lambda *arrays: jax.grad(lambda each: jnp.sin(function(*each)).sum())(arrays)


def kernel_calls(function, *arrays):
    return jax.jit(function).lower(*arrays).as_text().count("custom_call @pytreenet_attention")


def temporary_mib(function, *arrays):
    return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes / 2**20


def test_a_long_input_has_the_gradients_of_the_formula(compiled):
    arrays = normal((2, 4, LONG, 4), (2, 2, LONG, 4), (2, 2, LONG, 3), (4, LONG, LONG))
    options = {"dropout_p": 0.2, "is_causal": True, "rng": 5}
    ours = jax.jit(gradient(functools.partial(attention, enable_gqa=True, **options)))
    expected = jax.jit(gradient(functools.partial(formula, **options)))(*arrays)
    assert_close(ours(*arrays), expected)
    with kernels.use_backend("jax"):
        assert_close(ours(*arrays), expected)


def test_the_gradient_of_a_long_input_takes_little_memory(backend):
    def attend(q, k, v, padding):
        return attention(q, k, v, padding > 0, 0.1, is_causal=True, rng=0)

    x, padding = (jax.ShapeDtypeStruct(shape, "f") for shape in [(1, 8, 4096, 64), (4096,)])
    assert temporary_mib(gradient(attend), x, x, x, padding) < 128


def test_multihead_attention_holds_no_weights_that_nothing_reads(backend):
    layer = nn.MultiheadAttention(64, 8, batch_first=True).init(0)
    x = jax.ShapeDtypeStruct((1, 4096, 64), "f")
    assert temporary_mib(lambda layer, x: layer(x, x, x)[0], layer, x) < 128


def test_the_past_of_a_causal_layer_is_exactly_independent_of_its_future(backend):
    @jax.jit
    def past(x):
        y, back = jax.vjp(lambda x: layer(x, is_causal=True)[:, :301], x)
        return y, *back(jnp.cos(y))

    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True).init(0)
    x, other = normal((1, LONG, 8), (1, LONG, 8))
    before, after = past(x), past(np.concatenate([x[:, :301], 1e3 * other[:, 301:]], 1))
    for first, second in zip(before, after, strict=True):
        np.testing.assert_array_equal(first, second)
    assert not before[1][:, 301:].any()


def test_self_attention_is_read_where_one_projection_leaves_it(compiled):
    layer = nn.MultiheadAttention(12, 3, dropout=0.3).init(0)
    (x,) = normal((17, 19, 12))
    step = gradient(lambda layer, x: layer(x, x, x, need_weights=False, rng=1)[0])
    text, found = jax.jit(step).lower(layer, x).as_text(), jax.jit(step)(layer, x)
    assert text.count("custom_call @pytreenet_attention") == 2
    assert not [line for line in text.splitlines() if "transpose" in line and "x3x" in line]
    with kernels.use_backend("jax"):
        assert_close(found, jax.jit(step)(layer, x))


def test_the_weights_of_multihead_attention_are_those_that_made_its_output(compiled):
    layer = nn.MultiheadAttention(8, 1, dropout=0.4, bias=False).init(0)
    (x,) = normal((70, 8))
    output, weights = layer(x, x, x, rng=2)
    assert_close(output, weights @ x @ layer.in_proj_weight[16:].T @ layer.out_proj.weight.T)


def test_a_few_queries_are_left_to_xla(compiled):
    q, k = normal((8, 64, 16), (8, 1024, 16))
    assert kernel_calls(attention, q, k, k) == 1
    assert kernel_calls(attention, q[:, :1], k, k) == 0


def scanned(f):
    return gradient(lambda q, k, v: jax.lax.scan(lambda x, _: (f(x, k, v), None), q, length=2)[0])


TRANSFORMS = {
    "jvp": lambda f: lambda *arrays: jax.jvp(f, arrays, arrays),
    "grad of grad": lambda f: gradient(lambda *arrays: gradient(f)(*arrays)[0]),
    "jvp of grad": lambda f: lambda *arrays: jax.jvp(gradient(f), arrays, arrays),
    "vmap of grad": lambda f: lambda q, k, v: jax.vmap(gradient(f), (None, 0, None))(q[0], k, v[0]),
    "grad of vmap": lambda f: gradient(lambda q, k, v: jax.vmap(f, (1, None, 0))(q, k[0], v)),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "scan": scanned,
}


def check_transform(name, arrays, tolerance=2e-5):
    ours, theirs = (
        jax.jit(TRANSFORMS[name](functools.partial(f, is_causal=True)))
        for f in (attention, formula)
    )
    assert_close(ours(*arrays), theirs(*(x.astype("f") for x in arrays)), tolerance)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_matches_that_of_the_formula(compiled, name):
    check_transform(name, normal(*[(2, 2, 40, 4)] * 3))


@functools.partial(jax.jit, static_argnums=0)
def noisy_gradient(f, q, k, v, mask, rng):
    return gradient(lambda *heads: f(*heads, mask, 0.2, rng=rng))(q, k, v)


@pytest.mark.parametrize("place", range(5), ids=["query", "key", "value", "mask", "rng"])
def test_vmap_over_one_argument_is_one_call_that_matches_a_loop(compiled, place):
    pairs = *normal(*[(2, 2, 40, 4)] * 3, (2, 40, 40)), jax.random.split(jax.random.key(0))
    axes = [0 if i == place else None for i in range(5)]
    arguments = [pair if i == place else pair[0] for i, pair in enumerate(pairs)]
    lowered = jax.jit(jax.vmap(functools.partial(noisy_gradient, attention), axes)).lower(
        *arguments
    )
    assert lowered.as_text().count("custom_call @pytreenet_attention") == 2
    found = lowered.compile()(*arguments)
    for member in range(2):
        own = [pair[member if i == place else 0] for i, pair in enumerate(pairs)]
        assert_close([x[member] for x in found], noisy_gradient(formula, *own))


def test_a_long_input_has_second_derivatives(compiled):
    check_transform("grad of grad", normal(*[(1, LONG, 4)] * 3))


def test_a_scale_may_be_learned(compiled):
    arrays = normal(*[(2, 50, 4)] * 3, ())
    ours, theirs = (
        jax.jit(gradient(lambda q, k, v, scale, f=f: f(q, k, v, scale=scale)))
        for f in (attention, formula)
    )
    assert_close(ours(*arrays), theirs(*arrays))


@pytest.mark.parametrize(("heads", "queries", "keys"), [(0, 70, 70), (2, 0, 70), (2, 70, 0)])
def test_an_empty_axis_gives_zeros(compiled, heads, queries, keys):
    q, k = normal((heads, queries, 4), (heads, keys, 4))
    np.testing.assert_array_equal(attention(q, k, k), np.zeros_like(q), strict=True)


def test_float64_keeps_its_precision(compiled):
    with jax.enable_x64():
        arrays = normal(*[(1, LONG, 4)] * 3, dtype="d")
        assert_close(attention(*arrays), jax.jit(formula)(*arrays), 1e-12)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_a_sharded_batch_of_long_inputs_stays_sharded(compiled, axis_type):
    arrays, step = normal(*[(2, 1, LONG, 4)] * 3), gradient(attention)
    expected = jax.jit(gradient(formula))(*arrays)
    mesh = jax.make_mesh(
        (2,), ("data",), (AxisType.Auto if axis_type == "shard_map" else axis_type,)
    )
    if axis_type == "shard_map":
        step = jax.shard_map(step, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, NamedSharding(mesh, P("data")))
        program = jax.jit(step).lower(*arrays).compile()
        assert_close(program(*arrays), expected)
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("shape", ["2, 70, 4", "heads, time, 4"])
def test_an_exported_program_holds_no_kernel(compiled, shape):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "f")
    layer = nn.MultiheadAttention(4, 2, batch_first=True).init(0)
    function = jax.jit(lambda x: layer(x, x, x, is_causal=True))
    exported, (x,) = jax.export.export(function)(x), normal((2, 70, 4))
    assert "pytreenet_" not in exported.mlir_module()
    assert_close(exported.call(x), function(x))


@pytest.fixture
def cudnn(monkeypatch):
    """Trace as on a machine that has cuDNN. Gives whether a function's CUDA program calls it."""

    def is_called(function, *arrays):
        lowered = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))
        return "__cudnn$fmha" in lowered.as_text()

    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91000)
    monkeypatch.setattr(attention_cudnn, "is_available", lambda: True)
    yield is_called
    kernels.attend.clear_cache()


HALF = jax.ShapeDtypeStruct((2, 4, 128, 16), jnp.bfloat16)


def test_half_precision_and_its_gradient_go_to_cudnn(cudnn):
    grouped = functools.partial(attention, is_causal=True, enable_gqa=True)
    k = HALF.update(shape=(2, 2, 128, 16))
    assert cudnn(grouped, HALF, k, k)
    lowered = jax.jit(gradient(grouped)).trace(HALF, k, k).lower(lowering_platforms=("cuda",))
    assert "__cudnn$fmhaSoftmaxBackward" in lowered.as_text()
    assert "128x128" not in lowered.as_text().replace("tensor<0x", "")
    layer = nn.TransformerEncoderLayer(32, 2, 8).init(0).eval().autocast(jnp.float16)
    assert cudnn(layer, np.zeros((64, 3, 32), "f"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: attention(*[x.astype("f")] * 3),
        lambda x: attention(x, x, x, np.ones(128, bool)),
        lambda x: attention(x, x, x, dropout_p=0.1, rng=0),
        lambda x: attention(x[..., :1, :], x, x),
        lambda x: attention(x[..., :64, :], x, x, is_causal=True),
        lambda x: attention(*[x[..., :12]] * 3),
        lambda x: attention(x, x, x[..., :8]),
        lambda x: jax.vmap(attention, (0, None, None))(x, x[0], x[0]),
    ],
    ids=["float32", "mask", "dropout", "decoding", "oblong", "odd size", "two sizes", "vmap"],
)
def test_what_cudnn_might_refuse_or_answer_differently_stays_with_xla(cudnn, function):
    assert not cudnn(gradient(function), HALF)


def test_an_exported_or_sharded_program_does_not_need_cudnn(cudnn):
    function = jax.jit(lambda x: attention(x, x, x))
    assert "__cudnn" not in jax.export.export(function, platforms=["cuda"])(HALF).mlir_module()
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    assert not cudnn(function, HALF.update(sharding=NamedSharding(mesh, P("data"))))


def test_a_missing_cudnn_is_no_error(cudnn, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(attention_cudnn, "is_available", lambda: True)
    assert not cudnn(lambda x: attention(x, x, x), HALF)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_still_works_on_what_goes_to_cudnn(cudnn, name):
    arrays = normal(*[(2, 2, 64, 8)] * 3, dtype=jnp.float16)
    check_transform(name, arrays, 1e-2)
    assert cudnn(TRANSFORMS[name](attention), *arrays) == ("vmap" not in name)


def test_cudnn_is_given_the_layout_and_options_that_jax_defines(monkeypatch):
    in_xla = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation, **rest: in_xla(*x, **rest)
    )
    arrays = normal((2, 3, 4, 9, 8), (2, 3, 2, 9, 8), (2, 3, 2, 9, 8))
    found = attention_cudnn._with_cudnn(*arrays, attention_cudnn.Options(3, 0.2, causal=True))
    assert_close(found, formula(*arrays, is_causal=True, scale=0.2))
