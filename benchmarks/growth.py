"""Measure how the library's own costs grow with a model and with time. Prints Markdown."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import pytreenet as ptn
from benchmarks.parts import run_parts
from benchmarks.timing import interleaved, milliseconds, print_header, print_row
from pytreenet import nn
from pytreenet.nn import functional as F

SIZES = 200, 2000


def network(layers: int) -> nn.Sequential:
    kinds = lambda: nn.Linear(8, 8), lambda: nn.BatchNorm1d(8), nn.Tanh, lambda: nn.Dropout(0.1)
    return nn.Sequential(*(kinds[index % 4]() for index in range(layers)))


def operations(layers: int, folder: str) -> dict[str, Callable[[], object]]:
    x, blank = jax.random.normal(jax.random.key(0), (4, 8)), network(layers)
    lazy = nn.Sequential(*(nn.Dense(8) for _ in range(layers)))
    model, path = blank.init(0), Path(folder, str(layers))
    ptn.save(path, model)
    return {
        "construction": lambda: network(layers),
        "`init`": lambda: blank.init(0),
        "`init`, all layers lazy": lambda: lazy.init(0, x),
        "`step`, eager": lambda: model.step(x, rng=0),
        "`step`, tracing": lambda: jax.make_jaxpr(lambda m: m.step(x, rng=0))(model),
        "`state_dict`": model.state_dict,
        "`inspect`": lambda: ptn.inspect(model, x, rng=0).blobs,
        "`inspect`, with gradients": lambda: ptn.inspect(model, x, rng=0, loss=jnp.sum).params,
        "`save`": lambda: ptn.save(path, model),
        "`load`": lambda: ptn.load(path, blank),
    }


def repeated(operation: Callable[[], object], times: int) -> Callable[[], None]:
    def run() -> None:
        for _ in range(times):
            jax.block_until_ready(operation())

    return run


def size(rounds: int) -> None:
    """The small model runs ten times for each run of the large one, and we take the mean.

    Python collects its whole heap once in so many allocations. A single small run would usually
    miss that cost, which a large run always pays.
    """
    repeats = {layers: max(SIZES) // layers for layers in SIZES}
    print_header("ms", *(f"{layers:,} layers" for layers in SIZES), "ratio")
    with tempfile.TemporaryDirectory() as folder:
        both = {layers: operations(layers, folder) for layers in SIZES}
        for name in both[SIZES[0]]:
            calls = {n: repeated(each[name], repeats[n]) for n, each in both.items()}
            few, many = (time / repeats[n] for n, time in interleaved(calls, rounds, 0).items())
            print_row(name, milliseconds(few), milliseconds(many), f"{many / few:.1f}")


class Idle(ptn.Module):
    """Returns its input, and never touches its children."""

    def __init__(self, children: int) -> None:
        for index in range(children):
            setattr(self, f"child{index}", nn.Linear(8, 8))

    def forward(self, x: jax.Array) -> jax.Array:
        return x


def unused(rounds: int) -> None:
    x = jnp.ones(8)
    alone, crowded = Idle(0), Idle(1000).init(0)
    print_header("microseconds", "alone", "beside 1,000 unused children", "ratio")
    for name, method in (("an eager call", Idle.__call__), ("an eager `step`", Idle.step)):
        calls = {each: lambda model=each, run=method: run(model, x) for each in (alone, crowded)}
        few, many = interleaved(calls, rounds, 0.1).values()
        print_row(name, f"{few * 1e6:.0f}", f"{many * 1e6:.0f}", f"{many / few:.1f}")


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def memory(rounds: int) -> None:
    x = jnp.ones((4, 8)).cumsum(0)
    trainers = [ptn.Trainer(network(8).init(0), optax.adam(1e-3), loss=F.mse_loss)]
    call = jax.jit(lambda model: model.step(x, rng=0)[1])

    def step(index: int) -> None:
        trainers[0], _ = jax.block_until_ready(trainers[0].step(x, x))

    def discard(index: int) -> None:
        model = nn.Sequential(network(4), nn.Linear(8, 8192)).init(index)  # 288 KiB each
        jax.block_until_ready((call(model), model.eval()(x)))

    print_header("resident MiB, and live arrays", "after 10%", "after 50%", "at the end")
    for name, work, count in ("10,000 steps", step, 10_000), ("1,000 models", discard, 1_000):
        cells = []
        for index in range(1, count + 1):
            work(index)
            if index in (count // 10, count // 2, count):
                cells.append(f"{resident_mib():.1f}, {len(jax.live_arrays())}")
        print_row(name, *cells)


def imports(rounds: int) -> None:
    """In new processes that have imported jax and optax, with bytecode cached as pip leaves it."""
    print_header("after jax and optax", "ms")
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for line in ("import pytreenet", "from pytreenet import nn", "from pytreenet import *"):
            code = f"import time, jax, optax; t = time.time(); {line}; print(time.time() - t)"
            command = [sys.executable, "-c", code]
            times = [subprocess.check_output(command, env=settings) for _ in range(rounds + 1)]
            print_row(f"`{line}`", milliseconds(statistics.median(map(float, times[1:]))))


if __name__ == "__main__":
    parts = {"size": size, "unused": unused, "memory": memory, "imports": imports}
    run_parts("growth", __doc__, parts, rounds=3)
