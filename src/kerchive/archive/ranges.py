"""Read many pieces of a file in few requests."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from kerchive.errors import StoreError
from kerchive.stores import Reader

_PAGE_BYTES = 64 << 10
# Systems limit the buffers that one call can fill.
_BUFFERS_PER_REQUEST = 1000

# An offset, and the buffers that take the bytes from there on.
Request = tuple[int, list[memoryview]]


def merged(reader: Reader, pieces: Iterable[tuple[int, memoryview]]) -> Iterator[Request]:
    """Join neighbouring pieces, and read what lies between them into a buffer that is dropped."""
    appetite = reader.appetite
    waste = memoryview(bytearray(appetite.gap_bytes))
    start = end = 0
    buffers: list[memoryview] = []
    for offset, buffer in sorted(pieces, key=lambda piece: piece[0]):
        is_near = 0 <= offset - end <= appetite.gap_bytes
        has_room = offset + len(buffer) - start <= appetite.request_bytes
        if buffers and not (is_near and has_room and len(buffers) < _BUFFERS_PER_REQUEST):
            yield start, buffers
            buffers = []
        if not buffers:
            start = offset
        elif offset > end:
            buffers.append(waste[: offset - end])
        buffers.append(buffer)
        end = offset + len(buffer)
    if buffers:
        yield start, buffers


class PagedStream(io.RawIOBase):
    """A reader as the file object that h5py wants, with a cache for its many small reads."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._position = 0
        self._pages: dict[int, memoryview] = {}
        self._failure: StoreError | None = None

    def raise_failure(self) -> None:
        """h5py reports some failures of the store as its own, which would pass for damage."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        # HDF5 tries again after a failed read, and each try may take the store's whole deadline.
        if self._failure is not None:
            raise self._failure
        try:
            count = self.read_at(self._position, memoryview(buffer).cast("B"))
        except StoreError as error:
            self._failure = error
            raise
        self._position += count
        return count

    def read_at(self, offset: int, target: memoryview) -> int:
        stop = min(offset + len(target), self._reader.size)
        self._fetch(offset, stop)
        position = offset
        while position < stop:
            number, within = divmod(position, _PAGE_BYTES)
            piece = self._pages[number][within : within + stop - position]
            target[position - offset : position - offset + len(piece)] = piece
            position += len(piece)
        return position - offset

    def _fetch(self, start: int, stop: int) -> None:
        numbers = range(start // _PAGE_BYTES, -(-stop // _PAGE_BYTES))
        if start < stop and (absent := [n for n in numbers if n not in self._pages]):
            first, count = absent[0], absent[-1] + 1 - absent[0]
            memory = memoryview(bytearray(count * _PAGE_BYTES))
            self._reader.read_into(first * _PAGE_BYTES, [memory])
            for index in range(count):
                self._pages[first + index] = memory[index * _PAGE_BYTES :][:_PAGE_BYTES]
