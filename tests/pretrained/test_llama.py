"""Llama beside transformers: small random models of each kind, and a published one."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants

import pytreenet as ptn
from pytreenet.models import Llama
from pytreenet.nn import functional as F

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 23,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
# In 64 positions, the pairs of a head of size 8 turn about 10, 2, 0.5 and 0.1 times.
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
KINDS = {
    "plain": {},
    "grouped and tied": {
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "eos_token_id": [3, 5],
    },
    "biases and wide heads": {
        "num_key_value_heads": 1,
        "head_dim": 12,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 0.1,
    },
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}},
    "llama3": {"rope_parameters": LLAMA3},
}
IDS = np.random.default_rng(0).integers(23, size=(2, 200))

run = jax.jit(Llama.__call__)


def random_llama(kind):
    """Its weights are large, since small ones and zero biases would hide a fault."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **copy.deepcopy(KINDS[kind]))
    model = transformers.LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), 0.3)
    return model


def logits_of(theirs, ids, **options):
    tensors = {name: torch.tensor(value) for name, value in options.items()}
    with torch.no_grad():
        return theirs(torch.tensor(ids), **tensors).logits.float().numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_same_logits_there_and_back(kind, tmp_path):
    theirs = random_llama(kind)
    theirs.save_pretrained(tmp_path / "theirs")
    ours, expected = Llama.from_pretrained(tmp_path / "theirs"), logits_of(theirs, IDS)
    np.testing.assert_allclose(run(ours, IDS), expected, atol=1e-3)

    ours.save_pretrained(tmp_path / "ours")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "ours", output_loading_info=True
    )
    assert not any(report.values()), report
    np.testing.assert_allclose(logits_of(again, IDS), expected, atol=1e-5)
    assert again.generation_config.eos_token_id == theirs.generation_config.eos_token_id
    is_tied = again.lm_head.weight is again.model.embed_tokens.weight
    assert is_tied == theirs.config.tie_word_embeddings


@pytest.mark.parametrize("kind", ["linear", "llama3"])
def test_a_scaling_in_the_form_of_version_4_is_read_and_matters(kind, tmp_path):
    theirs, file = random_llama(kind), tmp_path / "config.json"
    theirs.save_pretrained(tmp_path)
    config, expected = json.loads(file.read_text()), logits_of(theirs, IDS)
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    file.write_text(json.dumps(config | {"rope_scaling": scaling}))
    np.testing.assert_allclose(run(Llama.from_pretrained(tmp_path), IDS), expected, atol=1e-3)
    file.write_text(json.dumps(config))
    unscaled = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert np.abs(logits_of(unscaled, IDS) - expected).max() > 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_shards_load_in_float32(dtype, tmp_path):
    random_llama("plain").to(dtype).save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours = Llama.from_pretrained(tmp_path)
    np.testing.assert_allclose(run(ours, IDS), logits_of(theirs, IDS), atol=1e-3)


def test_bfloat16_is_about_as_close_to_float32_as_it_is_in_transformers(tmp_path):
    random_llama("llama3").bfloat16().save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = logits_of(load(tmp_path, dtype=torch.float32), IDS)
    their_error = np.abs(logits_of(load(tmp_path, dtype=torch.bfloat16), IDS) - exact).mean()
    logits = run(Llama.from_pretrained(tmp_path, dtype=jnp.bfloat16), IDS)
    assert logits.dtype == jnp.bfloat16
    assert np.abs(np.asarray(logits, "float32") - exact).mean() < 1.25 * their_error


def test_a_padded_batch_has_the_same_logits_and_gradients(tmp_path):
    theirs = random_llama("grouped and tied")
    theirs.save_pretrained(tmp_path)
    ids, labels = IDS[:, :8], IDS[:, 8:16]
    mask = np.array([[0, 0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1, 0, 0]])
    real, positions = mask == 1, np.maximum(mask.cumsum(-1) - 1, 0)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    expected = theirs(**{name: torch.tensor(x) for name, x in inputs.items()}).logits[real]
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels[real])).backward()

    def loss(model):
        logits = model(ids, mask)[real]
        return F.cross_entropy(logits, labels[real]), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(Llama.from_pretrained(tmp_path))
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)
    ours = gradients.state_dict()
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(ours[name.removeprefix("model.")], parameter.grad, atol=1e-4)


