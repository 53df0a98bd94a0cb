"""Timing that holds up on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_time(call: Callable[[], object], turn: float) -> float:
    """The median time in seconds of as many calls as fill `turn` seconds."""
    times = [seconds(call)]
    while sum(times) < turn:
        times.append(seconds(call))
    return statistics.median(times)


def interleaved(
    calls: Mapping[Key, Callable[[], object]], rounds: int, turn: float
) -> dict[Key, float]:
    """Each call's median time in seconds, over rounds in which each has `turn` seconds or more.

    Every turn opens with an untimed call, which lets the previous library's threads go to sleep and
    refills the caches. The first round is untimed too: the heap is still growing.
    """
    medians: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds + 1):
        for key, call in calls.items():
            call()
            medians[key].append(median_time(call, turn))
    return {key: statistics.median(times[1:]) for key, times in medians.items()}


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def milliseconds(time: float | None) -> str:
    if time is None:
        return "-"
    return f"{time * 1e3:.{0 if time >= 0.1 else 1 if time >= 0.01 else 2}f}"
