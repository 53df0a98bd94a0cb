"""Forward and backward hooks, with PyTorch's signatures and order."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import describe, is_inexact, is_traced
from pytreenet.core.drafts import Draft, Mode, Scope, draft_of, shape_pass, snapshot, thaw
from pytreenet.core.errors import dotted
from pytreenet.core.layout import Hook, Node
from pytreenet.core.randomness import serving
from pytreenet.core.static import Static, find_inside
from pytreenet.core.walking import modules, select

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_measuring = contextvars.ContextVar("measuring", default=False)


def add(root: Node, when: str, hook: Any, at: Any, prepend: bool, kwargs: bool = False) -> None:
    if not callable(hook):
        raise TypeError(f"A hook must be a function, not {describe(hook)}.")
    bound = isinstance(getattr(hook, "__self__", None), Node)
    if (
        bound
        or find_inside(hook, lambda item: isinstance(item, Node) and bool(item._draft)) is not None
    ):
        raise TypeError(
            "This hook holds a module, and would keep using that module's old arrays. "
            "Pass a plain function, which gets the hooked module as its first argument."
        )
    named = {dotted(path): module for path, module in modules(root, aliases=True)}
    chosen = [root] if at is None else [named[name] for name in select(named, at)]
    new = (Hook(when, Static(hook), kwargs),)
    for draft in {draft_of(module) for module in chosen}:
        old = draft.settings.hooks
        draft.settings = draft.settings._replace(hooks=new + old if prepend else old + new)


def remove(root: Node, hook: Any) -> None:
    drafts = [draft_of(module) for _, module in modules(root)]
    present = [h for draft in drafts for h in draft.settings.hooks]
    # A model that has been through jit or pickle may hold an equal function, not the same one.
    found = [h for h in present if h.function.value is hook] or [
        h for h in present if h.function == Static(hook)
    ]
    if not found:
        raise ValueError(f"{hook!r} is not a hook of this model. Pass the function you registered.")
    for draft in drafts:
        kept = tuple(h for h in draft.settings.hooks if not any(h is gone for gone in found))
        draft.settings = draft.settings._replace(hooks=kept)


def _of(draft: Draft, when: str) -> list[Hook]:
    return [hook for hook in draft.settings.hooks if hook.when == when]


def before(draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    for hook in _of(draft, "forward_pre"):
        result = hook.function.value(draft.node, args, *[kwargs] * hook.with_kwargs)
        if result is None:
            continue
        if not hook.with_kwargs:
            args = result if isinstance(result, tuple) else (result,)
        elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            args, kwargs = result
        else:
            raise TypeError("A pre-hook with with_kwargs=True must return (args, kwargs) or None.")
    return args, kwargs


def around(draft: Draft, forward: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> Any:
    """Run `forward` and the forward hooks, between the two ends of the backward hooks."""

    def hooked(module: Any, args: Args) -> Any:
        output = forward(module)(*args, **kwargs)
        for hook in _of(draft, "forward"):
            result = hook.function.value(module, args, *[kwargs] * hook.with_kwargs, output)
            output = output if result is None else result
        return output

    pre, post = _of(draft, "backward_pre"), _of(draft, "backward")
    if not (pre or post) or shape_pass.value is not None or _measuring.get():
        return hooked(draft.node, args)

    # A backward hook sees the input's and the output's gradients at once. The output's reaches it
    # as the gradient of a carrier, which runs from the input's end to the output's.
    module, carrier = snapshot(draft.node), None
    if post:
        shapes = _arrays(_as_tuple(_output_shapes(draft, hooked, args)))
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        ends = _batched_like((module, args, kwargs), (_arrays(args), zeros))
        arrays, carrier = _input_end(tuple(post), module, *ends)
        args = _merge(args, arrays)
    output = hooked(draft.node, args)
    outputs = _as_tuple(output)
    outputs = _merge(outputs, _output_end(tuple(pre), module, _arrays(outputs), carrier))
    if not isinstance(output, tuple):
        return outputs[0]
    return output._make(outputs) if hasattr(output, "_make") else outputs


def _output_shapes(draft: Draft, hooked: Callable[[Any, Args], Any], args: Args) -> Any:
    def run() -> Any:
        with Scope(Mode.STEP) as scope:
            copy = thaw(draft.node, scope, draft.path)
            with serving(draft_of(copy), 0):
                return _arrays(_as_tuple(hooked(copy, args)))

    token = _measuring.set(True)
    try:
        return jax.eval_shape(run)
    finally:
        _measuring.reset(token)


def _batched_like(others: Any, tree: Any) -> Any:
    """`tree` unchanged, but mapped by every `vmap` that maps one of `others`.

    An unmapped value gets the sum of its gradients over the batch; a hook must see each alone.
    """
    true = jnp.array(True)
    for leaf in filter(is_traced, jax.tree.leaves(others)):
        true |= (leaf.ravel()[:1] == leaf.ravel()[:1]).all()
    return jax.tree.map(lambda leaf: jnp.where(true, leaf, leaf), tree)


def _as_tuple(output: Any) -> Args:
    return tuple(output) if isinstance(output, tuple) else (output,)


def _arrays(values: Args) -> Args:
    """`values` with None in place of whatever has no gradient."""
    return tuple(jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, values))


def _merge(values: Args, arrays: Args) -> Args:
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
def _through(hooks: tuple[Hook, ...], carried: bool, module: Any, outputs: Args, _: Any) -> Args:
    return outputs


def _through_backward(hooks: tuple[Hook, ...], carried: bool, module: Any, grads: Args) -> Any:
    grads = _run_backward(hooks, module, grads)
    return None, grads, grads if carried else None


_through.defvjp(lambda hooks, carried, module, outputs, _: (outputs, module), _through_backward)


def _output_end(hooks: tuple[Hook, ...], module: Any, outputs: Args, carrier: Any) -> Args:
    return _through(hooks, carrier is not None, module, outputs, carrier)
