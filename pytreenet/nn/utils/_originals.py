"""The arrays from which a parametrised weight is computed, and how they start.

They start from the layer's weight: weight norm's `g` is that weight's norm. If `init` has yet to
draw the weight, then each of them becomes an undrawn array whose initialiser draws the weight and
does the same. They share one `origin`, so `init` gives them one key and they all see one weight.
"""

import dataclasses
import functools
from typing import Any

import jax

from pytreenet._base import describe, is_array
from pytreenet.extend import Module, ModuleList, Parameter, Undrawn

Axes = tuple[int, int] | None


class ParametrizationList(ModuleList):
    """The modules that compute one weight, in order, and the arrays that the first one takes.

    Those are `original`, or `original0`, `original1` and so on. Calling the list gives the weight.
    """

    def __init__(self, weight: Any, is_frozen: bool, axes: Axes) -> None:
        self.original = Parameter(weight, not is_frozen) if weight is not None else None
        self._names: tuple[str, ...] = ("original",)
        self._shape = None if weight is None else tuple(weight.shape)
        self._is_started = weight is not None and None not in weight.shape
        self._axes = axes

    @property
    def __weight_axes__(self) -> dict[str, tuple[int, int]]:
        """The layer's axes hold for each original that has the weight's shape."""
        if self._axes is None or self._shape is None:
            return {}
        last_axes = slice(-len(self._shape), None)  # A stack has more axes in front.
        shapes = {name: getattr(self, name).shape[last_axes] for name in self._names}
        return {name: self._axes for name, shape in shapes.items() if shape == self._shape}

    def forward(self) -> Any:
        values = tuple(getattr(self, name) for name in self._names)
        for module in self:
            weight = module(*values)
            if not is_array(weight) or weight.shape != self._shape:
                raise ValueError(
                    f"{type(module).__name__} gave {describe(weight)} for a weight of shape "
                    f"{self._shape}. Return one array of that shape."
                )
            values = (weight,)
        return values[0]


def has_undrawn(module: Module) -> bool:
    return any(map(_is_undrawn, jax.tree.leaves(module, _is_undrawn)))


def _is_undrawn(value: Any) -> bool:
    return isinstance(value, Undrawn)


def is_frozen(module: Module, name: str) -> bool:
    """Whether the parameter is frozen. Unlike `trainable_parameters`, this needs no `init`."""
    value = getattr(module, name)
    as_it_is = module.replace(**{name: value})
    frozen = module.replace(**{name: Parameter(value, requires_grad=False)})
    return bool(jax.tree.structure(as_it_is) == jax.tree.structure(frozen))  # type: ignore[operator]


def with_module(steps: ParametrizationList, module: Module) -> ParametrizationList:
    """`steps` with `module` at its end, and with the arrays that the module's start gives."""
    if not steps._is_started or not hasattr(module, "right_inverse"):
        return steps.append(module)
    if not has_undrawn(steps):
        return _started(steps, module)
    first, origin = getattr(steps, steps._names[0]), object()
    placement = first.placement if isinstance(first, Undrawn) else None
    steps = jax.tree.map(_without_placement, steps, is_leaf=_is_undrawn)
    shapes = jax.eval_shape(lambda: _started(steps.init(0), module))
    arrays, structure = jax.tree.flatten((steps, module))

    def declare(path: Any, array: Any) -> Undrawn:
        init = _Start(structure, tuple(arrays), jax.tree_util.keystr(path))
        # A sharding fits only the arrays that have the weight's shape.
        fits = array.shape == first.shape or isinstance(placement, jax.Device)
        return Undrawn(array.shape, array.dtype, init, origin, placement if fits else None)

    return jax.tree.map_with_path(declare, shapes)  # type: ignore[no-any-return]


def _without_placement(array: Any) -> Any:
    return dataclasses.replace(array, placement=None) if _is_undrawn(array) else array


@dataclasses.dataclass(frozen=True, eq=False)
class _Start:
    """The initialiser of the array at `path` in `with_module(steps, module)`.

    It holds `(steps, module)` flattened, so that layers which were made alike compare as equal.
    """

    structure: Any
    arrays: tuple[Any, ...]
    path: str

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> Any:
        steps, module = self.structure.unflatten(self.arrays)
        arrays = jax.tree.leaves_with_path(_started(steps.init(key), module))
        return next(array for path, array in arrays if jax.tree_util.keystr(path) == self.path)


def _started(steps: ParametrizationList, module: Module) -> ParametrizationList:
    """`with_module`, for drawn arrays and a module that has a `right_inverse`."""
    return steps.apply(functools.partial(_start, steps.eval()(), module))


def _start(weight: jax.Array, module: Module, steps: Any) -> None:
    """Edit the draft of a list. `apply` also passes the list's modules, which stay as they are."""
    if not isinstance(steps, ParametrizationList):
        return
    steps.append(module)
    originals = steps[-1].right_inverse(weight)  # This may assign to the module's buffers.
    if len(steps) > 1:
        return  # The earlier modules decide what is stored.
    is_several = isinstance(originals, tuple | list)
    arrays = list(originals) if is_several else [originals]
    if not arrays or not all(map(is_array, arrays)):
        raise TypeError(
            f"{type(module).__name__}.right_inverse gave {describe(originals)}. "
            "Return the array, or the tuple of arrays, from which forward computes the weight."
        )
    trains = not is_frozen(steps, "original")
    if is_several:
        del steps.original
        steps._names = tuple(f"original{index}" for index in range(len(arrays)))
    for name, array in zip(steps._names, arrays, strict=True):
        setattr(steps, name, Parameter(array, trains))
