"""Lists and dicts of parameters, under PyTorch's names."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pytreenet.extend import ModuleDict, ModuleList


class ParameterList(ModuleList):
    """A list of parameters. It is a `ModuleList`, and a plain list in a field does the same.

    Each array in it is a parameter, which `state_dict` names by its position.

    Arguments:

    - `values`: arrays, or what `nn.Parameter` declares.

    >>> list(nn.ParameterList([jnp.ones(2), jnp.zeros(3)]).state_dict())
    ['0', '1']
    """

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__(values)


class ParameterDict(ModuleDict):
    """A dict of parameters. It is a `ModuleDict`, and a plain dict in a field does much the same.

    Each array in it is a parameter, which `state_dict` names by its key. As in PyTorch, the items
    of a plain dict are added in the order of their keys. Pairs and an `OrderedDict` keep theirs.

    Arguments:

    - `parameters`: a dict or pairs of a name and an array, or what `nn.Parameter` declares.

    >>> list(nn.ParameterDict({"scale": jnp.ones(2), "offset": jnp.zeros(2)}))
    ['offset', 'scale']
    """

    def __init__(self, parameters: Any = None) -> None:
        super().__init__(parameters)

    def update(self, modules: Any = (), /, **more: Any) -> Self:
        keeps_order = isinstance(modules, collections.OrderedDict | ModuleDict)
        if isinstance(modules, Mapping) and not keeps_order:
            modules = {key: modules[key] for key in sorted(modules)}
        return super().update(modules, **more)
