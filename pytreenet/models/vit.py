"""The Vision Transformer (Dosovitskiy et al., 2020): a transformer over an image's patches."""

import re
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.nn.initializers import truncated_normal, zeros

from pytreenet import nn
from pytreenet._base import sharded_like
from pytreenet.extend import check_int, check_number, check_sizes
from pytreenet.models import _pretrained
from pytreenet.models._hub import Source
from pytreenet.models._shared import MultiHead, as_images, require_heads
from pytreenet.nn import functional as F

_SMALL_NORMAL = truncated_normal(0.02)


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias, weight_init=_SMALL_NORMAL, bias_init=zeros)


class Attention(MultiHead):
    """Self-attention in which every token sees every other."""

    def __init__(self, width: int, num_heads: int, dropout: float, qkv_bias: bool) -> None:
        super().__init__(num_heads, dropout)
        self.query = _linear(width, width, qkv_bias)
        self.key = _linear(width, width, qkv_bias)
        self.value = _linear(width, width, qkv_bias)
        self.proj = _linear(width, width)

    def forward(self, x: jax.Array) -> Any:
        q, k, v = (self.split(layer(x)) for layer in (self.query, self.key, self.value))
        return self.proj(self.attend(q, k, v))


class Block(nn.Module):
    """Attention and then a two-layer network, each normalised first and added to its input."""

    def __init__(self, attn: Attention, width: int, inner: int, dropout: float, eps: float) -> None:
        self.norm1 = nn.LayerNorm(width, eps)
        self.attn = attn
        self.norm2 = nn.LayerNorm(width, eps)
        self.fc1 = _linear(width, inner)
        self.fc2 = _linear(inner, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: jax.Array) -> Any:
        x = x + self.drop(self.attn(self.norm1(x)))
        return x + self.drop(self.fc2(F.gelu(self.fc1(self.norm2(x)))))


class ViT(nn.Module):
    """Logits `(..., num_classes)` for images `(..., num_channels, *image_size)`.

    The defaults are ViT-Base/16, under the names of transformers' config. Weights start normal
    with deviation 0.02, cut off at twice that, and biases at zero.

    >>> model = ptn.models.ViT(8, 4, hidden_size=12, num_hidden_layers=1, num_classes=5)
    >>> model.init(0)(jnp.ones((2, 3, 8, 8))).shape
    (2, 5)
    """

    def __init__(
        self,
        image_size: int | tuple[int, int] = 224,
        patch_size: int | tuple[int, int] = 16,
        *,
        num_classes: int = 1000,
        num_channels: int = 3,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        intermediate_size: int = 3072,
        hidden_dropout_prob: float = 0.0,
        attention_probs_dropout_prob: float = 0.0,
        layer_norm_eps: float = 1e-12,
        qkv_bias: bool = True,
    ) -> None:
        require_heads(hidden_size, num_attention_heads, "hidden_size", "num_attention_heads")
        attn_dropout = check_number(
            attention_probs_dropout_prob, "attention_probs_dropout_prob", 0, 1
        )
        self.image_size = check_sizes(image_size, "image_size", 2)
        patch = check_sizes(patch_size, "patch_size", 2)
        rows, spare_height = divmod(self.image_size[0], patch[0])
        columns, spare_width = divmod(self.image_size[1], patch[1])
        if spare_height or spare_width:
            raise ValueError(
                f"image_size, {image_size}, must be a multiple of patch_size, {patch_size}."
            )

        def block() -> Block:
            attn = Attention(hidden_size, num_attention_heads, attn_dropout, qkv_bias)
            return Block(attn, hidden_size, intermediate_size, hidden_dropout_prob, layer_norm_eps)

        self.cls_token = nn.Parameter(shape=(1, 1, hidden_size), init=_SMALL_NORMAL)
        self.pos_embed = nn.Parameter(
            shape=(1, 1 + rows * columns, hidden_size), init=_SMALL_NORMAL
        )
        self.patch_embed = nn.Conv2d(
            num_channels,
            hidden_size,
            patch,
            stride=patch,
            weight_init=_SMALL_NORMAL,
            bias_init=zeros,
        )
        self.drop = nn.Dropout(hidden_dropout_prob)
        depth = check_int(num_hidden_layers, "num_hidden_layers")
        self.blocks = nn.Sequential(*(block() for _ in range(depth)))
        self.norm = nn.LayerNorm(hidden_size, layer_norm_eps)
        self.head = _linear(hidden_size, num_classes)

    def forward(self, images: Any) -> Any:
        x = as_images(images)
        if x.shape[-2:] != self.image_size:
            height, width = self.image_size
            raise ValueError(
                f"Expected images of shape (..., channels, {height}, {width}), got {x.shape}. "
                "Resize them, with the channels first."
            )
        # The grid `(..., hidden, rows, columns)` becomes a sequence `(..., patches, hidden)`.
        patches = jax.lax.collapse(self.patch_embed(x), x.ndim - 2).swapaxes(-1, -2)
        cls_token = jnp.broadcast_to(self.cls_token[0], patches[..., :1, :].shape)
        x = jnp.concatenate([sharded_like(cls_token, patches), patches], axis=-2)
        positions = sharded_like(jnp.broadcast_to(self.pos_embed[0], x.shape), x)
        x = self.blocks(self.drop(x + positions))
        return self.head(self.norm(x[..., 0, :]))

    @classmethod
    def from_pretrained(cls, source: Source, *, revision: str | None = None) -> Self:
        """A classifier such as "google/vit-base-patch16-224", or its folder, in eval mode."""
        return _pretrained.load(cls, source, revision, _arguments_from_config, _rename_stored_array)

    def save_pretrained(self, folder: Source) -> None:
        """Write a folder for `from_pretrained`, or for transformers' `ViTForImageClassification`.

        `head` may have a new size, and blocks may have been removed. Any change that the config of
        transformers cannot tell is refused.
        """
        _pretrained.save(self, ViT, folder, _config_of, _arguments_from_config, _published_name)


