"""A call opens only the fields that it reads, and gives what a full copy of the model would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

X = jnp.arange(6.0).reshape(3, 2)


class Picks(ptn.Module):
    def __init__(self, layers):
        self.layers = layers

    def forward(self, x, index):
        return self.layers[index](x), len(self._draft.scope.drafts)


@pytest.mark.parametrize("container", [list, lambda layers: nn.Sequential(*layers)])
@pytest.mark.parametrize("index", [0, 17, -1])
def test_a_call_makes_drafts_only_of_the_modules_that_it_reads(container, index):
    model = Picks(container([nn.BatchNorm1d(2) for _ in range(40)])).init(0)
    for steps in (1, 2):
        model, (_, drafts) = model.step(X, index)
        assert drafts == 3
        counts = [int(layer.num_batches_tracked) for layer in model.layers]
        assert counts[index] == sum(counts) == steps


def test_an_eager_step_gives_the_model_that_a_jitted_one_does():
    model = Picks([nn.BatchNorm1d(2), nn.Linear(2, 2), nn.BatchNorm1d(2)]).init(0)
    model = model.tie("layers.2.running_mean", "layers.0.running_mean")
    eager, _ = model.step(X, 2)
    jitted = jax.jit(lambda model: model.step(X, 2)[0])(model)
    assert jax.tree.structure(eager) == jax.tree.structure(jitted) == jax.tree.structure(model)
    np.testing.assert_allclose(eager.layers[0].running_mean, [0.2, 0.3], rtol=1e-6)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), eager, jitted)


def test_a_sequential_runs_a_layer_that_is_an_alias_of_one_outside_it():
    class Shares(ptn.Module):
        def __init__(self):
            self.shared = nn.Linear(2, 2)
            self.body = nn.Sequential(nn.Tanh(), nn.Linear(2, 2))
            self.tie("body.1", "shared")

        def forward(self, x):
            return self.body(x)

    model = Shares().init(0)
    for _ in range(2):
        model, output = model.step(X)
        np.testing.assert_allclose(output, model.shared(jnp.tanh(X)))


def test_a_stack_whose_only_array_is_an_alias_is_refused():
    class Scale(ptn.Module):
        factor: jax.Array

        def forward(self, x):
            return self.factor * x

    class ForgetsVmap(ptn.Module):
        gain: jax.Array
        pairs: ptn.Module

        def forward(self, x):
            return self.pairs[1](x)

    pair = nn.ModuleList([Scale(X[0]), Scale(X[0])]).tie("1.factor", "0.factor")
    with pytest.raises(ValueError, match="stack of 3"):
        ForgetsVmap(1.0, ptn.stack([pair] * 3))(X)


def test_a_layer_that_a_step_adds_is_seen_by_the_next_call():
    class Grows(ptn.Module):
        def __init__(self):
            self.body = nn.Sequential(nn.ReLU())

        def forward(self, x):
            output = self.body(x)
            self.body.append(nn.Tanh())
            return output

    model, first = Grows().step(X)
    model, second = model.step(X)
    np.testing.assert_array_equal(first, X)
    np.testing.assert_allclose(second, jnp.tanh(X))


def test_a_buffer_that_a_step_fills_with_a_tracer_gets_no_gradient_in_the_next_call():
    class Remembers(ptn.Module):
        def __init__(self):
            self.last = ptn.Buffer(0.0)

        def forward(self, x):
            output, self.last = self.last * x, x
            return output

    def twice(x):
        model, _ = Remembers().step(x)
        return model.step(x)[1]

    assert jax.grad(twice)(3.0) == 3.0
