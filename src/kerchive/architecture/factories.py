"""Objects that are made again by a known call, such as `functools.partial`."""

import argparse
import collections
import contextlib
import enum
import functools
import logging
import re
import types
from collections.abc import Callable
from typing import Any

from kerchive.errors import FormatError
from kerchive.frameworks import generators
from kerchive.frameworks.kinds import Recipe
from kerchive.introspection import named_parts, origins
from kerchive.snapshot import dtypes

_NAMESPACES: dict[str, type] = {"simple": types.SimpleNamespace, "argparse": argparse.Namespace}
# The only methods of Keras's own classes that a file may hold without consent.
HARMLESS_METHODS = ("call", "__call__")


class Ids:
    """Stands for the set of the `id`s of some objects, which a load makes from their copies."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects


@functools.cache
def _types() -> dict[str, type]:
    """The types that a file may name without consent, by their stored names."""
    builtin = bool, int, float, complex, str, bytes, list, tuple, dict, set
    found: dict[str, type] = {kind.__name__: kind for kind in builtin}
    for name in dtypes.NUMERIC:
        # An old ml_dtypes, such as the one that TensorFlow 2.15 needs, lacks some.
        with contextlib.suppress(FormatError):
            found[f"numpy.{name}"] = dtypes.NUMERIC[name].type
    return found


def recipe(value: Any) -> Recipe | None:
    """The maker in `MAKERS` and the arguments that make `value` again. None if there is none."""
    cls = type(value)
    if isinstance(value, type):
        return next((("type", [name]) for name, kind in _types().items() if kind is value), None)
    if cls is Ids:
        return "ids", [value.objects]
    if cls is functools.partial:
        return "partial", [value.func, value.args, value.keywords]
    if cls is types.MethodType:
        return _method(value)
    if isinstance(value, enum.Enum):
        return "enum", [cls, value.value]
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return "namedtuple", [cls, list(value)]
    if isinstance(value, dict | list) and cls.__module__ not in ("builtins", "collections"):
        content = dict(value) if isinstance(value, dict) else list(value)
        fields = {} if getattr(value, "__dict__", None) is value else getattr(value, "__dict__", {})
        return "container", [cls, content, dict(fields), getattr(value, "__dict__", None) is value]
    if cls is re.Pattern:
        return "pattern", [value.pattern, int(value.flags)]
    if isinstance(value, logging.Logger):
        return "logger", [value.name]
    if (kind := generators.kind_of(value)) is not None:
        (accessor,) = generators.accessors(value).values()
        return kind, [accessor.get()]
    if cls is named_parts.Fields:
        return "namespace", ["simple", vars(value)]
    return next((("namespace", [n, vars(value)]) for n, k in _NAMESPACES.items() if cls is k), None)


def _method(method: types.MethodType) -> Recipe:
    """A bound method's recipe: by its class and name, or else by its function."""
    function, owner, name = method.__func__, method.__self__, method.__name__
    for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
        member = vars(cls).get(name)
        if member is function or getattr(member, "__func__", None) is function:
            return "method", [cls, name, owner]
    return "bound_function", [function, owner]


def _bind(cls: type, name: str, owner: Any) -> Any:
    member = vars(cls)[name]
    return types.MethodType(getattr(member, "__func__", member), owner)


def _subclass(cls: Any, base: type | tuple[type, ...]) -> Any:
    """`cls`, if it is a subclass of `base`. A file could name any other object."""
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise FormatError("The manifest names a class where another kind of class belongs.")
    return cls


def _container(cls: Any, content: Any, fields: dict[str, Any], is_own_dict: bool) -> Any:
    """An instance of a subclass of dict or list, made without the subclass's constructor."""
    base: Any = next(k for k in (collections.OrderedDict, dict, list) if issubclass(cls, k))
    # The audit takes `content` for what the container will hold, so it may be nothing else.
    is_alike = isinstance(content, dict if issubclass(cls, dict) else list)
    if cls is base or not is_alike or (is_own_dict and fields):
        raise FormatError("The manifest has a container in a form that kerchive never writes.")
    container = base.__new__(cls)
    base.__init__(container, content)
    if is_own_dict:
        object.__setattr__(container, "__dict__", container)
    for name, value in fields.items():
        vars(container)[name] = value
    return container


MAKERS: dict[str, Callable[..., Any]] = {
    "ids": lambda objects: set(map(id, objects)),
    "native_variable": lambda variable: variable.value,
    "type": lambda name: _types()[name],
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
    "method": _bind,
    "bound_function": types.MethodType,
    "enum": lambda cls, value: _subclass(cls, enum.Enum)(value),
    "namedtuple": lambda cls, items: tuple.__new__(_subclass(cls, tuple), items),
    "namedtuple_class": lambda module, name, fields, defaults: collections.namedtuple(
        name, fields, defaults=defaults, module=f"{origins.STORED_PACKAGE}.{module}"
    ),
    "container": lambda cls, *rest: _container(_subclass(cls, (dict, list)), *rest),
    "pattern": re.compile,
    "logger": logging.getLogger,
    "numpy_generator": functools.partial(generators.make, "numpy_generator"),
    "numpy_random_state": functools.partial(generators.make, "numpy_random_state"),
    "python_generator": functools.partial(generators.make, "python_generator"),
    "namespace": lambda kind, fields: _NAMESPACES[kind](**fields),
}
