"""Token ids and masks, from the forms that tokenizers give to one padded batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import gathered, is_traced
from pytreenet.extend import require_indices


def as_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """Check an `attention_mask` for ids of this shape. The result is true at the real tokens."""
    if mask is None:
        return jnp.ones(shape, bool)
    return jnp.asarray(_check_mask(mask, shape))


def _check_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    mask = mask if is_traced(mask) else np.asarray(mask)
    if mask.shape != shape:
        raise ValueError(f"Expected an attention_mask of the ids' shape {shape}, got {mask.shape}.")
    if not is_traced(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError("attention_mask must hold only 1, for a token, and 0, for padding.")
    return mask != 0


def _stack_rows(rows: Any) -> tuple[Any, Any]:
    """Turn an array, or a list of rows of any lengths, into an array and a mask of given entries.

    For example, `[[3, 1], [4]]` gives `[[3, 1], [4, 0]]` and `[[True, True], [True, False]]`.
    """
    if any(map(is_traced, jax.tree.leaves(rows))):
        rows = gathered(jnp.asarray(rows))
    elif isinstance(rows, list | tuple) and rows and all(np.ndim(row) == 1 for row in rows):
        lengths = np.array([len(row) for row in rows])
        filled = np.arange(lengths.max())[None, :] < lengths[:, None]
        # Empty rows are left out, because NumPy would make them floats.
        non_empty = [np.asarray(row) for row in rows if len(row)]
        values = np.concatenate(non_empty) if non_empty else np.zeros(0)
        padded = np.zeros(filled.shape, values.dtype)
        padded[filled] = values
        return padded, filled
    else:
        rows = np.asarray(rows)
    return rows, np.ones(rows.shape, bool)


def pad_prompts(input_ids: Any, attention_mask: Any, vocab_size: int) -> tuple[Any, Any]:
    """Return the ids, padded with zeros on the right to the longest prompt, and their lengths.

    For example, `[[3, 1, 4], [1, 5]]` gives `[[3, 1, 4], [1, 5, 0]]` and `[3, 2]`. If the mask is
    traced, the ids keep their width.
    """
    ids, real = _stack_rows(input_ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"Expected integer token ids, got {ids.dtype}. Pass tokenizer(text)['input_ids']."
        )
    if ids.ndim not in (1, 2):
        raise ValueError(f"Expected prompts of shape (batch, time) or (time,), got {ids.shape}.")
    if attention_mask is not None:
        mask, filled = _stack_rows(attention_mask)
        mask = _check_mask(mask, ids.shape)
        if not np.array_equal(filled, real):
            raise ValueError("Each row of attention_mask must be as long as its prompt.")
        real = mask
    if ids.size == 0 or (not is_traced(real) and not real.any(-1).all()):
        raise ValueError("A prompt is empty. To start from nothing, give [model.eos_token_id].")

    # Concrete prompts are padded in NumPy, so that a new length compiles nothing here.
    xp: Any = jnp if is_traced(ids) or is_traced(real) else np
    ids = xp.where(real, ids, 0)
    if xp is np:
        require_indices(ids, "id", vocab_size)
    longest = ids.shape[-1] if is_traced(real) else int(real.sum(-1).max())
    # A stable sort of the mask moves the padding to the right and keeps the tokens in order.
    order = xp.argsort(~real, axis=-1, stable=True)[..., :longest]
    return xp.take_along_axis(ids, order, -1).astype(np.int32), real.sum(-1).astype(np.int32)
