"""What displays read of the classes in `inspection/views.py`, which this package may not import."""

from collections.abc import Mapping
from typing import Any, Protocol


class BlobLike(Protocol):
    """A named value, `data`, and its gradient, `diff`, which may be None."""

    @property
    def name(self) -> str: ...
    @property
    def data(self) -> Any: ...
    @property
    def diff(self) -> Any: ...


class LayerLike(Protocol):
    """One call of the layer `module`, with that layer's own parameters."""

    @property
    def name(self) -> str: ...
    @property
    def module(self) -> Any: ...
    @property
    def params(self) -> Mapping[str, BlobLike]: ...
