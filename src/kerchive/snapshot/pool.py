"""Host memory that is used again and again for transfers to and from a GPU."""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import buffers

# What a pool has beyond the size that was asked for, so that two transfers can overlap.
SPARE_BYTES = 64 << 20
# A smaller array is not worth the search for a gap.
_LEAST_BYTES = 64 << 10

_current = contextvars.ContextVar["Pool | None"]("pool", default=None)


class _Loan(NamedTuple):
    """A span of a pool's memory, which is in use for as long as its array lives."""

    start: int
    stop: int
    array: weakref.ref[NDArray[np.uint8]]


class Pool:
    """Lends parts of one piece of memory. A part is free again once no array refers to it.

    New memory is slower to touch than a GPU is to fill it, and slower still to pin.
    """

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]]) -> None:
        self._allocate = allocate
        self._memory = memoryview(b"")
        self._loans: list[_Loan] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        """Whether the pool is free to be changed. A signal's handler would wait for ever."""
        is_ours = self._lock.acquire(blocking=False)
        try:
            yield is_ours
        finally:
            if is_ours:
                self._lock.release()

    def reserve(self, nbytes: int) -> None:
        """Make the pool large enough for an array of `nbytes`. It never shrinks."""
        with self._turn() as is_ours:
            if is_ours and nbytes > len(self._memory) - SPARE_BYTES // 2:
                # Let go of first, so that the two are not held at once.
                self._memory, self._loans = memoryview(b""), []
                self._memory = self._allocate(buffers.padded(nbytes) + SPARE_BYTES).data

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        """`nbytes` of aligned memory: the pool's, or new memory if that has no room."""
        with self._turn() as is_ours:
            size = buffers.padded(nbytes)
            if not is_ours or (start := self._place(size)) is None:
                return buffers.aligned(nbytes)
            # Every view of this array refers to it, as NumPy does not look behind a memoryview.
            array = np.frombuffer(self._memory[start : start + nbytes], np.uint8)
            self._loans.append(_Loan(start, start + size, weakref.ref(array)))
            return array

    def _place(self, size: int) -> int | None:
        """Where `size` bytes are free. Two loans lie at opposite ends, and leave one gap."""
        live = (loan for loan in self._loans if loan.array() is not None)
        self._loans = sorted(live, key=lambda loan: loan.start)
        start = 0
        for loan in self._loans:
            if loan.start - start >= size:
                return start
            start = loan.stop
        if len(self._memory) - start < size:
            return None
        return len(self._memory) - size if self._loans else 0

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Within the block, `for_reading` takes from this pool."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def for_reading(nbytes: int) -> NDArray[np.uint8]:
    """Aligned memory for a file's bytes: a pool's if one is `lending`, and otherwise new."""
    if (pool := _current.get()) and nbytes >= _LEAST_BYTES:
        return pool.take(nbytes)
    is_main = threading.current_thread() is threading.main_thread()
    return buffers.aligned(nbytes) if is_main else buffers.returnable(nbytes)
