"""Lets the pickles of earlier releases load, though the classes that they name have moved.

A pickle names a class or a function by its module. For each module that is gone, we register a
stand-in that looks a name up at its new place. It imports nothing until a pickle asks.
"""

import importlib
import sys
import types

# For each old module, the new module that has its names.
_MODULES = {
    "core.calling": "core.call",
    "core.errors": "_base.errors",
    "core.examples": "core.layout",
    "core.ordering": "core.partition",
    "core.parcels": "core.partition",
    "core.randomness": "core.rng",
    "core.stacking": "core.stacks",
    "core.state": "core.state_dict",
    "inspection.findings": "inspection.trace",
    "inspection.summary": "inspection.summarise",
    "nn.depth": "nn.scan",
    "training.steps": "training.compiled",
}

# The names that changed as well, or that went elsewhere than the rest of their module.
_NAMES = {
    "core.parcels.Parcel": "core.partition.Partition",
    "core.randomness.Turn": "core.rng.MemberStep",
    "nn.depth.Remat": "nn.remat.Remat",
}

# The names that have left a module that still exists.
_LEFT_BEHIND = {
    "core.containers._Tree": "core.containers.PackedModule",
    # cloudpickle stores a notebook's class with its fields' defaults, which have this class.
    "core.reading.ClassDefault": "core.classes.ClassDefault",
}


def _find(dotted_name: str) -> object:
    module, _, name = dotted_name.rpartition(".")
    return getattr(importlib.import_module(f"pytreenet.{module}"), name)


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools that scan `sys.modules` ask for `__file__` and the like.
            raise AttributeError(name)
        old_module = self.__name__.removeprefix("pytreenet.")
        return _find(_NAMES.get(f"{old_module}.{name}", f"{_MODULES[old_module]}.{name}"))


def register_old_modules() -> None:
    for name in _MODULES:
        sys.modules[f"pytreenet.{name}"] = _MovedModule(f"pytreenet.{name}")
    for old, new in _LEFT_BEHIND.items():
        module, _, name = old.rpartition(".")
        setattr(importlib.import_module(f"pytreenet.{module}"), name, _find(new))
