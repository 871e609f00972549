"""Follow instructions that neither branch nor loop, and build the source that they came from."""

import ast
import re
from typing import Any

from kerchive.introspection.bytecode import operators
from kerchive.introspection.bytecode.instructions import Instruction, Version
from kerchive.introspection.bytecode.marshalled import CodeObject, Unreadable
from kerchive.introspection.bytecode.writing import Imported, SourceWriter, identifier, sliced

# The name under which the source has TensorFlow, whose `div` divides as Python 2's `/` did.
FOR_DIVISION = "tensorflow"

# These change no value. The NULL that later releases put beside a function is left out.
_IDLE = ("NOP", "RESUME", "PRECALL", "PUSH_NULL", "COPY_FREE_VARS", "MAKE_CELL", "TO_BOOL")
# Instructions that are another with a fixed argument.
_SPECIAL_CASES = {
    "DUP_TOP": [Instruction("COPY", 1)],
    "DUP_TOP_TWO": [Instruction("COPY", 2)] * 2,
    "ROT_TWO": [Instruction("ROT_N", 2)],
    "ROT_THREE": [Instruction("ROT_N", 3)],
    "ROT_FOUR": [Instruction("ROT_N", 4)],
    "LIST_TO_TUPLE": [Instruction("CALL_INTRINSIC_1", 6)],
    "UNARY_POSITIVE": [Instruction("CALL_INTRINSIC_1", 5)],
}
_SYNONYMS = {
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "CALL_METHOD": "CALL",
    "BUILD_TUPLE_UNPACK_WITH_CALL": "BUILD_TUPLE_UNPACK",
}
_TWO_IN_ONE = re.compile(r"((?:LOAD|STORE)_FAST)(?:_BORROW)?_((?:LOAD|STORE)_FAST)(?:_BORROW)?")
# Python 2 looks these up like any other name.
_KEYWORD_CONSTANTS = {"True": True, "False": False, "None": None}
_NONE = ast.Constant(None)


