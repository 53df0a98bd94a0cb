"""An optax rule and its state, as one value."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax

from pytreenet._base import describe, dotted, nearest, printable, warn_if_discarded
from pytreenet.core import Buffer, Module, Static, walk_arrays
from pytreenet.kernels import updated
from pytreenet.training import members

M = TypeVar("M", bound=Module)

_HOW_TO_INJECT = " Make the rule with optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)."


class _Held(NamedTuple):
    """Holds optax's state as one foreign pytree, so that its dicts and lists stay as they are.

    Pickles name this class and checkpoints name its field, so both keep their names.
    """

    state: Any


class Optimizer(Module):
    """Applies an optax rule to a model's trainable parameters.

    optax sees a plain dict by dotted name, so masks and labels go by name, and buffers and frozen
    parameters get no update, no weight decay and no state. For an `nn.Ensemble`, the rule runs on
    each member alone and sees a member's names.

    >>> model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": [[1.0]]})
    >>> opt = ptn.Optimizer(model, optax.sgd(0.25))
    >>> opt, model = opt.step(model, {"weight": jnp.ones((1, 1))})
    >>> model.weight.item()
    0.75
    """

    def __init__(self, model: Module, tx: optax.GradientTransformation) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"Optimizer takes the model itself, not {describe(model)}.")
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(f"tx must be an optax rule, such as optax.adam(1e-3), not {tx!r}.")
        self._per_member = members.is_ensemble(model)
        parameters = self._as_rule_sees(model, model.trainable_parameters())
        if not parameters:
            raise ValueError(
                f"{type(model).__name__} has no trainable parameter. "
                "Thaw some with model.requires_grad_(True, at=...)."
            )
        _refuse_torch_habits(parameters)
        # The rule needs `Static`, because it may close over arrays, such as a mask or a rate.
        self.tx: Any = Static(tx)
        self.names = tuple(sorted(parameters))
        self.optax: Any = Buffer(_hold(self._mapped(tx.init)(parameters)), cast=False)

    @property
    def state(self) -> Any:
        """optax's own state."""
        return self.optax.state

    def step(self, model: M, grads: Module | Mapping[str, Any], **extra: Any) -> tuple[Self, M]:
        """Give `(optimizer, model)` after one update. `extra` goes to optax's `update`.

        `grads` is what `jax.grad` gives: shaped like the model, or a dict by name. JAX's gradient
        of a complex parameter is the conjugate of the way uphill, so it is conjugated here.
        """
        if not isinstance(model, Module):
            raise TypeError(f"Expected opt.step(model, grads), got {describe(model)} as the model.")
        parameters = model.trainable_parameters()
        before = self._as_rule_sees(model, parameters)
        self._require_same_names(before)
        gradients = self._as_rule_sees(model, _checked_gradients(grads, model, parameters))
        mapped_extra = members.with_row_per_member(model, extra) if self._per_member else {}

        def update(arrays: Any, gradients: Any, state: Any, own_extra: dict[str, Any]) -> Any:
            def apply_rule(arrays: Any, state: Any) -> tuple[Any, Any]:
                updates, state = self.tx.update(gradients, state, arrays, **(extra | own_extra))
                return optax.apply_updates(arrays, updates), state

            return updated(apply_rule, arrays, state)

        after, state = self._mapped(update)(before, gradients, self.state, mapped_extra)
        names = zip(parameters, before, strict=True)
        model = model.with_arrays({in_model: after[in_rule] for in_model, in_rule in names})
        warn_if_discarded("step", "opt, model", "opt")
        return self.replace(optax=_hold(state)), model

    def with_hyperparams(self, **values: Any) -> Self:
        """Set hyperparameters that `optax.inject_hyperparams` made part of the state."""
        known: set[str] = set()
        state = _inject(self.state, values, known)
        for name in values:
            if name not in known:
                hint = nearest(name, known) if known else _HOW_TO_INJECT
                raise ValueError(f"The optimizer's state has no hyperparameter {name!r}.{hint}")
        warn_if_discarded("with_hyperparams", "opt", "opt")
        return self.replace(optax=_hold(state))

    def _as_rule_sees(self, model: Module, arrays: dict[str, Any]) -> dict[str, Any]:
        return members.by_member_names(model, arrays) if self._per_member else arrays

    def _mapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return members.over_first_axis(function) if self._per_member else function

    def _require_same_names(self, parameters: Mapping[str, Any]) -> None:
        new, gone = parameters.keys() - set(self.names), set(self.names) - parameters.keys()
        changes = []
        if new:
            changes.append(f"new: {', '.join(sorted(new))}")
        if gone:
            changes.append(f"gone: {', '.join(sorted(gone))}")
        if changes:
            raise ValueError(
                f"The trainable parameters have changed since this optimizer was made "
                f"({printable('; '.join(changes))}). Make a new one: ptn.Optimizer(model, tx)."
            )

    def __repr__(self) -> str:
        return f"Optimizer({len(self.names)} arrays)"


