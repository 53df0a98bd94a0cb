"""Faster R-CNN (Ren et al., 2015) with fixed shapes, on pictures that its data layer draws."""

from examples.faster_rcnn.evaluation import Score, evaluate
from examples.faster_rcnn.network import Detections, FasterRCNN
from examples.faster_rcnn.settings import NARROW, Settings
from examples.faster_rcnn.shapes import CLASSES, Shapes
from examples.faster_rcnn.training import train

__all__ = [
    "CLASSES",
    "NARROW",
    "Detections",
    "FasterRCNN",
    "Score",
    "Settings",
    "Shapes",
    "evaluate",
    "train",
]
