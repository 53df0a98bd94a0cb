"""Every optax rule trains, or is refused with what to do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from tests.training.shipped_rules import MAKERS, PER_EXAMPLE, SGD, rule_named, sam

X = np.random.default_rng(0).standard_normal((8, 3), np.float32)
Y = X[:, :2] * 2 + 1
START = {"weight": np.float32([[0.5, 0.2, 0.1], [0.3, 0.4, 0.6]]), "bias": np.float32([0.1, 0.2])}


@functools.cache
def layer():
    return nn.Linear(3, 2).load_state_dict(START)


def loss_of(parameters, x=X, y=Y):
    return jnp.mean((x @ parameters["weight"].T + parameters["bias"][None] - y) ** 2)


gradient_of = jax.jit(jax.grad(loss_of))


def close(found, expected, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), found, expected)


def keywords_by_hand(name, parameters):
    if name == "lbfgs" or "linesearch" in name:
        return {"value": loss_of(parameters), "value_fn": loss_of}
    if "polyak" in name or "momo" in name or "plateau" in name:
        return {"value": loss_of(parameters)}
    return {"obj_fn": loss_of} if name == "sophia" else {}


def by_hand(name, opt, model):
    parameters = model.trainable_parameters()
    return opt.step(model, gradient_of(parameters), **keywords_by_hand(name, parameters))


def stepped(trainer, steps):
    for _ in range(steps):
        trainer, _ = trainer.step(X, Y)
    return trainer


def test_the_list_of_rules_is_whole():
    assert len(MAKERS) > 110 and {"nadam", "lookahead", "sam", "dpsgd", "dog"} <= MAKERS.keys()


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(MAKERS.keys() - PER_EXAMPLE.keys()))
def test_every_rule_lowers_the_loss_through_a_trainer_and_by_hand(name):
    model, rule = layer(), rule_named(name)
    with jax.numpy_rank_promotion("allow"):  # One of optax's rules relies on it.
        trainer = stepped(ptn.Trainer(model, rule, loss=F.mse_loss), 4)
        opt = ptn.Optimizer(model, rule)
        step = functools.partial(by_hand, name)
        if keywords_by_hand(name, START):  # Their loops would compile in each step without jit.
            step = jax.jit(step)
        for _ in range(4):
            opt, model = step(opt, model)
        found = [float(loss_of(each.trainable_parameters())) for each in (trainer.model, model)]
    assert found[0] < loss_of(START) and found[1] == pytest.approx(found[0], abs=1e-3)


def plain_optax(rule, steps, parameters=START, keywords=lambda parameters, grads: {}):
    @jax.jit
    def step(parameters, state):
        grads = jax.grad(loss_of)(getattr(parameters, "fast", parameters))
        updates, state = rule.update(grads, state, parameters, **keywords(parameters, grads))
        return optax.apply_updates(parameters, updates), state

    state = rule.init(parameters)
    for _ in range(steps):
        parameters, state = step(parameters, state)
    return parameters, state


def all_keywords(parameters, grads):
    return {"value": loss_of(parameters), "grad": grads, "value_fn": loss_of}


LOOKING_AROUND = {
    "line search": (
        optax.inject_hyperparams(
            lambda rate: optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(5))
        )(2.0),
        all_keywords,
    ),
    "opaque sam": (
        optax.chain(optax.clip(1.0), sam(opaque_mode=True)),
        lambda *_: {"grad_fn": lambda parameters, _: jax.grad(loss_of)(parameters)},
    ),
    "sophia": (contrib.sophia(0.05, gamma=10.0), lambda *_: {"obj_fn": loss_of}),
    "polyak in steps": (
        optax.MultiSteps(optax.polyak_sgd(), 2),
        lambda parameters, _: {"value": loss_of(parameters)},
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LOOKING_AROUND)
def test_a_rule_that_reads_the_loss_gets_its_members_loss_on_the_whole_batch(name):
    rule, keywords = LOOKING_AROUND[name]
    other = jax.tree.map(np.negative, START)
    ensemble = nn.Ensemble([layer(), layer().load_state_dict(other)])
    mesh = jax.make_mesh((2,), ("data",))
    trainer = stepped(ptn.Trainer(ensemble, rule, loss=F.mse_loss, accumulate=2, mesh=mesh), 2)
    for member, start in zip(trainer.model, (START, other), strict=True):
        close(member.state_dict(), plain_optax(rule, 2, start, keywords)[0], atol=1e-4)


@pytest.mark.long
def test_a_rule_for_some_parameters_gets_the_loss_with_the_others_held():
    def keywords(parameters, grads):
        return {"obj_fn": lambda own: loss_of(parameters | {"weight": own["weight"]})}

    groups = {"weight": contrib.sophia(0.05, gamma=100.0), "bias": SGD}
    rule = optax.partition(groups, {name: name for name in groups})
    trainer = stepped(ptn.Trainer(layer(), rule, loss=F.mse_loss), 2)
    close(trainer.model.state_dict(), plain_optax(rule, 2, START, keywords)[0])


@pytest.mark.long
def test_lookahead_trains_its_fast_weights_and_is_evaluated_at_its_slow_ones(tmp_path):
    rule = optax.lookahead(SGD, 2, 0.5)
    fresh = ptn.Trainer(layer(), rule, loss=F.mse_loss)
    ptn.save(tmp_path / "run", stepped(fresh, 2))
    trainer = stepped(ptn.load(tmp_path / "run", fresh), 1)
    expected, _ = plain_optax(rule, 3, optax.LookaheadParams.init_synced(START))
    close(trainer.model.state_dict(), expected.fast)
    close(trainer.optimizer.evaluation_model(trainer.model).state_dict(), expected.slow)
    close(trainer.evaluate((X, Y))["loss"], loss_of(expected.slow))


def test_a_schedule_free_rule_is_validated_and_predicts_at_its_average():
    rule = contrib.schedule_free_sgd(0.3, b1=0.5)
    trained, state = plain_optax(rule, 3)
    expected = contrib.schedule_free_eval_params(state, trained)
    trainer = ptn.Trainer(layer(), optax.chain(optax.identity(), rule), loss=F.mse_loss)
    trainer, history = trainer.fit((X, Y), epochs=3, validation=(X, Y))
    assert abs(loss_of(expected) - loss_of(trained)) > 0.05
    close(history["val_loss"][-1], loss_of(expected))
    close(trainer.predict(X), X @ expected["weight"].T + expected["bias"][None])
    close(trainer.model.state_dict(), trained)


@pytest.mark.long
def test_each_member_and_each_group_has_its_own_evaluation_point():
    groups = {"free": contrib.schedule_free_sgd(0.3, b1=0.5), "plain": SGD}
    rule = optax.partition(groups, {"weight": "free", "bias": "plain"})
    trained, state = plain_optax(rule, 3)
    z = state.inner_states["free"].inner_state.z["weight"]
    trainer = stepped(ptn.Trainer(nn.Ensemble([layer()] * 3), rule, loss=F.mse_loss), 3)
    found = trainer.optimizer.evaluation_model(trainer.model)
    close(found[2].state_dict(), trained | {"weight": 2 * trained["weight"] - z})
    assert not found.training


def test_sam_is_never_evaluated_at_its_adversarial_point():
    trainer = stepped(ptn.Trainer(layer(), sam(), loss=F.mse_loss), 2)
    adversarial = stepped(trainer, 1)
    assert loss_of(adversarial.model.state_dict()) > loss_of(trainer.model.state_dict())
    for each in (trainer, adversarial):
        close(each.optimizer.evaluation_model(each.model).state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_a_private_rule_takes_each_examples_gradient_and_no_other(name):
    rule = rule_named(name)
    with pytest.raises(ValueError, match=f"{name}.*ptn.Optimizer"):
        _ = ptn.Trainer(layer(), rule, loss=F.mse_loss).step(X, Y)
    with pytest.raises(ValueError, match=f"{name}.*jax.vmap"):
        _ = ptn.Optimizer(layer(), rule).step(layer(), START)
    grads = {"weight": np.zeros((2, 2, 3), np.float32), "bias": np.float32([[3, 4], [0, 0.5]])}
    _, model = jax.jit(ptn.Optimizer.step)(ptn.Optimizer(layer(), rule), layer(), grads)
    close(model.bias, START["bias"] - 0.05 * np.float32([0.6, 0.8 + 0.5]) / 2)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (optax.lbfgs(), "lbfgs.*value_fn=loss_of"),
        (optax.polyak_sgd(), "polyak_sgd.*value=loss"),
        (contrib.sophia(0.1), "sophia.*obj_fn=loss_of"),
        (sam(opaque_mode=True), "sam.*grad_fn="),
        (optax.chain(optax.add_decayed_weights(0.1), optax.lookahead(SGD, 2, 0.5)), "outermost"),
        (optax.masked(optax.lookahead(SGD, 2, 0.5), {"weight": True, "bias": False}), "outermost"),
        (optax.lookahead(optax.lbfgs(), 2, 0.5), "lookahead and sam pass on no keyword"),
    ],
)
def test_a_rule_that_cannot_run_is_named_with_what_to_do(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: ptn.Optimizer(layer(), rule).step(layer(), START))


def test_optaxs_order_of_arguments_is_refused():
    with pytest.raises(TypeError, match="model comes first"):
        _ = ptn.Optimizer(layer(), SGD).step(START, layer())


def test_a_plateau_is_not_sought_in_the_noise_between_batches():
    def fit(batch_size, make=contrib.reduce_on_plateau, **options):
        trainer = ptn.Trainer(layer(), optax.chain(SGD, make(**options)), loss=F.mse_loss)
        return trainer.fit((X, Y), batch_size=batch_size, epochs=0)

    with pytest.warns(UserWarning, match="accumulation_size=4.*callbacks.ReduceLROnPlateau"):
        fit(2)
    fit(2, accumulation_size=4)
    fit(8)
