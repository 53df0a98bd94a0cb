"""`compare`. Our model runs twice, beside one run of the original.

The first run is a plain one. In the second, each layer's output is measured and then replaced by
PyTorch's. So no layer inherits an error, and what is left is its own. That tells a small fault from
rounding, which adds up with depth.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_traced, to_jax
from pytreenet.extend import Module, require_initialised, split_arrays
from pytreenet.inspection import FinishedCall, follow_calls
from pytreenet.interop.comparison.arrays import (
    Difference,
    arrays_in,
    broadcast,
    difference,
    input_difference,
    only_arrays,
    pairs_of,
    rounding_of,
)
from pytreenet.interop.comparison.original import (
    Original,
    TorchCall,
    map_inputs,
    require_torch_module,
    run_original,
)
from pytreenet.interop.comparison.report import Comparison, Row

# Float32's rounding stays well below this in one layer, and a tanh GELU for an exact one is above.
_TOLERANCE = 1e-4


def compare(model: Module, torch_module: Any, /, *inputs: Any, **kwargs: Any) -> Comparison:
    """Run a ported model beside its PyTorch original, and tell where they part.

        comparison = ptn.compare(model, torch_module, x)
        print(comparison)            # each layer's difference, and what to look at
        comparison.first_mismatch    # the path of the first layer that departs, or None

    Layers pair by path. Both models get `inputs` and `kwargs`, which may hold JAX, NumPy or PyTorch
    arrays, and only ours gets any `rng=`. Each runs in the mode that it is in, so call `eval()` on
    both if they have dropout. Neither is changed.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"compare takes our model first, not {describe(model)}. "
            "Use ptn.compare(model, torch_module, x)."
        )
    torch_module = require_torch_module(torch_module)
    require_initialised(model)
    if any(map(is_traced, (*jax.tree.leaves(model), *arrays_in(only_arrays((inputs, kwargs)))))):
        raise ValueError("compare needs the arrays' values. Call it outside jit, grad and vmap.")
    rng = kwargs.pop("rng", None)
    original = run_original(torch_module, inputs, kwargs)

    def run(replaced: set[str]) -> list[_Measured]:
        measurer = _Measurer(original, replaced)
        args, keywords = map_inputs(lambda array: to_jax(array, "An input"), (inputs, kwargs))
        with jax.default_matmul_precision("highest"):  # A GPU would round to 10 bits.
            follow_calls(model, args, keywords | {"rng": 0 if rng is None else rng}, measurer)
        return measurer.calls

    plain = run(set())
    counts = collections.Counter(call.torch_path for call in plain)
    paired = {path for path, calls in original.calls.items() if len(calls) == counts[path]}
    try:
        alone = {call.name: call for call in run(paired)}
    except Exception as error:
        error.add_note("This came when compare gave each layer's output PyTorch's values.")
        raise
    rows = [_row(call, alone.get(call.name, call), original, counts) for call in plain]
    rows += [Row(path, path, note="only in PyTorch") for path in original.calls if not counts[path]]

    state = model.state_dict()
    tolerance = max(_TOLERANCE, 4 * max(call.rounding for call in plain))
    agreeing = {row.path for row in rows if row.own is not None and row.own <= tolerance}
    return Comparison(
        tuple(rows),
        tolerance,
        unequal_arrays=tuple(_unequal_arrays(state, original.state, agreeing)),
        unpaired_arrays=tuple(sorted(state.keys() ^ original.state.keys())),
    )


class _Measured(NamedTuple):
    """One call of our layer, beside the same call of PyTorch's."""

    name: str  # the path, with "#1" for the second call
    torch_path: str
    call: FinishedCall  # without its arrays
    theirs: TorchCall | None
    shapes: str
    output: Difference | None  # None if there is nothing to compare
    input: float | None
    rounding: float  # that of the narrowest dtype in either output
    unpaired: int  # how many arrays of our output have no partner


