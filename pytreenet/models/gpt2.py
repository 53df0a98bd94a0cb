"""GPT-2 (Radford et al., 2019): a causal transformer that predicts each next token."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.nn.initializers import normal, zeros

from pytreenet import nn
from pytreenet.extend import check_int, check_number, has_hooks
from pytreenet.models import _generation, _pretrained
from pytreenet.models._hub import Source
from pytreenet.models._prompts import as_mask
from pytreenet.models._shared import MultiHead, require_heads
from pytreenet.nn import functional as F


def _linear(inputs: int, outputs: int, scale: float = 1.0, bias: bool = True) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias, weight_init=normal(0.02 * scale), bias_init=zeros)


class Attention(MultiHead):
    """Self-attention. With a cache, it also sees the keys and values of earlier calls."""

    def __init__(self, width: int, num_heads: int, dropout: float, out_scale: float) -> None:
        super().__init__(num_heads, dropout)
        self.c_attn = _linear(width, 3 * width)
        self.c_proj = _linear(width, width, out_scale)
        # In `generate`, `key_cache` holds the keys and the values. `value_cache` is never used. It
        # stays so that a new model has the same tree structure as one from a stored pickle.
        self.key_cache: nn.KVCache | None = None
        self.value_cache = None

    def forward(self, x: jax.Array, mask: jax.Array | None) -> Any:
        q, k, v = map(self.split, jnp.split(self.c_attn(x), 3, axis=-1))
        cache = self.key_cache
        if cache is not None and mask is None:
            return self.c_proj(self.join(cache(q, k, v)))
        if cache is not None:
            cache.update(k, v)
            k, v = cache.keys, cache.values
        return self.c_proj(self.attend(q, k, v, mask))


class MLP(nn.Module):
    """Two linear layers around the tanh form of GELU."""

    def __init__(self, width: int, inner: int, out_scale: float) -> None:
        self.c_fc = _linear(width, inner)
        self.c_proj = _linear(inner, width, out_scale)

    def forward(self, x: jax.Array) -> Any:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    """Attention and then the MLP, each normalised first and added to its input."""

    def __init__(self, attn: Attention, mlp: MLP, width: int, dropout: float, eps: float) -> None:
        self.ln_1 = nn.LayerNorm(width, eps)
        self.attn = attn
        self.ln_2 = nn.LayerNorm(width, eps)
        self.mlp = mlp
        self.drop = nn.Dropout(dropout)

    def forward(self, x: jax.Array, mask: jax.Array | None) -> Any:
        x = x + self.drop(self.attn(self.ln_1(x), mask))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(_generation.GetsCachesLate):
    """The next token's logits `(..., time, vocab_size)` at each of the ids `(..., time)`.

    The defaults are the smallest GPT-2, under the names of transformers' config. Weights start
    normal with deviation 0.02, over `sqrt(2 * n_layer)` where they write to the residual stream.

    >>> model = ptn.models.GPT2(11, n_positions=32, n_embd=8, n_layer=1, n_head=2).init(0)
    >>> model.eval()(jnp.array([[3, 1, 4]])).shape
    (1, 3, 11)
    >>> model.generate([[3, 1, 4], [1, 5]], max_new_tokens=6).shape
    (2, 6)
    """

    def __init__(
        self,
        vocab_size: int = 50257,
        *,
        n_positions: int = 1024,
        n_embd: int = 768,
        n_layer: int = 12,
        n_head: int = 12,
        n_inner: int | None = None,
        resid_pdrop: float = 0.1,
        embd_pdrop: float = 0.1,
        attn_pdrop: float = 0.1,
        layer_norm_epsilon: float = 1e-5,
        tie_word_embeddings: bool = True,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> None:
        require_heads(n_embd, n_head, "n_embd", "n_head")
        attn_pdrop = check_number(attn_pdrop, "attn_pdrop", 0, 1)
        out_scale = 1 / math.sqrt(2 * check_int(n_layer, "n_layer"))
        vocab_size = check_int(vocab_size, "vocab_size")
        self.n_positions = check_int(n_positions, "n_positions")
        self.eos_token_id = _generation.check_eos_token_id(eos_token_id, vocab_size)

        def block() -> Block:
            attn = Attention(n_embd, n_head, attn_pdrop, out_scale)
            mlp = MLP(n_embd, 4 * n_embd if n_inner is None else n_inner, out_scale)
            return Block(attn, mlp, n_embd, resid_pdrop, layer_norm_epsilon)

        self.wte = nn.Embedding(vocab_size, n_embd, weight_init=normal(0.02))
        self.wpe = nn.Embedding(n_positions, n_embd, weight_init=normal(0.02))
        self.drop = nn.Dropout(embd_pdrop)
        self.h = [block() for _ in range(n_layer)]
        self.ln_f = nn.LayerNorm(n_embd, layer_norm_epsilon)
        self.lm_head = _linear(n_embd, vocab_size, bias=False)
        self.mask_cache: nn.KVCache | None = None  # In `generate`, this counts the tokens.
        if tie_word_embeddings:
            self.tie("lm_head.weight", "wte.weight")

    @property
    def vocab_size(self) -> int:
        return self.wte.num_embeddings

    def forward(self, input_ids: Any, attention_mask: Any = None) -> Any:
        """`attention_mask` is 0 at padding, which takes no position and which no token sees."""
        x = self.wte(input_ids)
        if x.ndim < 2 or not 0 < x.shape[-2] <= self.n_positions:
            raise ValueError(
                f"Expected ids of shape (..., time), with time from 1 to the context of "
                f"{self.n_positions}, got {x.shape[:-1]}."
            )
        shape, counter = x.shape[:-1], self.mask_cache
        mask: jax.Array | None
        if counter is None:
            positions, mask = _positions_and_mask(as_mask(attention_mask, shape))
        else:
            positions = jnp.broadcast_to(counter.positions(shape[-1]), shape)
            mask = self._mask_for_users_code(positions, counter.capacity)
            counter.advance(shape[-1])
        x = self.drop(x + self.wpe(positions))
        for block in self.h:
            x = block(x, mask)
        if counter is not None and shape[-1] > 1 and _is_hooked(self.lm_head):
            # `generate` is reading a prompt, and drops these logits. A hook on the head should see
            # only those from which a token is chosen.
            return jnp.zeros((*shape, self.vocab_size), x.dtype)
        return self.lm_head(self.ln_f(x))

    def _mask_for_users_code(self, positions: jax.Array, capacity: int) -> jax.Array | None:
        """The caches are faster with no mask. But a user's hook or layer may read or change it."""
        if _generation.has_only_our_layers(self) and not _is_hooked(self.h):
            return None
        keys = jnp.expand_dims(jnp.arange(capacity), range(positions.ndim + 1))
        return keys <= positions[..., None, :, None]

    def _add_caches(self) -> None:
        for module in self.modules():
            if isinstance(module, Attention):
                module.key_cache = nn.KVCache(self.n_positions)
        self.mask_cache = nn.KVCache(self.n_positions)

    generate = _generation.generate

    @classmethod
    def from_pretrained(cls, source: Source, *, revision: str | None = None) -> Self:
        """A language model such as "distilbert/distilgpt2", or its folder, in eval mode."""
        return _pretrained.load(
            cls,
            source,
            revision,
            _arguments_from_config,
            _rename_stored_array,
            _STORED_TRANSPOSED.fullmatch,
        )

    def save_pretrained(self, folder: Source) -> None:
        """Write a folder for `from_pretrained`, or for transformers' `GPT2LMHeadModel`.

        The head may be untied, and blocks may have been removed. Any change that the config of
        transformers cannot tell is refused.
        """
        _pretrained.save(
            self,
            GPT2,
            folder,
            _config_of,
            _arguments_from_config,
            functools.partial(_published_name, self),
            _STORED_TRANSPOSED.fullmatch,
        )


