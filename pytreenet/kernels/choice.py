"""Which algorithm computes a convolution: the rules, and the way to override them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.kernels.algorithms import folded, patches, phases, winograd
from pytreenet.kernels.geometry import Geometry

Algorithm = Literal["xla", "patches", "taps", "winograd", "folded"]

# Part of the key of every jit cache, so a function traced under one value is not reused by another.
_override = jax.make_user_context(None)

# The most terms that an algorithm may unroll; compile time grows with them.
_MOST_TERMS = 200

# The most values in the patches of one example, which are never split.
_MOST_PATCHES = 30_000_000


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

    def folded(self) -> "Problem":
        """The problem of stride 1 that `folded` makes of this one."""
        inputs = self.inputs * math.prod(self.geometry.stride)
        return replace(self, geometry=folded.geometry(self.geometry), inputs=inputs)

    def scratch(self, algorithm: Algorithm) -> int:
        """About how many values an algorithm holds for each example, beyond operands and result."""
        g = self.geometry
        if algorithm == "winograd":
            return 3 * math.prod(g.out) * (self.inputs + self.outputs) * g.groups
        if algorithm == "patches" and g.taps > 1:
            if patches.mirrors(g, self.inputs, self.outputs):
                return math.prod(g.size) * g.taps * self.outputs * g.groups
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
            choices.append(_fastest(role, p, settings) if p.platform == "cpu" else "xla")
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
    adds_up = role == ("forward" if patches.mirrors(g, p.inputs, p.outputs) else "input_grad")
    if not adds_up or len(phases.shifts(g)) <= _MOST_TERMS:
        able.add("patches")
    if _terms(role, p) <= _MOST_TERMS:
        able.add("taps")
    if max(g.stride) > 1 and max(g.dilation) == 1:
        able.add("folded")
    direct = p.dtype.itemsize > 4 or settings.precision in ("highest", "float32", "F32_F32_F32")
    plain = set(g.stride) == set(g.dilation) == {1}
    if plain and not direct and 1 < max(g.kernel) < winograd.most_points(g):
        able.add("winograd")
    return able


def _fastest(role: str, p: Problem, settings: Settings) -> Algorithm:
    """The rules for a CPU, fitted to `python -m benchmarks sweep --algorithms`."""
    able = _applicable(role, p, settings)
    if "taps" in able and _taps_wins(role, p):
        return "taps"
    if "winograd" in able and _winograd_wins(role, p):
        return "winograd"
    if "folded" in able and _folded_wins(role, p, settings):
        return "folded"
    if "patches" in able and _patches_wins(role, p):
        return "patches"
    return "xla"


def _taps_wins(role: str, p: Problem) -> bool:
    """Where a matrix product would be too thin to fill the vector registers."""
    if p.geometry.groups == 1:
        return role == "forward" and p.outputs <= 16 and p.inputs <= 3 and _terms(role, p) <= 32
    if role == "forward":
        return p.inputs == 1 or (p.inputs <= 4 and _terms(role, p) <= 40)
    return p.inputs == 1 and p.outputs <= 4


def _winograd_gain(p: Problem) -> float:
    """Direct arithmetic's multiplications over `winograd`'s, with its transforms counted in."""
    g = p.geometry
    direct = p.batch * math.prod(g.out) * g.taps
    if direct * p.inputs * p.outputs * g.groups < 1e7:  # a dozen passes do not pay on so little
        return 0
    # Transforming one value at one point costs about 20 multiplications.
    overhead = 1 + 20 / p.inputs + 20 / p.outputs
    return direct / (overhead * winograd.work(g, p.batch, winograd.tile(g, p.batch)))


def _winograd_wins(role: str, p: Problem) -> bool:
    # The others run a weight gradient at about half the speed of a forward pass.
    least = {"forward": 1.1, "input_grad": 1.3, "weight_grad": 0.9}[role]
    return _winograd_gain(p) >= least * (1.3 if p.geometry.rank == 1 else 1)


def _folded_wins(role: str, p: Problem, settings: Settings) -> bool:
    g, inner = p.geometry, p.folded()
    if g.groups > 1 or g.rank != 2 or g.taps == 1:
        return False
    if g.kernel == g.stride:  # one product, and nothing is copied twice
        return True
    overlaps = all(k >= 2 * s for k, s in zip(g.kernel, g.stride, strict=True))
    if role == "input_grad" and overlaps and p.outputs <= 16:  # XLA's own is slowest there
        return True
    if "winograd" not in _applicable(role, inner, settings):
        return False
    real = g.taps / (inner.geometry.taps * math.prod(g.stride))  # the rest of the taps are zeros
    least = {"forward": 1.5, "input_grad": 1.3, "weight_grad": 0.95}[role]
    return real * _winograd_gain(inner) >= least


def _patches_wins(role: str, p: Problem) -> bool:
    """Where the product does enough with each value to pay for copying it once for every tap."""
    g = p.geometry
    if g.taps == 1:  # along one axis, XLA's own is as fast
        return g.rank > 1 or g.groups > 1
    if p.scratch("patches") > _MOST_PATCHES:
        return False
    if g.rank == 3:  # XLA's own is several times slower here than in two dimensions
        return True
    large = g.groups == 1 and g.taps * p.inputs * p.outputs >= 200_000
    if role == "forward" and large and patches.few_windows(g, p.batch, p.outputs):
        return True
    image = g.out if role == "input_grad" else g.size
    if large and role != "weight_grad" and g.rank == 2 and 1 < max(image) < min(g.span):
        return True  # XLA's own is up to 15 times slower on an image smaller than the kernel
    strided = max(g.stride) > 1
    if strided and g.rank == 1 and g.groups == 1:
        return False
    mirrors = patches.mirrors(g, p.inputs, p.outputs)
    copied, other = (p.outputs, p.inputs) if mirrors else (p.inputs, p.outputs)
    if role == "weight_grad":
        if strided and g.groups == 1 and g.taps > 9 and 4 < copied < 24:
            return False
        return g.groups > 1 or copied == 1 or other >= 96 or (g.taps <= 9 and other >= 4 * copied)
    if (role == "forward") != mirrors:  # gather the patches, then multiply
        if not strided:
            return copied <= 4 and other >= max(16 * copied, 48)
        return g.taps <= 9 and copied >= 8 and other >= max(2 * copied, 96)
    # Multiply, then add the patches up.
    if strided:
        return g.groups > 1 or g.span == g.stride or (copied <= 4 and other >= 4 * copied)
    return other >= (4 if g.taps <= 25 else 8) * copied
