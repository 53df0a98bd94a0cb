"""What the library raises, and what `fit` adds to an error, survives pickling."""

import concurrent.futures
import copy
import dataclasses
import functools
import importlib
import json
import multiprocessing
import pickle
import pkgutil
import sys
import threading

import cloudpickle
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.training import attaching


@functools.cache
def start():
    """Each step takes 1 from w. Plain pickle refuses both the rule and the lambda."""
    model = nn.ModuleDict({"w": jnp.zeros(())})
    return ptn.Trainer(model, optax.sgd(1.0), objective=lambda m, x: m["w"] * x[0])


def fit_to_nan():
    return start().fit([np.ones(1), np.ones(1), np.full(1, np.nan)])


def caught_from_fit(error):
    def batches():
        yield from [np.ones(1)] * 2
        raise error

    with pytest.raises(type(error)) as caught:
        _ = start().fit(batches())
    return caught.value


@pytest.fixture
def nan_error():
    with pytest.raises(ptn.NonFiniteError) as caught:
        fit_to_nan()
    return caught.value


@pytest.fixture
def without_cloudpickle(monkeypatch):
    monkeypatch.setattr(attaching, "_picklers", lambda: [pickle.dumps])


def through_pickle(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


def assert_is_the_nan_error(error, original):
    assert type(error) is ptn.NonFiniteError and str(error) == str(original)
    assert (error.step, error.layer, error.history.step_losses) == (3, original.layer, [0, -1])
    assert np.isnan(error.batch[0]).all()


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda error: through_pickle(through_pickle(error)),
        lambda error: pickle.loads(cloudpickle.dumps(error)),
    ],
)
def test_a_non_finite_error_keeps_everything(nan_error, duplicate):
    error = duplicate(nan_error)
    assert_is_the_nan_error(error, nan_error)
    assert error.trainer.model["w"] == -2 and not hasattr(error, "__notes__")


def test_a_trainer_that_does_not_pickle_is_left_out_with_a_note(nan_error, without_cloudpickle):
    error = through_pickle(through_pickle(nan_error))
    assert_is_the_nan_error(error, nan_error)
    (note,) = error.__notes__
    assert error.trainer is None and ".trainer is None" in note and "checkpoint=" in note
    assert nan_error.trainer.model["w"] == -2 and not hasattr(nan_error, "__notes__")


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize("entry", [threading.Lock(), Unloadable()])
def test_a_history_that_does_not_survive_is_left_out_alone(nan_error, entry):
    nan_error.history["extra"] = [entry]
    error = through_pickle(nan_error)
    assert error.history is None and error.trainer.steps == 2


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    """Without fields, this pickles until it has a note."""


@pytest.mark.parametrize(
    "original",
    [
        ValueError("a", 2),
        SystemExit(3),
        FileNotFoundError(2, "gone", "sample.png"),
        ImportError("no codec", name="codec"),
        AttributeError("no label", name="label"),
        json.JSONDecodeError("cut", "{", 1),
        ExceptionGroup("workers", [KeyError(1)]),
        FrozenError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_any_error_keeps_what_it_would_have_kept_and_our_note(original, without_cloudpickle):
    vars(original).update({"sample": 7} if isinstance(original, OSError) else {})
    expected = through_pickle(original)
    error = through_pickle(caught_from_fit(original))
    assert type(error) is type(expected) and str(error) == str(expected)
    for name in ("code", "filename", "name", "pos", "sample"):
        assert getattr(error, name, None) == getattr(expected, name, None)
    assert error.__notes__[0] == "The trainer after step 2 is this error's .trainer."
    assert error.history.step_losses == [0, -1] and original.trainer.steps == 2


def test_every_class_of_error_and_warning_pickles():
    for module in pkgutil.walk_packages(ptn.__path__, "pytreenet."):
        # These need llvmlite and PyTorch, and define no error that reaches a user.
        if ".llvm" not in module.name and ".importing." not in module.name:
            importlib.import_module(module.name)
    modules = [each for name, each in sys.modules.items() if name.startswith("pytreenet.")]
    classes = {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, BaseException)
    }
    assert {ptn.CheckpointError, ptn.NonFiniteError} < classes
    for cls in classes:
        original = cls("a message")
        original.add_note("a note")
        error = through_pickle(original)
        assert (type(error), error.args, error.__notes__) == (cls, ("a message",), ["a note"])
        assert str(error) == str(original)  # A KeyError puts quotes around its message.


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        ptn.History.copy,
        through_pickle,
        functools.partial(through_pickle, protocol=0),
    ],
)
def test_a_history_is_copied_whole(duplicate):
    original = ptn.History()
    original.update(loss=[1.5], val_loss=[2.5])
    original.step_losses, original.interrupted = [1.0, 2.0], True
    history = duplicate(original)
    assert type(history) is ptn.History and history == {"loss": [1.5], "val_loss": [2.5]}
    assert history is not original and history.step_losses == [1, 2] and history.interrupted


@pytest.mark.long
def test_a_process_pool_hands_back_the_error_and_a_trainer_that_trains(nan_error):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        error = pool.submit(fit_to_nan).exception(timeout=300)
    assert_is_the_nan_error(error, nan_error)
    assert error.trainer.step(np.ones(1))[0].model["w"] == -3
