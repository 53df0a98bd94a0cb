"""pytreenet: the ordinary layers and `Optimizer` under `jax.jit`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import pytreenet as ptn
from benchmarks import workloads as spec
from benchmarks.libraries.jitting import ADAM, inference_runner, training_runner
from benchmarks.libraries.runner import Runner
from pytreenet import kernels, nn
from pytreenet.nn import functional as F


class Mean(ptn.Module):
    axes: tuple[int, ...]

    def forward(self, x):
        return x.mean(self.axes)


class LSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


class Residual(ptn.Module):
    branch: ptn.Module
    shortcut: ptn.Module

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def _chain(layers: tuple[spec.Layer, ...]) -> ptn.Module:
    return nn.Sequential(*map(_layer, layers)) if layers else nn.Identity()


def _layer(layer: spec.Layer) -> ptn.Module:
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
            return nn.ReLU()
        case "gelu":
            return nn.GELU()
        case "silu":
            return nn.SiLU()
        case "flatten":
            return nn.Flatten()
        case "gap":
            return Mean((2, 3))
        case "mean":
            return Mean((1,))
    raise ValueError(f"Unknown layer {layer!r}.")


def training_step(state, x, y):
    def loss_fn(model):
        model, logits = model.step(x)
        return F.cross_entropy(logits, y), model

    model, opt = state
    (loss, model), grads = jax.value_and_grad(loss_fn, has_aux=True)(model)
    opt, model = opt.step(model, grads)
    return (model, opt), loss


def models_of(workload: spec.Workload) -> list[ptn.Module]:
    return [
        _chain(workload.layers).init(0).with_arrays(jax.tree.map(jnp.asarray, weights))
        for weights in workload.weights()
    ]


def runner(workload: spec.Workload) -> Runner:
    models = models_of(workload)
    if workload.inference:
        return inference_runner(workload, lambda model, x: model(x), models[0].eval())
    states = [(model, ptn.Optimizer(model, ADAM)) for model in models]
    return training_runner(workload, training_step, states)


def jax_backend_runner(workload: spec.Workload) -> Runner:
    """The same without the compiled kernels, as on a platform that has none."""

    def on_jax_backend(function: Callable) -> Callable:
        def call():
            with kernels.use_backend("jax"):
                return function()

        return call

    plain = runner(workload)
    return Runner(on_jax_backend(plain.step), on_jax_backend(plain.compile))
