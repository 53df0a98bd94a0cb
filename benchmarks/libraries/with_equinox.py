"""Equinox: one example at a time under vmap, and `filter_jit` with donation."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks import workloads as spec
from benchmarks.libraries.runner import ADAM, Runner, cross_entropy, jax_runner

_FUNCTIONS = {
    "relu": jax.nn.relu,
    "pool": eqx.nn.MaxPool2d(2, 2),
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
        case spec.BatchNorm(channels):
            return eqx.nn.BatchNorm(channels, "batch", momentum=0.9, mode="batch")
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


def runners(workload: spec.Workload) -> dict[str, Runner]:
    def build(weights):
        return eqx.nn.Sequential(list(map(_layer, workload.layers, weights)))

    states = []
    for weights in workload.weights():
        model, statistics = eqx.nn.make_with_state(build)(weights)
        states.append((model, statistics, ADAM.init(eqx.filter(model, eqx.is_inexact_array))))
    return {"equinox": jax_runner(workload, _step, states, equinox=eqx)}
