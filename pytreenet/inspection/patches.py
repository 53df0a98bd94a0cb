"""Replacing a blob's value, as `inspect(..., patch={name: value})` asks."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import KeyPath, describe, is_array, is_inexact, to_jax
from pytreenet.core import with_ordered_dicts, with_plain_dicts
from pytreenet.inspection.observer import ensemble_sizes, row_of_member


def patched(name: str, blob: Any, patch: Any, path: KeyPath) -> Any:
    """The new value of the blob `name`, with the old value's structure, shapes and dtypes.

    `patch` is a value or a function of the blob. `path` is that of the running layer.
    """
    new = patch(blob) if callable(patch) else patch
    if new is None and blob is not None:
        raise TypeError(f"patch[{name!r}] gives None. Give, or return, the blob's new value.")
    if is_array(blob):
        return _patched_leaf(name, blob, new, path)
    try:
        structure: Any = jax.tree.structure(blob)
        structure.flatten_up_to(new)
    except (ValueError, TypeError):
        raise ValueError(
            f"patch[{name!r}] is {describe(new)}, where the blob is {describe(blob)}. "
            "Give it the blob's structure."
        ) from None
    result = jax.tree.map(lambda old, given: _patched_leaf(name, old, given, path), blob, new)
    # JAX has sorted the dicts in `result`, so we put each leaf back at its place in the blob.
    leaves = dict(jax.tree.leaves_with_path(result))
    in_order = jax.tree.map_with_path(lambda at, _: leaves[at], with_ordered_dicts(blob))
    return with_plain_dicts(in_order)


def _patched_leaf(name: str, old: Any, new: Any, path: KeyPath) -> Any:
    """`new` as an array like `old`. It may be a scalar, or have a row for each ensemble member."""
    if not is_array(old):
        return new
    given = to_jax(new, f"patch[{name!r}]")
    members = ensemble_sizes(path)
    if members and given.shape == members + old.shape:
        given = row_of_member(given, path)
    would_be_rounded = is_inexact(given) and not is_inexact(old)
    if given.shape not in ((), old.shape) or would_be_rounded:
        raise ValueError(
            f"patch[{name!r}] is {describe(given)}, where the blob is {describe(old)}. "
            "Give an array like the blob, a number, or a function of the blob."
        )
    return jnp.broadcast_to(given, old.shape).astype(old.dtype)
