"""The detection head's two layers without weights: `roi-data` and `roi_pool5`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import pytreenet as ptn
from examples.faster_rcnn import boxes
from examples.faster_rcnn.sampling import overlaps, sample

DEVIATIONS = (0.1, 0.1, 0.2, 0.2)  # the head predicts box deltas in these units


class RoiBlobs(NamedTuple):
    rois: jax.Array  # (samples, 5), objects first. A row of padding starts with -1
    labels: jax.Array  # (samples,): a class, 0 for background, -1 for padding
    bbox_targets: jax.Array  # (samples, 4 * classes), as are the two weights
    bbox_inside_weights: jax.Array
    bbox_outside_weights: jax.Array


class RoiTargets(ptn.Module):
    """Samples the proposals and the true boxes. At most a quarter are objects: IoU 0.5 or more."""

    classes: int
    samples: int

    def forward(self, rpn_rois: jax.Array, gt_boxes: jax.Array) -> RoiBlobs:
        true_rois = jnp.hstack([jnp.where(gt_boxes[:, 4:] > 0, 0.0, -1.0), gt_boxes[:, :4]])
        padding = jnp.zeros((self.samples, 5)).at[:, 0].set(-1)
        rois = jnp.vstack([rpn_rois, true_rois, padding])
        real, table = rois[:, 0] >= 0, overlaps(rois[:, 1:], gt_boxes)
        near = table.max(1) >= 0.5
        positive, negative = sample(
            self.next_key(), real & near, real & ~near, self.samples, self.samples // 4
        )
        truth = gt_boxes[table.argmax(1)]
        labels = jnp.select([positive, negative], [truth[:, 4].astype(jnp.int32), 0], -1)

        _, chosen = lax.top_k(2 * positive + negative, self.samples)
        rois, labels, truth = rois[chosen], labels[chosen], truth[chosen]
        deltas = boxes.encode(rois[:, 1:], truth[:, :4]) / jnp.array([DEVIATIONS])
        inside = jnp.repeat(jax.nn.one_hot(labels, self.classes).at[:, 0].set(0), 4, axis=1)
        return RoiBlobs(
            jnp.where(labels[:, None] >= 0, rois, padding),
            labels,
            inside * jnp.tile(deltas, (1, self.classes)),
            inside,
            # The loss divides by the number of rows, so undo the padding's share of that.
            inside * self.samples / jnp.maximum((labels >= 0).sum(), 1),
        )


class RoiPool(ptn.Module):
    """The maximum in each of `bins` x `bins` parts of each region of one picture's features.

    `(1, channels, rows, columns)` and `(regions, 5)` give `(regions, channels, bins, bins)`. An
    empty bin gives 0, as does a row of padding. The gradient goes to a bin's first maximum.
    """

    bins: int = 6
    scale: float = 1 / boxes.STRIDE

    def forward(self, features: jax.Array, rois: jax.Array) -> jax.Array:
        if features.ndim != 4 or len(features) != 1:
            raise ValueError(f"Expected (1, channels, rows, columns), got {features.shape}.")
        _, channels, rows, columns = features.shape
        corners = lax.round(rois[:, 1:] * self.scale, lax.RoundingMethod.AWAY_FROM_ZERO)
        x1, y1, x2, y2 = corners.astype(jnp.int32).T
        top, height = (edge[:, :, None] for edge in self._spans(y1, y2, rows))
        left, width = (edge[:, None, :] for edge in self._spans(x1, x2, columns))
        cells = features.reshape(channels, -1).T

        # Bins differ in size, so the loop's length depends on the data and cannot be
        # differentiated. It only finds each maximum's cell; the gather after it has the gradient.
        values, widest = lax.stop_gradient(cells), width.max()

        def visit(step: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            down, across = jnp.divmod(step, widest)
            cell = (top + down) * columns + left + across
            value, within = values[cell], (down < height) & (across < width)
            better = within[..., None] & ((value > best[0]) | jnp.isnan(value))
            return jnp.where(better, value, best[0]), jnp.where(better, cell[..., None], best[1])

        shape = (len(rois), self.bins, self.bins, channels)
        start = jnp.full(shape, -jnp.inf, cells.dtype), jnp.full(shape, -1, jnp.int32)
        _, winner = lax.fori_loop(0, height.max() * widest, visit, start)
        pooled = jnp.take_along_axis(cells, winner.reshape(-1, channels), axis=0).reshape(shape)
        filled = (winner >= 0) & (rois[:, 0] >= 0)[:, None, None, None]
        return jnp.where(filled, pooled, 0).transpose(0, 3, 1, 2)

    def _spans(self, first: jax.Array, last: jax.Array, limit: int) -> tuple[jax.Array, jax.Array]:
        """Each bin's first cell and length: floor(i e / bins) to ceil((i + 1) e / bins)."""
        extent = jnp.maximum(last - first + 1, 1)[:, None]
        i = jnp.arange(self.bins, dtype=jnp.int32)[None]
        start = jnp.clip(first[:, None] + i * extent // self.bins, 0, limit)
        stop = jnp.clip(first[:, None] - (-(i + 1) * extent // self.bins), 0, limit)
        return start, stop - start
