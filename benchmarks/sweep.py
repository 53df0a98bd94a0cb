"""Convolutions of random shapes beside XLA's, to show that the rules of choice are general."""

import math
import random
import statistics
from collections.abc import Callable, Iterator

from benchmarks.kernels import ROLES, Conv
from benchmarks.timing import interleaved, milliseconds, print_header, print_row, seconds
from pytreenet import kernels

ALGORITHMS = ("xla", "patches", "taps", "winograd", "folded")


def shapes(seed: int) -> Iterator[Conv]:
    """Odd batches, channels and sides included; from 2 to 600 million products each."""
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        rank = rng.choice((1, 2, 2, 2, 2, 2, 2, 3))
        size = tuple(between(*{1: (32, 2000), 2: (6, 80), 3: (4, 20)}[rank]) for _ in range(rank))
        inputs, outputs, groups = between(6, 256), between(6, 256), 1
        match rng.choice(("plain",) * 5 + ("first", "depthwise", "grouped")):
            case "first":
                inputs = rng.randint(1, 4)
            case "depthwise":
                groups, outputs = inputs, inputs * rng.choice((1, 1, 2, 3))
            case "grouped":
                groups = rng.choice((2, 3, 4, 8))
                inputs, outputs = groups * between(2, 48), groups * between(2, 48)
        kernel = rng.choice((1, 2, 3, 3, 3, 3, 4, 5, 5, 7) if rank < 3 else (1, 3, 3))
        stride, dilation = rng.choice(((1, 1),) * 6 + ((2, 1),) * 3 + ((3, 1), (1, 2)))
        conv = Conv(between(1, 64), inputs, outputs, size, kernel, stride, dilation, groups)
        pixels = conv.batch * math.prod(size)
        products = pixels / stride**rank * math.prod(conv.weight)
        if 2e6 <= products <= 6e8 and pixels * max(inputs, outputs) <= 4e6:
            yield conv


def race(calls: dict[str, Callable[[], object]], rounds: int, turn: float) -> dict[str, float]:
    """`interleaved`, but a call of over half a second that is far behind is timed only once."""
    first = {key: seconds(call) for key, call in calls.items()}
    limit = max(0.5, 10 * min(first.values()))
    return first | interleaved({k: c for k, c in calls.items() if first[k] < limit}, rounds, turn)


def every_algorithm(conv: Conv, rounds: int) -> None:
    """A row for each map: the data to which each algorithm's `wins` is fitted."""
    pair = conv.pair()
    for i, role in enumerate(ROLES):
        calls = {"stock": pair.call("stock", role)}
        for name in ALGORITHMS:
            with kernels.use_conv_algorithm(name):
                if conv.algorithms()[i] == name:
                    calls[name] = pair.call("ours", role)
        times = race(calls, rounds, 0.005)
        print_row(
            conv,
            role,
            conv.algorithms()[i],
            *(milliseconds(times.get(k)) for k in ("stock", *ALGORITHMS)),
        )


def main(count: int, seed: int, rounds: int, algorithms: bool) -> None:
    convs = [conv for _, conv in zip(range(count), shapes(seed), strict=False)]
    if algorithms:
        print_header("shape", "map", "chosen", "plain JAX", *ALGORITHMS)
        for conv in convs:
            every_algorithm(conv, rounds)
        return
    print("Milliseconds for the forward pass and both gradients.")
    print_header("shape", "algorithms", "pytreenet", "plain JAX", "speed-up")
    ratios = []
    for conv in convs:
        pair = conv.pair()
        times = race({side: pair.call(side, "all") for side in ("ours", "stock")}, rounds, 0.02)
        ratios.append(times["stock"] / times["ours"])
        print_row(
            conv,
            ", ".join(conv.algorithms()),
            *map(milliseconds, times.values()),
            f"{ratios[-1]:.2f}x",
        )
    print(
        f"\nSpeed-up: least {min(ratios):.2f}x, median {statistics.median(ratios):.2f}x, greatest "
        f"{max(ratios):.0f}x. Over 10% slower: {sum(r < 1 / 1.1 for r in ratios)} of {count}."
    )
