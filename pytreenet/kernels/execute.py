"""Run one of a convolution's three maps with the algorithm chosen for it."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from pytreenet.kernels.algorithms import folded, patches, taps, winograd, xla
from pytreenet.kernels.algorithms.split import Map, by_examples, by_members
from pytreenet.kernels.choice import Algorithm, Problem, Settings, choose
from pytreenet.kernels.geometry import Geometry, Ints

OPERANDS = {"forward": "xw", "input_grad": "yw", "weight_grad": "xy"}

# For each leading member axis, outermost first: which of the two operands have it.
Members = tuple[tuple[bool, ...], ...]

_ALGORITHMS = {"xla": xla, "patches": patches, "taps": taps, "winograd": winograd}

# The most values to hold in temporaries at once: about what a CPU's last cache does.
_SCRATCH = 7_000_000


def result_shape(role: str, a: Ints, b: Ints, g: Geometry) -> Ints:
    """The shape that a map gives for one member's operand shapes."""
    if role == "forward":
        return (a[0], *g.out, b[-1])
    if role == "input_grad":
        return (a[0], *g.size, b[-2] * g.groups)
    return (*g.kernel, a[-1] // g.groups, b[-1])


def _examples_at_once(role: str, name: Algorithm, p: Problem) -> int:
    most = max(1, _SCRATCH // p.scratch(name))
    # The two gradients hold their tiles at the same time, and under a wide kernel those are several
    # times the image. Half a batch at a time takes no longer.
    wide = name == "winograd" and winograd.growth(p.geometry, p.batch) > 3
    if role == "weight_grad" and wide and 4 * p.batch > most:
        return min(most, math.ceil(p.batch / 2))
    return most


def execute(
    role: str,
    platform: str,
    a: Array,
    b: Array,
    *,
    geometry: Geometry,
    settings: Settings,
    members: Members,
) -> Array:
    """The value of a primitive, in plain JAX operations."""
    g, dtype = geometry, a.dtype
    one_a, one_b = a.shape[-g.rank - 2 :], b.shape[-g.rank - 2 :]
    *_, inputs, outputs = result_shape(role, one_a, one_b, g) if role == "weight_grad" else one_b
    problem = Problem(g, one_a[0], inputs, outputs // g.groups, dtype, platform)
    name = getattr(choose(problem, settings), role)
    if folds := name == "folded":
        problem = problem.folded()
        name = getattr(choose(problem, settings), role)
    run: Map = getattr(_ALGORITHMS[name], role)
    if folds:
        run = folded.around(run, role)

    # A loop over an axis that may be sharded would leave all devices but one idle.
    mesh = jax.typeof(a).sharding.mesh
    loops = platform == "cpu" and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    scratch = problem.scratch(name)
    if loops and scratch:
        run = by_examples(run, role, _examples_at_once(role, name, problem))
    # vmap turns XLA's convolution into a grouped one, which on a CPU is slower than a loop.
    count = max(math.prod(v.shape[: -g.rank - 2]) for v in (a, b)) if members and loops else 1
    together = not loops or (name != "xla" and count * problem.batch * scratch <= _SCRATCH)
    for has_axis in reversed(members):
        run = by_members(run, has_axis, together)

    if jnp.issubdtype(dtype, jnp.floating) and (platform == "cpu" or name != "xla"):
        a, b = (v.astype(jnp.promote_types(dtype, jnp.float32)) for v in (a, b))
    with jax.default_matmul_precision(settings.precision), jax.named_scope(name):
        return run(a, b, g).astype(dtype)
