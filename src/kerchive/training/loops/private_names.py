"""Write Keras's private attributes, and notice when this Keras would ignore the write."""

import functools
from collections.abc import Callable
from typing import Any

from kerchive.introspection.assignments import code_objects, functions_in

_ABSENT = object()


@functools.cache
def _names_used_by(classes: tuple[type, ...]) -> frozenset[str]:
    """The names of all attributes and globals in the methods of these classes."""
    members = (member for base in classes for member in vars(base).values())
    functions = (function for member in members for function in functions_in(member))
    return frozenset(n for f in functions for c in code_objects(f.__code__) for n in c.co_names)


def unheeded(name: str) -> str:
    """The reason to report when this Keras ignores a private name."""
    return f"this Keras does not use {name} as kerchive expects; upgrade kerchive"


class PrivateNames:
    """Writes private attributes, and adds to `reasons` for each write that can have no effect."""

    def __init__(self, reasons: list[str]) -> None:
        self._reasons = reasons
        self._undo: list[Callable[[], object]] = []

    def write(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that the code of `owner`'s class must read."""
        vars(owner)[name] = value
        if name not in _names_used_by(type(owner).__mro__) or getattr(owner, name) is not value:
            self._reasons.append(unheeded(f"{type(owner).__name__}.{name}"))

    def patch(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute that exists, until `undo`."""
        if not hasattr(owner, name):
            self._reasons.append(unheeded(f"{type(owner).__name__}.{name}"))
        fields, earlier = vars(owner), vars(owner).get(name, _ABSENT)
        if earlier is _ABSENT:
            self._undo.append(functools.partial(fields.pop, name, None))
        else:
            self._undo.append(functools.partial(fields.__setitem__, name, earlier))
        fields[name] = value

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
