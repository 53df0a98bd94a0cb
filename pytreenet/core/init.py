"""`init`: build the lazy layers from shapes, then draw every missing array from its path."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pytreenet._base import KeyPath, check_key, dotted, is_array, is_traced, to_numpy, warn_user
from pytreenet.core.assignment import carry_ties
from pytreenet.core.axes import declared_axes, for_weight
from pytreenet.core.drafts import Draft, draft_of, shape_pass, snapshot, thaw
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Example, Node, Unbuilt
from pytreenet.core.mutators import configure
from pytreenet.core.partition import with_ordered_dicts, with_plain_dicts
from pytreenet.core.rng import derive_key
from pytreenet.core.signatures import signature_of
from pytreenet.core.traversal import array_places, own_children, walk_arrays, walk_nodes

# The positional and the keyword arguments of a call.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def initialise(root: Node, key: Any, inputs: Inputs) -> None:
    """`Module.init`, on a draft."""
    key = check_key(key, "init's first argument")
    has_built = build_lazy_layers(root, inputs)
    has_drawn = _draw_arrays(root, key)
    if has_built or has_drawn:
        return
    if any(not role.buffer for _, role, _ in walk_arrays(root)):
        warn_user(
            f"init found nothing to draw: this {type(root).__name__} has all its parameters, and "
            "keeps them. For new values, construct it again."
        )


def build_lazy_layers(root: Node, inputs: Inputs) -> bool:
    """Build a draft's lazy layers, and draw nothing. Returns whether there were any."""
    if not has_lazy_layers(root):
        return False
    _Builder(root).run(inputs)
    return True


def has_lazy_layers(root: Node) -> bool:
    return bool(_unbuilt(root))


def build_from_examples(root: Node, examples: Mapping[Any, str]) -> None:
    """Build lazy layers from the examples, by dotted path, that a saved model was built from."""
    builder = _Builder(root)
    with builder.shape_pass():
        while ready := [draft for draft in _unbuilt(root) if dotted(draft.path) in examples]:
            for draft in ready:
                if draft.settings.unbuilt:  # A parent's `build` may have built it meanwhile.
                    inputs = Example(examples[dotted(draft.path)]).inputs()
                    _on_shapes(functools.partial(builder.build, draft), inputs)


def _draw_arrays(root: Node, key: jax.Array) -> bool:
    """Draw each undrawn array with a key from its name. Returns whether there were any."""
    places = array_places(root)
    first_copies: dict[Hashable, tuple[str, tuple[int, int] | None]] = {}
    for path, _, value in walk_arrays(root):
        if isinstance(value, Undrawn):
            name = dotted(path)
            draft, field = places[name]
            entry = draft.entries[field]
            ndim = entry.slot.rank.axes  # This leaves out the axes of any stack.
            # Copies of one array all use the first copy's name and axes, and so start equal.
            own = name, declared_axes(draft.node, field, ndim)
            label, axes = first_copies.setdefault(value.origin, own)
            if axes is not None:
                init = for_weight(value.init, axes, value.ndim - ndim)
                value = dataclasses.replace(value, init=init)
            entry.value = value._draw(derive_key(key, label), name)
    return bool(first_copies)


def _unbuilt(root: Node) -> list[Draft]:
    return [draft_of(node) for _, node in walk_nodes(root) if draft_of(node).settings.unbuilt]


def _as_shape(value: Any) -> Any:
    if not is_array(value) or isinstance(value, jax.ShapeDtypeStruct):
        return value
    if isinstance(value, jax.Array):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    array = value if isinstance(value, np.ndarray) else to_numpy(value, "The example input")
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))


