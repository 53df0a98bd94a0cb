"""Declarations: how a constructor says that a value is a parameter or a buffer."""

import dataclasses
import functools
import math
import operator
import typing
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pytreenet._base import (
    as_dtype,
    check_device,
    check_floating_dtype,
    describe,
    printable,
    to_jax,
    with_auto_axes,
)
from pytreenet.core.static import Static

Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


def uninitialised(name: str, lazy: bool = False) -> RuntimeError:
    """The error for using an array, or a lazy layer, before `init`."""
    cause, inputs = ("built", ", example_input") if lazy else ("drawn", "")
    name = printable(name)
    return RuntimeError(f"{name} has not been {cause} yet. Use model = model.init(key{inputs}).")


class Role(NamedTuple):
    """What a leaf is for. The default is a trainable parameter."""

    buffer: bool = False
    frozen: bool = False
    persistent: bool = True  # whether it is in `state_dict`
    cast: bool = True  # whether `Module.to` changes its dtype
    export: Any = None  # the dtype that `state_dict` shows it in, if not its own


@dataclasses.dataclass(frozen=True, eq=False)
class Declared:
    """A value on its way to a field, with the parts of its role that the caller spelled out."""

    value: Any
    role: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Undrawn:
    """What a field holds until `init` draws its array. `__init__` and `build` can read it.

    It has the array's `shape` and `dtype`, the initialiser `init`, and the device or sharding
    `placement`. It is a pytree without leaves, and any arithmetic on it is an error.

    >>> nn.Linear(3, 2).weight
    <float32[2, 3], not drawn until init>
    """

    shape: tuple[Any, ...]
    dtype: Any
    init: Initializer
    # Copies of a module share `origin`, which tells `init` to give them equal arrays.
    origin: Hashable = dataclasses.field(default_factory=object)
    placement: Any = None

    def __post_init__(self) -> None:
        _ = self._static_init

    @functools.cached_property
    def _static_init(self) -> Static:
        """The initialiser, with what it read when this array was declared or unpickled."""
        return Static(self.init)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_static_init"}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        if None in self.shape:
            raise uninitialised("This array's layer", lazy=True)
        return int(math.prod(self.shape))

    def _draw(self, key: jax.Array, name: str) -> Any:
        """The array. `name` is its dotted path, for error messages."""
        name = printable(name)
        if None in self.shape:
            raise ValueError(f"{name} still has shape {self.shape}. Declare its sizes in build.")
        if isinstance(self.placement, jax.sharding.NamedSharding):
            whole = dataclasses.replace(self, placement=None)
            try:
                return _drawing_onto(self.placement)(key, whole)
            except ValueError:
                jax.eval_shape(lambda: whole._draw(key, name))  # This raises with the right name.
                raise
        if isinstance(key, jax.core.Tracer) and self._static_init.can_go_stale:
            self._static_init.note_trace()
        array = to_jax(self.init(key, self.shape, self.dtype), name)
        if array.shape != self.shape:
            raise ValueError(
                f"The initialiser of {name} returned {describe(array)}. "
                f"Return the shape that it is given, {self.shape}."
            )
        # An initialiser may return one array twice, and `jit` cannot donate a buffer twice.
        array = array.astype(self.dtype).copy()
        return array if self.placement is None else jax.device_put(array, self.placement)

    def _key(self) -> Hashable:
        return self.shape, self.dtype, self._static_init, self.placement

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Undrawn) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __deepcopy__(self, memo: object) -> "Undrawn":
        return self

    def __repr__(self) -> str:
        return f"<{describe(self)}, not drawn until init>"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise uninitialised(f"This {describe(self)} array")

    __jax_array__ = __array__ = __getitem__ = __neg__ = __pow__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __matmul__ = __rmatmul__ = sum = mean = astype = reshape = _refuse
    T = at = property(_refuse)


jax.tree_util.register_pytree_node(Undrawn, lambda self: ((), self), lambda self, _: self)


@functools.lru_cache(64)
def _drawing_onto(sharding: jax.sharding.NamedSharding) -> Callable[[jax.Array, Undrawn], Any]:
    """A compiled draw, in which each device computes only its own shard."""

    def draw(key: jax.Array, undrawn: Undrawn) -> Any:
        mesh: Any = sharding.mesh
        draw_whole = functools.partial(undrawn._draw, name="an array")
        return with_auto_axes(mesh, draw_whole, lambda _: sharding.spec, key)

    return jax.jit(draw, out_shardings=sharding)


