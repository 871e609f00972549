"""Write a function's source statement by statement, while its instructions are followed."""

import ast
import inspect
import keyword
import math
import unicodedata
from typing import Any

from kerchive.introspection.bytecode.marshalled import CodeObject, Unreadable

# How many constants and characters of text the source may have.
_MOST_CONSTANTS = 20_000


class Imported(ast.Name):
    """What an import has found, which has no name until it is stored. `id` is its full name."""


def identifier(name: str) -> str:
    """A name as source can spell it. Python 2 calls a parameter that it unpacks `.0`."""
    name = f"_packed_{name[1:]}" if name.startswith(".") else name
    is_spelled = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    if not is_spelled or keyword.iskeyword(name):
        raise Unreadable("it has a name that source could not have")
    return name


class SourceWriter:
    """The statements so far, and the interpreter's stack with an expression for each value."""

    def __init__(self, code: CodeObject) -> None:
        self._code = code
        self._budget = _MOST_CONSTANTS
        self._taken = {*code.names, *code.variables, *code.cells}
        # The targets of the last statement that still have a name of our choosing.
        self._unnamed: list[ast.Name] = []
        self.statements: list[ast.stmt] = []
        self.stack: list[ast.expr] = []

    def pop(self, count: int) -> list[ast.expr]:
        if count > len(self.stack):
            raise Unreadable("it uses a value that it does not have")
        return [self.stack.pop() for _ in range(count)][::-1]

    def add(self, statement: ast.stmt) -> None:
        self.statements.append(statement)
        self._unnamed = []

    def constant(self, value: Any) -> ast.expr:
        """A constant as an expression. Marshalled values are shared, so it may be of any size."""
        self._budget -= 1 + (len(value) if isinstance(value, str | bytes) else 0)
        if self._budget < 0:
            raise Unreadable("it has too many constants")
        if isinstance(value, tuple):
            return ast.Tuple([self.constant(item) for item in value])
        if isinstance(value, list):
            return ast.Set([self.constant(item) for item in value])
        if isinstance(value, slice):
            return sliced(*map(self.constant, (value.start, value.stop, value.step)))
        if isinstance(value, CodeObject):
            raise Unreadable("it defines a function or has a comprehension")
        if isinstance(value, bytes) and self._code.layout < (3,):
            return ast.Constant(value.decode("latin-1"))
        if isinstance(value, int | float) and math.copysign(1, value > 0 or value) < 0:
            # As a constant, it would be written without brackets in `(-2) ** x`.
            return ast.UnaryOp(ast.USub(), ast.Constant(-value))
        if isinstance(value, complex):
            imaginary = ast.BinOp(self.constant(value.imag), ast.Mult(), ast.Constant(1j))
            return ast.BinOp(self.constant(value.real), ast.Add(), imaginary)
        return ast.Constant(value)

    def _new_name(self) -> ast.Name:
        while (name := f"_{len(self._taken)}") in self._taken:
            self._taken.add(f"#{name}")
        self._taken.add(name)
        return ast.Name(name)

    def _named(self, value: ast.expr) -> ast.Name:
        """A new variable that holds a value, which is thus computed once and now."""
        self.add(ast.Assign([name := self._new_name()], value, lineno=0))
        self._unnamed = [name]
        return name

    def copy(self, depth: int) -> None:
        """Push the value that lies `depth` from the top once more."""
        if not isinstance(self.stack[-depth], ast.Name):
            self.stack[-depth] = self._named(self.stack[-depth])
        self.stack.append(self.stack[-depth])

    def unpack(self, count: int) -> None:
        if not 0 < count <= 100:
            raise Unreadable("it unpacks too many values")
        names = [self._new_name() for _ in range(count)]
        self.add(ast.Assign([ast.Tuple([*names])], self.stack.pop(), lineno=0))
        self._unnamed = names
        self.stack += reversed(names)

    def store(self, name: str) -> None:
        """Assign the top value to a local variable."""
        value = self.stack.pop()
        # In `a, b = b, a`, the stack still has the old `a` when the new one is stored.
        for index, waiting in enumerate(self.stack):
            if any(type(part) is ast.Name and part.id == name for part in ast.walk(waiting)):
                self.stack[index] = self._named(waiting)
        if isinstance(value, Imported):
            self.add(_import(value.id, name))
        elif value in self._unnamed and all(other.id != name for other in self._unnamed):
            assert isinstance(value, ast.Name)
            self._unnamed = [ast.Name(name) if x is value else x for x in self._unnamed]
            value.id = name
        else:
            self.add(ast.Assign([ast.Name(name)], value, lineno=0))

    def finish_early(self) -> None:
        """Give each value that is still on the stack a line, so that it can be seen."""
        self.statements += map(ast.Expr, self.pop(len(self.stack)))

    def source(self) -> str:
        """The function so far. It is a lambda if it does nothing but return a value."""
        parameters, body = _parameters(self._code), self.statements
        if len(body) == 1 and isinstance(body[0], ast.Return):
            return ast.unparse(ast.Lambda(parameters, body[0].value or ast.Constant(None)))
        name = self._code.name
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "function"
        lines = [ast.unparse(statement) for statement in body]
        return "\n    ".join([f"def {name}({ast.unparse(parameters)}):", *lines])


def sliced(*parts: ast.expr) -> ast.Slice:
    """The slice with a start, a stop and perhaps a step."""
    return ast.Slice(*(None if getattr(x, "value", 0) is None else x for x in parts))


def _import(path: str, name: str) -> ast.stmt:
    package, _, last = path.rpartition(".")
    alias = ast.alias(last, None if name == last else name)
    return ast.ImportFrom(package, [alias], 0) if package else ast.Import([alias])


def _parameters(code: CodeObject) -> ast.arguments:
    has_args = bool(code.flags & inspect.CO_VARARGS)
    has_kwargs = bool(code.flags & inspect.CO_VARKEYWORDS)
    named = code.positional + code.keywords
    if min(code.positional, code.keywords) < 0 or named + has_args + has_kwargs > len(
        code.variables
    ):
        raise Unreadable("it has more parameters than variables")
    names = [ast.arg(identifier(name)) for name in code.variables[: named + has_args + has_kwargs]]
    return ast.arguments(
        posonlyargs=[],
        args=names[: code.positional],
        vararg=names[named] if has_args else None,
        kwonlyargs=names[code.positional : named],
        kw_defaults=[None] * code.keywords,
        kwarg=names[-1] if has_kwargs else None,
        defaults=[],
    )
