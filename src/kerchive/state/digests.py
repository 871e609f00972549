"""Short texts that stand for values, and are the same in every process.

A value is read whole, in blocks, so that no edit is missed and nothing large is copied.
"""

import array
import ctypes
import enum
import functools
import itertools
import math
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.frameworks import Framework, generators
from kerchive.frameworks.kinds import STATEFUL, Role
from kerchive.introspection import origins, source
from kerchive.introspection.assignments import code_objects
from kerchive.state import children

# A container with more items is taken for a dataset or a buffer.
MANY_ITEMS = 1000
UNREADABLE = "a tensor that cannot be read"
# Bytecode differs between releases of Python, so the text of a function says which made it.
CODE = f"(Python {sys.version_info.major}.{sys.version_info.minor}) "
BLOCK_ITEMS = 4096

_BLOCK_ELEMENTS = 1 << 19
_LONGEST_SHOWN = 60
_DEEPEST = 20
# What MessagePack takes as it is.
_SIMPLE = frozenset({type(None), bool, int, float, str, bytes})
_encode = msgspec.msgpack.Encoder().encode


def hashed(text: str | bytes) -> str:
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return f"#{xxhash.xxh3_64_hexdigest(content)}"


def of(fw: Framework, value: Any, known: Iterable[int] = (), depth: int = 0) -> str:
    """The digest of a value: its `repr` if it is small, or else its kind, its size and a hash.

    An object gives its class, and a function its code. In a container, an object gives all that
    is under it, apart from the objects whose ids are `known`.
    """
    role = fw.objects.role(value)
    if role is Role.ATOM:
        text = _of_scalar(value) if isinstance(value, np.number | np.bool_) else repr(value)
        return text if len(text) <= _LONGEST_SHOWN else hashed(text)
    if role is Role.OTHER and isinstance(value, np.ma.MaskedArray):
        return _of_container(fw, [np.ma.getdata(value), np.ma.getmaskarray(value)], known, depth)
    if role in (Role.ARRAY, Role.TENSOR, Role.VARIABLE) or isinstance(value, np.ndarray):
        return _of_array(fw, value)
    if role is Role.CONTAINER and depth < _DEEPEST:
        return _of_container(fw, value, known, depth)
    if isinstance(value, array.array | ctypes.Array):
        return _of_array(fw, np.array(value))
    if is_table(value):
        parts = (f"{name} {_of_column(fw, column)}" for name, column in columns_of(value))
        text = " ".join([*parts, _of_column(fw, value.index)])
        return f"{type(value).__name__} {value.shape} {hashed(text)}"
    if is_sparse(value):
        rows = value.tocsr()
        parts = (_of_array(fw, part) for part in (rows.data, rows.indices, rows.indptr))
        return f"sparse {value.shape} {hashed(' '.join(parts))}"
    if isinstance(value, types.FunctionType):
        return _of_function(fw, value)
    if isinstance(value, enum.Enum):
        return str(value)
    is_named = isinstance(value, type | np.ufunc | types.BuiltinFunctionType)
    return str(value.__name__ if is_named else type(value).__name__)


def deep(fw: Framework, value: Any, known: Iterable[int] = ()) -> str:
    """A hash of a value and of all that is under it."""
    return hashed(encoded(Reducer(fw, known).reduce(value)))


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(value, pandas.DataFrame | pandas.Series))


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return bool(sparse and sparse.issparse(value))


def is_array_like(value: Any) -> bool:
    """Whether it is a table, or an array of any class."""
    is_array = isinstance(value, np.ndarray | array.array | ctypes.Array)
    return is_array or is_table(value) or is_sparse(value)


def is_on_disk(value: Any) -> bool:
    """Whether it is an array that maps a file, which outlasts the process."""
    return isinstance(value, np.memmap) and value.mode in ("r", "r+", "w+")


def columns_of(table: Any) -> Iterator[tuple[Any, Any]]:
    """The name and the Series of each of a table's columns."""
    return iter([("", table)] if table.ndim == 1 else table.items())


