import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from pytreenet.training.compiled import Compiled

XS = np.random.default_rng(0).normal(size=(22, 3))
YS = (XS[:, 0] > 0).astype(int)
OPTIONS = {"epochs": 3, "batch_size": 4, "validation": (XS, YS), "metrics": "accuracy"}


@functools.cache
def fresh(seed=0):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    return ptn.Trainer(model.init(seed), optax.adam(0.05), loss=F.cross_entropy, rng=seed)


def stopping(n, stop):
    """The compiled step, which calls `stop` in place of its nth run."""
    real, calls = Compiled.update_in_place, itertools.count(1)
    return lambda *args: stop() if next(calls) == n else real(*args)


def ctrl_c(*args):
    raise KeyboardInterrupt


def assert_same(first, second):
    assert ptn.tree_equal(first[0], second[0])
    assert first[1] == second[1] and first[1].step_losses == second[1].step_losses


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(scope="module")
def unbroken():
    return fresh().fit((XS, YS), **OPTIONS)


@pytest.mark.long
def test_a_killed_run_resumes_to_the_same_bits(path, unbroken):
    assert subprocess.run([sys.executable, __file__, path]).returncode == -signal.SIGKILL
    assert ptn.load(path, fresh()).steps == 8
    assert_same(fresh(seed=5).fit((XS, YS), checkpoint=path, **OPTIONS), unbroken)


@pytest.mark.parametrize("step", [1, 7, 11])
def test_ctrl_c_saves_and_the_run_resumes(path, unbroken, monkeypatch, step):
    monkeypatch.setattr(Compiled, "update_in_place", stopping(step, ctrl_c))
    trainer, _ = fresh().fit((XS, YS), checkpoint=path, **OPTIONS)
    assert trainer.steps == step - 1 and ptn.tree_equal(ptn.load(path, fresh()), trainer)
    assert_same(fresh().fit((XS, YS), checkpoint=path, **OPTIONS), unbroken)


def test_ctrl_c_in_a_callback_neither_skips_nor_repeats_an_epoch(path, unbroken):
    _ = fresh().fit((XS, YS), checkpoint=path, callback=ctrl_c, **OPTIONS)
    assert_same(fresh().fit((XS, YS), checkpoint=path, **OPTIONS), unbroken)


def test_a_trainer_knows_its_place_in_the_data(path, unbroken, monkeypatch):
    monkeypatch.setattr(Compiled, "update_in_place", stopping(9, ctrl_c))
    ptn.save(path, fresh().fit((XS, YS), **OPTIONS)[0])
    trainer = ptn.load(path, fresh())
    assert ptn.tree_equal(trainer.fit((XS, YS), epochs=2, batch_size=4)[0], unbroken[0])
    assert trainer.fit((XS[:20], YS[:20]), batch_size=4)[0].steps == 8 + 5


class Shuffling:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __iter__(self):
        return ((XS[rows], YS[rows]) for rows in self.random.permutation(20).reshape(5, 4))


@pytest.mark.parametrize("make", [lambda: Shuffling(0), lambda: list(Shuffling(0))])
@pytest.mark.parametrize("step", [3, 6, 13])
def test_a_seeded_loader_resumes_to_the_same_bits(path, monkeypatch, make, step):
    expected = fresh().fit(make(), epochs=3)
    monkeypatch.setattr(Compiled, "update_in_place", stopping(step, ctrl_c))
    _ = fresh().fit(make(), epochs=3, checkpoint=path)
    assert_same(fresh().fit(make(), epochs=3, checkpoint=path), expected)


def test_a_loader_that_cannot_repeat_itself_warns(path):
    _ = fresh().fit(Shuffling(0), checkpoint=path)
    with pytest.warns(UserWarning, match="Seed the loader") as caught:
        assert fresh().fit(Shuffling(1), epochs=2, checkpoint=path)[0].steps == 10
    assert caught[0].filename == __file__


def test_a_finished_run_comes_back_with_a_warning_or_goes_on_to_more_epochs(path, unbroken):
    first = fresh().fit((XS, YS), checkpoint=path, **OPTIONS | {"epochs": 1})
    with pytest.warns(UserWarning, match="finished run") as caught:
        assert_same(fresh().fit((XS, YS), checkpoint=path, **OPTIONS | {"epochs": 1}), first)
    assert caught[0].filename == __file__
    assert_same(fresh().fit((XS, YS), checkpoint=path, **OPTIONS), unbroken)


