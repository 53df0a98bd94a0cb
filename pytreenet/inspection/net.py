"""`inspect`, and the `Inspection` that it returns, which the code and the manual call a net.

Users' pickles name `Request` and `Inspection`.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from pytreenet._base import check_key, describe, is_inexact, printable
from pytreenet.core import (
    Module,
    Partition,
    Resumable,
    snapshot,
    split_arrays,
    split_distinct_arrays,
)
from pytreenet.display import Table, blob_table, number_text, plot_gradients
from pytreenet.inspection import nonfinite
from pytreenet.inspection.observer import layer_of
from pytreenet.inspection.recorder import Found
from pytreenet.inspection.rerun import rerun_range
from pytreenet.inspection.trace import Findings, Globs, Outcome, Program, gather
from pytreenet.inspection.views import Blob, Layer, Named, parameters_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Request(NamedTuple):
    """The arguments that `inspect` was given.

    A program is a function, so it cannot leave `jit` or go into a pickle. A request is data, so it
    can, and `Inspection.forward` then makes a new program from it.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    patch: dict[str, Any]

    def program(self, loss: Callable[[Any], Any] | None) -> Program:
        """The program that calls the model with these arguments, and applies `loss`, if any."""

        def run(model: Any) -> Outcome:
            # The model may change its inputs' lists and dicts, so each run gets a copy.
            args, kwargs = split_arrays((self.args, self.kwargs)).merge()
            output = model(*args, **kwargs)
            if loss is None:
                return Outcome(output, None, {})
            terms = _loss_terms(loss(output))
            return Outcome(output, functools.reduce(operator.add, terms.values()), terms)

        return run


def inspect(
    model: Module,
    /,
    *inputs: Any,
    loss: Callable[[Any], Any] | None = None,
    rng: Any = None,
    patch: Mapping[str, Any] | None = None,
    only: Globs = None,
    **kwargs: Any,
) -> "Inspection":
    """Run `model(*inputs, **kwargs)` and keep every layer's output, and with `loss` its gradient.

    `loss(output)` gives a scalar, or a dict of them whose sum is the loss. `patch` replaces blobs
    by name, each with a value or with a function of the blob, and the model runs on from those.
    `only` takes the names or globs of the blobs to keep. The model is not changed.

    >>> model = nn.Sequential(nn.Linear(3, 2), nn.ReLU()).init(0)
    >>> net = ptn.inspect(model, jnp.ones((4, 3)), loss=jnp.sum)
    >>> list(net.blobs), net.blobs["0"].diff.shape, net.params["0"]["weight"].diff.shape
    (['input', '0', '1'], (4, 2), (2, 3))
    """
    if not isinstance(model, Module):
        raise TypeError(f"inspect takes a model and then its inputs, not {describe(model)}.")
    if isinstance(model, Resumable):
        raise TypeError("inspect takes a model. For a trainer, use trainer.inspect(*batch).")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the output, not {describe(loss)}.")
    patch = {} if patch is None else patch
    if rng is not None:
        kwargs["rng"] = check_key(rng, "rng")
    program = Request(inputs, kwargs, {}).program(loss)
    findings = gather(snapshot(model), program, patch, only, differentiate=loss is not None)
    patches_with_functions = any(map(callable, patch.values()))
    request = None if patches_with_functions else Request(inputs, kwargs, dict(patch))
    return as_net(findings, program, patch, request)


def as_net(
    findings: Findings, program: Program, patch: Mapping[str, Any], request: Request | None
) -> "Inspection":
    """The `Inspection` of a run. `forward` uses the other three arguments to run it again."""
    return Inspection(split_distinct_arrays((findings, request)), (program, patch))


def _loss_terms(result: Any) -> dict[str, Any]:
    """What a loss function has returned, as a checked dict of scalars by name."""
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not terms or not all(is_inexact(term) and term.shape == () for term in terms.values()):
        raise ValueError(
            f"loss must give a floating scalar or a dict of them, not {describe(result)}. "
            "Return a mean or a sum."
        )
    return terms


