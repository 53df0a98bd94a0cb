"""Published models through `from_torch`: outputs at another size, and one step of training."""

import pytest
import torch
import transformers

import pytreenet as ptn
from tests.parity.importing.agreement import assert_same_outputs, assert_same_step


def text(batch, size):
    mask = torch.ones(batch, 4 * size, dtype=torch.long)
    mask[0, -3:] = 0
    return {"input_ids": torch.randint(1000, 9000, mask.shape), "attention_mask": mask}


def images(batch, size):
    return {"pixel_values": torch.randn(batch, 3, 28 * size, 56)}


def speech(batch, size):
    ids = torch.randint(1000, 9000, (batch, size))
    return {"input_features": torch.randn(batch, 80, 3000) / 2, "decoder_input_ids": ids}


MODELS = {
    "distilbert/distilbert-base-uncased": (text, {"dropout": 0.0, "attention_dropout": 0.0}),
    "microsoft/resnet-50": (images, {}),
    "facebook/dinov2-small": (images, {}),
    "openai/whisper-tiny": (speech, {}),
}


SLOWEST = ("microsoft/resnet-50", "facebook/dinov2-small")
CASES = [pytest.param(n, marks=[pytest.mark.exhaustive] if n in SLOWEST else []) for n in MODELS]


@pytest.mark.parametrize("name", CASES)
def test_a_published_model_agrees_with_pytorch(name):
    inputs, options = MODELS[name]
    torch.manual_seed(0)
    module = transformers.AutoModel.from_pretrained(name, **options)
    example = inputs(1, 2)
    model = ptn.from_torch(module, **example)
    assert_same_outputs(model, module, **inputs(2, 3), tolerance=1e-4)
    if name == "microsoft/resnet-50":
        # Among a million ReLUs, rounding flips some. PyTorch's own float32 gradients then differ
        # from its float64 ones by up to 5% in norm, so we compare with a smooth activation.
        for path, layer in list(module.named_modules()):
            if isinstance(layer, torch.nn.ReLU):
                module.set_submodule(path, torch.nn.SiLU())
        model = ptn.from_torch(module, **example)
    batch = inputs(1 if inputs is speech else 4, 2)
    assert_same_step(model.train(), module.train(), **batch, tolerance=1e-3)
