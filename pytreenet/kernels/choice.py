"""Which algorithm computes a convolution: the rules, and the way to override them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.kernels.algorithms import phases, winograd
from pytreenet.kernels.geometry import Geometry

Algorithm = Literal["xla", "patches", "taps", "winograd"]

# Part of the key of every jit cache, so a function traced under one value is not reused by another.
_override = jax.make_user_context(None)  # type: ignore[no-untyped-call]

# The most terms that an algorithm may unroll; compile time grows with them.
_MOST_TERMS = 200


class ConvAlgorithms(NamedTuple):
    """The algorithm for each of a convolution's three maps."""

    forward: Algorithm
    input_grad: Algorithm
    weight_grad: Algorithm


@dataclass(frozen=True)
class Settings:
    """The context in which a convolution was traced. Its derivatives inherit it."""

    override: Algorithm | None
    precision: str | None

    @classmethod
    def current(cls) -> "Settings":
        return cls(_override.value, jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Problem:
    """All that the choice depends on. `inputs` and `outputs` count the channels of one group."""

    geometry: Geometry
    batch: int
    inputs: int
    outputs: int
    dtype: np.dtype[np.generic]
    platform: str

    def scratch(self, algorithm: Algorithm) -> int:
        """About how many values an algorithm holds for each example, beyond operands and result."""
        g = self.geometry
        if algorithm == "winograd":
            return 3 * math.prod(g.out) * (self.inputs + self.outputs) * g.groups
        if algorithm == "patches" and g.taps > 1:
            return math.prod(g.out) * g.taps * self.inputs * g.groups
        return 0


@contextlib.contextmanager
def use_conv_algorithm(name: Algorithm | None) -> Iterator[None]:
    """Compute convolutions and their gradients with one algorithm, wherever it applies.

    Where it does not (`"winograd"` with a stride, say), the automatic choice stands;
    `conv_algorithms` tells which. `None` restores the automatic choice. The setting belongs to the
    thread, and a jitted function is traced again for each value.
    """
    if name is not None and name not in get_args(Algorithm):
        raise ValueError(f"Expected one of {get_args(Algorithm)} or None, got {name!r}.")
    with _override(name):
        yield


def choose(p: Problem, settings: Settings) -> ConvAlgorithms:
    """The algorithm for each map of this convolution."""
    choices = []
    for role in ConvAlgorithms._fields:
        able = _applicable(role, p, settings)
        if settings.override in able:
            choices.append(settings.override)
        else:
            choices.append(_fastest(role, p, able) if p.platform == "cpu" else "xla")
    return ConvAlgorithms(*choices)


def _terms(role: str, p: Problem) -> int:
    """The length of the sum that `taps` unrolls."""
    if role == "input_grad":
        return len(phases.shifts(p.geometry)) * p.outputs
    return p.geometry.taps * p.inputs


def _applicable(role: str, p: Problem, settings: Settings) -> set[Algorithm]:
    g = p.geometry
    able: set[Algorithm] = {"xla"}
    sizes = (p.batch, p.inputs, p.outputs, *g.size, *g.out)
    if not all(isinstance(n, int) and n > 0 for n in sizes):  # symbolic or empty
        return able
    if not jnp.issubdtype(p.dtype, jnp.floating):
        return able
    if role != "input_grad" or len(phases.shifts(g)) <= _MOST_TERMS:
        able.add("patches")
    if _terms(role, p) <= _MOST_TERMS:
        able.add("taps")
    direct = p.dtype.itemsize > 4 or settings.precision in ("highest", "float32", "F32_F32_F32")
    plain = set(g.stride) == set(g.dilation) == {1}
    if plain and not direct and 1 < max(g.kernel) < winograd.most_points(g):
        able.add("winograd")
    return able


def _fastest(role: str, p: Problem, able: set[Algorithm]) -> Algorithm:
    """The rules for a CPU, fitted to `python -m benchmarks sweep --algorithms`."""
    g = p.geometry
    if able == {"xla"}:
        return "xla"
    if "taps" in able:
        if g.groups > 1 and p.inputs == 1:
            return "taps"
        if role == "forward" and p.inputs == 1 and g.taps <= 25:
            return "taps"
    if g.taps == 1:
        return "patches"
    if "winograd" in able and min(p.inputs, p.outputs) >= 16:
        direct = p.batch * math.prod(g.out) * g.taps
        if direct >= 2 * winograd.work(g, p.batch, winograd.tile(g, p.batch)):
            return "winograd"
    if role == "input_grad":
        return "patches" if p.inputs <= 4 and "patches" in able else "xla"
    if role == "weight_grad" or max(g.stride) > 1:
        return "patches"
    return "xla"