def blocks(fw: Framework, value: Any) -> Iterator[NDArray[Any]]:
    """An array, a tensor or a table's column, a few rows at a time, as NumPy arrays."""
    shape, is_tensor = tuple(value.shape), fw.objects.role(value) is Role.TENSOR
    # Objects and texts take more room than numbers, once they are in a block.
    is_numeric = is_tensor or (isinstance(value.dtype, np.dtype) and not value.dtype.hasobject)
    elements = _BLOCK_ELEMENTS if is_numeric else BLOCK_ITEMS
    step = max(1, elements // max(1, math.prod(shape[1:])))
    rows = value.iloc if is_table(value) else value
    is_small = not shape or shape[0] <= step
    for block in [value] if is_small else (rows[n : n + step] for n in range(0, shape[0], step)):
        if not is_tensor:
            yield np.asarray(block) if is_numeric else np.asarray(block, object)
        elif (found := fw.variables.from_tensor(block)) is not None:
            yield found.array
        else:
            raise ValueError(UNREADABLE)


def _of_scalar(value: Any) -> str:
    """A NumPy scalar in Python's notation, with a float's shortest digits."""
    return repr(float(str(value))) if isinstance(value, np.floating) else str(value)


def _of_array(fw: Framework, value: Any) -> str:
    role = fw.objects.role(value)
    if role is Role.TENSOR and (parts := fw.variables.parts(value)):
        return _of_container(fw, parts, (), 1)
    try:
        shape = tuple(value.shape)
        if role is Role.VARIABLE and fw.variables.is_sharded(value):
            return UNREADABLE
        if role is Role.VARIABLE:
            value = np.asarray(fw.variables.read(value))
        elif is_on_disk(value) and value.nbytes > 32 << 20:
            # It may be larger than the memory, and each element costs a page.
            value = value.flat[:: value.size // MANY_ITEMS | 1]
        first = next(rest := blocks(fw, value))
        if not shape and not first.dtype.hasobject:
            return _of_scalar(first[()])
        return f"{first.dtype} {shape} {_of_blocks(fw, itertools.chain([first], rest))}"
    except Exception:
        return UNREADABLE  # Such as a quantised tensor, or one that is left over from tracing.


def _of_column(fw: Framework, column: Any) -> str:
    return f"{column.dtype} {_of_blocks(fw, blocks(fw, column))}"


def _of_blocks(fw: Framework, parts: Iterable[NDArray[Any]]) -> str:
    digest, reducer = xxhash.xxh3_64(), Reducer(fw)
    for block in parts:
        if block.dtype.hasobject:
            digest.update(encoded(reducer.each(block.reshape(-1).tolist())))
        else:
            digest.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return f"#{digest.hexdigest()}"


def items_of(container: Any) -> list[Any]:
    """A container's items, or a dict's pairs. One step copies them, as other threads may add."""
    return list(container.items() if isinstance(container, dict) else container)


def _of_container(fw: Framework, value: Any, known: Iterable[int], depth: int) -> str:
    items, is_set = items_of(value), isinstance(value, set | frozenset)
    kinds = {type(item): item for item in items} if len(items) <= MANY_ITEMS else None
    if kinds is not None and all(_is_shown(fw, item) for item in kinds.values()):
        parts = [of(fw, item, known, depth + 1) for item in items]
        text = f"[{', '.join(sorted(parts) if is_set else parts)}]"
        return text if len(text) <= _LONGEST_SHOWN else f"{len(items):,} items {hashed(text)}"
    digest, reducer = xxhash.xxh3_64(), Reducer(fw, (*known, id(value)))
    if is_set:
        items = sorted(map(encoded, reducer.each(items)))
    for start in range(0, len(items), BLOCK_ITEMS):
        digest.update(encoded(reducer.each(items[start : start + BLOCK_ITEMS])))
    return f"{len(items):,} items #{digest.hexdigest()}"


def _is_shown(fw: Framework, item: Any) -> bool:
    """Whether `of` tells all about an item: it is no object with content of its own."""
    is_named = isinstance(item, types.FunctionType | type | enum.Enum)
    return is_named or fw.objects.role(item) is not Role.OTHER


def encoded(reduced: Any) -> bytes:
    """The bytes of what a `Reducer` has returned."""
    try:
        return _encode(reduced)
    except (OverflowError, UnicodeError):
        return ascii(reduced).encode()


class Reducer:
    """Reduces any value to a few numbers and texts, and each object that values share only once."""

    def __init__(self, fw: Framework, known: Iterable[int] = ()) -> None:
        self._fw = fw
        # By id, what an object was reduced to, and the object, which keeps its id from reuse.
        self._done: dict[int, tuple[Any, Any]] = dict.fromkeys(known, (None, None))
        # For each class, whether its instances are no more than their `__dict__`.
        self._is_record: dict[type, bool] = {}

    def each(self, values: list[Any], depth: int = 0) -> list[Any]:
        if _SIMPLE.issuperset(map(type, values)):
            return values
        return [self.reduce(value, depth) for value in values]

    def reduce(self, value: Any, depth: int = 0) -> Any:
        """A value as what MessagePack takes. Equal values give equal results."""
        cls = type(value)
        if cls in _SIMPLE:
            return value
        if isinstance(value, pathlib.PurePath):
            return str(value)
        if id(value) in self._done:
            return self._done[id(value)][0]
        parts = self._parts_of(value) if depth < _DEEPEST else []
        if len(parts) <= 32 and _SIMPLE.issuperset(map(type, parts)):
            return cls.__name__, parts
        # An object under it may refer back to it.
        self._done[id(value)] = None, value
        result = xxhash.xxh3_64_intdigest(encoded([cls.__name__, self.each(parts, depth + 1)]))
        if depth and len(parts) > 8:
            self._done[id(value)] = result, value
        else:
            del self._done[id(value)]
        return result

    def _parts_of(self, value: Any) -> list[Any]:
        fw, cls = self._fw, type(value)
        if self._is_record.get(cls):
            return [*vars(value), *vars(value).values()]
        if isinstance(value, dict):
            return [*value, *value.values()]
        role = fw.objects.role(value)
        if role is Role.CONTAINER and not isinstance(value, set | frozenset):
            return list(value)
        if accessors := generators.accessors(value):
            return [accessor.get() for accessor in accessors.values()]
        if role in STATEFUL or role is Role.CALLBACK or isinstance(value, type | types.ModuleType):
            return [getattr(value, "__name__", None) if role is Role.OTHER else None]
        is_whole = is_array_like(value) or isinstance(value, enum.Enum)
        if role is not Role.OTHER or is_whole:
            return [of(fw, value)]
        if children.has_own_rule(value):
            code = of(fw, value) if isinstance(value, types.FunctionType) else None
            return [code, getattr(value, "__name__", None), *children.of(value).items.values()]
        attributes = children.attributes_of(value)
        if origins.is_library(origins.home_of(cls)) and not isinstance(
            value, types.SimpleNamespace
        ):
            # Another library's object may fill its private attributes as it is read.
            return [v for name, v in attributes.items() if name[0] != "_"] or _pickled(value)
        self._is_record[cls] = all("__slots__" not in vars(base) for base in cls.__mro__)
        return [*attributes, *attributes.values()]


def _pickled(value: Any) -> list[Any]:
    """What pickle would store of a container that has no attributes to look at."""
    if not hasattr(type(value), "__len__") and not hasattr(type(value), "__next__"):
        return []
    try:
        _, *parts = value.__reduce_ex__(4)
    except Exception:
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _of_function(fw: Framework, function: types.FunctionType) -> str:
    """A function's name and its code's hash. Keras's have no hash, so an upgrade is no change."""
    if fw.objects.is_keras(function):
        return function.__name__
    return f"{function.__name__} {CODE}{_of_code(function.__code__)}"


@functools.lru_cache(1024)
def _of_code(outer: types.CodeType) -> str:
    """A hash of bytecode that leaves out constant texts and the names of variables."""
    parts = []
    for code in code_objects(outer):
        variables = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        for operation, argument in source.instructions(code):
            if operation.endswith("CONST"):
                # Constant texts are mostly messages.
                kept = argument if isinstance(argument, int | float | complex | tuple) else None
            elif argument in variables and not operation.endswith(("ATTR", "GLOBAL")):
                # It matters which variable it is, and not what that is called.
                kept = variables.index(argument)
            else:
                kept = argument
            parts.append((operation, kept))
    return hashed(repr(parts))
