import jax
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet.models import GPT2
from pytreenet.nn import functional as F

SIZES = {"vocab_size": 13, "n_positions": 10, "n_embd": 8, "n_layer": 2, "n_head": 2}
CONFIG = SIZES | {"model_type": "gpt2", "n_inner": 12, "layer_norm_epsilon": 0.01}
IDS = np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 12, 0]])
call = jax.jit(GPT2.__call__)


def published_weights():
    layers = {"ln_f": (8,)}
    for at in ("h.0.", "h.1."):
        layers |= {at + "ln_1": (8,), at + "attn.c_attn": (8, 24), at + "attn.c_proj": (8, 8)}
        layers |= {at + "ln_2": (8,), at + "mlp.c_fc": (8, 12), at + "mlp.c_proj": (12, 8)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    shapes |= {"wte.weight": (13, 8), "wpe.weight": (10, 8)}
    shapes |= {"h.0.attn.bias": (1, 1, 10, 10), "h.0.attn.masked_bias": ()}
    rng = np.random.default_rng(1)
    return {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


def in_numpy(w, ids):
    def linear(name, x):
        return x @ w[name + ".weight"] + w[name + ".bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01)
        return x * w[name + ".weight"] + w[name + ".bias"]

    x = w["wte.weight"][ids].astype(float) + w["wpe.weight"][: len(ids)]
    for at in ("h.0.", "h.1."):
        parts, heads = np.split(linear(at + "attn.c_attn", norm(at + "ln_1", x)), 6, 1), []
        for q, k, v in (parts[0::2], parts[1::2]):
            scores = np.tril(np.exp(q @ k.T / 2))
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        x = x + linear(at + "attn.c_proj", np.hstack(heads))
        y = linear(at + "mlp.c_fc", norm(at + "ln_2", x))
        y = y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2
        x = x + linear(at + "mlp.c_proj", y)
    return norm("ln_f", x) @ w.get("lm_head.weight", w["wte.weight"]).T


@pytest.mark.parametrize(("layers", "parameters"), [(6, 81_912_576), (12, 124_439_808)])
def test_it_has_the_published_number_of_parameters(layers, parameters):
    shapes = jax.eval_shape(GPT2(n_layer=layers).init, 0)
    assert sum(p.size for p in shapes.parameters()) == parameters


@pytest.mark.parametrize(("prefix", "tied"), [("", True), ("transformer.", False)])
def test_a_published_folder_gives_the_logits_of_numpy(publish, prefix, tied):
    weights = published_weights()
    head = {} if tied else {"lm_head.weight": weights["wte.weight"][::-1]}
    stored = {prefix + name: array for name, array in weights.items()} | head
    model = GPT2.from_pretrained(publish(CONFIG | {"tie_word_embeddings": tied}, stored))
    assert not model.training and (model.lm_head.weight is model.wte.weight) == tied
    expected = [in_numpy(weights | head, ids) for ids in IDS]
    np.testing.assert_allclose(call(model, IDS), expected, atol=2e-5)


def test_padding_on_either_side_leaves_the_logits_of_the_tokens_alone(publish):
    weights = published_weights()
    model = GPT2.from_pretrained(publish(CONFIG, weights))
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    logits = np.asarray(call(model, IDS, mask))
    np.testing.assert_allclose(logits[0, 2:], in_numpy(weights, IDS[0, 2:]), atol=2e-5)
    np.testing.assert_allclose(logits[1, :3], in_numpy(weights, IDS[1, :3]), atol=2e-5)
    assert np.isfinite(logits).all()


@pytest.mark.parametrize(
    ("given", "used"),
    [(7, 7), (None, None), (50256, None), ([7, 50256, 2], (7, 2)), ([50256], None)],
)
def test_the_end_token_comes_from_the_config(publish, given, used):
    folder = publish(
        CONFIG | {"eos_token_id": given, "loss_type": "ForCausalLM"}, published_weights()
    )
    assert GPT2.from_pretrained(folder).eos_token_id == used


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"lm_head.weight": np.ones((13, 8), "float32")}, "tied but were given different"),
        ({"transformer.wte.weight": np.ones((13, 8), "float32")}, "are the same parameter"),
        ({"score.weight": np.ones((2, 8), "float32")}, "unexpected: score.weight"),
        ({"wpe.weight": np.ones((11, 8), "float32")}, "wrong size: wpe.weight"),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused(publish, extra, message):
    folder = publish(CONFIG, published_weights() | extra)
    with pytest.raises(ValueError, match=message) as caught:
        GPT2.from_pretrained(folder)
    assert str(folder) in str(caught.value) and "strict" not in str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gpt_neo"},
        {"architectures": ["GPT2ForSequenceClassification"]},
        {"activation_function": "gelu"},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"add_cross_attention": True},
        {"pruned_heads": {"0": [1]}},
        {"quantization_config": {"bits": 4}},
        {"auto_map": {"AutoModel": "custom.Model"}},
        {"rotary": False},
    ],
    ids=lambda change: next(iter(change)),
)
def test_from_pretrained_refuses_an_option_that_it_does_not_implement(publish, change):
    with pytest.raises(NotImplementedError, match=f"cannot load .*{next(iter(change))}"):
        GPT2.from_pretrained(publish(CONFIG | change))


@pytest.mark.long
def test_it_starts_as_the_paper_says_and_learns_to_count():
    model = GPT2(13, n_positions=10, n_embd=32, n_layer=2, n_head=2).init(0)
    first, second = model.h
    assert np.std(first.mlp.c_fc.weight) == pytest.approx(0.02, rel=0.05)
    assert np.std(first.mlp.c_proj.weight) == pytest.approx(0.01, rel=0.05)
    assert not np.array_equal(first.attn.c_attn.weight, second.attn.c_attn.weight)

    def objective(model, ids):
        return F.cross_entropy(model(ids[:, :-1]).swapaxes(1, 2), ids[:, 1:])

    ids = (np.arange(13)[:, None] + np.arange(10)) % 13
    trainer = ptn.Trainer(model, optax.adam(1e-2), objective=objective)
    for _ in range(60):
        trainer, _ = trainer.step(ids)
    assert trainer.model.training
    assert trainer.model.generate([9, 10], 6).tolist() == [11, 12, 0, 1, 2, 3]


def test_bad_input_is_refused(scrambled):
    model = scrambled(GPT2(**SIZES))
    with pytest.raises(ValueError, match=r"context of 10, got \(1, 11\)"):
        call(model, np.zeros((1, 11), int))
    with pytest.raises(ValueError, match="id 13 is out of range"):
        model(IDS + 1)
    with pytest.raises(ValueError, match=r"attention_mask of the ids' shape \(2, 6\), got \(6,\)"):
        call(model, IDS, np.ones(6))
    with pytest.raises(ValueError, match="n_embd, 8, must be a multiple of n_head, 3"):
        GPT2(n_embd=8, n_head=3)
    with pytest.raises(ValueError, match="eos_token_id must be below vocab_size"):
        GPT2(13, eos_token_id=13)
