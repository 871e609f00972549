"""The parts of a function's globals and closure that its code names.

Code that reads `CONFIG["scale"]` needs that one key, and the rest of `CONFIG` may be private.
"""

import collections
import dataclasses
import enum
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerchive.introspection import origins, references, source
from kerchive.introspection.assignments import closure_of
from kerchive.introspection.references import Step, Uses

_ABOUT_AN_ARRAY = frozenset({"shape", "dtype", "ndim", "size"})
_PLAIN_BASES = (object, dict, tuple, types.SimpleNamespace, types.MappingProxyType)
_MODULES_OF_PLAIN_BASES = frozenset(
    {"abc", "argparse", "collections", "collections.abc", "configparser", "os", "typing"}
)
# What a class has for a slot, for a named tuple's field and for a function that takes no `self`.
_FIELD_DESCRIPTORS = (types.MemberDescriptorType, type(vars(Step)["key"]), staticmethod)


class Fields(types.SimpleNamespace):
    """The named attributes of another object, its `__origin__`."""

    __slots__ = ("__origin__",)
    __origin__: Any


def of(function: types.FunctionType) -> dict[str, Any]:
    """A function's closure and the globals that it reads, each narrowed to what the code names.

    What the code uses as a whole, and any variable, layer or generator, is the very object.
    """
    uses = references.uses_by_name(function.__code__)
    scope = closure_of(function) | source.globals_of(function)
    return {name: narrowed(value, uses.get(name)) for name, value in scope.items()}


def defaults(
    function: types.FunctionType, keep_whole: Callable[[Any], bool] = lambda _: False
) -> dict[str, Any]:
    """A function's defaults by their parameters, the positional ones first, narrowed likewise."""
    code, positional = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(positional) : code.co_argcount]
    values = dict(zip(names, positional, strict=False)) | (function.__kwdefaults__ or {})
    uses = references.uses_by_name(code, tuple(values)) if values else {}
    return {name: narrowed(value, uses.get(name), keep_whole) for name, value in values.items()}


def narrowed(
    value: Any, uses: Uses | None, keep_whole: Callable[[Any], bool] = lambda _: False
) -> Any:
    """A smaller container, or `Fields`, that serves these uses as `value` does. Else `value`."""
    if not uses or () in uses or keep_whole(value):
        return value
    steps = sorted({steps[0] for steps in uses}, key=repr)
    is_sized = type(value) in (list, tuple, set, dict) or _is_table(value)
    if is_sized and steps == [Step("len", None)]:
        return range(len(value))
    if type(value) in (list, tuple):
        return _with_named_items(value, uses, keep_whole)
    is_by_attributes = all(step.kind in ("attribute", "getattr") for step in steps)
    is_by_attributes &= not isinstance(value, dict)
    parts = _fields(value, steps) if is_by_attributes else _items(value, steps)
    if parts is None:
        return value
    parts = {key: narrowed(part, uses_under(uses, key), keep_whole) for key, part in parts.items()}
    if is_by_attributes and not isinstance(value, tuple):
        fields = Fields(**parts)
        fields.__origin__ = value
        return fields
    if isinstance(value, tuple):
        # Like the original, a named tuple is data that a restore does not set.
        return tuple.__new__(type(value), map(parts.get, value._fields))  # type: ignore[attr-defined]
    if isinstance(value, collections.defaultdict):
        return collections.defaultdict(value.default_factory, parts)
    if any(step.kind in ("attribute", "getattr") for step in steps):
        return _of_same_class(value, parts)
    return collections.Counter(parts) if isinstance(value, collections.Counter) else parts


def _with_named_items(items: Any, uses: Uses, keep_whole: Callable[[Any], bool]) -> Any:
    """A list or a tuple with None for each item that the code does not index."""
    indices = [steps[0] for steps in uses if steps[0].kind != "len"]
    valid = range(-len(items), len(items))
    if not all(kind == "item" and isinstance(key, int) and key in valid for kind, key in indices):
        return items
    made: list[Any] = [None] * len(items)
    for _, key in indices:
        index = key % len(items)
        inner = uses_under(uses, index) | uses_under(uses, index - len(items))
        made[index] = narrowed(items[index], inner, keep_whole)
    return type(items)(made)


