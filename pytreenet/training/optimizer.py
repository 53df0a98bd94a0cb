"""An optax rule and its state, as one value."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from pytreenet._base import (
    check_flag,
    describe,
    dotted,
    nearest,
    printable,
    warn_if_discarded,
    warn_user,
)
from pytreenet.core import (
    Buffer,
    LoadingRules,
    Module,
    Static,
    draft_of,
    editing,
    fields_of,
    members_of,
    walk_arrays,
)
from pytreenet.kernels import updated
from pytreenet.training import (
    blocks,
    loss_scale,
    master_weights,
    members,
    rule_parts,
    rules,
    trained_weights,
)
from pytreenet.training.rules import Arrays
from pytreenet.training.stored_factor import MayHaveFactor, match_factor

M = TypeVar("M", bound=Module)

_HOW_TO_INJECT = " Make the rule with optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)."
_OPTIONAL_FIELDS = ("master", "loss_scale", "marks")


class _Held(NamedTuple):
    """Holds optax's state as one foreign pytree, so that its dicts and lists stay as they are.

    Pickles name this class and checkpoints name its field, so both keep their names.
    """

    state: Any


class Optimizer(MayHaveFactor, LoadingRules, Module):
    """Applies an optax rule to a model's trainable parameters.

    optax sees a plain dict by dotted name, so masks and labels go by name, and buffers and frozen
    parameters get no update, no weight decay and no state. For an `nn.Ensemble`, the rule runs on
    each member alone and sees a member's names.

    The blocks of an `nn.Scan`, or of any other stack in the model, get the update of plain layers.
    With `whole_stacks`, the rule sees each stacked array whole, with its extra axis. The rule runs
    in float32 on copies of any 16-bit weights.

    >>> model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": [[1.0]]})
    >>> opt = ptn.Optimizer(model, optax.sgd(0.25))
    >>> opt, model = opt.step(model, {"weight": jnp.ones((1, 1))})
    >>> model.weight.item()
    0.75
    """

    def __init__(
        self, model: Module, tx: optax.GradientTransformation, *, whole_stacks: bool = False
    ) -> None:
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
        rule_parts.warn_of_assumed_layout(tx, model)
        if rule_parts.has_lookahead(tx):
            tx = rules.with_slow_weights(tx)
        masters = master_weights.copies_of(parameters)
        parameters |= masters
        view = None if check_flag(whole_stacks, "whole_stacks") else _view_of(tx, model, parameters)
        init = tx.init if view is None else view.rule(tx).init
        self.optax: Any = Buffer(_hold(self._mapped(init)(parameters)), cast=False)

        # Each further field is there only if it is needed, as in users' files and pickles.
        if view is not None:
            self._view = view
        if masters:
            self.master: Any = Buffer(_Held(jax.tree.map(jnp.copy, masters)), cast=False)
        if loss_scale.computes_in_float16(model):
            scale = loss_scale.unchosen_scale(members.shape_of(model))
            self.loss_scale: Any = Buffer(scale, cast=False)
        if rules.is_evaluated_elsewhere(self.state):
            marks = self._mapped(trained_weights.marks_of)(parameters)
            self.marks: Any = Buffer(jnp.zeros_like(marks), cast=False)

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
            raise TypeError(
                f"Expected opt.step(model, grads), got {describe(model)} as the model. "
                "The model comes first, unlike in optax."
            )
        parameters = model.trainable_parameters()
        before, masters = self._as_rule_sees(model, parameters), self._masters()
        self._require_same_names(before)
        master_weights.warn_if_missing(before, masters)
        gradients = self._gradients(grads, model, parameters, masters)
        own_extra = members.with_row_per_member(model, extra) if self._per_member else {}
        if rules.searches_a_line(self.state) and "grad" not in extra:
            own_extra["grad"] = gradients
        rule = self._rule()

        factor = self.rate_factor if has_field(self, "rate_factor") else None

        def update(
            arrays: Arrays, gradients: Arrays, state: Any, own_extra: Arrays, factor: Any
        ) -> Any:
            def apply_rule(arrays: Arrays, state: Any) -> tuple[Any, Any]:
                updates, state = rule.update(gradients, state, arrays, **(extra | own_extra))
                if factor is not None:
                    updates = jax.tree.map(lambda update: update * factor, updates)
                return optax.apply_updates(arrays, updates), state

            if masters:
                return master_weights.update_widely(apply_rule, rule.init, arrays, state)
            return updated(apply_rule, arrays, state)

        try:
            precise = master_weights.precise(before, masters)
            after, state = self._mapped(update)(precise, gradients, self.state, own_extra, factor)
        except (TypeError, ValueError) as error:
            rules.explain_error(error, self.state, extra | own_extra)
            raise
        changes: dict[str, Any] = {"optax": _hold(state)}
        if has_field(self, "marks"):
            changes["marks"] = self._mapped(trained_weights.marks_of)(after)
        if masters:
            changes["master"] = _Held({name: after[name] for name in masters})
        warn_if_discarded("step", "opt, model", "opt")
        return self.replace(**changes), _with_parameters(model, parameters, before, after)

    def evaluation_model(self, model: M) -> M:
        """The model to validate, test and ship: in eval mode, at the rule's evaluation point.

        That is the average of a schedule-free rule, the slow weights of `lookahead`, and the last
        true update of `sam`. With any other rule, this is `model.eval()`. So it is if `model`
        does not have the weights that this optimizer has just given.
        """
        if not rules.is_evaluated_elsewhere(self.state):
            return model.eval()
        parameters = model.trainable_parameters()
        trained = self._as_rule_sees(model, parameters)
        if trained.keys() != set(self.names):
            return model.eval()
        precise = master_weights.precise(trained, self._masters())

        def choose(state: Any, weights: Arrays, marks: jax.Array | None) -> Any:
            point = rules.evaluation_point(state, weights)
            is_ours = marks is None or trained_weights.are_as_marked(weights, marks)
            return jax.tree.map(functools.partial(jnp.where, is_ours), point, weights)

        marks = self.marks if has_field(self, "marks") else None  # An older pickle has none.
        found = self._mapped(choose)(self.state, precise, marks)
        return _with_parameters(model, parameters, trained, found).eval()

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

    # Files

    def optional_on_load(self) -> Iterable[str]:
        """Older files have no loss scale, float32 copies or marks, which then start afresh."""
        return [dotted(path) for path, _, _ in walk_arrays(self) if path[0] in _OPTIONAL_FIELDS]

    def rename_on_load(self, name: str) -> str | None:
        """A run in 16 bits can go on in float32, which needs neither."""
        field = name.partition(".")[0]
        return None if field in _OPTIONAL_FIELDS and not has_field(self, field) else name

    def __match_file__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """On a draft that is about to be loaded: take the form that the file's optimizer had."""
        if _of_optax(shapes):
            self._match_stacks(shapes)
        match_factor(self, shapes, is_whole=not draft_of(self).path)

    def _match_stacks(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """See whole stacks, if the file's rule saw them so.

        The state of a rule such as adafactor has other shapes then, and cannot be converted.
        """

        def fits(optimizer: Optimizer) -> bool:
            own = {dotted(path): array.shape for path, _, array in walk_arrays(optimizer)}
            return _of_optax(own) == _of_optax(shapes)

        if not has_field(self, "_view") or fits(self):
            return
        leaves = jax.tree.leaves(self.state)
        rows = leaves[0].shape[:1] if self._per_member and leaves else ()
        parameters = self._view.parameters
        zeros = {each.name: jnp.zeros((*rows, *each.whole), each.dtype) for each in parameters}
        whole = _hold(self._mapped(self.tx.init)(zeros))
        if not fits(copy.copy(self).replace(optax=whole)):
            return
        sharding = getattr(leaves[0], "sharding", None) if leaves else None
        if isinstance(sharding, NamedSharding):
            whole = jax.device_put(whole, NamedSharding(sharding.mesh, PartitionSpec()))
        self.optax = whole
        del self._view
        warn_user(
            "The file's optimizer saw each stack as one array, and goes on so: its update differs "
            "from that of plain layers. Make a new optimizer for the loaded model, or accept this "
            "with whole_stacks=True."
        )

    # What the rule sees

    def _rule(self) -> Any:
        tx = self.tx
        if isinstance(self.state, rules.WithSlowWeights):
            tx = rules.with_slow_weights(tx)
        return self._view.rule(tx) if has_field(self, "_view") else tx

    def _masters(self) -> Arrays:
        return self.master.state if has_field(self, "master") else {}

    def _gradients(self, grads: Any, model: Module, parameters: Arrays, masters: Arrays) -> Arrays:
        per_example = rules.needs_gradient_per_example(self.state)
        checked = _checked_gradients(grads, model, parameters, per_example)
        gradients = self._as_rule_sees(model, checked)
        if per_example and self._per_member:
            gradients = {name: jnp.swapaxes(grad, 0, 1) for name, grad in gradients.items()}
        return gradients | {name: jnp.asarray(gradients[name], jnp.float32) for name in masters}

    def _as_rule_sees(self, model: Module, arrays: Arrays) -> Arrays:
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


def has_field(optimizer: Optimizer, name: str) -> bool:
    """`hasattr` would spend its time on a spelling hint for the missing field."""
    return any(key == name for key, _, _ in fields_of(optimizer))


def held_trees(optimizer: Optimizer) -> list[Any]:
    """The pytrees that hold an optimizer's arrays, in the order of its leaves."""
    fields = ("optax", *_OPTIONAL_FIELDS, "rate_factor")
    return [getattr(optimizer, field) for field in fields if has_field(optimizer, field)]


def hyperparameter_names(optimizer: Optimizer) -> set[str]:
    known: set[str] = set()
    _inject(optimizer.state, {}, known)
    return known


def with_rate_factor(optimizer: Optimizer, factor: jax.Array) -> Optimizer:
    """The optimizer with each update of its rule multiplied by `factor`, from now on."""
    with editing(optimizer) as optimizer:
        optimizer.rate_factor = Buffer(factor, cast=False)
    return optimizer


def _with_parameters(model: M, parameters: Arrays, before: Arrays, after: Arrays) -> M:
    """The model with the rule's arrays `after`. `before` is `parameters` under the rule's names."""
    after = master_weights.rounded_like(after, before)
    names = zip(parameters, before, strict=True)
    return model.with_arrays({in_model: after[in_rule] for in_model, in_rule in names})


def _view_of(tx: Any, model: Module, parameters: Arrays) -> blocks.BlockView | None:
    ensemble = members_of(model)
    if ensemble is None:
        return blocks.choose_view(tx, model, parameters)
    of_member = {name: jax.ShapeDtypeStruct(p.shape[1:], p.dtype) for name, p in parameters.items()}
    return blocks.choose_view(tx, ensemble.stack, of_member)


def _of_optax(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in shapes.items() if name.startswith("optax.")}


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


def _checked_gradients(grads: Any, model: Module, parameters: Arrays, per_example: bool) -> Arrays:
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
        shape = jnp.shape(grads[name])
        if per_example and (not shape or shape[1:] != parameter.shape):
            raise ValueError(
                f"The gradient of {printable(name)} has shape {shape}, but dpsgd and "
                "differentially_private_aggregate need a first axis of examples before the "
                f"parameter's {parameter.shape}. Use jax.vmap(jax.grad(...))."
            )
        if not per_example and shape != parameter.shape:
            raise ValueError(
                f"The gradient of {printable(name)} has shape {shape}, and the parameter "
                f"{parameter.shape}. Average per-example gradients first."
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
