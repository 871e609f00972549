"""Structs: named tuples, dataclasses, namespaces and enum members, as names and values.

Reading one imports nothing and runs no constructor. Its class is looked for among those that the
process has already defined.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kerchive.display import printable
from kerchive.errors import FormatError, MismatchError

IMMUTABLE = frozenset({"namedtuple", "enum"})
MUTABLE = frozenset({"dataclass", "namespace"})
KINDS = IMMUTABLE | MUTABLE

_NAMESPACES = {cls.__name__: cls for cls in (types.SimpleNamespace, argparse.Namespace)}
_BASES: dict[str, type] = {"namedtuple": tuple, "enum": enum.Enum, "dataclass": object}
# Making a class takes time for each field, so a file may not ask for any number.
_MOST_FIELDS = 1000

# Makes a struct from its values.
Maker = Callable[[Sequence[Any]], Any]


class StructType(NamedTuple):
    """A struct's class, and the names of its values."""

    kind: str
    module: str
    name: str
    fields: tuple[str, ...]


class UnknownClass(MismatchError):
    """The class of a stored struct is not defined here, or has other fields."""


def kind_of(cls: type) -> str:
    """The kind of struct that a class's instances are. Empty if they are not structs."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else ""
    if cls in _NAMESPACES.values():
        return "namespace"
    if not dataclasses.is_dataclass(cls):
        return ""
    # With any of these, an instance is more than its attributes.
    is_more = any(hasattr(cls, name) for name in ("get_state", "state_dict", "__del__"))
    return "dataclass" if not is_more and cls.__new__ is object.__new__ else ""


def fields_of(value: Any) -> dict[str, Any]:
    """A struct's values by name. An enum member's value is left out unless it is simple."""
    if isinstance(value, enum.Enum):
        is_simple = type(value.value) in (bool, int, float, str)
        return {"name": value.name, "value": value.value if is_simple else None}
    names = getattr(type(value), "__dataclass_fields__", {})
    found = {name: getattr(value, name) for name in names if _is_slot(value, name)}
    if isinstance(value, tuple):
        found = dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    return found | getattr(value, "__dict__", {})


def _is_slot(value: Any, name: str) -> bool:
    slot = getattr(type(value), name, None)
    return isinstance(slot, types.MemberDescriptorType) and hasattr(value, name)


def type_of(cls: type, fields: Sequence[str]) -> StructType:
    return StructType(kind_of(cls), cls.__module__, cls.__qualname__, tuple(fields))


def maker(stored: StructType, *, exact: bool) -> Maker:
    """The function that makes structs of a stored type.

    Where the class is not defined, a new one of the same name and fields takes its place. With
    `exact`, that is done only for a named tuple, which still equals the original.
    """
    if stored.kind == "namespace":
        return functools.partial(_with_attributes, _NAMESPACES[stored.name], stored.fields)
    cls = _defined_class(stored)
    if cls is None and exact and stored.kind != "namedtuple":
        raise _unknown(stored, "which is not defined here with the same fields")
    if stored.kind == "enum":
        return functools.partial(_member, stored, cls, exact=exact)
    cls = cls or _substitute(stored)
    if stored.kind == "dataclass":
        return functools.partial(_with_attributes, cls, stored.fields)
    if len(cls._fields) == len(stored.fields):
        return functools.partial(tuple.__new__, cls)
    return functools.partial(_tuple_with_attributes, cls, stored.fields)


def _unknown(stored: StructType, why: str) -> UnknownClass:
    label = printable(f"{stored.module}.{stored.name}")
    return UnknownClass(f"holds a {label}, {why}; import or define it before the restore")


def _subclasses(base: type) -> Iterator[type]:
    """All classes under `base`, with siblings in the order in which they were defined."""
    found, seen = [base], {id(base)}
    for cls in found:
        children: list[type] = type.__subclasses__(cls)
        fresh = [child for child in children if id(child) not in seen]
        seen.update(map(id, fresh))
        found += fresh
        yield from fresh


def _defined_class(stored: StructType) -> Any:
    """The class that fits: the one in its module, or else the last defined, or one that moved."""
    current = getattr(sys.modules.get(stored.module), "__dict__", {}).get(stored.name)
    if isinstance(current, type) and _fits(current, stored):
        return current
    name = stored.name.rpartition(".")[2]
    named = [cls for cls in _subclasses(_BASES[stored.kind]) if cls.__name__ == name]
    fitting = [cls for cls in named if _fits(cls, stored)]
    at_home = [c for c in fitting if (c.__module__, c.__qualname__) == (stored.module, stored.name)]
    if at_home or len({cls.__module__ for cls in fitting}) == 1:
        return (at_home or fitting)[-1]
    return None


def _fits(cls: Any, stored: StructType) -> bool:
    """Whether the stored values make a whole instance of the class."""
    if kind_of(cls) != stored.kind:
        return False
    if stored.kind == "namedtuple":
        has_room = len(stored.fields) == len(cls._fields) or cls.__dictoffset__
        return bool(has_room) and stored.fields[: len(cls._fields)] == cls._fields
    if stored.kind == "dataclass":
        if not cls.__dictoffset__:
            return set(stored.fields) == {field.name for field in dataclasses.fields(cls)}
        # A field with a plain default has it on the class.
        needed = (field.name for field in dataclasses.fields(cls) if field.init)
        return all(name in stored.fields or hasattr(cls, name) for name in needed)
    return True


@functools.lru_cache(256)
def _substitute(stored: StructType) -> Any:
    """A new class for a named tuple or a dataclass."""
    name = stored.name.rpartition(".")[2]
    if len(stored.fields) > _MOST_FIELDS:
        raise FormatError(f"The manifest gives {printable(name)} too many fields.")
    if stored.kind == "namedtuple":
        return collections.namedtuple(name, stored.fields, rename=True, module=__name__)
    return type(name, (types.SimpleNamespace,), {"__module__": __name__})


def _with_attributes(cls: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    made = cls.__new__(cls)
    for name, value in zip(names, values, strict=True):
        slot = getattr(cls, name, None)
        if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
            slot.__set__(made, value)
        else:
            vars(made)[name] = value
    return made


def _tuple_with_attributes(cls: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    count = len(cls._fields)
    made = tuple.__new__(cls, values[:count])
    vars(made).update(zip(names[count:], values[count:], strict=True))
    return made


def _member(stored: StructType, cls: Any, values: Sequence[Any], *, exact: bool) -> Any:
    """An enum's member, by its name. That of combined flags has a "|" between its parts."""
    name, value = values
    members = {} if cls is None else cls.__members__
    if name in members:
        return members[name]
    if cls is not None and issubclass(cls, enum.Flag):
        parts = name.split("|") if name else []
        if (parts or not value) and all(part in members for part in parts):
            return functools.reduce(operator.or_, map(members.get, parts), cls(0))
        if issubclass(cls, int) and type(value) is int:
            return cls(value)  # It has bits without names.
    if exact:
        raise _unknown(stored, f"which has no member {printable(name)} here")
    return _substitute_member(stored.name.rpartition(".")[2], str(name), value)


@functools.lru_cache(256)
def _substitute_member(enum_name: str, name: str, value: Any) -> Any:
    mixed_in = type(value) if type(value) in (int, str) else None
    substitute: Any = enum.Enum(enum_name, {name: value}, type=mixed_in, module=__name__)  # type: ignore[misc]
    return substitute[name]