def _refuse_torch_habits(parameters: Mapping[str, Any]) -> None:
    """A JAX array accepts any attribute, and these two would then do nothing."""
    fixes = {"requires_grad": "requires_grad_(False, at=...)", "data": "with_arrays({name: array})"}
    for name, parameter in parameters.items():
        for attribute, fix in fixes.items():
            if attribute in getattr(parameter, "__dict__", {}):
                raise ValueError(
                    f"Setting .{attribute} on {printable(name)} does nothing. "
                    f"Use model = model.{fix}."
                )


def _hold(state: Any) -> _Held:
    """A Python number in the state must be a leaf, as it is to JAX, and not a static value."""

    def as_leaf(value: Any) -> Any:
        return jnp.asarray(value) if isinstance(value, bool | int | float) else value

    return _Held(jax.tree.map(as_leaf, state))


def _checked_gradients(grads: Any, model: Module, parameters: dict[str, Any]) -> dict[str, Any]:
    """A gradient for each of `parameters`, by name, and conjugated if it is complex."""
    if isinstance(grads, Module):
        grads = {dotted(path): value for path, _, value in walk_arrays(grads)}
    elif isinstance(grads, Mapping):
        known = {dotted(path) for path, _, _ in walk_arrays(model, aliases=True)}
        for name in grads:
            if name not in known:
                hint = nearest(name, known)
                raise ValueError(f"grads has {name!r}, which the model lacks.{hint}")
    else:
        raise TypeError(
            f"grads must be shaped like the model, or a dict by name, not {describe(grads)}. "
            "With has_aux=True, jax.grad gives (grads, aux)."
        )
    checked = {}
    for name, parameter in parameters.items():
        if name not in grads:
            raise ValueError(f"grads has no {name!r}. Differentiate every trainable parameter.")
        if jnp.shape(grads[name]) != parameter.shape:
            raise ValueError(
                f"The gradient of {printable(name)} has shape {jnp.shape(grads[name])}, and the "
                f"parameter {parameter.shape}. Average per-example gradients first."
            )
        checked[name] = jnp.conj(grads[name]) if jnp.iscomplexobj(grads[name]) else grads[name]
    return checked


def _inject(state: Any, values: Mapping[str, Any], known: set[str]) -> Any:
    """`state` with `values` set in each part that `optax.inject_hyperparams` made.

    The names of all the hyperparameters that it meets are added to `known`.
    """

    def has_hyperparams(node: Any) -> bool:
        return hasattr(node, "hyperparams") and hasattr(node, "inner_state")

    def visit(node: Any) -> Any:
        if not has_hyperparams(node):
            return node
        known.update(node.hyperparams)
        new = dict(node.hyperparams)
        for name in new.keys() & values.keys():
            if name in getattr(node, "hyperparams_states", ()):
                raise ValueError(
                    f"{name} follows a schedule, which would undo this. Make it a number."
                )
            new[name] = _shaped_like(new[name], jnp.asarray(values[name]), name)
        return node._replace(hyperparams=new, inner_state=_inject(node.inner_state, values, known))

    return jax.tree.map(visit, state, is_leaf=has_hyperparams)


def _shaped_like(old: jax.Array, value: jax.Array, name: str) -> jax.Array:
    """`value` with the shape and dtype of `old`, except that a float is never cut to an integer."""
    if value.shape not in ((), old.shape):
        raise ValueError(
            f"{name} has shape {old.shape}, not {value.shape}. To sweep it, give an "
            "nn.Ensemble one value for each member."
        )
    would_be_cut = jnp.issubdtype(value.dtype, jnp.floating) and old.dtype.kind in "biu"
    return jnp.broadcast_to(value, old.shape).astype(float if would_be_cut else old.dtype)
