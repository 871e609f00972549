"""Which of Python's operators an instruction stands for."""

import ast

# In the order in which BINARY_OP numbers them, with their names before Python 3.11.
_BINARY: dict[str, type[ast.operator]] = {
    "ADD": ast.Add,
    "AND": ast.BitAnd,
    "FLOOR_DIVIDE": ast.FloorDiv,
    "LSHIFT": ast.LShift,
    "MATRIX_MULTIPLY": ast.MatMult,
    "MULTIPLY": ast.Mult,
    "MODULO": ast.Mod,
    "OR": ast.BitOr,
    "POWER": ast.Pow,
    "RSHIFT": ast.RShift,
    "SUBTRACT": ast.Sub,
    "TRUE_DIVIDE": ast.Div,
    "XOR": ast.BitXor,
}
_BY_NUMBER = [f"{kind}_{name}" for kind in ("BINARY", "INPLACE") for name in _BINARY]
_BY_NUMBER.append("BINARY_SUBSCR")

BINARY = {f"{kind}_{name}": op for kind in ("BINARY", "INPLACE") for name, op in _BINARY.items()}
UNARY: dict[str, type[ast.unaryop]] = {
    "UNARY_NEGATIVE": ast.USub,
    "UNARY_POSITIVE": ast.UAdd,
    "UNARY_INVERT": ast.Invert,
    "UNARY_NOT": ast.Not,
}
_COMPARISONS: tuple[type[ast.cmpop], ...] = (
    *(ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE),
    *(ast.In, ast.NotIn, ast.Is, ast.IsNot),
)
# From Python 3.12 on, the low bits of each of the first six say which outcomes make it true.
_OUTCOMES = (2, 10, 8, 7, 4, 12)


def of_binary_op(argument: int) -> str:
    """The name that a BINARY_OP had when each operator had an instruction of its own."""
    return _BY_NUMBER[argument]


def comparison(name: str, argument: int, version: tuple[int, int]) -> ast.cmpop:
    """The operator of a COMPARE_OP, a CONTAINS_OP or an IS_OP."""
    if name != "COMPARE_OP":
        return _COMPARISONS[argument + (8 if name == "IS_OP" else 6)]()
    if version < (3, 12):
        return _COMPARISONS[argument]()
    number = argument >> (4 if version == (3, 12) else 5)
    if argument & 15 != _OUTCOMES[number]:
        raise IndexError("no Python writes this comparison")
    return _COMPARISONS[number]()
