"""Noticing draws from Python's and NumPy's generators, which a graph would keep as constants."""

import contextlib
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pytreenet.interop.importing.leftovers import namespaces_of

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


@contextlib.contextmanager
def watching_draws(root: Any, on_draw: Callable[[], None]) -> Iterator[None]:
    """Call `on_draw` for each draw that this thread makes. Another may be loading data meanwhile.

    We watch the global generators' functions, also where the model's files have imported them by
    name, and the generators that the model keeps as attributes.
    """
    thread, others_drew = threading.get_ident(), False

    def watched(function: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            nonlocal others_drew
            is_seeded = function is new_generator and any(
                seed is not None for seed in (*args, *kwargs.values())
            )
            if threading.get_ident() != thread:
                others_drew = True
            elif not is_seeded:
                on_draw()
            return function(*args, **kwargs)

        return draw

    new_generator = np.random.default_rng
    own = [x for part in root.modules() for x in vars(part).values() if type(x) in _GENERATORS]
    own_states, numpys_state = pickle.dumps(own), pickle.dumps(np.random.get_state())
    files = [space for space in namespaces_of(root) if not isinstance(space, type)]
    with contextlib.ExitStack() as patches:
        for namespace in map(vars, {random, np.random, *files}):
            for name, function in list(namespace.items()):
                if _draws(function) or function is new_generator:
                    patches.callback(namespace.__setitem__, name, function)
                    namespace[name] = watched(function)
        yield
    # A library such as SciPy draws from NumPy's generator by another way than those functions.
    numpy_drew = pickle.dumps(np.random.get_state()) != numpys_state and not others_drew
    if numpy_drew or pickle.dumps(own) != own_states:
        on_draw()


def _draws(value: Any) -> bool:
    """Whether this is a method of a generator, as `random.random` and `np.random.rand` are."""
    is_method = type(value).__name__ in ("method", "builtin_function_or_method")
    return is_method and type(value.__self__) in _GENERATORS and "state" not in value.__name__
