"""Memory that the back ends adopt without a copy."""

import contextlib
import ctypes
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
_MAPPED_FROM_BYTES = 256 << 10
_HUGE_FROM_BYTES = 4 << 20


def aligned(nbytes: int, allocate: Any = np.empty) -> NDArray[np.uint8]:
    """`nbytes` of new memory that starts at a multiple of `ALIGNMENT`."""
    larger: NDArray[np.uint8] = allocate(nbytes + ALIGNMENT, np.uint8)
    start = -larger.__array_interface__["data"][0] % ALIGNMENT
    return larger[start : start + nbytes]


def returnable(nbytes: int) -> NDArray[np.uint8]:
    """`aligned` memory that the system gets back when it is freed, if it is large.

    glibc keeps up to 64 MB of what each thread but the main one has allocated.
    """
    if sys.platform != "linux" or nbytes < _HUGE_FROM_BYTES:
        return aligned(nbytes)
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError):
        # As NumPy does: large pages are quicker to fill.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def padded(nbytes: int) -> int:
    """The next multiple of `ALIGNMENT`."""
    return nbytes + -nbytes % ALIGNMENT


def untouched_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros that take no real memory until they are written to."""
    if (nbytes := math.prod(shape) * dtype.itemsize) < _MAPPED_FROM_BYTES:
        return aligned(nbytes, np.zeros).view(dtype).reshape(shape)
    # The allocator would write zeros into memory that it uses again.
    return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype).reshape(shape)


def is_adoptable(array: NDArray[Any]) -> bool:
    """Whether a back end can use an array's memory as it is."""
    on_boundary = array.__array_interface__["data"][0] % ALIGNMENT == 0
    return bool(on_boundary and array.flags.c_contiguous and array.flags.writeable)


def return_free_memory() -> None:
    """Have glibc give freed memory back. It keeps what one thread has freed from all others."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
