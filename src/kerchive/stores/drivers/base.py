"""What a driver does for `RemoteFile`.

A driver says what went wrong with Python's own errors: `FileNotFoundError`, `FileExistsError`,
`PermissionError` and `IsADirectoryError`.
"""

import functools
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from kerchive.display import printable
from kerchive.stores.base import Filler, Reader, ReadPolicy, SharedUpload, Writer
from kerchive.stores.timeouts import NoAnswer
from kerchive.stores.window import WIDEST, Window

# For a store that is slow for each connection, and takes many.
OVER_MANY_CONNECTIONS = ReadPolicy(
    gap_bytes=256 << 10,
    request_bytes=16 << 20,
    requests_at_once=WIDEST,
    is_remote=True,
    smallest_part=3 << 19,
)


class NoBucket(Exception):
    """The bucket or the container does not exist."""

    def __init__(self, name: str, kind: str = "bucket") -> None:
        super().__init__(f"there is no {kind} named {printable(name)}")


@dataclass(frozen=True)
class Stat:
    """A file's size and version."""

    size: int
    # Anything that changes when the file is replaced.
    version: object
    # A path that gives this version even after that, on a store that keeps versions.
    pinned: str | None = field(default=None, compare=False)


class Driver(ABC):
    """One kind of store. It has `stat` with `read` or `read_into`, or a `fetch` that downloads."""

    # If False, the old file is first set aside, and readers look for it there.
    replaces_atomically = True
    # If False, `fetch` downloads the whole file.
    reads_in_ranges = True
    read_policy = ReadPolicy(
        gap_bytes=256 << 10, request_bytes=4 << 20, requests_at_once=6, is_remote=True
    )

    def stat(self, path: str) -> Stat:
        """A file's size and version."""
        raise NotImplementedError

    def fetch(self, path: str, name: str) -> Stat | Reader:
        """What reading in ranges needs, or else a reader of a local copy."""
        return self.stat(path)

    def read(self, path: str, start: int, stop: int) -> bytes:
        """A file's bytes from `start` up to `stop`."""
        raise NotImplementedError

    def read_into(self, path: str, start: int, stop: int, filler: Filler) -> None:
        """Give `filler` the bytes of a range that it does not have yet."""
        filler.add(self.read(path, start + filler.count, stop))

    @functools.cached_property
    def window(self) -> Window:
        return Window(self.read_policy.requests_at_once)

    def may_mean_changed(self, error: Exception) -> bool:
        """Whether it is worth asking the store again, after a read has failed."""
        return not isinstance(error, NoAnswer | PermissionError | ConnectionError | TimeoutError)

    def child(self, folder: str, name: str) -> str:
        return join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        """The folder and the name of which `child` makes this path."""
        return split(path)

    @abstractmethod
    def entries(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder. Empty if there is no such folder."""

    def checked_entries(self, folder: str) -> dict[str, bool]:
        """`entries`, which is empty only if the store has shown that the folder is."""
        return self.entries(folder)

    def was_seen(self, path: str) -> bool:
        """Whether a file is there. To save a request, it goes by what an upload has just found."""
        folder, name = split(path)
        return name in self.entries(folder)

    def versions(self, folder: str) -> dict[str, object]:
        """The files in a folder, each with its version if the listing gives that, or else None."""
        return {name: None for name, is_folder in self.entries(folder).items() if not is_folder}

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file."""

    @abstractmethod
    def upload(
        self, path: str, size: int, *, overwrite: bool, durable: bool
    ) -> AbstractContextManager[Writer]:
        """Collect `size` bytes, which become the file only if the block ends without an error."""

    def shared_upload(self, path: str, *, overwrite: bool) -> SharedUpload | None:
        """An upload that several processes make together, if the store has such a thing."""
        return None


def join(folder: str, name: str) -> str:
    return f"{folder}{name}" if folder.endswith("/") or not folder else f"{folder}/{name}"


def split(path: str) -> tuple[str, str]:
    """A path's folder and name. The folder keeps its slash, so that the root has a name."""
    name = path.rpartition("/")[2]
    return path.removesuffix(name), name
