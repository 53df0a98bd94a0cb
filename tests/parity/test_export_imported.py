"""From PyTorch to ONNX: the file gives PyTorch's outputs at other sizes than the example's."""

import numpy as np
import onnxruntime
import pytest
import torch

import pytreenet as ptn
from tests.parity.importing.test_architectures import ARCHITECTURES, text, without_dropout

DISTILBERT = dict(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=24)
CASES = {"DistilBertForSequenceClassification": (text, DISTILBERT), **ARCHITECTURES}
IN_EVERY_RUN = {"DistilBertForSequenceClassification"}

SHAPES = {
    "input_ids": "b, t",
    "attention_mask": "b, t",
    "labels": "b, t",
    "decoder_input_ids": "b, s",
    "input_values": "b, t + 19",
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize(
    "name",
    [x if x in IN_EVERY_RUN else pytest.param(x, marks=pytest.mark.exhaustive) for x in CASES],
)
def test_an_imported_architecture_exports(name, tmp_path):
    inputs, options = CASES[name]
    module, example, other = without_dropout(name, options).eval(), inputs(2, 6), inputs(3, 9)
    if "pixel_values" in other:  # Only the batch axis of an image is freed.
        other = inputs(3, 6)
    shapes = {key: SHAPES.get(key, "b") for key in example}
    ptn.export(tmp_path / "net.onnx", ptn.from_torch(module, **example), **example, shapes=shapes)

    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    with torch.no_grad():
        expected = module(**other)
    names = [key for key, value in expected.items() if isinstance(value, torch.Tensor)]
    found = session.run(names, {key: value.numpy() for key, value in other.items()})
    for key, value in zip(names, found, strict=True):
        np.testing.assert_allclose(value, expected[key], atol=1e-4, err_msg=key)
