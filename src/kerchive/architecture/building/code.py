"""Make functions and classes from the code stored in a file.

Only a formula is made without `run_code=True`.
"""

import ast
import base64
import builtins
import linecache
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any

import xxhash

from kerchive.architecture.building.formulas import Libraries
from kerchive.display import printable
from kerchive.errors import RebuildError
from kerchive.introspection import lambdas, origins, source
from kerchive.introspection.formulas import stored
from kerchive.introspection.formulas.function import FormulaFunction
from kerchive.introspection.formulas.stored import Formula
from kerchive.snapshot.records import SHARED, Code
from kerchive.snapshot.values import Value


class CodeRunner:
    """Makes a function, a class or a module from each `Code` record."""

    def __init__(self, decode: Callable[[Value], Any], python: str) -> None:
        self._decode = decode
        self._python = python
        self._classes_under_way = 0
        self._unfilled: list[tuple[dict[str, Any], dict[str, Value]]] = []

    def run(self, code: Code, publish: Callable[[Any], None]) -> None:
        """Make the object. `publish` gets it before its scope is filled, which may refer to it."""
        name = _module_for(code)
        if code.kind == "module":
            publish(module := types.ModuleType(name))
            self._fill(vars(module), code.globals)
            return
        scope = {"__name__": name, "__builtins__": builtins}
        if code.kind == "class":
            self._class(code, scope, publish)
        else:
            self._function(code, scope, publish)

    def formula(self, formula: Formula, libraries: Libraries) -> FormulaFunction:
        """Make a formula's function. Its source is compiled to be looked at, and never run."""
        code, text = formula.code, ast.unparse(formula.syntax.definition)
        values = libraries.scope() | {n: self._variable(v) for n, v in formula.values.items()}
        # A function that it calls goes into the closure. If Keras copies the code without the
        # globals, a name such as `eval` then cannot come to mean another.
        called = {use.root for use in formula.syntax.uses if use.call and not use.attributes}
        free = values.keys() & (called | code.closure.keys())
        mark = stored.OLD_MARK if code.module == stored.OF_KERAS2 else ""
        definition = ast.parse(text).body[0]
        compiled = source.compile_inside(
            getattr(definition, "value", definition), free, _register(text, mark)
        )
        scope = {"__name__": _module_for(code), "__builtins__": builtins}
        scope |= {name: value for name, value in values.items() if name not in free}
        cells = tuple(types.CellType(values[name]) for name in compiled.co_freevars)
        # Keras stores the code of a lambda, and only the name of any other function.
        function = types.FunctionType(compiled, scope, code.name.rpartition(".")[2], None, cells)
        function.__qualname__ = code.name
        function.__defaults__ = self._decode(code.defaults)
        function.__kwdefaults__ = self._decode(code.keyword_defaults)
        return FormulaFunction(function, formula.syntax, libraries.members(), libraries.semantics())

    def _fill(self, scope: dict[str, Any], values: dict[str, Value]) -> None:
        """Decode into `scope` the names that it lacks."""
        for name, value in values.items():
            if name not in scope:
                scope[name] = self._variable(value)

    def _variable(self, value: Value) -> Any:
        made = self._decode(value)
        return vars(made).get(SHARED, made) if type(made) is types.SimpleNamespace else made

    def _class(self, code: Code, scope: dict[str, Any], publish: Callable[[Any], None]) -> None:
        text = code.source or ""
        compiled = source.compile_source(text, filename := _register(text))
        needed = source.names_needed_to_define(compiled)
        self._classes_under_way += 1
        self._fill(scope, {name: value for name, value in code.globals.items() if name in needed})
        exec(compiled, scope)
        cls = scope[code.name.rpartition(".")[2]]
        setattr(cls, source.STORED_ORIGIN, (filename, scope))
        publish(cls)
        self._classes_under_way -= 1
        # A base's methods may name the subclass that is waiting for that base.
        self._unfilled.append((scope, code.globals))
        while self._unfilled and not self._classes_under_way:
            self._fill(*self._unfilled.pop())

    def _function(self, code: Code, scope: dict[str, Any], publish: Callable[[Any], None]) -> None:
        compiled = self._compiled(code)
        cells = {name: types.CellType() for name in compiled.co_freevars}
        function = types.FunctionType(compiled, scope, closure=tuple(cells.values()))
        function.__qualname__ = code.name
        publish(function)
        function.__defaults__ = self._decode(code.defaults)
        function.__kwdefaults__ = self._decode(code.keyword_defaults)
        self._fill(scope, code.globals)
        # Keras's files have the values in order, without their names.
        cells |= {f"#{number}": cell for number, cell in enumerate(cells.values())}
        for name, value in code.closure.items():
            if name in cells:
                cells[name].cell_contents = self._variable(value)

    def _compiled(self, code: Code) -> types.CodeType:
        """A function's code object, from its source or else from its bytecode."""
        if code.source is not None:
            node: Any = ast.parse(code.source).body[0]
            definition = node.value if isinstance(node, ast.Expr) else node
            return source.compile_inside(definition, code.closure, _register(code.source))
        if not lambdas.is_this_release(self._python):
            version = self._python.rpartition(".")[0]
            raise RebuildError(
                f"{printable(code.name)} had no source when it was saved, so it is stored as "
                f"bytecode for Python {printable(version)}. Load it under that version, or build "
                "the model in code and use restore()."
            )
        loaded: types.CodeType = marshal.loads(base64.b64decode(code.bytecode or ""))
        return loaded


def _module_for(code: Code) -> str:
    """The module of stored code. It has a name of its own, so it is not taken for the installed."""
    name = f"{origins.STORED_PACKAGE}.{code.module}"
    sys.modules.setdefault(name, types.ModuleType(name))
    return name


def _register(text: str, prefix: str = "") -> str:
    """Give source a file name under which tracebacks, AutoGraph and a later save can find it."""
    filename = f"{prefix}<kerchive {xxhash.xxh3_64_hexdigest(text.encode())}>"
    linecache.cache[filename] = (len(text), None, f"{text}\n".splitlines(keepends=True), filename)
    return filename
