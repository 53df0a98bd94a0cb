"""The Transformer (Vaswani et al., 2017): its two kinds of layer, their stacks, and the whole."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pytreenet.extend import (
    Module,
    ModuleList,
    Undrawn,
    as_array,
    check_device,
    check_flag,
    check_floating_dtype,
    check_int,
    declare_parameter,
)
from pytreenet.nn._distributions import xavier_uniform
from pytreenet.nn.activation import by_name, relu
from pytreenet.nn.attention import MultiheadAttention
from pytreenet.nn.dropout import Dropout
from pytreenet.nn.linear import Linear
from pytreenet.nn.normalization import LayerNorm

Activation = str | Callable[..., Any]


class _TransformerLayer(Module):
    """A series of residual branches: one or two attentions, and then a feed-forward network.

    Branch `n` has the children `norm{n}` and `dropout{n}`, counting from 1.
    """

    _has_memory: ClassVar[bool] = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if check_int(d_model, "d_model") % check_int(nhead, "nhead"):
            raise ValueError(f"d_model, {d_model}, must be a multiple of nhead, {nhead}.")
        if activation is None:
            raise TypeError("activation must be a name or a function. For none, use nn.Identity().")
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        attention: dict[str, Any] = {"dropout": dropout, "batch_first": batch_first, **common}
        self.self_attn = MultiheadAttention(d_model, nhead, **attention)
        if self._has_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, **attention)
        self.linear1 = Linear(d_model, check_int(dim_feedforward, "dim_feedforward"), **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        self.norm_first = check_flag(norm_first, "norm_first")
        branches = (1, 2, 3) if self._has_memory else (1, 2)
        for branch in branches:
            setattr(self, f"norm{branch}", LayerNorm(d_model, layer_norm_eps, **common))
        for branch in branches:
            setattr(self, f"dropout{branch}", Dropout(dropout))
        self.activation: Any = by_name(activation)

    def _run_branches(self, input: Any, *attentions: Callable[[jax.Array], jax.Array]) -> jax.Array:
        x = as_array(input)
        for number, branch in enumerate([*attentions, self._feed_forward], 1):
            norm, drop = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            if self.norm_first:  # noqa: SIM108
                x = x + drop(branch(norm(x)))
            else:
                x = norm(x + drop(branch(x)))
        return x

    def _feed_forward(self, x: jax.Array) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def extra_repr(self) -> str:
        name = getattr(self.activation, "__name__", None)
        return f"norm_first={self.norm_first}" + (f", activation={name}" if name else "")


def _attention_branch(
    layer: Module, memory: Any, mask: Any, padding: Any, is_causal: bool
) -> Callable[[jax.Array], Any]:
    """Make a branch in which `layer` attends to `memory`, or to its own input if that is None."""

    def branch(x: jax.Array) -> Any:
        source = x if memory is None else memory
        masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
        outputs = layer(x, source, source, need_weights=False, **masks)
        return outputs[0]

    return branch


class TransformerEncoderLayer(_TransformerLayer):
    """Applies self-attention and then a feed-forward network, each as a residual branch.

        x = norm1(x + dropout(self_attn(x, x, x)))
        x = norm2(x + dropout(feed_forward(x)))
        feed_forward(x) = linear2(dropout(activation(linear1(x))))

    The input and the output are `(time, batch, d_model)`, or `(time, d_model)` for a single
    sequence. The masks are those of `MultiheadAttention`.

    Arguments:

    - `d_model`: the number of features in the input and in the output.
    - `nhead`: the number of attention heads. It must divide `d_model`.
    - `dim_feedforward`: the number of features between the two linear layers.
    - `dropout`: the probability for every dropout, including that of the attention weights. If it
      is above 0, a call in training mode needs `rng=`.
    - `activation`: a name such as "gelu", a function or a module.
    - `layer_norm_eps`: the `eps` of the layer norms.
    - `batch_first`: whether the input and the output are `(batch, time, d_model)`.
    - `norm_first`: whether each branch is `x = x + dropout(branch(norm(x)))` instead.
    - `bias`: whether the linear layers, the attention and the norms have biases.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> layer = nn.TransformerEncoderLayer(4, 2, dim_feedforward=4).init(0).eval()
    >>> layer(jnp.ones((3, 2, 4)), is_causal=True).shape
    (3, 2, 4)
    """

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> jax.Array:
        self_attention = _attention_branch(
            self.self_attn, None, src_mask, src_key_padding_mask, is_causal
        )
        return self._run_branches(src, self_attention)


class TransformerDecoderLayer(_TransformerLayer):
    """Applies self-attention, attention to an encoder's output, and a feed-forward network.

        x = norm1(x + dropout(self_attn(x, x, x)))
        x = norm2(x + dropout(multihead_attn(x, memory, memory)))
        x = norm3(x + dropout(feed_forward(x)))
        feed_forward(x) = linear2(dropout(activation(linear1(x))))

    The input `tgt` and the output are `(T, batch, d_model)`, and `memory` is `(S, batch, d_model)`.
    The self-attention is causal only with `tgt_is_causal=True` or a causal `tgt_mask`.

    Arguments:

    - `d_model`, `nhead`, `dim_feedforward`, `dropout`, `activation`, `layer_norm_eps`,
      `batch_first`, `norm_first`, `bias`, `device`, `dtype`: as for `TransformerEncoderLayer`.

    >>> layer = nn.TransformerDecoderLayer(4, 2, dim_feedforward=4).init(0).eval()
    >>> layer(jnp.ones((3, 2, 4)), jnp.ones((5, 2, 4)), tgt_is_causal=True).shape
    (3, 2, 4)
    """

    _has_memory = True

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> jax.Array:
        memory = as_array(memory, "memory")
        self_attention = _attention_branch(
            self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        )
        cross_attention = _attention_branch(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        return self._run_branches(tgt, self_attention, cross_attention)


class _LayerStack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not isinstance(layer, Module):
            raise TypeError(f"The layer to repeat must be a Module, not {layer!r}. Construct one.")
        if not isinstance(norm, Module | None):
            raise TypeError(f"norm must be a Module or None, not {norm!r}. Use nn.LayerNorm.")
        self.layers = ModuleList([layer] * check_int(num_layers, "num_layers", 0))
        self.norm = norm

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def _run_layers(self, x: Any, *memory: Any, **masks: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *memory, **masks)
        return x if self.norm is None else self.norm(x)

    def extra_repr(self) -> str:
        return ""


class TransformerEncoder(_LayerStack):
    """Applies copies of an encoder layer one after another.

        for layer in layers:
            x = layer(x)
        y = norm(x)

    The shapes are those of the layer, by default `(time, batch, d_model)` for the input and the
    output. Every layer gets the same masks. The copies start with equal weights, and train
    separately.

    Arguments:

    - `encoder_layer`: the layer to copy, such as a `TransformerEncoderLayer`.
    - `num_layers`: the number of copies.
    - `norm`: a module to apply after the last layer, or None.
    - `enable_nested_tensor`, `mask_check`: accepted and ignored. They choose PyTorch's fast path,
      which gives zeros at padded positions. Here those are computed, as in PyTorch's training mode.

    >>> encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 2).init(0).eval()
    >>> len(encoder.layers), encoder(jnp.ones((3, 2, 4)), is_causal=True).shape
    (2, (3, 2, 4))
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = False,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = None,
    ) -> Any:
        return self._run_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_LayerStack):
    """Applies copies of a decoder layer one after another.

        for layer in layers:
            x = layer(x, memory)
        y = norm(x)

    The shapes are those of the layer, by default `(T, batch, d_model)` for `tgt` and the output,
    and `(S, batch, d_model)` for `memory`. Every layer gets the same masks. The copies start with
    equal weights, and train separately.

    Arguments:

    - `decoder_layer`: the layer to copy, such as a `TransformerDecoderLayer`.
    - `num_layers`: the number of copies.
    - `norm`: a module to apply after the last layer, or None.

    >>> decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4), 2).init(0).eval()
    >>> decoder(jnp.ones((3, 2, 4)), jnp.ones((5, 2, 4)), tgt_is_causal=True).shape
    (3, 2, 4)
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        return self._run_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """Encodes a source sequence, and decodes a target sequence that attends to the result.

        y = decoder(tgt, memory=encoder(src))

    `src` is `(S, batch, d_model)`, and `tgt` and the output are `(T, batch, d_model)`. The model
    has no embeddings and no output head. The default encoder and decoder each end in a `LayerNorm`.
    `init` draws every matrix Xavier uniform, so the layers start with different weights.

    Arguments:

    - `num_encoder_layers`, `num_decoder_layers`: the numbers of layers in the two stacks.
    - `custom_encoder`, `custom_decoder`: modules that replace the default stacks. They keep any
      weights that are already drawn or loaded.
    - `d_model`, `nhead`, `dim_feedforward`, `dropout`, `activation`, `layer_norm_eps`,
      `batch_first`, `norm_first`, `bias`, `device`, `dtype`: as for `TransformerEncoderLayer`.

    >>> model = nn.Transformer(4, 2, 1, 1, dim_feedforward=4).init(0).eval()
    >>> model(jnp.ones((5, 2, 4)), jnp.ones((3, 2, 4)), tgt_is_causal=True).shape
    (3, 2, 4)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.d_model, self.nhead = check_int(d_model, "d_model"), check_int(nhead, "nhead")
        self.batch_first = check_flag(batch_first, "batch_first")
        layer_options: dict[str, Any] = {
            "d_model": d_model,
            "nhead": nhead,
            "dim_feedforward": dim_feedforward,
            "dropout": dropout,
            "activation": activation,
            "layer_norm_eps": layer_norm_eps,
            "batch_first": batch_first,
            "norm_first": norm_first,
            "bias": bias,
            "device": device,
            "dtype": dtype,
        }
        norm = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            depth = check_int(num_encoder_layers, "num_encoder_layers", 0)
            encoder = TransformerEncoder(TransformerEncoderLayer(**layer_options), depth, norm)
        if decoder is None:
            depth = check_int(num_decoder_layers, "num_decoder_layers", 0)
            decoder = TransformerDecoder(TransformerDecoderLayer(**layer_options), depth, norm)
        self.encoder = encoder.apply(_redeclare_matrices_as_xavier)
        self.decoder = decoder.apply(_redeclare_matrices_as_xavier)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: Any = None, dtype: Any = None
    ) -> jax.Array:
        """The causal mask as floats: -inf above the diagonal, and zero elsewhere."""
        dtype = jnp.float32 if dtype is None else check_floating_dtype(dtype, "dtype=")
        size = check_int(sz, "sz", 0)
        mask = jnp.triu(jnp.full((size, size), -jnp.inf, dtype), 1)
        return mask if device is None else jax.device_put(mask, check_device(device))


def _redeclare_matrices_as_xavier(module: Module) -> None:
    """Make each matrix that `init` has not yet drawn Xavier uniform.

    `init` draws copies of one declaration equal, so the new declarations also make the copied
    layers start with different matrices.
    """
    parameters: list[tuple[str, Any]] = list(module.named_parameters(recurse=False))
    for name, array in parameters:
        if isinstance(array, Undrawn) and array.ndim > 1 and None not in array.shape:
            matrix = declare_parameter(array.shape, xavier_uniform, array.placement, array.dtype)
            setattr(module, name, matrix)
