"""Work out a formula's value from its syntax tree."""

import ast
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerchive.introspection.formulas import budget, names
from kerchive.introspection.formulas.syntax import Syntax

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
# These are worked out step by step, so that the budget sees each: an operator and its start.
_FOLDS = {"builtins.sum": (operator.add, 0), "math.prod": (operator.mul, 1)}


class Member(NamedTuple):
    """A library's function or constant, with its full name."""

    name: str
    value: Any


class Semantics:
    """What operations mean. Here, that is whatever Python and the values make of them."""

    def keywords(self, inputs: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments of a call whose first argument is `inputs`."""
        return given

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply one of the functions of `operator`, which indexing is too."""
        return function(*operands)

    def attribute(self, value: Any, name: str) -> Any:
        """One of `names.ATTRIBUTES`, or the result of one of `names.METHODS`."""
        return getattr(value, name)() if name in names.METHODS else getattr(value, name)

    def call(self, member: Member, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return member.value(*args, **kwargs)

    def result(self, value: Any) -> Any:
        """What the function returns, given the value of its last step."""
        return value


class Evaluation:
    """One call of a formula. `members` has each node that stands for something of a library's."""

    def __init__(
        self, semantics: Semantics, members: Mapping[ast.expr, Member], variables: dict[str, Any]
    ) -> None:
        self._semantics, self._members, self._variables = semantics, members, variables
        self._budget = budget.Budget(variables.values())

    def run(self, syntax: Syntax) -> Any:
        for target, node in syntax.steps:
            value = self._value(node)
            if target is not None:
                self._assign(target, value)
        return self._semantics.result(value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = value
            return
        assert isinstance(target, ast.Tuple | ast.List)
        for part, item in zip(target.elts, budget.items_of(value), strict=True):
            self._assign(part, item)

    def _value(self, node: ast.expr | None) -> Any:
        if node is None or isinstance(node, ast.Constant):
            return node and node.value
        if node in self._members:
            return self._members[node].value
        if isinstance(node, ast.Name):
            return self._variables[node.id]
        if isinstance(node, ast.Attribute):
            return self._attribute(self._value(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            value, index = self._value(node.value), self._value(node.slice)
            self._budget.before_indexing(value, index)
            found = self._semantics.operate(operator.getitem, value, index)
            # An item of a list or a dict is nothing new.
            is_item = isinstance(value, list | tuple | dict) and not isinstance(index, slice)
            return found if is_item else self._budget.spend(found)
        return self._budget.spend(self._made(node))

    def _made(self, node: ast.expr) -> Any:
        """The value of a node that makes a new one."""
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Tuple | ast.List):
            items = self._items(node.elts)
            return items if isinstance(node, ast.List) else tuple(items)
        if isinstance(node, ast.Dict):
            return dict(
                zip(map(self._value, node.keys), map(self._value, node.values), strict=True)
            )
        if isinstance(node, ast.Slice):
            return slice(*map(self._value, (node.lower, node.upper, node.step)))
        if isinstance(node, ast.UnaryOp):
            return self._semantics.operate(_OPERATORS[type(node.op)], self._value(node.operand))
        if isinstance(node, ast.Compare):
            kind, sides = node.ops[0], (node.left, *node.comparators)
            return self._binary(_OPERATORS[type(kind)], *map(self._value, sides))
        assert isinstance(node, ast.BinOp)
        return self._binary(_OPERATORS[type(node.op)], *map(self._value, (node.left, node.right)))

    def _binary(self, function: Callable[..., Any], left: Any, right: Any) -> Any:
        self._budget.before_operator(function, left, right)
        return self._semantics.operate(function, left, right)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            is_spread = isinstance(node, ast.Starred)
            value = self._value(node.value if isinstance(node, ast.Starred) else node)
            items += budget.items_of(value) if is_spread else [value]
        return items

    def _attribute(self, value: Any, name: str) -> Any:
        if type(value) is types.SimpleNamespace and name in vars(value):
            return vars(value)[name]
        if name not in names.ATTRIBUTES:
            raise AttributeError(
                f"A stored function cannot use {name} of a {type(value).__name__}."
            )
        return self._semantics.attribute(value, name)

    def _call(self, node: ast.Call) -> Any:
        args = self._items(node.args)
        kwargs = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
        self._budget.spend([args, kwargs])
        if (member := self._members.get(node.func)) is not None:
            self._check_arguments(member.name, args, kwargs)
            if member.name in _FOLDS:
                return self._fold(*_FOLDS[member.name], args, kwargs)
            return self._semantics.call(member, args, kwargs)
        if isinstance(node.func, ast.Attribute):
            return self._semantics.attribute(self._value(node.func.value), node.func.attr)
        return self._value(node.func)(*args, **kwargs)

    def _fold(
        self, function: Callable[..., Any], start: int, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        # After `from keras.backend import *`, `sum(x, 1)` is not Python's.
        is_tensor = hasattr(args[0], "shape") and not isinstance(args[0], np.ndarray)
        if is_tensor or kwargs.keys() - {"start"}:
            raise TypeError("A stored function can give sum and prod nothing but a list.")
        total = args[1] if len(args) > 1 else kwargs.get("start", start)
        for item in budget.items_of(args[0]):
            total = self._budget.spend(self._binary(function, total, item))
        return total

    def _check_arguments(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Refuse arguments with which a library's function would do more than compute."""
        # With a function, `keras.ops.while_loop` would be a loop.
        if any(callable(x) and not _is_dtype(x) for x in budget.parts_of([args, kwargs])):
            raise TypeError(f"A stored function cannot give a function to {name}.")
        if name in ("builtins.list", "builtins.tuple", "builtins.max", "builtins.min"):
            budget.items_of(args[0] if len(args) == 1 else args)
            self._budget.before_comparing(args)
        if name.startswith("numpy."):
            first, *rest = args
            budget.check_numbers(first)
            texts = budget.parts_of([rest, *kwargs.values()])
            dtypes: Any = (x for x in texts if isinstance(x, str | bytes | np.dtype))
            is_numeric = all(np.dtype(dtype).kind in "biufc" for dtype in dtypes)
            if len(rest) > 1 or not is_numeric:
                raise TypeError(f"A stored function can give {name} only a dtype or an axis.")


def _is_dtype(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, np.number | np.bool_ | int | float)
