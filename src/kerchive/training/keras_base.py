"""Derive our classes from Keras's, without importing a Keras or choosing between the two."""

import functools
import operator
from typing import Any, ClassVar, Self

from kerchive import frameworks


@functools.cache
def _mixed(cls: type, bases: tuple[type, ...]) -> type:
    """A subclass of `cls` and `bases`, under the name of `cls`."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_plain": cls}
    return type(cls.__name__, (cls, *bases), names) if bases else cls


def _blank(cls: "type[LazyKerasBase]") -> "LazyKerasBase":
    return cls.__new__(cls)


class LazyKerasBase:
    """A class whose instances also derive from `keras_base` in each Keras that is imported."""

    keras_base: ClassVar[str]

    @classmethod
    def _with_keras_bases(cls) -> type:
        bases = map(operator.attrgetter(cls.keras_base), frameworks.imported())
        return _mixed(vars(cls).get("_plain", cls), tuple(bases))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance: Self = object.__new__(cls._with_keras_bases())
        return instance

    def __getattr__(self, name: str) -> Any:
        """Take on the base class of a Keras that was imported after this object was made."""
        self.__class__ = self._with_keras_bases()
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (vars(type(self)).get("_plain", type(self)),), self.__getstate__()
