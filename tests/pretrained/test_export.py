"""The published models as ONNX files, at other sizes than their examples'."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import pytreenet as ptn
from pytreenet.models import GPT2, ResNet, ViT

GENERATOR = np.random.default_rng(0)


def images(*shape):
    return GENERATOR.standard_normal(shape, np.float32)


def ids(*shape):
    return GENERATOR.integers(0, 50257, shape)


@pytest.mark.parametrize(
    ("kind", "name", "shapes", "example", "other"),
    [
        (ResNet, "timm/resnet18.a1_in1k", "b", images(1, 3, 224, 224), images(3, 3, 224, 224)),
        (GPT2, "distilbert/distilgpt2", "b, t", ids(1, 4), ids(3, 11)),
        pytest.param(
            *(
                ViT,
                "google/vit-base-patch16-224",
                "b",
                images(1, 3, 224, 224),
                images(3, 3, 224, 224),
            ),
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["resnet", "gpt2", "vit"],
)
def test_a_published_model_gives_its_logits_in_onnxruntime(
    kind, name, shapes, example, other, tmp_path
):
    model, path = kind.from_pretrained(name), tmp_path / "net.onnx"
    ptn.export(path, model, example, shapes=shapes)
    assert path.stat().st_size < 1.02 * sum(x.nbytes for x in jax.tree.leaves(model))
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(None, {session.get_inputs()[0].name: other})
    np.testing.assert_allclose(logits, jax.jit(kind.__call__)(model, other), rtol=0, atol=1e-3)
