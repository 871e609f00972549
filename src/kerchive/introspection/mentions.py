"""The attribute names that some code may read, judged by the names and texts in it."""

import ast
import functools
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from kerchive.introspection import origins, references, source
from kerchive.introspection.assignments import code_objects, functions_in

_BY_NAME = ("getattr", "setattr", "hasattr")
_ANYTHING = (("self", ".*"), ("other", ".*"))
_SETUP = ("__init__", "from_config", "get_config")


class Mentions:
    """What some classes and callables mention, with the project's code that they lead to."""

    def __init__(
        self, classes: Iterable[type], callables: Iterable[Any] | None, lenders: Iterable[type] = ()
    ) -> None:
        """With None for `callables`, only the classes' own methods are read.

        Of the methods of `lenders`, only those count that are among the callables or are named.
        """
        classes, lenders = set(classes), set(lenders)
        own = {cls: _methods_of(cls) for cls in classes | lenders}
        functions = {function for cls in classes for function in own[cls]}
        pending = list(callables or ())
        members = [item for cls in lenders for item in vars(cls).items() if item[0] != "__init__"]
        while True:
            functions |= set() if callables is None else _reached(classes, pending)
            self.names = frozenset().union(*(_names_in(f.__code__) for f in functions))
            named = (m for name, m in members if name in self.names or name.startswith("__"))
            if not (pending := [f for m in named for f in functions_in(m) if f not in functions]):
                break
            functions.update(pending)
        # The patterns of the computed names that code looks up, with the class that it does so on.
        self._computed: set[tuple[type, str]] = set()
        if callables is None:
            return
        for cls, methods in own.items():
            for on, pattern in (each for method in methods for each in _computed_lookups(method)):
                self._computed.update([(cls, pattern)] if on == "self" else [])
        for function in functions:
            if function.__name__ not in _SETUP and origins.is_users(_module_of(function)):
                lookups = _computed_lookups(function)
                self._computed.update((object, pattern) for on, pattern in lookups if on == "other")

    def may_read(self, cls: type, name: str) -> bool:
        """Whether the code may read this attribute of an instance of `cls`."""
        return name in self.names or any(
            issubclass(cls, owner) and re.fullmatch(pattern, name)
            for owner, pattern in self._computed
        )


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


def _computed_lookups(function: types.FunctionType) -> Iterator[tuple[str, str]]:
    """Yield "self" or "other", and a pattern of the name, for each lookup by no fixed name."""
    code = function.__code__
    if {*_BY_NAME, "vars", "__dict__", "attrgetter"}.isdisjoint(source.mentioned_names(code)):
        return
    if (text := source.function_source(function)) is None:
        yield from _ANYTHING
        return
    own = code.co_varnames[0] if code.co_argcount and "." in code.co_qualname else None
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Call(args=[_, ast.Constant(), *_]) | ast.Call(args=[ast.Constant()]):
                continue
            case ast.Call(func=ast.Name("attrgetter") | ast.Attribute(attr="attrgetter")):
                yield from _ANYTHING
            case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]):
                yield from ((kind, ".*") for kind in _kind_of(owner, own, function))
            case ast.Call(ast.Name(called), [owner, *rest]) if called in _BY_NAME:
                pattern = _pattern_of(rest[0]) if rest else ".*"
                yield from ((kind, pattern) for kind in _kind_of(owner, own, function))


def _pattern_of(name: ast.expr) -> str:
    """A regular expression for what an expression such as `f"dense_{i}"` may give."""
    match name:
        case ast.Constant(str(text)):
            return re.escape(text)
        case ast.JoinedStr(parts):
            return "".join(map(_pattern_of, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _pattern_of(left) + _pattern_of(right)
    return ".*"


def _kind_of(owner: ast.expr, own: str | None, function: types.FunctionType) -> Iterator[str]:
    """Yield "self" or "other". A module, as in `getattr(keras.ops, name)`, is neither."""
    root = ast.unparse(owner).partition(".")[0]
    if ast.unparse(owner) == own:
        yield "self"
    elif not isinstance(function.__globals__.get(root), types.ModuleType):
        yield "other"
