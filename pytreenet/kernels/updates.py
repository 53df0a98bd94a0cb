"""Run an optimizer's arithmetic on each large weight as one compiled kernel.

XLA makes a pass over memory for each of Adam's three results. And it vectorises a loop along its
last axis, which for a convolution is a kernel's side, such as 3. Here the update is traced, the
elementwise operations behind each large weight are read off the jaxpr, and a kernel computes them.
Whatever else the rule does, such as clipping by a norm, stays with XLA and feeds the kernel.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from pytreenet.kernels.fusing import is_staging
from pytreenet.kernels.llvm.elementwise import ON_ARRAYS, Formula, elementwise
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.steps import Step, usable_target

Parameters = TypeVar("Parameters")
State = TypeVar("State")

_FEWEST_ELEMENTS = 32_768  # A smaller weight would not repay the time to compile.
_FEWEST_OF_A_MEMBER = 256  # Each member is a task, and fewer would not repay taking that.
_SLOW_OPERATIONS = {"div", "sqrt", "rsqrt"}


class _Hints(NamedTuple):
    donated: bool = True
    members: int = 1


_NO_HINTS = _Hints()
_hints = ContextVar("update_hints", default=_NO_HINTS)


@contextlib.contextmanager
def update_hints(*, donated: bool, members: int) -> Iterator[None]:
    """Tell `updated` what it cannot see of the program that is being traced, for speed alone.

    `donated` says whether the program may write over the parameters and the state. A kernel writes
    either over its inputs or beside them, and XLA makes up for the wrong choice with copies.
    `members` is the size of a `vmap` around the update, under which small weights add up.
    """
    token = _hints.set(_Hints(donated, members))
    try:
        yield
    finally:
        _hints.reset(token)


def updated(
    update: Callable[[Parameters, State], tuple[Parameters, State]],
    parameters: Parameters,
    state: State,
) -> tuple[Parameters, State]:
    """`update(parameters, state)`, which gives the next parameters and state."""
    donated, members = _hints.get()
    weights = {i: x for i, x in enumerate(jax.tree.leaves(parameters)) if _is_large(x, members)}
    target = usable_target(*weights.values()) if weights and is_staging() else None
    if target is None:
        return update(parameters, state)

    traced, shapes = jax.make_jaxpr(update, return_shape=True)(parameters, state)
    jaxpr = traced.jaxpr.replace(eqns=[each for eqn in traced.eqns for each in _inlined(eqn)])
    graph = _Graph(jaxpr, in_place=donated)
    candidates = [graph.part_behind(number) for number in weights]
    parts = [part for part in candidates if part is not None]
    # JAX drops the operations that the kernels replace, since nothing reads their results.
    wanted = [*jaxpr.outvars, *(value for part in parts for value in part.inputs)]
    unnamed = jaxpr.debug_info._replace(result_paths=None)
    extended = ClosedJaxpr(jaxpr.replace(outvars=wanted, debug_info=unnamed), traced.consts)
    values = iter(jaxpr_as_fun(extended)(*jax.tree.leaves((parameters, state))))

    results = [next(values) for _ in jaxpr.outvars]
    for part in parts:
        inputs = [next(values) for _ in part.inputs]
        found = _Update(part.formula, target)(*inputs, results=[results[i] for i in part.outputs])
        for number, value in zip(part.outputs, found, strict=True):
            results[number] = value
    after: tuple[Parameters, State] = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return after


def _inlined(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equations inside a jitted helper that ends in arithmetic, or else `eqn` itself.

    Adam's bias correction is such a helper. JAX 0.10 inlines it while tracing, and 0.12 does not.
    """
    if eqn.primitive.name != "jit" or eqn.effects or not eqn.params["inline"]:
        return [eqn]
    inner = eqn.params["jaxpr"].jaxpr
    ends_in_arithmetic = inner.eqns and _operation(inner.eqns[-1])
    if inner.constvars or not ends_in_arithmetic or [*inner.outvars] != [*inner.eqns[-1].outvars]:
        return [eqn]
    outer = dict(zip([*inner.invars, *inner.outvars], [*eqn.invars, *eqn.outvars], strict=True))

    def renamed(values: list[Any]) -> list[Any]:
        """Several calls share the helper's jaxpr, so each needs variables of its own."""
        return [x if isinstance(x, Literal) else outer.setdefault(x, Var(x.aval)) for x in values]

    return [
        each.replace(invars=renamed(each.invars), outvars=renamed(each.outvars))
        for each in inner.eqns
    ]


