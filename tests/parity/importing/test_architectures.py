"""Architectures from transformers, small and random, agree at other sizes and in training."""

import jax
import pytest
import torch
import transformers

import pytreenet as ptn
from tests.parity.importing.agreement import assert_same_outputs, assert_same_step

BERT = dict(
    vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24
)
LLAMA = BERT | dict(num_key_value_heads=1, head_dim=8, use_cache=False)
VIT = BERT | dict(image_size=16, patch_size=4)
SEQ2SEQ = dict(
    vocab_size=50,
    d_model=16,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=24,
    decoder_ffn_dim=24,
    pad_token_id=1,
)


def text(batch, time):
    mask = torch.ones(batch, time, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(3, 50, (batch, time)), "attention_mask": mask}


def labelled_text(batch, time):
    return text(batch, time) | {"labels": torch.randint(3, 50, (batch, time))}


def text_pair(batch, time):
    return text(batch, time) | {"decoder_input_ids": torch.randint(3, 50, (batch, time - 2))}


def images(batch, time):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


def images_of_any_size(batch, time):
    return {"pixel_values": torch.randn(batch, 3, 4 * time + 8, 32)}


def sound(batch, time):
    return {"input_values": torch.randn(batch, 30 * time)}


def spectra(batch, time):
    ids = torch.randint(3, 50, (batch, time))
    return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": ids}


ARCHITECTURES = {
    "BertForMaskedLM": (labelled_text, BERT | dict(output_hidden_states=True)),
    "RobertaForSequenceClassification": (text, BERT),
    "AlbertModel": (text, BERT | dict(embedding_size=8)),
    "DebertaV2Model": (
        text,
        BERT | dict(relative_attention=True, pos_att_type=["p2c", "c2p"], pooler_hidden_size=16),
    ),
    "GPT2LMHeadModel": (labelled_text, dict(vocab_size=50, n_embd=16, n_layer=2, n_head=2)),
    "LlamaForCausalLM": (labelled_text, LLAMA),
    "MixtralForCausalLM": (text, LLAMA | dict(num_local_experts=3)),
    "Gemma2ForCausalLM": (text, LLAMA | dict(sliding_window=4)),
    "T5ForConditionalGeneration": (
        text_pair,
        dict(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2),
    ),
    "BartModel": (text_pair, SEQ2SEQ),
    "WhisperForConditionalGeneration": (
        spectra,
        SEQ2SEQ | dict(num_mel_bins=8, max_source_positions=10, max_target_positions=20),
    ),
    "Wav2Vec2Model": (
        sound,
        BERT
        | dict(conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], mask_time_prob=0)
        | dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2),
    ),
    "ViTForImageClassification": (images, VIT),
    "Dinov2Model": (images_of_any_size, VIT),
    "CLIPVisionModel": (images, VIT),
    "SwinModel": (
        images_of_any_size,
        dict(
            image_size=32, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
        ),
    ),
    "ConvNextModel": (images_of_any_size, dict(num_stages=2, hidden_sizes=[8, 12], depths=[1, 1])),
    "ResNetForImageClassification": (
        images_of_any_size,
        dict(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
    ),
    "SegformerForSemanticSegmentation": (
        images_of_any_size,
        dict(num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16])
        | dict(patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2])
        | dict(decoder_hidden_size=8),
    ),
}


QUICK = ("BertForMaskedLM", "LlamaForCausalLM", "T5ForConditionalGeneration", "ConvNextModel")
CASES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.exhaustive)
    for name in ARCHITECTURES
]


def without_dropout(name, options):
    cls = getattr(transformers, name)
    config = cls.config_class(**options)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    return cls(config)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", CASES)
def test_an_architecture_agrees_with_pytorch(name):
    inputs, options = ARCHITECTURES[name]
    module = without_dropout(name, options).eval()
    model = ptn.from_torch(module, **inputs(1, 6))
    assert list(model.state_dict()) == list(module.state_dict())
    assert name not in QUICK or all(leaf.dtype == "float32" for leaf in jax.tree.leaves(model))
    assert_same_outputs(model, module, **inputs(3, 9))
    assert_same_step(model.train(), module.train(), **inputs(2, 7))
