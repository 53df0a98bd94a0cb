"""Equinox: one example at a time under vmap, and `filter_jit` with donation."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks import workloads as spec
from benchmarks.libraries.jitting import ADAM, cross_entropy, inference_runner, training_runner
from benchmarks.libraries.runner import Runner

_FUNCTIONS = {
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "silu": jax.nn.silu,
    "flatten": jnp.ravel,
    "gap": lambda x: x.mean((1, 2)),
    "mean": lambda x: x.mean(0),
}


def _load(module, weight, bias=None):
    module = eqx.tree_at(lambda m: m.weight, module, jnp.asarray(weight))
    if bias is None:
        return module
    return eqx.tree_at(lambda m: m.bias, module, jnp.asarray(bias).reshape(module.bias.shape))


def _linear(w, prefix, key):
    outputs, inputs = w[prefix + "weight"].shape
    return _load(eqx.nn.Linear(inputs, outputs, key=key), w[prefix + "weight"], w[prefix + "bias"])


class Function(eqx.Module):
    name: str = eqx.field(static=True)

    def __call__(self, x, *, key=None):
        return _FUNCTIONS[self.name](x)


class Encoder(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    norm1: eqx.nn.LayerNorm
    norm2: eqx.nn.LayerNorm

    def __init__(self, layer: spec.Encoder, w: spec.Weights, key: jax.Array):
        biased = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
        attention = eqx.nn.MultiheadAttention(layer.heads, layer.width, **biased, key=key)
        weights = w["self_attn.in_proj_weight"].reshape(3, layer.width, layer.width)
        biases = w["self_attn.in_proj_bias"].reshape(3, layer.width)
        projections = [_load(attention.query_proj, *p) for p in zip(weights, biases, strict=True)]
        self.attention = eqx.tree_at(
            lambda a: [a.query_proj, a.key_proj, a.value_proj, a.output_proj],
            attention,
            [*projections, _linear(w, "self_attn.out_proj.", key)],
        )
        self.up, self.down = _linear(w, "linear1.", key), _linear(w, "linear2.", key)
        self.norm1, self.norm2 = eqx.nn.LayerNorm(layer.width), eqx.nn.LayerNorm(layer.width)

    def __call__(self, x, *, key=None):
        x = jax.vmap(self.norm1)(x + self.attention(x, x, x))
        return jax.vmap(lambda x: self.norm2(x + self.down(jax.nn.relu(self.up(x)))))(x)


class LSTM(eqx.Module):
    cell: eqx.nn.LSTMCell

    def __init__(self, layer: spec.LSTM, w: spec.Weights, key: jax.Array):
        values = w["weight_ih_l0"], w["weight_hh_l0"], w["bias_ih_l0"] + w["bias_hh_l0"]
        cell = eqx.nn.LSTMCell(layer.inputs, layer.hidden, key=key)
        self.cell = eqx.tree_at(
            lambda c: (c.weight_ih, c.weight_hh, c.bias), cell, tuple(map(jnp.asarray, values))
        )

    def __call__(self, x, *, key=None):
        def advance(carry, x):
            carry = self.cell(x, carry)
            return carry, carry[0]

        zeros = jnp.zeros(self.cell.hidden_size)
        return jax.lax.scan(advance, (zeros, zeros), x)[1]


class MaxPool(eqx.Module):
    """Equinox's pool has leaves that are not arrays, which an ensemble could not stack."""

    layer: spec.MaxPool = eqx.field(static=True)

    def __call__(self, x, *, key=None):
        return eqx.nn.MaxPool2d(self.layer.kernel, self.layer.stride, self.layer.padding)(x)


class ChannelNorm(eqx.Module):
    norm: eqx.nn.LayerNorm

    def __call__(self, x, *, key=None):
        return jax.vmap(jax.vmap(self.norm, 1, 1), 1, 1)(x)


class Residual(eqx.nn.StatefulLayer):
    branch: eqx.nn.Sequential
    shortcut: eqx.nn.Sequential

    def __call__(self, x, state, *, key=None):
        y, state = self.branch(x, state)
        x, state = self.shortcut(x, state)
        return x + y, state


def _chain(layers: tuple[spec.Layer, ...], weights: spec.Weights) -> eqx.nn.Sequential:
    return eqx.nn.Sequential(
        [_layer(layer, spec.within(weights, index)) for index, layer in enumerate(layers)]
    )


def _layer(layer: spec.Layer, w: spec.Weights):
    key = jax.random.key(0)
    match layer:
        case spec.Linear():
            return _linear(w, "", key)
        case spec.Conv(inputs, outputs, kernel, stride, padding, groups, bias):
            conv = eqx.nn.Conv2d(
                inputs, outputs, kernel, stride, padding, groups=groups, use_bias=bias, key=key
            )
            return _load(conv, w["weight"], w.get("bias"))
        case spec.ConvTranspose(inputs, outputs, kernel, stride, padding):
            conv = eqx.nn.ConvTranspose2d(inputs, outputs, kernel, stride, padding=padding, key=key)
            # Equinox has the output channels first and does not flip the kernel, unlike PyTorch.
            return _load(conv, w["weight"].swapaxes(0, 1)[..., ::-1, ::-1], w["bias"])
        case spec.MaxPool():
            return MaxPool(layer)
        case spec.BatchNorm(channels):
            norm = eqx.nn.BatchNorm(channels, "batch", momentum=0.9, mode="batch")
            statistics = jnp.asarray(w["running_mean"]), jnp.asarray(w["running_var"])
            return eqx.tree_at(lambda n: n.batch_state_index, norm, eqx.nn.StateIndex(statistics))
        case spec.GroupNorm(groups, channels):
            return eqx.nn.GroupNorm(groups, channels)
        case spec.ChannelNorm(channels):
            return ChannelNorm(eqx.nn.LayerNorm(channels))
        case spec.Residual(branch, shortcut):
            return Residual(
                _chain(branch, spec.within(w, "branch")),
                _chain(shortcut, spec.within(w, "shortcut")),
            )
        case spec.Encoder():
            return Encoder(layer, w, key)
        case spec.LSTM():
            return LSTM(layer, w, key)
    return Function(layer)


def _step(state, x, y):
    def loss_fn(model, statistics):
        logits, statistics = jax.vmap(model, (0, None), (0, None), "batch")(x, statistics)
        return cross_entropy(logits, y), statistics

    model, statistics, moments = state
    (loss, statistics), grads = eqx.filter_value_and_grad(loss_fn, has_aux=True)(model, statistics)
    updates, moments = ADAM.update(grads, moments)
    return (eqx.apply_updates(model, updates), statistics, moments), loss


def _forward(state, x):
    model, statistics = state
    return jax.vmap(model, (0, None), (0, None))(x, statistics)[0]


def runner(workload: spec.Workload) -> Runner:
    build = eqx.nn.make_with_state(_chain)
    members = [build(workload.layers, weights) for weights in workload.weights()]
    if workload.inference:
        model, statistics = members[0]
        state = eqx.nn.inference_mode(model), statistics
        return inference_runner(workload, _forward, state, equinox=eqx)
    states = [
        (model, statistics, ADAM.init(eqx.filter(model, eqx.is_inexact_array)))
        for model, statistics in members
    ]
    return training_runner(workload, _step, states, equinox=eqx)
