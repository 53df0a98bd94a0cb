"""PyTorch: eager, channels last, fused Adam. Members and scanned steps are Python loops."""

import torch
from torch import nn

from benchmarks import workloads as spec
from benchmarks.libraries.runner import Runner


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


class LSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def _layer(layer: spec.Layer) -> nn.Module:
    match layer:
        case spec.Linear(inputs, outputs):
            return nn.Linear(inputs, outputs)
        case spec.Conv(inputs, outputs, kernel, stride, padding, groups, bias):
            return nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=bias)
        case spec.BatchNorm(channels):
            return nn.BatchNorm2d(channels)
        case spec.Encoder(width, heads, hidden):
            return nn.TransformerEncoderLayer(width, heads, hidden, dropout=0.0, batch_first=True)
        case spec.LSTM(inputs, hidden):
            return LSTM(inputs, hidden, batch_first=True)
        case "relu":
            return nn.ReLU(inplace=True)
        case "pool":
            return nn.MaxPool2d(2)
        case "flatten":
            return nn.Flatten()
        case "gap":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "mean":
            return Mean()
    raise ValueError(f"Unknown layer {layer!r}.")


def runners(workload: spec.Workload) -> dict[str, Runner]:
    models = nn.ModuleList()
    for weights in workload.weights():
        layers = [_layer(layer) for layer in workload.layers]
        for layer, w in zip(layers, weights, strict=True):
            layer.load_state_dict(layer.state_dict() | {k: torch.tensor(v) for k, v in w.items()})
        models.append(nn.Sequential(*layers).to(memory_format=torch.channels_last))
    optimizer = torch.optim.Adam(models.parameters(), spec.LEARNING_RATE, fused=True)
    xs, ys = map(torch.tensor, workload.batch())
    layout = torch.channels_last if len(workload.shape) == 4 else torch.contiguous_format
    pairs = zip(xs, ys, strict=True) if workload.scan else [(xs, ys)]
    batches = [(x.contiguous(memory_format=layout), y.long()) for x, y in pairs]

    def step() -> list[float]:
        losses = []
        for x, y in batches:
            optimizer.zero_grad()
            for model in models:
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                losses.append(loss.item())
            optimizer.step()
        return losses

    return {"torch": Runner(step)}
