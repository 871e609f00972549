"""What every store offers."""

import errno
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from kerchive.errors import ChangedError, ExistsError, StoreError


@dataclass(frozen=True)
class ReadPolicy:
    """The sizes and the number of requests that read a store fastest."""

    # Two ranges this close are cheaper to read as one.
    gap_bytes: int
    request_bytes: int
    requests_at_once: int


class Writer(Protocol):
    """Takes a file's bytes, in order."""

    def write(self, data: memoryview | bytes, /) -> object:
        """Append all of `data`."""


class Reader(Protocol):
    """A file, as it was when it was opened."""

    size: int
    read_policy: ReadPolicy

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fill the buffers in turn from `offset`, short only at the end of the file.

        Thread-safe.
        """

    def check_unchanged(self) -> None:
        """Raise `ChangedError` if what is read now may belong to another version."""

    def close(self) -> None: ...


class Location(Protocol):
    """One file on a store, which may not exist yet. `name` is what errors call it."""

    name: str

    def publish(
        self, size: int, *, overwrite: bool, durable: bool
    ) -> AbstractContextManager[Writer]:
        """Collect bytes, which become the file only if the block ends without an error."""

    def open(self) -> Reader: ...


@runtime_checkable
class Address(Location, Protocol):
    """A location with a path, which may also be a folder."""

    def child(self, name: str) -> "Address": ...

    def names(self) -> list[str]:
        """The files in this folder: none if there is no such folder, an error if unknown."""

    def folders(self) -> list[str]:
        """The folders in this folder."""

    def delete(self) -> None:
        """Remove this file, if it is there."""


def scatter(data: memoryview | bytes, buffers: Sequence[memoryview]) -> int:
    """Copy `data` into the buffers in turn, and return how many bytes were copied."""
    source, filled = memoryview(data), 0
    for buffer in buffers:
        piece = source[filled : filled + len(buffer)]
        buffer[: len(piece)] = piece
        filled += len(piece)
    return filled


def exists_error(name: str) -> ExistsError:
    return ExistsError(f"{name} exists. Pass overwrite=True to replace it.")


def folder_error(name: str) -> StoreError:
    """The error for a folder given as a file. Its `errno` tells it from a failure of the store."""
    error = StoreError(f"{name} is a folder. Give the path of a file.")
    error.errno = errno.EISDIR
    return error


def changed_error(name: str) -> ChangedError:
    return ChangedError(f"{name} was replaced or removed while it was being read. Read it again.")
