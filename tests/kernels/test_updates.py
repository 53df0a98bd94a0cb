"""An optimizer's step on large weights, compiled, against optax alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.kernels import updates as kernel_updates
from pytreenet.nn import functional as F

pytestmark = pytest.mark.sampled

CALL = "custom_call @pytreenet_elementwise"
COMPILED = {
    "adam": optax.adam(0.1),
    "adamw, clipped and scheduled": optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.linear_schedule(0.1, 0.0, 5), weight_decay=0.1),
    ),
    "rmsprop": optax.rmsprop(0.01, momentum=0.9),
    "injected": optax.inject_hyperparams(optax.nadam)(learning_rate=0.1),
    "amsgrad": optax.amsgrad(0.1),
    "narrow moments": optax.adam(0.1, mu_dtype=jnp.bfloat16),
}
OTHERS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=8),
    "guarded": optax.apply_if_finite(optax.adam(0.1), 3),
}


def layer(seed=0):
    return nn.Conv2d(61, 67, 3).init(seed)  # its size is no multiple of a vector or a task


def gradients(model, seed):
    rng = np.random.default_rng(seed)
    return {k: rng.standard_normal(v.shape, "f") for k, v in model.trainable_parameters().items()}


def step(opt, model, grads):
    return opt.step(model, grads)


def assert_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == e.dtype
        tolerance = 1e-2 if a.dtype == jnp.bfloat16 else 1e-5
        np.testing.assert_allclose(np.float32(a), np.float32(e), rtol=tolerance, atol=tolerance)


def assert_follows_optax(tx, **options):
    """Take two steps, and give the text of the program."""

    @jax.jit
    def by_optax(parameters, state, grads):
        updates, state = tx.update(grads, state, parameters)
        return optax.apply_updates(parameters, updates), state

    model, parameters = layer(), layer().trainable_parameters()
    opt, state = ptn.Optimizer(model, tx), tx.init(parameters)
    jitted = jax.jit(step, **options)
    for seed in range(2):
        opt, model = jitted(opt, model, gradients(model, seed))
        parameters, state = by_optax(parameters, state, gradients(model, seed))
    assert_close((model.trainable_parameters(), opt.state), (parameters, state))
    return jitted.lower(opt, model, gradients(model, 0)).as_text()


@pytest.mark.parametrize("name", COMPILED)
def test_an_elementwise_rule_is_one_kernel_for_the_weight(compiled, name):
    assert assert_follows_optax(COMPILED[name]).count(CALL) == 1


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_rule_gives_what_optax_gives(compiled, name):
    assert_follows_optax(OTHERS[name])


def test_a_rule_may_keep_one_value_twice_and_the_parameters_that_it_replaces(compiled):
    def update(grads, state, parameters):
        updates = jax.tree.map(lambda g, p: g / jnp.sqrt(1 + p * p), grads, parameters)
        return updates, (updates, updates, parameters)

    def init(parameters):
        return tuple(jax.tree.map(jnp.zeros_like, parameters) for _ in range(3))

    rule = optax.GradientTransformation(init, update)
    assert CALL in assert_follows_optax(rule, donate_argnums=(0, 1))


def test_the_kernel_stays_within_its_arrays_when_they_are_donated(checked):
    assert CALL in assert_follows_optax(COMPILED["adam"], donate_argnums=(0, 1))


def test_the_jax_back_end_has_no_kernel(jax_backend):
    assert CALL not in assert_follows_optax(COMPILED["adam"])


def test_a_model_that_is_not_donated_keeps_its_values(compiled):
    model = layer()
    opt = ptn.Optimizer(model, optax.adam(0.1))
    before = jax.tree.map(np.array, (opt, model))
    jax.block_until_ready(jax.jit(step)(opt, model, gradients(model, 0)))
    jax.tree.map(np.testing.assert_array_equal, (opt, model), before)


def test_each_member_steps_at_its_own_rate(compiled):
    model, rates = layer(), jnp.array([0.1, 0.01, 0.0])

    def stepped(rate):
        return ptn.Optimizer(model, optax.adam(rate)).step(model, gradients(model, 0))[1].weight

    members = jax.jit(jax.vmap(stepped))
    assert members.lower(rates).as_text().count(CALL) == 1
    assert_close(members(rates), jnp.stack([stepped(rate) for rate in rates]))


def test_a_trainer_takes_the_small_weights_of_an_ensemble_as_one_large_weight(checked, monkeypatch):
    formulas, launch = [], kernel_updates.launch

    def launch_and_note(*arguments, formula):
        formulas.append(formula)
        return launch(*arguments, formula=formula)

    monkeypatch.setattr(kernel_updates, "launch", launch_and_note)
    model, tx = nn.Ensemble(nn.Linear(33, 31, bias=False), 40).init(0), optax.adam(0.1)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((4, 33), "f"), rng.standard_normal((4, 31), "f")
    trainer = ptn.Trainer(model, tx, loss=F.mse_loss)
    stepped = trainer.step(x, y)[0].step(x, y)[0]
    fitted, _ = trainer.fit([(x, y)] * 2)
    assert ptn.tree_equal(fitted, stepped)
    # Only `fit` donates, so only its kernel writes over the weight and the two moments.
    assert [sum(old is not None for _, old in each.results) for each in formulas] == [0, 3]

    @jax.jit
    @jax.vmap
    def by_optax(weight):
        state = tx.init(weight)
        for _ in range(2):
            grad = jax.grad(lambda weight: jnp.mean((x @ weight.T - y) ** 2))(weight)
            change, state = tx.update(grad, state)
            weight += change
        return weight

    np.testing.assert_allclose(
        stepped.model.members.weight, by_optax(model.members.weight), atol=1e-4
    )


def test_a_step_can_be_differentiated(compiled):
    model = layer()

    def loss(rate):
        _, stepped = ptn.Optimizer(model, optax.adam(rate)).step(model, gradients(model, 0))
        return jnp.mean(stepped.weight**2)

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(0.1), jax.grad(loss)(0.1), rtol=1e-4)
