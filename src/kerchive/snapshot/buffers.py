"""Memory that the back ends adopt without a copy."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64


def aligned(nbytes: int, allocate: Any = np.empty) -> NDArray[np.uint8]:
    """`nbytes` of new memory that starts at a multiple of `ALIGNMENT`."""
    padded: NDArray[np.uint8] = allocate(nbytes + ALIGNMENT, np.uint8)
    start = -padded.__array_interface__["data"][0] % ALIGNMENT
    return padded[start : start + nbytes]


def untouched_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros that take no real memory until they are written to."""
    return aligned(math.prod(shape) * dtype.itemsize, np.zeros).view(dtype).reshape(shape)


def is_adoptable(array: NDArray[Any]) -> bool:
    """Whether a back end can use an array's memory as it is."""
    on_boundary = array.__array_interface__["data"][0] % ALIGNMENT == 0
    return bool(on_boundary and array.flags.c_contiguous and array.flags.writeable)
