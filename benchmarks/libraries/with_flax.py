"""Flax NNX: channels last, split into pure dicts under `jax.jit`; and `nnx.jit` for comparison."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks import workloads as spec
from benchmarks.libraries.runner import ADAM, Runner, cross_entropy, jax_runner

_FUNCTIONS = {
    "relu": nnx.relu,
    "pool": lambda x: nnx.max_pool(x, (2, 2), (2, 2)),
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


def _model(workload: spec.Workload, weights: list[spec.Weights]) -> nnx.Module:
    rngs, layers, channels = nnx.Rngs(0), [], 0
    for index, (layer, w) in enumerate(zip(workload.layers, weights, strict=True)):
        match layer:
            case spec.Linear(inputs, outputs):
                if workload.layers[index - 1] == "flatten":  # the features come channels last
                    w = w | {
                        "weight": w["weight"]
                        .reshape(outputs, channels, -1)
                        .swapaxes(1, 2)
                        .reshape(outputs, inputs)
                    }
                layers.append(_linear(w, "", rngs))
            case spec.Conv(inputs, channels, k, stride, padding, groups, bias):
                conv = nnx.Conv(
                    inputs,
                    channels,
                    (k, k),
                    stride,
                    padding=padding,
                    feature_group_count=groups,
                    use_bias=bias,
                    rngs=rngs,
                )
                layers.append(_load(conv, w["weight"].transpose(2, 3, 1, 0), w.get("bias")))
            case spec.BatchNorm(channels):
                layers.append(nnx.BatchNorm(channels, momentum=0.9, rngs=rngs))
            case spec.Encoder():
                layers.append(Encoder(layer, w, rngs))
            case spec.LSTM():
                layers.append(LSTM(layer, w, rngs))
            case _:
                layers.append(_FUNCTIONS[layer])
    return nnx.Sequential(*layers)


def _split(workload: spec.Workload) -> Runner:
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

    return jax_runner(workload, step, states, channels_last=True)


def _nnx_jit(workload: spec.Workload) -> Runner:
    model = _model(workload, workload.weights()[0])
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    x, y = map(jnp.asarray, workload.batch())

    @nnx.jit
    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(x), y))(model)
        optimizer.update(model, grads)
        return loss

    return Runner(lambda: step(model, optimizer, x, y).block_until_ready())


def runners(workload: spec.Workload) -> dict[str, Runner]:
    found = {"flax": _split(workload)}
    if len(workload.shape) == 2:  # dense networks, where dispatch shows
        found["nnx.jit"] = _nnx_jit(workload)
    return found
