"""Small pieces that more than one architecture uses."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet import nn
from pytreenet._base import divisible
from pytreenet.extend import as_array, check_int
from pytreenet.nn import functional as F


def as_images(images: Any) -> jax.Array:
    """Return float images. Integer pixels are refused, because they have not been normalised."""
    x = as_array(images, "The images")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"Expected float images, got {x.dtype}. Use (pixels / 255 - mean) / std.")
    return x


def require_heads(width: int, heads: int, width_name: str, heads_name: str) -> None:
    if check_int(width, width_name) % check_int(heads, heads_name):
        raise ValueError(f"{width_name}, {width}, must be a multiple of {heads_name}, {heads}.")


class MultiHead(nn.Module):
    """The base of an attention layer. A subclass adds the projections."""

    def __init__(self, num_heads: int, dropout: float) -> None:
        self.num_heads, self.dropout = num_heads, dropout

    def split(self, x: jax.Array) -> jax.Array:
        """Reshape `(..., time, width)` to `(..., heads, time, width / heads)`."""
        shape = *x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads
        heads: jax.Array = divisible(x, self.num_heads).reshape(shape)
        return heads.swapaxes(-2, -3)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any = None) -> jax.Array:
        """Attend with each head, and join the heads again."""
        rate = self.dropout if self.training else 0.0
        rng = self.next_key() if rate else None
        return self.join(F.scaled_dot_product_attention(q, k, v, mask, rate, rng=rng))

    def join(self, heads: jax.Array) -> jax.Array:
        """Undo `split`."""
        y = heads.swapaxes(-2, -3)
        return y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1])
