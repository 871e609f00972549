"""Find the source of a live function or class, and prove that it is the code that runs."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import itertools
import linecache
import re
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from kerchive.introspection.assignments import closure_of, code_objects, functions_in

# The attribute in which a class that was made from stored code keeps its file name and globals.
STORED_ORIGIN = "__kerchive_origin__"

_ANNOTATIONS = __future__.annotations.compiler_flag
_Definition = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef
# These vary with what else is in the module or the notebook cell, and change no result.
_INCIDENTAL = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP"})
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
# The functions that Python makes for a part of a statement.
_RUNS_AT_ONCE = re.compile(r"<(\w+comp|genexpr|generic parameters of .*)>")
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


@functools.lru_cache(4096)
def _loads(code: types.CodeType) -> tuple[str, ...]:
    return tuple(i.argval for i in dis.get_instructions(code) if i.opname in _GLOBAL_LOADS)


def global_names(code: types.CodeType) -> list[str]:
    """The globals that the code and the code nested in it read, in order of first use."""
    return list(dict.fromkeys(name for inner in code_objects(code) for name in _loads(inner)))


def names_needed_to_define(code: types.CodeType) -> set[str]:
    """The globals that a class statement uses as it runs, as opposed to when its methods do."""
    names: set[str] = set()
    assigned = {"__name__", "__annotations__"}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME":
            assigned.add(instruction.argval)
        elif instruction.opname in _GLOBAL_LOADS and instruction.argval not in assigned:
            names.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            is_function = inner.co_flags & inspect.CO_OPTIMIZED
            if not is_function or _RUNS_AT_ONCE.fullmatch(inner.co_name):
                names |= names_needed_to_define(inner)
    return names


def mentioned_names(code: types.CodeType) -> frozenset[str]:
    """The names of all globals, attributes and imports in the code, at any depth."""
    return frozenset(name for inner in code_objects(code) for name in inner.co_names)


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function reads, with their values."""
    scope = function.__globals__
    return {name: scope[name] for name in global_names(function.__code__) if name in scope}


def compile_source(source: str | ast.Module, filename: str, flags: int = _ANNOTATIONS) -> Any:
    """Compile a module. Annotations stay unevaluated, so the names in them are not needed."""
    with warnings.catch_warnings(action="ignore"):
        return compile(source, filename, "exec", flags=flags, dont_inherit=True)


def compile_inside(
    node: ast.AST, free: Iterable[str], filename: str, flags: int = _ANNOTATIONS
) -> types.CodeType:
    """The code of a definition, compiled where the names in `free` belong to an outer function."""
    free, name = sorted(free), getattr(node, "name", None)
    declaration = f"global {name}" if name and name not in free else "pass"
    module = ast.parse(f"def outer({', '.join(free)}): {declaration}")
    outer: Any = module.body[0]
    outer.body.append(
        ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    )
    wanted = name or "<lambda>"
    compiled = compile_source(module, filename, flags)
    return next(code for code in list(code_objects(compiled))[2:] if code.co_name == wanted)


def assigned_names(code: types.CodeType) -> set[str]:
    """The globals and the variables of outer functions that the code assigns."""
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    found = (i for inner in code_objects(code) for i in dis.get_instructions(inner))
    return {instruction.argval for instruction in found if instruction.opname in stores}


@functools.lru_cache(4096)
def assigned_globals(code: types.CodeType) -> frozenset[str]:
    found = (i for inner in code_objects(code) for i in dis.get_instructions(inner))
    return frozenset(step.argval for step in found if step.opname == "STORE_GLOBAL")


@functools.lru_cache(4096)
def imported_names(code: types.CodeType) -> frozenset[str]:
    """The modules that the code imports as it runs."""
    found = (i for inner in code_objects(code) for i in dis.get_instructions(inner))
    return frozenset(step.argval for step in found if step.opname == "IMPORT_NAME")


@functools.lru_cache(4096)
def only_appends_to(code: types.CodeType, name: str) -> bool:
    """Whether the code does nothing with the list of this name but call its `append`."""
    steps = [step for inner in code_objects(code) for step in instructions(inner)]
    return all(
        after == ("LOAD_ATTR", "append")
        for (operation, argument), after in itertools.pairwise(steps)
        if argument == name and operation.startswith(("LOAD", "STORE"))
        if operation not in ("LOAD_CONST", "LOAD_CLOSURE")
    )


def instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """Each operation and its argument, in a form that does not depend on the code around them."""
    return [
        (i.opname.replace("METHOD", "ATTR"), None if i.opcode in _JUMPS else i.argval)
        for i in dis.get_instructions(code)
        if i.opname not in _INCIDENTAL
    ]


