"""Check that a function's source has the form of a formula, and find the names that it uses."""

import ast
import warnings
from dataclasses import dataclass, field

from kerchive.introspection.formulas import names

_MOST_CHARACTERS = 20_000
_MOST_DEPTH = 100
_ALLOWED = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.Subscript, ast.Slice, ast.Load),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.MatMult),
    *(ast.BitAnd, ast.BitOr, ast.BitXor, ast.UnaryOp, ast.USub, ast.UAdd, ast.Invert),
    *(ast.Compare, ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE, ast.keyword),
)


class NoFormula(Exception):
    """A function does more than a formula may. The message says what."""


@dataclass(frozen=True)
class Use:
    """A place that uses a name from outside the function, such as `K.sum` or `latent_dim`."""

    node: ast.expr
    # The name, and the attributes that follow it.
    root: str
    attributes: tuple[str, ...]
    call: ast.Call | None

    @property
    def text(self) -> str:
        return ".".join((self.root, *self.attributes))


@dataclass
class Syntax:
    """A function that has the form of a formula. Whether it is one depends on its `uses`."""

    definition: ast.Lambda | ast.FunctionDef
    # Each step's target, if it has one, and its value. The last value is returned.
    steps: list[tuple[ast.expr | None, ast.expr]] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    # What the function imports for itself, by the name that it gives it.
    imports: dict[str, str] = field(default_factory=dict)
    # Whether it reads a parameter named `mask`, in which a Lambda gives it its input's.
    reads_mask: bool = False
    # How many nodes it has.
    size: int = 0


def parse(source: str) -> Syntax:
    """The syntax of a lambda or a `def`, or `NoFormula`. Any text may be given."""
    if len(source) > _MOST_CHARACTERS:
        raise NoFormula("it is too long")
    try:
        with warnings.catch_warnings(action="ignore"):
            (statement,) = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise NoFormula("it is not one function") from None
    definition = statement.value if isinstance(statement, ast.Expr) else statement
    if not isinstance(definition, ast.Lambda | ast.FunctionDef):
        raise NoFormula("it is not one function")
    return _Checker(definition).syntax


class _Checker:
    """Goes through a definition, and fills `syntax`."""

    def __init__(self, definition: ast.Lambda | ast.FunctionDef) -> None:
        self.syntax = Syntax(definition)
        parameters = definition.args
        extras = [*parameters.defaults, *filter(None, parameters.kw_defaults)]
        extras += getattr(definition, "decorator_list", []) + getattr(definition, "type_params", [])
        if extras:
            raise NoFormula("its definition computes something")
        listed = [
            node.arg for node in ast.iter_child_nodes(parameters) if isinstance(node, ast.arg)
        ]
        self._locals = set(listed)
        if len(listed) > len(self._locals):
            raise NoFormula("it has a parameter twice")
        body = definition.body
        *statements, last = body if isinstance(body, list) else [ast.Return(body)]
        for statement in statements:
            self._statement(statement)
        if not isinstance(last, ast.Return) or last.value is None:
            raise NoFormula("it does not end by returning a value")
        self._step(None, last.value)

    def _statement(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            self._step(statement.targets[0], statement.value)
        elif isinstance(statement, ast.Import):
            for alias in statement.names:
                package = alias.name.partition(".")[0]
                self._import(alias.asname or package, alias.name if alias.asname else package)
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            for alias in statement.names:
                self._import(alias.asname or alias.name, f"{statement.module}.{alias.name}")
        elif isinstance(statement, ast.Expr):
            self._step(None, statement.value)
        else:
            raise NoFormula("it has a statement other than an assignment or an import")

    def _import(self, name: str, path: str) -> None:
        # Even one that is not used, as whoever runs the source would import it.
        if names.full_name(path).partition(".")[0] not in ("keras", "tensorflow", "numpy", "math"):
            raise NoFormula(f"it imports {path}")
        if name in self._locals or self.syntax.imports.setdefault(name, path) != path:
            raise NoFormula(f"it gives {name} two meanings")

    def _step(self, target: ast.expr | None, value: ast.expr) -> None:
        self._expression(value, 0)
        self.syntax.steps.append((target, value))
        pending = [] if target is None else [target]
        for part in pending:
            if isinstance(part, ast.Tuple | ast.List):
                pending += part.elts
            elif not isinstance(part, ast.Name):
                raise NoFormula("it assigns to something other than a variable")
            elif part.id in self.syntax.imports or any(part.id == u.root for u in self.syntax.uses):
                raise NoFormula(f"it gives {part.id} two meanings")
            else:
                self._locals.add(part.id)

    def _expression(self, node: ast.AST, depth: int, call: ast.Call | None = None) -> None:
        """Check a node. `call` is the call whose function it is."""
        self.syntax.size += 1
        if depth > _MOST_DEPTH:
            raise NoFormula("it nests too deeply")
        if isinstance(node, ast.Name | ast.Attribute) and (use := self._use(node, call)):
            self.syntax.uses.append(use)
        elif isinstance(node, ast.Attribute):
            if node.attr not in (names.METHODS if call else names.ATTRIBUTES):
                raise NoFormula(f"it uses the {'method' if call else 'attribute'} {node.attr}")
            self._expression(node.value, depth + 1)
        elif call is not None:
            raise NoFormula("it calls one of its own values")
        elif isinstance(node, ast.Call):
            self._expression(node.func, depth + 1, node)
            for argument in (*node.args, *node.keywords):
                self._expression(argument, depth + 1)
        elif isinstance(node, ast.Name):
            self.syntax.reads_mask |= node.id == "mask"
        else:
            _check_kind(node)
            for child in ast.iter_child_nodes(node):
                self._expression(child, depth + 1)

    def _use(self, node: ast.expr, call: ast.Call | None) -> Use | None:
        """The use, if a node is a name from outside with any attributes."""
        root, attributes = node, list[str]()
        while isinstance(root, ast.Attribute):
            attributes.append(root.attr)
            root = root.value
        if not isinstance(root, ast.Name) or root.id in self._locals:
            return None
        if len(attributes) > _MOST_DEPTH:
            raise NoFormula("it nests too deeply")
        return Use(node, root.id, tuple(reversed(attributes)), call)


def _check_kind(node: ast.AST) -> None:
    if isinstance(node, ast.IfExp | ast.BoolOp) or len(getattr(node, "ops", ())) > 1:
        raise NoFormula("it has a branch")
    if isinstance(node, ast.BinOp) and isinstance(getattr(node.left, "value", None), str | bytes):
        raise NoFormula("it works on a text")
    has_double_star = getattr(node, "arg", "") is None or None in getattr(node, "keys", ())
    if has_double_star or not isinstance(node, _ALLOWED):
        raise NoFormula(f"it uses Python's {'**' if has_double_star else type(node).__name__}")
