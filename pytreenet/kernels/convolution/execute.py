"""Run one of a convolution's three maps with the algorithm chosen for it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from pytreenet.kernels.convolution.algorithms import folded, split
from pytreenet.kernels.convolution.algorithms.split import Map, by_examples, by_members
from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.convolution.registry import XLA, choose
from pytreenet.kernels.convolution.settings import Settings
from pytreenet.kernels.geometry import Geometry, Ints

OPERANDS = {"forward": "xw", "input_grad": "yw", "weight_grad": "xy"}

# For each leading member axis, outermost first: which of the two operands have it.
Members = tuple[tuple[bool, ...], ...]


def result_shape(role: str, a: Ints, b: Ints, g: Geometry) -> Ints:
    """The shape that a map gives for one member's operand shapes."""
    if role == "forward":
        return (a[0], *g.out, b[-1])
    if role == "input_grad":
        return (a[0], *g.size, b[-2] * g.groups)
    return (*g.kernel, a[-1] // g.groups, b[-1])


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
    """The value of a primitive, in JAX's operations or, given a target, by a compiled kernel."""
    g, dtype = geometry, a.dtype
    one_a, one_b = a.shape[-g.rank - 2 :], b.shape[-g.rank - 2 :]
    *_, inputs, outputs = result_shape(role, one_a, one_b, g) if role == "weight_grad" else one_b
    sizes = one_a[0], inputs, outputs // g.groups
    problem = Problem(g, *sizes, dtype, platform, settings.target, settings.precision)
    algorithm = choose(role, problem, settings.override)
    if folds := algorithm.module is folded:
        problem = folded.problem(problem)
        algorithm = choose(role, problem, settings.override)
    run: Map = getattr(algorithm.module, role)
    if algorithm.compiled:
        run = partial(getattr(algorithm.module, role), target=settings.target)
    if folds:
        run = folded.around(run, role)

    # A loop over an axis that may be sharded would leave all devices but one idle.
    mesh = jax.typeof(a).sharding.mesh
    unsharded = all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    loops = platform == "cpu" and unsharded and not algorithm.compiled
    scratch = algorithm.module.scratch(problem) if hasattr(algorithm.module, "scratch") else 0
    if loops and scratch:
        run = by_examples(run, role, algorithm.module.examples_at_once(role, problem))
    # vmap turns XLA's convolution into a grouped one, which on a CPU is slower than a loop.
    count = max(math.prod(v.shape[: -g.rank - 2]) for v in (a, b)) if members and loops else 1
    fits = algorithm is not XLA and count * problem.batch * scratch <= split.SCRATCH
    for has_axis in reversed(members):
        run = by_members(run, has_axis, together=fits or not loops)

    if jnp.issubdtype(dtype, jnp.floating) and (platform == "cpu" or algorithm is not XLA):
        a, b = (v.astype(jnp.promote_types(dtype, jnp.float32)) for v in (a, b))
    with jax.default_matmul_precision(settings.precision), jax.named_scope(algorithm.name):
        return run(a, b, g).astype(dtype)
