"""Measure the memory that a trainer takes for data on disk, at two sizes. Prints Markdown.

Each case runs in a process of its own, after a warm-up that compiles it. We sample the process's
anonymous memory, which leaves out the memmap's pages: the system takes those back when it must.
"""

import concurrent.futures
import multiprocessing
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax

import pytreenet as ptn
from benchmarks.__main__ import describe_machine
from benchmarks.timing import print_header, print_row
from pytreenet import nn
from pytreenet.nn import functional as F

SIZES = 2048, 20480  # examples, which make 128 MiB and 1,280 MiB of float64 inputs
PIXELS = 8192
FORMS = "float64 memmap", "every other column of one"
CALLS = "fit", "evaluate", "predict"


class Segmenter(nn.Linear):
    """Gives two logits for each pixel."""

    def forward(self, x: jax.Array) -> jax.Array:
        return super().forward(x)[..., None] * x[:, None, :]


def anonymous_mib() -> float:
    (kibibytes,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def peak_rise(work: Callable[[], object]) -> float:
    samples, done = [anonymous_mib()], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(anonymous_mib())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]


def measure(form: str, call: str, examples: int) -> float:
    segmenter = ptn.Trainer(Segmenter(PIXELS, 2).init(0), optax.adam(1e-3), loss=F.cross_entropy)
    summariser = ptn.Trainer(nn.Linear(PIXELS, 1).init(0), optax.adam(1e-3), loss=F.mse_loss)
    with tempfile.TemporaryDirectory() as folder:
        stride = 1 if form == FORMS[0] else 2
        shape = examples, stride * PIXELS
        xs = np.memmap(Path(folder, "xs"), np.float64, "w+", shape=shape)[:, ::stride]
        masks = np.memmap(Path(folder, "masks"), np.uint8, "w+", shape=(examples, PIXELS))

        def run(count: int) -> object:
            data = xs[:count], masks[:count]
            if call == "fit":
                return segmenter.fit(data, checkpoint=Path(folder, f"{count}.safetensors"))
            return segmenter.evaluate(data) if call == "evaluate" else summariser.predict(data[0])

        run(64)
        return peak_rise(lambda: run(examples))


def main() -> None:
    print(describe_machine())
    print_header("peak rise, MiB", *(f"{size:,} examples" for size in SIZES))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for form in FORMS:
            for call in CALLS:
                rises = [pool.submit(measure, form, call, size).result() for size in SIZES]
                print_row(f"`{call}`, {form}", *(f"{rise:.0f}" for rise in rises))


if __name__ == "__main__":
    main()
