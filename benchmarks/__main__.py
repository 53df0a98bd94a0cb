"""Measure pytreenet beside Flax NNX, Equinox, PyTorch and XLA's own kernels. Prints Markdown."""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.workloads import WORKLOADS

# glibc hands large blocks back to the system after every step and takes page faults to get them
# again. These settings stop that, for every library alike. They are read when a process starts.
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
        choices=("steps", "kernels", "sweep"),
        help="training steps (the default), single kernels, or convolutions of random shapes",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(WORKLOADS),
        metavar="NAME",
        help=f"steps: some of {', '.join(WORKLOADS)}",
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds (default 7)")
    parser.add_argument(
        "--times-only", action="store_true", help="steps: skip compile time and temporary memory"
    )
    parser.add_argument("--count", type=int, default=60, help="sweep: shapes (default 60)")
    parser.add_argument("--seed", type=int, default=0, help="sweep: which shapes (default 0)")
    parser.add_argument(
        "--algorithms", action="store_true", help="sweep: time every algorithm for every map"
    )
    parser.add_argument(
        "--default-allocator", action="store_true", help="leave glibc's allocator as it is"
    )
    args = parser.parse_args()
    if args.rounds < 1 or args.count < 1:
        parser.error("--rounds and --count must be at least 1")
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
    if not args.default_allocator and not KEEP_HEAP.items() <= os.environ.items():
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | KEEP_HEAP))
    print(
        f"{describe_machine()}; {'default allocator' if args.default_allocator else 'heap kept'}."
    )

    if not args.default_allocator:
        np.ones(2**30, np.uint8)  # take the heap's page faults now, and not in someone's turn

    from benchmarks import kernels, steps, sweep

    if args.mode == "steps":
        steps.main(args.only or list(WORKLOADS), args.rounds, args.times_only)
    elif args.mode == "kernels":
        kernels.main(args.rounds)
    else:
        sweep.main(args.count, args.seed, args.rounds, args.algorithms)


if __name__ == "__main__":
    main()
