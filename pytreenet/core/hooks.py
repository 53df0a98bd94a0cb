"""Forward and backward hooks, with PyTorch's signatures and order."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, dotted, is_inexact, is_traced
from pytreenet._fingerprints import find_inside
from pytreenet.core.drafts import Draft, Mode, Scope, draft_of, is_building, snapshot, thaw
from pytreenet.core.layout import Hook, Node
from pytreenet.core.reading import settings_of
from pytreenet.core.rng import using_rng
from pytreenet.core.static import Static
from pytreenet.core.traversal import match_names, walk_modules

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# True while `_output_shapes` runs a layer, so that the layers inside it skip their backward hooks.
_finding_shapes = contextvars.ContextVar("finding_shapes", default=False)


def add_hook(
    root: Node, when: str, hook: Any, at: Any, prepend: bool, with_kwargs: bool = False
) -> None:
    if not callable(hook):
        raise TypeError(f"A hook must be a function, not {describe(hook)}.")
    is_method = isinstance(getattr(hook, "__self__", None), Node)
    captured_draft = find_inside(hook, lambda item: isinstance(item, Node) and bool(item._draft))
    if is_method or captured_draft is not None:
        raise TypeError(
            "This hook holds a module, and would keep using that module's old arrays. "
            "Pass a plain function, which gets the hooked module as its first argument."
        )
    named = {dotted(path): module for path, module in walk_modules(root, aliases=True)}
    chosen = [root] if at is None else [named[name] for name in match_names(named, at)]
    new = (Hook(when, Static(hook), with_kwargs),)
    for draft in {draft_of(module) for module in chosen}:
        old = draft.settings.hooks
        draft.settings = draft.settings._replace(hooks=new + old if prepend else old + new)


def remove_hook(root: Node, hook: Any) -> None:
    drafts = [draft_of(module) for _, module in walk_modules(root)]
    present = [each for draft in drafts for each in draft.settings.hooks]
    found = [each for each in present if each.function.value is hook]
    if not found:  # After jit or pickle, a model may hold an equal function and not the same one.
        found = [each for each in present if each.function == Static(hook)]
    if not found:
        raise ValueError(f"{hook!r} is not a hook of this model. Pass the function you registered.")
    for draft in drafts:
        kept = tuple(h for h in draft.settings.hooks if not any(h is gone for gone in found))
        draft.settings = draft.settings._replace(hooks=kept)


def has_hooks(module: Node) -> bool:
    """Whether a hook is registered on this module itself, so that its call is more than `forward`.

    >>> extend.has_hooks(nn.ReLU().register_forward_hook(lambda layer, args, y: 2 * y))
    True
    """
    return bool(settings_of(module).hooks)


def _hooks_of(draft: Draft, when: str) -> list[Hook]:
    return [hook for hook in draft.settings.hooks if hook.when == when]


def _inputs_for(hook: Hook, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    return (args, kwargs) if hook.with_kwargs else (args,)


def run_pre_hooks(draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The layer's inputs, as its forward pre-hooks leave them."""
    for hook in _hooks_of(draft, "forward_pre"):
        result = hook.function.value(draft.node, *_inputs_for(hook, args, kwargs))
        if result is None:
            continue
        if not hook.with_kwargs:
            args = result if isinstance(result, tuple) else (result,)
        elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            args, kwargs = result
        else:
            raise TypeError("A pre-hook with with_kwargs=True must return (args, kwargs) or None.")
    return args, kwargs


