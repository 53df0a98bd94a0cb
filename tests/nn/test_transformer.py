import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pytreenet import nn

SOURCE = np.random.default_rng(0).normal(size=(2, 5, 8)).astype("f4")
TARGET = np.random.default_rng(1).normal(size=(2, 3, 8)).astype("f4")


def filled(model):
    rng = np.random.default_rng(2)
    shapes = {name: array.shape for name, array in model.named_parameters()}
    return model.load_state_dict({k: rng.uniform(-0.7, 0.7, v) for k, v in shapes.items()})


def affine(x, layer):
    return x @ np.asarray(layer.weight).T + np.asarray(layer.bias)


def normalised(x, norm):
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01)
    return standard * np.asarray(norm.weight) + np.asarray(norm.bias)


def attended(x, source, layer, hidden):
    w, b = np.reshape(layer.in_proj_weight, (3, 8, 8)), np.reshape(layer.in_proj_bias, (3, 8))
    q, k, v = (
        (given @ np.asarray(w[i]).T + np.asarray(b[i])).reshape(2, -1, 2, 4)
        for i, given in enumerate([x, source, source])
    )
    powers = np.exp(np.einsum("blhd,bshd->bhls", q, k) / 2) * ~hidden
    heads = np.einsum("bhls,bshd->blhd", powers / powers.sum(-1, keepdims=True), v)
    return affine(heads.reshape(x.shape), layer.out_proj)


def numpy_layer(layer, x, hidden, memory=None, hidden_memory=None):
    branches = [lambda x: attended(x, x, layer.self_attn, hidden)]
    if memory is not None:
        branches.append(lambda x: attended(x, memory, layer.multihead_attn, hidden_memory))
    branches.append(lambda x: affine(np.tanh(affine(x, layer.linear1)), layer.linear2))
    for number, branch in enumerate(branches, 1):
        norm = getattr(layer, f"norm{number}")
        x = x + branch(normalised(x, norm)) if layer.norm_first else normalised(x + branch(x), norm)
    return x


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_with_every_mask_matches_numpy(norm_first):
    options = {"layer_norm_eps": 0.01, "batch_first": True, "norm_first": norm_first}
    model = filled(nn.Transformer(8, 2, 2, 2, 6, activation=jnp.tanh, **options)).eval()
    rng = np.random.default_rng(3)
    masks = [rng.random(shape) < 0.3 for shape in [(5, 5), (3, 3), (3, 5), (2, 5), (2, 3), (2, 5)]]
    for mask in masks:
        mask[:, 0] = False
    source, target, across = (masks[i] | masks[i + 3][:, None, None] for i in range(3))

    memory, expected = SOURCE, TARGET
    for layer in model.encoder.layers:
        memory = numpy_layer(layer, memory, source)
    memory = normalised(memory, model.encoder.norm)
    for layer in model.decoder.layers:
        expected = numpy_layer(layer, expected, target, memory, across)
    expected = normalised(expected, model.decoder.norm)
    assert_allclose(jax.jit(model)(SOURCE, TARGET, *masks), expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("part, shape", [("src", (5, 5)), ("tgt", (3, 3)), ("memory", (3, 5))])
def test_each_causal_flag_applies_the_causal_mask(part, shape):
    model = filled(nn.Transformer(8, 2, 1, 1, 6, dropout=0, batch_first=True))
    flagged = model(SOURCE, TARGET, **{f"{part}_is_causal": True})
    masked = model(SOURCE, TARGET, **{f"{part}_mask": ~np.tri(*shape, dtype=bool)})
    assert_allclose(flagged, masked, atol=1e-6, equal_nan=False)
    assert abs(flagged - model(SOURCE, TARGET)).max() > 1e-4


def test_the_subsequent_mask_hides_what_is_above_the_diagonal():
    expected = np.array([[0, -np.inf, -np.inf], [0, 0, -np.inf], [0, 0, 0]], "f4")
    assert_array_equal(nn.Transformer.generate_square_subsequent_mask(3), expected, strict=True)


def test_the_layers_of_a_stack_start_equal_and_train_apart():
    layer = nn.TransformerEncoderLayer(32, 2, 48, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).init(0)
    assert_array_equal(encoder.layers[0].linear1.weight, encoder.layers[1].linear1.weight)
    first, second = jax.jit(jax.grad(lambda m: jnp.sin(m(np.tile(SOURCE, 4))).sum()))(
        encoder
    ).layers
    assert abs(first.linear1.weight - second.linear1.weight).max() > 1e-3


def test_a_transformer_draws_every_matrix_xavier_uniform_and_on_its_own():
    arrays = nn.Transformer(32, 2, 2, 2, 48).init(0).state_dict()
    matrices = [np.asarray(array) for array in arrays.values() if array.ndim == 2]
    assert len({matrix.tobytes() for matrix in matrices}) == len(matrices) == 20
    for matrix in matrices:
        assert 0.98 < abs(matrix).max() / (6 / sum(matrix.shape)) ** 0.5 <= 1


def test_a_custom_encoder_keeps_the_weights_that_it_has():
    encoder = filled(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 6), 1))
    model = nn.Transformer(8, 2, 1, 1, 6, custom_encoder=encoder).init(0)
    assert_array_equal(model.encoder.layers[0].linear1.weight, encoder.layers[0].linear1.weight)


def test_dropout_follows_the_key_and_needs_one_only_in_training():
    layer = filled(nn.TransformerDecoderLayer(8, 2, 6, batch_first=True))
    run = jax.jit(lambda key: layer(TARGET, SOURCE, rng=key))
    assert_array_equal(run(0), run(0))
    assert not np.allclose(run(0), run(1))
    assert not np.allclose(run(0), layer.eval()(TARGET, SOURCE))
    with pytest.raises(RuntimeError, match=r"self_attn.*rng="):
        layer(TARGET, SOURCE)


def test_an_activation_that_is_a_module_is_a_child():
    layer = nn.TransformerEncoderLayer(8, 2, 6, activation=nn.Linear(6, 6))
    assert "activation.weight" in dict(layer.named_parameters())


def test_a_decoder_refuses_a_missing_memory():
    with pytest.raises(TypeError, match="memory must be an array"):
        filled(nn.TransformerDecoderLayer(8, 2, 6)).eval()(TARGET, None)


@pytest.mark.parametrize(
    "construct, error, message",
    [
        (lambda: nn.TransformerEncoderLayer(8, 3), ValueError, "multiple of nhead"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 0), ValueError, "dim_feedforward"),
        (lambda: nn.TransformerDecoderLayer(8, 2, activation="rleu"), ValueError, "rleu"),
        (lambda: nn.TransformerDecoderLayer(8, 2, activation=None), TypeError, "activation"),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer, 2), TypeError, "Construct"),
        (lambda: nn.TransformerDecoder(nn.Identity(), 2, True), TypeError, "norm"),
        (lambda: nn.Transformer(num_decoder_layers=-1), ValueError, "num_decoder_layers"),
    ],
)
def test_an_impossible_argument_fails_at_construction(construct, error, message):
    with pytest.raises(error, match=message):
        construct()
