"""Residual networks (He, Zhang, Ren and Sun, 2015), with torchvision's layers and names."""

from typing import Any, Self

import jax

from pytreenet import nn
from pytreenet.models import _pretrained
from pytreenet.models._hub import Source
from pytreenet.models._shared import as_images
from pytreenet.nn import functional as F

_HE_NORMAL = jax.nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, weight_init=_HE_NORMAL)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    """Two 3x3 convolutions, added to the input."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: jax.Array) -> jax.Array:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    """A 1x1, a 3x3 and a 1x1 convolution, added to the input.

    The 3x3 convolution has a quarter of the output channels, and takes the stride.
    """

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        width = outputs // 4
        self.conv1 = _conv(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _conv(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: jax.Array) -> jax.Array:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


# Each depth has a kind of block, the first stage's output channels, and each stage's block count.
_DESIGNS = {
    18: (BasicBlock, 64, (2, 2, 2, 2)),
    34: (BasicBlock, 64, (3, 4, 6, 3)),
    50: (Bottleneck, 256, (3, 4, 6, 3)),
    101: (Bottleneck, 256, (3, 4, 23, 3)),
    152: (Bottleneck, 256, (3, 8, 36, 3)),
}


def _stage(block: Any, blocks: int, inputs: int, outputs: int, stride: int) -> nn.Sequential:
    rest = [block(outputs, outputs, 1) for _ in range(blocks - 1)]
    return nn.Sequential(block(inputs, outputs, stride), *rest)


class ResNet(nn.Module):
    """Logits `(batch, num_classes)` for images `(batch, in_channels, height, width)` of any size.

    `depth` is 18, 34, 50, 101 or 152. Convolutions start He normal, by their fan-out.

    >>> ptn.models.ResNet(50, num_classes=10).fc
    Linear(in_features=2048, out_features=10, bias=True) [uninitialised]
    """

    def __init__(self, depth: int, num_classes: int = 1000, in_channels: int = 3) -> None:
        if not isinstance(depth, int) or depth not in _DESIGNS:
            raise ValueError(f"depth must be one of {tuple(_DESIGNS)}, not {depth!r}.")
        block, width, blocks = _DESIGNS[depth]
        self.conv1 = _conv(in_channels, 64, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(block, blocks[0], 64, width, stride=1)
        self.layer2 = _stage(block, blocks[1], width, 2 * width, stride=2)
        self.layer3 = _stage(block, blocks[2], 2 * width, 4 * width, stride=2)
        self.layer4 = _stage(block, blocks[3], 4 * width, 8 * width, stride=2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(8 * width, num_classes)

    def forward(self, images: Any) -> Any:
        x = self.maxpool(F.relu(self.bn1(self.conv1(as_images(images)))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x)[..., 0, 0])

    @classmethod
    def from_pretrained(cls, source: Source, *, revision: str | None = None) -> Self:
        """A model in timm's format, such as "timm/resnet18.a1_in1k" or a folder, in eval mode."""
        return _pretrained.load(cls, source, revision, _arguments_from_config)

    def save_pretrained(self, folder: Source) -> None:
        """Write a folder for `from_pretrained`, or for `timm.create_model(f"local-dir:{folder}")`.

        `fc` and `conv1` may have new sizes. Any change that timm's config cannot tell is refused.
        """
        _pretrained.save(self, ResNet, folder, _config_of, _arguments_from_config)


def _config_of(model: ResNet) -> dict[str, Any]:
    stages = model.layer1, model.layer2, model.layer3, model.layer4
    counts = tuple(map(len, stages))
    block = Bottleneck if hasattr(model.layer1[0], "conv3") else BasicBlock
    depths: dict[Any, int] = {(design[0], design[2]): depth for depth, design in _DESIGNS.items()}
    if (block, counts) not in depths:
        raise ValueError(f"no ResNet has stages of {counts} {block.__name__}s.")
    head = _pretrained.layer_at(model, "fc", nn.Linear)
    channels = _pretrained.layer_at(model, "conv1", nn.Conv2d).in_channels
    return {
        "architecture": f"resnet{depths[block, counts]}",
        "num_classes": head.out_features,
        "num_features": head.in_features,
        "global_pool": "avg",
        "model_args": {"in_chans": channels},
        "pretrained_cfg": {
            "num_classes": head.out_features,
            "input_size": [channels, 224, 224],
            "first_conv": "conv1",
            "classifier": "fc",
        },
    }


def _arguments_from_config(config: _pretrained.Config) -> dict[str, Any]:
    if "architecture" not in config.options:
        raise NotImplementedError(
            "its config is not in timm's format. Choose a model such as timm/resnet50.a1_in1k."
        )
    depths = {f"resnet{depth}": depth for depth in _DESIGNS}
    depth = depths[config.require("architecture", *depths)]
    config.require("global_pool", "avg")
    config.ignore("num_features label_names label_descriptions")
    # This says how to prepare the images, which is the caller's part. timm's oldest configs have
    # its entries at the top.
    if "pretrained_cfg" in config.options:
        preparation = config.take_section("pretrained_cfg").options
    else:
        preparation = config.options
        config.ignore(_PREPARATION_OPTIONS)
    classes = config.take("num_classes", preparation.get("num_classes", 1000))
    channels, *_ = preparation.get("input_size") or [3]

    arguments = config.take_section("model_args")  # These go to timm's constructor.
    classes, channels = arguments.take("num_classes", classes), arguments.take("in_chans", channels)
    for name, default in _TIMM_DEFAULTS.items():
        arguments.require(name, default, None)
    arguments.ignore("drop_rate drop_path_rate drop_block_rate zero_init_last")  # for training
    arguments.refuse_unread()
    return {"depth": depth, "num_classes": classes, "in_channels": channels}


_PREPARATION_OPTIONS = """
    tag url hf_hub_id custom_load *input_size interpolation *crop_pct crop_mode mean std *pool_size
    first_conv classifier labels license origin_url paper_*
"""

# timm's ResNet is ours only while these arguments have their default values.
_TIMM_DEFAULTS = {
    "global_pool": "avg",
    "output_stride": 32,
    "cardinality": 1,
    "base_width": 64,
    "stem_width": 64,
    "stem_type": "",
    "replace_stem_pool": False,
    "block_reduce_first": 1,
    "down_kernel_size": 1,
    "avg_down": False,
    "channels": [64, 128, 256, 512],
    "act_layer": "relu",
}
