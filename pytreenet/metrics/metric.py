"""`Metric`, the base of every metric, and the name that a metric has in a history."""

import re
from typing import Any

from pytreenet._base import describe
from pytreenet.core import Module, stateful

_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


class _DefaultName:
    """A property that gives way to a subclass's field of the same name, as `property` would not."""

    def __get__(self, metric: "Metric | None", cls: type) -> str:
        if metric is None:  # A dataclass asks the class for a field's default, and there is none.
            raise AttributeError(f"Only an instance of {cls.__name__} has a name.")
        return metric._default_name()


class Metric(Module):
    """A measure of a model over a whole data set, which it is shown one batch at a time.

        metric = metric.update(output, target)
        value = metric.compute()

    To write your own, keep the sums in buffers. Add to them in `update`, which is `@ptn.stateful`,
    and combine them in `compute`. A metric is immutable, so there is nothing to reset: start again
    from the instance that has seen no batch.

    `name` is the metric's name in a history. It is the name of the class in snake case, unless you
    set it as a field or as a class attribute.

    >>> class WorstError(metrics.Metric):
    ...     def __init__(self):
    ...         self.worst = ptn.Buffer(0.0)
    ...     @ptn.stateful
    ...     def update(self, output, target):
    ...         self.worst = jnp.maximum(self.worst, abs(output - target).max())
    ...     def compute(self):
    ...         return self.worst
    >>> metric = WorstError().update(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0]))
    >>> metric.name, float(metric.compute())
    ('worst_error', 3.0)
    """

    name = _DefaultName()

    @stateful
    def update(self, output: Any, target: Any) -> None:
        """The metric that has also seen this batch."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot take a batch. "
            "Define update(self, output, target) on it, with @ptn.stateful."
        )

    def compute(self) -> Any:
        """The result for all the batches so far."""
        raise NotImplementedError(
            f"{type(self).__name__} has no result. Define compute(self) on it."
        )

    def _default_name(self) -> str:
        return _WORD_BOUNDARY.sub("_", type(self).__name__).lower()


def name_of(metric: Metric) -> str:
    """The metric's name in a history."""
    name: object = metric.name
    if not isinstance(name, str) or not name:
        raise TypeError(
            f"The name of a {type(metric).__name__} is {describe(name)}, which cannot name it in a "
            "history. Make it a string that is not empty."
        )
    return name
