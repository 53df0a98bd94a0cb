"""The optax rules that need more than a gradient, or that are evaluated at other weights.

A rule is two closures, so we tell what it is made of from the classes in its state.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from pytreenet._base import warn_user
from pytreenet.core import signature_of

Arrays = dict[str, Any]

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


def states_of(kinds: type | tuple[type, ...], state: Any) -> list[Any]:
    """The outermost parts of a rule's state that have one of these classes."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def needs_gradient_per_example(state: Any) -> bool:
    return bool(states_of(optax.contrib.DifferentiallyPrivateAggregateState, state))


def searches_a_line(state: Any) -> bool:
    return bool(states_of(_LINE_SEARCHES, state))


# The extra keywords of a rule's `update`


def loss_keywords(
    tx: Any, state: Any, loss: jax.Array, loss_of: Callable[[Arrays], jax.Array]
) -> dict[str, Any]:
    """What the rule takes of the loss, and of the function from the parameters to the loss.

    Some rules refuse a keyword that they do not know, so each gets only its own.
    """

    def grad_fn(parameters: Arrays, step: int) -> Arrays:
        grads: Arrays = jax.tree.map(jnp.conj, jax.grad(loss_of)(parameters))
        return grads

    if not _takes_keywords(tx, state):
        return {}
    if states_of(optax.contrib.SAMState, state):
        return {"grad_fn": grad_fn}
    keywords: dict[str, Any] = {"value": loss}
    if states_of(optax.contrib.HutchinsonState, state):
        keywords["obj_fn"] = loss_of
    if searches_a_line(state):
        # A line search passes `value_fn` each further keyword, which is sophia's if any.
        keywords["value_fn"] = lambda parameters, obj_fn=None: loss_of(parameters)
    return keywords


def _takes_keywords(tx: Any, state: Any) -> bool:
    if isinstance(state, WithSlowWeights):
        state = state.inner
    return (
        isinstance(tx, optax.GradientTransformationExtraArgs)
        or isinstance(state, optax.MultiStepsState)
        or "value" in signature_of(tx.update).parameters
    )


# For each keyword: how optax says that it is missing, the rules that need it, and its value.
_KEYWORDS = {
    "value_fn": ("missing .*'value_fn'", "lbfgs or a line search", "value=loss, value_fn=loss_of"),
    "value": ("missing .*'value'", "polyak_sgd, momo or reduce_on_plateau", "value=loss"),
    "obj_fn": ("obj_fn must be", "sophia", "obj_fn=loss_of"),
    "grad_fn": ("grad_fn must be", "sam", "grad_fn=lambda p, _: jax.grad(loss_of)(p)"),
}


_DROPS_KEYWORDS = "lookahead and sam pass on no keyword, so use such a rule without them."


def explain_error(error: Exception, state: Any, keywords: Mapping[str, Any]) -> None:
    """A rule with this state and these keywords raised `error`. Say what to do, if we can tell."""
    if re.match(r"(lookahead|sam)\.<locals>.* unexpected keyword", str(error)):
        raise TypeError(f"The rule was given {', '.join(keywords)}. {_DROPS_KEYWORDS}") from error
    for keyword, (pattern, rules, arguments) in _KEYWORDS.items():
        if re.search(pattern, str(error)):
            fix = _DROPS_KEYWORDS
            if keyword not in keywords:
                takes = ", where loss_of takes a dict by name" if "loss_of" in arguments else ""
                fix = f"By hand, use opt.step(model, grads, {arguments}){takes}. {fix}"
            raise type(error)(f"The rule has {rules}, which needs {keyword}=. {fix}") from error
    if searches_a_line(state):
        error.add_note(
            "lbfgs and line searches cannot be inside flatten. Inside masked or partition, give "
            "that rule mask_compatible_extra_args=True."
        )


# Lookahead

_LOOKAHEAD_GOES_OUTSIDE = (
    "lookahead takes pairs of weights, which the rule around or beside it cannot. "
    "Use one lookahead, as the outermost rule: optax.lookahead(optax.chain(...), ...)."
)


class WithSlowWeights(NamedTuple):
    """The state of a rule that has `optax.lookahead`. The model holds the fast weights."""

    inner: Any
    slow: Arrays


def with_slow_weights(tx: Any) -> Any:
    """A rule with `optax.lookahead`, which takes pairs of weights, as one that takes plain ones."""

    def init(parameters: Arrays) -> WithSlowWeights:
        slow = jax.tree.map(jnp.copy, parameters)
        try:
            return WithSlowWeights(tx.init(optax.LookaheadParams(parameters, slow)), slow)
        except ValueError as error:
            if "LookaheadParams" not in str(error):
                raise
            raise ValueError(_LOOKAHEAD_GOES_OUTSIDE) from error

    def update(grads: Arrays, state: WithSlowWeights, parameters: Arrays, **extra: Any) -> Any:
        pair = optax.LookaheadParams(parameters, state.slow)
        try:
            updates, inner = tx.update(grads, state.inner, pair, **extra)
            slow = optax.apply_updates(state.slow, updates.slow)
        except (AttributeError, TypeError, ValueError) as error:
            is_outermost = isinstance(state.inner, optax.LookaheadState)
            if is_outermost and not states_of(optax.LookaheadState, state.inner.fast_state):
                raise
            raise ValueError(_LOOKAHEAD_GOES_OUTSIDE) from error
        return updates.fast, WithSlowWeights(inner, slow)

    is_plain = not isinstance(tx, optax.GradientTransformationExtraArgs)
    kind = optax.GradientTransformation if is_plain else optax.GradientTransformationExtraArgs
    return kind(init, update)


# The weights at which a rule is evaluated

_EVALUATED_ELSEWHERE = WithSlowWeights, optax.contrib.ScheduleFreeState, optax.contrib.SAMState


def is_evaluated_elsewhere(state: Any) -> bool:
    return bool(states_of(_EVALUATED_ELSEWHERE, state))


def evaluation_point(state: Any, parameters: Arrays) -> Arrays:
    """The weights that a rule with this state has found, where `parameters` are those it trains."""
    for part in states_of(_EVALUATED_ELSEWHERE, state):
        if isinstance(part, WithSlowWeights):
            parameters = part.slow
        elif isinstance(part, optax.contrib.ScheduleFreeState):
            z = _own_arrays(part.z, parameters, "schedule_free")
            trained = {name: parameters[name] for name in z}
            parameters = parameters | optax.contrib.schedule_free_eval_params(
                part._replace(z=z), trained
            )
        else:
            # Between two of its true updates, SAM leaves the weights at an adversarial point.
            is_adversarial = part.steps_since_sync > 0
            cache = {} if part.cache is None else _own_arrays(part.cache, parameters, "sam")
            true = {
                name: jnp.where(is_adversarial, cache[name], parameters[name]) for name in cache
            }
            parameters = evaluation_point(part.opt_state, parameters | true)
    return parameters


def _own_arrays(arrays: Any, parameters: Arrays, rule: str) -> Arrays:
    """A rule's copies of the parameters, without those that a mask hides from the rule."""
    if not isinstance(arrays, dict) or arrays.keys() != parameters.keys():
        warn_user(
            f"{rule} is inside a rule that rearranges the parameters, such as flatten, so the "
            f"model is evaluated at its training point. Make {rule} the outer rule."
        )
        return {}
    return {name: array for name, array in arrays.items() if hasattr(array, "shape")}