def test_fit_overwrites_no_file_but_its_own_runs(path):
    _ = fresh().fit((XS, YS), batch_size=4, checkpoint=path)
    with pytest.raises(ptn.CheckpointError, match=r"batches of 4.*batches of 11"):
        _ = fresh().fit((XS, YS), batch_size=11, checkpoint=path)
    ptn.save(path, fresh().model)
    with pytest.raises(ptn.CheckpointError, match="not written by fit"):
        _ = fresh().fit((XS, YS), batch_size=4, checkpoint=path)
    assert ptn.tree_equal(ptn.load(path, fresh().model), fresh().model)


def test_a_run_on_other_values_is_refused(path):
    _ = fresh().fit((XS, YS), batch_size=4, checkpoint=path)
    with pytest.raises(ptn.CheckpointError, match="other data"):
        _ = fresh().fit((XS, 1 - YS), epochs=2, batch_size=4, checkpoint=path)


def test_what_a_resumed_run_cannot_honour_warns(path):
    model, tx = nn.Linear(3, 2).init(0), optax.inject_hyperparams(optax.sgd)(0.1)
    trainer = ptn.Trainer(model, tx, loss=F.cross_entropy)
    _ = trainer.fit((XS, YS), checkpoint=path)
    with pytest.warns(UserWarning, match="its own hyperparameters"):
        _ = trainer.with_hyperparams(learning_rate=0.5).fit((XS, YS), epochs=2, checkpoint=path)
    _ = trainer.fit((XS, YS), epochs=3, checkpoint=path, callback=lambda t, h: t.eval())
    with pytest.warns(UserWarning, match="callback changed a mode"):
        _ = trainer.fit((XS, YS), epochs=4, checkpoint=path)


def test_a_stopped_run_goes_on_with_more_epochs_and_its_history_stays_aligned(path):
    def log_and_stop(trainer, history):
        history["norm"] = [jnp.ones(())]
        return True

    _ = fresh().fit((XS, YS), epochs=2, batch_size=4, checkpoint=path, callback=log_and_stop)
    with pytest.warns(UserWarning, match="finished run of 1"):
        _ = fresh().fit((XS, YS), epochs=2, batch_size=4, checkpoint=path)
    _, history = fresh().fit((XS, YS), checkpoint=path, **OPTIONS)
    assert history["norm"] == [1] and np.isnan(history["val_loss"]).tolist() == [True, False, False]


def test_a_file_that_is_behind_the_trainer_does_not_replace_it(path):
    trainer, _ = fresh().fit((XS, YS), checkpoint=path)
    trainer, _ = trainer.fit((XS, YS), epochs=2)
    with pytest.raises(ptn.CheckpointError, match=f"undo this trainer's {trainer.steps} steps"):
        _ = trainer.fit((XS, YS), epochs=5, checkpoint=path)


def test_loaders_that_share_a_generator_resume_to_the_same_bits(path):
    def fit(**options):
        loader = Shuffling(0)
        return fresh().fit(loader, validation=loader, **options)

    fit(checkpoint=path)
    assert_same(fit(epochs=3, checkpoint=path), fit(epochs=3))


def version_1_trainer():
    """With `np.ones(4)` in batches of 1, the run in data/version1-run.safetensors."""
    model = nn.ModuleDict({"w": jnp.zeros(())})
    return ptn.Trainer(model, optax.sgd(1.0, momentum=0.5), objective=lambda m, x: m["w"] * x[0])


def test_a_version_1_run_resumes(path):
    shutil.copy(Path(__file__).parent / "data" / "version1-run.safetensors", path)
    assert ptn.load(path, version_1_trainer()).steps == 6
    trainer, history = version_1_trainer().fit(np.ones(4), epochs=2, batch_size=1, checkpoint=path)
    weights = [-(2 * n - 2 + 2.0 ** (1 - n)) for n in range(9)]
    assert history.step_losses == weights[:8] and trainer.model["w"] == weights[8]
    assert history["loss"] == [np.mean(weights[:4]), np.mean(weights[4:8])]


if __name__ == "__main__":
    Compiled.update_in_place = stopping(10, lambda: os.kill(os.getpid(), signal.SIGKILL))
    _ = fresh().fit((XS, YS), checkpoint=sys.argv[1], checkpoint_every=2, **OPTIONS)
