"""`init`: build the lazy layers from shapes, then draw every missing array from its path."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pytreenet.core.arrays import is_array, is_traced, to_numpy
from pytreenet.core.drafts import Draft, draft_of, shape_pass, snapshot, thaw
from pytreenet.core.editing import configure
from pytreenet.core.errors import Path, dotted
from pytreenet.core.examples import Example
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node, Unbuilt
from pytreenet.core.ordering import ordered, plain
from pytreenet.core.randomness import as_key, derive
from pytreenet.core.walking import children, leaves, nodes, places
from pytreenet.core.writing import carry_ties

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def initialise(root: Node, key: Any, inputs: Inputs) -> None:
    key = as_key(key, "init's first argument")
    lazy = build(root, inputs)
    if not _draw(root, key) and not lazy and any(not r.buffer for _, r, _ in leaves(root)):
        warnings.warn(
            f"init found nothing to draw: this {type(root).__name__} has all its parameters, and "
            "keeps them. For new values, construct it again.",
            stacklevel=4,
        )


def build(root: Node, inputs: Inputs) -> bool:
    """Build a draft's lazy layers, and draw nothing. Tells whether there were any."""
    lazy = is_lazy(root)
    if lazy:
        _Builder(root).run(inputs)
    return lazy


def is_lazy(root: Node) -> bool:
    return bool(_unbuilt(root))


def rebuild(root: Node, examples: Mapping[Any, str]) -> None:
    """Build lazy layers from the examples, by dotted path, that a saved model was built from."""
    builder = _Builder(root)
    with builder.shape_pass():
        while ready := [draft for draft in _unbuilt(root) if dotted(draft.path) in examples]:
            for draft in ready:
                if draft.settings.unbuilt:  # a parent's build may have called it
                    inputs = Example(examples[dotted(draft.path)]).inputs()
                    _on_shapes(functools.partial(builder.build, draft), inputs)


def _draw(root: Node, key: jax.Array) -> bool:
    where, first = places(root), dict[Hashable, str]()
    for path, _, value in leaves(root):
        if not isinstance(value, Undrawn):
            continue
        name = dotted(path)
        label = first.setdefault(value.origin, name)  # copies of one module start equal
        draft, field = where[name]
        draft.entries[field].value = value.draw(derive(key, label), name)
    return bool(first)


