"""Short texts that stand for values, and are the same in every process."""

import enum
import functools
import math
import sys
import types
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Role
from kerchive.introspection import source
from kerchive.introspection.assignments import code_objects

# Beyond these sizes, a digest that need not be thorough reads an even sample.
_WHOLE_ARRAY_BYTES = 32 << 20
_SAMPLED_ELEMENTS = 1 << 16
_SAMPLED_ROWS = 100_000
MANY_ITEMS = 1000
UNREADABLE = "a tensor that cannot be read"

_LONGEST_SHOWN = 60
DEEPEST = 20
_MOST_SORTED = 1 << 20
# Bytecode differs between releases of Python, so the text of a function says which made it.
CODE = f"(Python {sys.version_info.major}.{sys.version_info.minor}) "


def hashed(text: str | bytes | memoryview) -> str:
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return f"#{xxhash.xxh3_64_hexdigest(content)}"


def of(fw: Framework, value: Any, *, thorough: bool = False, depth: int = 0) -> str:
    """The digest of a value: its `repr` if it is small, or else its kind, its size and a hash.

    Other objects give their class, and functions their code. Unless `thorough`, a large value is
    only sampled.
    """
    role = fw.objects.role(value)
    if role is Role.ATOM:
        text = _of_scalar(value) if isinstance(value, np.number | np.bool_) else repr(value)
        return text if len(text) <= _LONGEST_SHOWN else hashed(text)
    if role in (Role.ARRAY, Role.TENSOR, Role.VARIABLE):
        return _of_array(fw, value, thorough=thorough)
    if role is Role.CONTAINER and depth < DEEPEST:
        return _of_container(fw, value, thorough=thorough, depth=depth)
    if is_table(value):
        rows = value if thorough else value.iloc[:: len(value) // _SAMPLED_ROWS + 1]
        parts = (_of_array(fw, np.asarray(part), thorough=thorough) for part in (rows, rows.index))
        return f"{type(value).__name__} {value.shape} {hashed(' '.join(parts))}"
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        rows = value.tocsr()
        parts = (
            _of_array(fw, part, thorough=thorough)
            for part in (rows.data, rows.indices, rows.indptr)
        )
        return f"sparse {value.shape} {hashed(' '.join(parts))}"
    if isinstance(value, types.FunctionType):
        return _of_function(fw, value)
    if isinstance(value, enum.Enum):
        return str(value)
    return str(value.__name__ if isinstance(value, type) else type(value).__name__)


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(value, pandas.DataFrame | pandas.Series))


def _of_scalar(value: Any) -> str:
    """A NumPy scalar in Python's notation, with a float's shortest digits."""
    return repr(float(str(value))) if isinstance(value, np.floating) else str(value)


def _of_array(fw: Framework, value: Any, *, thorough: bool) -> str:
    if fw.objects.role(value) is Role.TENSOR and (parts := fw.variables.parts(value)):
        return _of_container(fw, parts, thorough=thorough, depth=1)
    shape, array = tuple(value.shape), _on_host(fw, value, thorough=thorough)
    if array is None:
        return UNREADABLE
    if not array.ndim and array.dtype != object:
        return _of_scalar(array[()])
    is_mapped = isinstance(array, np.memmap) or isinstance(array.base, np.memmap)
    if array.nbytes > _WHOLE_ARRAY_BYTES and (is_mapped or not thorough):
        # On a disk, each element costs a page.
        array = array.flat[:: array.size // (MANY_ITEMS if is_mapped else _SAMPLED_ELEMENTS) | 1]
    if array.dtype.hasobject or array.dtype.kind == "T":
        content = hashed(_of_container(fw, array.reshape(-1).tolist(), thorough=thorough, depth=1))
    else:
        content = hashed(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{array.dtype} {shape} {content}"


def _on_host(fw: Framework, value: Any, *, thorough: bool) -> NDArray[Any] | None:
    """An array, a tensor or a variable as a NumPy array. None if it cannot be read."""
    role = fw.objects.role(value)
    if role is Role.ARRAY:
        return value  # type: ignore[no-any-return]
    try:
        if role is Role.VARIABLE:
            return None if fw.variables.is_sharded(value) else np.asarray(fw.variables.read(value))
        # Rows are picked first, as the tensor may be on a device.
        step = 1 if thorough else 4 * math.prod(value.shape) // _WHOLE_ARRAY_BYTES + 1
        found = fw.variables.from_tensor(value[::step] if step > 1 else value)
    except Exception:
        return None  # Such as a quantised tensor.
    return None if found is None else found.array


def _of_container(fw: Framework, value: Any, *, thorough: bool, depth: int) -> str:
    # A copy, which one step of the interpreter makes, as another thread may be adding items.
    items = list(value.items() if isinstance(value, dict) else value)
    is_set = isinstance(value, set | frozenset)
    if len(items) > MANY_ITEMS and not is_set:
        try:
            return f"{len(items):,} items {hashed(msgspec.msgpack.encode(items))}"
        except (TypeError, ValueError, OverflowError, RecursionError):
            pass
    count = len(items)
    if not (thorough or is_set):
        items = items[:: count // MANY_ITEMS + 1]
    thorough = thorough and count <= MANY_ITEMS**2
    parts = [_of_item(fw, item, thorough=thorough, depth=depth + 1) for item in items]
    text = f"[{', '.join(sorted(parts) if is_set else parts)}]"
    return text if len(text) <= _LONGEST_SHOWN else f"{count:,} items {hashed(text)}"


def _of_item(fw: Framework, item: Any, *, thorough: bool, depth: int) -> str:
    """The digest of a container's item. An object's includes its numbers and texts."""
    text = of(fw, item, thorough=thorough, depth=depth)
    if fw.objects.role(item) is not Role.OTHER or callable(item):
        return text
    fields = list(getattr(item, "__dict__", {}).values())
    return text + repr([field for field in fields if isinstance(field, int | float | str)])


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


def without_order(fw: Framework, value: Any) -> str | None:
    """A digest of an array, a table or a list that a shuffle leaves as it is. None for others."""
    if is_table(value):
        value = np.asarray(value).reshape(-1)
    if isinstance(value, np.ndarray) and value.ndim and len(value) > 1:
        if value.size > _MOST_SORTED:
            return f"{value.dtype} {value.shape}"
        if value.dtype.kind in "biuf":
            return _of_array(fw, np.sort(value, axis=None).reshape(value.shape), thorough=False)
        value = value.tolist()
    if not isinstance(value, list) or len(value) < 2:
        return None
    if len(value) > _SAMPLED_ROWS:
        return f"{len(value):,} items"
    texts = sorted(_of_item(fw, item, thorough=False, depth=1) for item in value)
    return f"{len(value):,} items {hashed(' '.join(texts))}"