def _is_large(x: Any, members: int) -> bool:
    kind = jax.typeof(x)
    if kind.dtype != "float32" or not kind.sharding.mesh.empty or usable_target(x) is None:
        return False
    return bool(kind.size >= _FEWEST_OF_A_MEMBER and members * kind.size >= _FEWEST_ELEMENTS)


@dataclass(frozen=True)
class _Part:
    """A formula that takes the jaxpr's values `inputs`, and gives its outputs number `outputs`."""

    formula: Formula
    inputs: list[Var | Literal]
    outputs: list[int]


class _Graph:
    """A jaxpr whose outputs are the next values of its inputs."""

    def __init__(self, jaxpr: Any, in_place: bool) -> None:
        self._jaxpr, self._in_place = jaxpr, in_place
        self._order = {eqn.outvars[0]: i for i, eqn in enumerate(jaxpr.eqns) if _operation(eqn)}
        outputs = enumerate(jaxpr.outvars)
        self._outputs = {value: i for i, value in outputs if isinstance(value, Var)}

    def part_behind(self, output: int) -> _Part | None:
        """The elementwise operations that lead to an output, if any of them is slow in XLA.

        A formula numbers its inputs, and then its terms. For `w - g / sqrt(v)`, the inputs are v,
        g and w, and the terms are `3 = sqrt(0)`, `4 = div(1, 3)` and `5 = sub(2, 4)`. The result
        is `(5, 2)`: value 5, which may take over the memory of input 2.
        """
        eqns = self._eqns_behind(self._jaxpr.outvars[output])
        if not any(_operation(eqn) in _SLOW_OPERATIONS for eqn in eqns):
            return None
        # Values go by `id`, since a literal cannot be hashed.
        computed = {id(eqn.outvars[0]): eqn.outvars[0] for eqn in eqns}
        inputs = {id(x): x for eqn in eqns for x in eqn.invars if id(x) not in computed}
        numbers = {key: number for number, key in enumerate([*inputs, *computed])}

        terms = []
        for eqn in eqns:
            terms.append((_operation(eqn) or "", tuple(numbers[id(x)] for x in eqn.invars)))
        outputs = [self._outputs[value] for value in computed.values() if value in self._outputs]
        results = []
        for number in outputs:
            # A new value may take over the memory of the old value that it replaces.
            new = self._jaxpr.outvars[number]
            old = self._jaxpr.invars[number] if number < len(self._jaxpr.invars) else None
            is_replaced = old is not None and id(old) in inputs and old.aval.shape == new.aval.shape
            reused = numbers[id(old)] if is_replaced and self._in_place else None
            results.append((numbers[id(new)], reused))
        return _Part(Formula(tuple(terms), tuple(results)), [*inputs.values()], outputs)

    def _eqns_behind(self, result: Var | Literal) -> list[JaxprEqn]:
        """The equations that lead to `result` and that a kernel can compute, in their order."""
        found: set[int] = set()
        waiting = [result]
        while waiting:
            value = waiting.pop()
            position = self._order.get(value) if isinstance(value, Var) else None
            if position is not None and position not in found:
                found.add(position)
                waiting += self._jaxpr.eqns[position].invars
        return [self._jaxpr.eqns[position] for position in sorted(found)]


def _operation(eqn: Any) -> str | None:
    """The name of what an equation does, if it takes float32 arrays of one shape, and scalars."""
    name: str = eqn.primitive.name
    if name == "integer_pow" and eqn.params["y"] == 2:
        name = "square"
    if name not in ON_ARRAYS:
        return None
    result = eqn.outvars[0].aval
    kinds = [result, *(x.aval for x in eqn.invars)]
    fits = all(kind.dtype == "float32" and kind.shape in ((), result.shape) for kind in kinds)
    return name if fits and result.shape else None


@dataclass(frozen=True)
class _Update(Step):
    formula: Formula
    target: Target

    def plain(self, *inputs: Any) -> list[Array]:
        return [*self.formula.evaluate(inputs, ON_ARRAYS)]

    def compiled(self, *inputs: Any) -> list[Array]:
        return [*launch(elementwise, self.target, *inputs, formula=self.formula)]
