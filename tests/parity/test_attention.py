import numpy as np
import pytest
import torch

from pytreenet import nn

from .several_inputs import same_call, twins

FUNCTIONS = [library.functional.scaled_dot_product_attention for library in (nn, torch.nn)]


def hidden(*shape):
    """A mask that leaves each query the first key."""
    return (np.random.default_rng(0).random(shape) < 0.4) & (np.arange(shape[-1]) > 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.7},
        {"is_causal": True},
        {"attn_mask": ~hidden(2, 1, 3, 5)},
        {"attn_mask": ~hidden(3, 5) & np.array([[True], [False], [True]])},
    ],
    ids=["plain", "scale", "causal", "mask", "blind query"],
)
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_scaled_dot_product_attention_matches(normal, options, heads):
    inputs = normal(2, 4, 3, 6), normal(2, heads, 5, 6), normal(2, heads, 5, 7)
    same_call(*FUNCTIONS, *inputs, enable_gqa=heads == 2, **options)


def test_a_float_mask_and_its_gradient_match(normal):
    same_call(*FUNCTIONS, normal(4, 3, 6), normal(4, 5, 6), normal(4, 5, 7), normal(3, 5))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False},
        {"kdim": 6, "vdim": 7},
        {"add_bias_kv": True},
        {"add_zero_attn": True},
        {"add_bias_kv": True, "add_zero_attn": True, "vdim": 3, "bias": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "layout, call",
    [
        ("time first", {}),
        ("time first", {"attn_mask": hidden(3, 5), "need_weights": False}),
        ("batch first", {"attn_mask": hidden(8, 3, 5), "key_padding_mask": hidden(4, 5)}),
        (
            "unbatched",
            {
                "attn_mask": np.where(hidden(2, 3, 5), -np.inf, 0.5).astype("f4"),
                "key_padding_mask": np.linspace(-2, 1, 5, dtype="f4"),
                "average_attn_weights": False,
            },
        ),
    ],
)
def test_multihead_attention_matches(normal, options, layout, call):
    batch_first = layout != "time first"
    layers = twins(lambda nn: nn.MultiheadAttention(12, 2, batch_first=batch_first, **options))
    sizes = [(3, 12), (5, options.get("kdim", 12)), (5, options.get("vdim", 12))]
    inputs = [normal(4, *size) for size in sizes]
    if layout != "batch first":
        inputs = [x[0] if batch_first else x.swapaxes(0, 1) for x in inputs]
    same_call(*layers, *inputs, **call)


@pytest.mark.parametrize("need_weights", [False, True])
def test_is_causal_alone_matches_pytorch_with_the_mask(normal, need_weights):
    ours, theirs = twins(lambda library: library.MultiheadAttention(12, 3, dropout=0.5).eval())

    def masked(*inputs, **options):
        return theirs(*inputs, attn_mask=torch.ones(5, 5, dtype=bool).triu(1), **options)

    inputs = [normal(5, 2, 12)] * 3
    same_call(ours, theirs, *inputs, their_call=masked, is_causal=True, need_weights=need_weights)
