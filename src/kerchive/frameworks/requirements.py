"""Check that Keras's objects have the private names that kerchive reads.

Many are read with a default, or from a list of names, because not every object has them. If Keras
renamed one, its state would be lost in silence.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from kerchive.frameworks import releases
from kerchive.introspection.assignments import Assignments


class Required(NamedTuple):
    """The names that one of Keras's classes must have, each in a text with spaces between."""

    cls: type
    # What its constructor gives every instance.
    always: str = ""
    # Its methods, and what they assign when it is needed.
    later: str = ""


class Requirements:
    """Checks objects against a table of required names."""

    def __init__(self, keras: Any, table: Iterable[Required]) -> None:
        self._keras, self._table = keras, list(table)
        self._names_of = functools.lru_cache(1024)(self._checked_names)

    def check(self, obj: Any) -> None:
        """Raise if the object, or its Keras class, lacks a name."""
        names = self._names_of(type(obj).__mro__)
        if names and not vars(obj).keys() >= names:
            self.require(obj, names)

    def require(self, owner: Any, names: Iterable[str]) -> None:
        """Raise if an object or a class lacks one of these names."""
        if missing := sorted(name for name in names if not hasattr(owner, name)):
            cls = owner if isinstance(owner, type) else type(owner)
            what = f"Its {cls.__name__} has no {', '.join(missing)}."
            raise releases.unsupported(self._keras.__name__, self._keras.__version__, what)

    def _checked_names(self, ancestry: tuple[type, ...]) -> frozenset[str]:
        """The names that each instance of a class must have, once the class has the others."""
        rows = [row for row in self._table if row.cls in ancestry]
        for row in (row for row in rows if row.later):
            self.require(row.cls, set(row.later.split()) - Assignments(row.cls.__mro__).anywhere)
        return frozenset(name for row in rows for name in row.always.split())
