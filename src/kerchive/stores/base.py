"""What every store offers."""

from contextlib import AbstractContextManager
from typing import Protocol


class Writer(Protocol):
    def write(self, data: memoryview | bytes) -> None:
        """Append all of `data`."""


class Reader(Protocol):
    """One version of a file, which later saves to the same place do not change."""

    size: int

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` from `offset`, short only at the end of the file. Thread-safe."""

    def close(self) -> None: ...


class Location(Protocol):
    name: str

    def publish(self, *, overwrite: bool, durable: bool) -> AbstractContextManager[Writer]:
        """Collect bytes, which become the file only if the block ends without an error."""

    def open(self) -> Reader: ...
