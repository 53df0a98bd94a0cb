"""The region proposal network's two layers without weights: `rpn-data` and `proposal`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import pytreenet as ptn
from examples.faster_rcnn import boxes
from examples.faster_rcnn.sampling import overlaps, sample


class AnchorBlobs(NamedTuple):
    rpn_labels: jax.Array  # (1, 1, anchors * rows, columns): 1 object, 0 background, -1 ignored
    rpn_bbox_targets: jax.Array  # (1, 4 * anchors, rows, columns), as are the two weights
    rpn_bbox_inside_weights: jax.Array
    rpn_bbox_outside_weights: jax.Array


class AnchorTargets(ptn.Module):
    """Labels a sample of the anchors that lie inside the picture, at most half of it positive.

    An anchor is positive at IoU 0.7 or if it is the best for some box, and negative under 0.3.
    """

    def __init__(self, scales: Sequence[int], samples: int) -> None:
        self.anchors = ptn.Buffer(boxes.base_anchors(scales), persistent=False, cast=False)
        self.samples = samples

    def forward(
        self, rpn_cls_score: jax.Array, gt_boxes: jax.Array, im_info: jax.Array
    ) -> AnchorBlobs:
        rows, columns = rpn_cls_score.shape[2:]
        anchors = boxes.tile(self.anchors, rows, columns)
        inside = (anchors == boxes.clip(anchors, im_info)).all(1)
        table = jnp.where(inside[:, None], overlaps(anchors, gt_boxes), 0)

        # Anchors that tie for best all count, whatever the rounding.
        best = (table > 0) & (table >= table.max(0, keepdims=True) - 1e-6)
        positive = best.any(1) | (table.max(1) >= 0.7)
        negative = inside & ~positive & (table.max(1) < 0.3)
        positive, negative = sample(
            self.next_key(), positive, negative, self.samples, self.samples // 2
        )

        labels = jnp.select([positive, negative], [1, 0], -1)
        targets = boxes.encode(anchors, gt_boxes[table.argmax(1), :4])
        sampled = positive | negative
        each_side = jnp.ones_like(targets)
        return AnchorBlobs(
            _as_map(labels, rows, columns).reshape(1, 1, -1, columns),
            _as_map(jnp.where(inside[:, None], targets, 0), rows, columns),
            _as_map(each_side * positive[:, None], rows, columns),
            _as_map(each_side * sampled[:, None] / sampled.sum(), rows, columns),
        )

    def extra_repr(self) -> str:
        rows = (f"  {tuple(map(int, row))}" for row in self.anchors.tolist())
        return "\n".join([f"samples={self.samples}, anchors=", *rows])


class Proposals(ptn.Module):
    """Turns the anchors' scores and shifts into regions: rows of `(0, x1, y1, x2, y2)`, best first.

    `training` and `testing` each say how many boxes enter NMS and how many rows come out. Rows
    that NMS leaves empty are `(-1, 0, 0, 0, 0)`. No gradient passes.
    """

    def __init__(
        self, scales: Sequence[int], training: tuple[int, int], testing: tuple[int, int]
    ) -> None:
        self.anchors = ptn.Buffer(boxes.base_anchors(scales), persistent=False, cast=False)
        self.in_training, self.in_testing = training, testing

    def forward(
        self, rpn_cls_prob: jax.Array, rpn_bbox_pred: jax.Array, im_info: jax.Array
    ) -> jax.Array:
        top, keep = self.in_training if self.training else self.in_testing
        chances, deltas, im_info = lax.stop_gradient((rpn_cls_prob, rpn_bbox_pred, im_info))
        scores = _by_anchor(chances[:, len(self.anchors) :])  # the first half is background
        deltas = _by_anchor(deltas).reshape(-1, 4)
        anchors = boxes.tile(self.anchors, *rpn_bbox_pred.shape[2:])
        regions = boxes.clip(boxes.decode(anchors, deltas), im_info)

        large = (boxes.size(regions) >= 16 * im_info[0, 2]).all(1)
        scores, order = lax.top_k(jnp.where(large, scores, -jnp.inf), min(top, len(scores)))
        regions = regions[order]
        kept = boxes.nms(regions, scores, 0.7, keep)[:, None]
        picture = jnp.where(kept < 0, -1.0, 0.0)
        return jnp.hstack([picture, jnp.where(kept < 0, 0, regions[kept[:, 0]])])


def _by_anchor(blob: jax.Array) -> jax.Array:
    """`(1, channels, rows, columns)`, flattened in the order of `boxes.tile`."""
    return blob.transpose(0, 2, 3, 1).ravel()


def _as_map(values: jax.Array, rows: int, columns: int) -> jax.Array:
    """The inverse of `_by_anchor`."""
    return values.reshape(1, rows, columns, -1).transpose(0, 3, 1, 2)