class Follower:
    """Takes one function's instructions in order. Anything out of range is an IndexError."""

    def __init__(self, code: CodeObject, version: Version) -> None:
        self._code, self._version = code, version
        self._keywords: tuple[Any, ...] = ()
        self._previous = ""
        self.writer = SourceWriter(code)
        self._push, self._pop = self.writer.stack.append, self.writer.pop
        self.has_returned = False
        # Whether it has a `+=` or its like, which the source spells as `x = x + y`.
        self.works_in_place = False

    def take(self, instruction: Instruction) -> None:
        """Follow one instruction, or raise `Unreadable` for one that source is not built from."""
        kinds = self._load, self._operate, self._build, self._call, self._move, self._finish
        for name, argument in self._plain(*instruction):
            if name not in _IDLE and not any(follow(name, argument) for follow in kinds):
                is_jump = re.search("JUMP|ITER|LOOP", name)
                raise Unreadable("it has a branch or a loop" if is_jump else f"it has a {name}")
        self._previous = instruction.name

    def _plain(self, name: str, argument: int) -> list[Instruction]:
        """An instruction without the shorthands and the flags of its release."""
        if pair := _TWO_IN_ONE.fullmatch(name):
            return [Instruction(pair[1], argument >> 4), Instruction(pair[2], argument & 15)]
        if name == "RETURN_CONST":
            return [Instruction("LOAD_CONST", argument), Instruction("RETURN_VALUE", 0)]
        if name == "BINARY_OP":
            name = operators.of_binary_op(argument)
        flagged_from = {"LOAD_GLOBAL": (3, 11), "LOAD_ATTR": (3, 12)}
        if name in flagged_from and self._version >= flagged_from[name]:
            argument >>= 1
        return _SPECIAL_CASES.get(name) or [Instruction(_SYNONYMS.get(name, name), argument)]

    def _load(self, name: str, argument: int) -> bool:
        code = self._code
        if name == "LOAD_CONST":
            self._push(self.writer.constant(code.constants[argument]))
        elif name == "LOAD_SMALL_INT":
            self._push(ast.Constant(argument))
        elif name in ("LOAD_FAST", "LOAD_DEREF"):
            names = code.variables if name == "LOAD_FAST" else code.cells
            self._push(ast.Name(identifier(names[argument])))
        elif name == "LOAD_GLOBAL" and code.names[argument] in _KEYWORD_CONSTANTS:
            self._push(ast.Constant(_KEYWORD_CONSTANTS[code.names[argument]]))
        elif name == "LOAD_GLOBAL":
            self._push(self._global(code.names[argument]))
        elif name == "LOAD_ATTR":
            self._push(_member(self._pop(1)[0], code.names[argument]))
        elif name == "IMPORT_FROM" and isinstance(self.writer.stack[-1], Imported):
            self._push(_member(self.writer.stack[-1], code.names[argument]))
        elif name == "IMPORT_NAME":
            level, members = map(ast.unparse, self._pop(2))
            if level not in ("0", "-1"):
                raise Unreadable("it imports from its own package")
            path = [identifier(part) for part in code.names[argument].split(".")]
            self._push(Imported(path[0] if members == "None" else ".".join(path)))
        else:
            return False
        return True

    def _global(self, name: str) -> ast.Name:
        if name in self._code.variables or name in self._code.cells:
            raise Unreadable("it has a name that is both local and global")
        return ast.Name(identifier(name))

    def _operate(self, name: str, argument: int) -> bool:
        if name in operators.BINARY:
            left, right = self._pop(2)
            self._push(ast.BinOp(left, operators.BINARY[name](), right))
        elif name in ("BINARY_DIVIDE", "INPLACE_DIVIDE"):
            self._push(self._divided_by_python2(*self._pop(2)))
        elif name in operators.UNARY:
            self._push(ast.UnaryOp(operators.UNARY[name](), *self._pop(1)))
        elif (name, argument) == ("CALL_INTRINSIC_1", 5):
            self._push(ast.UnaryOp(ast.UAdd(), *self._pop(1)))
        elif name in ("COMPARE_OP", "CONTAINS_OP", "IS_OP"):
            left, right = self._pop(2)
            comparison = operators.comparison(name, argument, self._version)
            self._push(ast.Compare(left, [comparison], [right]))
        elif name == "BINARY_SUBSCR":
            value, index = self._pop(2)
            self._push(ast.Subscript(value, index))
        elif name == "BINARY_SLICE" or name.startswith("SLICE+"):
            # Python 2's number says with a bit each whether there is a start and a stop.
            given = 3 if name == "BINARY_SLICE" else int(name[-1])
            stop, start = (self._pop(1)[0] if given & bit else _NONE for bit in (2, 1))
            self._push(ast.Subscript(self._pop(1)[0], sliced(start, stop)))
        else:
            return False
        self.works_in_place |= name.startswith("INPLACE")
        return True

    def _divided_by_python2(self, left: ast.expr, right: ast.expr) -> ast.expr:
        """A division that rounds down if both sides turn out to be whole numbers."""
        if any(isinstance(getattr(side, "value", None), float) for side in (left, right)):
            return ast.BinOp(left, ast.Div(), right)
        function: ast.expr = self._global(FOR_DIVISION)
        for name in ("compat", "v1", "div"):
            function = ast.Attribute(function, name)
        return ast.Call(function, [left, right], [])

    def _build(self, name: str, argument: int) -> bool:
        stack = self.writer.stack
        if sequence := re.fullmatch("BUILD_(TUPLE|LIST)(_UNPACK)?", name):
            items = self._pop(argument)
            items = [item for part in items for item in _spread(part)] if sequence[2] else items
            self._push(ast.Tuple(items) if sequence[1] == "TUPLE" else ast.List(items))
        elif name in ("LIST_EXTEND", "LIST_APPEND") and argument == 1:
            start, last = self._pop(2)
            added = _spread(last) if name == "LIST_EXTEND" else [last]
            self._push(ast.List([*_spread(start), *added]))
        elif (name, argument) == ("CALL_INTRINSIC_1", 6):
            self._push(ast.Tuple(_spread(stack.pop())))
        elif name == "BUILD_SLICE" and argument in (2, 3):
            self._push(sliced(*self._pop(argument)))
        elif name == "BUILD_MAP" and self._version < (3,):
            self._push(ast.Dict([], []))
        elif name == "STORE_MAP" and isinstance(filled := stack[-3], ast.Dict):
            filled.keys.append(stack.pop())
            filled.values.append(stack.pop())
        elif name == "BUILD_MAP":
            items = self._pop(2 * argument)
            self._push(ast.Dict([*items[::2]], items[1::2]))
        elif name == "BUILD_CONST_KEY_MAP" and len(keys := _spread(stack.pop())) == argument:
            self._push(ast.Dict([*keys], self._pop(argument)))
        else:
            return False
        return True

    def _call(self, name: str, argument: int) -> bool:
        if name == "KW_NAMES":
            self._keywords = tuple(_spread(self.writer.constant(self._code.constants[argument])))
            return True
        if self._version < (3, 6) and name in ("CALL_FUNCTION", "CALL_FUNCTION_VAR"):
            spread = _spread(*self._pop(1)) if name.endswith("VAR") else []
            pairs = self._pop(2 * (argument >> 8))
            keys, given = pairs[::2], [*self._pop(argument & 255), *spread, *pairs[1::2]]
        elif name in ("CALL", "CALL_FUNCTION"):
            keys, given = list(self._keywords), self._pop(argument)
        elif self._version >= (3, 6) and name in ("CALL_KW", "CALL_FUNCTION_KW"):
            keys, given = _spread(*self._pop(1)), self._pop(argument)
        elif name == "CALL_FUNCTION_EX":
            is_named = self._previous != "PUSH_NULL" if self._version >= (3, 14) else argument & 1
            named = self._pop(1)[0] if is_named else ast.Dict([], [])
            if not isinstance(named, ast.Dict):
                raise Unreadable("it has a call with **")
            keys, given = [k or _NONE for k in named.keys], _spread(*self._pop(1)) + named.values
        else:
            return False
        self._keywords, count = (), len(given) - len(keys)
        if count < 0:
            raise Unreadable("it has more keywords than arguments")
        keywords = [
            ast.keyword(identifier(_text_of(key)), value)
            for key, value in zip(keys, given[count:], strict=True)
        ]
        self._push(ast.Call(self._pop(1)[0], given[:count], keywords))
        return True

    def _move(self, name: str, argument: int) -> bool:
        stack = self.writer.stack
        if name == "COPY" and argument:
            self.writer.copy(argument)
        elif name == "SWAP" and argument:
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif name == "ROT_N" and argument:
            *below, top = self._pop(argument)
            stack += (top, *below)
        elif name == "UNPACK_SEQUENCE":
            self.writer.unpack(argument)
        else:
            return False
        return True

    def _finish(self, name: str, argument: int) -> bool:
        """Follow an instruction that ends a statement."""
        if name == "STORE_FAST":
            self.writer.store(identifier(self._code.variables[argument]))
        elif name == "STORE_SUBSCR":
            value, owner, index = self._pop(3)
            self.writer.add(ast.Assign([ast.Subscript(owner, index)], value, lineno=0))
        elif name == "POP_TOP":
            if not isinstance(value := self._pop(1)[0], ast.Name):
                self.writer.add(ast.Expr(value))
        elif name == "RETURN_VALUE" and len(self.writer.stack) == 1:
            self.writer.add(ast.Return(*self._pop(1)))
            self.has_returned = True
        else:
            return False
        return True


def _member(owner: ast.expr, name: str) -> ast.expr:
    name = identifier(name)
    return (
        Imported(f"{owner.id}.{name}")
        if isinstance(owner, Imported)
        else ast.Attribute(owner, name)
    )


def _spread(value: ast.expr) -> list[ast.expr]:
    """What `*value` puts into a list."""
    return list(value.elts) if isinstance(value, ast.Tuple | ast.List) else [ast.Starred(value)]


def _text_of(key: ast.expr) -> str:
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else ""
