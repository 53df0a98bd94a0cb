import jax.numpy as jnp
import numpy as np
import torch

import pytreenet as ptn


def residual_network(nn):
    """The same code for both libraries."""

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
            self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU()
            self.down = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else None

        def forward(self, x):
            y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            return self.relu(y + (x if self.down is None else self.down(x)))

    stage = nn.Sequential(Block(4, 4, 1), Block(4, 6, 2))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), stage, *head)


def test_every_blob_and_parameter_of_a_residual_network_equals_pytorchs():
    torch.manual_seed(0)
    theirs, x = residual_network(torch.nn), torch.randn(3, 2, 14, 11, requires_grad=True)
    ours = residual_network(ptn.nn).load_state_dict(theirs.state_dict())
    names, kept = {module: name for name, module in theirs.named_modules()}, {"input": x}

    def keep(module, args, output):
        output.retain_grad()
        kept[names[module] + "#1" * (names[module] in kept)] = output

    for module in [*names][1:]:
        module.register_forward_hook(keep)
    torch.nn.functional.cross_entropy(theirs(x), torch.tensor([2, 0, 1])).backward()

    labels = jnp.array([2, 0, 1])
    net = ptn.inspect(ours, x, loss=lambda out: ptn.nn.functional.cross_entropy(out, labels))
    params = {blob.name: blob for own in net.params.values() for blob in own.values()}
    assert list(net.blobs) == list(kept) and len(kept) == 22
    assert list(params) == [name for name, _ in theirs.named_parameters()]
    for name, tensor in (kept | dict(theirs.named_parameters())).items():
        blob = net.blobs.get(name) or params[name]
        np.testing.assert_allclose(blob.data, tensor.detach(), atol=1e-5, err_msg=name)
        np.testing.assert_allclose(blob.diff, tensor.grad, atol=1e-5, err_msg=name)
