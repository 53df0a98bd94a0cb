"""What every library gives the benchmark: a step that can be timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Runner:
    # Trains, waits for every result, and returns the losses. For inference it returns the logits.
    step: Callable[[], Any]
    # Traces, lowers and compiles the step, and returns the executable. Only JAX libraries have it.
    compile: Callable[[], Any] | None = None
