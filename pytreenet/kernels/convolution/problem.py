"""A convolution as the choice of an algorithm sees it."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm.target import Target

# An algorithm in JAX may unroll this many terms at most, since compile time grows with each term.
MOST_TERMS = 200


@dataclass(frozen=True)
class Problem:
    """All that the choice depends on. `inputs` and `outputs` count the channels of one group.

    `target` is None where compiled kernels may not be used. `precision` is JAX's default precision
    of matrix products.
    """

    geometry: Geometry
    batch: int
    inputs: int
    outputs: int
    dtype: np.dtype[np.generic]
    platform: str
    target: Target | None = None
    precision: str | None = None

    @property
    def is_ordinary(self) -> bool:
        """Whether the numbers are real and floating, and every size is known and positive."""
        g = self.geometry
        sizes = (self.batch, self.inputs, self.outputs, *g.size, *g.out, *g.kernel)
        known = all(isinstance(n, int) and n > 0 for n in sizes)
        return known and bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def needs_direct_arithmetic(self) -> bool:
        """Whether the user has asked for more accuracy than Winograd's algorithm gives."""
        return self.dtype.itemsize > 4 or self.precision in ("highest", "float32", "F32_F32_F32")

    @property
    def lanes(self) -> int:
        """How many float32 a vector of a compiled kernel holds."""
        return 1 if self.target is None else self.target.width

    @property
    def windows(self) -> int:
        """The number of output pixels in the whole batch."""
        return self.batch * math.prod(self.geometry.out)
