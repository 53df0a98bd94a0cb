"""A weight's input and output axes reach the rules and the initialisers that need them."""

from typing import ClassVar

import jax
import numpy as np
import optax
import pytest
from jax.nn.initializers import he_normal
from optax import contrib

import pytreenet as ptn
from pytreenet import nn


def filled(model, seed=0):
    """The model with random arrays, for which nothing is compiled."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    return jax.tree.map(lambda each: rng.standard_normal(each.shape, np.float32), shapes)


class Mixer(ptn.Module):
    __weight_axes__: ClassVar = {"kernel_*": (-1, 0)}

    def __init__(self):
        self.kernel_a = ptn.Parameter(shape=(8, 2, 200), init=he_normal())
        self.other = ptn.Parameter(shape=(8, 200), init=he_normal())


MATRIX = (-1,), (-2,)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Conv2d(2, 3, 1), {"weight": ((-3, -2, -1), (-4,))}),
        (nn.ConvTranspose1d(2, 3, 1), {"weight": ((-3, -1), (-2,))}),
        (nn.Embedding(2, 3), {"weight": ((-2,), (-1,))}),
        (nn.LayerNorm((2, 3)), {}),
        (nn.GRUCell(2, 3), {"weight_ih": MATRIX, "weight_hh": MATRIX}),
        (nn.MultiheadAttention(2, 1), {"in_proj_weight": MATRIX, "out_proj.weight": MATRIX}),
        (nn.Ensemble(nn.Scan(nn.Linear(2, 2), 3), 4), {"block.weight": MATRIX}),
        (Mixer(), {"kernel_a": ((-2, -1), (-3,))}),
    ],
)
def test_each_weight_has_its_axes_under_the_optimizers_names(model, expected):
    model = filled(model)
    names = ptn.Optimizer(model, optax.identity()).names
    assert ptn.weight_axes(model) == dict.fromkeys(names) | expected


def test_axes_that_a_weight_lacks_are_refused():
    class Wrong(Mixer):
        __weight_axes__: ClassVar = {"kernel_a": (3, 0)}

    with pytest.raises(ValueError, match=r"Wrong.__weight_axes__ gives \(3, 0\) for kernel_a"):
        _ = Wrong().init(0)


def change(model, rule, grads):
    _, after = jax.jit(ptn.Optimizer.step)(ptn.Optimizer(model, rule), model, grads)
    return jax.tree.map(lambda new, old: np.asarray(new) - old, after, model)


def muon(model):
    axes = ptn.weight_axes(model)
    numbers = {name: each and contrib.MuonDimensionNumbers(*each) for name, each in axes.items()}
    return contrib.muon(0.1, muon_weight_dimension_numbers=numbers)


@pytest.mark.parametrize("scanned", [False, pytest.param(True, marks=pytest.mark.long)])
def test_muon_takes_pytorchs_step(scanned):
    layer = nn.Linear(8, 32)
    model = filled(nn.Scan(layer, 2) if scanned else layer)
    grads = filled(nn.Scan(layer, 2) if scanned else layer, seed=1)
    found = change(model, muon(model), grads)
    found, grad = (each.block.weight[1] if scanned else each.weight for each in (found, grads))
    # Five Newton-Schulz steps act on each singular value. The scale is sqrt(out / in).
    u, s, vt = np.linalg.svd(grad / np.linalg.norm(grad), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    np.testing.assert_allclose(found, -0.1 * 2 * u @ np.diag(s) @ vt, atol=1e-4)


@pytest.mark.long
def test_adaptive_clipping_limits_each_filter_by_its_own_norm():
    model, grads = filled(nn.Conv2d(2, 4, 3)), filled(nn.Conv2d(2, 4, 3), seed=1)
    grads = grads.replace(weight=grads.weight * np.float32([1e5, 1e-4, 1, 1]).reshape(4, 1, 1, 1))
    inputs = {name: each and each.inputs for name, each in ptn.weight_axes(model).items()}
    clips = {str(axis): optax.adaptive_grad_clip(0.01, axis=axis) for axis in inputs.values()}
    clip = optax.partition(clips, {name: str(axis) for name, axis in inputs.items()})
    found = change(model, optax.chain(clip, optax.sgd(1.0)), grads)
    step, grad, weight = (
        np.linalg.norm(np.reshape(each.weight, (4, -1)), axis=1) for each in (found, grads, model)
    )
    np.testing.assert_allclose(step, np.minimum(grad, 0.01 * weight), rtol=1e-3)


@pytest.mark.parametrize(
    "rule",
    [
        contrib.muon(0.1),
        optax.MultiSteps(optax.chain(optax.adaptive_grad_clip(0.01), optax.sgd(0.1)), 2),
        optax.inject_hyperparams(optax.adaptive_grad_clip)(optax.constant_schedule(0.1)),
    ],
)
def test_a_rule_that_assumes_another_layout_warns_where_that_matters(rule):
    with pytest.warns(UserWarning, match="weight has them on axis -2.*ptn.weight_axes"):
        ptn.Optimizer(filled(nn.Linear(8, 32)), rule)
    ptn.Optimizer(filled(nn.Embedding(8, 32)), rule)


def with_he_normal(module):
    if isinstance(module, nn.Conv2d):
        module.weight = ptn.Parameter(shape=module.weight.shape, init=he_normal())


def test_an_initialiser_assigned_inside_apply_gets_the_layers_fans():
    conv = nn.Conv2d(64, 64, 3, bias=False)
    for model, weight_of in [
        (conv.apply(with_he_normal), lambda model: model.weight),
        (nn.Scan(conv.apply(with_he_normal), 2), lambda model: model.block.weight),
        (nn.Scan(conv, 2).apply(with_he_normal), lambda model: model.block.weight),
    ]:
        assert np.std(weight_of(model.init(0))) == pytest.approx((2 / 576) ** 0.5, rel=0.02)


@pytest.mark.long
def test_an_own_layer_gets_its_declared_fans_and_otherwise_jaxs():
    mixer = Mixer().init(0)
    assert np.std(mixer.kernel_a) == pytest.approx((2 / 400) ** 0.5, rel=0.05)
    assert np.std(mixer.other) == pytest.approx((2 / 8) ** 0.5, rel=0.05)
