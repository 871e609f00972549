"""Read a whole file from a store, as an ordinary binary file."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from kerchive.stores import progress_bar, ranges
from kerchive.stores.base import Address, Reader
from kerchive.stores.local import FileReader

CHUNK_BYTES = 32 << 20


class _Stream(io.RawIOBase):
    """A reader as a seekable file object."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._position = reader, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._reader.size - self._position)
        return super().read(left if size < 0 else min(size, left)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._reader.size - self._position)]
        count = ranges.read_into(self._reader, self._position, target)
        self._position += count
        return count


def copy(reader: Reader, name: str, into: IO[bytes]) -> None:
    """Write all of a file to `into`. `name` is for the progress bar."""
    with progress_bar.bar(f"Reading {name}", reader.size) as advance:
        stream = _Stream(reader)
        while chunk := stream.read(CHUNK_BYTES):
            advance(into.write(chunk))
    reader.check_unchanged()


@contextlib.contextmanager
def as_local(reader: Reader, name: str) -> Iterator[IO[bytes]]:
    """The file itself if it is on a disk, or else a temporary copy, where small reads are cheap."""
    if isinstance(reader, FileReader):
        yield as_stream(reader)
        reader.check_unchanged()
        return
    with tempfile.TemporaryFile() as file:
        copy(reader, name, file)
        file.seek(0)
        yield file


def as_stream(reader: Reader) -> IO[bytes]:
    """A reader as a seekable file object, which makes a request for each read."""
    return _Stream(reader)  # type: ignore[return-value]


def duplicate(source: Address, target: Address) -> None:
    """Copy a file through this process, and replace the target at once when it is whole."""
    with (
        contextlib.closing(source.open()) as reader,
        target.publish(reader.size, overwrite=True, durable=True) as sink,
    ):
        stream = as_stream(reader)
        while chunk := stream.read(CHUNK_BYTES):
            sink.write(memoryview(chunk))
