"""The stock layers in both kinds of file, at other sizes than the example's."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.models import GPT2, ResNet, ViT
from pytreenet.nn import functional as F
from tests.nn.test_contract import CASES, first, prepared

call = jax.jit(lambda model, *inputs: model(*inputs))


def run_file(path, *inputs):
    if path.suffix == ".jax":
        return jax.tree.leaves(jax.export.deserialize(bytearray(path.read_bytes())).call(*inputs))
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, jax.tree.leaves(inputs), strict=True)))


def assert_same(path, model, *inputs, tolerance=2e-4):
    output = call(model, *inputs)
    if path.suffix == ".jax" and hasattr(output, "_asdict"):  # The file gives a dict.
        output = dict(output._asdict())
    expected = jax.tree.leaves(output)
    for ours, theirs in zip(expected, run_file(path, *inputs), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(theirs, np.float32(ours), rtol=tolerance, atol=tolerance)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def randomised(model, *inputs):
    """The built model in evaluation mode, with no array left at zero or one."""
    generator = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: model.init(0, *inputs))

    def draw(path, kind):
        if "running_var" in str(path):
            return generator.uniform(0.5, 1.5, kind.shape).astype(kind.dtype)
        fan_in = np.prod(kind.shape[1:]) if kind.ndim > 1 else 4
        return (generator.standard_normal(kind.shape) / fan_in**0.5).astype(kind.dtype)

    return jax.device_put(jax.tree.map_with_path(draw, shapes)).eval()


def in_every_run(is_chosen, *values):
    return pytest.param(*values, marks=() if is_chosen else pytest.mark.exhaustive)


CHOSEN = {"Ensemble", "Scan", "GRU", "Transformer", "CrossEntropyLoss", *list(CASES)[::16]}


@pytest.mark.parametrize("suffix", [".onnx", pytest.param(".jax", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", [in_every_run(name in CHOSEN, name) for name in CASES])
def test_every_stock_layer_exports_with_a_free_first_axis(name, suffix, tmp_path):
    (layer, inputs), path = prepared(name), tmp_path / f"net{suffix}"
    both_sets = jax.tree.map(lambda x: np.concatenate(x) if x.ndim > 1 else x[0], inputs)
    shapes = None
    if name == "CTCLoss":  # Its scores have time first, and then the batch.
        shapes = ["t, b", "b", "b", "b"]
        both_sets = np.concatenate(inputs[0], 1), *both_sets[1:]
    ptn.export(path, layer.eval(), *first(inputs), shapes=shapes)
    assert_same(path, layer.eval(), *both_sets)


WINDOWS = {
    "Conv": [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        nn.Conv2d(4, 4, 4, padding="same", groups=4, bias=False),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
        nn.Ensemble(nn.Conv2d(4, 2, 3), 3),
    ],
    "ConvTranspose": [
        nn.ConvTranspose2d(4, 6, 3, (2, 3), (1, 0), output_padding=(1, 2), groups=2),
        nn.ConvTranspose2d(4, 2, (2, 3), dilation=2),
    ],
    "MaxPool": [
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d((2, 3), 2, dilation=2, ceil_mode=True),
        nn.Ensemble(nn.Sequential(nn.PReLU(), nn.MaxPool2d(2)), 2),
    ],
    "AveragePool": [nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, True, count_include_pad=False)],
}


@pytest.mark.parametrize(
    ("operator", "layer"),
    [
        in_every_run(i == 0, name, layer)
        for name in WINDOWS
        for i, layer in enumerate(WINDOWS[name])
    ],
)
def test_a_window_is_onnxs_own_operator_at_any_image_size(operator, layer, tmp_path, normal):
    x, path = normal(2, 4, 8, 9), tmp_path / "net.onnx"
    layer = randomised(layer, x)
    ptn.export(path, layer, x, shapes="b, _, h + 4, w + 4")
    assert operators(path).count(operator) == 1
    assert_same(path, layer, normal(3, 4, 13, 6))


def test_a_max_pool_keeps_nan_and_takes_a_masked_example(tmp_path, normal):
    model = randomised(nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)))
    x, path = normal(2, 16, 6, 6), tmp_path / "net.onnx"
    ptn.export(path, model, x)
    x[1, 3, 2, 3] = np.nan
    assert np.isnan(run_file(path, x)[0]).sum() == 16 * 2
    assert_same(path, model, x)
    ptn.export(path, nn.MaxPool1d(2).eval(), np.float32([[[1, np.inf, -np.inf, -np.inf]]]))


def test_images_of_any_size_are_resized_and_pooled_whole(tmp_path, normal):
    @jax.tree_util.Partial
    def model(x):
        small = F.interpolate(x, scale_factor=(0.75, 1.125), mode="bilinear")
        return (
            *(small, F.interpolate(x, scale_factor=3), F.interpolate(x, (4, 5), mode="bicubic")),
            F.interpolate(small, x.shape[2:], mode="nearest-exact") + x,
            F.interpolate(small, x.shape[2:], mode="bicubic", align_corners=True),
            *(F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, 1)),
        )

    ptn.export(path := tmp_path / "net.onnx", model, normal(1, 2, 8, 9), shapes="_, _, h + 1, w")
    assert_same(path, model, normal(1, 2, 13, 6))


def test_a_conv_net_has_its_weights_as_they_are_stored_and_no_transposes(tmp_path, normal):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    model = randomised(nn.Sequential(*layers, nn.ConvTranspose2d(4, 6, 2, 2, groups=2)))
    ptn.export(path := tmp_path / "net.onnx", model, normal(2, 3, 8, 8))
    graph = onnx.load(path).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type.startswith("Conv")]
    assert [node.input[1] for node in convolutions] == ["0.weight", "4.weight"]
    np.testing.assert_array_equal(weights["4.weight"], model[4].weight)
    assert "Relu" in operators(path) and "Transpose" not in operators(path)
    assert {node.domain for node in graph.node} == {""}


class Tagger(ptn.Module):
    def __init__(self):
        self.lstm = nn.LSTM(4, 3, bidirectional=True, batch_first=True)
        self.block = nn.Scan(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2)

    def forward(self, x, lengths):
        y, (h, _) = self.lstm(x, lengths=lengths)
        is_padding = jnp.arange(x.shape[1])[None] >= lengths[:, None]
        y = self.block(y, src_key_padding_mask=is_padding)
        return F.scaled_dot_product_attention(y, y, y, is_causal=True), h


def test_padded_sequences_of_any_length_pass_an_lstm_and_attention(tmp_path, normal):
    model, path = randomised(Tagger()), tmp_path / "net.onnx"
    ptn.export(path, model, normal(2, 5, 4), np.int32([5, 1]), shapes="b, t")
    assert_same(path, model, normal(3, 9, 4), np.int32([9, 2, 6]))


def test_gpt2_has_its_tied_weight_once_and_refuses_more_than_its_context(tmp_path):
    model = randomised(GPT2(vocab_size=13, n_positions=10, n_embd=8, n_layer=1, n_head=2))
    ids, path = np.arange(30).reshape(3, 10) % 13, tmp_path / "net.onnx"
    ptn.export(path, model, ids[:2, :4], attention_mask=ids[:2, :4] > 0, shapes="b, t")
    assert [each.name for each in onnx.load(path).graph.initializer if 13 in each.dims] == [
        "wte.weight"
    ]
    assert_same(path, model, ids, ids > 1)
    too_long = np.ones((1, 11), np.int64)
    with pytest.raises(Exception, match="this model needs t <= 10"):
        run_file(path, too_long, too_long > 0)


@pytest.mark.exhaustive
def test_resnet_takes_any_image_size_and_vit_any_batch(tmp_path, normal):
    resnet, path = randomised(ResNet(18, 5)), tmp_path / "net.onnx"
    ptn.export(path, resnet, normal(2, 3, 40, 48), shapes="b, _, h, w")
    assert_same(path, resnet, normal(3, 3, 71, 33))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vit = randomised(ViT(image_size=8, patch_size=4, intermediate_size=6, **sizes))
    ptn.export(path, vit, normal(2, 3, 8, 8))
    assert_same(path, vit, normal(5, 3, 8, 8))


@pytest.mark.parametrize("narrow", ["half", "bfloat16", in_every_run(False, "autocast")])
def test_a_model_in_16_bits_exports(narrow, tmp_path, normal):
    layers = nn.Conv1d(4, 6, 2), nn.BatchNorm1d(6), nn.GELU(), nn.MaxPool1d(2), nn.Linear(2, 3)
    model, x = randomised(nn.Sequential(*layers)), normal(5, 4, 5)
    model = model.autocast(jnp.bfloat16) if narrow == "autocast" else getattr(model, narrow)()
    x = x.astype({"half": np.float16, "bfloat16": jnp.bfloat16, "autocast": np.float32}[narrow])
    ptn.export(path := tmp_path / "net.onnx", model, x[:2])
    (found,) = run_file(path, x if narrow == "half" else np.float32(x))
    np.testing.assert_allclose(found, np.float32(call(model, x)), atol=0.03)
    (weight,) = (each for each in onnx.load(path).graph.initializer if each.name == "0.weight")
    assert len(weight.raw_data) == model[0].weight.nbytes
