"""What a class's constructor assigns to `self`, and running only those parts of it."""

import ast
import builtins
import contextlib
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Collection, Iterator
from typing import Any

from kerchive.introspection import source
from kerchive.introspection.assignments import Assignments, closure_of, functions_in

# The value of an attribute that a constructor would not assign.
UNSET: Any = object()


@functools.lru_cache(1024)
def assigned(classes: tuple[type, ...], methods: tuple[str, ...]) -> frozenset[str]:
    """The attributes that these methods, and those that they call, may assign to `self`."""
    reached = Assignments(classes).mentioned_from(methods)
    members = (member for cls in classes for name, member in vars(cls).items() if name in reached)
    functions = (function for member in members for function in functions_in(member))
    return frozenset(name for function in functions for name in _assigned_to_self(function))


def _assigned_to_self(function: types.FunctionType) -> Iterator[str]:
    code = function.__code__
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for before, step in itertools.pairwise(steps):
        # From Python 3.13, one instruction may load two variables.
        owner = (
            before.argval[-1]
            if isinstance(before.argval, tuple) and before.argval
            else before.argval
        )
        if step.opname == "STORE_ATTR" and code.co_argcount and owner == code.co_varnames[0]:
            yield step.argval


def _constructors(
    classes: tuple[type, ...],
) -> Iterator[tuple[types.FunctionType, ast.FunctionDef]]:
    """Each class's own constructors whose source can be found, with their syntax trees."""
    for cls in classes:
        own = (vars(cls).get(name) for name in ("__post_init__", "__init__"))
        for function in itertools.chain.from_iterable(map(functions_in, own)):
            text = function.__name__.endswith("init__") and source.function_source(function)
            if text and isinstance(tree := ast.parse(text).body[0], ast.FunctionDef):
                yield function, tree


def _targets(statement: ast.AST, owner: str) -> set[str]:
    """What a statement assigns: "x" for a variable, and ".x" for an attribute of `owner`."""
    found = set()
    for node in ast.walk(statement):
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == owner:
            found.add(f".{node.attr}")
    return found


def always_assigned(classes: tuple[type, ...]) -> set[str]:
    """The attributes that an `__init__` assigns outside any condition."""
    return {
        target[1:]
        for function, tree in _constructors(classes)
        for statement in tree.body
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for target in _targets(statement, function.__code__.co_varnames[0])
        if target.startswith(".")
    }


class _Recording:
    """Stands for `self`: it has an object's attributes, and keeps assignments to itself."""

    def __init__(self, obj: Any) -> None:
        self.__obj = obj

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__obj, name)


def work_out(
    obj: Any,
    classes: tuple[type, ...],
    names: Collection[str],
    old_parameters: Collection[str] | None,
) -> dict[str, Any]:
    """The values that `__init__` gives to some attributes, where its old arguments play no part.

    It runs only the statements that lead to them, with the defaults of the parameters that are
    new. An attribute that those statements pass over has the value `UNSET`. One that cannot be
    worked out is left out.
    """
    found: dict[str, Any] = {}
    settled: set[str] = set()
    for function, tree in _constructors(classes):
        owner = function.__code__.co_varnames[0]
        defaults = {}
        # A base's arguments come from its subclass, and so need not be the defaults.
        if old_parameters is not None and function in functions_in(type(obj).__init__):
            parameters = inspect.signature(function).parameters.values()
            defaults = {
                p.name: p.default
                for p in parameters
                if p.name not in old_parameters and p.default is not p.empty
            }
        shadowed = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        outer = function.__globals__ | closure_of(function)
        scope = {name: value for name, value in outer.items() if name not in shadowed}
        scope["__builtins__"] = {n: v for n, v in vars(builtins).items() if n not in shadowed}
        for name in sorted(set(names) - settled):
            # Where a helper method also assigns it, the statements do not tell its value.
            called = tuple(
                sorted(
                    {n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute)} - {"__init__"}
                )
            )
            by_helper = name in assigned(classes, called)
            if not by_helper and f".{name}" not in _targets(tree, owner):
                continue
            recording, statements = (
                _Recording(obj),
                _leading_to(tree, owner, f".{name}", set(names)),
            )
            found.pop(name, None)
            # A NameError means that a statement needs one of the old arguments.
            with contextlib.suppress(Exception):
                if statements and not by_helper:
                    code = source.compile_source(
                        ast.Module(statements, []), "<kerchive constructor>"
                    )
                    exec(code, scope | defaults | {owner: recording})
                    found[name] = vars(recording).get(name, UNSET)
            # A base's value holds only if this class leaves it.
            if found.get(name) is not UNSET:
                settled.add(name)
    return found


def _leading_to(
    tree: ast.FunctionDef, owner: str, wanted: str, missing: set[str]
) -> list[ast.stmt]:
    """The statements that assign `wanted`, and the variables and `missing` attributes they use.

    Empty if one of them may change the object in another way.
    """
    variables = {name for name in _targets(tree, owner) if not name.startswith(".")}
    needed, statements = {wanted}, set[ast.stmt]()
    # Again and again, as a list that was assigned to an attribute may be filled further down.
    for statement in [*reversed(tree.body)] * 3:
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        attributes = {f".{n.attr}" for n in ast.walk(statement) if isinstance(n, ast.Attribute)}
        is_plain = _only_assigns(statement, owner)
        # A call such as `blocks.append(...)` may change what was assigned before it.
        is_changing = not is_plain and (wanted in attributes or needed & names & variables)
        if needed & _targets(statement, owner) or is_changing:
            if not is_plain and owner in names:
                return []
            statements.add(statement)
            needed |= names | {name for name in attributes if name[1:] in missing}
    return [statement for statement in tree.body if statement in statements]


def _only_assigns(statement: ast.stmt, owner: str) -> bool:
    if isinstance(statement, ast.If):
        return all(_only_assigns(inner, owner) for inner in (*statement.body, *statement.orelse))
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return isinstance(statement, ast.Raise | ast.Pass)
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    stored = [
        n for t in targets for n in ast.walk(t) if isinstance(getattr(n, "ctx", 0), ast.Store)
    ]
    parts = [node for node in stored if not isinstance(node, ast.Tuple | ast.List)]
    return all(isinstance(n, ast.Name) or _targets(n, owner) for n in parts)
