"""pytreenet: the ordinary layers and `Optimizer` under `jax.jit`."""

import jax

import pytreenet as ptn
from benchmarks import workloads as spec
from benchmarks.libraries.runner import ADAM, Runner, jax_runner
from pytreenet import nn
from pytreenet.nn import functional as F


class Mean(ptn.Module):
    axes: tuple[int, ...]

    def forward(self, x):
        return x.mean(self.axes)


class Outputs(ptn.Module):
    lstm: ptn.Module

    def forward(self, x):
        return self.lstm(x)[0]


def _layer(layer: spec.Layer) -> ptn.Module:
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
            return Outputs(nn.LSTM(inputs, hidden, batch_first=True))
        case "relu":
            return nn.ReLU()
        case "pool":
            return nn.MaxPool2d(2)
        case "flatten":
            return nn.Flatten()
        case "gap":
            return Mean((2, 3))
        case "mean":
            return Mean((1,))
    raise ValueError(f"Unknown layer {layer!r}.")


def _step(state, x, y):
    def loss_fn(model):
        model, logits = model.step(x)
        return F.cross_entropy(logits, y), model

    model, opt = state
    (loss, model), grads = jax.value_and_grad(loss_fn, has_aux=True)(model)
    opt, model = opt.step(model, grads)
    return (model, opt), loss


def runners(workload: spec.Workload) -> dict[str, Runner]:
    states = []
    for weights in workload.weights():
        arrays = {
            f"{i}.{'lstm.' * isinstance(layer, spec.LSTM)}{name}": jax.numpy.asarray(value)
            for i, layer in enumerate(workload.layers)
            for name, value in weights[i].items()
        }
        model = nn.Sequential(*map(_layer, workload.layers)).init(0).with_arrays(arrays)
        states.append((model, ptn.Optimizer(model, ADAM)))
    return {"pytreenet": jax_runner(workload, _step, states)}
