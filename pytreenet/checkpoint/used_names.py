"""Which fields and config entries a model may use, judging by the names in its code."""

import inspect
import types
from collections.abc import Iterable
from typing import Any

from pytreenet.core import Module


class UsedNames:
    """The attributes and strings that these classes' methods mention, outside their constructors.

    What only a constructor reads has gone into other fields, or into shapes. The code is read when
    it is first needed, because a model of built-in layers needs none of it.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self._names: set[str] = set()
        self._seen: set[types.CodeType] = set()
        self._unread = {base for cls in classes for base in cls.__mro__} - set(Module.__mro__)

    def __contains__(self, name: object) -> bool:
        while self._unread:
            for key, member in vars(self._unread.pop()).items():
                if key not in ("__init__", "__post_init__", "__repr__", "extra_repr"):
                    self._read_function(member.fget if isinstance(member, property) else member)
        return name in self._names

    def _read_function(self, function: Any) -> None:
        if callable(function) or isinstance(function, classmethod):
            function = inspect.unwrap(function)
        if isinstance(function, types.FunctionType):
            self._read_code(function.__code__, function.__globals__)

    def _read_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Read the code, its inner functions, and the functions of its own file that it calls."""
        if code in self._seen:
            return
        self._seen.add(code)
        self._names.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, str):
                self._names.add(constant)
            elif isinstance(constant, types.CodeType):
                self._read_code(constant, scope)
        for name in code.co_names:
            if getattr(scope.get(name), "__module__", None) == scope.get("__name__"):
                self._read_function(scope.get(name))
