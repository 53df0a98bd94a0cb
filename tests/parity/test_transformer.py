import numpy as np
import pytest
import torch

from pytreenet import nn

from .several_inputs import same_call, same_training, twins

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")

OPTIONS = [
    {},
    {"batch_first": True, "norm_first": True, "activation": "gelu"},
    {"batch_first": True, "bias": False, "layer_norm_eps": 0.1},
]


def hidden(*shape):
    """A mask that leaves each query the first key."""
    return (np.random.default_rng(shape).random(shape) < 0.4) & (np.arange(shape[-1]) > 0)


def sequence(normal, length, options):
    return normal(3, length, 8) if options.get("batch_first") else normal(length, 3, 8)


def decoder_masks():
    return {
        "tgt_mask": ~np.tri(4, dtype=bool),
        "tgt_is_causal": True,
        "memory_mask": hidden(4, 5),
        "tgt_key_padding_mask": hidden(3, 4),
        "memory_key_padding_mask": hidden(3, 5),
    }


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_encoder_layer_matches(normal, options):
    layers = twins(lambda library: library.TransformerEncoderLayer(8, 2, 12, 0.0, **options))
    masks = {"src_mask": hidden(6, 5, 5), "src_key_padding_mask": hidden(3, 5)}
    same_call(*layers, sequence(normal, 5, options), **masks)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_decoder_layer_matches(normal, options):
    layers = twins(lambda library: library.TransformerDecoderLayer(8, 2, 12, 0.0, **options))
    inputs = sequence(normal, 4, options), sequence(normal, 5, options)
    same_call(*layers, *inputs, **decoder_masks())


@pytest.mark.parametrize("norm", [False, True])
def test_an_encoder_matches_in_evaluation_mode(normal, norm):
    def construct(library):
        layer = library.TransformerEncoderLayer(8, 2, 12, activation=library.functional.silu)
        return library.TransformerEncoder(layer, 2, library.LayerNorm(8) if norm else None).eval()

    same_call(*twins(construct), normal(5, 3, 8), mask=normal(5, 5))


def test_a_decoder_matches_on_one_sequence(normal):
    def construct(library):
        return library.TransformerDecoder(library.TransformerDecoderLayer(8, 2, 12, 0.0), 2)

    same_call(*twins(construct), normal(4, 8), normal(5, 8))


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_a_transformer_matches(normal, options):
    models = twins(lambda library: library.Transformer(8, 2, 2, 1, 12, 0.0, **options))
    masks = decoder_masks() | {"src_mask": hidden(5, 5), "src_key_padding_mask": hidden(3, 5)}
    same_call(*models, sequence(normal, 5, options), sequence(normal, 4, options), **masks)


def test_a_transformer_starts_at_the_same_scales():
    torch.manual_seed(0)
    ours, theirs = nn.Transformer(64, 2, 1, 1, 96).init(0), torch.nn.Transformer(64, 2, 1, 1, 96)
    for name, tensor in theirs.state_dict().items():
        largest = np.abs(ours.get_parameter(name)).max()
        assert largest == pytest.approx(tensor.abs().max().item(), rel=0.1), name


def test_the_subsequent_mask_matches():
    masks = [library.Transformer.generate_square_subsequent_mask(4) for library in (nn, torch.nn)]
    np.testing.assert_array_equal(masks[0], masks[1].numpy(), strict=True)


def test_ten_adamw_steps_of_a_transformer_follow_pytorch():
    def construct(library):
        layer = library.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)
        encoder = library.TransformerEncoder(layer, 2)
        return library.ModuleList([library.Embedding(11, 8), encoder, library.Linear(8, 11)])

    def logits(model, ids):
        library = nn if isinstance(model, nn.Module) else torch.nn
        mask = library.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return model[2](model[1](model[0](ids), mask))

    ids = np.random.default_rng(0).integers(0, 11, (4, 8))
    same_training(construct, logits, ids[:, :-1], ids[:, 1:])
