"""What the loop promises to its listeners."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.training import loop, resume
from pytreenet.training.batch_axis import BatchAxis
from pytreenet.training.data import as_source
from pytreenet.training.length import Length

# Each step takes 1 from w, so the loss of step n is 1 - n.
TRAINER = ptn.Trainer(
    nn.ModuleDict({"w": jnp.zeros(())}), optax.sgd(1.0), objective=lambda m, x: m["w"] * x[0]
)


class Log(loop.Listener):
    def __init__(self, pause_after=None):
        self.events, self.losses, self.pause_after = [], [], pause_after

    def on_start(self, run):
        self.events.append("start")

    def wants_pause(self, run):
        return run.steps_accepted + run.steps_queued == self.pause_after

    def on_steps(self, run, reports):
        self.losses += [float(report.values["loss"]) for report in reports]

    def on_pause(self, run):
        self.events.append(f"pause at step {run.trainer.steps}")

    def measure_epoch(self, run):
        return {"steps": len(self.losses)}

    def on_epoch_end(self, run, values):
        self.events.append(f"end of epoch {run.position.epoch}: {run.history['steps']}")

    def between_epochs(self, run):
        self.events.append(f"before epoch {run.position.epoch}")

    def on_interrupt(self, run):
        self.events.append("interrupt")

    def close(self):
        self.events.append("close")


def train(batches, listeners, epochs=1):
    source = as_source(batches, None, "data", BatchAxis())
    trainer, position = resume.start(TRAINER, source, None, False, None, Length(epochs))
    job = loop.Job(source, Length(epochs), (), listeners)
    return loop.Run(job, trainer, position, ptn.Trainer._compiled_functions).train()


def test_events_come_in_order_and_only_the_listener_that_asked_gets_a_pause():
    asking, other = Log(pause_after=2), Log()
    train([np.ones(1)] * 5, [asking, other], epochs=2)
    assert asking.events == [
        "start",
        "pause at step 2",
        "end of epoch 0: [5]",
        "before epoch 1",
        "end of epoch 1: [5, 10]",
        "before epoch 2",
        "close",
    ]
    assert other.events == [event for event in asking.events if "pause" not in event]
    assert asking.losses == other.losses == [-step for step in range(10)]


def test_the_steps_before_a_ctrl_c_are_announced():
    def batches():
        yield from [np.ones(1)] * 6
        raise KeyboardInterrupt

    log = Log()
    train(batches(), [log])
    assert log.events == ["start", "interrupt", "close"] and len(log.losses) == 6


def test_the_steps_before_a_nan_are_announced_and_no_later_one():
    log = Log()
    with pytest.raises(ptn.NonFiniteError):
        train([np.full(1, value) for value in (1, 1, np.nan, 1, 1)], [log])
    assert log.events == ["start", "close"] and log.losses == [0, -1]
