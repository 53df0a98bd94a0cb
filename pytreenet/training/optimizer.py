"""An optax rule and its state, as one value."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax

from pytreenet._base import describe, dotted, mapped_alike, nearest, warn_if_discarded
from pytreenet.core import Buffer, Module, Static, walk_arrays
from pytreenet.kernels import updated
from pytreenet.training.members import is_ensemble

M = TypeVar("M", bound=Module)


class _Held(NamedTuple):
    """Makes the state a foreign pytree as a whole, so that its dicts and lists stay as they are."""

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
        self._per_member = is_ensemble(model)
        parameters = self._of_member(model.trainable_parameters())
        if not parameters:
            raise ValueError(
                f"{type(model).__name__} has no trainable parameter. "
                "Thaw some with model.requires_grad_(True, at=...)."
            )
        _refuse_torch_habits(parameters)
        # Wrapped because a rule may close over arrays, such as a mask or a rate.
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
        own = self._of_member(parameters)
        self._require_same_names(own)
        gradients = self._of_member(_gradients(grads, model, parameters))
        # An extra array with a row for each member, such as their losses, is handed out to them.
        size = (getattr(model, "n", None),) if self._per_member else None
        rows = {k: v for k, v in extra.items() if getattr(v, "shape", ())[:1] == size}

        def update(own: Any, gradients: Any, state: Any, rows: Any) -> Any:
            def apply_rule(own: Any, state: Any) -> tuple[Any, Any]:
                updates, state = self.tx.update(gradients, state, own, **extra | rows)
                return optax.apply_updates(own, updates), state

            return updated(apply_rule, own, state)

        new, state = self._mapped(update)(own, gradients, self.state, rows)
        model = model.with_arrays(dict(zip(parameters, map(new.get, own), strict=True)))
        warn_if_discarded("step", "opt, model", "opt")
        return self.replace(optax=_hold(state)), model

    def with_hyperparams(self, **values: Any) -> Self:
        """Set hyperparameters that `optax.inject_hyperparams` made part of the state."""
        known: set[str] = set()
        state = _inject(self.state, values, known)
        for name in values.keys() - known:
            fix = " Make the rule with optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)."
            hint = nearest(name, known) if known else fix
            raise ValueError(f"The optimizer's state has no hyperparameter {name!r}.{hint}")
        warn_if_discarded("with_hyperparams", "opt", "opt")
        return self.replace(optax=_hold(state))

    def _of_member(self, arrays: dict[str, Any]) -> dict[str, Any]:
        prefix = "members." * self._per_member
        return {name.removeprefix(prefix): array for name, array in arrays.items()}

    def _mapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self._per_member:
            return function
        return lambda *args: jax.vmap(function)(*mapped_alike(*args))

    def _require_same_names(self, parameters: Mapping[str, Any]) -> None:
        new, gone = parameters.keys() - set(self.names), set(self.names) - parameters.keys()
        if new or gone:
            lists = [f"{k}: {', '.join(sorted(v))}" for k, v in (("new", new), ("gone", gone)) if v]
            raise ValueError(
                f"The trainable parameters have changed since this optimizer was made "
                f"({'; '.join(lists)}). Make a new one: ptn.Optimizer(model, tx)."
            )

    def __repr__(self) -> str:
        return f"Optimizer({len(self.names)} arrays)"


def _refuse_torch_habits(parameters: Mapping[str, Any]) -> None:
    """A JAX array accepts any attribute, and these two would then do nothing."""
    fixes = {"requires_grad": "requires_grad_(False, at=...)", "data": "with_arrays({name: array})"}
    for name, parameter in parameters.items():
        for attribute in fixes.keys() & getattr(parameter, "__dict__", {}).keys():
            raise ValueError(
                f"Setting .{attribute} on {name} does nothing. "
                f"Use model = model.{fixes[attribute]}."
            )


def _hold(state: Any) -> _Held:
    """A Python number in the state must be a leaf, as it is to JAX, and not a static value."""
    number = bool | int | float
    return _Held(jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, number) else x, state))


def _gradients(grads: Any, model: Module, parameters: dict[str, Any]) -> dict[str, Any]:
    if isinstance(grads, Module):
        grads = {dotted(path): value for path, _, value in walk_arrays(grads)}
    elif isinstance(grads, Mapping):
        known = {dotted(path) for path, _, _ in walk_arrays(model, aliases=True)}
        for name in grads.keys() - known:
            raise ValueError(f"grads has {name!r}, which the model lacks.{nearest(name, known)}")
    else:
        raise TypeError(
            f"grads must be shaped like the model, or a dict by name, not {describe(grads)}. "
            "With has_aux=True, jax.grad gives (grads, aux)."
        )
    for name, parameter in parameters.items():
        if name not in grads:
            raise ValueError(f"grads has no {name!r}. Differentiate every trainable parameter.")
        if jnp.shape(grads[name]) != parameter.shape:
            raise ValueError(
                f"The gradient of {name} has shape {jnp.shape(grads[name])}, and the parameter "
                f"{parameter.shape}. Average per-example gradients first."
            )
    return {n: jnp.conj(grads[n]) if jnp.iscomplexobj(grads[n]) else grads[n] for n in parameters}


def _inject(state: Any, values: Mapping[str, Any], known: set[str]) -> Any:
    def injected(node: Any) -> bool:
        return hasattr(node, "hyperparams") and hasattr(node, "inner_state")

    def visit(node: Any) -> Any:
        if not injected(node):
            return node
        known.update(node.hyperparams)
        new = dict(node.hyperparams)
        for name in new.keys() & values.keys():
            if name in getattr(node, "hyperparams_states", ()):
                raise ValueError(
                    f"{name} follows a schedule, which would undo this. Make it a number."
                )
            old, value = new[name], jnp.asarray(values[name])
            if value.shape not in ((), old.shape):
                raise ValueError(
                    f"{name} has shape {old.shape}, not {value.shape}. To sweep it, give an "
                    "nn.Ensemble one value for each member."
                )
            floats = jnp.issubdtype(value.dtype, jnp.floating) and old.dtype.kind in "biu"
            new[name] = jnp.broadcast_to(value, old.shape).astype(float if floats else old.dtype)
        return node._replace(hyperparams=new, inner_state=_inject(node.inner_state, values, known))

    return jax.tree.map(visit, state, is_leaf=injected)
