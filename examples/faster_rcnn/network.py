"""Faster R-CNN (Ren et al., 2015), with the layer and blob names of its Caffe original."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn.initializers import he_normal, normal, zeros

import pytreenet as ptn
from examples.faster_rcnn import boxes
from examples.faster_rcnn.losses import SmoothL1Loss, SoftmaxLoss
from examples.faster_rcnn.rois import DEVIATIONS, RoiPool, RoiTargets
from examples.faster_rcnn.rpn import AnchorTargets, Proposals
from examples.faster_rcnn.settings import Settings
from examples.faster_rcnn.shapes import CLASSES, Shapes
from pytreenet import nn

Blobs = TypeVar("Blobs", bound=NamedTuple)


class Detections(NamedTuple):
    boxes: jax.Array  # (most, 4), best first
    classes: jax.Array  # 0 for padding
    scores: jax.Array  # 0 for padding


class FasterRCNN(ptn.Module):
    """The training net. It holds its data layer, so a step takes no input and gives four losses:

        model, losses = model.step(rng=key)

    `model.eval().detect(data)` is the test net. `seed` picks the stream of training pictures.
    """

    def __init__(self, settings: Settings, seed: int = 0) -> None:
        _require_an_anchor_inside(settings)
        (first, second, wide), (fc6, fc7) = settings.conv, settings.fc
        anchors, classes = len(boxes.base_anchors(settings.scales)), len(CLASSES)
        hidden = {"weight_init": he_normal(), "bias_init": zeros}
        output = {"weight_init": normal(0.01), "bias_init": zeros}

        self.add_module("input-data", Shapes(*settings.picture, settings.sides, seed=seed))
        conv1 = nn.Conv2d(3, first, 7, stride=2, **hidden)
        self.conv1, self.relu1 = conv1.requires_grad_(not settings.freeze_conv1), nn.ReLU()
        self.norm1 = nn.LocalResponseNorm(5, alpha=5e-4, beta=0.75, k=2)
        self.pool1 = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        self.conv2, self.relu2 = nn.Conv2d(first, second, 5, 2, padding=1, **hidden), nn.ReLU()
        self.norm2, self.pool2 = self.norm1, self.pool1
        self.conv3, self.relu3 = nn.Conv2d(second, wide, 3, padding=1, **hidden), nn.ReLU()
        self.conv4, self.relu4 = nn.Conv2d(wide, wide, 3, padding=1, **hidden), nn.ReLU()
        self.conv5, self.relu5 = nn.Conv2d(wide, wide, 3, padding=1, **hidden), nn.ReLU()

        self.add_module("rpn_conv/3x3", nn.Conv2d(wide, settings.rpn, 3, padding=1, **hidden))
        self.add_module("rpn_relu/3x3", nn.ReLU())
        self.rpn_cls_score = nn.Conv2d(settings.rpn, 2 * anchors, 1, **output)
        self.rpn_bbox_pred = nn.Conv2d(settings.rpn, 4 * anchors, 1, **output)
        self.add_module("rpn-data", AnchorTargets(settings.scales, settings.anchor_samples))
        self.rpn_cls_loss, self.rpn_loss_bbox = SoftmaxLoss(), SmoothL1Loss(sigma=3.0)

        self.rpn_cls_prob = nn.Softmax(1)
        self.proposal = Proposals(settings.scales, settings.proposals, settings.test_proposals)
        self.add_module("roi-data", RoiTargets(classes, settings.roi_samples))

        self.roi_pool5 = RoiPool(bins=6)
        self.fc6, self.relu6 = nn.Linear(wide * 6 * 6, fc6, **hidden), nn.ReLU()
        self.drop6 = nn.Dropout(settings.dropout)
        self.fc7, self.relu7 = nn.Linear(fc6, fc7, **hidden), nn.ReLU()
        self.drop7 = nn.Dropout(settings.dropout)
        self.cls_score = nn.Linear(fc7, classes, **output)
        self.bbox_pred = nn.Linear(fc7, 4 * classes, weight_init=normal(0.001), bias_init=zeros)
        self.loss_cls, self.loss_bbox = SoftmaxLoss(), SmoothL1Loss(sigma=1.0)

    def forward(self) -> dict[str, jax.Array]:
        data, im_info, gt_boxes = self._named(self.get_submodule("input-data")())
        features = self._features(data)

        scores, deltas = self._rpn(features)
        labels, *targets = self._named(self.get_submodule("rpn-data")(scores, gt_boxes, im_info))
        losses = {
            "rpn_cls_loss": self.rpn_cls_loss(_two_classes(scores), labels),
            "rpn_loss_bbox": self.rpn_loss_bbox(deltas, *targets),
        }

        rpn_rois = self.record("rpn_rois", self._propose(scores, deltas, im_info))
        rois, labels, *targets = self._named(self.get_submodule("roi-data")(rpn_rois, gt_boxes))
        scores, deltas = self._head(features, rois)
        return losses | {
            "loss_cls": self.loss_cls(scores, labels),
            "loss_bbox": self.loss_bbox(deltas, *targets),
        }

    def detect(self, data: jax.Array, most: int = 20) -> Detections:
        """The best boxes in one picture `(1, 3, height, width)`, after NMS at 0.3 in each class."""
        if data.shape[:-2] != (1, 3):
            raise ValueError(f"Expected one picture (1, 3, height, width), got {data.shape}.")
        im_info = jnp.array([[*data.shape[2:], 1]], jnp.float32)
        features = self._features(data)
        rois = self._propose(*self._rpn(features), im_info)
        scores, deltas = self._head(features, rois)

        # From here on: (class, region, ...), without the background.
        scores = jnp.where(rois[:, :1] >= 0, jax.nn.softmax(scores), -jnp.inf).T[1:]
        deltas = (deltas.reshape(len(rois), -1, 4) * jnp.array([[DEVIATIONS]])).swapaxes(0, 1)[1:]
        found = boxes.clip(boxes.decode(rois[None, :, 1:], deltas), im_info)
        kept = jax.vmap(lambda found, scores: boxes.nms(found, scores, 0.3, most))(found, scores)
        scores = jnp.where(kept >= 0, jnp.take_along_axis(scores, kept, axis=1), 0)

        scores, best = lax.top_k(scores.ravel(), most)
        kind, region = best // most, kept.ravel()[best]
        found = jnp.where(region[:, None] >= 0, found[kind, region], 0)
        return Detections(found, jnp.where(region >= 0, kind + 1, 0), scores)

    def _features(self, data: jax.Array) -> jax.Array:
        x = self.pool1(self.norm1(self.relu1(self.conv1(data))))
        x = self.pool2(self.norm2(self.relu2(self.conv2(x))))
        x = self.relu3(self.conv3(x))
        x = self.relu4(self.conv4(x))
        return self.relu5(self.conv5(x))

    def _rpn(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.get_submodule("rpn_relu/3x3")(self.get_submodule("rpn_conv/3x3")(features))
        return self.rpn_cls_score(x), self.rpn_bbox_pred(x)

    def _propose(self, scores: jax.Array, deltas: jax.Array, im_info: jax.Array) -> jax.Array:
        chances = self.rpn_cls_prob(_two_classes(scores)).reshape(scores.shape)
        return self.proposal(chances, deltas, im_info)

    def _head(self, features: jax.Array, rois: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.roi_pool5(features, rois).reshape(len(rois), -1)
        x = self.drop6(self.relu6(self.fc6(x)))
        x = self.drop7(self.relu7(self.fc7(x)))
        return self.cls_score(x), self.bbox_pred(x)

    def _named(self, blobs: Blobs) -> Blobs:
        """Record each of a layer's outputs under its field's name."""
        return blobs._make(map(self.record, blobs._fields, blobs))


def _two_classes(scores: jax.Array) -> jax.Array:
    """`(1, 2 * anchors, rows, columns)` with background and object alone on axis 1."""
    return scores.reshape(1, 2, -1, scores.shape[-1])


def _require_an_anchor_inside(settings: Settings) -> None:
    """Only anchors inside the picture are labelled, and a mean over no labels is NaN."""
    anchors = boxes.base_anchors(settings.scales)
    far_corner = anchors[:, 2:] - anchors[:, :2] // boxes.STRIDE * boxes.STRIDE
    if not (far_corner < np.array(settings.picture[::-1])).all(1).any():
        raise ValueError(
            f"No anchor of scales {settings.scales} fits a picture of {settings.picture}. "
            "Give smaller scales."
        )
