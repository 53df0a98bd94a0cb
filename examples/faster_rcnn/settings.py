"""The network's sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The defaults are those of VGG_CNN_M_1024, trained end to end."""

    picture: tuple[int, int] = (500, 1000)  # height, width
    sides: tuple[int, int] = (96, 400)  # of a shape: least, most
    conv: tuple[int, int, int] = (96, 256, 512)  # channels of conv1, conv2, and conv3 to conv5
    freeze_conv1: bool = True
    rpn: int = 256
    fc: tuple[int, int] = (4096, 1024)
    dropout: float = 0.5
    scales: tuple[int, ...] = (8, 16, 32)  # of the anchors, in cells of 16 pixels
    anchor_samples: int = 256
    proposals: tuple[int, int] = (12_000, 2_000)  # before and after NMS, in training
    test_proposals: tuple[int, int] = (6_000, 300)
    roi_samples: int = 128


# It starts from random weights, so conv1 trains too, and it never sees a picture twice, so it needs
# no dropout.
NARROW = Settings(
    picture=(128, 160),
    sides=(32, 80),
    conv=(16, 32, 64),
    freeze_conv1=False,
    rpn=64,
    fc=(128, 128),
    dropout=0.0,
    scales=(2, 3, 4),
    anchor_samples=64,
    proposals=(300, 64),
    test_proposals=(300, 32),
    roi_samples=32,
)