def _fingerprint(code: types.CodeType) -> Any:
    """A value that is equal for two compilations of the same source."""

    def constant(value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return _fingerprint(value) if value.co_flags & inspect.CO_OPTIMIZED else value.co_name
        return value if isinstance(value, frozenset) else repr(value)

    steps = [(operation, constant(argument)) for operation, argument in instructions(code)]
    keywords = [repr(value) for value in code.co_consts if isinstance(value, tuple)]
    return code.co_varnames, code.co_argcount, steps, keywords


def _matches(compiled: types.CodeType, live: types.CodeType) -> bool:
    """Whether the live code is what its source compiles to.

    Code that reads a global which no source can name was rewritten by an import hook. That leaves
    nothing to compare, so its source is believed.
    """
    if _fingerprint(compiled) == _fingerprint(live):
        return True
    return not all(name.isidentifier() for name in global_names(live))


@functools.lru_cache(16)
def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


def _nodes(filename: str, module_globals: dict[str, Any] | None) -> Iterator[ast.AST]:
    tree = _parse("".join(linecache.getlines(filename, module_globals)))
    return iter(()) if tree is None else ast.walk(tree)


def _first_line(node: Any) -> int:
    return int(min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))]))


def _bare(node: Any) -> Any:
    """A definition without decorators and defaults, whose results are stored as values."""
    node = copy.deepcopy(node)
    node.args.defaults = []
    node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    if not isinstance(node, ast.Lambda):
        node.decorator_list = []
    return node


# Remembered, so that editing a script while it trains does not fail its later saves.
_function_sources: dict[tuple[str, types.CodeType], str] = {}


def function_source(function: types.FunctionType) -> str | None:
    """A function's source without decorators and defaults. None if it is missing or edited."""
    live = function.__code__
    key = live.co_filename, live
    if key in _function_sources:
        return _function_sources[key]
    for node in _nodes(live.co_filename, function.__globals__):
        if isinstance(node, _Definition) and _first_line(node) == live.co_firstlineno:
            if getattr(node, "name", "<lambda>") != live.co_name:
                continue
            try:
                flags = live.co_flags & _ANNOTATIONS
                compiled = compile_inside(bare := _bare(node), live.co_freevars, "<check>", flags)
            except SyntaxError:
                continue
            if _matches(compiled, live):
                return _function_sources.setdefault(key, ast.unparse(bare))
    return None


def methods_of(cls: type) -> list[types.FunctionType]:
    """The functions written in the class's body, nested classes included."""
    found = []
    for member in vars(cls).values():
        if isinstance(member, type) and member.__qualname__.startswith(f"{cls.__qualname__}."):
            found += methods_of(member)
        for function in functions_in(member):
            if f".{cls.__name__}." in f".{function.__code__.co_qualname}":
                found.append(function)
    return found


def scope_of(cls: type) -> dict[str, Any]:
    """The names that the class's code can see."""
    methods = methods_of(cls)
    module = sys.modules.get(cls.__module__)
    home = methods[0].__globals__ if methods else vars(module) if module else {}
    scope = dict(vars(cls)[STORED_ORIGIN][1] if STORED_ORIGIN in vars(cls) else home)
    for method in methods:
        scope.update(closure_of(method))
    return scope


@functools.lru_cache(256)
def class_definition(cls: type) -> ast.ClassDef | None:
    """The syntax tree of a class. None if its source is missing or has been edited."""
    methods = [method.__code__ for method in methods_of(cls)]
    if STORED_ORIGIN in vars(cls):
        files = [vars(cls)[STORED_ORIGIN][0]]
    elif methods:
        files = [methods[0].co_filename]
    elif module_file := getattr(sys.modules.get(cls.__module__), "__file__", None):
        files = [module_file]
    else:
        # A notebook's cells are known only here; the last definition is the one in force.
        files = [name for name, entry in linecache.cache.items() if entry[1:2] == (None,)][::-1]
    for filename in files:
        named = (n for n in _nodes(filename, None) if isinstance(n, ast.ClassDef))
        for node in reversed([n for n in named if n.name == cls.__name__]):
            if _defines(node, methods):
                return node
    return None


def _defines(node: ast.ClassDef, methods: list[types.CodeType]) -> bool:
    """Whether a class statement compiles to each of the live `methods`."""
    free = {name for method in methods for name in method.co_freevars} - {"__class__"}
    flags = methods[0].co_flags & _ANNOTATIONS if methods else 0
    try:
        compiled = list(code_objects(compile_inside(node, free, "<check>", flags)))
    except SyntaxError:
        return False
    return all(
        any(code.co_name == live.co_name and _matches(code, live) for code in compiled)
        for live in methods
    )
