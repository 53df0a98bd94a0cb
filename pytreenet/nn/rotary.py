"""Rotary position embeddings (Su et al., 2021), and the scalings that lengthen a context."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, widened
from pytreenet.extend import Module, as_array, check_choice, check_flag, check_int, check_number
from pytreenet.nn._inputs import broadcasts_to, with_equal_ranks

# The numbers that each kind of scaling needs, under the names that transformers gives them.
_SCALING_NUMBERS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class RotaryEmbedding(Module):
    """Rotates pairs of features by angles that grow with the position.

        angle[i] = position * base ** (-2 * i / head_dim)
        a[i], b[i] = a[i] * cos(angle[i]) - b[i] * sin(angle[i]),
                     a[i] * sin(angle[i]) + b[i] * cos(angle[i])

    `a` is the first half of a head's features and `b` is the second, as in transformers. Rotate the
    queries and the keys, and their products depend only on the distance between two tokens. Su et
    al., "RoFormer: Enhanced Transformer with Rotary Position Embedding", 2021.

    The input and the output are `(..., heads, time, head_dim)`. `positions` holds integers, as
    `(time,)` or as `(..., time)` with no axis of heads, and counts from 0 by default. The angles
    are float32, and the output has the input's dtype. The layer has no arrays. Under `jit`, all
    layers that get the same `positions` share one table of cosines and sines.

    Arguments:

    - `head_dim`: the size of the input's last axis, which must be even.
    - `base`: the base of the frequencies, which transformers calls `rope_theta`.
    - `scaling`: a dict, as transformers' `rope_scaling`, that slows the rotations for a longer
      context. With `"rope_type": "linear"`, every frequency is divided by `"factor"`. With
      `"rope_type": "llama3"`, a pair is slowed in that way if it turns fewer than
      `"low_freq_factor"` times in `"original_max_position_embeddings"` positions, and is left alone
      if it turns more than `"high_freq_factor"` times. The pairs between get a linear mixture.
    - `interleaved`: whether `a` and `b` are the even and the odd features instead.

    >>> rope = nn.RotaryEmbedding(2)
    >>> x = jnp.array([[[1.0, 0.0], [1.0, 0.0]]])  # One head has the same vector at two positions.
    >>> [[round(value, 2) for value in row] for row in rope(x)[0].tolist()]
    [[1.0, 0.0], [0.54, 0.84]]
    >>> slow = nn.RotaryEmbedding(2, scaling={"rope_type": "linear", "factor": 4})
    >>> bool(jnp.allclose(slow(x, jnp.array([0, 4])), rope(x)))
    True
    """

    def __init__(
        self,
        head_dim: int,
        base: float = 10000.0,
        *,
        scaling: Mapping[str, Any] | None = None,
        interleaved: bool = False,
    ) -> None:
        self.head_dim = check_int(head_dim, "head_dim")
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, as features turn in pairs, not {head_dim}.")
        self.base = _check_positive(base, "base")
        self.scaling = None if scaling is None else _check_scaling(scaling)
        self.interleaved = check_flag(interleaved, "interleaved")

    def forward(self, input: Any, positions: Any = None) -> jax.Array:
        x = as_array(input)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"Expected floating queries or keys, got {describe(x)}.")
        if x.ndim < 3 or x.shape[-1] != self.head_dim:
            raise ValueError(
                f"Expected an input of shape (..., heads, time, {self.head_dim}), got {x.shape}."
            )
        frequencies = _frequencies(self.head_dim, self.base, self.scaling)
        cos, sin = _cos_and_sin(_check_positions(positions, x.shape), frequencies)
        wide, cos, sin = with_equal_ranks(widened(x), cos, sin)

        if self.interleaved:
            a, b = wide[..., 0::2], wide[..., 1::2]
        else:
            a, b = jnp.split(wide, 2, axis=-1)
        rotated = [a * cos - b * sin, a * sin + b * cos]
        if self.interleaved:
            return jnp.stack(rotated, axis=-1).reshape(x.shape).astype(x.dtype)
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

    def extra_repr(self) -> str:
        scaling = "" if self.scaling is None else f", scaling={dict(self.scaling)}"
        interleaved = ", interleaved=True" if self.interleaved else ""
        return f"{self.head_dim}, base={self.base}{scaling}{interleaved}"


def _check_positive(value: Any, name: str) -> float:
    number = check_number(value, name)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return number


def _check_scaling(scaling: Any) -> dict[str, Any]:
    """A copy of `scaling` in one standard form, so that equal scalings give equal layers."""
    if not isinstance(scaling, Mapping):
        raise TypeError(
            f"scaling must be a dict, not {describe(scaling)}. "
            'Pass {"rope_type": "linear", "factor": 2.0}, say.'
        )
    kind = check_choice(scaling.get("rope_type"), "The scaling's rope_type", [*_SCALING_NUMBERS])
    names = _SCALING_NUMBERS[kind]
    given = [name for name in scaling if name != "rope_type"]
    if set(given) != set(names):
        raise ValueError(f"The {kind} scaling takes exactly {list(names)}, but got {given}.")
    numbers: dict[str, float] = {}
    for name in names:
        check = check_int if name == "original_max_position_embeddings" else _check_positive
        numbers[name] = check(scaling[name], name)
    if kind == "llama3" and numbers["high_freq_factor"] <= numbers["low_freq_factor"]:
        raise ValueError(
            f"high_freq_factor must be above low_freq_factor, {numbers['low_freq_factor']}, "
            f"not {numbers['high_freq_factor']}."
        )
    return {"rope_type": kind, **numbers}


def _check_positions(positions: Any, shape: tuple[int, ...]) -> jax.Array:
    """The positions for an input of this shape."""
    batch, time = shape[:-3], shape[-2]
    if positions is None:
        return jnp.arange(time)
    array = as_array(positions, "positions")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"positions must hold integers, not {describe(array)}. Use astype(int).")
    if array.shape[-1:] != (time,) or not broadcasts_to(array.shape[:-1], batch):
        wanted = f"{(time,)} or {(*batch, time)}" if batch else f"{(time,)}"
        raise ValueError(
            f"Expected positions of shape {wanted} for an input (..., heads, time, head_dim) of "
            f"shape {shape}, got {array.shape}."
        )
    return array


def _frequencies(head_dim: int, base: float, scaling: Mapping[str, Any] | None) -> np.ndarray:
    """The angle by which each pair turns from one position to the next.

    Each step rounds to float32, as it did when published models were trained. A position of
    100,000 makes even the last bit of a frequency matter.
    """
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies: np.ndarray = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
    if scaling is None:
        return frequencies
    slowed: np.ndarray = frequencies / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    share_kept = np.clip((turns - low) / (high - low), 0, 1)
    mixed: np.ndarray = (1 - share_kept) * slowed + share_kept * frequencies
    return mixed.astype(np.float32)


def _cos_and_sin(positions: jax.Array, frequencies: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Two tables `(..., 1, time, head_dim / 2)`, whose axis of size 1 stands for the heads."""
    steps, speeds = with_equal_ranks(positions[..., None], jnp.asarray(frequencies))
    angles = steps.astype(jnp.float32) * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # XLA takes a cosine to be cheap, and would compute it again for each head of each layer. It
    # never repeats a division, so dividing by one makes it keep the tables in memory.
    one = cos * cos + sin * sin
    return (cos / one)[..., None, :, :], (sin / one)[..., None, :, :]
