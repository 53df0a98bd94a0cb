"""Noticing draws from Python's and NumPy's generators, which a graph would keep as constants."""

import contextlib
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


@contextlib.contextmanager
def watching_draws(root: Any, on_draw: Callable[[], None]) -> Iterator[None]:
    """Call `on_draw` for each draw that this thread makes. Another may be loading data meanwhile.

    We watch the global generators' functions, also where the model's files have imported them by
    name, and the generators that the model keeps as attributes.
    """
    files = {sys.modules.get(type(module).__module__) for module in root.modules()} - {None}
    thread = threading.get_ident()

    def watched(function: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                on_draw()
            return function(*args, **kwargs)

        return draw

    own = [x for part in root.modules() for x in vars(part).values() if type(x) in _GENERATORS]
    states = pickle.dumps(own)
    with contextlib.ExitStack() as patches:
        for namespace in map(vars, {random, np.random, *files}):
            functions = {name: watched(x) for name, x in namespace.items() if _draws(x)}
            for name, function in functions.items():
                patches.callback(namespace.__setitem__, name, namespace[name])
                namespace[name] = function
        yield
    if pickle.dumps(own) != states:
        on_draw()


def _draws(value: Any) -> bool:
    """Whether this is a method of a generator, as `random.random` and `np.random.rand` are."""
    is_method = type(value).__name__ in ("method", "builtin_function_or_method")
    return is_method and type(value.__self__) in _GENERATORS and "state" not in value.__name__
