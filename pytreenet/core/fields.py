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

from pytreenet.core.arrays import describe, to_jax
from pytreenet.core.errors import uninitialised
from pytreenet.core.meshes import automatic
from pytreenet.core.static import Static

Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


class Role(NamedTuple):
    """What a leaf is for."""

    buffer: bool = False
    frozen: bool = False
    persistent: bool = True
    cast: bool = True
    export: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Declared:
    """A value on its way to a field, with the parts of its role that the caller spelled out."""

    value: Any
    role: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Undrawn:
    """Stands where an array will be after `init`. A pytree without leaves.

    Copies of a module share `origin`, which is how `init` knows to start them equal.
    """

    shape: tuple[Any, ...]
    dtype: Any
    init: Initializer
    origin: Hashable = dataclasses.field(default_factory=object)
    placement: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        if None in self.shape:
            raise uninitialised("This array's layer", lazy=True)
        return int(math.prod(self.shape))

    def draw(self, key: jax.Array, name: str) -> Any:
        if None in self.shape:
            raise ValueError(f"{name} still has shape {self.shape}. Declare its sizes in build.")
        if isinstance(self.placement, jax.sharding.NamedSharding):
            whole = dataclasses.replace(self, placement=None)
            try:
                return _drawing_onto(self.placement)(key, whole)
            except ValueError:
                jax.eval_shape(lambda: whole.draw(key, name))  # the same error, with the name
                raise
        array = to_jax(self.init(key, self.shape, self.dtype), name)
        if array.shape != self.shape:
            raise ValueError(
                f"The initialiser of {name} returned {describe(array)}. "
                f"Return the shape that it is given, {self.shape}."
            )
        # A copy, because an initialiser may hand out one array twice, which donation refuses.
        array = array.astype(self.dtype).copy()
        return array if self.placement is None else jax.device_put(array, self.placement)

    def _key(self) -> Hashable:
        return self.shape, self.dtype, Static(self.init), self.placement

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
        return automatic(mesh, lambda k: undrawn.draw(k, "an array"), lambda _: sharding.spec, key)

    return jax.jit(draw, out_shardings=sharding)


def Parameter(
    data: Any = None,
    requires_grad: bool | None = None,
    *,
    shape: Sequence[int | None] | None = None,
    init: Initializer | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Declare a parameter. Once assigned, the field reads as a bare array.

    Give an array, or a `shape` and an `init(key, shape, dtype)` for `Module.init` to draw. A lazy
    layer may write None for the sizes that its `build` decides. `requires_grad=False` freezes it.
    """
    role = {"buffer": False} | ({} if requires_grad is None else {"frozen": not requires_grad})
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