def _unbuilt(root: Node) -> list[Draft]:
    return [draft_of(node) for _, node in nodes(root) if draft_of(node).settings.unbuilt]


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
    flat, treedef = jax.tree.flatten(jax.tree.map(_as_shape, ordered(inputs)))
    shapes = {i: leaf for i, leaf in enumerate(flat) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def run(traced: dict[int, Any]) -> None:
        function(plain(treedef.unflatten(traced.get(i, leaf) for i, leaf in enumerate(flat))))

    jax.eval_shape(run, shapes)


class _Builder:
    """Runs a throwaway copy of the model on shapes, and builds each lazy layer that it reaches.

    `build` runs on the real layer and its result is copied across, so that the state which the
    throwaway writes on the way never reaches the model.
    """

    def __init__(self, root: Node) -> None:
        self.root = root
        self.sites: dict[object, Draft] = {}
        self.examples: dict[Hashable, Inputs] = {}
        self._mark(root)

    def _mark(self, node: Node) -> None:
        for draft in _unbuilt(node):
            mark = draft.settings.unbuilt
            if mark and mark.site not in self.sites:
                mark = dataclasses.replace(mark, site=object())
                draft.settings, self.sites[mark.site] = draft.settings._replace(unbuilt=mark), draft

    @contextlib.contextmanager
    def shape_pass(self) -> Iterator[None]:
        """JAX's caches keep the context's value, so it must let go of the model afterwards."""
        held = [self]
        try:
            with shape_pass(lambda *call: held[0].reach(*call)):
                yield
        finally:
            held.clear()

    def run(self, inputs: Inputs) -> None:
        model: Any = snapshot(self.root)
        if not any(inputs) and not _accepts_nothing(model):
            raise ValueError(
                f"{_unbuilt(self.root)[0].name()} is lazy and takes its sizes from its input. "
                "Use model.init(key, example_input)."
            )
        with self.shape_pass():
            _on_shapes(lambda given: model(*given[0], **given[1]), inputs)
            while twins := [d for d in _unbuilt(self.root) if _origin(d) in self.examples]:
                for twin in twins:  # a copy that forward never calls, such as a target network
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
            shapes = jax.tree.map(_as_shape, ordered((args, kwargs)))
            self.examples.setdefault(_origin(real), shapes)
            self.build(real, (args, kwargs))
        built = draft_of(thaw(real.node, running.scope, running.path))
        carry_ties(running, built, aliases=True)
        running.entries, running.settings = built.entries, built.settings

    def build(self, draft: Draft, inputs: Inputs) -> None:
        origin, module = _origin(draft), draft.node
        held = {id(value): value for _, _, value in leaves(module)}
        older = {node for _, node in children(module)}
        args, kwargs = _accepted(module.build, inputs)
        draft.settings = draft.settings._replace(unbuilt=None, example=Example.of((args, kwargs)))
        owner, draft.scope.owner = draft.scope.owner, module
        # The constants that build makes must be real arrays. A stack's build runs its child on
        # shapes, where that would allocate the zeros that stand in for every parameter.
        stacks = hasattr(type(module), "_stack")
        with contextlib.nullcontext() if stacks else jax.ensure_compile_time_eval():
            module.build(*args, **kwargs)
            for _, node in nodes(module):
                node._settle(final=True)
        draft.scope.owner = owner
        for child in [node for _, node in children(module) if node not in older]:
            if not draft.settings.training:
                configure(child, training=False)
            if draft.settings.autocast is not None:
                configure(child, autocast=draft.settings.autocast)

        # What this build made takes its origin from the layer's, so the layer's copies agree.
        renamed: dict[Hashable, Hashable] = {}
        for name, (holder, key) in places(module).items():
            entry = holder.entries[key]
            if id(entry.value) in held:
                continue
            if is_traced(entry.value):
                raise RuntimeError(
                    f"{draft.name(name)} depends on the values of build's input, which has only "
                    "a shape. Compute it in a stateful method after init."
                )
            if isinstance(entry.value, Undrawn):
                new = renamed.setdefault(entry.value.origin, (origin, name))
                entry.value = dataclasses.replace(entry.value, origin=new)
                held[id(entry.value)] = entry.value
        for lazy in _unbuilt(module):
            if lazy.settings.unbuilt and lazy.settings.unbuilt.site is None:
                below: Path = lazy.path[len(draft.path) :]
                new = renamed.setdefault(_origin(lazy), (origin, below))
                lazy.settings = lazy.settings._replace(unbuilt=Unbuilt(new))
        self._mark(module)


def _origin(draft: Draft) -> Hashable:
    assert draft.settings.unbuilt
    return draft.settings.unbuilt.origin


def _accepts_nothing(model: Any) -> bool:
    """Whether the model is a source, such as a data layer, that is called with no input."""
    methods = (inspect.signature(model.forward), inspect.signature(model.call))
    return any(not signature.parameters for signature in methods)


def _accepted(build: Callable[..., None], inputs: Inputs) -> Inputs:
    """The inputs that `build` has arguments for: it need not repeat all of `forward`'s."""
    parameters = inspect.signature(build).parameters
    if next(iter(parameters), None) == "input_shape":
        raise TypeError(
            f"{build.__qualname__} takes input_shape, as in Keras, but it is given the input "
            "itself. Write build(self, x), and read x.shape."
        )
    kinds = [parameter.kind for parameter in parameters.values()]
    args, kwargs = inputs
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        args = args[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return args, kwargs
