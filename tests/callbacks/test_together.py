"""Everything at once, on a mesh: a run that is killed and resumed ends as an unbroken one."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pytreenet as ptn
from pytreenet import callbacks, metrics, nn
from pytreenet.nn import functional as F

RNG = np.random.default_rng(0)
XS = RNG.normal(size=(96, 4)).astype(np.float32)
YS = (XS[:, 0] + RNG.normal(size=96) > 0).astype(np.int32)


def new_trainer(**options):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))
    rule = optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5)
    model = nn.Ensemble(net, 4).init(0)
    trainer = ptn.Trainer(model, rule, loss=F.cross_entropy, ema=0.7, **options)
    return trainer.with_hyperparams(learning_rate=jnp.array([0.003, 0.5, 1e30, 0.1]))


class Killing(callbacks.Callback):
    """Kills the process once the logs have an entry that the checkpoint lacks."""

    def __init__(self, step):
        self.is_due = lambda run: run.history.steps[-1] == step

    def on_epoch_end(self, run, values):
        if self.is_due(run):
            os.kill(os.getpid(), signal.SIGKILL)


def experiment(trainer, folder, kill_at=None):
    return trainer.fit(
        (XS[:64], YS[:64]),
        batch_size=16,
        steps=45,
        validate_every=3,
        validation=(XS[64:], YS[64:]),
        metrics=["accuracy", metrics.F1(), metrics.AUROC()],
        callbacks=[
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
            callbacks.EarlyStopping(patience=3, restore_best=True),
            callbacks.SaveBest(folder / "best.safetensors"),
            callbacks.CSVLogger(folder / "log.csv"),
            callbacks.TensorBoard(folder / "board", every=1),
            Killing(kill_at),
        ],
        nonfinite="retire",
        bootstrap=True,
        checkpoint=folder / "run.safetensors",
        checkpoint_every=2,
    )


def on_mesh():
    return new_trainer(mesh=jax.make_mesh((2, 2), ("data", "model")), sharding={"*": "model"})


def points_in(folder):
    (file,) = (folder / "board").iterdir()
    events = EventAccumulator(str(file), purge_orphaned_data=False).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}


@pytest.mark.long
def test_a_killed_run_resumes_bit_for_bit_with_its_logs(tmp_path):
    whole, broken, start = tmp_path / "whole", tmp_path / "broken", on_mesh()
    killed = subprocess.run([sys.executable, __file__, broken], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    (expected, its_history), (trainer, history) = (experiment(start, f) for f in (whole, broken))

    assert history.retired == its_history.retired and history.retired[0] == 2
    assert len(history.retired) > 1 and np.min(history["lr_factor"]) < 1
    assert ptn.tree_equal(trainer, expected)
    np.testing.assert_equal([history, vars(history)], [its_history, vars(its_history)])
    assert (broken / "log.csv").read_text() == (whole / "log.csv").read_text()
    np.testing.assert_equal(points_in(broken), points_in(whole))
    best = [ptn.load(folder / "best.safetensors", start.model) for folder in (whole, broken)]
    assert ptn.tree_equal(*best)
    losses = trainer.evaluate((XS[64:], YS[64:]), batch_size=16)["loss"]
    np.testing.assert_allclose(losses[[0, 1, 3]], np.min(history["val_loss"], 0)[[0, 1, 3]], 1e-5)


@pytest.mark.parametrize("make", [new_trainer, pytest.param(on_mesh, marks=pytest.mark.long)])
def test_a_trainer_and_its_callbacks_come_back_from_cloudpickle(tmp_path, make):
    trainer, _ = make().select([0, 1]).step(XS, YS)
    stock = [callbacks.EarlyStopping("loss", restore_best=True), callbacks.TensorBoard(tmp_path)]
    expected, _ = trainer.fit((XS, YS), batch_size=96, callbacks=stock)
    copy, stock = pickle.loads(cloudpickle.dumps((trainer, stock)))
    after, _ = copy.fit((XS, YS), batch_size=96, callbacks=stock)
    assert ptn.tree_equal(after.averaged, expected.averaged)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    experiment(on_mesh(), Path(sys.argv[1]), kill_at=21)
