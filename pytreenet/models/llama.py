"""Llama (Touvron et al., 2023): a causal transformer with rotary positions and a gated MLP."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.nn.initializers import normal, zeros

from pytreenet import nn
from pytreenet._base import divisible
from pytreenet.extend import check_flag, check_int, check_number
from pytreenet.models import _generation, _llama_config, _pretrained
from pytreenet.models._hub import Source
from pytreenet.models._prompts import as_mask
from pytreenet.models._shared import require_heads
from pytreenet.nn import functional as F


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias, weight_init=normal(0.02), bias_init=zeros)


class Attention(nn.Module):
    """Causal self-attention, in which each head of keys and values serves a group of queries."""

    def __init__(
        self,
        width: int,
        num_heads: int,
        num_key_value_heads: int,
        rotary_emb: nn.RotaryEmbedding,
        context: int,
        bias: bool,
        dropout: float,
    ) -> None:
        self.num_heads, self.num_key_value_heads = num_heads, num_key_value_heads
        self.dropout = dropout
        size = rotary_emb.head_dim
        self.q_proj = _linear(width, num_heads * size, bias)
        self.k_proj = _linear(width, num_key_value_heads * size, bias)
        self.v_proj = _linear(width, num_key_value_heads * size, bias)
        self.o_proj = _linear(num_heads * size, width, bias)
        self.rotary_emb = rotary_emb
        self.cache = nn.KVCache(context)

    def forward(self, x: jax.Array, positions: jax.Array, mask: jax.Array | None = None) -> Any:
        q = _split_heads(self.q_proj(x), self.num_heads)
        k = _split_heads(self.k_proj(x), self.num_key_value_heads)
        v = _split_heads(self.v_proj(x), self.num_key_value_heads)
        q, k = self.rotary_emb(q, positions), self.rotary_emb(k, positions)
        y = self.cache(q, k, v, mask, self.dropout if self.training else 0.0).swapaxes(-2, -3)
        return self.o_proj(y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1]))


def _split_heads(x: jax.Array, heads: int) -> jax.Array:
    """Reshape `(..., time, width)` to `(..., heads, time, width / heads)`."""
    split: jax.Array = divisible(x, heads).reshape(*x.shape[:-1], heads, x.shape[-1] // heads)
    return split.swapaxes(-2, -3)


class MLP(nn.Module):
    """Two linear layers, between which the SiLU of a third one gates each feature."""

    def __init__(self, width: int, inner: int, bias: bool) -> None:
        self.gate_proj = _linear(width, inner, bias)
        self.up_proj = _linear(width, inner, bias)
        self.down_proj = _linear(inner, width, bias)

    def forward(self, x: jax.Array) -> Any:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Attention and then the MLP, each normalised first and added to its input."""

    def __init__(self, self_attn: Attention, mlp: MLP, width: int, eps: float) -> None:
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = mlp

    def forward(self, x: jax.Array, positions: jax.Array, mask: jax.Array | None = None) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), positions, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """The next token's logits `(..., time, vocab_size)` at each of the ids `(..., time)`.

    The arguments have the names of transformers' config, and the default sizes are those of the
    first Llama with 7 billion weights. Weights start normal with deviation 0.02.

    Arguments:

    - `vocab_size`: the number of different tokens.
    - `hidden_size`, `intermediate_size`: the width of the model, and that inside each MLP.
    - `num_hidden_layers`: the number of blocks.
    - `num_attention_heads`, `num_key_value_heads`: the heads of queries, and those of keys and
      values, which by default are as many.
    - `head_dim`: the size of a head, by default `hidden_size / num_attention_heads`.
    - `max_position_embeddings`: the context, which is the most tokens that the model takes.
    - `rms_norm_eps`: the `eps` of every `nn.RMSNorm`.
    - `rope_theta`, `rope_scaling`: the `base` and the `scaling` of `nn.RotaryEmbedding`.
    - `attention_bias`, `mlp_bias`: whether the linear layers of each part have biases.
    - `attention_dropout`: the share of attention weights that training drops.
    - `tie_word_embeddings`: whether the head shares the embedding's weight.
    - `eos_token_id`: the token that ends a generated text, or a list of several.

    >>> sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    >>> model = ptn.models.Llama(11, num_hidden_layers=1, num_key_value_heads=1, **sizes).init(0)
    >>> model(jnp.array([[3, 1, 4]])).shape
    (1, 3, 11)
    """

    def __init__(
        self,
        vocab_size: int = 32000,
        *,
        hidden_size: int = 4096,
        intermediate_size: int = 11008,
        num_hidden_layers: int = 32,
        num_attention_heads: int = 32,
        num_key_value_heads: int | None = None,
        head_dim: int | None = None,
        max_position_embeddings: int = 2048,
        rms_norm_eps: float = 1e-6,
        rope_theta: float = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        attention_bias: bool = False,
        mlp_bias: bool = False,
        attention_dropout: float = 0.0,
        tie_word_embeddings: bool = False,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> None:
        width = check_int(hidden_size, "hidden_size")
        inner = check_int(intermediate_size, "intermediate_size")
        heads = check_int(num_attention_heads, "num_attention_heads")
        key_heads = heads if num_key_value_heads is None else num_key_value_heads
        require_heads(heads, key_heads, "num_attention_heads", "num_key_value_heads")
        if head_dim is None:
            require_heads(width, heads, "hidden_size", "num_attention_heads")
        size = width // heads if head_dim is None else head_dim
        context = check_int(max_position_embeddings, "max_position_embeddings")
        eps = check_number(rms_norm_eps, "rms_norm_eps", 0)
        base = check_number(rope_theta, "rope_theta", 1)
        dropout = check_number(attention_dropout, "attention_dropout", 0, 1)
        attention_bias = check_flag(attention_bias, "attention_bias")
        mlp_bias = check_flag(mlp_bias, "mlp_bias")
        vocab_size = check_int(vocab_size, "vocab_size")
        self.eos_token_id = _generation.check_eos_token_id(eos_token_id, vocab_size)

        def block() -> Block:
            rope = nn.RotaryEmbedding(size, base, scaling=rope_scaling)
            attn = Attention(width, heads, int(key_heads), rope, context, attention_bias, dropout)
            return Block(attn, MLP(width, inner, mlp_bias), width, eps)

        self.embed_tokens = nn.Embedding(vocab_size, width, weight_init=normal(0.02))
        self.layers = [block() for _ in range(check_int(num_hidden_layers, "num_hidden_layers"))]
        self.norm = nn.RMSNorm(width, eps)
        self.lm_head = _linear(width, vocab_size, bias=False)
        self.counter = nn.KVCache(context)  # This one stores nothing, and only counts the tokens.
        if check_flag(tie_word_embeddings, "tie_word_embeddings"):
            self.tie("lm_head.weight", "embed_tokens.weight")

    @property
    def vocab_size(self) -> int:
        for layer in self.embed_tokens.modules():  # The embedding may have been wrapped.
            if isinstance(layer, nn.Embedding):
                return layer.num_embeddings
        raise AttributeError("embed_tokens holds no nn.Embedding, so the vocab_size is unknown.")

    @property
    def max_position_embeddings(self) -> int:
        return self.counter.capacity

    def forward(self, input_ids: Any, attention_mask: Any = None) -> Any:
        """`attention_mask` is 0 at padding, which takes no position and which no token sees."""
        x = self.embed_tokens(input_ids)
        time = x.shape[-2] if x.ndim >= 2 else 0
        # In an exported model the time may be a symbol, whose size nobody knows yet.
        if isinstance(time, int) and not 0 < time <= self.max_position_embeddings:
            raise ValueError(
                f"Expected ids of shape (..., time), with time from 1 to the context of "
                f"{self.max_position_embeddings}, got {x.shape[:-1]}."
            )
        self._require_caches_started_together()
        if attention_mask is None:
            positions, mask = self.counter.positions(time), None
            self.counter.advance(time)
        elif self.counter.is_started:
            raise ValueError(
                "A model whose caches have started takes no attention_mask. Pad on the right, and "
                "truncate each cache to the lengths of the rows."
            )
        else:
            real = as_mask(attention_mask, x.shape[:-1])
            # A token's position is the number of real tokens before it.
            positions, mask = jnp.maximum(real.cumsum(-1) - 1, 0), real[..., None, None, :]
        for block in self.layers:
            x = block(x, positions, mask)
        return self.lm_head(self.norm(x))

    def _require_caches_started_together(self) -> None:
        caches = (each for each in self.modules() if isinstance(each, nn.KVCache))
        if len({cache.is_started for cache in caches}) > 1:
            raise ValueError(
                "Some of this Llama's caches have started and some have not, so its positions "
                "would be wrong. Start all of them, counter too, with model.apply(lambda layer: "
                "layer.start() if isinstance(layer, nn.KVCache) else None)."
            )

    generate = _generation.generate

    @classmethod
    def from_pretrained(
        cls, source: Source, *, revision: str | None = None, dtype: Any = jnp.float32
    ) -> Self:
        """A model such as "HuggingFaceTB/SmolLM2-135M-Instruct", or its folder, in eval mode.

        Each weight is cast to `dtype` as it is read, so `jnp.bfloat16` halves the memory. The end
        tokens come from generation_config.json if that names any, and otherwise from config.json.
        """
        return _pretrained.load(
            cls,
            source,
            revision,
            _llama_config.arguments_from_config,
            _rename_stored_array,
            dtype=dtype,
            has_generation_config=True,
        )

    def save_pretrained(self, folder: Source) -> None:
        """Write a folder for `from_pretrained`, or for transformers' `LlamaForCausalLM`.

        The head may be untied, and blocks may have been removed. Any change that the config of
        transformers cannot tell is refused. A generation_config.json that is in the folder already
        keeps its other options, and gets this model's end tokens.
        """
        _pretrained.save(
            self,
            Llama,
            folder,
            _config_of,
            _llama_config.arguments_from_config,
            functools.partial(_published_name, self),
            has_generation_config=True,
        )


def _config_of(model: Llama) -> dict[str, Any]:
    """The config in the form of transformers 4, which version 5 reads too."""
    tokens = _pretrained.layer_at(model, "embed_tokens", nn.Embedding)
    _pretrained.layer_at(model, "lm_head", nn.Linear)
    attention = _pretrained.layer_at(model, "layers.0.self_attn", Attention)
    queries = _pretrained.layer_at(model, "layers.0.self_attn.q_proj", nn.Linear)
    rope = _pretrained.layer_at(model, "layers.0.self_attn.rotary_emb", nn.RotaryEmbedding)
    gate = _pretrained.layer_at(model, "layers.0.mlp.gate_proj", nn.Linear)
    end = model.eos_token_id
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": _pretrained.dtype_name(model),
        "vocab_size": tokens.num_embeddings,
        "hidden_size": tokens.embedding_dim,
        "intermediate_size": gate.out_features,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": attention.num_heads,
        "num_key_value_heads": attention.num_key_value_heads,
        "head_dim": rope.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": model.max_position_embeddings,
        "rms_norm_eps": _pretrained.layer_at(model, "norm", nn.RMSNorm).eps,
        "rope_theta": rope.base,
        "rope_scaling": None if rope.scaling is None else dict(rope.scaling),
        "attention_bias": queries.bias is not None,
        "mlp_bias": gate.bias is not None,
        "attention_dropout": attention.dropout,
        "tie_word_embeddings": _is_tied(model),
        "bos_token_id": None,  # The tokenizer knows it, and transformers would assume 1.
        "eos_token_id": list(end) if isinstance(end, Sequence) else end,
    }


# Old files hold each layer's rotary frequencies, which this model computes instead.
_STORED_FREQUENCIES = re.compile(r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq")


def _rename_stored_array(name: str) -> str | None:
    """Our name for an array in a published file, or None to skip the array."""
    name = name.removeprefix("model.")
    return None if _STORED_FREQUENCIES.fullmatch(name) else name


def _published_name(model: Llama, name: str) -> str | None:
    """The name of transformers for an array. It stores a tied head only as the embedding."""
    if name != "lm_head.weight":
        return f"model.{name}"
    return None if _is_tied(model) else name


def _is_tied(model: Llama) -> bool:
    return model.lm_head.weight is model.embed_tokens.weight