class Inspection:
    """Everything that one call computed. It is a pytree, so it can leave `jit` and `vmap`.

    `blobs` and `layers` are in the order in which the calls finished, with the inputs first.
    """

    def __init__(
        self,
        partition: Partition,
        program_and_patch: tuple[Program, Mapping[str, Any]] | None = None,
    ) -> None:
        self._partition = partition  # the findings and the request
        # These may be functions, so they are None once the net has left a transform or a pickle.
        self._program_and_patch = program_and_patch

    @functools.cached_property
    def _contents(self) -> tuple[Findings, Request | None]:
        return self._partition.merge()  # type: ignore[no-any-return]

    @property
    def _findings(self) -> Findings:
        return self._contents[0]

    @property
    def model(self) -> Any:
        """The model as it was before the call."""
        return self._findings.model

    @property
    def output(self) -> Any:
        """What the model returned."""
        return self._findings.outcome.output

    @property
    def loss(self) -> Any:
        """The total loss, or None if no `loss` was given."""
        return self._findings.outcome.loss

    @property
    def losses(self) -> dict[str, Any]:
        """The loss's terms by name. A trainer's net has the loss and its objective's metrics."""
        return dict(self._findings.outcome.losses)

    @functools.cached_property
    def blobs(self) -> Named[Blob]:
        """The inputs, each layer's output, and whatever `Module.record` was given."""
        diffs = self._findings.diffs
        blobs = {
            found.name: Blob(found.name, found.data, diffs.get(found.name))
            for found in self._findings.found
            if not found.is_root
        }
        return Named("blob", blobs)

    @functools.cached_property
    def params(self) -> Named[Named[Blob]]:
        """Each module's own parameters, by name or position. The model itself is named ""."""
        return parameters_of(self.model, self._findings.grads)

    @functools.cached_property
    def layers(self) -> Named[Layer]:
        """Each call of a layer, with its inputs, its output and its own parameters."""
        params, no_params = dict(self.params), Named[Blob]("parameter", {})
        layers = {
            found.name: Layer(found, params.get(layer_of(found.name), no_params))
            for found in self._findings.found
            if found.call and not found.is_root
        }
        return Named("layer", layers)

    def forward(
        self, *inputs: Any, start: str | int | None = None, end: str | int | None = None
    ) -> Any:
        """Run again from the layer `start` to the layer `end`, both included.

        `inputs` replace the first inputs of `start`, or of the model if there is no `start`. This
        returns the output of `end`. With no `end`, it returns the losses by name, or the model's
        output if there is no loss.
        """
        last = None if end is None else self.layers[end]._found
        first = self._first_model_call() if start is None else self.layers[start]._found
        if first is None and inputs:
            raise ValueError("The objective never calls the model itself. Name a layer as start=.")
        program, patch = self._what_to_rerun(needs_loss=last is None and self.loss is not None)
        outcome = rerun_range(self._findings, program, patch, first, last, inputs)
        return outcome.output if outcome.loss is None else outcome.losses

    def _first_model_call(self) -> Found | None:
        return next((found for found in self._findings.found if found.is_root), None)

    def _what_to_rerun(self, needs_loss: bool) -> tuple[Program, Mapping[str, Any]]:
        """The program and the patch. If those are gone, the request gives all but the loss."""
        if self._program_and_patch is not None:
            return self._program_and_patch
        _, request = self._contents
        if request is not None and not needs_loss:
            return request.program(loss=None), request.patch
        fix = "Name a layer as end=." if request else "Inspect outside the transform."
        raise ValueError(f"This net has left jit or vmap, and its functions have not. {fix}")

    def first_nonfinite(self) -> str | None:
        """The name of the first layer with a NaN or an infinity in its output, or None.

        If all outputs are finite, this names the layer whose backward pass makes the first such
        value. "loss" stands for the loss function, and the model's class name for its own code.
        """
        origin = nonfinite.origin(self)
        if origin is None:
            return None
        has_all_blobs = len(self._findings.found) >= len(self._findings.names)
        if not origin.is_certain and not has_all_blobs:
            raise ValueError(
                f"A value is not finite in or before {origin}, but only= left out the blobs that "
                "would tell where. Inspect without only=."
            )
        return origin.name

    def plot_gradients(self) -> "Figure":
        """A matplotlib figure of the size of each blob's and each layer's gradient, by depth."""
        return plot_gradients(self.blobs, self.params)

    def __reduce__(self) -> tuple[Any, ...]:
        return Inspection, (self._partition,)

    def _table(self) -> Table:
        terms = list(self.losses.items())
        total_is_a_term = any(value is self.loss for _, value in terms)
        if terms and not total_is_a_term:
            terms.insert(0, ("total", self.loss))
        footer = ", ".join(f"{printable(name)} {number_text(value)}" for name, value in terms)
        return blob_table(list(self.blobs.values()), footer)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


jax.tree_util.register_pytree_node(
    Inspection,
    lambda self: (self._partition.arrays, self._partition.plan),
    lambda plan, arrays: Inspection(Partition(plan, arrays)),
)
