"""However `fit` is stopped, the last good trainer is at hand and the file resumes bit for bit."""

import collections
import concurrent.futures
import dataclasses
import errno
import functools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.training import fitting, listeners, resume

VALUES = np.arange(1.0, 7.0)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@functools.cache
def start():
    """A step on the value x takes x from w, and its loss is w times x. All sums are exact."""
    model = nn.ModuleDict({"w": jnp.zeros(())})
    return ptn.Trainer(model, optax.sgd(1.0), objective=lambda m, x: m["w"] * x[0])


class Shuffling:
    """A seeded loader. It calls `act` in place of giving batch number `at`, and then gives it."""

    def __init__(self, at=None, act=None):
        self.random, self.given, self.at, self.act = np.random.default_rng(0), 0, at, act

    def __iter__(self):
        for value in self.random.permutation(VALUES):
            if self.given == self.at:
                self.act()
            self.given += 1
            yield np.full(1, value)


def halve(trainer, history):
    """A callback that must count once for each epoch, in the trainer and in the history."""
    history.setdefault("w", []).append(float(trainer.model["w"]))
    return trainer.replace(model=trainer.model.with_arrays({"w": trainer.model["w"] / 2}))


def fit(path, loader=None, trainer=None, **options):
    options = {"epochs": 2, "validation": [np.ones(1)], "callback": halve} | options
    return (trainer or start()).fit(loader or Shuffling(), checkpoint=path, **options)


def by_hand():
    """The loss of each step of `fit`, and the values that w has with each number of steps."""
    loader, w, losses, weights = Shuffling(), 0.0, [], [{0.0}]
    for _ in range(2):
        for (value,) in loader:
            losses.append(w * value)
            w -= value
            weights.append({w})
        w /= 2
        weights[-1].add(w)
    return losses, weights


LOSSES, WEIGHTS = by_hand()


def assert_is_good(trainer, history, steps=None):
    assert steps in (None, trainer.steps)
    assert float(trainer.model["w"]) in WEIGHTS[int(trainer.steps)]
    assert history.step_losses == LOSSES[: int(trainer.steps)]


def assert_resumes(path, steps=None):
    assert steps is None or ptn.load(path, start()).steps == steps
    trainer, history = fit(
        path, epochs=3, callback=lambda t, h: halve(t, h) if t.steps < 13 else None
    )
    assert trainer.steps == 18 and trainer.model["w"] == -15.75 - 21
    assert history.step_losses[:12] == LOSSES
    assert history["loss"][:2] == [np.mean(LOSSES[:6]), np.mean(LOSSES[6:])]
    assert history["w"] == history["val_loss"][:2] == [-21, -31.5]


def raising(error):
    def act(*args, **options):
        raise error

    return act


def sending(*numbers):
    def act(*args):
        for number in numbers:
            signal.raise_signal(number)

    return act


def before_each_save(monkeypatch, act, from_step):
    real = resume.save

    def save(path, trainer, position):
        if trainer.steps >= from_step:
            act()
        real(path, trainer, position)

    monkeypatch.setattr(resume, "save", save)


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(autouse=True)
def usual_handlers():
    """A shell's background job ignores Ctrl-C, and some tests set handlers."""
    before = handlers()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in zip(SIGNALS, before, strict=True):
        signal.signal(number, handler)


# A fault at any line


class Tracer:
    """Counts the lines of the training package that run, and calls `act` at one visit of one.

    It starts once `fit` has checked its arguments, and stops when `Trainer.fit` has its result.
    """

    FOLDER = str(Path(resume.__file__).parent)

    def __init__(self, target=None, act=None):
        self.visits, self.target, self.act = collections.Counter(), target, act
        self.has_started, self.loaded_at_fault = False, None

    def __call__(self, frame, event, argument):
        file = frame.f_code.co_filename
        if not file.startswith(self.FOLDER) or file.endswith("trainer.py"):
            return None
        self.has_started |= frame.f_code is fitting._prepared_run.__code__
        if event == "line" and self.has_started:
            line = Path(file).name, frame.f_lineno
            self.visits[line] += 1
            if (line, self.visits[line]) == self.target:
                self.loaded_at_fault = self.loader.given
                self.act()
        return self

    def run(self, path, loader):
        """What `fit` returns or raises."""
        self.loader, usual = loader, sys.gettrace()
        try:
            sys.settrace(self)
            return fit(path, loader, checkpoint_every=4)
        except BaseException as error:
            return error
        finally:
            sys.settrace(usual)


FAULTS = {
    "signal": lambda: sending(signal.SIGINT),
    "KeyboardInterrupt": lambda: raising(KeyboardInterrupt()),
    "SystemExit": lambda: raising(SystemExit(3)),
    "MemoryError": lambda: raising(MemoryError()),
}


def prepared_loader(scene, path):
    path.unlink(missing_ok=True)
    if scene == "resuming":
        fit(path, Shuffling(8, raising(KeyboardInterrupt)))
    return Shuffling(9, sending(signal.SIGINT)) if scene == "after Ctrl-C" else Shuffling()


