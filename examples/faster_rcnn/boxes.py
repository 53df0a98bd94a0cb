"""Arithmetic on boxes. A box is `(x1, y1, x2, y2)`, ends included: its width is `x2 - x1 + 1`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

STRIDE = 16  # pixels between two cells of conv5
RATIOS = (0.5, 1.0, 2.0)  # an anchor's height over its width
_MAX_LOG_RATIO = math.log(1000)  # keeps a wild prediction from overflowing


def base_anchors(scales: Sequence[int]) -> np.ndarray:
    """The anchors of the top left cell: each ratio at each scale, `(3 * len(scales), 4)`."""
    widths = np.round(STRIDE / np.sqrt(RATIOS))
    shapes = np.stack([widths, np.round(widths * RATIOS)], axis=1)
    reach = (np.array([shape * scale for shape in shapes for scale in scales]) - 1) / 2
    return np.float32((STRIDE - 1) / 2 + np.concatenate([-reach, reach], axis=1))


def tile(anchors: jax.Array, rows: int, columns: int) -> jax.Array:
    """The anchors of every cell, ordered by row, column and then anchor."""
    y, x = STRIDE * jnp.indices((rows, columns), anchors.dtype)
    return (jnp.stack([x, y, x, y], axis=-1).reshape(-1, 1, 4) + anchors[None]).reshape(-1, 4)


def size(boxes: jax.Array) -> jax.Array:
    """Width and height."""
    return boxes[..., 2:] - boxes[..., :2] + 1


def intersection(a: jax.Array, b: jax.Array) -> jax.Array:
    """The area that each of `a` shares with each of `b`, `(len(a), len(b))`."""
    low = jnp.maximum(a[:, None, :2], b[None, :, :2])
    high = jnp.minimum(a[:, None, 2:], b[None, :, 2:])
    return jnp.maximum(high - low + 1, 0).prod(-1)


def iou(a: jax.Array, b: jax.Array) -> jax.Array:
    """Intersection over union, `(len(a), len(b))`."""
    shared = intersection(a, b)
    return shared / (size(a).prod(-1)[:, None] + size(b).prod(-1)[None] - shared)


def encode(boxes: jax.Array, targets: jax.Array) -> jax.Array:
    """What moves each box onto its target: centre shift over box size, and log size ratio."""
    shift = (_centre(targets) - _centre(boxes)) / size(boxes)
    return jnp.concatenate([shift, jnp.log(size(targets) / size(boxes))], axis=-1)


def decode(boxes: jax.Array, deltas: jax.Array) -> jax.Array:
    """The inverse of `encode`."""
    centre = _centre(boxes) + deltas[..., :2] * size(boxes)
    reach = (size(boxes) * jnp.exp(jnp.minimum(deltas[..., 2:], _MAX_LOG_RATIO)) - 1) / 2
    return jnp.concatenate([centre - reach, centre + reach], axis=-1)


def clip(boxes: jax.Array, im_info: jax.Array) -> jax.Array:
    """Cut boxes to the picture. `im_info` is `[[height, width, scale]]`."""
    last = im_info[0, jnp.array([1, 0, 1, 0])] - 1
    return jnp.clip(boxes, 0, jnp.broadcast_to(last, boxes.shape))


def nms(boxes: jax.Array, scores: jax.Array, threshold: float, keep: int) -> jax.Array:
    """Greedy non-maximum suppression: `keep` indices, best first, and -1 once none is left.

    A box that scores -inf is never chosen. Each round compares one box with the rest, so the
    square table of overlaps is never held.
    """

    def choose(scores: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        best = jnp.argmax(scores)
        covered = iou(boxes, boxes[best][None])[:, 0] > threshold
        chosen = jnp.where(scores[best] == -jnp.inf, -1, best)
        return jnp.where(covered, -jnp.inf, scores).at[best].set(-jnp.inf), chosen

    return lax.scan(choose, scores, length=keep)[1]


def _centre(boxes: jax.Array) -> jax.Array:
    return (boxes[..., :2] + boxes[..., 2:]) / 2