def Parameter(
    data: Any = None,
    requires_grad: bool | None = None,
    *,
    shape: Sequence[int | None] | None = None,
    init: Initializer | None = None,
    dtype: DTypeLike | None = None,
    cast: bool = True,
) -> jax.Array:
    """Declare a parameter. Once assigned, the field reads as a bare array.

    Give an array, or a `shape` and an `init(key, shape, dtype)` for `Module.init` to draw. A lazy
    layer may write None for the sizes that its `build` decides. `requires_grad=False` freezes it,
    and `cast=False` keeps it out of dtype casts.
    """
    role = {"buffer": False}
    if not cast:
        role["cast"] = False
    if requires_grad is not None:
        role["frozen"] = not requires_grad
    if data is None and init is None:
        raise TypeError("Parameter needs an array, or shape= and init=.")
    return typing.cast(jax.Array, _declare("Parameter", data, shape, init, dtype, role))


def Buffer(
    data: Any = None,
    persistent: bool = True,
    *,
    shape: Sequence[int | None] | None = None,
    init: Initializer | None = None,
    dtype: DTypeLike | None = None,
    cast: bool = True,
    export: DTypeLike | None = None,
) -> jax.Array:
    """Declare a buffer: a leaf that gets no gradient and no update.

    Give an array, a container of arrays, None (to be filled later), or `shape` and `init` (zeros by
    default). `persistent=False` keeps it out of `state_dict`, `cast=False` keeps it out of dtype
    casts, and `export` is the dtype in which `state_dict` shows it.
    """
    shown = None if export is None else jnp.dtype(export)
    role = {"buffer": True, "persistent": persistent, "cast": cast, "export": shown}
    if shape is not None and init is None:
        init = jax.nn.initializers.zeros
    return typing.cast(jax.Array, _declare("Buffer", data, shape, init, dtype, role))


def _declare(what: str, data: Any, shape: Any, init: Any, dtype: Any, role: dict[str, Any]) -> Any:
    if shape is None and init is None:
        if isinstance(data, Declared):
            data = data.value
        return Declared(data if dtype is None else jnp.asarray(data, dtype), role)
    if data is not None or shape is None or not callable(init):
        raise TypeError(f"{what} takes an array, or else shape= and init=fn(key, shape, dtype).")
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    sizes = tuple(None if size is None else operator.index(size) for size in sizes)
    if any(size is not None and size < 0 for size in sizes):
        raise ValueError(f"{what} got shape={sizes}. Sizes cannot be negative.")
    dtype = jax.dtypes.canonicalize_dtype(jnp.float32 if dtype is None else dtype)
    return Declared(Undrawn(sizes, dtype, init), role)


def declare_parameter(
    shape: Sequence[int | None], init: Initializer, device: Any = None, dtype: Any = None
) -> jax.Array:
    """A `Parameter` that `init` will draw, for a layer with PyTorch's `device=` and `dtype=`.

    `device` is a device, a name such as "cuda:1" or a sharding. `dtype` must be floating, and may
    be one of PyTorch's.
    """
    if dtype is not None:
        dtype = check_floating_dtype(dtype, "dtype=")
    return _on_device(Parameter(shape=shape, init=init, dtype=dtype), device)


def declare_buffer(
    shape: Sequence[int | None],
    init: Initializer,
    device: Any = None,
    dtype: Any = None,
    *,
    persistent: bool = True,
    cast: bool = True,
    export: DTypeLike | None = None,
) -> jax.Array:
    """`declare_parameter`, for a `Buffer` of any dtype. `Buffer` explains the keywords."""
    if dtype is not None and type(dtype).__module__ == "torch":
        dtype = as_dtype(dtype)
    buffer = Buffer(None, persistent, shape=shape, init=init, dtype=dtype, cast=cast, export=export)
    return _on_device(buffer, device)


def complete_parameter(
    parameter: Any, shape: Sequence[int], init: Initializer | None = None
) -> jax.Array:
    """In `build`, give a parameter that was declared with None among its sizes its whole shape.

    It keeps its dtype and device, and its initialiser unless you pass another. If the field holds
    None, or an array that the user has put there since, that is returned as it is.
    """
    if not isinstance(parameter, Undrawn):
        return typing.cast(jax.Array, parameter)
    init = parameter.init if init is None else init
    return declare_parameter(shape, init, parameter.placement, parameter.dtype)


def _on_device(declared: Any, device: Any) -> jax.Array:
    if device is not None:
        undrawn = dataclasses.replace(declared.value, placement=check_device(device))
        declared = Declared(undrawn, declared.role)
    return typing.cast(jax.Array, declared)


def field(
    *, buffer: bool = False, persistent: bool = True, cast: bool = True, **options: Any
) -> Any:
    """`dataclasses.field`, which can also mark the field as a buffer (see `Buffer`)."""
    if not buffer and not (persistent and cast):
        raise TypeError("persistent= and cast= describe buffers. Add buffer=True.")
    if "static" in options:
        raise TypeError("field has no static=: whatever is not an array or a module is static.")
    metadata = {**(options.pop("metadata", None) or {})}
    metadata["pytreenet"] = Role(buffer=buffer, persistent=persistent, cast=cast)
    return dataclasses.field(metadata=metadata, **options)
