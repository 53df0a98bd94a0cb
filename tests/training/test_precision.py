"""16-bit weights learn, and float16 gradients neither vanish nor end a run by overflowing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from pytreenet.training import loss_scale

ONES = np.ones((4096, 1), np.float32)


def weight_of(value, dtype=jnp.float32):
    return nn.Linear(1, 1, bias=False, dtype=dtype).load_state_dict({"weight": [[value]]})


def descend(opt, model, steps):
    grads = jax.tree.map(jnp.ones_like, model)
    return jax.lax.fori_loop(0, steps, lambda _, pair: pair[0].step(pair[1], grads), (opt, model))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_steps_too_small_for_a_16_bit_weight_add_up(dtype):
    model = weight_of(1.0, dtype)
    _, model = descend(ptn.Optimizer(model, optax.adam(1e-3)), model, 200)
    assert model.weight.dtype == dtype and model.weight.item() == pytest.approx(0.8, abs=2e-3)


def test_injected_hyperparameters_are_not_rounded_to_the_weights_dtype():
    model = weight_of(1.0, jnp.bfloat16)
    _, model = descend(ptn.Optimizer(model, optax.inject_hyperparams(optax.adam)(0.125)), model, 1)
    assert model.weight.item() == 0.875


def test_an_edit_of_a_16_bit_weight_counts():
    opt = ptn.Optimizer(weight_of(1.0, jnp.bfloat16), optax.sgd(0.25))
    assert descend(opt, weight_of(3.0, jnp.bfloat16), 1)[1].weight.item() == 2.75


def test_a_cast_after_the_optimizer_was_made_warns():
    trainer = ptn.Trainer(weight_of(1.0), optax.sgd(0.1), loss=F.mse_loss)
    with pytest.warns(UserWarning, match=r"float\(\).autocast\(jnp.bfloat16\)"):
        jax.eval_shape(trainer.replace(model=trainer.model.bfloat16()).step, ONES, ONES)
    with pytest.warns(UserWarning, match="no loss scale"):
        jax.eval_shape(trainer.replace(model=trainer.model.autocast("float16")).step, ONES, ONES)


@pytest.mark.long
def test_an_optimizer_saved_in_16_bits_and_without_copies_goes_on(tmp_path):
    model, rule = weight_of(1.0, jnp.bfloat16), optax.sgd(2**-10, momentum=0.0)
    old = ptn.Optimizer(model.float(), rule)
    ptn.save(tmp_path / "old", jax.tree.map(lambda array: array.astype(jnp.bfloat16), old))
    opt = ptn.load(tmp_path / "old", ptn.Optimizer(model, rule))
    assert descend(opt, model, 128)[1].weight.item() == 0.875


@functools.cache
def half_trainer():
    model = nn.Sequential(weight_of(0.0).autocast(jnp.float16))
    return ptn.Trainer(model, optax.sgd(0.5, momentum=0.5), loss=F.mse_loss)


@pytest.mark.parametrize("target", [2e-5, 1e-6, 1.0, 3000.0])
def test_the_first_step_neither_underflows_nor_overflows(target):
    trainer, loss = half_trainer().step(ONES, target * ONES)
    assert trainer.model[0].weight.item() == pytest.approx(target, rel=2e-3)
    assert loss == pytest.approx(target**2, rel=1e-4)


def test_a_step_that_overflows_changes_only_the_scale():
    before, _ = half_trainer().step(ONES, 2e-5 * ONES)
    after, _ = before.step(ONES, 100 * ONES)
    assert ptn.tree_equal(after.model, before.model) and after.steps == 2
    assert ptn.tree_equal(after.optimizer.state, before.optimizer.state)
    assert [each.item() for each in after.optimizer.loss_scale] == [2**15, 0, 1]


def test_the_scale_doubles_after_2000_good_steps():
    state = loss_scale.LossScale(jnp.float32(8), jnp.int32(1998), jnp.int32(0))
    scales = []
    for _ in range(3):
        state, _ = jax.jit(loss_scale.after_step)(state, state.scale, ONES)
        scales.append(state.scale.item())
    assert scales == [8, 16, 16]


BATCHES = [(ONES, target * ONES) for target in (2e-5, 3.0, 3.0, 3.0, 3.0)]


@pytest.mark.long
def test_fit_skips_overflows_and_resumes_bit_for_bit(tmp_path):
    unbroken, _ = half_trainer().fit(BATCHES, epochs=2)
    assert unbroken.optimizer.loss_scale.skipped_steps == 3
    _ = half_trainer().fit(BATCHES, checkpoint=tmp_path / "run")
    resumed, _ = half_trainer().fit(BATCHES, epochs=2, checkpoint=tmp_path / "run")
    assert ptn.tree_equal(resumed, unbroken)


def test_a_file_opens_whether_or_not_it_has_a_scale(tmp_path):
    half = half_trainer()
    full = ptn.Trainer(half.model.autocast(None), half.optimizer.tx, loss=F.mse_loss)
    assert not hasattr(full.optimizer, "loss_scale")
    ptn.save(tmp_path / "full", full)
    ptn.save(tmp_path / "half", half)
    assert ptn.tree_equal(ptn.load(tmp_path / "full", half), half)
    assert ptn.tree_equal(ptn.load(tmp_path / "half", full), full)


@pytest.mark.long
def test_a_gradient_that_no_scale_mends_ends_the_run():
    def objective(model, x):
        return jnp.sqrt(jnp.abs(model(x).astype(jnp.float32))).mean()

    trainer = ptn.Trainer(half_trainer().model, optax.sgd(0.1), objective=objective)
    scale = loss_scale.LossScale(jnp.float32(8), jnp.int32(0), jnp.int32(0))
    trainer = trainer.replace(optimizer=trainer.optimizer.replace(loss_scale=scale))
    with pytest.raises(ptn.NonFiniteError, match="update is not finite, at step 4"):
        _ = trainer.fit([(ONES,)] * 5)


@pytest.mark.long
def test_each_member_has_its_own_scale_under_accumulate_on_a_mesh():
    member = nn.Sequential(nn.BatchNorm1d(1, affine=False), weight_of(0.0)).init(0)
    model = nn.Ensemble([member] * 2, in_axes=(None, 1)).autocast(jnp.float16)
    mesh = jax.make_mesh((2,), ("data",))
    trainer = ptn.Trainer(model, optax.sgd(0.5), loss=F.mse_loss, accumulate=2, mesh=mesh)
    x = np.float32([[1], [-1]] * 2)
    before, _ = trainer.step(x, np.stack([2e-5 * x, 2e-5 * x], 1))
    np.testing.assert_allclose(before.model.members[1].weight.ravel(), 2e-5, rtol=2e-3)
    after, _ = before.step(x, np.stack([0.1 * x, 100 * x], 1))
    assert after.optimizer.loss_scale.scale.tolist() == [2**16, 2**15]
    assert after.model[0][1].weight.item() == pytest.approx(0.1, rel=2e-3)
    assert ptn.tree_equal(after.model[1], before.model[1])


@pytest.mark.long
def test_a_scaled_step_is_mapped_and_differentiated():
    def weight_after(target):
        return half_trainer().step(ONES[:4], target * ONES[:4])[0].model[0].weight.sum()

    weights, slopes = jax.jit(jax.vmap(jax.value_and_grad(weight_after)))(jnp.array([50.0, 90.0]))
    np.testing.assert_allclose([weights, slopes], [[50, 90], [1, 1]], rtol=2e-3)
