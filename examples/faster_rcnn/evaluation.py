"""Recall and precision on a data layer's pictures."""

from typing import NamedTuple

import jax
import numpy as np

from examples.faster_rcnn import boxes
from examples.faster_rcnn.network import Detections, FasterRCNN
from examples.faster_rcnn.shapes import Shapes


class Score(NamedTuple):
    shapes: int
    detections: int
    hits: int

    @property
    def recall(self) -> float:
        return self.hits / self.shapes

    @property
    def precision(self) -> float:
        return self.hits / self.detections if self.detections else float("nan")


def score(found: Detections, gt_boxes: jax.Array, threshold: float = 0.5) -> Score:
    """Match one picture's detections that score 0.5 or more with its shapes, best first.

    A hit has a shape's class and an IoU of `threshold` or more with it. Each shape is hit once.
    """
    confident, kinds = np.asarray(found.scores) >= 0.5, np.asarray(gt_boxes)[:, 4]
    table = np.asarray(boxes.iou(found.boxes, gt_boxes[:, :4]))
    table = table * (np.asarray(found.classes)[:, None] == kinds)
    hit = np.zeros(len(kinds), bool)
    for row in table[confident]:
        if row.max() >= threshold:
            hit[row.argmax()] = True
    return Score(int((kinds > 0).sum()), int(confident.sum()), int(hit.sum()))


def evaluate(model: FasterRCNN, source: Shapes, pictures: int, threshold: float = 0.5) -> Score:
    """The total score over the next `pictures` pictures of `source`."""
    model, scores = model.eval(), []
    for _ in range(pictures):
        source, found, gt_boxes = _look(model, source)
        scores.append(score(found, gt_boxes, threshold))
    return Score(*map(sum, zip(*scores, strict=True)))


@jax.jit
def _look(model: FasterRCNN, source: Shapes) -> tuple[Shapes, Detections, jax.Array]:
    source, batch = source.step()
    return source, model.detect(batch.data), batch.gt_boxes
