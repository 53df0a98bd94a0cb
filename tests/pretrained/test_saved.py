"""transformers loads what `save_pretrained` wrote, and gives our logits. Nothing is downloaded."""

import jax
import numpy as np
import pytest
import torch
import transformers

from pytreenet import nn
from pytreenet.models import GPT2, ViT

RNG = np.random.default_rng(0)


def scrambled(model):
    shapes = jax.eval_shape(model.init, 0)
    return jax.tree.map(lambda a: jax.device_put(RNG.normal(0, 0.5, a.shape)), shapes).eval()


def assert_same_logits(model, auto_class, folder, x):
    model.save_pretrained(folder)
    theirs, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    expected = theirs.eval()(torch.tensor(x)).logits.detach()
    np.testing.assert_allclose(jax.jit(type(model).__call__)(model, x), expected, atol=1e-4)
    return theirs


@pytest.mark.parametrize("new_head", [False, True])
def test_gpt2(new_head, tmp_path):
    sizes = {"n_positions": 9, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_inner": 12}
    model = GPT2(11, layer_norm_epsilon=0.1, eos_token_id=3, **sizes)
    if new_head:
        model = model.replace(lm_head=nn.Linear(8, 11, bias=False))
    ids = RNG.integers(11, size=(2, 5))
    theirs = assert_same_logits(scrambled(model), transformers.AutoModelForCausalLM, tmp_path, ids)
    assert (theirs.lm_head.weight is theirs.transformer.wte.weight) != new_head
    assert theirs.config.eos_token_id == 3


@pytest.mark.parametrize(("size", "classes", "qkv_bias"), [((4, 4), 2, True), ((4, 6), 5, False)])
def test_vit_with_a_new_head(size, classes, qkv_bias, tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 6}
    model = ViT(size, 2, num_channels=1, num_hidden_layers=2, qkv_bias=qkv_bias, **sizes)
    model = scrambled(model.replace(head=nn.Linear(8, classes)))
    images = RNG.normal(size=(2, 1, *size)).astype("float32")
    assert_same_logits(model, transformers.AutoModelForImageClassification, tmp_path, images)


def test_a_narrow_model_stays_narrow(tmp_path):
    model = scrambled(GPT2(11, n_positions=4, n_embd=4, n_layer=1, n_head=1)).bfloat16()
    model.save_pretrained(tmp_path)
    weight = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.detach()
    assert weight.dtype == torch.bfloat16
    np.testing.assert_array_equal(weight.float(), model.wte.weight.astype("float32"))
