"""What a net hands out: blobs, layers, and mappings of them."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from pytreenet.core import unrolling, walking
from pytreenet.core.arrays import describe
from pytreenet.core.errors import dotted, nearest
from pytreenet.core.module import Module
from pytreenet.inspection import plots, rerunning, tables
from pytreenet.inspection.recorder import Found
from pytreenet.nn.ensemble import Ensemble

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

    def plot(self, index: plots.Index = 0, *, diff: bool = False) -> "Figure":
        """A matplotlib figure of the feature maps in the last three axes, or of their gradient.

        `index` chooses along the axes before those: the example, or `(member, example)`.
        """
        return plots.maps(self, index, diff)

    def __repr__(self) -> str:
        return repr(tables.of_blobs([self]))

    def _repr_html_(self) -> str:
        return tables.of_blobs([self])._repr_html_()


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

    def _table(self) -> tables.Table:
        items: list[Any] = [*self.values()]
        if self._what == "layer":
            rows = [[it.name, type(it.module).__name__, describe(it.output)] for it in items]
            return tables.Table(("name", "class", "output"), rows, words=3)
        flat = [b for item in items for b in (item.values() if isinstance(item, Named) else [item])]
        return tables.of_blobs(flat, whole=True)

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
        return rerunning.alone(self._found, inputs, kwargs)

    def plot(self, index: plots.Index = 0, *, diff: bool = False) -> "Figure":
        """A matplotlib figure of the layer's filters, or of their gradient.

        `index` chooses the member of an ensemble.
        """
        return plots.filters(self, self._found.axes.ndim, index, diff)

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
    arrays, numbered = jax.tree.leaves(model), walking.numbered(model)
    diffs = {index: grads.get(dotted(path)) for path, _, index in walking.leaves(numbered)}
    found = walking.leaves(numbered, aliases=True)
    numbers = {dotted(path): index for path, role, index in found if not role.buffer}
    owners: dict[str, dict[str, Blob]] = {}
    for part in unrolling.parts(model, unnamed=Ensemble):
        if part.stored in numbers:
            index = numbers[part.stored]
            data, diff = jax.tree.map(part.of, (arrays[index], diffs[index]))
            owner, key = dotted(part.path[: part.owner]), dotted(part.path[part.owner :])
            owners.setdefault(owner, {})[key] = Blob(dotted(part.path), data, diff)
    own = functools.partial(Named[Blob], "parameter")
    return Named("layer with parameters", {name: own(blobs) for name, blobs in owners.items()})
