"""How fast this machine's cores can read from memory, which bounds the speed of generation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.timing import seconds
from pytreenet.kernels.backends import current_target
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.program import Program

_TASKS = 64
_MOST_STREAMS = 16
# An odd number of lines keeps the streams in different cache sets. The array takes about 1 GB.
_LINES_IN_A_STREAM = 16_411


def _read(p: Program, x: Buffer, *, streams: int, ahead: int) -> None:
    """Load one vector of each cache line, from several places at once, and do nothing else."""
    y, share = p.output((_TASKS, p.width)), x.size // _TASKS
    with p.tasks(_TASKS, cycles=x.size) as (task,):
        sums = [p.variable() for _ in range(streams)]
        with p.loop(share // streams, step=LINE) as at:
            for stream, running in enumerate(sums):
                place = x.at(task * share + stream * (share // streams) + at)
                if ahead:
                    place.prefetch(ahead * LINE, is_near=True)
                running.value += place.load()
        y.store(task * p.width, sum(running.value for running in sums))


def bandwidth_meters() -> dict[str, Callable[[], float]]:
    """Several ways to read one array. Each function measures its bytes a second."""
    target = current_target()
    if target is None:
        raise SystemExit("Measuring the bandwidth needs the compiled kernels.")
    x = jnp.ones(_TASKS * _MOST_STREAMS * _LINES_IN_A_STREAM * LINE)

    def meter(streams: int, ahead: int) -> Callable[[], float]:
        kernel = functools.partial(launch, _read, target, streams=streams, ahead=ahead)
        read = jax.jit(kernel).lower(x).compile()
        return lambda: x.nbytes / seconds(lambda: jax.block_until_ready(read(x)))

    return {
        f"{streams} streams, {ahead} lines ahead": meter(streams, ahead)
        for streams in (1, 4, 8, _MOST_STREAMS)
        for ahead in (0, 24)
    }
