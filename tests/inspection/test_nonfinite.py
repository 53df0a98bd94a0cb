import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

X = jax.random.normal(jax.random.key(0), (3, 2))


class Root(ptn.Module):
    """Finite for any input, with a gradient that is not."""

    def forward(self, x):
        return x + jnp.sqrt(x - x)


def fifty(planted=None):
    layers = [nn.Linear(2, 2) for _ in range(50)]
    layers[31] = planted or layers[31]
    return nn.Sequential(*layers).init(0)


def first(model, x=X, loss=jnp.sum):
    return ptn.inspect(model, x, loss=loss).first_nonfinite()


def test_a_nan_in_one_layer_of_fifty_is_named_forward_and_backward():
    assert first(fifty()) is None
    assert first(fifty().with_arrays({"17.bias": jnp.array([0, jnp.nan])})) == "17"
    assert first(fifty(Root())) == "31"


def test_the_innermost_culprit_is_named_or_the_module_whose_own_code_it_is():
    inner = nn.Sequential(nn.Linear(2, 2), Root(), nn.Linear(2, 2))
    assert first(nn.Sequential(nn.Tanh(), inner).init(0)) == "1.1"
    own = inner.set_submodule("1", lambda x: x + jnp.sqrt(x - x))
    assert first(nn.Sequential(nn.Tanh(), own).init(0)) == "1"
    assert first(own.init(0)) == "Sequential"
    assert first(nn.Scan(inner, 3).init(0)) == "2.1"
    assert first(nn.Ensemble(inner, 3).init(0)) == "1"


def test_a_layer_that_shares_the_spoilt_weight_is_not_blamed():
    model = nn.Sequential(nn.Linear(2, 2), Root(), nn.Linear(2, 2)).tie("2.weight", "0.weight")
    assert first(model.init(0)) == "1"


def test_the_input_the_loss_and_a_parameter_can_be_the_source():
    class Scale(ptn.Module):
        variance: jax.Array

        def forward(self, x):
            return x + jnp.sqrt(self.variance)

    model = nn.Sequential(nn.Tanh())
    assert first(model, X * jnp.nan) == "input"
    assert first(model, loss=lambda y: jnp.log(y.sum() - 9)) == "loss"
    assert first(model, loss=lambda y: jnp.sqrt(y - y).sum()) == "loss"
    assert first(nn.Sequential(Scale(0.0), nn.Tanh())) == "0"


@pytest.mark.parametrize(
    ("model", "layer", "words"),
    [
        (nn.Sequential(nn.Linear(2, 2), nn.Sequential(lambda x: x / 0)), "1", "output of 1"),
        (nn.Sequential(nn.Linear(2, 2), Root()), "1", "backward pass of 1"),
    ],
)
def test_the_error_from_fit_names_the_layer(model, layer, words):
    trainer = ptn.Trainer(model.init(0), optax.sgd(0.1), loss=F.mse_loss)
    with pytest.raises(ptn.NonFiniteError, match=f"It starts in the {words}") as caught:
        _ = trainer.fit((X, X))
    assert caught.value.layer == layer


def trainer_of(model, **options):
    return ptn.Trainer(model.init(0), optax.sgd(1.0), rng=4, **options)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("several", [False, True])
@pytest.mark.sampled
def test_a_trainer_shows_exactly_what_its_next_step_computes(accumulate, several):
    model = nn.Sequential(nn.Linear(2, 6), nn.Dropout(0.5), nn.BatchNorm1d(6), nn.Linear(6, 3))
    model = nn.Ensemble(model, 2) if several else model
    x, y = jax.random.normal(jax.random.key(1), (13, 2)), np.arange(13) % 3
    trainer, _ = trainer_of(model, loss=F.cross_entropy, accumulate=accumulate).step(x, y)
    net, (after, loss) = trainer.inspect(x, y), trainer.step(x, y)
    weights = [(t.model.members if several else t.model)[0].weight for t in (trainer, after)]
    np.testing.assert_allclose(net.loss, loss, atol=1e-5)
    np.testing.assert_allclose(net.params["0"]["weight"].diff, np.subtract(*weights), atol=1e-4)
    np.testing.assert_allclose(net.layers["1"].forward(), net.blobs["1"].data)
    assert net.output.shape[-2:] == (13, 3) and ("1#2" in net.blobs) == (accumulate == 3)


