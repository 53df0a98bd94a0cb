"""Joining arrays, splitting them and padding them."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.operands import (
    Scalar,
    Size,
    Tensor,
    axis_of,
    cast,
    equals,
    fill_value,
    is_number,
    result_dtype,
)
from pytreenet.interop.operators.shapes import slice_axis
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F


@implements("cat.default", "concat.default", "concatenate.default", "prims.cat")
def cat(arrays: Sequence[Tensor], dim: int = 0) -> Tensor:
    """An empty vector is skipped, whatever the rank of the other arrays."""
    dtype = result_dtype(*arrays)
    kept = [cast(x, dtype) for x in arrays if x.shape != (0,)]
    return jnp.concatenate(kept, dim) if kept else cast(arrays[0], dtype)


@implements("stack")
def stack(arrays: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([jnp.expand_dims(x, dim) for x in arrays], dim)


@implements("split_with_sizes", "split_with_sizes_copy", "unsafe_split_with_sizes", "split.sizes")
def split_with_sizes(x: Tensor, sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    return list(lax.split(x, sizes, axis_of(dim, x.ndim)))


@implements("split.Tensor", "split_copy.Tensor", "unsafe_split.Tensor")
def split(x: Tensor, size: Size, dim: int = 0) -> list[Tensor]:
    total = x.shape[dim]
    if equals(total, 0):
        return [x]
    count = _known_count(-(-total // size))
    return split_with_sizes(x, [size] * (count - 1) + [total - size * (count - 1)], dim)


@implements("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    total = x.shape[dim]
    return [x] * chunks if equals(total, 0) else split(x, -(-total // chunks), dim)


@implements("tensor_split.sections", "tensor_split.indices")
def tensor_split(x: Tensor, sections: int | Sequence[Size], dim: int = 0) -> list[Tensor]:
    if isinstance(sections, int):
        sizes = [(x.shape[dim] + sections - 1 - part) // sections for part in range(sections)]
        return split_with_sizes(x, sizes, dim)
    bounds = itertools.pairwise([None, *sections, None])
    return [slice_axis(x, dim, start, end) for start, end in bounds]


@implements("hsplit")
def hsplit(x: Tensor, sections: int | Sequence[Size]) -> list[Tensor]:
    return tensor_split(x, sections, min(x.ndim - 1, 1))


@implements("vsplit")
def vsplit(x: Tensor, sections: int | Sequence[Size]) -> list[Tensor]:
    return tensor_split(x, sections, 0)


@implements("dsplit")
def dsplit(x: Tensor, sections: int | Sequence[Size]) -> list[Tensor]:
    return tensor_split(x, sections, 2)


@implements("unbind.int", "unbind_copy.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    count = _known_count(x.shape[dim])
    return [part.squeeze(dim) for part in split_with_sizes(x, [1] * count, dim)] if count else []


def _known_count(count: Size) -> int:
    if not isinstance(count, int):
        raise NotImplementedError(f"the number of parts, {count}, depends on a size that is free")
    return count


@implements("diff")
def diff(x: Tensor, times: int, dim: int, before: Tensor, after: Tensor) -> Tensor:
    if times:
        x = cat([part for part in (before, x, after) if part is not None], dim)
    for _ in range(times):
        later, earlier = slice_axis(x, dim, 1, None), slice_axis(x, dim, None, -1)
        x = later ^ earlier if x.dtype == bool else later - earlier
    return x


@implements("meshgrid")
def meshgrid(vectors: Sequence[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    return list(jnp.meshgrid(*(x.ravel() for x in vectors), indexing=indexing))


@implements("cartesian_prod")
def cartesian_prod(vectors: Sequence[Tensor]) -> Tensor:
    if len(vectors) == 1:
        return vectors[0]
    return stack([grid.ravel() for grid in meshgrid(vectors)], 1)


@implements("pad")
def pad(x: Tensor, amounts: Sequence[Size], mode: str, value: Scalar = None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, amounts, 0 if value is None else value)
    return F.pad(x, amounts, mode)


@implements("constant_pad_nd")
def constant_pad(x: Tensor, amounts: Sequence[Size], value: Scalar) -> Tensor:
    fill = fill_value(value, x.dtype)
    if all(map(is_number, amounts)):
        return F.pad(x, amounts, "constant", fill)  # It tells a convolution that it may be causal.
    edges = [(low, high, 0) for low, high in zip(amounts[::2], amounts[1::2], strict=True)]
    return lax.pad(x, fill, [(0, 0, 0)] * (x.ndim - len(edges)) + edges[::-1])


@implements("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    return pad(x, amounts, "reflect")


@implements("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    return pad(x, amounts, "replicate")
