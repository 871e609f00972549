"""Make our classes pass for Keras's, without importing a Keras or choosing between the two."""

import functools
import operator
from typing import Any, ClassVar, Self

from kerchive import frameworks


@functools.cache
def _mixed(cls: type, bases: tuple[type, ...]) -> type:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_plain": cls}
    return type(cls.__name__, (cls, *bases), names) if bases else cls


def _blank(cls: "type[LazyKerasBase]") -> "LazyKerasBase":
    return cls.__new__(cls)


class LazyKerasBase:
    """Its instances also derive from `keras_base` in each Keras that is imported."""

    keras_base: ClassVar[str]

    @classmethod
    def _in_disguise(cls) -> type:
        bases = map(operator.attrgetter(cls.keras_base), frameworks.imported())
        return _mixed(vars(cls).get("_plain", cls), tuple(bases))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance: Self = object.__new__(cls._in_disguise())
        return instance

    def __getattr__(self, name: str) -> Any:
        """A Keras that was imported after this was made asks for what its base class has."""
        self.__class__ = self._in_disguise()
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (vars(type(self)).get("_plain", type(self)),), self.__getstate__()
