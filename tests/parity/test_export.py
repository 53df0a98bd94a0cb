"""What an ONNX file promises: names, types, limits, refusals, and no need of this library."""

import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import pytreenet as ptn
from pytreenet import nn

WITHOUT_US = """
import sys
sys.modules["pytreenet"] = sys.modules["jax"] = None
import numpy as np, onnxruntime
ids, state = np.arange(21).reshape(7, 3) % 5, np.ones((7, 4), "float32")
session = onnxruntime.InferenceSession(sys.argv[1])
np.save(sys.argv[2], session.run(None, {"ids": ids, "state": state})[0])
"""


class Reader(ptn.Module):
    def __init__(self):
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 2)

    def forward(self, ids, *, state, scale=1):
        state = state + scale * self.embed(ids).mean(1)
        return {"logits": self.head(state), "state": state, "best": (state.argmax(1), None)}


def signature(values):
    return [(each.name, each.type, each.shape) for each in values]


def test_names_and_types_are_the_models_and_the_file_runs_without_us(tmp_path):
    model, path = Reader().init(0).eval(), tmp_path / "net.onnx"
    ids, state = torch.tensor([[1, 2], [4, 0]]), np.ones((2, 4))
    ptn.export(path, model, ids, state=state, scale=3, shapes={"ids": "b, t"})
    session = onnxruntime.InferenceSession(path)
    assert signature(session.get_inputs()) == [
        ("ids", "tensor(int64)", ["b", "t"]),
        ("state", "tensor(float)", ["b", 4]),
    ]
    assert signature(session.get_outputs()) == [
        ("logits", "tensor(float)", ["b", 2]),
        ("output.state", "tensor(float)", ["b", 4]),
        ("best.0", "tensor(int32)", ["b"]),
    ]
    assert "MatMul" in [node.op_type for node in onnx.load(path).graph.node]
    subprocess.run([sys.executable, "-c", WITHOUT_US, path, tmp_path / "y.npy"], check=True)
    expected = model(np.arange(21).reshape(7, 3) % 5, state=np.ones((7, 4)), scale=3)["logits"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)


def test_a_size_that_is_no_multiple_is_an_error_in_the_runtime(tmp_path):
    path = tmp_path / "net.onnx"
    ptn.export(path, lambda x: x[:, : x.shape[1] // 2], np.ones((1, 8), "f"), shapes="_, 4*t")
    session = onnxruntime.InferenceSession(path)
    assert session.run(None, {"x": np.ones((1, 20), "f")})[0].shape == (1, 10)
    with pytest.raises(Exception, match=r"needs axis 1 of x to be 4\*t"):
        session.run(None, {"x": np.ones((1, 22), "f")})


def test_inputs_that_the_file_would_get_wrong_are_errors_in_the_runtime(tmp_path):
    x, ids = np.ones((2, 3), "float32"), np.ones((2, 3), "int64")
    ptn.export(tmp_path / "f.onnx", lambda x, ids: (x.mean(0), ids.mean(0)), x, ids)
    session = onnxruntime.InferenceSession(tmp_path / "f.onnx")
    assert session.run(None, {"x": x, "ids": -ids})[1].tolist() == [-1, -1, -1]
    with pytest.raises(Exception, match="needs axis 0 of ids to be batch"):
        session.run(None, {"x": x[:1], "ids": ids})
    for too_large in (2**31, -(2**31) - 1):
        with pytest.raises(Exception, match="needs the values of ids to fit in 32 bits"):
            session.run(None, {"x": x, "ids": ids * too_large})


def test_an_id_out_of_range_gives_nan_as_it_does_under_jit(tmp_path):
    ptn.export(tmp_path / "net.onnx", nn.Embedding(5, 2).init(0).eval(), np.array([1, 2]))
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (y,) = session.run(None, {"input": np.array([4, 5, -1])})
    assert np.isnan(y).all(1).tolist() == [False, True, True]


class Spectrum(ptn.Module):
    def forward(self, x):
        return jnp.fft.rfft(x).real[:, :1] + x


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        (Spectrum(), "1"),
        (nn.Scan(nn.Remat(nn.Sequential(nn.Linear(4, 4), Spectrum())), 2), "1.*.1"),
    ],
)
def test_a_primitive_that_onnx_lacks_is_refused_with_its_layer(middle, name, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.ReLU()).init(0).eval()
    message = f"The layer {name} (Spectrum) uses JAX's primitive 'fft'"
    with pytest.raises(NotImplementedError, match=re.escape(message)):
        ptn.export(tmp_path / "net.onnx", model, np.ones((2, 4)))
    assert not list(tmp_path.iterdir())
    ptn.export(tmp_path / "net.jax", model, np.ones((2, 4)))  # as the message advises


def test_a_branch_on_the_batch_size_is_refused(tmp_path):
    with pytest.raises(ValueError, match="At batch=1, the file's 'output' differs"):
        ptn.export(tmp_path / "a.onnx", lambda x: x if x.shape[0] == 1 else -x, np.zeros((3, 2)))


def test_the_manuals_onnx_example_runs(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/export.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"^```py\n(.*?)^```", text, re.M | re.S)[1], scope := {})
    np.testing.assert_allclose(scope["logits"], scope["model"](scope["images"]), atol=1e-5)
