"""The digests that checkpoints before format version 3 hold, which read only a sample of a value.

Each function takes `current`, which gives today's digest, for the values whose digest is the same.
"""

import collections
import sys
import types
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import xxhash

Current = Callable[[Any], str]

# These go before a stored digest of a member, by the release that made it.
OF_FIRST_RELEASE, OF_SECOND_RELEASE = "version 1 ", "version 2 "
_CONTAINERS = list, tuple, dict, set, frozenset, collections.deque
_WHOLE_BYTES, _MANY_ITEMS, _SAMPLED_ROWS = 32 << 20, 1000, 100_000


def _hashed(content: str | bytes) -> str:
    raw = content.encode(errors="replace") if isinstance(content, str) else content
    return f"#{xxhash.xxh3_64_hexdigest(raw)}"


def _is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(value, pandas.DataFrame | pandas.Series))


def is_proof_of(stored: str, value: Any, current: Current, *, is_data: bool) -> bool:
    """Whether an older checkpoint's digest of a changed member is that of this value."""
    if stored.startswith(OF_FIRST_RELEASE):
        return stored.endswith(xxhash.xxh3_64_hexdigest(_first_sample(value)))
    return stored == OF_SECOND_RELEASE + _hashed(_text(value, current, not is_data))


def is_setting_of(stored: str, value: Any, current: Current, *, is_data: bool) -> bool:
    """Whether the text that an older checkpoint has for a setting is that of this value."""
    # Containers of objects had no text of their own, and the model's parts had their paths.
    if stored == "a container" or stored.partition("/")[0] == "model":
        return isinstance(value, _CONTAINERS) or stored != "a container"
    text = _text(value, current, not is_data)
    return stored in (text, _hashed(text))


def without_order(value: Any, current: Current) -> str | None:
    """The digest of an array, a table or a list that a shuffle left as it was."""
    if _is_table(value):
        value = np.asarray(value).reshape(-1)
    if isinstance(value, np.ndarray) and value.ndim:
        if value.size > 1 << 20:
            return f"{value.dtype} {value.shape}"
        if value.dtype.kind in "biuf":
            return current(np.sort(value, axis=None).reshape(value.shape))
        value = value.tolist()
    if not isinstance(value, list):
        return None
    if len(value) > _SAMPLED_ROWS:
        return f"{len(value):,} items"
    texts = sorted(_of_item(item, current, False) for item in value)
    return f"{len(value):,} items {_hashed(' '.join(texts))}"


def _text(value: Any, current: Current, is_thorough: bool) -> str:
    if isinstance(value, np.ufunc | types.BuiltinFunctionType):
        return "ufunc" if isinstance(value, np.ufunc) else "builtin_function_or_method"
    if isinstance(value, _CONTAINERS):
        return _of_container(value, current, is_thorough)
    if _is_table(value):
        rows = value if is_thorough else value.iloc[:: len(value) // _SAMPLED_ROWS + 1]
        parts = (_text(np.asarray(part), current, is_thorough) for part in (rows, rows.index))
        return f"{type(value).__name__} {value.shape} {_hashed(' '.join(parts))}"
    if not hasattr(value, "shape") or hasattr(value, "assign") or hasattr(value, "nnz"):
        return current(value)
    shape, array = tuple(value.shape), value
    if not isinstance(value, np.ndarray):
        step = 1 if is_thorough else 4 * int(np.prod(shape)) // _WHOLE_BYTES + 1
        array = value[::step] if step > 1 else value
    elif value.nbytes > _WHOLE_BYTES and not (is_thorough or isinstance(value, np.memmap)):
        array = value.flat[:: value.size // (1 << 16) | 1]
    if isinstance(array, np.ndarray) and array.dtype.hasobject:
        items = _of_container(array.reshape(-1).tolist(), current, is_thorough)
        return f"{array.dtype} {shape} {_hashed(items)}"
    return current(array).replace(str(tuple(array.shape)), str(shape), 1)


def _of_container(value: Any, current: Current, is_thorough: bool) -> str:
    items = list(value.items() if isinstance(value, dict) else value)
    is_set, count = isinstance(value, set | frozenset), len(items)
    if count > _MANY_ITEMS and not is_set:
        try:
            return f"{count:,} items {_hashed(msgspec.msgpack.encode(items))}"
        except (TypeError, ValueError, OverflowError, RecursionError):
            pass
    if not (is_thorough or is_set):
        items = items[:: count // _MANY_ITEMS + 1]
    parts = [_of_item(item, current, is_thorough) for item in items]
    text = f"[{', '.join(sorted(parts) if is_set else parts)}]"
    return text if len(text) <= 60 else f"{count:,} items {_hashed(text)}"


def _of_item(item: Any, current: Current, is_thorough: bool) -> str:
    text = _text(item, current, is_thorough)
    if text != type(item).__name__ or callable(item):
        return text
    fields = getattr(item, "__dict__", {}).values()
    return text + repr([field for field in fields if isinstance(field, int | float | str)])


def _first_sample(value: Any, depth: int = 2) -> bytes:
    """The bytes of a value that the first release made its digest from."""
    if isinstance(value, str | bytes | int | float | np.generic):
        return repr(value).encode()
    if _is_table(value):
        value = np.asarray(value.index)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return bytes(value.flat[:: value.size // 1024 or 1].tobytes())
    if depth and isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1):
        return b",".join(_first_sample(v, depth - 1) for v in value[:: len(value) // 64 or 1])
    return b""
