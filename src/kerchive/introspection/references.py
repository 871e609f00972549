"""The library functions that some code may call, read from its bytecode."""

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kerchive.introspection import origins, source
from kerchive.introspection.assignments import closure_of, code_objects, functions_in

# A step may call these, but only to make something for the first time.
_SETUP = frozenset({"__init__", "build", "compile", "from_config", "get_config"})


class Reference(NamedTuple):
    """An object that a function names, such as `tf.random.normal`. Each also names None."""

    function: types.FunctionType
    target: Any


def reached(
    classes: Iterable[type], methods: Iterable[str], callables: Iterable[Any]
) -> Iterator[Reference]:
    """What these methods and callables name, and what the functions that they may call name.

    Any of the classes' methods counts as called if its name is mentioned. A library's functions
    are looked into only if one of the classes is from that library.
    """
    members: dict[str, list[Any]] = {}
    packages = set()
    for cls in classes:
        packages.add(cls.__module__.partition(".")[0])
        for name, member in vars(cls).items():
            members.setdefault(name, []).append(member)
    pending = [*callables, *(member for name in methods for member in members.pop(name, ()))]
    seen: set[types.FunctionType] = set()
    while pending:
        for function in _functions_behind(pending.pop()):
            module = function.__globals__.get("__name__") or "__main__"
            is_followed = module.partition(".")[0] in packages or not origins.is_library(module)
            if function in seen or not is_followed:
                continue
            seen.add(function)
            for name in source.mentioned_names(function.__code__) - _SETUP:
                pending += members.pop(name, ())
            yield Reference(function, None)
            for target in _targets(function):
                yield Reference(function, target)
                pending.append(target)


def _functions_behind(value: Any) -> Iterator[types.FunctionType]:
    if isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, types.MethodType):
        value = value.__func__
    is_function = callable(value) or isinstance(value, property | classmethod)
    return functions_in(value) if is_function and not isinstance(value, type) else iter(())


def _targets(function: types.FunctionType) -> Iterator[Any]:
    closure = closure_of(function)
    for root, is_module, attributes in _chains(function.__code__):
        if is_module:
            found = sys.modules.get(root)
        else:
            found = closure.get(root, function.__globals__.get(root))
        for name in attributes:
            if not isinstance(found, types.ModuleType | type):
                break
            found = getattr(found, name, None)
        if found is not None:
            yield found


class _Chain(NamedTuple):
    """A dotted name, which starts at a variable of an outer scope or at a module."""

    root: str
    is_module: bool
    attributes: tuple[str, ...] = ()


@functools.lru_cache(4096)
def _chains(outer: types.CodeType) -> frozenset[_Chain]:
    found: set[_Chain | None] = set()
    # The local variables that an import statement has set.
    imported: dict[str, _Chain] = {}
    for code in code_objects(outer):
        chain, module = None, ""
        for operation, argument in ((i.opname, i.argval) for i in dis.get_instructions(code)):
            if operation in ("LOAD_ATTR", "LOAD_METHOD") and chain is not None:
                chain = chain._replace(attributes=(*chain.attributes, argument))
            elif operation == "IMPORT_NAME":
                chain, module = _Chain(argument.partition(".")[0], True), argument
            elif operation == "IMPORT_FROM":
                chain = _Chain(module, True, (argument,))
            elif operation != "EXTENDED_ARG":
                found.add(chain)
                name = (
                    argument[-1]
                    if isinstance(argument, tuple) and "FAST" in operation
                    else argument
                )
                if operation.startswith("STORE_") and chain is not None and chain.is_module:
                    imported[name] = chain
                chain = None
                if operation.startswith(("LOAD_FAST", "LOAD_DEREF")) and name in imported:
                    chain = imported[name]
                elif operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
                    chain = _Chain(name, False)
    return frozenset(filter(None, found))
