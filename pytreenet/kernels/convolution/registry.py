"""The convolution algorithms, and which of them computes a given map.

An algorithm is a module. Besides the three maps (see `algorithms`), it defines
`applies(role, problem)`, which says where it is correct, and `wins(role, problem)`, which says
where it is faster than every algorithm after it in `ALGORITHMS`.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from pytreenet.kernels.convolution.algorithms import folded, patches, taps, winograd, xla
from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.llvm.conv import depthwise, direct
from pytreenet.kernels.llvm.conv import winograd as compiled_winograd

Name = Literal["xla", "patches", "taps", "winograd", "folded"]


@dataclass(frozen=True)
class Algorithm:
    """One method on one back end. If it is `compiled`, its maps also take the target."""

    name: Name
    module: ModuleType
    compiled: bool = False

    def applies(self, role: str, problem: Problem) -> bool:
        if self.compiled and (problem.target is None or problem.dtype.itemsize > 4):
            return False
        return problem.is_ordinary and bool(self.module.applies(role, problem))


ALGORITHMS = (
    Algorithm("taps", depthwise, compiled=True),
    Algorithm("winograd", compiled_winograd, compiled=True),
    Algorithm("patches", direct, compiled=True),
    Algorithm("taps", taps),
    Algorithm("winograd", winograd),
    Algorithm("folded", folded),
    Algorithm("patches", patches),
)

# XLA's own convolution runs wherever no other algorithm wins, on any platform.
XLA = Algorithm("xla", xla)


def choose(role: str, problem: Problem, override: Name | None = None) -> Algorithm:
    """The first algorithm that applies and has the name `override`, or else the first that wins."""
    if override == XLA.name:
        return XLA
    able = [algorithm for algorithm in ALGORITHMS if algorithm.applies(role, problem)]
    for algorithm in able:
        if algorithm.name == override:
            return algorithm
    if problem.platform != "cpu":
        return XLA
    return next((algorithm for algorithm in able if algorithm.module.wins(role, problem)), XLA)
