"""Turning a user's arrays or loader into batches of NumPy or JAX arrays."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from pytreenet._base import check_int, checked_numpy, describe, dtype_in_jax, is_array
from pytreenet.core import Ordered, with_ordered_dicts
from pytreenet.training.batch_axis import Batch, BatchAxis

__all__ = ["Arrays", "Batch", "Loader", "Source", "as_batch", "as_source", "holds_arrays"]

DEFAULT_BATCH_SIZE = 32

_FIX_FOR_ARRAYS = (
    "Make each item of the tuple or dict an array or a list, with one row for each example."
)
_FIX_FOR_BATCHES = (
    "A list or loader must give whole batches. Stack single examples into a tuple of arrays."
)


class Arrays:
    """Whole arrays, cut into batches along the axis of their examples.

    The arrays may be memmaps or strided views. So `columns` are never copied, and keep their dtypes
    until a batch is taken from them.
    """

    def __init__(self, data: Any, batch_size: int | None, name: str, batch_axis: BatchAxis) -> None:
        columns = _convert(data, name, from_loader=False)
        _require_same_row_order(data, name)
        self.columns: Batch = columns if isinstance(columns, tuple) else (columns,)
        _require_rows(columns, name, _FIX_FOR_ARRAYS)
        self.size = _common_length(columns, batch_axis.lengths(self.columns), name)
        self.batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        self.starts = range(0, self.size, self.batch_size)
        self._axes = batch_axis.of_leaves(self.columns)
        self._arrays, self._structure = jax.tree.flatten(tuple(self.columns))
        self._dtypes = [dtype_in_jax(array) for array in self._arrays]

    def length(self) -> int | None:
        """The number of batches."""
        return len(self.starts)

    def take(self, rows: slice | np.ndarray) -> Batch:
        """A copy of some examples, in the dtypes that JAX will give them."""
        leaves = []
        for array, axis, dtype in zip(self._arrays, self._axes, self._dtypes, strict=True):
            taken = array[(slice(None),) * (axis or 0) + (rows,)]
            leaves.append(taken.astype(dtype, order="C", copy=isinstance(rows, slice)))
        batch: Batch = jax.tree.unflatten(self._structure, leaves)
        return batch

    def join_last_two_batches(self) -> None:
        self.starts = self.starts[:-1]

    def batches(self, shuffler: np.random.Generator | None = None) -> Iterator[Batch]:
        order = None
        if shuffler is not None:
            # This is the order of `shuffler.permutation`, in as few bytes as will hold it.
            order = np.arange(self.size, dtype=np.min_scalar_type(self.size))
            shuffler.shuffle(order)
        for start, stop in itertools.pairwise(itertools.chain(self.starts, [self.size])):
            yield self.take(slice(start, stop) if order is None else order[start:stop])


class Loader:
    """Batches that come ready-made, in their own order."""

    def __init__(self, source: Iterable[Any], name: str) -> None:
        self.source, self.name = source, name
        self._has_given = False

    def length(self) -> int | None:
        """The number of batches, if the loader knows it."""
        with contextlib.suppress(TypeError):
            return len(self.source)  # type: ignore[arg-type]
        return None

    def batches(self) -> Iterator[Batch]:
        is_empty = True
        for index, given in enumerate(self.source):
            is_empty, self._has_given = False, True
            yield _loaded_batch(given, f"{self.name}'s batch {index}")
        if is_empty and self._has_given:
            raise ValueError(
                f"{self.name} gave no batch, because it is used up before the run's end. Make it "
                "endless, or pass something that can be iterated again."
            )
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
    _require_rows(batch, name, _FIX_FOR_BATCHES)
    return tuple(batch) if isinstance(batch, tuple) else (batch,)


Source = Arrays | Loader


def as_source(
    data: Any, batch_size: int | None, name: str, batch_axis: BatchAxis, passes: int = 1
) -> Source:
    """A tuple, a dict or an array is whole arrays. Any other iterable gives batches.

    `name` is the argument's name, for messages. `passes` is how often the data will be iterated.
    """
    if batch_size is not None:
        batch_size = check_int(batch_size, "batch_size")
    if holds_arrays(data):
        return Arrays(data, batch_size, name, batch_axis)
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
            return _own_copy(item, "The batch")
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
    return _own_copy(data, name) if from_loader else checked_numpy(data, name)


def _own_copy(array: Any, name: str) -> np.ndarray:
    """A step reads its batch after we have returned, and by then the user may have refilled it."""
    checked = checked_numpy(array, name)
    return checked.astype(dtype_in_jax(checked), order="C")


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


def _labelled(tree: Any, name: str) -> dict[str, Any]:
    """Each array, by its name for messages."""
    return {name + jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _require_rows(tree: Any, name: str, fix: str) -> None:
    arrays = _labelled(tree, name)
    for label, array in arrays.items():
        if array.ndim == 0:
            raise ValueError(f"{label} is a scalar. {fix}")
    if not any(map(len, arrays.values())):
        raise ValueError(f"{name} is empty. Pass at least one example.")


def _common_length(tree: Any, lengths: list[int], name: str) -> int:
    if len(set(lengths)) > 1:
        pairs = zip(_labelled(tree, name), lengths, strict=True)
        listed = ", ".join(f"{label} has {length}" for label, length in pairs)
        raise ValueError(
            f"The arrays differ in length: {listed}. Give each array one row for each example, "
            "or if they are on another axis, pass Trainer(batch_axis=)."
        )
    if lengths[0] == 0:
        raise ValueError(f"{name} is empty. Pass at least one example.")
    return lengths[0]
