"""The classes in a SavedModel that had no `get_config`, and whose arguments it therefore lacks."""

import inspect
from collections.abc import Mapping
from typing import Any

from kerchive.display import printable
from kerchive.errors import RebuildError
from kerchive.legacy.readers.stock_needs import dicts_in
from kerchive.legacy.readers.stored import WITHOUT_CONFIG, KerasContent

_OF_ANY_LAYER = {"self", "name", "trainable", "dtype"}


def _own_arguments(cls: Any) -> list[str]:
    """The arguments that a class's constructor names, with those of the user's base classes."""
    bases = (c for c in cls.__mro__[:-1] if c.__module__.split(".")[0] not in ("keras", "tf_keras"))
    constructors = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    parameters = (p for found in constructors for p in inspect.signature(found).parameters.values())
    named = (p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [name for name in named if name not in _OF_ANY_LAYER]


def require_no_arguments(stored: KerasContent, given: Mapping[str, Any]) -> None:
    """Refuse such a class if it takes arguments, as the author may not have used the defaults."""
    for entry in dicts_in(stored.config):
        if not (isinstance(config := entry.get("config"), dict) and WITHOUT_CONFIG in config):
            continue
        name = str(entry.get("class_name"))
        cls = given.get(name, given.get(name.rpartition(">")[2]))
        if isinstance(cls, type) and (arguments := _own_arguments(cls)):
            raise RebuildError(
                f"{stored.name} does not hold the arguments of {printable(name)} "
                f"({', '.join(arguments)}), as that had no get_config. Make the model in code, and "
                "pass it to restore()."
            )
