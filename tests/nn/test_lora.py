"""Low-rank adapters: what they compute, where they go, and merging them."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn.utils import lora, merge_lora, quantize

X = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)
IDS = np.array([[1, 4, 2]])

call = jax.jit(lambda model, x: model(x))
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def filled(model, seed=0):
    """The model with NumPy's random numbers in each undrawn array, so that no adapter is zero."""
    rng = np.random.default_rng(seed)
    undrawn = {n: a for n, a in model.named_parameters() if not isinstance(a, jax.Array)}
    return model.with_arrays(
        {name: rng.normal(0, 0.5, a.shape).astype(a.dtype) for name, a in undrawn.items()}
    )


class Tied(ptn.Module):
    def __init__(self):
        self.embed, self.fc = nn.Embedding(5, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 5, bias=False)
        self.tie("head.weight", "embed.weight")

    def forward(self, ids):
        return self.head(self.fc(self.embed(ids)))


class Attends(ptn.Module):
    def __init__(self):
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        return self.attention(x, x, x)[0]


class ReadsWeight(ptn.Module):
    def __init__(self):
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return x @ self.fc.weight.T


class Centred(nn.Linear):
    def forward(self, x):
        return x @ (self.weight - self.weight.mean()).T


class SharesLayer(ptn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tie("second", "first")

    def forward(self, x):
        return self.second(self.first(x))


class SharesWeight(ptn.Module):
    def __init__(self):
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tie("b.weight", "a.weight")
        self.tie("c.weight", "a.weight")

    def forward(self, x):
        return self.c(self.b(self.a(x)))


MODELS = {
    "dense": lambda: (nn.Sequential(nn.Dense(3, "tanh"), nn.LazyLinear(2)).init(0, X), X),
    "scan": lambda: (filled(nn.Scan(nn.Remat(nn.Linear(4, 4)), 3)), X),
    "ensemble": lambda: (filled(nn.Ensemble(nn.Scan(nn.Linear(4, 4), 3), 2)), X),
    "attention": lambda: (filled(Attends()), X),
    "tied head": lambda: (filled(Tied()), IDS),
    "parent reads": lambda: (filled(ReadsWeight()), X),
    "subclass reads": lambda: (filled(Centred(4, 3)), X),
    "tied layer": lambda: (filled(SharesLayer()), X),
}
each_model = pytest.mark.parametrize("name", MODELS)


def test_the_output_is_the_formulas():
    layer = filled(lora(nn.Linear(4, 3), rank=2, alpha=6))
    state = {name: np.asarray(array) for name, array in layer.state_dict().items()}
    assert list(state) == ["weight", "bias", "lora_A", "lora_B", "lora_alpha"]
    weight = state["weight"] + 3 * state["lora_B"] @ state["lora_A"]
    close(call(layer, X), X @ weight.T + state["bias"])
    close(merge_lora(layer).weight, weight)


def test_a_new_adapter_changes_nothing_and_is_all_that_trains():
    base = filled(Tied())
    tuned = lora(base, at="fc", rank=2).init(0)
    assert list(tuned.trainable_parameters()) == ["fc.lora_A", "fc.lora_B"]
    assert 0 < np.abs(tuned.fc.lora_A).max() <= 0.5
    np.testing.assert_array_equal(call(tuned, IDS), call(base, IDS))
    assert ptn.weight_axes(tuned)["fc.lora_B"] == ((-1,), (-2,))


def test_the_forward_pass_never_forms_a_weight():
    layer = filled(lora(nn.Linear(7, 5), rank=2))
    text = call.lower(layer, jnp.ones((3, 7))).as_text()
    results = [line.rpartition("tensor")[2] for line in text.splitlines() if " = " in line]
    assert "<3x5xf32>" in results and not {"<5x7xf32>", "<7x5xf32>"} & set(results)


@each_model
def test_adapters_act_in_any_model_as_the_summed_weights_do(name):
    base, x = MODELS[name]()
    tuned = filled(lora(base, rank=2, alpha=1), seed=1)
    merged = merge_lora(tuned)
    state, expected = tuned.state_dict(), base.state_dict()
    for key in [key for key in state if key.endswith("lora_A")]:
        down, up = np.asarray(state[key]), np.asarray(state[key[:-1] + "B"])
        weight = key.replace("lora_A", "weight")
        expected[weight] = np.asarray(expected[weight]) + up @ down / 2
    assert list(merged.state_dict()) == list(expected)
    jax.tree.map(close, merged.state_dict(), expected)
    assert [type(each) for each in merged.modules()] == [type(each) for each in base.modules()]
    close(call(tuned, x), call(merged, x), atol=1e-4)
    assert ptn.tree_equal(pickle.loads(pickle.dumps(tuned)), copy.copy(tuned))


def test_merging_unties_only_the_weights_that_it_changes():
    merged = merge_lora(filled(lora(SharesWeight(), at="a")))
    assert [name for name, _ in merged.named_parameters() if "weight" in name] == [
        "a.weight",
        "b.weight",
    ]
    assert merged.c.weight is merged.b.weight
    base = filled(Tied())
    merged = merge_lora(filled(lora(base, at="fc")))
    assert jax.tree.structure(merged) == jax.tree.structure(base.requires_grad_(False))


def test_hooks_stay_through_adapting_and_merging():
    base = filled(nn.Linear(4, 3))
    tuned = filled(lora(base.register_forward_hook(lambda layer, args, y: -y)))
    close(call(tuned, X), -call(filled(lora(base)), X))
    close(call(merge_lora(tuned), X), call(tuned, X))


def test_a_second_call_leaves_the_first_adapters_training():
    tuned = lora(lora(filled(Tied()), at="fc", rank=1), at="head", rank=3)
    shapes = [each.shape for each in filled(tuned).trainable_parameters().values()]
    assert shapes == [(1, 4), (4, 1), (3, 4), (5, 3)]


def test_dropout_acts_on_the_adapters_input_in_training_only():
    base = filled(nn.Linear(4, 3))
    tuned = filled(lora(base, dropout=1.0))
    close(tuned(X, rng=0), call(base, X))
    close(call(tuned.eval(), X), call(filled(lora(base)), X))
    assert not lora(base.eval(), dropout=0.5).lora_dropout.training
    with pytest.raises(ValueError, match="would skip the adapter's dropout"):
        filled(lora(ReadsWeight(), dropout=0.5))(X, rng=0)


@pytest.mark.parametrize("narrow", [lambda model: model, quantize], ids=["bfloat16", "int8"])
def test_a_narrow_base_gets_float32_adapters_and_keeps_its_dtype(narrow):
    tuned = filled(lora(narrow(filled(Tied()).bfloat16()), at="fc"))
    assert {each.dtype.name for each in tuned.trainable_parameters().values()} == {"float32"}
    assert call(tuned, IDS).dtype == jnp.bfloat16
    assert {each.dtype.name for each in merge_lora(tuned).parameters()} == {"bfloat16"}


def test_merging_over_int8_gives_a_plain_model_that_is_published(tmp_path):
    base = filled(ptn.models.GPT2(5, n_positions=3, n_embd=4, n_layer=1, n_head=2)).eval()
    tuned = filled(lora(quantize(base), at="*.c_attn"), seed=1)
    merge_lora(tuned).save_pretrained(tmp_path)
    loaded = ptn.models.GPT2.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.wte.weight
    close(call(loaded, IDS), call(tuned, IDS), atol=1e-4)
    for unmerged in (tuned, filled(lora(base, at="*.c_attn")), quantize(base)):
        with pytest.raises(ValueError, match=r"Int8|LoRA"):
            unmerged.save_pretrained(tmp_path / "unmerged")


def test_quantizing_keeps_the_adapters():
    base = filled(nn.Dense(3, "relu").init(0, X))
    before, after = quantize(filled(lora(base))), filled(lora(quantize(base)))
    assert type(before) is type(after) and list(before.trainable_parameters()) == [
        "lora_A",
        "lora_B",
    ]
    close(call(before, X), call(after, X))


def test_adapters_save_and_load_alone_with_their_alpha(tmp_path):
    base, path = filled(nn.Scan(nn.Linear(4, 4), 2)), tmp_path / "adapters.safetensors"
    tuned = filled(lora(base, rank=2, alpha=16), seed=1)
    ptn.save(path, tuned, only="*lora_*")
    assert len(load_file(path)) == 2 * 3
    assert ptn.tree_equal(ptn.load(path, lora(base, rank=2), only="*lora_*"), tuned)
    with pytest.raises(ValueError, match=r"wrong size: 0\.lora_A"):
        _ = ptn.load(path, lora(base, rank=3), only="*lora_*")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: lora(Tied(), at="*.fc"), "at='\\*.fc' matches no dense layer.*'fc'"),
        (lambda: lora(Tied(), at=["fc", "embed"]), "at='embed' matches no dense layer"),
        (lambda: lora(Tied(), at=[]), "at takes a glob"),
        (lambda: lora(Tied(), rank=0), "rank"),
        (lambda: lora(Tied(), alpha=0), "alpha"),
        (lambda: lora(Tied(), dropout=2), "dropout"),
        (lambda: lora(nn.Conv1d(1, 1, 1)), "has no nn.Linear"),
        (lambda: lora({"a": Tied()}), "takes a model"),
        (lambda: lora(lora(Tied(), at="fc")), "fc has an adapter already"),
        (lambda: lora(nn.Sequential(nn.Dense(2))), "0 is lazy"),
        (lambda: lora(nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)))), "0 is parametrized"),
        (lambda: nn.utils.weight_norm(lora(nn.Linear(2, 2))), "has an adapter"),
        (lambda: nn.utils.fuse_linear_bn_eval(lora(nn.Linear(2, 2)), None), "has an adapter"),
        (lambda: lora(nn.Linear(2, 2)).replace(weight=jnp.eye(2)), "cannot be assigned"),
        (lambda: merge_lora(filled(Tied())), "no adapter to merge"),
        (lambda: merge_lora(lora(filled(Tied()))), "fc.lora_A has not been drawn"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises((AttributeError, RuntimeError, TypeError, ValueError), match=message):
        change()