def _config_of(model: ViT) -> dict[str, Any]:
    def as_size(sizes: tuple[int, ...]) -> int | list[int]:
        return sizes[0] if len(set(sizes)) == 1 else list(sizes)

    patches = _pretrained.layer_at(model, "patch_embed", nn.Conv2d)
    blocks = _pretrained.layer_at(model, "blocks", nn.Sequential)
    first = _pretrained.layer_at(model, "blocks.0", Block)
    classes = _pretrained.layer_at(model, "head", nn.Linear).out_features
    return {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "dtype": _pretrained.dtype_name(model),
        "image_size": as_size(model.image_size),
        "patch_size": as_size(patches.kernel_size),
        "num_channels": patches.in_channels,
        "hidden_size": patches.out_channels,
        "num_hidden_layers": len(blocks),
        "num_attention_heads": first.attn.num_heads,
        "intermediate_size": _pretrained.layer_at(model, "blocks.0.fc1", nn.Linear).out_features,
        "hidden_act": "gelu",
        "hidden_dropout_prob": _pretrained.dropout_rate(first.drop),
        "attention_probs_dropout_prob": first.attn.dropout,
        "layer_norm_eps": _pretrained.layer_at(model, "norm", nn.LayerNorm).eps,
        "qkv_bias": _pretrained.layer_at(model, "blocks.0.attn.query", nn.Linear).bias is not None,
        "id2label": {str(index): f"LABEL_{index}" for index in range(classes)},
        "label2id": {f"LABEL_{index}": index for index in range(classes)},
    }


def _arguments_from_config(config: _pretrained.Config) -> dict[str, Any]:
    config.require_transformers("vit", "ViTForImageClassification")
    config.require("hidden_act", "gelu")
    config.ignore("encoder_stride pooler_* tie_word_embeddings")  # Other heads use these.
    config.limit_layers("num_hidden_layers")
    labels = config.take("id2label", None)
    # The transformers library leaves the labels out when there are two classes.
    num_classes = len(labels) if labels else config.take("num_labels", 2)
    arguments = config.take_present(
        "image_size",
        "patch_size",
        "num_channels",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "layer_norm_eps",
        "qkv_bias",
    )
    return {"num_classes": num_classes, **arguments}


# These patterns turn the names of the transformers library into ours. They apply in this order.
# That library renamed a block's layers in its version 5, and a file may have either set of names.
_RENAMES = {
    r"^vit\.embeddings\.cls_token": "cls_token",
    r"^vit\.embeddings\.position_embeddings": "pos_embed",
    r"^vit\.embeddings\.patch_embeddings\.projection": "patch_embed",
    r"^vit\.(encoder\.layer|layers)\.": "blocks.",
    r"^vit\.layernorm": "norm",
    r"^classifier": "head",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.q_proj": "attn.query",
    r"attention\.k_proj": "attn.key",
    r"attention\.v_proj": "attn.value",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense|mlp\.fc1": "fc1",
    r"output\.dense|mlp\.fc2": "fc2",
}


def _rename_stored_array(name: str) -> str:
    for theirs, ours in _RENAMES.items():
        name = re.sub(theirs, ours, name)
    return name


# These patterns turn our names into those of transformers 4, which its version 5 also reads.
_PUBLISHED_NAMES = {
    r"^cls_token": "vit.embeddings.cls_token",
    r"^pos_embed": "vit.embeddings.position_embeddings",
    r"^patch_embed": "vit.embeddings.patch_embeddings.projection",
    r"^blocks": "vit.encoder.layer",
    r"^norm": "vit.layernorm",
    r"^head": "classifier",
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
    r"attn\.proj": "attention.output.dense",
    r"attn": "attention.attention",
    r"fc1": "intermediate.dense",
    r"fc2": "output.dense",
}


def _published_name(name: str) -> str:
    for ours, theirs in _PUBLISHED_NAMES.items():
        name = re.sub(ours, theirs, name)
    return name
