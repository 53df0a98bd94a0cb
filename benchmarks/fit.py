"""Measure what `Trainer.fit` costs beyond a bare jitted loop. Prints Markdown."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np

import pytreenet as ptn
from benchmarks.libraries.jitting import ADAM
from benchmarks.libraries.with_pytreenet import models_of, training_step
from benchmarks.parts import run_parts
from benchmarks.timing import interleaved, milliseconds, print_header, print_row
from benchmarks.workloads import CLASSES, WORKLOADS, Workload
from pytreenet import callbacks, metrics
from pytreenet.nn import functional as F

STEPS = 400  # one epoch


def compare(workload: Workload, log: Path, rounds: int) -> tuple[float, float]:
    """The seconds for a step of the bare loop and of `fit`. Both shuffle the same arrays."""
    batch_size, *shape = workload.shape
    generator = np.random.default_rng(0)
    xs = generator.standard_normal((STEPS * batch_size, *shape), np.float32)
    ys = generator.integers(CLASSES, size=len(xs), dtype=np.int32)
    (model,) = models_of(workload)
    step = jax.jit(training_step, donate_argnums=0)
    trainer = ptn.Trainer(model, ADAM, loss=F.cross_entropy)

    def bare() -> None:
        state = jax.tree.map(jax.numpy.copy, (model, trainer.optimizer))
        for rows in generator.permutation(len(xs)).reshape(STEPS, batch_size):
            state, _ = step(state, xs[rows], ys[rows])
        jax.block_until_ready(state)

    fit = functools.partial(
        trainer.fit,
        (xs, ys),
        batch_size=batch_size,
        metrics=[metrics.F1()],
        callbacks=[callbacks.CSVLogger(log / "log.csv"), callbacks.TensorBoard(log)],
        progress=False,
    )
    times = interleaved({"bare": bare, "fit": lambda: fit()}, rounds, 0)
    return times["bare"] / STEPS, times["fit"] / STEPS


def overhead(name: str, rounds: int) -> None:
    print_header("network", "a bare loop, ms", "`fit`, ms", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        bare, fit = compare(WORKLOADS[name], Path(folder), rounds)
    print_row(name, milliseconds(bare), milliseconds(fit), f"{fit / bare:.2f}")


if __name__ == "__main__":
    parts = {name: functools.partial(overhead, name) for name in ("mlp", "lenet")}
    run_parts("fit", __doc__, parts, rounds=7)