def test_transformers_takes_the_saved_end_tokens_over_those_that_the_folder_had(tmp_path):
    random_llama("grouped and tied").save_pretrained(tmp_path, max_shard_size="8KB")
    ours = Llama.from_pretrained(tmp_path)
    assert ours.eos_token_id == (3, 5)
    ours.replace(eos_token_id=7, layers=ours.layers[:1]).save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert again.generation_config.eos_token_id == 7 and len(again.model.layers) == 1


def test_the_last_positions_of_llama_3_turn_by_the_same_angles():
    """An error in the last bit of a fast frequency would show here."""
    scaling = LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192}
    del scaling["rope_theta"]
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=2**17, rope_parameters=scaling | {"rope_theta": 5e5}
    )
    positions, x = np.arange(2**17 - 4, 2**17), np.ones((1, 1, 4, 64), "float32")
    theirs = transformers.models.llama.modeling_llama
    tables = theirs.LlamaRotaryEmbedding(config)(torch.tensor(x), torch.tensor(positions)[None])
    expected, _ = theirs.apply_rotary_pos_emb(torch.tensor(x), torch.tensor(x), *tables)
    rope = ptn.nn.RotaryEmbedding(64, 5e5, scaling=scaling)
    np.testing.assert_allclose(jax.jit(rope)(x, positions), expected, atol=1e-4)


@pytest.fixture(scope="module")
def smol():
    """Our model, theirs, and a conversation's ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    question = [{"role": "user", "content": "Why is the sea salty?"}]
    ids = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return Llama.from_pretrained(SMOL), theirs, np.array([ids])


def test_a_published_model_gives_the_same_logits(smol):
    ours, theirs, ids = smol
    assert ours.eos_token_id == 2 and ours.lm_head.weight is ours.embed_tokens.weight
    np.testing.assert_allclose(run(ours, ids), logits_of(theirs, ids), atol=1e-3)


@pytest.mark.parametrize("penalty", [None, 1.3])
def test_a_published_model_gives_the_same_greedy_text(smol, penalty):
    ours, theirs, ids = smol
    options = {} if penalty is None else {"repetition_penalty": penalty}
    text = theirs.generate(torch.tensor(ids), max_new_tokens=24, do_sample=False, **options)
    assert ours.generate(ids, 24, **options).tolist() == text[:, ids.shape[1] :].tolist()


def test_a_scaled_model_gives_the_same_greedy_text_with_a_penalty(tmp_path):
    theirs, ids = random_llama("llama3"), IDS[:1, :6]
    theirs.generation_config.eos_token_id = theirs.config.eos_token_id = None
    theirs.save_pretrained(tmp_path)
    text = theirs.generate(torch.tensor(ids), max_new_tokens=90, repetition_penalty=3.0)
    tokens = Llama.from_pretrained(tmp_path).generate(ids, 90, repetition_penalty=3.0)
    assert tokens.tolist() == text[:, 6:].tolist()


def test_a_cached_model_loads_offline_only_if_its_end_tokens_are_known(monkeypatch, tmp_path):
    commit, repository = "c0ffee" + "0" * 34, tmp_path / "models--owner--model"
    random_llama("grouped and tied").save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    file = repository / "snapshots" / commit / "generation_config.json"
    file.write_text('{"eos_token_id": 9}')
    assert Llama.from_pretrained("owner/model").eos_token_id == 9

    file.unlink()
    with pytest.raises(ConnectionError, match=r"generation_config\.json of owner/model is not in"):
        Llama.from_pretrained("owner/model")
    # The client leaves this mark once the Hub has said that there is no such file.
    (repository / ".no_exist" / commit).mkdir(parents=True)
    (repository / ".no_exist" / commit / file.name).touch()
    assert Llama.from_pretrained("owner/model").eos_token_id == (3, 5)
