"""The attribute names that some code may read, judged by the names and texts in it."""

import ast
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from kerchive.introspection import origins, references, source
from kerchive.introspection.assignments import code_objects, functions_in

_BY_NAME = ("getattr", "setattr", "hasattr")
_SETUP = ("__init__", "from_config", "get_config")


class Mentions:
    """What some classes and callables mention, with the project's code that they lead to."""

    def __init__(self, classes: Iterable[type], callables: Iterable[Any] | None) -> None:
        """With None for `callables`, only the classes' own methods are read."""
        classes = set(classes)
        own = {cls: _methods_of(cls) for cls in classes}
        functions = {function for methods in own.values() for function in methods}
        if callables is not None:
            functions |= _reached(classes, callables)
        self.names = frozenset().union(*(_names_in(f.__code__) for f in functions))
        self._dynamic_classes = tuple(
            cls
            for cls, methods in own.items()
            if callables is not None and any("self" in _dynamic_owners(f) for f in methods)
        )
        # Code that looks up a computed name on another object may reach any attribute of any.
        self._reads_anything = callables is not None and any(
            "other" in _dynamic_owners(function)
            for function in functions
            if function.__name__ not in _SETUP and origins.is_users(_module_of(function))
        )

    def may_read(self, cls: type, name: str) -> bool:
        """Whether the code may read this attribute of an instance of `cls`."""
        return name in self.names or self._reads_anything or issubclass(cls, self._dynamic_classes)


def _module_of(function: types.FunctionType) -> str:
    return function.__globals__.get("__name__") or "__main__"


def _methods_of(cls: type) -> list[types.FunctionType]:
    """A class's methods, without the wrappers that a framework's decorators put around them."""
    found = [function for member in vars(cls).values() for function in functions_in(member)]
    if origins.is_framework(cls.__module__):
        return found
    return [function for function in found if not origins.is_framework(_module_of(function))]


def _reached(classes: set[type], callables: Iterable[Any]) -> set[types.FunctionType]:
    """The functions that these may call, with the methods of the project's classes they name."""
    found: set[types.FunctionType] = set()
    known, fresh = set(classes), classes
    callables = list(callables)
    while fresh or callables:
        methods = {name for cls in fresh for name in vars(cls)}
        reached = list(references.reached(fresh, methods, callables))
        found.update(function for function, _ in reached)
        named = (t if isinstance(t, type) else type(t) for _, t in reached)
        fresh = {c for cls in named for c in cls.__mro__ if origins.is_users(c.__module__)}
        fresh, callables = fresh - known, []
        known |= fresh
    return found


@functools.lru_cache(8192)
def _names_in(outer: types.CodeType) -> frozenset[str]:
    """The names in code, with those that it has as texts, as for `getattr` or `attrgetter`."""
    names: set[str] = set()
    for code in code_objects(outer):
        names.update(code.co_names)
        for constant in code.co_consts:
            texts = constant if isinstance(constant, tuple | frozenset) else [constant]
            words = (text for text in texts if isinstance(text, str) and " " not in text)
            names.update(name for word in words for name in word.split("."))
    return frozenset(names)


def _dynamic_owners(function: types.FunctionType) -> Iterator[str]:
    """Yield "self" or "other" for each object whose attributes are reached by no fixed name."""
    code = function.__code__
    if {*_BY_NAME, "vars", "__dict__", "attrgetter"}.isdisjoint(source.mentioned_names(code)):
        return
    if (text := source.function_source(function)) is None:
        yield from ("self", "other")
        return
    own = code.co_varnames[0] if code.co_argcount and "." in code.co_qualname else None
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Call(args=[_, ast.Constant(), *_]) | ast.Call(args=[ast.Constant()]):
                continue
            case ast.Call(func=ast.Name("attrgetter") | ast.Attribute(attr="attrgetter")):
                yield from ("self", "other")
            case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]):
                yield from _kind_of(owner, own, function)
            case ast.Call(ast.Name(called), [owner, *_]) if called in _BY_NAME:
                yield from _kind_of(owner, own, function)


def _kind_of(owner: ast.expr, own: str | None, function: types.FunctionType) -> Iterator[str]:
    """Yield "self" or "other". A module, as in `getattr(keras.ops, name)`, is neither."""
    root = ast.unparse(owner).partition(".")[0]
    if ast.unparse(owner) == own:
        yield "self"
    elif not isinstance(function.__globals__.get(root), types.ModuleType):
        yield "other"
