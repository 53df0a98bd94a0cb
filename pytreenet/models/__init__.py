"""Well-known architectures, to train from scratch or to load with `from_pretrained`."""

from pytreenet.models._generation import generate
from pytreenet.models.gpt2 import GPT2
from pytreenet.models.llama import Llama
from pytreenet.models.resnet import ResNet
from pytreenet.models.vit import ViT

__all__ = ["GPT2", "Llama", "ResNet", "ViT", "generate"]
