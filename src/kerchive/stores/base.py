"""What every store offers."""

import collections
import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from kerchive.errors import ChangedError, ExistsError, StoreError


@dataclass(frozen=True)
class ReadPolicy:
    """The sizes and the number of requests that read a store fastest."""

    # Two ranges this close are cheaper to read as one.
    gap_bytes: int
    request_bytes: int
    requests_at_once: int
    is_remote: bool = False
    # If not 0, a read is cut into parts of at least this size, so that all requests have one.
    smallest_part: int = 0


class Writer(Protocol):
    """Takes a file's bytes, in order."""

    def write(self, data: memoryview | bytes, /) -> object:
        """Append all of `data`, which must not change until the file is committed."""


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

    @property
    def reads_in_ranges(self) -> bool:
        """False if opening a file fetches all of it."""

    def child(self, name: str) -> "Address": ...

    def places(self) -> "list[tuple[Address, str]]":
        """This file's folder, and its name there. For a link, also those of the real file."""

    def names(self) -> list[str]:
        """The files in this folder: none if there is no such folder, an error if unknown."""

    def was_seen(self) -> bool:
        """Whether this file is there, as far as the store's latest answer shows."""

    def versions(self, is_wanted: Callable[[str], bool]) -> dict[str, object]:
        """Some of `names`, each with a value that changes with the file, or else with None."""

    def flag(self, label: str) -> AbstractContextManager[None]:
        """Show a label to all who use this folder, until the block ends or the process dies.

        A flag is a hidden file. If it cannot be written, the block runs without it.
        """

    def flags(self) -> set[str]:
        """The labels that are shown in this folder now.

        On a disk, a file that is being written counts as a flag with the start of its name.
        """

    def folders(self) -> list[str]:
        """The folders in this folder."""

    def delete(self) -> None:
        """Remove this file, if it is there."""

    def shared(self, *, overwrite: bool, durable: bool) -> "SharedUpload | None":
        """An upload that several processes make together. None if the store has no such thing."""


class SharedUpload(ABC):
    """One file that several processes write, each its own ranges, and that the first commits."""

    # Ranges start at a multiple of one size of part, which is at least this.
    smallest_part = 64 << 10

    @abstractmethod
    def begin(self) -> str:
        """On the first process: prepare, and return the ticket with which the others `join`."""

    @abstractmethod
    def join(self, ticket: str, rank: int) -> None:
        """On each other process: write a probe, which proves that it reaches the same upload."""

    @abstractmethod
    def sees_probes(self, ranks: range) -> bool:
        """On the first process: whether it sees the probe of each of these processes."""

    @abstractmethod
    def write(self, span: range, size: int, part: int, fill: Callable[[Writer], None]) -> list[Any]:
        """Store what `fill` writes as a range of the `size` bytes. Returns its receipts."""

    def holds(self, receipts: list[Any]) -> bool:
        """Whether this process sees the ranges that another has written.

        A store that takes parts checks their receipts itself, at the commit.
        """
        return True

    def distrust(self) -> None:
        """On the first process, once a range is lost: offer no shared upload here again."""

    @abstractmethod
    def commit(self, receipts: list[Any]) -> None:
        """Make the ranges the file. `receipts` are those of all ranges, in order."""

    @abstractmethod
    def close(self) -> None:
        """On the first process: discard whatever is not the committed file."""


class Filler:
    """Copies an answer into some buffers as it arrives, so that no second copy of it is held."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        self._rest = collections.deque(buffers)
        # How many bytes it has been given.
        self.count = 0

    def add(self, data: memoryview | bytes) -> None:
        source = memoryview(data)
        self.count += len(source)
        while source and self._rest:
            buffer = self._rest.popleft()
            piece, source = source[: len(buffer)], source[len(buffer) :]
            buffer[: len(piece)] = piece
            if len(piece) < len(buffer):
                self._rest.appendleft(buffer[len(piece) :])


def clipped(buffers: Iterable[memoryview], nbytes: int) -> list[memoryview]:
    """The first `nbytes` of some buffers."""
    found = []
    for buffer in buffers:
        if nbytes <= 0:
            break
        found.append(buffer[:nbytes])
        nbytes -= len(buffer)
    return found


def is_denied(error: StoreError) -> bool:
    """Whether a store has refused for want of a right."""
    return error.errno in (errno.EPERM, errno.EACCES) or "denied" in str(error)


def exists_error(name: str) -> ExistsError:
    return ExistsError(f"{name} exists. Pass overwrite=True to replace it.")


def folder_error(name: str) -> StoreError:
    """The error for a folder given as a file. Its `errno` tells it from a failure of the store."""
    error = StoreError(f"{name} is a folder. Give the path of a file.")
    error.errno = errno.EISDIR
    return error


def changed_error(name: str) -> ChangedError:
    return ChangedError(f"{name} was replaced or removed while it was being read. Read it again.")
