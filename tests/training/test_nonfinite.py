"""Skipping a step that is not finite, and retiring a member that has one."""

import functools
import warnings

import jax
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

RNG = np.random.default_rng(0)
BATCHES = [tuple(RNG.normal(size=(2, 6, 3)).astype(np.float32)) for _ in range(6)]
BAD = (BATCHES[0][0] * np.nan, BATCHES[0][1])


def net():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


@functools.cache
def single():
    return ptn.Trainer(net().init(0), optax.adam(0.1), loss=F.mse_loss, ema=0.9)


@functools.cache
def ensemble():
    return ptn.Trainer(nn.Ensemble(net(), 3, in_axes=0).init(0), optax.adam(0.1), loss=F.mse_loss)


def for_members(bad):
    """Batches for three members, in which member `m` has NaN at the steps `bad[m]`."""
    return [
        jax.tree.map(
            lambda *rows: np.stack(rows),
            *(BAD if step in bad.get(m, ()) else batch for m in range(3)),
        )
        for step, batch in enumerate(BATCHES, 1)
    ]


def same_learning(first, second):
    return ptn.tree_equal(first.replace(steps=second.steps), second)


def test_a_skipped_step_changes_no_weight_statistic_average_or_value():
    batches = [BAD, *BATCHES[:3], BAD, BAD, *BATCHES[3:]]
    with pytest.warns(UserWarning, match="skipped 3 of 9 steps"):
        trainer, history = single().fit(batches, nonfinite="skip", metrics="mae")
    clean, expected = single().fit(BATCHES, metrics="mae")
    assert same_learning(trainer, clean) and trainer.steps == 9
    assert history == expected and history.skipped == [1, 5, 6]
    assert np.flatnonzero(np.isnan(history.step_losses)).tolist() == [0, 4, 5]


def test_a_gradient_that_overflows_only_the_optimizers_state_is_skipped():
    model = nn.ModuleDict({"w": np.zeros((), np.float32)})
    trainer = ptn.Trainer(model, optax.adam(1.0), objective=lambda m, x: m["w"] * x[0])
    with pytest.warns(UserWarning, match="skipped 1 of 3"):
        trainer, _ = trainer.fit([np.full(1, x) for x in (1, 1e30, 1)], nonfinite="skip")
    assert trainer.model["w"] == pytest.approx(-2, rel=1e-4)


@pytest.mark.parametrize(
    ("batches", "reason"),
    [([BAD] * 3, "Every step of the run"), ([BATCHES[0], *[BAD] * 150], "100 bad steps in a row")],
)
def test_a_run_that_only_skips_ends_in_an_error(batches, reason):
    with pytest.raises(ptn.NonFiniteError, match=reason) as caught:
        _ = single().fit(batches, nonfinite="skip", metrics="mae")
    assert caught.value.step == min(len(batches), 101)
    assert all(np.isfinite(weight).all() for weight in caught.value.trainer.model.parameters())


def test_a_run_that_only_skipped_fails_again_when_it_is_retried(tmp_path):
    for _ in range(2):
        with warnings.catch_warnings(), pytest.raises(ptn.NonFiniteError, match="Every step"):
            warnings.filterwarnings("ignore", ".*holds a finished run")
            _ = single().fit([BAD], nonfinite="skip", metrics="mae", checkpoint=tmp_path / "run")


def test_only_the_member_with_the_bad_step_skips_it():
    with pytest.warns(UserWarning, match="skipped 1 of 6"):
        trainer, history = ensemble().fit(for_members({1: [3]}), nonfinite="skip")
    clean = for_members({})
    whole, with_all = ensemble().fit(clean)
    short, without = ensemble().fit(clean[:2] + clean[3:])
    assert same_learning(trainer.select([0, 2]), whole.select([0, 2]))
    assert same_learning(trainer.select([1]), short.select([1]))
    expected = np.where([True, False, True], with_all["loss"], without["loss"])
    np.testing.assert_array_equal(history["loss"], expected)


def test_a_retired_member_keeps_its_last_good_step_also_through_a_resume(tmp_path):
    batches = for_members({2: [2], 0: [5]})
    options = {"nonfinite": "retire", "validate_every": 2, "checkpoint": tmp_path / "run"}
    _ = ensemble().fit(batches, steps=4, **options)
    trainer, history = ensemble().fit(batches, steps=6, **options)
    assert history.retired == [2, 0] and history.skipped == []
    for member, good_steps in enumerate([4, 6, 1]):
        alone, _ = ensemble().fit(for_members({})[:good_steps])
        assert same_learning(trainer.select([member]), alone.select([member]))
    assert np.isnan(history["loss"]).tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 1]]


def test_the_last_member_to_fail_ends_the_run():
    with pytest.raises(ptn.NonFiniteError, match=r"of member 1 is nan at step 4.*No member"):
        _ = ensemble().fit(for_members({0: [1], 1: [4], 2: [2]}), nonfinite="retire")


def test_a_retired_member_that_a_callback_replaces_trains_again():
    def replace_the_retired(trainer, history):
        return trainer.select([0, 1, 1]) if history.steps == [3] else None

    trainer, history = ensemble().fit(
        for_members({2: [1]}), nonfinite="retire", validate_every=3, callback=replace_the_retired
    )
    assert history.retired == []
    assert ptn.tree_equal(trainer.model[2], ensemble().fit(for_members({}))[0].model[1])


def test_a_mode_that_cannot_work_is_refused():
    with pytest.raises(ValueError, match="single model"):
        _ = single().fit(BATCHES, nonfinite="retire")
    with pytest.raises(ValueError, match="nonfinite must be one of"):
        _ = single().fit(BATCHES, nonfinite="ignore")
