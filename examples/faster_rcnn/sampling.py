"""What the two target layers share: overlaps with padded true boxes, and a fixed-shape sample."""

import jax
import jax.numpy as jnp

from examples.faster_rcnn.boxes import iou


def overlaps(boxes: jax.Array, gt_boxes: jax.Array) -> jax.Array:
    """The IoU of each box with each true box. A true box of class 0 is padding, and gives 0."""
    return jnp.where(gt_boxes[None, :, 4] > 0, iou(boxes, gt_boxes[:, :4]), 0)


def sample(
    key: jax.Array, positive: jax.Array, negative: jax.Array, total: int, most_positive: int
) -> tuple[jax.Array, jax.Array]:
    """Thin two masks at random: up to `most_positive` of the first, and the second fills up."""
    order = jax.random.permutation(key, len(positive))

    def first(mask: jax.Array, count: jax.Array | int) -> jax.Array:
        return mask.at[order].set(mask[order] & (jnp.cumsum(mask[order]) <= count))

    positive = first(positive, most_positive)
    return positive, first(negative, total - positive.sum())
