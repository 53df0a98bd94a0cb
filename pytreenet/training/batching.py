"""Data as people have it, turned into batches of NumPy or JAX arrays."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pytreenet._base import check_int, describe, is_array, to_numpy
from pytreenet.core import Ordered, with_ordered_dicts

Batch = tuple[Any, ...]

DEFAULT_BATCH_SIZE = 32

_NOT_AN_ARRAY = "Make each item of the tuple or dict an array or a list, with one row an example."
_NOT_A_BATCH = (
    "A list or loader must give whole batches. Stack single examples into a tuple of arrays."
)


class Arrays:
    """Whole arrays, cut into batches along their first axis."""

    def __init__(self, data: Any, batch_size: int | None, name: str) -> None:
        columns = _convert(data, name, copy=False)
        _require_one_order(data, name)
        self.columns: Batch = columns if isinstance(columns, tuple) else (columns,)
        self.size = _common_length(columns, name)
        self.batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        self.starts = range(0, self.size, self.batch_size)

    def length(self) -> int | None:
        return len(self.starts)

    def take(self, rows: Any) -> Batch:
        return tuple(jax.tree.map(lambda column: column[rows], self.columns))

    def join_last(self) -> None:
        """Put the last batch together with the one before it."""
        self.starts = self.starts[:-1]

    def batches(self, shuffler: np.random.Generator | None = None) -> Iterator[Batch]:
        order = np.arange(self.size) if shuffler is None else shuffler.permutation(self.size)
        for start, stop in zip(self.starts, [*self.starts[1:], self.size], strict=True):
            yield self.take(order[start:stop])


class Loader:
    """Batches that come ready-made, in their own order."""

    def __init__(self, source: Iterable[Any], name: str) -> None:
        self.source, self.name = source, name

    def length(self) -> int | None:
        with contextlib.suppress(TypeError):
            return len(self.source)  # type: ignore[arg-type]
        return None

    def batches(self) -> Iterator[Batch]:
        index = -1
        for index, raw in enumerate(self.source):
            name = f"{self.name}'s batch {index}"
            given = tuple(raw) if isinstance(raw, list) else raw
            batch = _convert(given, name, copy=True)
            _require_one_order(given, name)
            if type(raw) is not tuple or raw:
                _lengths(batch, name, _NOT_A_BATCH)  # they may differ, as in a graph's arrays
            yield tuple(batch) if isinstance(batch, tuple) else (batch,)
        if index < 0:
            raise ValueError(f"{self.name} gave no batch. Pass data that is not empty or used up.")


Source = Arrays | Loader


def as_source(data: Any, batch_size: int | None, name: str, passes: int = 1) -> Source:
    """A tuple, a dict or an array is whole arrays; any other iterable gives batches."""
    if batch_size is not None:
        batch_size = check_int(batch_size, "batch_size")
    if holds_arrays(data):
        return Arrays(data, batch_size, name)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise TypeError(
            f"{name} must be a tuple of arrays or an iterable of batches, not {describe(data)}. "
            "Put a PyTorch Dataset in a DataLoader."
        )
    if batch_size is not None:
        raise ValueError(
            f"batch_size cuts arrays, but {name} is a {type(data).__name__}, which is taken to "
            "give whole batches. Pass arrays as a tuple, (xs, ys), or leave batch_size out."
        )
    if passes > 1 and isinstance(data, Iterator):
        raise ValueError(
            f"{name} is an iterator, which would be used up after one epoch. "
            "Pass something that can be iterated again, such as a list or a DataLoader."
        )
    return Loader(data, name)


def as_batch(given: Batch) -> Batch:
    """One step's arguments, ready for `jit`. Scalars and pytrees stay as they are."""

    def is_rows(item: Any) -> bool:
        return isinstance(item, range) or (isinstance(item, list) and _is_row(item))

    def convert(item: Any) -> Any:
        foreign = (is_array(item) or hasattr(item, "toarray")) and not isinstance(item, jax.Array)
        return to_numpy(item, "The batch") if foreign or is_rows(item) else item

    _require_one_order(given, "batch")
    return jax.tree.map(convert, with_ordered_dicts(given), is_leaf=is_rows)  # type: ignore[no-any-return]


def holds_arrays(data: Any) -> bool:
    rows = isinstance(data, list) and len(data) > 0 and _is_row(data[0])
    return rows or isinstance(data, tuple | Mapping) or is_array(data)


def _is_row(item: Any) -> bool:
    """Whether `item` is a number, a tuple of numbers or a nested list of those."""
    if isinstance(item, list):
        return len(item) > 0 and _is_row(item[0])
    items = item if isinstance(item, tuple) and item else (item,)
    return all(isinstance(each, int | float | complex | np.generic) for each in items)


def size_of(batch: Batch) -> int:
    """A model that makes its own data takes an empty batch, which counts as one example."""
    return next((len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)), 1)


def _convert(data: Any, name: str, copy: bool) -> Any:
    """Tuples, dicts and registered pytrees are structure; all else is an array.

    A loader's batches are copied, because it may refill a buffer that a queued step still reads.
    """
    if data is None or (copy and isinstance(data, jax.Array)):
        return data
    if isinstance(data, Mapping):
        return Ordered({k: _convert(item, f"{name}[{k!r}]", copy) for k, item in data.items()})
    collated = copy and isinstance(data, list) and all(getattr(x, "ndim", 0) for x in data)
    if isinstance(data, tuple) or collated:
        items = [_convert(item, f"{name}[{i}]", copy) for i, item in enumerate(data)]
        return data._make(items) if hasattr(data, "_make") else tuple(items)
    if not isinstance(data, list) and not jax.tree_util.all_leaves([data]):
        return jax.tree.map(lambda leaf: _convert(leaf, name, copy), with_ordered_dicts(data))
    array = to_numpy(data, name)
    return np.array(array) if copy else array


def _require_one_order(data: Any, name: str) -> None:
    """pandas pairs rows by index and we pair them by position, so the two must not disagree."""
    for (one, first), (other, second) in itertools.combinations(_indexes(data, name), 2):
        if len(first) == len(second) and not first.equals(second) and set(first) == set(second):
            raise ValueError(
                f"{one} and {other} have one index in different orders, so their rows may not "
                "belong together. Pair them by index with y.loc[x.index], or by position with "
                "y.to_numpy()."
            )


def _indexes(data: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, Mapping | tuple):
        for key, item in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _indexes(item, f"{name}[{key!r}]")
    elif hasattr(type(data), "iloc"):
        yield name, data.index


def _lengths(tree: Any, name: str, fix: str) -> dict[str, int]:
    lengths = {}
    for path, array in jax.tree.leaves_with_path(tree):
        label = name + jax.tree_util.keystr(path)
        if array.ndim == 0:
            raise ValueError(f"{label} is a scalar. {fix}")
        lengths[label] = len(array)
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty. Pass at least one example.")
    return lengths


def _common_length(tree: Any, name: str) -> int:
    lengths = _lengths(tree, name, _NOT_AN_ARRAY)
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{label} has {length}" for label, length in lengths.items())
        raise ValueError(f"The arrays differ in length: {listed}. Give each one row an example.")
    return next(iter(lengths.values()))