def run_with_hooks(draft: Draft, forward: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> Any:
    """Run `forward(module)(*args, **kwargs)` and the forward hooks, and attach the backward hooks.

    The backward hooks are the gradient rules of two identity functions, one on each side:

        inputs -> _input_end -> layer -> _output_end -> output
                       '----- carrier ------'

    A full backward hook runs at the input's end, and needs the output's gradient as well. So a
    carrier of zeros goes from one end to the other, and `_output_end` makes the output's gradient
    the carrier's.
    """

    def hooked(module: Any, args: Args) -> Any:
        output = forward(module)(*args, **kwargs)
        for hook in _hooks_of(draft, "forward"):
            result = hook.function.value(module, *_inputs_for(hook, args, kwargs), output)
            output = output if result is None else result
        return output

    pre, post = _hooks_of(draft, "backward_pre"), _hooks_of(draft, "backward")
    if not (pre or post) or is_building() or _finding_shapes.get():
        return hooked(draft.node, args)

    module, carrier = snapshot(draft.node), None
    if post:
        shapes = _differentiable(_as_tuple(_output_shapes(draft, hooked, args)))
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        ends = _batched_like((module, args, kwargs), (_differentiable(args), zeros))
        arrays, carrier = _input_end(tuple(post), module, *ends)
        args = _merge(args, arrays)
    output = hooked(draft.node, args)
    outputs = _as_tuple(output)
    arrays = _output_end(tuple(pre), carrier is not None, module, _differentiable(outputs), carrier)
    outputs = _merge(outputs, arrays)
    if not isinstance(output, tuple):
        return outputs[0]
    return output._make(outputs) if hasattr(output, "_make") else outputs


def _output_shapes(draft: Draft, hooked: Callable[[Any, Args], Any], args: Args) -> Any:
    def run() -> Any:
        with Scope(Mode.STEP) as scope:
            copy = thaw(draft.node, scope, draft.path)
            with using_rng(draft_of(copy), 0):
                return _differentiable(_as_tuple(hooked(copy, args)))

    token = _finding_shapes.set(True)
    try:
        return jax.eval_shape(run)
    finally:
        _finding_shapes.reset(token)


def _batched_like(others: Any, tree: Any) -> Any:
    """`tree` unchanged, but mapped by every `vmap` that maps one of `others`.

    An unmapped value gets the sum of its gradients over the batch; a hook must see each alone.
    """
    true = jnp.array(True)  # This stays True, and only comes to depend on each traced leaf.
    for leaf in filter(is_traced, jax.tree.leaves(others)):
        true |= (leaf.ravel()[:1] == leaf.ravel()[:1]).all()
    return jax.tree.map(lambda leaf: jnp.where(true, leaf, leaf), tree)


def _as_tuple(output: Any) -> Args:
    return tuple(output) if isinstance(output, tuple) else (output,)


def _differentiable(values: Args) -> Args:
    """`values` with None in place of whatever has no gradient."""
    return tuple(jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, values))


def _merge(values: Args, arrays: Args) -> Args:
    """The reverse of `_differentiable`: `arrays`, with each None filled in from `values`."""
    return tuple(jax.tree.map(lambda old, new: old if new is None else new, values, arrays))


def _run_backward(hooks: tuple[Hook, ...], module: Any, gradients: Args, *rest: Args) -> Args:
    for hook in hooks:
        result = hook.function.value(module, gradients, *rest)
        if result is None:
            continue
        result = tuple(result) if isinstance(result, tuple | list) else result
        if describe(result) != describe(gradients):
            raise ValueError(
                f"A backward hook of {type(module).__name__} returned {describe(result)}. "
                f"Return a tuple like the one it got, {describe(gradients)}, or None."
            )
        gradients = result
    return gradients


# The module is an argument so that the hook also runs when only parameters are differentiated.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _input_end(hooks: tuple[Hook, ...], module: Any, inputs: Args, carrier: Args) -> Any:
    return inputs, carrier


_input_end.defvjp(
    lambda hooks, module, inputs, carrier: ((inputs, carrier), module),
    lambda hooks, module, grads: (None, _run_backward(hooks, module, *grads), None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _output_end(hooks: tuple[Hook, ...], carried: bool, module: Any, outputs: Args, _: Any) -> Args:
    return outputs


def _output_backward(hooks: tuple[Hook, ...], carried: bool, module: Any, grads: Args) -> Any:
    grads = _run_backward(hooks, module, grads)
    return None, grads, grads if carried else None


_output_end.defvjp(lambda hooks, carried, module, outputs, _: (outputs, module), _output_backward)
