"""The element types that a tensor can have."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

STRING = "string"

_NUMPY = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_EXTENDED = (
    *("bfloat16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"),
)

NUMERIC: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED},
}


def string_bytes(array: NDArray[Any]) -> int:
    """The stored size of a string tensor: an end offset for each element, then the text."""
    return 8 * array.size + sum(map(len, array.flat))


def strings(items: list[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
    """An object array, as NumPy's own byte strings drop trailing zeros."""
    array = np.empty(len(items), dtype=object)
    array[:] = items
    return array.reshape(shape)
