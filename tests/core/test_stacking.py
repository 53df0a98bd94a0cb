import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn


class Scale(ptn.Module):
    factor: jax.Array
    power: int = 1

    def forward(self, x):
        return self.factor * x**self.power

    @ptn.stateful
    def grow(self, by):
        self.factor += by


def mlp(seed, hidden=5, p=0.5):
    return nn.Sequential(nn.Linear(3, hidden), nn.Dropout(p), nn.Linear(hidden, 2)).init(seed)


def test_stack_and_unstack_are_inverses_and_a_stack_runs_under_vmap():
    models = [mlp(seed).eval() for seed in range(3)]
    stacked, x = ptn.stack(iter(models)), jnp.arange(3.0)
    assert stacked[0].weight.shape == (3, 5, 3)
    assert ptn.tree_equal(ptn.unstack(stacked), models)
    outputs = jax.vmap(lambda model: model(x))(stacked)
    np.testing.assert_allclose(outputs, [model(x) for model in models], atol=1e-6)


def test_a_stack_keeps_its_ties():
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).tie("1.weight", "0.weight")
    stacked = ptn.stack([tied.init(0), tied.init(1)])
    assert len(jax.tree.leaves(stacked)) == 3
    assert ptn.tree_equal(ptn.unstack(stacked)[1], tied.init(1))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: mlp(1, hidden=4), r"0.weight is float32\[5, 3\] in model 0 and float32\[4, 3\]"),
        (lambda: mlp(1).set_submodule("1", nn.Dropout().replace(p=None)), "1.p is 0.5 in model 0"),
        (lambda: mlp(1).eval(), "training is True in model 0 and False"),
        (lambda: mlp(1).bfloat16(), r"0.weight .* and bfloat16"),
        (lambda: mlp(1).requires_grad_(False, at="2"), "2.weight .* and frozen"),
        (lambda: mlp(1).set_submodule("1", nn.ReLU()), "1 is a Dropout in model 0 and a ReLU"),
        (lambda: mlp(1).append(nn.ReLU()), "3 is missing in model 0"),
        (lambda: Scale(1.0), "the root is a Sequential"),
    ],
)
def test_a_mismatch_names_the_first_differing_path(other, message):
    with pytest.raises(ValueError, match=message):
        ptn.stack([mlp(0), other()])


def test_what_cannot_be_stacked_or_unstacked_is_refused():
    with pytest.raises(ValueError, match="no model"):
        ptn.stack([])
    with pytest.raises(RuntimeError, match="init"):
        ptn.stack([nn.Linear(1, 1)])
    with pytest.raises(TypeError, match="item 1"):
        ptn.stack([Scale(1.0), 2.0])
    with pytest.raises(ValueError, match="not a stack"):
        ptn.unstack(nn.Linear(3, 3).init(0))  # whose arrays all have a first axis of 3


class Listed(ptn.Module):
    def __init__(self, value):
        self.parts = [(jnp.asarray(value),)]

    def forward(self, x):
        return self.parts[0][0] * x


@pytest.mark.parametrize(
    "stacked",
    [
        ptn.stack([Scale(1.0), Scale(2.0), Scale(3.0)]),
        jax.vmap(Scale)(jnp.arange(3.0)),
        jax.jit(jax.vmap(Scale))(jnp.arange(3.0)).replace(factor=jnp.ones(3)),
        jax.vmap(Listed)(jnp.arange(3.0)),
    ],
)
def test_a_users_stack_is_an_error_without_vmap_where_it_would_broadcast(stacked):
    for call in (lambda m: m(jnp.ones(3)), jax.jit(lambda m: m.step(jnp.ones(3)))):
        with pytest.raises(ValueError, match=r"stack of 3 models.*jax\.vmap"):
            call(stacked)
    assert jax.vmap(lambda m: m(jnp.ones(3)))(stacked).shape == (3, 3)


def test_a_stateful_method_of_a_stack_needs_vmap_too():
    stacked = jax.vmap(Scale)(jnp.arange(3.0))
    with pytest.raises(ValueError, match="vmap"):
        _ = stacked.grow(1.0)
    assert jax.vmap(lambda m: m.grow(1.0))(stacked).factor.tolist() == [1, 2, 3]


def test_a_field_that_was_given_more_axes_is_no_stack():
    wide = Scale(1.0).replace(factor=jnp.arange(3.0))
    assert wide(2.0).tolist() == Scale(0.0).grow(jnp.arange(3.0))(2.0).tolist() == [0, 2, 4]
    assert jax.tree.structure(wide) == jax.tree.structure(Scale(1.0))


def test_a_parent_that_reads_its_childs_arrays_is_caught_and_one_that_holds_a_stack_is_not():
    class Reader(ptn.Module):
        child: Scale

        def forward(self, x):
            return self.child.factor * x

    with pytest.raises(ValueError, match=r"Reader\.child\.factor .* stack of 3"):
        ptn.stack([Reader(Scale(1.0))] * 3)(jnp.ones(3))
    experts = Reader(jax.vmap(Scale)(jnp.arange(3.0)))
    assert experts(2.0).tolist() == [0, 2, 4]
    with pytest.raises(ValueError, match="stack of 2"):
        ptn.stack([experts] * 2)(2.0)
    with pytest.raises(ValueError, match=r"\.members"):
        ptn.unstack(nn.Ensemble(nn.Linear(2, 2), 2).init(0))