def _is_hooked(part: Any) -> bool:
    return isinstance(part, nn.Module) and any(map(has_hooks, part.modules()))


def _positions_and_mask(real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A token sees the real tokens up to itself, and its position is the number of those before."""
    steps = jnp.arange(real.shape[-1])
    causal = steps[None, :] <= steps[:, None]
    visible = real[..., None, :] & jnp.expand_dims(causal, range(real.ndim - 1))
    return jnp.maximum(visible.sum(-1) - 1, 0), visible[..., None, :, :]


def _config_of(model: GPT2) -> dict[str, Any]:
    tokens = _pretrained.layer_at(model, "wte", nn.Embedding)
    _pretrained.layer_at(model, "lm_head", nn.Linear)
    first, end = _pretrained.layer_at(model, "h.0", Block), model.eos_token_id
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "dtype": _pretrained.dtype_name(model),
        "vocab_size": tokens.num_embeddings,
        "n_positions": model.n_positions,
        "n_embd": tokens.embedding_dim,
        "n_layer": len(model.h),
        "n_head": first.attn.num_heads,
        "n_inner": _pretrained.layer_at(model, "h.0.mlp.c_fc", nn.Linear).out_features,
        "activation_function": "gelu_new",
        "resid_pdrop": _pretrained.dropout_rate(first.drop),
        "embd_pdrop": _pretrained.dropout_rate(model.drop),
        "attn_pdrop": first.attn.dropout,
        "layer_norm_epsilon": _pretrained.layer_at(model, "ln_f", nn.LayerNorm).eps,
        "tie_word_embeddings": _is_tied(model),
        "bos_token_id": end if isinstance(end, int) else None,  # GPT-2 has one token for both.
        "eos_token_id": list(end) if isinstance(end, Sequence) else end,
    }


def _arguments_from_config(config: _pretrained.Config) -> dict[str, Any]:
    config.require_transformers("gpt2", "GPT2LMHeadModel")
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("n_special", 0)
    # Attention scores are always float32 here, so `reorder_and_upcast_attn` changes nothing. The
    # other options are obsolete, or belong to other heads.
    config.ignore("reorder_and_upcast_attn n_ctx predict_special_tokens summary_*")
    config.limit_layers("n_layer")
    arguments = config.take_present(
        "vocab_size",
        "n_positions",
        "n_embd",
        "n_layer",
        "n_head",
        "n_inner",
        "resid_pdrop",
        "embd_pdrop",
        "attn_pdrop",
        "layer_norm_epsilon",
        "tie_word_embeddings",
    )
    end = config.take("eos_token_id", 50256)
    vocab_size = arguments.get("vocab_size", 50257)
    return arguments | {"eos_token_id": _pretrained.reachable(end, vocab_size)}


# Published files may hold each layer's causal mask, which this model computes instead.
_STORED_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
# Published files store these weights as (in, out), and `nn.Linear` needs (out, in).
_STORED_TRANSPOSED = re.compile(r"h\.\d+\.\w+\.c_\w+\.weight")


def _rename_stored_array(name: str) -> str | None:
    """Our name for an array in a published file, or None to skip the array."""
    name = name.removeprefix("transformer.")
    return None if _STORED_MASK.fullmatch(name) else name


def _published_name(model: GPT2, name: str) -> str | None:
    """The name of transformers for an array. It stores a tied head only as the embedding."""
    if name != "lm_head.weight":
        return f"transformer.{name}"
    return None if _is_tied(model) else name


def _is_tied(model: GPT2) -> bool:
    return model.lm_head.weight is model.wte.weight