def check_fault(scene, target, fault, path):
    before, tracer = handlers(), Tracer(target, FAULTS[fault]())
    outcome = tracer.run(path, prepared_loader(scene, path))
    assert handlers() == before
    if isinstance(outcome, BaseException):
        assert type(outcome).__name__ == fault.replace("signal", "KeyboardInterrupt")
        trainer, history = outcome.trainer, outcome.history
    else:
        trainer, history = outcome
        assert history.interrupted or tracer.loaded_at_fault is None or trainer.steps == 12
    assert_is_good(trainer, history)
    # Only the batch in hand may be lost. A resumed run has its 8 steps once it reads its loader.
    loaded = tracer.loaded_at_fault or 0
    assert trainer.steps >= (max(loaded - 1, 8) if scene == "resuming" and loaded else loaded - 1)
    assert_resumes(path, steps=trainer.steps if trainer.steps else None)


@pytest.mark.parametrize("scene", ["running", "resuming", "after Ctrl-C"])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_fault_at_any_line_loses_nothing(path, scene, seed):
    fit(path)  # Tracing for `jit` happens here, so that the later runs visit the same lines.
    counter, rng = Tracer(), random.Random(f"{scene} {seed}")
    counter.run(path, prepared_loader(scene, path))
    for line in rng.sample(sorted(counter.visits), 30 if seed else 10):
        visit = rng.choice([rng.randint(1, counter.visits[line]), counter.visits[line]])
        check_fault(scene, (line, visit), rng.choice(list(FAULTS)), path)


# Faults that follow each other


def test_more_ctrl_cs_wait_until_the_run_is_saved(path, monkeypatch):
    before_each_save(monkeypatch, sending(signal.SIGINT, signal.SIGINT), from_step=3)
    trainer, history = fit(path, Shuffling(3, sending(signal.SIGINT)))
    monkeypatch.undo()
    assert history.interrupted
    assert_is_good(trainer, history, steps=3)
    assert_resumes(path, steps=3)


def test_ctrl_c_lets_a_save_finish(path, monkeypatch):
    before_each_save(monkeypatch, sending(signal.SIGINT), from_step=6)
    assert_is_good(*fit(path), steps=6)
    monkeypatch.undo()
    assert_resumes(path, steps=6)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
def test_ctrl_c_with_a_save_that_fails_raises_with_the_trainer(path, monkeypatch, error):
    before_each_save(monkeypatch, raising(error), from_step=7)
    with pytest.raises(type(error)) as caught:
        fit(path, Shuffling(9, sending(signal.SIGINT)))
    monkeypatch.undo()
    assert caught.value.history.interrupted
    assert_is_good(caught.value.trainer, caught.value.history, steps=9)
    assert_resumes(path, steps=6)


def test_later_errors_are_notes_on_the_first(path, monkeypatch):
    before_each_save(monkeypatch, raising(OSError("disk full")), from_step=1)
    monkeypatch.setattr(listeners.Validation, "close", raising(BrokenPipeError("no terminal")))
    with pytest.raises(KeyError) as caught:
        fit(path, Shuffling(3, raising(KeyError("sample"))))
    assert_is_good(caught.value.trainer, caught.value.history, steps=3)
    notes = "\n".join(caught.value.__notes__)
    assert [notes.count(text) for text in ("after step 3", "disk full", "no terminal")] == [1, 1, 1]


def test_an_exit_says_that_the_run_was_not_saved(path, monkeypatch, capsys):
    before_each_save(monkeypatch, raising(OSError("disk full")), from_step=1)
    with pytest.raises(SystemExit):
        fit(path, Shuffling(3, sys.exit))
    assert capsys.readouterr().err.count("disk full") == 1


@pytest.mark.parametrize("event", ["on_steps", "on_epoch_end", "close"])
def test_a_progress_bar_that_fails_loses_nothing(path, monkeypatch, event):
    monkeypatch.setattr(listeners.ProgressBar, event, raising(BrokenPipeError()))
    with pytest.raises(BrokenPipeError) as caught:
        fit(path, progress=True)
    assert_is_good(caught.value.trainer, caught.value.history)
    assert caught.value.trainer.steps >= 4
    assert_resumes(path, steps=caught.value.trainer.steps)


def test_a_step_that_fails_on_the_device_keeps_the_steps_before_it():
    def check(x):
        if x[0] == 3:
            raise ValueError("a bad sample")
        return x

    def objective(model, x):
        return model["w"] * jax.pure_callback(check, jax.ShapeDtypeStruct(x.shape, x.dtype), x)[0]

    trainer = ptn.Trainer(start().model, optax.sgd(1.0), objective=objective)
    with pytest.raises(Exception, match="a bad sample") as caught:
        _ = trainer.fit(VALUES, batch_size=1, shuffle=False)
    assert caught.value.trainer.model["w"] == -3 and caught.value.history.step_losses == [0, -2]


def test_a_nan_leaves_the_file_as_it_was(path):
    with pytest.raises(ptn.NonFiniteError) as caught:
        fit(path, [np.ones(1), np.ones(1), np.full(1, np.nan)])
    assert caught.value.trainer.steps == 2 and ptn.load(path, start()).steps == 0


