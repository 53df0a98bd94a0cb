"""`inspect`, and the net that it gives."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from pytreenet._base import check_key, describe, is_inexact
from pytreenet.core import (
    Module,
    Partition,
    Resumable,
    snapshot,
    split_arrays,
    split_distinct_arrays,
)
from pytreenet.display import Table, blob_table, number_text, plot_gradients
from pytreenet.inspection import nonfinite, rerun
from pytreenet.inspection.observer import base_of
from pytreenet.inspection.trace import Findings, Globs, Outcome, Program, gather
from pytreenet.inspection.views import Blob, Layer, Named, parameters_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Request(NamedTuple):
    """A plain call as data, which can leave a transform where a function cannot."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    patch: dict[str, Any]

    def program(self, loss: Callable[[Any], Any] | None) -> Program:
        def run(model: Any) -> Outcome:
            args, kwargs = split_arrays((self.args, self.kwargs)).merge()  # with lists of its own
            output = model(*args, **kwargs)
            terms = {} if loss is None else _terms(loss(output))
            return Outcome(
                output, functools.reduce(operator.add, terms.values()) if terms else None, terms
            )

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
    findings = gather(snapshot(model), program, patch, only, loss is not None)
    plain = not any(map(callable, patch.values()))
    return as_net(findings, program, patch, Request(inputs, kwargs, {**patch}) if plain else None)


def as_net(
    findings: Findings, program: Program, patch: Mapping[str, Any], request: Request | None
) -> "Inspection":
    return Inspection(split_distinct_arrays((findings, request)), (program, patch))


def _terms(result: Any) -> dict[str, Any]:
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

    def __init__(self, parcel: Partition, again: tuple[Program, Mapping[str, Any]] | None = None):
        self._parcel, self._again = parcel, again

    @functools.cached_property
    def _contents(self) -> tuple[Findings, Request | None]:
        return self._parcel.merge()  # type: ignore[no-any-return]

    @property
    def _findings(self) -> Findings:
        return self._contents[0]

    @property
    def model(self) -> Any:
        return self._findings.model

    @property
    def output(self) -> Any:
        return self._findings.outcome.output

    @property
    def loss(self) -> Any:
        """The total, or None."""
        return self._findings.outcome.loss

    @property
    def losses(self) -> dict[str, Any]:
        """The terms by name. From a trainer: the loss, and its objective's metrics."""
        return dict(self._findings.outcome.losses)

    @functools.cached_property
    def blobs(self) -> Named[Blob]:
        """The inputs, each layer's output, and whatever `Module.record` was given."""
        found, diffs = self._findings.found, self._findings.diffs
        blobs = (Blob(f.name, f.data, diffs.get(f.name)) for f in found if not f.is_root)
        return Named("blob", {blob.name: blob for blob in blobs})

    @functools.cached_property
    def params(self) -> Named[Named[Blob]]:
        """Each module's own parameters, by name or position. The model itself is named ""."""
        return parameters_of(self.model, self._findings.grads)

    @functools.cached_property
    def layers(self) -> Named[Layer]:
        none = Named[Blob]("parameter", {})
        found = (each for each in self._findings.found if each.call and not each.is_root)
        own = dict(self.params)
        return Named("layer", {f.name: Layer(f, own.get(base_of(f.name), none)) for f in found})

    def forward(
        self, *inputs: Any, start: str | int | None = None, end: str | int | None = None
    ) -> Any:
        """Run again from the layer `start` to the layer `end`, both included.

        `inputs` replace the first of those of `start`, or with no `start` the model's. Gives the
        output of `end`; with no `end`, the losses by name, or with no loss the model's output.
        """
        findings, request = self._contents
        last = None if end is None else self.layers[end]._found
        roots = [each for each in findings.found if each.is_root]
        if start is None and inputs and not roots:
            raise ValueError("The objective never calls the model itself. Name a layer as start=.")
        first = self.layers[start]._found if start is not None else [*roots, None][0]
        if self._again is not None:
            program, patch = self._again
        elif request is not None and (last is not None or self.loss is None):
            program, patch = request.program(None), request.patch
        else:
            fix = "Name a layer as end=." if request else "Inspect outside the transform."
            raise ValueError(f"This net has left jit or vmap, and its functions have not. {fix}")
        outcome = rerun.again(findings, program, patch, first, last, inputs)
        return outcome.output if outcome.loss is None else outcome.losses

    def first_nonfinite(self) -> str | None:
        """The name of the first layer with a NaN or an infinity in its output, or None.

        If all outputs are finite, it is the layer in whose backward pass the first one arises.
        "loss" stands for the loss function, and the model's class name for the model's own code.
        """
        found = nonfinite.origin(self)
        if found and not found.sure and len(self._findings.found) < len(self._findings.names):
            raise ValueError(
                f"A value is not finite in or before {found}, but only= left out the blobs that "
                "would tell where. Inspect without only=."
            )
        return None if found is None else found.name

    def plot_gradients(self) -> "Figure":
        """A matplotlib figure of the size of each blob's and each layer's gradient, by depth."""
        return plot_gradients(self.blobs, self.params)

    def __reduce__(self) -> tuple[Any, ...]:
        return Inspection, (self._parcel,)

    def _table(self) -> Table:
        terms = [*self.losses.items()]
        if terms and not any(value is self.loss for _, value in terms):
            terms.insert(0, ("total", self.loss))
        footer = ", ".join(f"{name} {number_text(value)}" for name, value in terms)
        return blob_table([*self.blobs.values()], footer)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


jax.tree_util.register_pytree_node(
    Inspection,
    lambda self: (self._parcel.arrays, self._parcel.plan),
    lambda plan, arrays: Inspection(Partition(plan, arrays)),
)
