"""Spark parameters under Horovod's names, each with its getter and its setter."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from pyspark.ml.param import Param, Params

from kerchive.errors import UsageError


def _camel(name: str) -> str:
    return "".join(part.capitalize() for part in name.split("_"))


def _getter(name: str) -> Callable[[Any], Any]:
    return lambda self: self.getOrDefault(name)


def _setter(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, value: self.setParams(**{name: value})


class DeclaredParams(Params):  # type: ignore[misc]
    """Makes a Spark `Param`, a getter and a setter for each entry of `declared`."""

    # For each parameter: its default, and what it is for.
    declared: ClassVar[dict[str, tuple[Any, str]]] = {}
    # Other spellings of a parameter's name.
    aliases: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, (_, purpose) in vars(cls).get("declared", {}).items():
            setattr(cls, name, Param(Params._dummy(), name, purpose))
            for spelling in (name, *(alias for alias, to in cls.aliases.items() if to == name)):
                for prefix, make in ("get", _getter), ("set", _setter):
                    if not hasattr(cls, prefix + _camel(spelling)):
                        setattr(cls, prefix + _camel(spelling), make(name))

    def __init__(self, **values: Any) -> None:
        super().__init__()
        self._setDefault(**{name: default for name, (default, _) in self.declared.items()})
        self.setParams(**values)

    def setParams(self, **values: Any) -> Self:
        values = {self.aliases.get(name, name): value for name, value in values.items()}
        if unknown := values.keys() - self.declared.keys():
            raise UsageError(
                f"{type(self).__name__} has no parameter {min(unknown)!r}. "
                f"It has: {', '.join(self.declared)}."
            )
        self._set(**values)
        return self

    def columns(self, name: str) -> list[str]:
        given = self.getOrDefault(name) or []
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise UsageError(f"{name}= takes a list of column names, but got {given!r}.")
        return list(names)
