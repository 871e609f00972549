"""The element types that a tensor can have."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.errors import FormatError

STRING = "string"

_NUMPY = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_EXTENDED = (
    *("bfloat16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz", "float8_e8m0fnu"),
)

ITEM_BYTES = {name: np.dtype(name).itemsize for name in _NUMPY}
ITEM_BYTES |= dict.fromkeys(_EXTENDED, 1) | {"bfloat16": 2}


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    if name in _NUMPY:
        return np.dtype(name)
    if name not in _EXTENDED:
        raise KeyError(name)
    # Importing it takes a second, which most commands need not wait.
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise FormatError(f"The type {name} needs a later release of ml_dtypes. Upgrade that.")
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return found


class _Numeric(Mapping[str, np.dtype[Any]]):
    """NumPy's dtype for each name, with those of `ml_dtypes` imported when they are asked for."""

    def __getitem__(self, name: str) -> np.dtype[Any]:
        return _dtype(name)

    def __contains__(self, name: object) -> bool:
        return name in ITEM_BYTES

    def __iter__(self) -> Iterator[str]:
        return iter(ITEM_BYTES)

    def __len__(self) -> int:
        return len(ITEM_BYTES)


NUMERIC = _Numeric()


def string_bytes(array: NDArray[Any]) -> int:
    """The stored size of a string tensor: an end offset for each element, then the text."""
    return 8 * array.size + sum(map(len, array.flat))


def strings(items: list[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
    """A string tensor. It is an object array, as NumPy's own byte strings drop trailing zeros."""
    array = np.empty(len(items), dtype=object)
    array[:] = items
    return array.reshape(shape)
