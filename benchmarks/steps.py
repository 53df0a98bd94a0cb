"""Whole steps in every library. Each runs in a new process of its own, and they take turns."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks import worker
from benchmarks.libraries import can_run
from benchmarks.timing import milliseconds, print_header, print_row, seconds
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS

# The libraries of the main table, with their headings.
HEADINGS = {
    "pytreenet": "pytreenet",
    "pytreenet-jax": "on the JAX back end",
    "flax": "Flax",
    "equinox": "Equinox",
    "torch": "PyTorch",
    "torch.compile": "`torch.compile`",
}
# The groups of peers. The main table gives the speed-up over the fastest of each group.
PEERS = {
    "the better PyTorch": ("torch", "torch.compile"),
    "the better JAX peer": ("flax", "equinox"),
}
COMPILED_BY_XLA = ("pytreenet", "pytreenet-jax", "flax", "equinox")

# Idle threads spin for some milliseconds before they sleep, and would slow the next library.
PAUSE_SECONDS = 0.02


@dataclass
class Measurement:
    """One workload's figures, by library."""

    times: dict[str, float]
    compile_times: dict[str, float]
    temporary_bytes: dict[str, int]


def product_rate() -> float:
    """The machine's floating-point operations a second in a large float32 product, in NumPy."""
    a = np.ones((1536, 1536), np.float32)
    b, out = a.copy(), a.copy()
    return 2 * len(a) ** 3 / min(seconds(lambda: np.matmul(a, b, out)) for _ in range(10))


def check_losses(name: str, results: dict[str, list[np.ndarray]]) -> None:
    """Stop unless all libraries start from the same loss and three steps move it alike."""
    curves = {key: np.array([np.mean(loss) for loss in steps]) for key, steps in results.items()}
    first, expected = next(iter(curves.items()))
    allowed = 1e-4 * expected[0] + 0.03 * np.maximum.accumulate(abs(expected - expected[0]))
    for key, curve in curves.items():
        if not np.all(abs(curve - expected) <= allowed):
            raise SystemExit(f"{name}: the losses differ. {first} has {expected}, {key} {curve}.")


def check_logits(name: str, results: dict[str, list[np.ndarray]]) -> None:
    """Stop unless all libraries give the same logits, to 1e-4 of the largest."""
    first, expected = next(iter(results.items()))
    for key, logits in results.items():
        error = np.abs(np.subtract(logits, expected)).max() / np.abs(expected).max()
        if not error <= 1e-4:
            raise SystemExit(f"{name}: the logits of {first} and {key} differ by {error:.1e}.")


def ask_together(workers: dict[str, Worker], request: Callable) -> dict:
    """Let all workers do something at the same time. This is only for what is not timed."""
    for each in workers.values():
        each.send(request)
    return {key: each.receive() for key, each in workers.items()}


def time_in_turns(workers: dict[str, Worker], rounds: int) -> dict[str, float]:
    """Each library's median over the rounds."""
    turns: dict[str, list[float]] = {key: [] for key in workers}
    for _ in range(rounds):
        for key, each in workers.items():
            time.sleep(PAUSE_SECONDS)
            turns[key].append(each.ask(worker.take_turn))
    return {key: statistics.median(times) for key, times in turns.items()}


def measure(name: str, libraries: list[str], rounds: int, times_only: bool) -> Measurement:
    with contextlib.ExitStack() as stack:
        workers = {
            key: stack.enter_context(contextlib.closing(Worker(key, name)))
            for key in libraries
            if can_run(key, name)
        }
        compile_times, temporary_bytes = {}, {}
        if not times_only:
            ask_together(workers, worker.wait_until_built)
            for key, each in workers.items():
                if key in COMPILED_BY_XLA:
                    compile_times[key], temporary_bytes[key] = each.ask(worker.compile_cost)
        results = ask_together(workers, worker.first_results)
        if len(results) > 1:
            check = check_logits if WORKLOADS[name].inference else check_losses
            check(name, results)
        times = time_in_turns(workers, rounds)
        for each in workers.values():
            each.dismiss()  # leaving takes a second, so they all leave together
    return Measurement(times, compile_times, temporary_bytes)


def ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}x" if numerator and denominator else "-"


def speed_up(times: dict[str, float], *peers: str) -> str:
    """How many times faster pytreenet is than the fastest of these peers."""
    best = min((times[key] for key in peers if key in times), default=None)
    return ratio(best, times.get("pytreenet"))


def print_dispatch(measurements: dict[str, Measurement]) -> None:
    """The cost of a call, on the dense networks."""
    dense = {name: m.times for name, m in measurements.items() if "dicts" in m.times}
    if not dense:
        return
    print_header(
        "workload",
        "plain dicts",
        "`nnx.jit`",
        "speed-up over dicts",
        "over `filter_jit`",
        "over `nnx.jit`",
    )
    for name, times in dense.items():
        ratios = (speed_up(times, key) for key in ("dicts", "equinox", "nnx.jit"))
        print_row(name, milliseconds(times["dicts"]), milliseconds(times.get("nnx.jit")), *ratios)


def print_costs(title: str, costs: dict[str, dict], libraries: list[str], unit: float) -> None:
    """One cost of each workload in each JAX library, and pytreenet's over Flax's."""
    keys = [key for key in COMPILED_BY_XLA if key in libraries]
    if not keys:
        return
    print_header(title, *(HEADINGS[key] for key in keys), "ratio to Flax")
    for name, cost in costs.items():
        cells = (f"{cost[key] / unit:.2f}" for key in keys)
        print_row(name, *cells, ratio(cost.get("pytreenet"), cost.get("flax")))


def main(names: list[str], libraries: list[str], rounds: int, times_only: bool) -> None:
    rate = product_rate()
    print(f"A large matrix product runs at {rate / 1e9:.0f} GFLOP/s. Times are in milliseconds.")
    columns = [key for key in HEADINGS if key in libraries]
    print_header(
        "workload",
        *(HEADINGS[key] for key in columns),
        *(f"speed-up over {group}" for group in PEERS),
        "share of product rate",
    )
    measurements = {}
    for name in names:
        measurements[name] = measure(name, libraries, rounds, times_only)
        times = measurements[name].times
        ours = times.get("pytreenet")
        print_row(
            name,
            *(milliseconds(times[key]) for key in columns),
            *(speed_up(times, *peers) for peers in PEERS.values()),
            f"{WORKLOADS[name].flops() / ours / rate:.0%}" if ours else "-",
        )

    print_dispatch(measurements)
    if not times_only:
        compile_times = {name: m.compile_times for name, m in measurements.items()}
        print_costs("compile time (s)", compile_times, libraries, unit=1)
        memory = {name: m.temporary_bytes for name, m in measurements.items()}
        print_costs("temporary memory (MB)", memory, libraries, unit=1e6)
