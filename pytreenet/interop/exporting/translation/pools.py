"""Maxima, minima and sums over sliding windows."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.interop.exporting.sizes import is_fixed
from pytreenet.interop.exporting.translation.graph import Graph, Value, computed_in
from pytreenet.interop.exporting.translation.interpreter import in_jax, rule
from pytreenet.interop.exporting.translation.moves import pad, reshape, transpose, untranspose
from pytreenet.interop.exporting.translation.products import flat_edges
from pytreenet.interop.exporting.unsupported import Unsupported

_MOST_AXES = 3  # onnxruntime pools along no more axes than this.
_COMBINE = {"max": lax.max, "min": lax.min, "sum": lax.add}


@dataclasses.dataclass(frozen=True)
class _Window:
    """The windows along one axis. The defaults leave the axis as it is."""

    taps: Any = 1
    stride: Any = 1
    edges: tuple[Any, Any] = (0, 0)
    dilation: Any = 1


def _reduce_window(kind: str, graph: Graph, out: Any, x: Value, **params: Any) -> Value:
    names = "window_dimensions", "window_strides", "padding", "window_dilation"
    windows = [_Window(*each) for each in zip(*(params[name] for name in names), strict=True)]
    if not all(is_fixed(w.taps, w.stride, w.dilation) for w in windows):
        raise Unsupported("with a window of a free size")
    if any(gap != 1 for gap in params["base_dilation"]):
        raise Unsupported("with a base dilation")
    pooled = [axis for axis, window in enumerate(windows) if window != _Window()]
    if not pooled:
        return x
    neutral = _neutral(kind, x.dtype)
    if computed_in(x.dtype) not in (np.float16, np.float32) or len(pooled) > _MOST_AXES:
        by_slices = functools.partial(_by_slices, kind, neutral, windows, out.shape)
        return in_jax(graph, by_slices, x)  # type: ignore[no-any-return]

    if not all(
        is_fixed(e) and 0 <= e < w.taps and w.dilation == 1 for w in windows for e in w.edges
    ):
        x = pad(graph, x, graph.constant(neutral), [w.edges for w in windows])
        windows = [dataclasses.replace(w, edges=(0, 0)) for w in windows]
    if min(pooled) >= 2 and x.ndim <= 2 + _MOST_AXES:
        return _pool(graph, kind, x, windows[2:])

    # All other axes become the channels of one example.
    order = [axis for axis in range(x.ndim) if axis not in pooled] + pooled
    x, size = transpose(graph, x, order), tuple(out.shape[axis] for axis in order)
    channels, count = math.prod(x.shape[: -len(pooled)]), len(pooled)
    x = reshape(graph, x, (1, channels, *x.shape[-count:]))
    y = _pool(graph, kind, x, [windows[axis] for axis in pooled])
    y = dataclasses.replace(y, shape=(1, channels, *size[-count:]))
    return untranspose(graph, reshape(graph, y, size), order)


def _pool(graph: Graph, kind: str, x: Value, windows: list[_Window]) -> Value:
    """Pool x `(N, C, *size)`."""
    attributes: dict[str, Any] = {
        "kernel_shape": [w.taps for w in windows],
        "strides": [w.stride for w in windows],
        "pads": flat_edges([w.edges for w in windows]),
    }
    if any(w.dilation != 1 for w in windows):
        attributes["dilations"] = [w.dilation for w in windows]
    if kind == "min":
        return graph.op("Neg", _pool(graph, "max", graph.op("Neg", x), windows))
    if kind == "max":
        # onnxruntime's MaxPool skips a NaN. This second pool is zero, or NaN if a window has one.
        zero = graph.scalar(0, computed_in(x.dtype))
        nans = graph.op("Clip", x, zero, zero)
        nans = graph.op("AveragePool", nans, count_include_pad=1, **attributes)
        return graph.op("Add", graph.op("MaxPool", x, **attributes), nans)
    mean = graph.op("AveragePool", x, count_include_pad=1, **attributes)
    taps = math.prod(w.taps for w in windows)
    return graph.op("Mul", mean, graph.scalar(taps, computed_in(x.dtype)))


def _by_slices(kind: str, neutral: Any, windows: list[_Window], shape: Any, x: Array) -> Array:
    """For what ONNX's pools do not take: combine shifted slices, along one axis after another."""
    x = lax.pad(x, neutral, [(*w.edges, 0) for w in windows])
    for axis, (w, count) in enumerate(zip(windows, shape, strict=True)):
        starts = itertools.islice(itertools.count(0, w.dilation), w.taps)
        length = (count - 1) * w.stride + 1
        parts = [lax.slice_in_dim(x, start, start + length, w.stride, axis) for start in starts]
        x = functools.reduce(_COMBINE[kind], parts)
    return x


def _neutral(kind: str, dtype: Any) -> np.ndarray:
    """The value of the padding."""
    if kind == "sum":
        return np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf if kind == "max" else np.inf, dtype)
    if dtype == np.bool_:
        return np.array(kind == "min")
    return np.array(jnp.iinfo(dtype).min if kind == "max" else jnp.iinfo(dtype).max, dtype)


for _kind in _COMBINE:
    rule(f"reduce_window_{_kind}")(functools.partial(_reduce_window, _kind))
