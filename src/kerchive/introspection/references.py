"""What some code names, read from its bytecode: functions that it may call, and keys and fields."""

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from kerchive.introspection import origins, source
from kerchive.introspection.assignments import closure_of, code_objects, functions_in

# A step may call these, but only to make something for the first time.
_SETUP = frozenset({"__init__", "build", "compile", "from_config", "get_config"})
_OUTER_LOADS = frozenset(
    {
        *("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"),
        *("LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF"),
    }
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_EDITING_METHODS = ("append", "extend", "insert", "pop", "setdefault", "update")
AN_ITEM = "[]"
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")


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
            is_followed = module.partition(".")[0] in packages or origins.is_users(module)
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
    for root, is_module, steps in _chains(function.__code__):
        if is_module:
            found = sys.modules.get(root)
        else:
            found = closure.get(root, function.__globals__.get(root))
        for step in steps:
            if step.kind in ("item", "in", "len") or not isinstance(found, types.ModuleType | type):
                break
            found = getattr(found, "get" if step.kind == "get" else step.key, None)
        if found is not None:
            yield found


class Step(NamedTuple):
    """One step into an object: `.key`, `[key]`, `.get(key)`, `key in x`, `getattr` or `len`."""

    kind: Literal["attribute", "item", "get", "in", "getattr", "len"]
    key: Any


# The ways in which code goes into an object. An empty one means that it uses the whole object.
Uses: TypeAlias = frozenset[tuple[Step, ...]]


@functools.lru_cache(4096)
def uses_by_name(code: types.CodeType, parameters: tuple[str, ...] = ()) -> dict[str, Uses]:
    """How code, and that nested in it, uses its globals, its closure and these parameters."""
    found: dict[str, Uses] = {}
    for root, is_module, steps in _chains(code, parameters):
        if not is_module:
            found[root] = found.get(root, frozenset()) | {steps}
    return found


@functools.lru_cache(4096)
def written_by(outer: types.CodeType) -> frozenset[str]:
    """The attributes and outer variables that code sets, and `AN_ITEM` if it edits a container."""
    written = set()
    for instruction in (i for code in code_objects(outer) for i in dis.get_instructions(code)):
        if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            written.add(instruction.argval)
        elif instruction.opname == "STORE_SUBSCR" or instruction.argval in _EDITING_METHODS:
            written.add(AN_ITEM)
    return frozenset(written)


class _Chain(NamedTuple):
    """A name such as `a.b["c"]`, which starts at a variable of an outer scope or at a module."""

    root: str
    is_module: bool
    steps: tuple[Step, ...] = ()


@functools.lru_cache(4096)
def _chains(outer: types.CodeType, parameters: tuple[str, ...] = ()) -> frozenset[_Chain]:
    found: set[_Chain] = set()
    # The local variables that an import statement has set.
    imported: dict[str, _Chain] = {}
    for code in code_objects(outer):
        program = [i for i in dis.get_instructions(code) if i.opname not in ("PRECALL", "NOP")]
        program = [i for i in program if i.opname != "EXTENDED_ARG" or i.is_jump_target]
        module = ""
        for index, instruction in enumerate(program):
            operation, name = instruction.opname, instruction.argval
            if isinstance(name, tuple) and "FAST" in operation:
                # From Python 3.13, one instruction may load two variables.
                first, name = name
                found.update([_Chain(first, False)] if first in parameters else [])
            if operation == "IMPORT_NAME":
                start, module = _Chain(name.partition(".")[0], True), name
            elif operation == "IMPORT_FROM":
                start = _Chain(module, True, (Step("attribute", name),))
            elif operation in _OUTER_LOADS or ("LOAD_FAST" in operation and name in parameters):
                start = _Chain(name, False)
            elif "LOAD_FAST" in operation and name in imported:
                start = imported[name]
            else:
                continue
            steps, end = _steps_after(program, index)
            found.add(chain := start._replace(steps=start.steps + steps))
            if operation == "LOAD_DEREF" and name in imported:
                found.add(imported[name]._replace(steps=imported[name].steps + steps))
            if chain.is_module and program[end].opname.startswith("STORE_"):
                target = program[end].argval
                imported[target[0] if isinstance(target, tuple) else target] = chain
    return frozenset(found)


def _steps_after(program: list[dis.Instruction], load: int) -> tuple[tuple[Step, ...], int]:
    """The steps into the object that one instruction loads, and the index of what comes next."""
    steps: list[Step] = []
    index = load + 1
    while True:
        instruction = program[index]
        if instruction.opname in _ATTRIBUTE_LOADS:
            first = index + (2 if program[index + 1].opname == "PUSH_NULL" else 1)
            lookup = _lookup("get", program, first, 1) if instruction.argval == "get" else None
            step, index = lookup or (Step("attribute", instruction.argval), index + 1)
        elif _is_key(instruction) and _is_subscript(program[index + 1]):
            step, index = Step("item", instruction.argval), index + 2
        else:
            break
        steps.append(step)
    # A jump to the load would bring another key or function with it.
    if load == 0 or program[load].is_jump_target:
        return tuple(steps), index
    before = program[load - 1]
    is_called = before.opname == "LOAD_GLOBAL" and bool((before.arg or 0) & 1)
    called = before.argval if is_called else None
    if instruction.opname == "CONTAINS_OP" and _is_key(before):
        steps.append(Step("in", before.argval))
    elif called == "len" and (instruction.opname, instruction.argval) == ("CALL", 1):
        steps.append(Step("len", None))
    elif called in ("getattr", "hasattr") and (lookup := _lookup("getattr", program, index, 2)):
        steps.append(lookup[0])
    return tuple(steps), index


def _is_key(instruction: dis.Instruction) -> bool:
    return instruction.opname in _CONSTANT_LOADS and isinstance(instruction.argval, str | int)


def _is_subscript(instruction: dis.Instruction) -> bool:
    is_newer_form = instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
    return instruction.opname == "BINARY_SUBSCR" or is_newer_form


def _lookup(
    kind: Literal["get", "getattr"], program: list[dis.Instruction], index: int, arguments: int
) -> tuple[Step, int] | None:
    """The step of a call with a key and maybe a default, and the index after the call.

    The key is loaded at `index`, and is the last of `arguments`. None unless it is a constant.
    """
    if not _is_key(key := program[index]):
        return None
    with_default = arguments + 1
    for position, instruction in enumerate(program[index + 1 :], index + 1):
        is_call = instruction.opname == "CALL"
        if is_call and instruction.argval == arguments:
            return Step(kind, key.argval), position + 1
        if is_call:
            arguments -= instruction.argval + 1
        elif "JUMP" not in instruction.opname:
            arguments += dis.stack_effect(instruction.opcode, instruction.arg)
        # With fewer values left, the key has become a part of an expression.
        if arguments < with_default or "JUMP" in instruction.opname:
            break
    return None
