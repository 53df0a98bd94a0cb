"""int8 weights: their values, their ties, their dtypes and their files."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn.utils import lora, quantize

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
IDS = np.array([[1, 4, 0]])

call = jax.jit(lambda model, x: model(x))
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def filled(model):
    rng = np.random.default_rng(0)
    undrawn = {n: a for n, a in model.named_parameters() if not isinstance(a, jax.Array)}
    return model.with_arrays(
        {n: rng.normal(0, 0.5, a.shape).astype("f") for n, a in undrawn.items()}
    )


def rounded(weight):
    scale = np.abs(weight).max(-1, keepdims=True) / 127
    return np.round(weight / scale) * scale


class Tied(ptn.Module):
    def __init__(self, embed=None):
        self.embed, self.fc = embed or nn.Embedding(6, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 6, bias=False)
        self.tie("head.weight", "embed.weight")

    def forward(self, ids):
        return self.head(self.fc(self.embed(ids)))


class ReadsWeights(Tied):
    def forward(self, ids):
        return self.embed.weight[ids] @ self.fc.weight @ self.head.weight.T


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Linear(4, 3), X),
        (lambda: nn.Dense(3, "tanh").init(0, X), X[0]),
        (lambda: nn.Ensemble(nn.Scan(nn.Remat(nn.Linear(4, 4)), 3), 2), X),
        (Tied, IDS),
        (ReadsWeights, IDS),
    ],
)
def test_the_output_is_that_of_the_rounded_weights(make, x):
    model = filled(make())
    weights = {n: rounded(np.asarray(a)) for n, a in model.named_parameters() if "weight" in n}
    small = quantize(model)
    close(call(small, x), call(model.with_arrays(weights), x))
    assert ptn.tree_equal(pickle.loads(pickle.dumps(small)), small)
    shapes = {name.replace("_int8", ""): a.shape for name, a in small.state_dict().items()}
    assert shapes.items() >= {(name, a.shape) for name, a in model.state_dict().items()}


def test_each_row_has_its_own_scale_and_zeros_stay_zeros():
    weight = jnp.array([[1e-20, -3e-21], [0, 0], [-1e30, 0.5e28]])
    small = quantize(nn.Linear(2, 3, bias=False).replace(weight=weight))
    assert small.weight_int8.dtype == jnp.int8
    assert small.weight_int8.tolist() == [[127, -38], [0, 0], [-127, 1]]
    np.testing.assert_allclose(small.weight_scale, [1e-20 / 127, 0, 1e30 / 127], rtol=1e-6)


def test_a_tied_embedding_shares_the_heads_int8_table():
    model = filled(Tied())
    small = quantize(model, at="head")
    assert small.head.weight_int8 is small.embed.weight_int8
    assert small.fc.weight is model.fc.weight
    assert [leaf.dtype.name for leaf in jax.tree.leaves(small) if leaf.shape == (6, 4)] == ["int8"]
    assert type(quantize(model, at="fc").embed) is nn.Embedding
    assert ptn.tree_equal(quantize(small, at="head"), small)
    with pytest.raises(ValueError, match="id 6 is out of range"):
        small(np.array([6]))
    assert np.isnan(call(small, np.array([6]))).all()


def test_casts_change_the_outputs_dtype_and_leave_the_int8_weights_alone():
    small = quantize(filled(Tied()))
    for cast in (small.bfloat16(), small.type(jnp.bfloat16)):
        assert cast.head.weight_int8 is small.head.weight_int8
        assert cast.head.weight_scale is small.head.weight_scale
    for narrow in (small.bfloat16(), small.autocast(jnp.bfloat16)):
        assert call(narrow, IDS).dtype == jnp.bfloat16
        close(call(narrow, IDS).astype(float), call(small, IDS), atol=0.03)


def test_files_load_into_a_quantised_model_and_never_across(tmp_path):
    model, small = filled(Tied()), quantize(filled(Tied()).bfloat16())
    int8_file, float_file = tmp_path / "int8.safetensors", tmp_path / "float.safetensors"
    ptn.save(int8_file, small)
    ptn.save(float_file, model)
    for like in (quantize(Tied()), quantize(model)):
        assert ptn.tree_equal(ptn.load(int8_file, like), small)
    with pytest.raises(ValueError, match=r"missing: embed\.weight_int8"):
        _ = ptn.load(float_file, small, cast=True)
    with pytest.raises(ValueError, match=r"unexpected: .*embed\.weight_int8"):
        _ = ptn.load(int8_file, model, cast=True)
    with pytest.raises(ValueError, match=r"unexpected: embed\.weight"):
        _ = small.load_state_dict(model.state_dict())


def test_the_tools_see_a_quantised_and_adapted_model(tmp_path):
    model = filled(lora(quantize(filled(Tied())), at="fc", rank=2)).eval()
    assert "LoRAInt8Linear(in_features=4, out_features=4, bias=True, rank=2" in repr(model)
    row = ptn.summary(model, IDS).layers["head"]
    assert (row.bytes, row.flops) == (6 * 4 + 6 * 4, 2 * 3 * 4 * 6)
    net = ptn.inspect(model, IDS, loss=jnp.sum)
    close(net.blobs["fc"].diff[0, 0], model.head.weight.sum(0))
    ptn.export(tmp_path / "net.jax", model, IDS)
    exported = jax.export.deserialize(bytearray((tmp_path / "net.jax").read_bytes()))
    close(exported.call(IDS.astype(np.int32)), call(model, IDS))


def test_a_sharded_model_gives_the_same():
    model = filled(lora(quantize(filled(Tied())), rank=2))
    mesh = jax.make_mesh((2,), ("model",))
    sharded = ptn.shard(model, mesh, {"*.weight_*": P("model")})
    close(call(sharded, IDS), call(model, IDS))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused_or_shows_under_jit(bad):
    model = filled(Tied())
    model = model.with_arrays({"fc.weight": model.fc.weight.at[1, 2].set(bad)})
    with pytest.raises(ValueError, match=r"fc\.weight has a NaN or an infinity"):
        _ = quantize(model)
    assert np.isnan(jax.jit(quantize)(model).fc.weight_scale).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: quantize(Tied(nn.EmbeddingBag(6, 4))), "head.weight is tied to embed.weight"),
        (lambda: quantize(Tied(nn.Embedding(6, 4, max_norm=1))), "without max_norm"),
        (lambda: quantize(Tied(), at="embed"), "matches no dense layer"),
        (lambda: quantize(nn.Linear(2, 2, dtype=jnp.complex64)), "only real floats"),
        (lambda: quantize(Tied()).init(0), "Call init before quantize"),
        (lambda: quantize(filled(nn.Linear(4, 3)))(X[:, :3]), r"shape \(..., 4\)"),
        (lambda: quantize(nn.Linear(2, 2)).replace(weight=jnp.eye(2)), "cannot be assigned"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises((AttributeError, RuntimeError, TypeError, ValueError), match=message):
        change()
