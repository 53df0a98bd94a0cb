"""Flax NNX: channels last, split into pure dicts under `jax.jit`; and `nnx.jit` for comparison."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks import workloads as spec
from benchmarks.libraries.jitting import ADAM, cross_entropy, inference_runner, training_runner
from benchmarks.libraries.runner import Runner

_FUNCTIONS = {
    "relu": nnx.relu,
    "gelu": lambda x: nnx.gelu(x, approximate=False),
    "silu": nnx.silu,
    "flatten": lambda x: x.reshape(len(x), -1),
    "gap": lambda x: x.mean((1, 2)),
    "mean": lambda x: x.mean(1),
}


def _load(module, kernel, bias=None):
    module.kernel[...] = jnp.asarray(kernel).reshape(module.kernel.shape)
    if bias is not None:
        module.bias[...] = jnp.asarray(bias).reshape(module.bias.shape)
    return module


def _linear(w, prefix, rngs):
    outputs, inputs = w[prefix + "weight"].shape
    return _load(nnx.Linear(inputs, outputs, rngs=rngs), w[prefix + "weight"].T, w[prefix + "bias"])


class Encoder(nnx.Module):
    def __init__(self, layer: spec.Encoder, w: spec.Weights, rngs: nnx.Rngs):
        self.attention = a = nnx.MultiHeadAttention(
            layer.heads, layer.width, decode=False, keep_rngs=False, rngs=rngs
        )
        kernels = w["self_attn.in_proj_weight"].reshape(3, layer.width, layer.width)
        biases = w["self_attn.in_proj_bias"].reshape(3, layer.width)
        for projection, kernel, bias in zip(
            (a.query, a.key, a.value), kernels, biases, strict=True
        ):
            _load(projection, kernel.T, bias)
        _load(a.out, w["self_attn.out_proj.weight"].T, w["self_attn.out_proj.bias"])
        self.up, self.down = _linear(w, "linear1.", rngs), _linear(w, "linear2.", rngs)
        self.norm1 = nnx.LayerNorm(layer.width, epsilon=1e-5, rngs=rngs)
        self.norm2 = nnx.LayerNorm(layer.width, epsilon=1e-5, rngs=rngs)

    def __call__(self, x):
        x = self.norm1(x + self.attention(x))
        return self.norm2(x + self.down(nnx.relu(self.up(x))))


class LSTM(nnx.Module):
    def __init__(self, layer: spec.LSTM, w: spec.Weights, rngs: nnx.Rngs):
        self.cell = nnx.OptimizedLSTMCell(layer.inputs, layer.hidden, rngs=rngs)
        _load(self.cell.dense_i, w["weight_ih_l0"].T)
        _load(self.cell.dense_h, w["weight_hh_l0"].T, w["bias_ih_l0"] + w["bias_hh_l0"])

    def __call__(self, x):
        zeros = jnp.zeros((len(x), self.cell.hidden_features))
        return jax.lax.scan(lambda c, x: self.cell(c, x), (zeros, zeros), x.swapaxes(0, 1))[
            1
        ].swapaxes(0, 1)


class Residual(nnx.Module):
    def __init__(self, layer: spec.Residual, w: spec.Weights, rngs: nnx.Rngs):
        self.branch = _chain(layer.branch, spec.within(w, "branch"), rngs)
        self.shortcut = _chain(layer.shortcut, spec.within(w, "shortcut"), rngs)

    def __call__(self, x):
        return self.branch(x) + self.shortcut(x)


def _layer(layer: spec.Layer, w: spec.Weights, rngs: nnx.Rngs):
    match layer:
        case spec.Linear():
            return _linear(w, "", rngs)
        case spec.Conv(inputs, outputs, k, stride, padding, groups, bias):
            conv = nnx.Conv(
                inputs,
                outputs,
                (k, k),
                stride,
                padding=padding,
                feature_group_count=groups,
                use_bias=bias,
                rngs=rngs,
            )
            return _load(conv, w["weight"].transpose(2, 3, 1, 0), w.get("bias"))
        case spec.ConvTranspose(inputs, outputs, k, stride, padding):
            # Flax pads the dilated input and does not flip the kernel, unlike PyTorch.
            conv = nnx.ConvTranspose(
                inputs, outputs, (k, k), (stride, stride), padding=k - 1 - padding, rngs=rngs
            )
            return _load(conv, w["weight"].transpose(2, 3, 0, 1)[::-1, ::-1], w["bias"])
        case spec.MaxPool(k, stride, padding):
            return functools.partial(
                nnx.max_pool,
                window_shape=(k, k),
                strides=(stride, stride),
                padding=((padding, padding), (padding, padding)),
            )
        case spec.BatchNorm(channels):
            norm = nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)
            norm.mean[...] = jnp.asarray(w["running_mean"])
            norm.var[...] = jnp.asarray(w["running_var"])
            return norm
        case spec.GroupNorm(groups, channels):
            return nnx.GroupNorm(channels, groups, epsilon=1e-5, rngs=rngs)
        case spec.ChannelNorm(channels):
            return nnx.LayerNorm(channels, epsilon=1e-5, rngs=rngs)
        case spec.Encoder():
            return Encoder(layer, w, rngs)
        case spec.LSTM():
            return LSTM(layer, w, rngs)
        case spec.Residual():
            return Residual(layer, w, rngs)
    return _FUNCTIONS[layer]


def _chain(layers: tuple[spec.Layer, ...], weights: spec.Weights, rngs: nnx.Rngs):
    if not layers:
        return lambda x: x
    modules, channels = [], 0
    for index, layer in enumerate(layers):
        w = spec.within(weights, index)
        if isinstance(layer, spec.Conv):
            channels = layer.outputs
        if isinstance(layer, spec.Linear) and layers[index - 1] == "flatten":
            # The flattened features come channels last, so the weight's columns are reordered.
            by_channel = w["weight"].reshape(layer.outputs, channels, -1)
            w["weight"] = by_channel.swapaxes(1, 2).reshape(layer.outputs, layer.inputs)
        modules.append(_layer(layer, w, rngs))
    return nnx.Sequential(*modules)


def _model(workload: spec.Workload, weights: spec.Weights) -> nnx.Module:
    return _chain(workload.layers, weights, nnx.Rngs(0))


def _inference(workload: spec.Workload) -> Runner:
    model = _model(workload, workload.weights()[0])
    model.eval()
    graph, state = nnx.split(model)

    def forward(arrays, x):
        return nnx.merge(graph, arrays)(x)

    return inference_runner(workload, forward, nnx.to_pure_dict(state), channels_last=True)


def runner(workload: spec.Workload) -> Runner:
    if workload.inference:
        return _inference(workload)
    states = []
    for weights in workload.weights():
        graph, *parts = nnx.split(_model(workload, weights), nnx.Param, ...)
        params, rest = map(nnx.to_pure_dict, parts)
        states.append((params, rest, ADAM.init(params)))

    def step(state, x, y):
        def loss_fn(params, rest):
            model = nnx.merge(graph, params, rest, copy=True)
            loss = cross_entropy(model(x), y)
            return loss, nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))

        params, rest, moments = state
        (loss, rest), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, rest)
        updates, moments = ADAM.update(grads, moments)
        return (optax.apply_updates(params, updates), rest, moments), loss

    return training_runner(workload, step, states, channels_last=True)


def nnx_jit_runner(workload: spec.Workload) -> Runner:
    model = _model(workload, workload.weights()[0])
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    x, y = map(jnp.asarray, workload.batch())

    @nnx.jit
    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(x), y))(model)
        optimizer.update(model, grads)
        return loss

    return Runner(lambda: step(model, optimizer, x, y).block_until_ready())
