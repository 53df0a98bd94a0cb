"""`Module`: the surface that users see. The work is in the files beside this one."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp

from pytreenet._base import (
    as_dtype,
    check_device,
    check_floating_dtype,
    describe,
    dotted,
    is_discarded,
    warn_if_discarded,
    zero_gradient,
)
from pytreenet.core import attributes, classes, hooks, mutators, traversal
from pytreenet.core.assignment import assign
from pytreenet.core.call import call_layer
from pytreenet.core.drafts import Mode, draft_of, observer_of, snapshot
from pytreenet.core.fields import Buffer, Declared, field
from pytreenet.core.init import initialise
from pytreenet.core.layout import Node, register
from pytreenet.core.mutators import mutator
from pytreenet.core.reading import keys_of, read, settings_of
from pytreenet.core.repr import own_fields, render, shortened, shows_html
from pytreenet.core.rng import next_key
from pytreenet.core.state_dict import (
    Source,
    export_state,
    load_state,
    replace_arrays,
    trainable_arrays,
)

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Globs = str | Iterable[str] | None
HookFunction = Callable[..., Any]


class _Gives(Protocol[T_co]):
    """Tells type checkers that a call gives what `forward` does."""

    @property
    def forward(self) -> Callable[..., T_co]: ...


@dataclass_transform(eq_default=False, field_specifiers=(field, dataclasses.field))
class Module(Node, metaclass=classes.ModuleMeta):
    """A model as a value: a frozen dataclass and a pytree whose leaves are its arrays.

    Declare fields with annotations or assign them in `__init__`, and define `forward`. Whatever
    would change a model returns the next one.

    >>> class Scale(ptn.Module):
    ...     factor: jax.Array
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> float(jax.grad(lambda model: model(3.0))(Scale(2.0)).factor)
    3.0
    """

    _lists_functions = False  # whether `repr` gives a function a line, as it does a child

    def __init__(self) -> None:
        """Subclasses may call this, and need not."""

    def __init_subclass__(cls, init: bool = True, kw_only: bool = False, **kwargs: Any) -> None:
        """As for a dataclass, `init=False` keeps the parent's `__init__`, for type checkers too."""
        super().__init_subclass__(**kwargs)
        classes.prepare(cls, init, kw_only)

    # Calling

    def __call__(self: _Gives[T], /, *args: Any, **kwargs: Any) -> T:
        """Run the hooks and `forward`. `rng=` serves `next_key` in every layer below."""
        return cast(T, call_layer(cast(Node, self), Mode.CALL, args, kwargs)[1])

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """The stateful form of a call: gives `(next model, output)`."""
        result = call_layer(self, Mode.STEP, args, kwargs)
        if result[0] is not self:
            warn_if_discarded("step", "model, output")
        return result

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Define this, or `call`."""
        if classes.overrides(type(self), "call"):
            return self.call(*args, **kwargs)
        raise NotImplementedError(f"{type(self).__name__} cannot be called. Define forward on it.")

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Keras's name for `forward`."""
        if classes.overrides(type(self), "forward"):
            return self.forward(*args, **kwargs)
        raise NotImplementedError(f"{type(self).__name__} cannot be called. Define call on it.")

    def build(self, /, *inputs: Any, **kwargs: Any) -> None:
        """Define this to make a layer lazy: `init` runs it once, on the shapes of its inputs."""

    def next_key(self) -> jax.Array:
        """A key from the call's `rng=`, different for each layer and each draw."""
        return next_key(self)

    def record(self, name: str, value: T) -> T:
        """Return `value`. Under `ptn.inspect` it is also a blob, named by this module's path.

        Go on with the result: the blob's gradient and its patch pass through that.
        """
        if not isinstance(name, str) or not name or "#" in name:
            raise ValueError(f"record takes a name with no #, then a value, not {describe(name)}.")
        observer = observer_of(self._draft)
        if observer is None:
            return value
        return cast(T, observer.record(draft_of(self), name, value, used=not is_discarded()))

    @mutator("self")
    def init(self, key: Any, /, *example_inputs: Any, **example_kwargs: Any) -> Self:
        """Build the lazy layers and draw every missing array. `key` is a JAX key or an int."""
        initialise(self, key, (example_inputs, example_kwargs))
        return self

    # Modes

    @property
    def training(self) -> bool:
        return settings_of(self).training

    @mutator("self")
    def train(self, mode: bool = True) -> Self:
        """The model in training mode, or with `mode=False` in evaluation mode."""
        if not isinstance(mode, bool):
            raise TypeError(
                f"train takes True or False, not {type(mode).__name__}. Use ptn.Trainer."
            )
        mutators.set_training(self, mode)
        return self

    def eval(self) -> Self:
        """The model in evaluation mode."""
        model = self.train(False)
        if model is not self:
            warn_if_discarded("eval")
        return model

    @mutator("self")
    def requires_grad_(self, requires_grad: bool = True, *, at: Globs = None) -> Self:
        """Thaw or freeze the parameters: all, or those at or beneath the paths or globs `at`."""
        mutators.set_frozen(self, not requires_grad, at)
        return self

    @mutator("self")
    def autocast(self, dtype: Any) -> Self:
        """Compute products and convolutions in `dtype`, keeping the arrays' own.

        None undoes it. To exempt a part of an autocast model, give that part `jnp.float32`.
        """
        dtype = None if dtype is None else check_floating_dtype(dtype, "autocast")
        mutators.configure(self, autocast=dtype)
        return self

    def zero_grad(self) -> Self:
        """A gradient of zeros, shaped like the model, to start accumulating from."""
        traversal.require_initialised(self)
        warn_if_discarded("zero_grad", "grads", "model")
        return jax.tree.map(zero_gradient, self)  # type: ignore[no-any-return]

    # Structure

    @mutator("never")
    def replace(self, /, **changes: Any) -> Self:
        """The model with these fields changed. `__init__` does not run again."""
        attributes.replace_fields(self, changes)
        return self

    @mutator("any")
    def tie(self, alias: str, source: str) -> Self:
        """Make `alias` another path to the array or submodule at `source`."""
        mutators.tie(self, alias, source)
        return self

    @mutator("any")
    def add_module(self, name: str, module: "Module | None") -> Self:
        """Add or replace a child. The name need not be an identifier."""
        if not isinstance(module, Module | None):
            raise TypeError(f"add_module takes a Module, not {type(module).__name__}.")
        attributes.add_field(self, name, module, "submodule")
        return self

    @mutator("any")
    def register_parameter(self, name: str, param: Any) -> Self:
        """Add a parameter: an array, a `ptn.Parameter`, or None."""
        declared = param if isinstance(param, Declared) else Declared(param, {"buffer": False})
        attributes.add_field(self, name, declared, "parameter")
        return self

    @mutator("any")
    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> Self:
        """Add a buffer: an array, a `ptn.Buffer`, or None."""
        buffer: Any = Buffer(tensor, persistent)
        if isinstance(tensor, Declared) and tensor.role["buffer"]:
            kept = persistent and tensor.role["persistent"]
            buffer = Declared(tensor.value, tensor.role | {"persistent": kept})
        attributes.add_field(self, name, buffer, "buffer")
        return self

    @mutator("any")
    def set_submodule(self, target: str, module: Callable[..., Any]) -> Self:
        """Replace the submodule at a dotted path."""
        if not callable(module):
            raise TypeError(f"set_submodule takes a Module, not {type(module).__name__}.")
        holder, key = traversal.find_field(self, target, "submodule")
        assign(draft_of(holder), key, module)
        return self

    @mutator("self")
    def apply(self, fn: Callable[[Any], Any]) -> Self:
        """Call `fn` on a draft of each module, children first, to edit it or return another."""
        return mutators.apply_to_modules(self, fn)  # type: ignore[no-any-return]

    def get_submodule(self, target: str) -> "Module":
        return read(*traversal.find_field(self, target, "submodule")) if target else self

    def get_parameter(self, target: str) -> jax.Array:
        return read(*traversal.find_field(self, target, "parameter"))  # type: ignore[no-any-return]

    def get_buffer(self, target: str) -> jax.Array:
        return read(*traversal.find_field(self, target, "buffer"))  # type: ignore[no-any-return]

    # Traversal

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        direct = dict(traversal.own_children(self))
        return (
            (dotted(path), child) for path, child in traversal.walk_modules(self) if path in direct
        )

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        """This module, named `prefix`, then all beneath it, parents first."""
        found = traversal.walk_modules(self, aliases=not remove_duplicate)
        return ((dotted((prefix, *path) if prefix else path), module) for path, module in found)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, jax.Array]]:
        """Every parameter, frozen ones too: a module's own, then its children's."""
        return traversal.named_arrays(self, False, prefix, recurse, not remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, jax.Array]]:
        return traversal.named_arrays(self, True, prefix, recurse, not remove_duplicate)

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[jax.Array]:
        return (array for _, array in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[jax.Array]:
        return (array for _, array in self.named_buffers(recurse=recurse))

    # Arrays by name

    def trainable_parameters(self) -> dict[str, jax.Array]:
        """The floating and complex parameters that are not frozen. A tied one comes once."""
        return trainable_arrays(self)

    def state_dict(
        self,
        destination: MutableMapping[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
    ) -> dict[str, jax.Array]:
        """The parameters and persistent buffers, detached unless `keep_vars`."""
        result: Any = {} if destination is None else destination
        result.update((prefix + name, v) for name, v in export_state(self, keep_vars).items())
        return result  # type: ignore[no-any-return]

    @mutator("never")
    def with_arrays(self, arrays: Mapping[str, Any]) -> Self:
        """The model with some or all of its arrays replaced, by dotted name."""
        replace_arrays(self, arrays)
        return self

    @mutator("self")
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Self:
        """Load JAX, NumPy or PyTorch values. They take the model's dtype, unless `assign`."""
        load_state(self, Source.of_dict(state_dict, "load_state_dict"), strict, assign)
        return self

    # Hooks

    @mutator("any")
    def register_forward_pre_hook(
        self,
        hook: HookFunction,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        at: Globs = None,
    ) -> Self:
        """Run `hook(module, args)` before `forward`; it may return new arguments."""
        hooks.add_hook(self, "forward_pre", hook, at, prepend, with_kwargs)
        return self

    @mutator("any")
    def register_forward_hook(
        self,
        hook: HookFunction,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        at: Globs = None,
    ) -> Self:
        """Run `hook(module, args, output)` after `forward`; it may return a new output."""
        hooks.add_hook(self, "forward", hook, at, prepend, with_kwargs)
        return self

    @mutator("any")
    def register_full_backward_pre_hook(
        self, hook: HookFunction, prepend: bool = False, *, at: Globs = None
    ) -> Self:
        """Run `hook(module, grad_output)` in the backward pass; it may return a new one."""
        hooks.add_hook(self, "backward_pre", hook, at, prepend)
        return self

    @mutator("any")
    def register_full_backward_hook(
        self, hook: HookFunction, prepend: bool = False, *, at: Globs = None
    ) -> Self:
        """Run `hook(module, grad_input, grad_output)`; it may return a new `grad_input`."""
        hooks.add_hook(self, "backward", hook, at, prepend)
        return self

    @mutator("any")
    def remove_hook(self, hook: HookFunction) -> Self:
        """Remove `hook` from every module that has it."""
        hooks.remove_hook(self, hook)
        return self

    # Dtypes and devices

    @mutator("self")
    def to(
        self, *targets: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False
    ) -> Self:
        """Cast the floating arrays to a dtype, move all to a device, name or sharding, or both.

        JAX orders its own transfers, so either value of `non_blocking` gives the same result.
        """
        mutators.convert(self, targets, device, dtype)
        return self

    @mutator("self")
    def to_empty(self, *, device: Any = None, recurse: bool = True) -> Self:
        """Allocate every array on `device`, as zeros, without drawing or copying anything."""
        placement = None if device is None else check_device(device)
        mutators.allocate_zeros(self, placement, recurse)
        return self

    @mutator("self")
    def type(self, dst_type: Any) -> Self:
        """Cast every array, integers too."""
        dtype = as_dtype(dst_type)
        if dtype is None:
            raise TypeError(f"type takes a dtype, such as jnp.float32, not {dst_type!r}.")
        mutators.cast_arrays(self, dtype, integers=True)
        return self

    @mutator("self")
    def half(self) -> Self:
        return self.to(jnp.float16)

    @mutator("self")
    def bfloat16(self) -> Self:
        return self.to(jnp.bfloat16)

    @mutator("self")
    def float(self) -> Self:
        return self.to(jnp.float32)

    @mutator("self")
    def double(self) -> Self:
        return self.to(jnp.float64)

    @mutator("self")
    def cpu(self) -> Self:
        return self.to("cpu")

    @mutator("self")
    def cuda(self, device: Any = None) -> Self:
        return self.to(mutators.device_on("cuda", device))

    @mutator("self")
    def xpu(self, device: Any = None) -> Self:
        return self.to(mutators.device_on("xpu", device))

    @mutator("self")
    def ipu(self, device: Any = None) -> Self:
        return self.to(mutators.device_on("ipu", device))

    # Python's protocols

    def extra_repr(self) -> str:
        """What `repr` shows of this module besides its children."""
        return own_fields(self)

    def __repr__(self) -> str:
        return render(self)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        """For notebooks. With `_repr_html_`, treescope would show that HTML beside its own tree."""
        bundle = {"text/plain": shortened(repr(self), 200)}
        if shows_html():
            from pytreenet import display

            bundle["text/html"] = display.model_page(self)
        return bundle

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        from pytreenet import display

        return display.model_tree(self, path)

    def __dir__(self) -> list[str]:
        fields = [name for name in map(str, keys_of(self)) if name.isidentifier()]
        return sorted({*super().__dir__(), *fields})

    def __copy__(self) -> Self:
        values, layout = snapshot(self)._state
        return attributes.restore(type(self), layout, values)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        values, layout = self._state
        return attributes.restore, (type(self), layout, values)

    def _settle(self, final: bool) -> None:
        attributes.settle(self, final)

    if not TYPE_CHECKING:  # so that type checkers still report a misspelt field
        __getattr__ = attributes.get_attribute
        __setattr__ = attributes.set_attribute
        __delattr__ = attributes.delete_attribute


dataclasses.dataclass(Module, init=False, eq=False, repr=False)
register(Module)


class Resumable(Module, init=False):
    """The base of a module that is the whole state of a run, with its model in the field `model`.

    `save` keeps all of its arrays, even those that are not persistent, so that the run goes on
    exactly. `load` can also take just the model out of such a file.
    """
