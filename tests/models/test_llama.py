"""Llama, beside the same network in NumPy, and the forms in which transformers publishes it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.checkpoint.reading import Checkpoint
from pytreenet.models import Llama

SIZES = {
    "vocab_size": 11,
    "hidden_size": 10,
    "intermediate_size": 7,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 9,
    "rms_norm_eps": 0.1,
    "rope_theta": 50.0,
    "attention_bias": True,
    "mlp_bias": True,
    "eos_token_id": 3,
}
CONFIG = SIZES | {"model_type": "llama"}
LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 10]])

run = jax.jit(Llama.__call__)


@pytest.fixture(scope="module")
def model(scrambled):
    return scrambled(Llama(**SIZES))


@pytest.fixture(scope="module")
def stored(model):
    state = model.state_dict().items()
    return {k if k == "lm_head.weight" else f"model.{k}": np.asarray(v) for k, v in state}


def in_numpy(model, ids):
    """The logits of one row of ids, head by head."""
    weights = {name: np.asarray(array, "float64") for name, array in model.state_dict().items()}
    turns = np.exp(1j * np.arange(len(ids))[:, None] / 50 ** (np.arange(3) / 3))

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * weights[f"{name}.weight"]

    def attend(q, k, v):
        q, k = ((x[:, :3] + 1j * x[:, 3:]) * turns for x in (q, k))
        shares = np.tril(np.exp((q @ k.conj().T).real / np.sqrt(6)))
        return shares / shares.sum(-1, keepdims=True) @ v

    x = weights["embed_tokens.weight"][ids]
    for block in ("layers.0", "layers.1"):
        h = norm(f"{block}.input_layernorm", x)
        q, k, v = (linear(f"{block}.self_attn.{n}_proj", h).reshape(len(ids), -1, 6) for n in "qkv")
        heads = [attend(q[:, head], k[:, head // 2], v[:, head // 2]) for head in range(4)]
        x = x + linear(f"{block}.self_attn.o_proj", np.concatenate(heads, -1))
        h = norm(f"{block}.post_attention_layernorm", x)
        gate, up = linear(f"{block}.mlp.gate_proj", h), linear(f"{block}.mlp.up_proj", h)
        x = x + linear(f"{block}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return linear("lm_head", norm("norm", x))


def test_the_logits_are_those_of_the_formulas(model):
    np.testing.assert_allclose(run(model, IDS), [in_numpy(model, row) for row in IDS], atol=1e-5)


def test_padding_takes_no_position_and_is_not_seen(model):
    mask = np.array([[0, 0, 1, 1, 1], [1, 0, 1, 1, 0]], bool)
    logits = np.asarray(run(model, IDS, mask))
    assert np.isfinite(logits).all()
    for row, real in enumerate(mask):
        np.testing.assert_allclose(logits[row, real], in_numpy(model, IDS[row, real]), atol=1e-5)


def started(model):
    return model.apply(lambda layer: layer.start() if isinstance(layer, nn.KVCache) else None)


def test_started_caches_continue_the_text_and_refuse_a_mask(model):
    @jax.jit
    def in_two_calls(model):
        model, _ = started(model).step(IDS[0, :3])
        return model.step(IDS[0, 3:])[1]

    np.testing.assert_allclose(in_two_calls(model), in_numpy(model, IDS[0])[3:], atol=1e-5)
    with pytest.raises(ValueError, match="takes no attention_mask"):
        jax.eval_shape(started(model).step, IDS, np.ones_like(IDS))


def test_attention_dropout_acts_only_in_training(model):
    dropping = Llama(**SIZES, attention_dropout=0.5).load_state_dict(model.state_dict())
    both = jax.jit(lambda model: (model.eval()(IDS[0]), model.step(IDS[0], rng=0)[1]))
    evaluated, trained = both(dropping)
    np.testing.assert_allclose(evaluated, in_numpy(model, IDS[0]), atol=1e-5)
    assert not np.allclose(trained, evaluated, atol=1e-2)


def test_the_embedding_and_the_linear_layers_may_be_of_any_class(model):
    def wrap(module):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear | nn.Embedding):
                setattr(module, name, nn.Sequential(child))

    wrapped = model.apply(wrap)
    assert "layers.1.mlp.up_proj.0.weight" in wrapped.state_dict() and wrapped.vocab_size == 11
    assert jax.eval_shape(run, wrapped, IDS).shape == (2, 5, 11)


def test_it_has_a_gradient_and_a_stack_under_explicit_axes(model):
    def loss(model, ids):
        return model(ids, ids > 1).sum() + model(ids).sum()

    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("data", "model"))):
        ids = jax.device_put(IDS, jax.sharding.PartitionSpec("data"))
        sharded = ptn.shard(model, mesh, {"*.[qkv]_proj.weight": "model"})
        assert jax.eval_shape(run, sharded, ids).sharding.spec[0] == "data"
        gradient = jax.eval_shape(jax.grad(loss), sharded, ids)
    assert gradient.layers[0].self_attn.q_proj.weight.sharding.spec[0] == "model"
    assert jax.eval_shape(lambda: nn.Ensemble([model] * 3)(IDS)).shape == (3, 2, 5, 11)


@pytest.mark.long
def test_it_exports_with_a_free_batch_and_time(model, tmp_path):
    ptn.export(tmp_path / "llama.jax", model, IDS[:, :3], shapes="b, t")
    exported = jax.export.deserialize(bytearray((tmp_path / "llama.jax").read_bytes()))
    np.testing.assert_allclose(exported.call(IDS[:1])[0], in_numpy(model, IDS[0]), atol=1e-5)


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 10)])
def test_ids_must_fit_the_context(model, shape):
    with pytest.raises(ValueError, match="time from 1 to the context of 9"):
        jax.eval_shape(run, model, np.zeros(shape, int))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        ({"head_dim": None}, "hidden_size, 10, must be a multiple of num_attention_heads"),
        ({"head_dim": 5}, "head_dim must be even"),
        ({"rope_theta": -1}, "rope_theta must be at least"),
        ({"eos_token_id": [1, 11]}, "eos_token_id must be below vocab_size"),
    ],
)
def test_sizes_that_do_not_fit_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        Llama(**SIZES | change)


def test_published_weights_load_without_their_stored_frequencies(model, stored, publish):
    frequencies = {"model.layers.1.self_attn.rotary_emb.inv_freq": np.ones(3)}
    notes = {"pretraining_tp": 2, "rope_scaling": None, "is_llama_config": True}
    loaded = Llama.from_pretrained(publish(CONFIG | notes, stored | frequencies))
    assert ptn.tree_equal(loaded, model)


@pytest.mark.parametrize(
    ("in_file", "wanted"),
    [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "bfloat16")],
)
def test_the_weights_take_the_dtype_that_is_asked_for(stored, publish, in_file, wanted):
    arrays = {name: array.astype(in_file) for name, array in stored.items()}
    loaded = Llama.from_pretrained(publish(CONFIG, arrays), dtype=wanted)
    assert {array.dtype.name for array in loaded.parameters()} == {wanted}
    np.testing.assert_array_equal(loaded.lm_head.weight, arrays["lm_head.weight"].astype(wanted))
    assert jax.eval_shape(run, loaded, IDS).dtype == wanted


def test_the_largest_arrays_are_read_first_while_there_is_room_for_copies(
    stored, publish, monkeypatch
):
    sizes, read = [], Checkpoint.read

    def note_size(checkpoint, name):
        sizes.append(stored[name].size)
        return read(checkpoint, name)

    monkeypatch.setattr(Checkpoint, "read", note_size)
    Llama.from_pretrained(publish(CONFIG, stored))
    assert sizes == sorted((array.size for array in stored.values()), reverse=True)


def test_a_dtype_must_be_floating(publish):
    with pytest.raises(TypeError, match="dtype takes a floating dtype"):
        Llama.from_pretrained(publish(CONFIG), dtype=jnp.int8)


def test_a_tied_file_may_hold_its_head_again_but_not_another(stored, publish):
    config, table = CONFIG | {"tie_word_embeddings": True}, stored["model.embed_tokens.weight"]
    headless = {name: array for name, array in stored.items() if name != "lm_head.weight"}
    for arrays in (headless, headless | {"lm_head.weight": table}):
        loaded = Llama.from_pretrained(publish(config, arrays))
        assert loaded.lm_head.weight is loaded.embed_tokens.weight
        np.testing.assert_array_equal(loaded.lm_head.weight, table)
    with pytest.raises(ptn.CheckpointError, match="are tied but were given different values"):
        Llama.from_pretrained(publish(config, stored))
    with pytest.raises(ptn.CheckpointError, match=r"missing: lm_head\.weight"):
        Llama.from_pretrained(publish(CONFIG, headless))


@pytest.mark.parametrize(
    ("options", "base", "scaling"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 50, LINEAR),
        ({"rope_scaling": LINEAR | {"type": "linear"}}, 50, LINEAR),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 7}}, 7, None),
        ({"rope_parameters": LINEAR | {"rope_theta": 7}}, 7, LINEAR),
        ({"rope_scaling": LLAMA3}, 50, LLAMA3 | {"original_max_position_embeddings": 9}),
    ],
)
def test_both_forms_of_the_rotary_options_are_read(stored, publish, options, base, scaling):
    loaded = Llama.from_pretrained(publish(CONFIG | options, stored))
    rope = loaded.layers[1].self_attn.rotary_emb
    assert (rope.base, rope.scaling) == (base, scaling)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model_type": "mistral"}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary"),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters.rope_type: "yarn"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.type: "dynamic"'),
        ({"rope_scaling": LINEAR | {"attention_factor": 2}}, "rope_scaling.attention_factor"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(publish, options, named):
    with pytest.raises(NotImplementedError, match=named):
        Llama.from_pretrained(publish(CONFIG | options))


@pytest.mark.parametrize(
    ("generation", "end"),
    [({"eos_token_id": [4, 7, 128009]}, (4, 7)), ({"eos_token_id": 0}, 0), ({"top_p": 0.9}, 3)],
)
def test_the_end_tokens_of_the_generation_config_win(stored, publish, generation, end):
    folder = publish(CONFIG, stored)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    assert Llama.from_pretrained(folder).eos_token_id == end


def test_generation_options_that_change_greedy_text_are_named(stored, publish):
    folder = publish(CONFIG, stored)
    options = {"repetition_penalty": 1.5, "suppress_tokens": [4], "num_beams": 1, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(options))
    with pytest.warns(UserWarning, match="sets repetition_penalty, suppress_tokens[.]"):
        Llama.from_pretrained(folder)


def test_caches_must_start_together(model):
    def start(layer):
        return layer.start() if isinstance(layer, nn.KVCache) else None

    with pytest.raises(ValueError, match="counter too"):
        model.replace(layers=model.layers.apply(start)).step(IDS)


def test_the_vocabulary_follows_a_new_embedding(model):
    assert model.replace(embed_tokens=nn.Embedding(30, 10)).vocab_size == 30


@pytest.mark.parametrize("end", [(1, 2), None])
def test_saving_replaces_older_end_tokens_and_keeps_the_other_options(model, tmp_path, end):
    file = tmp_path / "generation_config.json"
    file.write_text(json.dumps({"eos_token_id": 9, "top_p": 0.9}))
    model = model.replace(eos_token_id=end)
    model.save_pretrained(tmp_path)
    assert json.loads(file.read_text()) == {"eos_token_id": end and list(end), "top_p": 0.9}
    assert ptn.tree_equal(Llama.from_pretrained(tmp_path), model)


def test_a_damaged_generation_config_stops_a_save_before_it_writes(model, tmp_path):
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"generation_config\.json is not valid JSON.*delete it"):
        model.save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["generation_config.json"]


def test_a_tied_scaled_and_shortened_model_loads_as_it_was_saved(scrambled, tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 4}
    model = scrambled(Llama(**SIZES, tie_word_embeddings=True, rope_scaling=scaling))
    model = model.replace(layers=model.layers[:1])
    model.save_pretrained(tmp_path / "published")
    assert ptn.tree_equal(Llama.from_pretrained(tmp_path / "published"), model)
    ptn.save(tmp_path / "own.safetensors", model)
    assert ptn.tree_equal(ptn.load(tmp_path / "own.safetensors", model), model)


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        ("layers.0.self_attn.rotary_emb", nn.RotaryEmbedding(6, 50, interleaved=True)),
        ("layers.1.self_attn.rotary_emb", nn.RotaryEmbedding(6, 50, scaling=LINEAR)),
        ("layers.1.mlp", nn.Identity()),
    ],
)
def test_a_change_that_the_config_cannot_tell_is_not_saved(model, tmp_path, path, layer):
    with pytest.raises(ValueError, match=path):
        model.set_submodule(path, layer).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