def _on_shapes(function: Callable[[Inputs], object], inputs: Inputs) -> None:
    """Trace `function`, with the arrays among its inputs as tracers and the rest as they are."""
    treedef: Any
    flat, treedef = jax.tree.flatten(jax.tree.map(_as_shape, with_ordered_dicts(inputs)))
    shapes = {i: leaf for i, leaf in enumerate(flat) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def run(traced: dict[int, Any]) -> None:
        function(
            with_plain_dicts(treedef.unflatten(traced.get(i, leaf) for i, leaf in enumerate(flat)))
        )

    jax.eval_shape(run, shapes)


class _Builder:
    """Runs a throwaway copy of the model on shapes, and builds each lazy layer that it reaches.

    Take `Sequential(Dense(8), BatchNorm1d(8), Dense(2))`. We mark each `Dense` with a `site`, and
    call a copy of the model under `jax.eval_shape`. When the call reaches a marked layer, `reach`
    finds the real layer by its site, runs `build` on that, and copies the result into the running
    copy, which goes on. The statistics that the copy's norm writes never reach the real model.
    """

    def __init__(self, root: Node) -> None:
        self.root = root
        self.sites: dict[object, Draft] = {}  # the real lazy layers
        self.examples: dict[Hashable, Inputs] = {}  # the first inputs seen for each origin
        self._mark(root)

    def _mark(self, node: Node) -> None:
        for draft in _unbuilt(node):
            mark = draft.settings.unbuilt
            if mark and mark.site not in self.sites:
                mark = dataclasses.replace(mark, site=object())
                draft.settings = draft.settings._replace(unbuilt=mark)
                self.sites[mark.site] = draft

    @contextlib.contextmanager
    def shape_pass(self) -> Iterator[None]:
        """Within the block, a call of a lazy layer goes to `reach`."""
        held = [self]  # JAX's caches keep the lambda, so it must let go of the model afterwards.
        try:
            with shape_pass(lambda *call: held[0].reach(*call)):
                yield
        finally:
            held.clear()

    def run(self, inputs: Inputs) -> None:
        model: Any = snapshot(self.root)
        args, kwargs = inputs
        if not args and not kwargs and not _accepts_nothing(model):
            raise ValueError(
                f"{_unbuilt(self.root)[0].name()} is lazy and takes its sizes from its input. "
                "Use model.init(key, example_input)."
            )
        with self.shape_pass():
            _on_shapes(lambda given: model(*given[0], **given[1]), inputs)
            while twins := [d for d in _unbuilt(self.root) if _origin(d) in self.examples]:
                for twin in twins:  # `forward` never calls these copies, such as a target network.
                    example = self.examples[_origin(twin)]
                    _on_shapes(functools.partial(self.build, twin), example)
        if left := [draft.name() for draft in _unbuilt(self.root)]:
            raise RuntimeError(
                f"{', '.join(left)} stayed unbuilt, because forward never called it on the example "
                "inputs. Call init on that layer before you put it in the model."
            )

    def reach(self, running: Draft, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert running.settings.unbuilt
        real = self.sites.get(running.settings.unbuilt.site)
        if real is None:
            raise RuntimeError(
                f"{running.name()} is lazy but is not a field of the model, so init cannot keep "
                "its parameters. Create it in __init__ or build."
            )
        if real.settings.unbuilt:
            shapes = jax.tree.map(_as_shape, with_ordered_dicts((args, kwargs)))
            self.examples.setdefault(_origin(real), shapes)
            self.build(real, (args, kwargs))
        built = draft_of(thaw(real.node, running.scope, running.path))
        carry_ties(running, built, aliases=True)
        running.opened, running.source, running.settings = built.entries, None, built.settings

    def build(self, draft: Draft, inputs: Inputs) -> None:
        """Run the `build` method of one layer of the real model."""
        origin, module = _origin(draft), draft.node
        old_arrays = {id(value): value for _, _, value in walk_arrays(module)}
        old_children = {node for _, node in own_children(module)}
        args, kwargs = _accepted(module.build, inputs)
        draft.settings = draft.settings._replace(unbuilt=None, example=Example.of((args, kwargs)))
        owner, draft.scope.owner = draft.scope.owner, module
        # The constants that `build` makes must be real arrays, not tracers. But a stack's `build`
        # runs its child on shapes, where that would allocate zeros for every parameter.
        holds_stack = type(module).__stacked_child__ is not None
        with contextlib.nullcontext() if holds_stack else jax.ensure_compile_time_eval():
            module.build(*args, **kwargs)
            for _, node in walk_nodes(module):
                node._settle(final=True)
        draft.scope.owner = owner
        for child in [node for _, node in own_children(module) if node not in old_children]:
            if not draft.settings.training:
                configure(child, training=False)
            if draft.settings.autocast is not None:
                configure(child, autocast=draft.settings.autocast)
        _adopt_new_parts(draft, origin, old_arrays)
        self._mark(module)


def _adopt_new_parts(draft: Draft, origin: Hashable, old_arrays: dict[int, Any]) -> None:
    """Derive the origins of what `build` has made from the layer's own `origin`.

    Two copies of a lazy layer each run `build`. Their new arrays then get equal origins, so that
    `init` starts them equal, as it does for copies of any other layer.
    """
    new_origins: dict[Hashable, Hashable] = {}
    seen = dict(old_arrays)  # This holds each array, so that no other array can take its id.
    for name, (holder, key) in array_places(draft.node).items():
        entry = holder.entries[key]
        if id(entry.value) in seen:
            continue
        if is_traced(entry.value):
            raise RuntimeError(
                f"{draft.name(name)} depends on the values of build's input, which has only "
                "a shape. Compute it in a stateful method after init."
            )
        if isinstance(entry.value, Undrawn):
            new = new_origins.setdefault(entry.value.origin, (origin, name))
            entry.value = dataclasses.replace(entry.value, origin=new)
            seen[id(entry.value)] = entry.value
    for lazy in _unbuilt(draft.node):
        if lazy.settings.unbuilt and lazy.settings.unbuilt.site is None:
            inner_path: KeyPath = lazy.path[len(draft.path) :]
            new = new_origins.setdefault(_origin(lazy), (origin, inner_path))
            lazy.settings = lazy.settings._replace(unbuilt=Unbuilt(new))


def _origin(draft: Draft) -> Hashable:
    assert draft.settings.unbuilt
    return draft.settings.unbuilt.origin


def _accepts_nothing(model: Any) -> bool:
    """Whether the model is a source, such as a data layer, that is called with no input."""
    methods = (signature_of(model.forward), signature_of(model.call))
    return any(not signature.parameters for signature in methods)


def _accepted(build: Callable[..., None], inputs: Inputs) -> Inputs:
    """The inputs that `build` has arguments for: it need not repeat all of `forward`'s."""
    parameters = signature_of(build).parameters
    if next(iter(parameters), None) == "input_shape":
        raise TypeError(
            f"{build.__qualname__} takes input_shape, as in Keras, but it is given the input "
            "itself. Write build(self, x), and read x.shape."
        )
    kinds = [parameter.kind for parameter in parameters.values()]
    args, kwargs = inputs
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        positional = [kind for kind in kinds if kind < inspect.Parameter.VAR_POSITIONAL]
        args = args[: len(positional)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return args, kwargs
