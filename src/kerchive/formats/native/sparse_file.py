"""The file in memory that h5py lays an archive out in."""

import io
from typing import Any

_PAGE_BYTES = 16 << 10
# The most that one element of a dataset takes.
ELEMENT_BYTES = 16


class SparseFile(io.RawIOBase):
    """A file that takes memory only for the pages written to."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self._position = 0
        self.size = 0

    def copy(self) -> "SparseFile":
        other = SparseFile()
        other._pages = {number: page.copy() for number, page in self._pages.items()}
        other.size = self.size
        return other

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        total = len(rest)
        if total <= ELEMENT_BYTES and not any(rest):
            # The element that made HDF5 place a dataset. Each of its records has a signature.
            self._position, rest = self._position + total, rest[:0]
        while rest:
            number, start = divmod(self._position, _PAGE_BYTES)
            piece, rest = rest[: _PAGE_BYTES - start], rest[_PAGE_BYTES - start :]
            if number not in self._pages:
                self._pages[number] = bytearray(_PAGE_BYTES)
            self._pages[number][start : start + len(piece)] = piece
            self._position += len(piece)
        self.size = max(self.size, self._position)
        return total

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        target[:] = self.between(self._position, self._position + len(target))
        self._position += len(target)
        return len(target)

    def between(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop:
            number, within = divmod(start, _PAGE_BYTES)
            length = min(stop - start, _PAGE_BYTES - within)
            page = self._pages.get(number)
            pieces.append(bytes(length) if page is None else page[within : within + length])
            start += length
        return b"".join(pieces)

    def written_end(self) -> int:
        """An offset from which on there are only zeros."""
        return (max(self._pages, default=-1) + 1) * _PAGE_BYTES
