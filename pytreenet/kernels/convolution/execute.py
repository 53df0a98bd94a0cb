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

# The two arrays that each map takes, in order, among the input x, the weight w and the output y.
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
    member_ndim = g.rank + 2  # Any axes before these count the members.
    a_shape, b_shape = a.shape[-member_ndim:], b.shape[-member_ndim:]
    w_shape = result_shape(role, a_shape, b_shape, g) if role == "weight_grad" else b_shape
    sizes = a_shape[0], w_shape[-2], w_shape[-1] // g.groups
    problem = Problem(g, *sizes, dtype, platform, settings.target, settings.precision)
    algorithm = choose(role, problem, settings.override)
    folds = algorithm.module is folded
    if folds:  # Folding leaves a problem of stride 1, which needs an algorithm of its own.
        problem = folded.problem(problem)
        algorithm = choose(role, problem, settings.override)
    run: Map = getattr(algorithm.module, role)
    if algorithm.compiled:
        run = partial(getattr(algorithm.module, role), target=settings.target)
    if folds:
        run = folded.with_stride(run, role)

    # A loop over an axis that may be sharded would leave all devices but one idle.
    mesh = jax.typeof(a).sharding.mesh
    unsharded = all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    may_loop = platform == "cpu" and unsharded and not algorithm.compiled
    scratch = algorithm.module.scratch(problem) if hasattr(algorithm.module, "scratch") else 0
    if may_loop and scratch:
        run = by_examples(run, role, algorithm.module.examples_at_once(role, problem))
    together = True
    if members and may_loop:
        # vmap turns XLA's convolution into a grouped convolution, which is slower than a loop.
        count = max(math.prod(v.shape[:-member_ndim]) for v in (a, b))
        together = algorithm is not XLA and count * problem.batch * scratch <= split.SCRATCH
    for has_axis in reversed(members):
        run = by_members(run, has_axis, together)

    if jnp.issubdtype(dtype, jnp.floating) and (platform == "cpu" or algorithm is not XLA):
        a, b = (v.astype(jnp.promote_types(dtype, jnp.float32)) for v in (a, b))
    with jax.default_matmul_precision(settings.precision), jax.named_scope(algorithm.name):
        return run(a, b, g).astype(dtype)