def test_the_trainer_of_an_error_goes_on_with_the_same_file(path):
    with pytest.raises(OSError) as caught:
        fit(path, Shuffling(9, raising(OSError)))
    assert_is_good(*fit(path, trainer=caught.value.trainer), steps=12)


# Errors that refuse attributes


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class ErrorWithProperty(Exception):
    trainer = property(lambda self: "its own")


def test_a_frozen_error_carries_the_trainer(path):
    with pytest.raises(FrozenError) as caught:
        fit(path, Shuffling(3, raising(FrozenError(7))))
    assert_is_good(caught.value.trainer, caught.value.history, steps=3)
    assert caught.value.__notes__ == ["The trainer after step 3 is this error's .trainer."]


def test_an_error_with_a_trainer_of_its_own_has_ours_on_its_cause(path):
    with pytest.raises(ErrorWithProperty, match=r"\.__cause__\.trainer") as caught:
        fit(path, Shuffling(3, raising(ErrorWithProperty())))
    assert caught.value.trainer == "its own"
    assert_is_good(caught.value.__cause__.trainer, caught.value.history, steps=3)


# The program's own handlers


def test_a_handler_that_returns_lets_the_run_go_on_and_sigterm_still_saves(path):
    seen, saved = [], []
    for number in SIGNALS:
        signal.signal(number, lambda number, frame: seen.append(number))
    before = handlers()

    class Watching(Shuffling):
        def __iter__(self):
            for batch in super().__iter__():
                saved.append(int(ptn.load(path, start()).steps))
                yield batch

    trainer, history = fit(path, Watching(3, sending(signal.SIGINT, signal.SIGTERM)))
    assert_is_good(trainer, history, steps=12)
    assert seen == [signal.SIGINT, signal.SIGTERM] and not history.interrupted
    assert saved[:6] == [0, 0, 0, 0, 3, 3] and handlers() == before


def test_a_handler_that_exits_does_so_after_the_save(path):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    with pytest.raises(SystemExit) as caught:
        fit(path, Shuffling(9, sending(signal.SIGTERM)))
    assert caught.value.code == 7
    assert_resumes(path, steps=9)


def test_a_handler_that_was_set_in_mid_run_stays_and_cannot_break_the_last_save(path, monkeypatch):
    """PyTorch's loader sets such a handler, which raises when a signal has killed a worker."""
    handler = raising(RuntimeError("a worker died"))

    def set_handler_and_stop():
        signal.signal(signal.SIGHUP, handler)
        raise KeyboardInterrupt

    before_each_save(monkeypatch, sending(signal.SIGHUP), from_step=3)
    with pytest.raises(RuntimeError, match="a worker died") as caught:
        fit(path, Shuffling(3, set_handler_and_stop))
    monkeypatch.undo()
    assert signal.getsignal(signal.SIGHUP) is handler and caught.value.trainer.steps == 3
    assert_resumes(path, steps=3)


def test_an_ignored_signal_stays_ignored(path):
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    assert_is_good(*fit(path, Shuffling(3, sending(*SIGNALS))), steps=12)


def test_fit_runs_and_saves_off_the_main_thread(path):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(fit, path, Shuffling(9, sys.exit)).exception()
    assert_is_good(error.trainer, error.history, steps=9)
    assert_resumes(path, steps=9)


# Real signals from another process. This file is the script of the process that gets them.


def wait_for_signal(word):
    print(word, flush=True)
    time.sleep(120)


def script(scene, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    real = resume.save

    def slow_save(path, trainer, position):
        if trainer.steps == 9:
            print("saving", flush=True)
            sys.stdin.readline()
        real(path, trainer, position)

    def load():
        if scene == "forking":
            worker = multiprocessing.get_context("fork").Process(target=sending(signal.SIGTERM))
            worker.start()
            worker.join()
            assert worker.exitcode == -signal.SIGTERM
        wait_for_signal("loading")

    resume.save = slow_save
    trainer, history = fit(path, Shuffling(9, load))
    print("returned", trainer.steps, history.interrupted)


@pytest.mark.long
@pytest.mark.parametrize(
    ("scene", "first", "later", "code", "steps"),
    [
        ("plain", signal.SIGINT, [signal.SIGINT, signal.SIGINT], 0, 9),
        ("forking", signal.SIGTERM, [signal.SIGINT, signal.SIGTERM], -signal.SIGTERM, 9),
        ("plain", signal.SIGHUP, [signal.SIGKILL], -signal.SIGKILL, 6),
    ],
)
def test_signals_from_outside(path, scene, first, later, code, steps):
    command = [sys.executable, __file__, scene, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "loading\n"
            os.kill(job.pid, first)
            assert job.stdout.readline() == "saving\n"
            for number in later:
                time.sleep(0.03)
                os.kill(job.pid, number)
            output, _ = job.communicate("go on\n", timeout=120)
        finally:
            job.kill()
    assert (job.returncode, output) == (code, "" if code else "returned 9 True\n")
    assert_resumes(path, steps)


if __name__ == "__main__":
    script(*sys.argv[1:])
