"""A process that holds one workload in one library, and runs it only when it is asked to.

Libraries that share a process also share its heap, and each then changes the other's page faults.
A worker imports only its own library. Between requests it is blocked on a pipe.
"""

import contextlib
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.libraries import make_runner
from benchmarks.libraries.runner import Runner
from benchmarks.timing import median_time, seconds

TURN_SECONDS = 0.15
SLOW_STEP_SECONDS = 0.5


def wait_until_built(runner: Runner) -> None:
    """Do nothing. A worker answers its first request only when it has built its runner."""


def compile_cost(runner: Runner) -> tuple[float, int]:
    """The seconds to trace, lower and compile the step, and its temporary bytes.

    This must come before the first step. Only a new process has empty caches, because
    `jax.clear_caches` keeps the machine code of pytreenet's kernels.
    """
    import jax  # PyTorch's workers never come here, and must not import JAX

    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(lambda x: x + 1)(np.ones(2, np.float32)).block_until_ready()  # start XLA's compiler
    time = seconds(runner.compile)
    return time, runner.compile().memory_analysis().temp_size_in_bytes


def first_results(runner: Runner) -> list[np.ndarray]:
    """What the first four calls return. They also compile the step and grow the heap."""
    return [np.asarray(runner.step()) for _ in range(4)]


def take_turn(runner: Runner) -> float:
    """The median seconds of a step in one turn.

    The first step refills the caches and wakes the threads, so it is not counted. A slow step gains
    nothing from that, and is the whole turn.
    """
    first = seconds(runner.step)
    return first if first > SLOW_STEP_SECONDS else median_time(runner.step, TURN_SECONDS)


def _serve(pipe: Connection, library: str, workload: str) -> None:
    runner = make_runner(library, workload)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has closed the pipe
        while True:
            request = pipe.recv()
            pipe.send(request(runner))


class Worker:
    """The parent's end of a worker. A request is a function of the runner, such as `take_turn`."""

    def __init__(self, library: str, workload: str) -> None:
        self._name = f"{workload} in {library}"
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, library, workload))
        self._process.start()
        far_end.close()  # so that the pipe ends when the worker does

    def send(self, request: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a worker that has ended
            self._pipe.send(request)

    def receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise SystemExit(
                f"{self._name} failed with exit code {self._process.exitcode}. "
                "To go on without that library, name the others after --libraries."
            ) from None

    def ask(self, request: Any) -> Any:
        self.send(request)
        return self.receive()

    def dismiss(self) -> None:
        """Tell the worker to leave, without waiting for it."""
        self._pipe.close()

    def close(self) -> None:
        """Wait for the worker to leave, and stop it if it is still busy."""
        self.dismiss()
        self._process.join(timeout=5)
        self._process.terminate()
        self._process.join()
