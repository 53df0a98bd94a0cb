"""Giving each member of an ensemble its own resample of the data."""

import jax
import numpy as np

from pytreenet.core import Module, members_of
from pytreenet.training.data import Arrays, Batch, Source
from pytreenet.training.members import PerMember

_STREAM = 0xB007  # This keeps the resamples' seeds apart from those of the shuffling.


class Bootstrapped(Arrays):
    """Whole arrays, of which each member sees as many examples, drawn with replacement.

    Only the examples' numbers are drawn. A member's resample follows from the trainer's key and
    the member's index, so it is the same in every epoch and in every later `fit`.
    """

    def __init__(self, arrays: Arrays, members: int, rng: jax.Array) -> None:
        vars(self).update(vars(arrays))
        self._examples = np.empty((self.size, members), np.min_scalar_type(self.size))
        self.draw(rng)

    def draw(self, rng: jax.Array) -> None:
        key = np.asarray(jax.random.key_data(rng))
        for member, column in enumerate(self._examples.T):
            generator = np.random.default_rng([*key, _STREAM, member, 1])
            column[:] = generator.integers(self.size, size=self.size)

    def take(self, rows: slice | np.ndarray) -> Batch:
        """Each array gains an axis of members, right after that of its examples."""
        member_axes = tuple((axis or 0) + 1 for axis in self._axes)
        return (PerMember(super().take(self._examples[rows]), member_axes),)


def bootstrapped(source: Source, model: Module, rng: jax.Array) -> Bootstrapped:
    ensemble = members_of(model)
    if ensemble is None:
        raise ValueError(
            "bootstrap=True gives each member of an ensemble its own resample, and this is a "
            "single model. Train an nn.Ensemble."
        )
    if jax.tree.leaves(ensemble.in_axes):
        raise ValueError(
            "bootstrap=True resamples data that all members share, and this ensemble has "
            f"in_axes={ensemble.in_axes}. Leave in_axes out."
        )
    if not isinstance(source, Arrays):
        raise ValueError(
            "bootstrap=True draws from all examples, and a loader gives only batches. "
            "Pass the arrays as a tuple, (xs, ys). They may be memmaps."
        )
    return Bootstrapped(source, ensemble.n, rng)