def _is_table(value: Any) -> bool:
    """Whether a value is an array with rows, or a DataFrame or a Series."""
    is_of_pandas = type(value).__module__.startswith("pandas") and hasattr(type(value), "shape")
    return is_of_pandas or (isinstance(value, np.ndarray) and value.ndim > 0)


def uses_under(uses: Uses, key: Any) -> Uses:
    """The uses of one part of an object. The part is used whole if the object is."""
    return frozenset(steps[1:] for steps in uses if not steps or steps[0].key == key)


def write_back(fields: Fields, name: str, new: Any) -> None:
    """Set an attribute of the object behind `fields`. A narrowed dict keeps its other items."""
    origin = fields.__origin__
    merged = _merged(getattr(origin, name), getattr(fields, name), new)
    if dataclasses.is_dataclass(origin) and not isinstance(origin, type):
        object.__setattr__(origin, name, merged)  # It may be frozen.
    else:
        setattr(origin, name, merged)


def _merged(whole: Any, part: Any, new: Any) -> Any:
    if part is not whole and isinstance(part, range):
        return whole
    if part is not whole and type(part) in (list, tuple) and type(new) is type(part):
        named = {i: n for i, n in enumerate(new[: len(part)]) if part[i] is not None}
        items = [_merged(x, part[i], named[i]) if i in named else x for i, x in enumerate(whole)]
        return type(part)(items)
    if part is whole or not isinstance(part, dict) or not isinstance(new, dict):
        return new
    for key in part.keys() & new.keys():
        whole[key] = _merged(whole[key], part[key], new[key])
    return whole


def _items(value: Any, steps: list[Step]) -> dict[Any, Any] | None:
    """The items that these steps lead to. None if a dict of them would not do for `value`."""
    makes_missing = hasattr(type(value), "__missing__")
    is_known = isinstance(value, collections.defaultdict | collections.Counter)
    is_mapping = isinstance(value, Mapping) and _holds_only_data(type(value))
    if not is_mapping or (makes_missing and not is_known):
        return None
    for kind, key in steps:
        # A dict may also offer its keys as attributes.
        is_item = kind in ("item", "get", "in")
        if not is_item and not (isinstance(value, dict) and _is_key_alone(value, key)):
            return None
    return {key: value[key] for _, key in steps if key in value}


def _is_key_alone(mapping: dict[Any, Any], name: Any) -> bool:
    return isinstance(name, str) and name in mapping and not hasattr(type(mapping), name)


def _of_same_class(mapping: Any, items: dict[Any, Any]) -> Any:
    """A dict of the class of one whose keys are also attributes, made without its constructor."""
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    made = base.__new__(type(mapping))
    base.__init__(made, items)
    attributes = getattr(mapping, "__dict__", {})
    if attributes is mapping:
        object.__setattr__(made, "__dict__", made)
    for name in attributes.keys() & items.keys():
        vars(made)[name] = items[name]
    return made


def _fields(value: Any, steps: list[Step]) -> dict[str, Any] | None:
    """The attributes that these steps lead to. None if one is a method or a property."""
    names = [step.key for step in steps]
    if _is_table(value) and _ABOUT_AN_ARRAY.issuperset(names):
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, tuple) and not set(names) <= set(getattr(value, "_fields", ())):
        return None
    if not _holds_only_data(value if isinstance(value, type) else type(value)):
        return None
    found = {}
    for name in names:
        if not isinstance(name, str) or name.startswith("__"):
            return None
        member = inspect.getattr_static(type(value), name, None)
        if hasattr(type(member), "__get__") and not isinstance(member, _FIELD_DESCRIPTORS):
            return None
        try:
            found[name] = getattr(value, name)
        except AttributeError:
            continue  # The code fails, or tests for the attribute, in a copy too.
        except Exception:
            return None
        if inspect.ismethod(found[name]) and found[name].__self__ is value:
            return None
    return found


def _holds_only_data(cls: type) -> bool:
    """False for the classes of layers, variables, modules, enums and objects with state hooks."""
    if issubclass(cls, enum.Enum) or hasattr(cls, "get_state") or hasattr(cls, "state_dict"):
        return False
    return all(
        base in _PLAIN_BASES
        or origins.home_of(base) in _MODULES_OF_PLAIN_BASES
        or not origins.is_framework(origins.home_of(base))
        for base in cls.__mro__
    )
