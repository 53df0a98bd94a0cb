"""Writes the files in data/ with the code of the release, commit 8c261be.

The files stand for what users have stored, so they are never written again with newer code. They
were written with Python 3.11 and JAX 0.10.2, from the repository's root:

    mkdir /tmp/release && git archive 8c261be pytreenet | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:. python tests/stored/write.py
"""

import contextlib
import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import cloudpickle
import numpy as np

import pytreenet as ptn
from pytreenet.training import steps  # Only the release has this module.
from tests.stored import models
from tests.stored.models import X, Y

DATA = Path(__file__).parent / "data"


def write_pickle(name, value):
    (DATA / f"{name}.pickle").write_bytes(pickle.dumps(value))


@contextlib.contextmanager
def ctrl_c_after(count):
    """Interrupt `fit` once, in place of the step after the first `count`."""
    real, calls = steps.update_in_place, []

    def update(*args):
        calls.append(None)
        if len(calls) == count + 1:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch.object(steps, "update_in_place", update):
        yield


def write_models(expected):
    for name, make in models.MODELS.items():
        model = make().init(0, X)
        write_pickle(f"{name}-undrawn", make())
        write_pickle(name, model)
        ptn.save(DATA / f"{name}.safetensors", model)
        expected[name] = models.values_of_model(model)
    write_pickle("layers-undrawn", models.layers())
    expected["layers"] = models.arrays_of(models.layers().init(0))


def write_runs(expected):
    for file, (name, from_loader) in models.RUNS.items():
        with ctrl_c_after(models.STEPS_DONE):
            _ = models.fit(models.trainer(name), from_loader, checkpoint=DATA / file)
        expected[file] = models.values_of_run(*models.fit(models.trainer(name), from_loader))


def write_trainers(expected):
    for name in ("net", "ensemble"):
        with ctrl_c_after(models.STEPS_DONE):
            trainer, history = models.fit(models.picklable_trainer(name))
        write_pickle(f"{name}-trainer", trainer)
        write_pickle(f"{name}-history", history)
        expected[f"{name}-history"] = models.values_of_history(history)
        unbroken, _ = models.fit(models.picklable_trainer(name))
        expected[f"{name}-trainer"] = models.arrays_of(unbroken.model)
    try:
        _ = models.picklable_trainer("hooked").fit([(X, Y), (X * np.nan, Y)])
    except ptn.NonFiniteError as error:
        write_pickle("error", error)


def write_inspections(expected):
    for name in ("net", "ensemble"):
        net = models.inspection(name)
        write_pickle(f"{name}-inspection", net)
        expected[f"{name}-inspection"] = models.values_of_inspection(net)


def write_notebook_model():
    """cloudpickle stores a class by value if it cannot be imported, as in a notebook."""

    class Scaled(ptn.Module):
        layer: ptn.Module
        scale: float = 2.0

        def forward(self, x):
            return self.scale * self.layer(x)

    model = Scaled(models.scan(), scale=3.0).init(0, X)
    (DATA / "notebook-model.pickle").write_bytes(cloudpickle.dumps(model))


def main():
    assert not hasattr(ptn, "extend"), "This is not the release. See this file's docstring."
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    expected = {}
    for write in (write_models, write_runs, write_trainers, write_inspections):
        write(expected)
    write_notebook_model()
    # Seven digits are as many as float32 has.
    rounded = json.loads(json.dumps(expected), parse_float=lambda text: float(f"{float(text):.7g}"))
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in rounded.items()]
    (DATA / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
