"""What an `Inspection` hands out: blobs, layers, and mappings of those.

Users' pickles name these classes and their attributes.
"""

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from pytreenet._base import describe, dotted, nearest, printable
from pytreenet.core import Module, View, number_leaves, shown_arrays, walk_arrays
from pytreenet.display import Index, Table, blob_table, plot_filters, plot_maps
from pytreenet.inspection.recorder import Found
from pytreenet.inspection.rerun import rerun_layer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

V = TypeVar("V")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Blob:
    """A value, `data`, and the loss's gradient with respect to it, `diff`.

    `diff` is None if there is no loss, for integers, and for a frozen parameter.
    """

    name: str = dataclasses.field(metadata={"static": True})
    data: Any
    diff: Any

    @property
    def shape(self) -> Any:
        """The shape of `data`, or of each array in it."""
        return jax.tree.map(jax.numpy.shape, self.data)

    def plot(self, index: Index = 0, *, diff: bool = False) -> "Figure":
        """A matplotlib figure of the feature maps in the last three axes, or of their gradient.

        `index` chooses along the axes before those: the example, or `(member, example)`.
        """
        return plot_maps(self, index, diff)

    def __repr__(self) -> str:
        return repr(blob_table([self]))

    def _repr_html_(self) -> str:
        return blob_table([self])._repr_html_()


class Named(Mapping[Any, V]):
    """An ordered mapping by name, which also takes a position or a slice.

    `what` is the word for one item in messages, such as "blob" or "layer".
    """

    def __init__(self, what: str, items: dict[str, V]) -> None:
        self._what, self._items = what, items

    def __getitem__(self, key: Any) -> V:
        if isinstance(key, str):
            if key not in self._items:
                raise KeyError(f"There is no {self._what} {key!r}.{nearest(key, self._items)}")
            return self._items[key]
        if isinstance(key, slice):
            return Named(self._what, dict(list(self._items.items())[key]))  # type: ignore[return-value]
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"Index {key} is out of range for {len(self)} {self._what}s.")
        return list(self._items.values())[key]  # type: ignore[no-any-return]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def _table(self) -> Table:
        items: list[Any] = list(self.values())
        if self._what == "layer":
            rows = [
                [layer.name, type(layer.module).__name__, describe(layer.output)] for layer in items
            ]
            return Table(("name", "class", "output"), rows, words=3)
        blobs: list[Blob] = []
        for item in items:  # In `net.params`, each item is itself a mapping of blobs.
            blobs += item.values() if isinstance(item, Named) else [item]
        return blob_table(blobs, whole=True)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def _flatten_named(named: Named[V]) -> tuple[list[V], tuple[str, tuple[str, ...]]]:
    return list(named.values()), (named._what, tuple(named))


def _unflatten_named(static: tuple[str, tuple[str, ...]], values: Iterable[V]) -> Named[V]:
    what, names = static
    return Named(what, dict(zip(names, values, strict=True)))


jax.tree_util.register_pytree_node(Named, _flatten_named, _unflatten_named)


class Layer:
    """One call of a layer. `module` is the layer as it was then, and its attributes show here too.

    `inputs` and `kwargs` are the call's arguments, and `output` is its result. `params` has the
    layer's own parameters.
    """

    def __init__(self, found: Found, params: Named[Blob]) -> None:
        call = found.call
        assert call
        self._found, self.name, self.output, self.params = found, found.name, found.data, params
        self.module, self.inputs, self.kwargs = call.module, call.args, call.kwargs

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run the layer alone, with the same random draws, on its own inputs or on these.

        Inputs that you leave out stay as they were. Patches do not apply.
        """
        return rerun_layer(self._found, inputs, kwargs)

    def plot(self, index: Index = 0, *, diff: bool = False) -> "Figure":
        """A matplotlib figure of the layer's filters, or of their gradient.

        `index` chooses the member of an ensemble.
        """
        return plot_filters(self, len(self._found.vmap_shape), index, diff)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "module" not in vars(self):  # Unpickling starts with no fields.
            raise AttributeError(name)
        return getattr(self.module, name)

    def __dir__(self) -> list[str]:
        own_to_layer = set(dir(self.module)) - set(dir(Module))
        return sorted({*super().__dir__(), *own_to_layer})

    def __repr__(self) -> str:
        inputs = [
            *map(describe, self.inputs),
            *(f"{printable(name)}={describe(value)}" for name, value in self.kwargs.items()),
        ]
        lines = [
            f"{printable(self.name)}: {self.module!r}",
            f"({', '.join(inputs)}) -> {describe(self.output)}",
        ]
        if self.params:
            lines.append(repr(self.params))
        return "\n".join(lines)


def parameters_of(model: Module, grads: Mapping[str, jax.Array]) -> Named[Named[Blob]]:
    """Each module's own parameters with their gradients, under the name of the module's blob.

    `grads` has each array once, by its stored name. So we go by an array's position among the
    model's leaves, which a tied array shares with its source. A scan's arrays are cut into blocks.
    """
    leaves, numbered = jax.tree.leaves(model), number_leaves(model)
    diffs = {position: grads.get(dotted(path)) for path, _, position in walk_arrays(numbered)}
    positions = {
        dotted(path): position
        for path, role, position in walk_arrays(numbered, aliases=True)
        if not role.buffer
    }
    by_module: dict[str, dict[str, Blob]] = {}
    for array in shown_arrays(model, View.BLOBS):
        if array.stored_name in positions:
            position = positions[array.stored_name]
            data, diff = jax.tree.map(array.cut_from, (leaves[position], diffs[position]))
            blobs = by_module.setdefault(dotted(array.module.path), {})
            blobs[dotted(array.keys)] = Blob(array.name, data, diff)
    named = {module: Named("parameter", blobs) for module, blobs in by_module.items()}
    return Named("layer with parameters", named)
