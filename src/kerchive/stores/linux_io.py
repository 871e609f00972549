"""Hints that make Linux write a file sooner. Where they are missing, it is only slower."""

import contextlib
import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from kerchive import threads

_SYNC_FILE_RANGE_WRITE = 2
_FALLOC_FL_KEEP_SIZE = 1
# Below this size, the hints cost more than they save.
LARGE_BYTES = 8 << 20


def _from_libc(name: str, *argument_types: type) -> Callable[..., int] | None:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is not None:
        function.argtypes = argument_types
    return function


_INT, _OFFSET = ctypes.c_int, ctypes.c_int64
_sync_file_range = _from_libc("sync_file_range", _INT, _OFFSET, _OFFSET, _INT)
# Not os.posix_fallocate, which falls back on writing all over the file.
_fallocate = _from_libc("fallocate", _INT, _INT, _OFFSET, _OFFSET)


def start_write_back(descriptor: int, offset: int, count: int) -> None:
    """Have the disk start on a range while we copy the next. fsync reports any failure."""
    if _sync_file_range is not None:
        _sync_file_range(descriptor, offset, count, _SYNC_FILE_RANGE_WRITE)


@contextlib.contextmanager
def written(file: IO[bytes], offset: int, pieces: list[memoryview]) -> Iterator[memoryview]:
    """Write pieces with one call, which needs no interpreter, and yield the file's own bytes."""
    nbytes = sum(map(len, pieces))
    if os.pwritev(file.fileno(), pieces, offset) != nbytes:
        raise OSError("the disk took only a part of a write")
    before = offset % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    with open(file.name, "rb") as again:
        mapped = mmap.mmap(
            again.fileno(), before + nbytes, flags, mmap.PROT_READ, offset=offset - before
        )
    with mapped, memoryview(mapped)[before:] as view:
        yield view


def reserve(descriptor: int, size: int, offset: int) -> None:
    """Allocate a file's blocks now, or ext4 does so inside the rename that replaces another."""
    if _fallocate is None or size < LARGE_BYTES:
        return
    failed = _fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, offset, size)
    if failed and ctypes.get_errno() in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def freed_in_background(path: Path) -> Iterator[None]:
    """Hold a file that is about to go, so that the caller does not wait for its blocks."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, AttributeError):
            if path.stat().st_size >= LARGE_BYTES:
                held.callback(_close_later, os.open(path, os.O_PATH))
        yield


def _close_later(descriptor: int) -> None:
    if not threads.try_start(lambda: os.close(descriptor), "kerchive-free"):
        os.close(descriptor)
