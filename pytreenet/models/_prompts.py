"""Token ids and masks, from the forms that tokenizers give to one padded batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_traced
from pytreenet.extend import check_indices

# Prompts are padded to a multiple of this, so that nearby lengths share one compiled loop.
_BUCKET = 16


def as_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """An `attention_mask` for ids of this shape, true at the real tokens."""
    if mask is None:
        return jnp.ones(shape, bool)
    return jnp.asarray(_checked_mask(mask, shape))


def _checked_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    mask = mask if is_traced(mask) else np.asarray(mask)
    if mask.shape != shape:
        raise ValueError(f"Expected an attention_mask of the ids' shape {shape}, got {mask.shape}.")
    if not is_traced(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError("attention_mask must hold only 1, for a token, and 0, for padding.")
    return mask != 0


def _stacked(rows: Any) -> tuple[Any, Any]:
    """An array, from one or from a list of rows of any lengths, and where it was not padded."""
    if any(map(is_traced, jax.tree.leaves(rows))):
        rows = jnp.asarray(rows)
    elif isinstance(rows, list | tuple) and rows and all(np.ndim(row) == 1 for row in rows):
        lengths = np.array([len(row) for row in rows])
        filled = np.arange(lengths.max())[None, :] < lengths[:, None]
        values = np.concatenate([np.asarray(row) for row in rows if len(row)] or [np.zeros(0)])
        padded = np.zeros(filled.shape, values.dtype)
        padded[filled] = values
        return padded, filled
    else:
        rows = np.asarray(rows)
    return rows, np.ones(rows.shape, bool)


def batch_of(
    input_ids: Any, attention_mask: Any, vocab_size: int, context: int
) -> tuple[Any, Any, int]:
    """Ids padded on the left, their mask, and the most tokens that a prompt may have."""
    ids, real = _stacked(input_ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"Expected integer token ids, got {ids.dtype}. Pass tokenizer(text)['input_ids']."
        )
    if ids.ndim not in (1, 2):
        raise ValueError(f"Expected prompts of shape (batch, time) or (time,), got {ids.shape}.")
    if attention_mask is not None:
        mask, filled = _stacked(attention_mask)
        mask = _checked_mask(mask, ids.shape)
        if not np.array_equal(filled, real):
            raise ValueError("Each row of attention_mask must be as long as its prompt.")
        real = mask
    if not ids.size or not (is_traced(real) or real.any(-1).all()):
        raise ValueError("A prompt is empty. To start from nothing, give [model.eos_token_id].")

    xp: Any = jnp if is_traced(ids) or is_traced(real) else np
    ids = xp.where(real, ids, 0)
    if xp is np:
        check_indices(ids, "id", vocab_size)
    longest = ids.shape[-1] if is_traced(real) else int(real.sum(-1).max())
    order = xp.argsort(real, axis=-1, stable=True)[..., -longest:]
    padding = [(0, 0)] * (ids.ndim - 1) + [(min(-longest % _BUCKET, max(context - longest, 0)), 0)]
    ids, real = (xp.pad(xp.take_along_axis(x, order, -1), padding) for x in (ids, real))
    return ids.astype(np.int32), real, longest