def test_an_objectives_metrics_and_its_own_calls_are_shown():
    def objective(model, x):
        code = model[0](x)
        return model[1](code).sum(), {"size": abs(code).mean()}

    trainer = trainer_of(nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 2)), objective=objective)
    net = trainer.inspect(X)
    assert list(net.blobs) == ["0", "1"] and list(net.losses) == ["loss", "size"]
    assert net.output is None and net.forward(start="1") == net.losses


def test_a_parents_own_backward_pass_is_named_when_its_inputs_are_ids():
    inner = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), lambda h: jnp.sqrt(h - h), nn.Tanh())
    assert first(nn.Sequential(inner).init(0), jnp.arange(3)) == "0"


def test_a_mask_of_minus_infinity_does_not_hide_the_real_cause():
    mask = nn.Sequential(lambda x: x.at[:, 0].set(-jnp.inf))
    model = nn.Sequential(mask, nn.Softmax(1), nn.Linear(2, 2)).init(0)
    assert first(model.with_arrays({"2.bias": jnp.full(2, jnp.nan)})) == "2"
    assert first(model.append(Root())) == "3"
    assert first(model) == first(model.set_submodule("1", nn.Identity())) == "0"


def test_fit_does_not_blame_a_gradient_that_no_step_computes():
    class Two(ptn.Module):
        def __init__(self):
            self.fc, self.bad, self.features = nn.Linear(2, 2), Root(), Root()

        def forward(self, x):
            return self.bad(self.fc(x)) + self.features(x)

    with pytest.raises(ptn.NonFiniteError, match="backward pass of bad"):
        _ = trainer_of(Two(), loss=F.mse_loss).fit((X, X))


def test_the_error_from_fit_names_a_value_that_the_loss_refuses():
    trainer = trainer_of(nn.Linear(2, 2, bias=False), loss=lambda p, y: nn.BCELoss()(p * 0 + 2, y))
    with pytest.raises(ptn.NonFiniteError, match=r"The input holds 2\.0, but .* For logits, use"):
        _ = trainer.fit((X, X * 0))


def test_with_only_a_layer_is_named_just_if_that_is_certain():
    model = nn.Sequential(nn.Tanh(), nn.Linear(2, 2), nn.Tanh()).init(0)
    model = model.with_arrays({"1.bias": jnp.full(2, jnp.nan)})
    assert ptn.inspect(model, X, only="1").first_nonfinite() == "1"
    for only in "02":
        with pytest.raises(ValueError, match="without only="):
            ptn.inspect(model, X, only=only).first_nonfinite()


@pytest.mark.parametrize("labels", [[0, 1, 1, -100], [0, 1, -100, -100]])
def test_microbatches_are_shown_with_their_weights_and_no_gradient_between_them(labels):
    class Remembers(ptn.Module):
        def __init__(self):
            self.fc, self.last = nn.Linear(2, 2), ptn.Buffer(jnp.zeros((1, 2)))

        def forward(self, x):
            output = self.fc(x) + self.last
            self.last = output.mean(0, keepdims=True)
            return output

    trainer = trainer_of(Remembers(), loss=F.cross_entropy, accumulate=2)
    batch = jnp.concatenate([X, X[:1]]), np.array(labels)
    net, (after, loss) = trainer.inspect(*batch), trainer.step(*batch)
    np.testing.assert_allclose(net.loss, loss, atol=1e-6)
    moved = trainer.model.fc.bias - after.model.fc.bias
    np.testing.assert_allclose(net.params["fc"]["bias"].diff, moved, atol=1e-6)


def test_a_trainers_ensemble_takes_a_patch_shaped_like_its_blob():
    trainer = trainer_of(nn.Ensemble(nn.Sequential(nn.Linear(2, 2)), 2), loss=F.mse_loss)
    losses = trainer.inspect(X, X, patch={"0": jnp.stack([X, X + 2])}).loss
    np.testing.assert_allclose(losses, [0, 4], atol=1e-6)
