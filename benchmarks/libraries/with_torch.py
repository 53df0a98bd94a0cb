"""PyTorch, eager and compiled: channels last and fused Adam, or BatchNorm folded for inference.

Members and scanned steps are Python loops.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks import workloads as spec
from benchmarks.libraries.runner import Runner


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


class LSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        # With channels last in memory, neither permutation copies anything.
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x))


def _chain(layers: tuple[spec.Layer, ...]) -> nn.Sequential:
    return nn.Sequential(*map(_layer, layers))


def _layer(layer: spec.Layer) -> nn.Module:
    match layer:
        case spec.Linear(inputs, outputs):
            return nn.Linear(inputs, outputs)
        case spec.Conv(inputs, outputs, kernel, stride, padding, groups, bias):
            return nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=bias)
        case spec.ConvTranspose(inputs, outputs, kernel, stride, padding):
            return nn.ConvTranspose2d(inputs, outputs, kernel, stride, padding)
        case spec.MaxPool(kernel, stride, padding):
            return nn.MaxPool2d(kernel, stride, padding)
        case spec.BatchNorm(channels):
            return nn.BatchNorm2d(channels)
        case spec.GroupNorm(groups, channels):
            return nn.GroupNorm(groups, channels)
        case spec.ChannelNorm(channels):
            return ChannelNorm(channels)
        case spec.Residual(branch, shortcut):
            return Residual(_chain(branch), _chain(shortcut))
        case spec.Encoder(width, heads, hidden):
            return nn.TransformerEncoderLayer(width, heads, hidden, dropout=0.0, batch_first=True)
        case spec.LSTM(inputs, hidden):
            return LSTM(inputs, hidden, batch_first=True)
        case "relu":
            return nn.ReLU(inplace=True)
        case "gelu":
            return nn.GELU()
        case "silu":
            return nn.SiLU()
        case "flatten":
            return nn.Flatten()
        case "gap":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "mean":
            return Mean()
    raise ValueError(f"Unknown layer {layer!r}.")


def _model(workload: spec.Workload, weights: spec.Weights) -> nn.Module:
    model = _chain(workload.layers)
    model.load_state_dict(model.state_dict() | {k: torch.tensor(v) for k, v in weights.items()})
    return model.to(memory_format=torch.channels_last)


def _batches(workload: spec.Workload) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The inputs and the labels of each step in one call."""
    xs, ys = map(torch.tensor, workload.batch())
    layout = torch.channels_last if len(workload.shape) == 4 else torch.contiguous_format
    pairs = zip(xs, ys, strict=True) if workload.scan else [(xs, ys)]
    return [(x.contiguous(memory_format=layout), y.long()) for x, y in pairs]


def _loss(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(x), y)


def _training(workload: spec.Workload, loss_fn: Callable) -> Runner:
    models = nn.ModuleList(_model(workload, weights) for weights in workload.weights())
    optimizer = torch.optim.Adam(models.parameters(), spec.LEARNING_RATE, fused=True)
    batches = _batches(workload)

    def step() -> list[float]:
        losses = []
        for x, y in batches:
            optimizer.zero_grad()
            for model in models:
                loss = loss_fn(model, x, y)
                loss.backward()
                losses.append(loss.item())
            optimizer.step()
        return losses

    return Runner(step)


def _folded_model(workload: spec.Workload) -> nn.Module:
    """The model in eval mode, with each BatchNorm folded into the convolution before it."""
    model = _model(workload, workload.weights()[0]).eval()
    for chain in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        for index in reversed(range(1, len(chain))):
            if isinstance(chain[index], nn.BatchNorm2d):
                chain[index - 1] = fuse_conv_bn_eval(chain[index - 1], chain[index])
                del chain[index]
    return model.to(memory_format=torch.channels_last)


def _inference(workload: spec.Workload, model: Callable) -> Runner:
    [(x, _)] = _batches(workload)

    @torch.inference_mode()
    def step() -> torch.Tensor:
        return model(x)

    return Runner(step)


def runner(workload: spec.Workload) -> Runner:
    if workload.inference:
        return _inference(workload, _folded_model(workload))
    return _training(workload, _loss)


def compiled_runner(workload: spec.Workload) -> Runner:
    """`torch.compile` for fixed shapes. It needs a C++ compiler, and keeps its code on disk.

    In training it compiles the loss and its gradient, since fused Adam is one kernel already. For
    inference it freezes the weights, which lets it pack them once for oneDNN.
    """
    from torch._inductor import config  # eager runs are spared this slow import

    if workload.inference:
        config.freezing = True
        return _inference(workload, torch.compile(_folded_model(workload), dynamic=False))
    return _training(workload, torch.compile(_loss, dynamic=False))
