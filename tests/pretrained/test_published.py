"""Real models from the Hugging Face Hub, against PyTorch on the same weights."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch.nn import functional as T

import pytreenet as ptn
from pytreenet.models import GPT2, ResNet, ViT

DISTILGPT2 = "distilbert/distilgpt2"
TEXTS = ["The lighthouse keeper climbed the stairs, and at the top he found", "Bread is"]
call = jax.jit(lambda model, *inputs: model(*inputs))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def photos(mean, std):
    """A temple and a dahlia."""
    crops = [
        Image.fromarray(image[:, 106:533]).resize((224, 224))
        for image in load_sample_images().images
    ]
    return np.float32((np.stack(crops) / 255 - mean) / std).transpose(0, 3, 1, 2)


def torch_features(state, x):
    def conv(x, name, norm, stride=1):
        weight = state[f"{name}.weight"]
        x = T.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        parts = "running_mean", "running_var", "weight", "bias"
        return T.batch_norm(x, *(state[f"{norm}.{part}"] for part in parts))

    x = T.max_pool2d(conv(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in sorted({name[:9] for name in state if name.startswith("layer")}):
        stride = 2 if at in ("layer2.0.", "layer3.0.", "layer4.0.") else 1
        strides = (1, stride, 1) if at + "conv3.weight" in state else (stride, 1)
        y = x
        for i, each in enumerate(strides, 1):
            y = conv(y.relu() if i > 1 else y, f"{at}conv{i}", f"{at}bn{i}", each)
        if at + "downsample.0.weight" in state:
            x = conv(x, at + "downsample.0", at + "downsample.1", stride)
        x = (x + y).relu()
    return x


def torch_head(state, features):
    return T.linear(features.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_resnet_gives_pytorchs_logits_and_knows_the_flower(name):
    images = photos([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    logits = call(ResNet.from_pretrained(name), images)
    state = load_file(hf_hub_download(name, "model.safetensors"))
    assert_close(logits, torch_head(state, torch_features(state, torch.tensor(images))))
    assert 985 in np.argsort(logits[1])[-5:]  # daisy, the nearest that ImageNet has


def test_the_manuals_grad_cam_is_pytorchs_and_lights_up_the_flower():
    text = (Path(__file__).parents[2] / "docs/inspection.md").read_text()
    block = re.search(r"^```py\n(.*?)^```", text, re.M | re.S)[1]
    image = photos([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[1:]
    exec(block, scope := {"ptn": ptn, "jax": jax, "image": image})
    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    features = torch_features(state, torch.tensor(image)).requires_grad_()
    with torch.enable_grad():
        torch_head(state, features).max().backward()
    heat = (features.grad.mean((2, 3), keepdim=True) * features).sum(1, keepdim=True).relu()
    assert_close(scope["heat"], T.interpolate(heat / heat.max(), 224, mode="bilinear")[0, 0])
    assert scope["heat"][112, 112] > 5 * scope["heat"][0, 0] and block.count("\n") < 10


def test_vit_gives_pytorchs_logits():
    name, images = "google/vit-base-patch16-224", photos(0.5, 0.5)
    theirs = transformers.ViTForImageClassification.from_pretrained(name)
    assert_close(call(ViT.from_pretrained(name), images), theirs(torch.tensor(images)).logits)


@pytest.fixture(scope="module")
def gpt2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(DISTILGPT2)
    return tokenizer, GPT2.from_pretrained(DISTILGPT2), theirs


def test_gpt2_gives_pytorchs_logits(gpt2):
    tokenizer, ours, theirs = gpt2
    ids = tokenizer(TEXTS[0], return_tensors="pt")["input_ids"]
    assert_close(call(ours, ids.numpy()), theirs(ids).logits)


def test_forty_greedy_tokens_equal_those_of_transformers_alone_and_in_a_batch(gpt2):
    tokenizer, ours, theirs = gpt2
    expected = []
    for text in TEXTS:
        encoded = tokenizer(text, return_tensors="pt")
        tokens = theirs.generate(**encoded, max_new_tokens=40, do_sample=False)
        expected.append(tokens[0, encoded["input_ids"].shape[1] :].tolist())
        assert ours.generate(**encoded, max_new_tokens=40).tolist() == expected[-1:]
    assert ours.generate(**tokenizer(TEXTS), max_new_tokens=40).tolist() == expected


def scrambled(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    return model.eval()


def test_a_sharded_gpt2_that_transformers_saves_today_loads(tmp_path):
    sizes = {"vocab_size": 50, "n_positions": 9, "n_embd": 16, "n_layer": 2, "n_head": 2}
    sizes |= {"eos_token_id": [3, 7], "loss_type": "ForCausalLM"}
    config = transformers.GPT2Config(**sizes, n_inner=24, tie_word_embeddings=False)
    theirs = scrambled(transformers.GPT2LMHeadModel(config))
    theirs.save_pretrained(tmp_path, max_shard_size="8KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    ids = torch.randint(50, (2, 9))
    assert_close(call(GPT2.from_pretrained(tmp_path), ids.numpy()), theirs(ids).logits)


@pytest.mark.parametrize("has_old_names", [True, False])
def test_a_vit_that_transformers_saves_today_loads(tmp_path, has_old_names):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 10}
    config = transformers.ViTConfig(**sizes, image_size=(8, 6), patch_size=(4, 2), qkv_bias=False)
    theirs = scrambled(transformers.ViTForImageClassification(config))
    theirs.save_pretrained(tmp_path, save_original_format=has_old_names)
    images = torch.randn(2, 3, 8, 6)
    assert_close(call(ViT.from_pretrained(tmp_path), images.numpy()), theirs(images).logits)