class _Measurer:
    """Measures each call as it finishes, and gives the `replaced` layers PyTorch's outputs."""

    def __init__(self, original: Original, replaced: set[str]) -> None:
        self.original, self.replaced = original, replaced
        self.calls: list[_Measured] = []
        self.counts = collections.Counter[str]()  # by our path
        self.torch_counts = collections.Counter[str]()

    def __call__(self, call: FinishedCall) -> Any:
        path = self.original.first_paths.get(call.path, call.path)
        name = f"{call.path}#{self.counts[call.path]}" if self.counts[call.path] else call.path
        their_calls = self.original.calls.get(path, [])[self.torch_counts[path] :]
        self.counts[call.path] += 1
        self.torch_counts[path] += 1

        output = only_arrays(call.output, takes_floats=True)
        inputs = arrays_in(only_arrays(call.inputs))
        has_values = not any(map(is_traced, (*arrays_in(output), *inputs)))
        theirs = their_calls[0] if their_calls and has_values else None
        pairs = list(pairs_of(output, theirs.output)) if theirs else []
        measured = [broadcast(*pair) for pair in pairs] if call.path else pairs
        is_replaced = theirs is not None and path in self.replaced
        self.calls.append(
            _Measured(
                name,
                path,
                call._replace(inputs=((), {}), output=None),
                theirs,
                ", ".join(map(describe, arrays_in(output)[:3])),
                _output_difference(measured, output, theirs.output) if theirs else None,
                input_difference(inputs, theirs.inputs) if theirs and is_replaced else None,
                max((rounding_of(array) for pair in pairs for array in pair), default=0.0),
                len(arrays_in(output)) - len(pairs),
            )
        )
        return _with_their_values(call.output, pairs) if is_replaced else call.output


def _output_difference(pairs: list[tuple[Any, Any]], ours: Any, theirs: Any) -> Difference | None:
    our_count, their_count = len(arrays_in(ours)), len(arrays_in(theirs))
    if not our_count and not their_count:
        return None
    size, note = max((difference(*pair) for pair in pairs), default=Difference(math.inf))
    if not note and len(pairs) < max(our_count, their_count):
        note = f"{len(pairs)} paired of {our_count} arrays here and {their_count} in PyTorch"
    return Difference(size, note)


def _with_their_values(output: Any, pairs: list[tuple[Any, np.ndarray]]) -> Any:
    values = {id(ours): theirs for ours, theirs in pairs if ours.shape == theirs.shape}

    def replace(array: Any) -> Any:
        if id(array) not in values or np.iscomplexobj(array) != np.iscomplexobj(values[id(array)]):
            return array
        with np.errstate(all="ignore"):
            replacement = values[id(array)].astype(array.dtype)
        is_placed = isinstance(array, jax.Array) and array.committed
        return jax.device_put(replacement, array.sharding) if is_placed else jnp.array(replacement)

    return split_arrays(output).map(replace)


def _row(plain: _Measured, alone: _Measured, original: Original, counts: Any) -> Row:
    row = Row(plain.name, plain.call.path, plain.shapes, caller=plain.call.caller)
    ours, theirs = counts[plain.torch_path], len(original.calls.get(plain.torch_path, ()))
    if not theirs:
        is_there = plain.call.path in original.first_paths
        return row._replace(note="not called in PyTorch" if is_there else "only here")
    if ours != theirs:
        return row._replace(note=f"not compared: {ours} calls here and {theirs} in PyTorch")
    if plain.theirs is None:
        return row._replace(note="not compared: inside a JAX transform")
    if plain.output is None or alone.output is None:
        return row._replace(note="not compared: it gives no array")
    return row._replace(
        difference=plain.output.size,
        own=alone.output.size,
        input=alone.input,
        note=max(plain.output, alone.output).note,
        unpaired=plain.unpaired,
        is_random=plain.call.has_drawn or plain.theirs.has_drawn,
        modes=(plain.call.training, plain.theirs.training),
    )


def _unequal_arrays(
    ours: dict[str, Any], theirs: dict[str, np.ndarray], agreeing: set[str]
) -> Iterator[str]:
    """The names that both sides have, where the values differ by more than a cast's rounding.

    A layer whose output agrees may keep its weight transposed.
    """
    for name, array in ours.items():
        if name not in theirs or name.endswith("num_batches_tracked"):
            continue
        forms = [theirs[name]]
        if name.rpartition(".")[0] in agreeing:
            forms.append(theirs[name].T)
        rounding = max(rounding_of(array), rounding_of(theirs[name]))
        if all(difference(array, form).size > rounding for form in forms):
            yield name
