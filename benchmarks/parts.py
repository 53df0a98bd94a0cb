"""The command line of a benchmark that has several parts."""

import argparse
from collections.abc import Callable, Mapping

from benchmarks.__main__ import describe_machine


def run_parts(
    name: str, description: str | None, parts: Mapping[str, Callable[[int], None]], rounds: int
) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=rounds, help=f"timed (default {rounds})")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(describe_machine())
    for part in options.only:
        parts[part](options.rounds)
