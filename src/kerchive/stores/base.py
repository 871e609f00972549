"""What every store offers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Appetite:
    """How a store likes to be read."""

    # Two ranges this close are cheaper to read as one.
    gap_bytes: int
    request_bytes: int
    requests_at_once: int


class Writer(Protocol):
    def write(self, data: memoryview | bytes) -> None:
        """Append all of `data`."""


class Reader(Protocol):
    """One version of a file, which later saves to the same place do not change."""

    size: int
    appetite: Appetite

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fill the buffers in turn from `offset`, short only at the end of the file.

        Thread-safe.
        """

    def close(self) -> None: ...


class Location(Protocol):
    name: str

    def publish(self, *, overwrite: bool, durable: bool) -> AbstractContextManager[Writer]:
        """Collect bytes, which become the file only if the block ends without an error."""

    def open(self) -> Reader: ...
