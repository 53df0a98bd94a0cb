"""`save_pretrained` writes what `from_pretrained` reads, or says why it cannot."""

import errno
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import pytreenet as ptn
from pytreenet import nn
from pytreenet.models import GPT2, ResNet, ViT
from pytreenet.nn import utils

HEAD = nn.Linear(8, 2)


@pytest.fixture(scope="module")
def vit(scrambled):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 6}
    return scrambled(ViT((4, 6), 2, num_classes=3, num_hidden_layers=2, qkv_bias=False, **sizes))


@pytest.fixture(scope="module")
def gpt2(scrambled):
    return scrambled(GPT2(11, n_positions=5, n_embd=8, n_layer=2, n_head=2, eos_token_id=[1, 2]))


def same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def test_a_model_comes_back_equal(vit, gpt2, tmp_path):
    for model in (vit, gpt2):
        model.save_pretrained(tmp_path / "new" / "folder")
        loaded = type(model).from_pretrained(tmp_path / "new" / "folder")
        assert ptn.tree_equal(loaded, model)
    assert sorted(each.name for each in (tmp_path / "new" / "folder").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


@pytest.mark.long
@pytest.mark.exhaustive
def test_changes_that_the_config_can_tell_are_saved(vit, gpt2, scrambled, tmp_path):
    head = nn.Dense(5).init(0, np.ones(8, "float32"))
    changed = vit.requires_grad_(False).replace(
        head=head, blocks=vit.blocks[:1], drop=nn.Identity()
    )
    untied = gpt2.replace(lm_head=scrambled(nn.Linear(8, 11, bias=False)), h=[nn.Remat(gpt2.h[1])])
    for model in (changed.train(), untied):
        model.save_pretrained(tmp_path)
        assert same_state(type(model).from_pretrained(tmp_path), model)


def test_a_resnet_is_written_in_timms_format(tmp_path):
    shapes = jax.eval_shape(ResNet(18, in_channels=1).replace(fc=nn.Linear(512, 7)).init, 0)
    model = jax.tree.map(lambda array: np.full(array.shape, array.size % 97, array.dtype), shapes)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["architecture"], config["num_classes"]) == ("resnet18", 7)
    assert load_file(tmp_path / "model.safetensors")["bn1.num_batches_tracked"].dtype.kind == "i"
    assert same_state(ResNet.from_pretrained(tmp_path), model)
    for changed, cause in [
        (model.replace(layer4=model.layer4[:1]), r"no ResNet has stages of \(2, 2, 2, 1\)"),
        (model.replace(conv1=model.conv1.replace(stride=(1, 1))), r"conv1.stride is \(1, 1\)"),
        (model.replace(maxpool=nn.Identity()), "maxpool is a Identity"),
    ]:
        with pytest.raises(ValueError, match=cause):
            changed.save_pretrained(tmp_path)


def test_a_model_that_no_longer_fits_is_refused_with_the_cause(vit, gpt2, scrambled, tmp_path):
    class Doubled(ViT):
        def call(self, images):
            return 2 * super().forward(images)

    head, attn = scrambled(HEAD), vit.blocks[1].attn
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 1}
    for model, cause in [
        (vit.replace(head=nn.Sequential(nn.Dropout(), head)), "head is a Sequential"),
        (vit.replace(head=head.replace(bias=None)), "head.bias is None"),
        (vit.replace(head=nn.Dense(5, "relu").init(0, np.ones(8, "float32"))), "head is a Dense"),
        (vit.replace(head=utils.parametrize(head, "bias", nn.Tanh())), "ParametrizedLinear"),
        (vit.set_submodule("blocks.1.attn", attn.replace(num_heads=4)), "num_heads is 4, not 2"),
        (vit.replace(norm=vit.norm.replace(eps=0.1)), "blocks.0.norm1.eps is 1e-12, not 0.1"),
        (vit.replace(blocks=nn.Scan(list(vit.blocks))), "blocks is a Scan"),
        (vit.register_forward_hook(lambda m, x, y: -y, at="head"), "head has a forward hook"),
        (vit.add_module("extra", head), "extra is new"),
        (scrambled(Doubled(2, 2, num_hidden_layers=1, **sizes)), "the model is a Doubled"),
        (gpt2.replace(lm_head=head), r"lm_head.weight is an array of shape \(2, 8\)"),
        (gpt2.replace(wpe=nn.Embedding(5, 8, max_norm=1.0).init(0)), "max_norm is 1.0, not None"),
        (ptn.stack([gpt2]), "is a stack"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.save_pretrained(tmp_path / "refused")
    with pytest.raises(RuntimeError, match="has not been drawn"):
        vit.replace(head=HEAD).save_pretrained(tmp_path / "refused")
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_folder_as_it_was(vit, gpt2, tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    vit.save_pretrained(tmp_path)
    before = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    monkeypatch.setattr(Path, "write_text", full_disk)  # The weights are written by then.
    with pytest.raises(OSError, match=r"No space left.*unchanged"):
        gpt2.save_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="Name a folder"):
        gpt2.save_pretrained(tmp_path / "config.json")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == before
