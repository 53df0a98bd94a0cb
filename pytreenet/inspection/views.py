"""What a net hands out: blobs, layers, and mappings of them."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from pytreenet._base import describe, dotted, nearest
from pytreenet.core import Module, View, number_leaves, shown_arrays, walk_arrays
from pytreenet.display import Index, Table, blob_table, plot_filters, plot_maps
from pytreenet.inspection import rerun
from pytreenet.inspection.recorder import Found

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
    """An ordered mapping by name, which also takes a position."""

    def __init__(self, what: str, items: dict[str, V]) -> None:
        self._what, self._items = what, items

    def __getitem__(self, key: Any) -> V:
        if isinstance(key, str):
            if key not in self._items:
                raise KeyError(f"There is no {self._what} {key!r}.{nearest(key, self._items)}")
            return self._items[key]
        if isinstance(key, slice):
            return Named(self._what, dict([*self._items.items()][key]))  # type: ignore[return-value]
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"Index {key} is out of range for {len(self)} {self._what}s.")
        return [*self._items.values()][key]  # type: ignore[no-any-return]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def _ipython_key_completions_(self) -> list[str]:
        return [*self]

    def _table(self) -> Table:
        items: list[Any] = [*self.values()]
        if self._what == "layer":
            rows = [[it.name, type(it.module).__name__, describe(it.output)] for it in items]
            return Table(("name", "class", "output"), rows, words=3)
        flat = [b for item in items for b in (item.values() if isinstance(item, Named) else [item])]
        return blob_table(flat, whole=True)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


jax.tree_util.register_pytree_node(
    Named,
    lambda self: ([*self.values()], (self._what, tuple(self))),
    lambda names, values: Named(names[0], dict(zip(names[1], values, strict=True))),
)


class Layer:
    """One call of a layer. `module` is the layer as it was then, and its attributes show here too.

    `inputs` and `kwargs` are what it was called with, `output` what it gave, and `params` its own
    parameters.
    """

    def __init__(self, found: Found, params: Named[Blob]) -> None:
        assert found.call
        self._found, self.name, self.output, self.params = found, found.name, found.data, params
        self.module, self.inputs, self.kwargs = found.call[:3]

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run the layer alone, with the same random draws, on its own inputs or on these.

        Inputs that you leave out stay as they were. Patches do not apply.
        """
        return rerun.alone(self._found, inputs, kwargs)

    def plot(self, index: Index = 0, *, diff: bool = False) -> "Figure":
        """A matplotlib figure of the layer's filters, or of their gradient.

        `index` chooses the member of an ensemble.
        """
        return plot_filters(self, self._found.axes.ndim, index, diff)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "module" not in vars(self):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *({*dir(self.module)} - {*dir(Module)})})

    def __repr__(self) -> str:
        inputs = [
            *map(describe, self.inputs),
            *(f"{k}={describe(v)}" for k, v in self.kwargs.items()),
        ]
        lines = [
            f"{self.name}: {self.module!r}",
            f"({', '.join(inputs)}) -> {describe(self.output)}",
        ]
        return "\n".join([*lines, *([repr(self.params)] if self.params else [])])


def parameters_of(model: Any, grads: Mapping[str, Any]) -> Named[Named[Blob]]:
    """Each module's own parameters, under the names that its blobs have."""
    arrays, numbered = jax.tree.leaves(model), number_leaves(model)
    diffs = {index: grads.get(dotted(path)) for path, _, index in walk_arrays(numbered)}
    found = walk_arrays(numbered, aliases=True)
    numbers = {dotted(path): index for path, role, index in found if not role.buffer}
    owners: dict[str, dict[str, Blob]] = {}
    for array in shown_arrays(model, View.BLOBS):
        if array.stored_name in numbers:
            index = numbers[array.stored_name]
            data, diff = jax.tree.map(array.cut_from, (arrays[index], diffs[index]))
            blobs = owners.setdefault(dotted(array.module.path), {})
            blobs[dotted(array.keys)] = Blob(array.name, data, diff)
    own = functools.partial(Named[Blob], "parameter")
    return Named("layer with parameters", {name: own(blobs) for name, blobs in owners.items()})
