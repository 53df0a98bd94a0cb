"""Turning a user's arrays or loader into batches of NumPy or JAX arrays."""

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

_FIX_FOR_ARRAYS = (
    "Make each item of the tuple or dict an array or a list, with one row for each example."
)
_FIX_FOR_BATCHES = (
    "A list or loader must give whole batches. Stack single examples into a tuple of arrays."
)


class Arrays:
    """Whole arrays, cut into batches along their first axis."""

    def __init__(self, data: Any, batch_size: int | None, name: str) -> None:
        columns = _convert(data, name, from_loader=False)
        _require_same_row_order(data, name)
        self.columns: Batch = columns if isinstance(columns, tuple) else (columns,)
        self.size = _common_length(columns, name)
        self.batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        self.starts = range(0, self.size, self.batch_size)

    def length(self) -> int | None:
        """The number of batches."""
        return len(self.starts)

    def take(self, rows: Any) -> Batch:
        return tuple(jax.tree.map(lambda column: column[rows], self.columns))

    def join_last_two_batches(self) -> None:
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
        """The number of batches, if the loader knows it."""
        with contextlib.suppress(TypeError):
            return len(self.source)  # type: ignore[arg-type]
        return None

    def batches(self) -> Iterator[Batch]:
        is_empty = True
        for index, given in enumerate(self.source):
            is_empty = False
            yield _loaded_batch(given, f"{self.name}'s batch {index}")
        if is_empty:
            raise ValueError(f"{self.name} gave no batch. Pass data that is not empty or used up.")


def _loaded_batch(given: Any, name: str) -> Batch:
    if type(given) is tuple and not given:
        return ()  # A model that makes its own data takes empty batches.
    if isinstance(given, list):
        given = tuple(given)
    batch = _convert(given, name, from_loader=True)
    _require_same_row_order(given, name)
    # The arrays must have rows, but their lengths may differ, as those of a graph's arrays do.
    _checked_lengths(batch, name, _FIX_FOR_BATCHES)
    return tuple(batch) if isinstance(batch, tuple) else (batch,)


Source = Arrays | Loader


def as_source(data: Any, batch_size: int | None, name: str, passes: int = 1) -> Source:
    """A tuple, a dict or an array is whole arrays. Any other iterable gives batches.

    `name` is the argument's name, for messages. `passes` is how often the data will be iterated.
    """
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

    def is_list_of_rows(item: Any) -> bool:
        return isinstance(item, range) or (isinstance(item, list) and _is_row(item))

    def convert(item: Any) -> Any:
        if isinstance(item, jax.Array):
            return item
        is_sparse = hasattr(item, "toarray")
        if is_array(item) or is_sparse or is_list_of_rows(item):
            return to_numpy(item, "The batch")
        return item

    _require_same_row_order(given, "batch")
    batch: Batch = jax.tree.map(convert, with_ordered_dicts(given), is_leaf=is_list_of_rows)
    return batch


def holds_arrays(data: Any) -> bool:
    """Whether `data` is whole arrays, and not something that gives batches."""
    is_list_of_rows = isinstance(data, list) and _is_row(data)
    return is_list_of_rows or isinstance(data, tuple | Mapping) or is_array(data)


def _is_row(item: Any) -> bool:
    """Whether `item` is a number, a tuple of numbers or a nested list of those."""
    if isinstance(item, list):
        return len(item) > 0 and _is_row(item[0])
    items = item if isinstance(item, tuple) and item else (item,)
    return all(isinstance(each, int | float | complex | np.generic) for each in items)


def size_of(batch: Batch) -> int:
    """The length of the batch's first array. A batch with no array counts as one example."""
    for leaf in jax.tree.leaves(batch):
        if np.ndim(leaf):
            return len(leaf)
    return 1


def _convert(data: Any, name: str, from_loader: bool) -> Any:
    """`data` with arrays for leaves. Tuples, dicts and registered pytrees keep their structure.

    Anything else becomes one array, and so does a list. The exception is a loader's list of arrays,
    which is how PyTorch's collation gives a tuple.
    """
    if data is None or (from_loader and isinstance(data, jax.Array)):
        return data
    if isinstance(data, Mapping):
        return Ordered(
            {key: _convert(item, f"{name}[{key!r}]", from_loader) for key, item in data.items()}
        )
    is_list = isinstance(data, list)
    is_collated = from_loader and is_list and all(getattr(item, "ndim", 0) for item in data)
    if isinstance(data, tuple) or is_collated:
        items = [_convert(item, f"{name}[{i}]", from_loader) for i, item in enumerate(data)]
        return data._make(items) if hasattr(data, "_make") else tuple(items)
    if not is_list and not jax.tree_util.all_leaves([data]):
        pytree = with_ordered_dicts(data)
        return jax.tree.map(lambda leaf: _convert(leaf, name, from_loader), pytree)
    array = to_numpy(data, name)
    # We copy a loader's array, because the loader may refill it while a queued step still reads it.
    return np.array(array) if from_loader else array


def _require_same_row_order(data: Any, name: str) -> None:
    """pandas pairs rows by index and we pair them by position, so the two must not disagree."""
    indexes = _pandas_indexes(data, name)
    for (first_name, first), (second_name, second) in itertools.combinations(indexes, 2):
        if len(first) == len(second) and not first.equals(second) and set(first) == set(second):
            raise ValueError(
                f"{first_name} and {second_name} have one index in different orders, so their "
                "rows may not belong together. Pair them by index with y.loc[x.index], or by "
                "position with y.to_numpy()."
            )


def _pandas_indexes(data: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, Mapping | tuple):
        items = data.items() if isinstance(data, Mapping) else enumerate(data)
        for key, item in items:
            yield from _pandas_indexes(item, f"{name}[{key!r}]")
    elif hasattr(type(data), "iloc"):
        yield name, data.index


def _checked_lengths(tree: Any, name: str, fix: str) -> dict[str, int]:
    """The length of each array, by its name for messages. A scalar or no data is an error."""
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
    lengths = _checked_lengths(tree, name, _FIX_FOR_ARRAYS)
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{label} has {length}" for label, length in lengths.items())
        raise ValueError(
            f"The arrays differ in length: {listed}. Give each array one row for each example."
        )
    return next(iter(lengths.values()))
