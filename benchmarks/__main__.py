"""Measure pytreenet beside Flax NNX, Equinox, PyTorch and XLA's own kernels. Prints Markdown."""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import steps
from benchmarks.libraries import LIBRARIES, is_installed
from benchmarks.workloads import WORKLOADS

# glibc hands large blocks back to the system after every step and takes page faults to get them
# again. With `--keep-heap` these settings stop that, for every library alike. They are read when a
# process starts.
KEEP_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "mode",
        nargs="?",
        default="steps",
        choices=("steps", "kernels", "sweep", "code_memory"),
        help="training steps (the default), single kernels, convolutions of random shapes, or the "
        "memory that the machine code for such convolutions keeps",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(WORKLOADS),
        metavar="NAME",
        help=f"steps: some of {', '.join(WORKLOADS)}",
    )
    parser.add_argument(
        "--libraries",
        nargs="+",
        choices=list(LIBRARIES),
        metavar="NAME",
        help=f"steps: some of {', '.join(LIBRARIES)}. The default is all that are installed "
        "except pytreenet-jax, which is pytreenet without its compiled kernels",
    )
    parser.add_argument("--rounds", type=int, help="timed rounds (default 5 for steps, else 7)")
    parser.add_argument(
        "--times-only", action="store_true", help="steps: skip compile time and temporary memory"
    )
    parser.add_argument("--count", type=int, help="shapes (default 60 for sweep, else 1000)")
    parser.add_argument("--seed", type=int, default=0, help="which shapes (default 0)")
    parser.add_argument(
        "--algorithms", action="store_true", help="sweep: time every algorithm for every map"
    )
    allocator = parser.add_mutually_exclusive_group()
    allocator.add_argument(
        "--keep-heap", action="store_true", help="stop glibc from giving memory back between steps"
    )
    allocator.add_argument(
        "--default-allocator", action="store_true", help="leave the allocator as it is (default)"
    )
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 5 if args.mode == "steps" else 7
    if args.count is None:
        args.count = 60 if args.mode == "sweep" else 1000
    if args.rounds < 1 or args.count < 1:
        parser.error("--rounds and --count must be at least 1")
    if args.libraries is None:
        usual = [name for name, library in LIBRARIES.items() if library.by_default]
        args.libraries = [name for name in usual if is_installed(name)]
    if missing := [name for name in args.libraries if not is_installed(name)]:
        parser.error(f'{missing[0]} is not installed. Run: pip install --editable ".[bench]"')
    return args


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    versions = [
        f"{p} {installed.get(p, 'not installed')}" for p in ("jax", "flax", "equinox", "torch")
    ]
    processor = names[0] if names else platform.machine()
    return f"{processor}, {os.cpu_count()} cores; {', '.join(versions)}"


def main() -> None:
    args = parse()
    heap_is_kept = KEEP_HEAP.items() <= os.environ.items()
    if args.keep_heap and not heap_is_kept:
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | KEEP_HEAP))
    print(f"{describe_machine()}; {'heap kept' if heap_is_kept else 'allocator left as it is'}.")

    if args.mode == "steps":
        steps.main(args.only or list(WORKLOADS), args.libraries, args.rounds, args.times_only)
        return

    # These import JAX, which the steps leave to workers.
    from benchmarks import code_memory, kernels, sweep

    if args.mode == "code_memory":
        code_memory.main(args.count, args.seed)
        return
    if heap_is_kept:
        np.ones(2**30, np.uint8)  # take the heap's page faults now, and not in someone's turn
    if args.mode == "kernels":
        kernels.main(args.rounds)
    else:
        sweep.main(args.count, args.seed, args.rounds, args.algorithms)


if __name__ == "__main__":
    main()
