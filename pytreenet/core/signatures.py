"""Signatures and annotations, which Python 3.14 evaluates only when they are asked for.

An annotation may then name something that does not exist yet, or only for type checkers. It comes
back from here as a `ForwardRef`, where `inspect` would raise NameError.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)

    def annotations_of(cls: type) -> dict[str, Any]:
        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)

else:

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function)

    def annotations_of(cls: type) -> dict[str, Any]:
        return inspect.get_annotations(cls)
