"""Complex numbers and Fourier transforms."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.joining import constant_pad
from pytreenet.interop.operators.operands import (
    DType,
    Size,
    Tensor,
    along,
    cast,
    equals,
    floating,
    is_complex,
    promoted,
    wide,
)
from pytreenet.interop.operators.shapes import unfold
from pytreenet.interop.operators.table import implements

_NORMS = ("backward", "ortho", "forward")


@implements("real")
def real(x: Tensor) -> Tensor:
    return x.real


@implements("imag")
def imag(x: Tensor) -> Tensor:
    return x.imag


@implements("conj", "_conj", "_conj_copy", "conj_physical", "_conj_physical")
def conj(x: Tensor) -> Tensor:
    return x.conj() if is_complex(x.dtype) else x


@implements("angle")
def angle(x: Tensor) -> Tensor:
    if is_complex(x.dtype):
        return jnp.where(
            x == 0, lax.stop_gradient(jnp.angle(x)), jnp.angle(jnp.where(x == 0, 1, x))
        )
    x = cast(lax.stop_gradient(x), floating(x.dtype))
    return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, math.pi, 0))


@implements("complex.default")
def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    if wide(real.dtype) != real.dtype:
        raise NotImplementedError("JAX has no complex numbers with 16-bit parts")
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@implements("polar")
def polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    magnitude, angle = promoted(magnitude, angle)
    return from_parts(magnitude * jnp.cos(angle), magnitude * jnp.sin(angle))


@implements("view_as_real", "view_as_real_copy")
def view_as_real(x: Tensor) -> Tensor:
    return jnp.stack([x.real, x.imag], -1)


@implements("view_as_complex", "view_as_complex_copy")
def view_as_complex(x: Tensor) -> Tensor:
    return from_parts(x[..., 0], x[..., 1])


def _transform(kind: str, x: Tensor, size: Size, axis: int, norm: str | None) -> Tensor:
    """One of NumPy's six transforms, along one axis."""
    x = cast(x, wide(floating(x.dtype)))
    if kind in ("irfft", "hfft"):
        # PyTorch ignores the imaginary parts that a Hermitian signal cannot have.
        size = 2 * (x.shape[axis] - 1) if size is None else size
        positions = along(jnp.arange(x.shape[axis]), axis, x.ndim)
        x = jnp.where((positions == 0) | (2 * positions == size), x.real, x)
    return getattr(jnp.fft, kind)(x, size, axis, norm)


def _transforms(kind: str, on_other_axes: str) -> None:
    """Enter a transform along one axis, and its forms for two axes and for any number."""

    @implements(f"fft_{kind}")
    def along_one(x: Tensor, size: Size, dim: int, norm: str | None) -> Tensor:
        return _transform(kind, x, size, dim, norm)

    @implements(f"fft_{kind}2", f"fft_{kind}n")
    def along_many(x: Tensor, sizes: Any, dims: Any, norm: str | None) -> Tensor:
        if dims is None:
            dims = range(-(x.ndim if sizes is None else len(sizes)), 0)
        sizes = [None] * len(dims) if sizes is None else sizes
        steps: list[list[Any]] = [
            [on_other_axes, x.shape[dim] if equals(size, -1) else size, dim]
            for size, dim in zip(sizes, dims, strict=True)
        ]
        if not steps:
            return cast(x, jnp.promote_types(floating(x.dtype), "complex64"))
        steps[-1][0] = kind
        if equals(sizes[-1], -1):
            steps[-1][1] = None
        takes_real_input = kind in ("rfft", "ihfft")
        for each_kind, size, dim in reversed(steps) if takes_real_input else steps:
            x = _transform(each_kind, x, size, dim, norm)
        return x


_transforms("fft", "fft")
_transforms("ifft", "ifft")
_transforms("rfft", "fft")
_transforms("irfft", "ifft")
_transforms("hfft", "fft")
_transforms("ihfft", "ifft")


@implements("_fft_c2c")
def complex_to_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    """`normalization` is 0 for no division, 1 for the root of the size and 2 for the size."""
    kind, norm = ("fft", _NORMS[normalization]) if forward else ("ifft", _NORMS[2 - normalization])
    for dim in dims:
        x = _transform(kind, x, None, dim, norm)
    return x


@implements("_fft_r2c")
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    x = _transform("rfft" if onesided else "fft", x, None, dims[-1], _NORMS[normalization])
    return complex_to_complex(x, dims[:-1], normalization, True)


@implements("_fft_c2r")
def complex_to_real(x: Tensor, dims: Sequence[int], normalization: int, size: Size) -> Tensor:
    x = complex_to_complex(x, dims[:-1], normalization, False)
    return _transform("irfft", x, size, dims[-1], _NORMS[2 - normalization])


@implements("fft_fftfreq")
def fftfreq(size: Size, spacing: float, *, dtype: DType = None) -> Tensor:
    cycles = (jnp.arange(size) + size // 2) % size - size // 2
    return cast(cycles, dtype or "float32") / (size * spacing)


@implements("fft_rfftfreq")
def rfftfreq(size: Size, spacing: float, *, dtype: DType = None) -> Tensor:
    return cast(jnp.arange(size // 2 + 1), dtype or "float32") / (size * spacing)


def _centred_window(window: Tensor, length: int | None, n_fft: int, dtype: DType) -> Tensor:
    window = jnp.ones(length or n_fft, jnp.finfo(dtype).dtype) if window is None else window
    before = (n_fft - len(window)) // 2
    return constant_pad(window, [before, n_fft - len(window) - before], 0)


@implements("stft.default")
def stft(
    x: Tensor,
    n_fft: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Tensor:
    """`torch.stft` has already padded a signal that is to be centred."""
    if align_to_window:
        margin = (n_fft - (window_length or n_fft)) // 2
        x = constant_pad(x, [margin, margin], 0)
    window = _centred_window(window, window_length, n_fft, x.dtype)
    frames = jnp.multiply(*promoted(unfold(x, -1, n_fft, hop or n_fft // 4), window))
    is_real = not is_complex(frames.dtype)
    kind = "rfft" if (is_real if onesided is None else onesided) else "fft"
    spectra = _transform(kind, frames, None, -1, "ortho" if normalized else None).mT
    as_pairs = is_real if return_complex is None else not return_complex
    return view_as_real(spectra) if as_pairs else spectra


@implements("istft")
def istft(
    spectra: Tensor,
    n_fft: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Size,
    return_complex: bool,
) -> Tensor:
    """Adds up the windowed frames, and divides by the sum of the squared windows."""
    hop, count = hop or n_fft // 4, spectra.shape[-1]
    window = _centred_window(window, window_length, n_fft, spectra.dtype)
    kind = "ifft" if return_complex else "irfft"
    frames = _transform(kind, spectra.mT, n_fft, -1, "ortho" if normalized else None)
    positions = jnp.arange(count)[:, None] * hop + jnp.arange(n_fft)[None]
    full_length = n_fft + hop * (count - 1)
    start = n_fft // 2 if center else 0
    stop = full_length - start if length is None else start + length

    def overlapped(frames: Tensor) -> Tensor:
        zeros = jnp.zeros((*frames.shape[:-2], full_length), frames.dtype)
        return zeros.at[..., positions].add(frames)[..., start:stop]

    signal = overlapped(jnp.multiply(*promoted(frames, window)))
    signal = jnp.divide(*promoted(signal, overlapped((window * window)[None])))
    return constant_pad(signal, [0, stop - start - signal.shape[-1]], 0)
