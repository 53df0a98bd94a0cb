"""Batch norm over a batch that is spread over devices."""

from collections.abc import Hashable
from typing import Any, TypeVar

import jax

from pytreenet.extend import Module
from pytreenet.nn._spatial import wrong_channels_error
from pytreenet.nn.batchnorm import OutputAndStats, _BatchNorm
from pytreenet.nn.normalization import as_norm_input

M = TypeVar("M", bound=Module)


def _refuse_process_group(process_group: Any) -> None:
    if process_group is not None:
        raise TypeError(
            "JAX has no process groups. Leave process_group out, and under jax.shard_map or "
            "jax.vmap name the batch's axis with axis_name=."
        )


class SyncBatchNorm(_BatchNorm):
    """A batch norm of any rank whose statistics cover the whole batch, on all devices.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, num_features, ...)`. Under `jit` and `Trainer(mesh=...)`,
    every batch norm sees the whole batch already. Under `jax.shard_map` each device sees its own
    part, so there this layer needs `axis_name` to train.

    Arguments:

    - `num_features`, `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`,
      `axis_name`: as for `BatchNorm2d`.
    - `process_group`: it must be None. `axis_name` takes its place.

    >>> layer = nn.SyncBatchNorm(1, axis_name="part").init(0)
    >>> parts = jnp.array([[[3.0]], [[7.0]]])
    >>> y = jax.vmap(lambda x: layer.step(x)[1], axis_name="part")(parts)
    >>> [round(value, 3) for value in y.ravel().tolist()]
    [-1.0, 1.0]
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: None = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        axis_name: Hashable | None = None,
    ) -> None:
        _refuse_process_group(process_group)
        options = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(num_features, *options, bias=bias, axis_name=axis_name)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: M, process_group: None = None, *, axis_name: Hashable | None = None
    ) -> M:
        """Return the model with `axis_name` set in each of its batch norms.

        The layers keep their classes. With no `axis_name` nothing changes, which is right for `jit`
        and `Trainer`, but not for `jax.shard_map`.
        """
        _refuse_process_group(process_group)

        def name_the_axis(layer: Module) -> None:
            if isinstance(layer, _BatchNorm) and axis_name is not None:
                layer.axis_name = axis_name

        return module.apply(name_the_axis)

    def forward(self, input: Any) -> jax.Array:
        x, channels = as_norm_input(input), self.num_features
        if x.shape[1:2] != (channels,):
            raise wrong_channels_error(x, 1, channels, f"(N, {channels}, ...)")
        return self._normalise(x)

    def _normalise_by_input_stats(self, x: jax.Array) -> OutputAndStats:
        mapped_axes = jax.sharding.get_abstract_mesh().manual_axes
        if mapped_axes and self.axis_name is None:
            raise ValueError(
                "Under jax.shard_map, SyncBatchNorm would see only one device's part of the batch. "
                f"Pass axis_name=, with those of the axes {mapped_axes} that split the batch."
            )
        return super()._normalise_by_input_stats(x)
