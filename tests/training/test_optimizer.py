import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn


class Model(ptn.Module):
    def __init__(self):
        self.a = jnp.array(1.0)
        self.b = jnp.array(1.0)
        self.stat = ptn.Buffer(1.0)
        self.fixed = ptn.Parameter(1.0, requires_grad=False)


ONES = {"a": jnp.array(1.0), "b": jnp.array(1.0)}


def test_weight_decay_leaves_buffers_and_frozen_parameters_alone():
    opt = ptn.Optimizer(Model(), optax.adamw(0.1, weight_decay=0.1))
    _, model = opt.step(Model(), jax.tree.map(jnp.ones_like, Model()))
    assert (model.stat, model.fixed) == (1, 1) and model.a == pytest.approx(0.89, abs=1e-5)


def test_each_group_gets_its_own_rule():
    tx = optax.partition(
        {"slow": optax.sgd(0.25), "fast": optax.sgd(0.5)}, {"a": "slow", "b": "fast"}
    )
    _, model = jax.jit(ptn.Optimizer.step)(ptn.Optimizer(Model(), tx), Model(), ONES)
    assert (model.a, model.b) == (0.75, 0.5)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(optax.linear_schedule(0.1, 0.0, 5)),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.apply_if_finite(optax.lion(0.1), 1),
        optax.adamw(jnp.array(0.1), mask={"a": True, "b": False}),
        optax.chain(optax.add_noise(0.1, 0.5, 0), optax.sgd(0.1, 0.9)),
        optax.GradientTransformation(lambda p: {"n": 0}, lambda g, s, p: (g, {"n": s["n"] + 1})),
    ],
)
def test_steps_in_a_scan_equal_plain_optax(tx):
    params, state = ONES, tx.init(ONES)
    for _ in range(4):
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
    start = ptn.Optimizer(Model(), tx), Model()
    (opt, model), _ = jax.lax.scan(lambda c, _: (c[0].step(c[1], c[1]), None), start, length=4)
    np.testing.assert_allclose([model.a, model.b], [params["a"], params["b"]], rtol=1e-5)
    assert jax.tree.structure(opt.state) == jax.tree.structure(state)


def test_the_state_survives_modes_and_hooks_but_not_a_new_set_of_parameters():
    opt, model = ptn.Optimizer(Model(), optax.sgd(0.5, 0.5)).step(Model(), ONES)
    _, model = opt.step(model.eval().register_forward_hook(print), ONES)
    assert model.a == -0.25 and not model.training
    with pytest.raises(ValueError, match="new: fixed; gone: a"):
        _ = opt.step(model.requires_grad_().requires_grad_(False, at="a"), ONES)


def test_extra_keywords_reach_optax():
    _, model = ptn.Optimizer(Model(), optax.polyak_sgd()).step(Model(), ONES, value=0.5)
    assert model.a == 0.75


def test_a_sweep_is_vmapped_and_differentiated():
    opt = ptn.Optimizer(Model(), optax.chain(optax.inject_hyperparams(optax.sgd)(0.1)))

    def after(rate):
        return opt.with_hyperparams(learning_rate=rate).step(Model(), ONES)[1].a

    assert jax.vmap(after)(jnp.array([0.25, 0.5])).tolist() == [0.75, 0.5]
    assert jax.grad(after)(0.5) == -1


def test_a_hyperparameter_that_cannot_be_set_is_an_error():
    inject = optax.inject_hyperparams(optax.sgd)
    for tx, name, message in [
        (optax.sgd(0.1), "learning_rate", "inject_hyperparams"),
        (inject(0.1), "learning_rat", "Did you mean 'learning_rate'"),
        (inject(optax.constant_schedule(0.1)), "learning_rate", "schedule"),
    ]:
        with pytest.raises(ValueError, match=message):
            _ = ptn.Optimizer(Model(), tx).with_hyperparams(**{name: 1.0})


def test_a_complex_parameter_goes_downhill():
    model = Model().replace(a=jnp.array(1 + 2j))
    grads = jax.grad(lambda m: jnp.abs(m.a) ** 2)(model)
    assert complex(ptn.Optimizer(model, optax.sgd(0.25)).step(model, grads)[1].a) == pytest.approx(
        0.5 + 1j
    )


def test_an_optimizer_inside_a_module_holds_no_parameters_and_is_not_cast():
    class Agent(ptn.Module):
        def __init__(self):
            self.net = Model()
            self.opt = ptn.Optimizer(self.net, optax.sgd(0.5, 0.5))

        @ptn.stateful(jit=True)
        def learn(self):
            self.opt, self.net = self.opt.step(self.net, ONES)

    agent = Agent().learn().learn()
    assert agent.net.a == -0.25 and list(agent.trainable_parameters()) == ["net.a", "net.b"]
    assert agent.half().opt.state[0].trace["a"].dtype == jnp.float32


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": 1.0}, "no 'b'"),
        (ONES | {"bb": 1.0}, "Did you mean 'b'"),
        (ONES | {"a": jnp.ones(3)}, r"shape \(3,\)"),
        ((Model(), 0.0), "has_aux"),
    ],
)
def test_gradients_that_do_not_fit_are_refused(grads, message):
    with pytest.raises((ValueError, TypeError), match=message):
        _ = ptn.Optimizer(Model(), optax.sgd(1)).step(Model(), grads)


def test_weights_that_a_user_puts_in_are_evaluated_as_they_are():
    x, y = jnp.ones((2, 1)), jnp.zeros((2, 1))
    model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": [[1.0]]})
    rule = optax.lookahead(optax.sgd(0.25), sync_period=5, slow_step_size=0.5)
    trainer, _ = ptn.Trainer(model, rule, loss=nn.MSELoss()).step(x, y)
    assert trainer.evaluate((x, y))["loss"] == 1  # The slow weight has not moved.
    other = trainer.replace(model=model.with_arrays({"weight": jnp.array([[3.0]])}))
    assert other.evaluate((x, y))["loss"] == 9
    assert other.optimizer.evaluation_model(other.model.requires_grad_(False)).weight == 3


def test_a_backward_hook_never_sees_a_scaled_gradient():
    def clip(module, grad_output):
        return (jnp.clip(grad_output[0], -1, 1),)

    model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": [[0.25]]})
    model = model.register_full_backward_pre_hook(clip).autocast(jnp.float16)
    trainer = ptn.Trainer(model, optax.sgd(0.25), loss=nn.MSELoss())
    with pytest.warns(UserWarning, match="backward hook.*not scaled"):
        trainer, _ = trainer.step(jnp.ones((1, 1)), jnp.zeros((1, 1)))
    assert trainer.model.weight == 0.125
