"""Copies of arrays that wait in a temporary file, so that they take no memory."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import buffers, regions

# Copies an array, and returns a function that gives the copy.
Keep: TypeAlias = Callable[[NDArray[Any]], Callable[[], NDArray[Any]]]


def in_memory(array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
    """The `Keep` that needs no file."""
    copy = np.array(array)
    return lambda: copy


class Spill:
    """Keeps one batch of arrays in memory, and the rest in a file, as far as the disk has room."""

    def __init__(self) -> None:
        self._room_in_memory = regions.BATCH_BYTES
        self._file: io.FileIO | None = None

    def keep(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """A `Keep`. What it returns works until `close`."""
        if array.nbytes > max(0, self._room_in_memory) and not array.dtype.hasobject:
            with contextlib.suppress(OSError):
                return self._on_disk(array)
        self._room_in_memory -= array.nbytes
        return in_memory(array)

    def _on_disk(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        # Unbuffered, so that a write which fails leaves nothing to fail again at the next seek.
        file = self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        offset, nbytes, dtype, shape = file.seek(0, 2), array.nbytes, array.dtype, array.shape
        rest = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(offset)
            raise

        def read() -> NDArray[Any]:
            file.seek(offset)
            unread = (raw := buffers.aligned(nbytes)).data
            while unread:
                if not (count := file.readinto(unread)):
                    raise OSError("A temporary file has lost its end.")
                unread = unread[count:]
            return raw.view(dtype).reshape(shape)

        return read

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
