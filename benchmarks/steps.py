"""Whole training steps in every installed library."""

import importlib
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.libraries.runner import Runner
from benchmarks.timing import interleaved, milliseconds, print_header, print_row, seconds
from benchmarks.workloads import WORKLOADS, Workload

# Each module of `libraries`, and the package that it needs.
LIBRARIES = {
    "pytreenet": "pytreenet",
    "flax": "flax",
    "equinox": "equinox",
    "torch": "torch",
    "dicts": "jax",
}


def product_rate() -> float:
    """The machine's floating-point operations a second in a large float32 matrix product."""
    a, product = jnp.ones((1536, 1536)), jax.jit(jnp.matmul)
    return (
        2 * len(a) ** 3 / min(seconds(lambda: product(a, a).block_until_ready()) for _ in range(20))
    )


def check_losses(name: str, runners: dict[str, Runner]) -> None:
    """Stop unless all libraries start from the same loss and three steps move it alike."""
    curves = {
        key: np.array([np.mean(np.asarray(r.step())) for _ in range(4)])
        for key, r in runners.items()
    }
    ours = curves["pytreenet"]
    allowed = 1e-4 * ours[0] + 0.03 * np.maximum.accumulate(abs(ours - ours[0]))
    for key, curve in curves.items():
        if not np.all(abs(curve - ours) <= allowed):
            raise SystemExit(f"{name}: the losses differ. pytreenet has {ours}, {key} has {curve}.")


def compile_cost(runner: Runner) -> tuple[float, int]:
    """Seconds to trace and compile from empty caches (the better of two), and temporary bytes."""
    times = []
    for _ in range(2):
        jax.clear_caches()
        times.append(seconds(runner.compile))
    return min(times), runner.compile().memory_analysis().temp_size_in_bytes


def make_runners(workload: Workload) -> dict[str, Runner]:
    runners = {}
    for library, package in LIBRARIES.items():
        if importlib.util.find_spec(package):
            module = importlib.import_module(f"benchmarks.libraries.with_{library}")
            runners |= module.runners(workload)
    return runners


def main(names: list[str], rounds: int, times_only: bool) -> None:
    rate = product_rate()
    print(f"A large matrix product runs at {rate / 1e9:.0f} GFLOP/s. Times are in milliseconds.")
    print_header(
        "workload",
        "pytreenet",
        "Flax",
        "Equinox",
        "PyTorch",
        "speed-up over the better JAX peer",
        "over PyTorch",
        "share of product rate",
    )
    all_times, costs = {}, {}
    for name in names:
        runners = make_runners(WORKLOADS[name])
        if not times_only:
            costs[name] = {
                key: compile_cost(runners[key])
                for key in ("pytreenet", "flax", "equinox")
                if key in runners
            }
        check_losses(name, runners)
        all_times[name] = times = interleaved({k: r.step for k, r in runners.items()}, rounds, 0.15)
        ours, *peers = (times.get(key) for key in ("pytreenet", "flax", "equinox", "torch"))
        best = min(filter(None, peers[:2]), default=None)
        print_row(
            name,
            *map(milliseconds, (ours, *peers)),
            *(f"{time / ours:.2f}x" if time else "-" for time in (best, peers[2])),
            f"{WORKLOADS[name].flops() / ours / rate:.0%}",
        )

    if dispatch := {name: times for name, times in all_times.items() if "dicts" in times}:
        keys = ("dicts", "equinox", "nnx.jit")
        print_header(
            "workload",
            "plain dicts",
            "`nnx.jit`",
            "speed-up over dicts",
            "over `filter_jit`",
            "over `nnx.jit`",
        )
        for name, times in dispatch.items():
            ratios = (f"{times[k] / times['pytreenet']:.2f}x" if k in times else "-" for k in keys)
            print_row(
                name, milliseconds(times["dicts"]), milliseconds(times.get("nnx.jit")), *ratios
            )

    if times_only:
        return
    print_header(
        "workload", "compile (s)", "Flax", "Equinox", "temporary memory (MB)", "Flax", "Equinox"
    )
    for name, cost in costs.items():
        found = [cost.get(key) for key in ("pytreenet", "flax", "equinox")]
        print_row(
            name,
            *(f"{c[0]:.2f}" if c else "-" for c in found),
            *(f"{c[1] / 1e6:.2f}" if c else "-" for c in found),
        )
