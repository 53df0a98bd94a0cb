"""Whatever a user stored with the release still opens, and means the same.

`write.py` wrote the files in data/ and their expected values, with the release's own code.
"""

import functools
import json
import pickle
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors import safe_open

import pytreenet as ptn
from tests.stored import models
from tests.stored.models import X, Y

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "expected.json").read_text())

each_model = pytest.mark.parametrize("name", models.MODELS)
net_and_ensemble = pytest.mark.parametrize("name", ["net", "ensemble"])

# Each new trainer compiles its own step, so the tests share these.
trainer_of = functools.cache(models.trainer)
picklable_trainer_of = functools.cache(models.picklable_trainer)


@functools.cache
def built_today(name):
    return models.MODELS[name]().init(0, X)


def unpickled(name):
    return pickle.loads((DATA / f"{name}.pickle").read_bytes())


def copy_of(file, folder):
    """`fit` writes to its checkpoint, so it gets a copy."""
    copy = shutil.copytree if (DATA / file).is_dir() else shutil.copy
    return Path(copy(DATA / file, folder / file))


def assert_close(values, expected):
    """Processors and versions of JAX round differently, so the bits may differ."""
    if isinstance(expected, dict):
        assert list(values) == list(expected)
        for name in expected:
            assert_close(values[name], expected[name])
    else:
        assert np.shape(values) == np.shape(expected)
        np.testing.assert_allclose(values, expected, rtol=1e-4, atol=2e-5)


def assert_same_structure(loaded, fresh):
    assert jax.tree.structure(loaded) == jax.tree.structure(fresh)


def assert_is_the_stored_model(model, name):
    assert_same_structure(model, built_today(name))
    assert_close(models.values_of_model(model), EXPECTED[name])


@each_model
def test_a_models_file_fills_an_undrawn_model(name):
    assert_is_the_stored_model(ptn.load(DATA / f"{name}.safetensors", models.MODELS[name]()), name)


@each_model
def test_a_pickled_model_opens(name):
    assert_is_the_stored_model(unpickled(name), name)


@each_model
def test_a_pickled_undrawn_model_draws_what_it_drew(name):
    undrawn = unpickled(f"{name}-undrawn")
    assert_same_structure(undrawn, models.MODELS[name]())
    assert_is_the_stored_model(undrawn.init(0, X), name)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="It holds Python 3.11's bytecode.")
def test_a_model_whose_class_was_pickled_by_value_opens():
    model = unpickled("notebook-model")
    assert (model.scale, type(model).scale) == (3, 2)
    assert_same_structure(model.layer, built_today("scan"))
    assert_close(model(X), 3 * model.layer(X))


def test_pickled_undrawn_layers_keep_their_initialisers():
    undrawn = unpickled("layers-undrawn")
    assert_same_structure(undrawn, models.layers())
    assert_close(models.arrays_of(undrawn.init(0)), EXPECTED["layers"])


@pytest.mark.parametrize("file", models.RUNS)
def test_a_run_stopped_in_mid_epoch_ends_as_an_unbroken_one(file, tmp_path):
    name, from_loader = models.RUNS[file]
    path = copy_of(file, tmp_path)
    stopped = ptn.load(path, trainer_of(name))
    assert stopped.steps == models.STEPS_DONE
    assert_same_structure(stopped, trainer_of(name))
    assert_same_structure(ptn.load(path, models.MODELS[name]()), built_today(name))
    resumed = models.fit(trainer_of(name), from_loader, checkpoint=path)
    assert_close(models.values_of_run(*resumed), EXPECTED[file])


@pytest.mark.parametrize("file", [file for file in models.RUNS if file.endswith(".safetensors")])
def test_a_run_is_written_as_the_release_wrote_it(file, tmp_path):
    """A Ctrl-C before the first step makes `fit` write back just what it has read."""

    def manifest_of(path):
        with safe_open(path, "numpy") as opened:
            return json.loads(opened.metadata()["pytreenet.manifest"])

    def ctrl_c(*args):
        raise KeyboardInterrupt

    name, from_loader = models.RUNS[file]
    path = copy_of(file, tmp_path)
    inode = path.stat().st_ino
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pytreenet.training.compiled.Compiled.update_in_place", ctrl_c)
        _ = models.fit(trainer_of(name), from_loader, checkpoint=path)
    assert path.stat().st_ino != inode
    # The release ignores a top-level key that it does not know. Its own must keep their order.
    written, released = manifest_of(path), manifest_of(DATA / file)
    known = {key: value for key, value in written.items() if key in released}
    assert json.dumps(known) == json.dumps(released)


@net_and_ensemble
def test_a_pickled_trainer_goes_on_from_the_middle_of_its_epoch(name):
    trainer = unpickled(f"{name}-trainer")
    assert_same_structure(trainer, picklable_trainer_of(name))
    assert trainer.place.tolist() == [models.STEPS_DONE, 1, 10, 4, 1]
    trainer, _ = models.fit(trainer, epochs=2)
    assert_close(models.arrays_of(trainer.model), EXPECTED[f"{name}-trainer"])


@net_and_ensemble
def test_a_pickled_optimizer_steps_by_hand(name):
    trainer = unpickled(f"{name}-trainer")
    before = trainer.model.trainable_parameters()
    _, model = trainer.optimizer.step(trainer.model, jax.tree.map(np.zeros_like, before))
    for path, after in model.trainable_parameters().items():
        velocity = trainer.optimizer.state[path.removeprefix("members.")]
        assert_close(after, before[path] - 0.05 * velocity)


@net_and_ensemble
def test_a_pickled_history_opens(name):
    history = unpickled(f"{name}-history")
    assert type(history) is ptn.History and history.interrupted
    assert_close(models.values_of_history(history), EXPECTED[f"{name}-history"])


def test_a_pickled_error_keeps_its_trainer():
    error = unpickled("error")
    assert type(error) is ptn.NonFiniteError
    assert (error.step, error.trainer.steps, len(error.history.step_losses)) == (2, 1, 1)
    assert np.isnan(error.trainer.inspect(*error.batch).loss)
    assert np.isfinite(error.trainer.step(X, Y)[1])


@net_and_ensemble
def test_a_pickled_inspection_opens(name):
    net, fresh = unpickled(f"{name}-inspection"), models.inspection(name)
    assert_close(models.values_of_inspection(net), EXPECTED[f"{name}-inspection"])
    assert_same_structure(net.model, built_today(name))
    assert list(net.layers) == list(fresh.layers) and list(net.params) == list(fresh.params)
    assert repr(net).count("\n") == repr(fresh).count("\n")
    assert net.first_nonfinite() is None


def test_a_pickled_inspection_runs_again():
    net = unpickled("net-inspection")
    assert_close(net.forward(start="blocks", end="head"), net.output)
