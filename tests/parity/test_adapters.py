"""Adapters and int8 weights in a model from PyTorch, and in an ONNX file."""

import jax
import numpy as np
import onnxruntime
import pytest
import torch

import pytreenet as ptn
from pytreenet.nn.utils import lora, merge_lora, quantize

IDS = np.array([[1, 4, 2], [0, 3, 3]])


class Net(torch.nn.Module):
    """It calls one layer, and only reads the weights of the others."""

    def __init__(self):
        super().__init__()
        self.embed, self.called = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 6)
        self.read, self.head = torch.nn.Linear(6, 4), torch.nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.called(self.embed(ids)).to(self.read.weight.dtype)
        return self.head(torch.nn.functional.linear(x, self.read.weight, self.read.bias))


@pytest.mark.parametrize("int8", [False, True])
def test_an_imported_model_computes_what_pytorch_does_with_the_merged_weights(int8, tmp_path):
    torch.manual_seed(0)
    original, rng = Net().eval(), np.random.default_rng(0)
    base = ptn.from_torch(original, IDS)
    tuned = lora(quantize(base) if int8 else base, at=["called", "read"], rank=2).init(0)
    adapters = tuned.trainable_parameters().items()
    tuned = tuned.with_arrays({n: rng.normal(size=a.shape).astype("f") for n, a in adapters})
    state = merge_lora(tuned).state_dict()
    original.load_state_dict({name: torch.tensor(np.asarray(a)) for name, a in state.items()})
    expected = original(torch.tensor(IDS)).detach()
    np.testing.assert_allclose(jax.jit(lambda model: model(IDS))(tuned), expected, atol=1e-4)

    def loss(parameters):
        return tuned.with_arrays(parameters)(IDS).sum()

    grads = jax.jit(jax.grad(loss))(tuned.trainable_parameters())
    original(torch.tensor(IDS)).sum().backward()
    wanted = original.read.weight.grad.numpy() @ np.asarray(tuned.read.lora_A).T
    np.testing.assert_allclose(grads["read.lora_B"], wanted, rtol=1e-4, atol=1e-4)

    ptn.export(tmp_path / "net.onnx", tuned, IDS)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (given,) = session.get_inputs()
    ids = IDS.astype(np.int32 if "32" in given.type else np.int64)
    np.testing.assert_allclose(session.run(None, {given.name: ids})[0], expected, atol=1e-4)
