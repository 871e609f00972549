"""Stores that show unfinished files: write under another name, and then move."""

import contextlib
import functools
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from kerchive.stores import remote_temp
from kerchive.stores.base import Writer
from kerchive.stores.drivers.base import Driver, join, split
from kerchive.stores.timeouts import TimedCalls

CHUNK_BYTES = 8 << 20


class FolderDriver(Driver):
    """The base of drivers for stores with folders and a rename."""

    # Whether a failed listing can look like a folder that is empty or missing.
    may_hide_failures = True

    def __init__(self, calls: TimedCalls) -> None:
        self.calls = calls

    @abstractmethod
    def listing(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder, or else a `FileNotFoundError`."""

    def entries(self, folder: str) -> dict[str, bool]:
        try:
            return self.listing(folder)
        except FileNotFoundError:
            return {}

    def checked_entries(self, folder: str) -> dict[str, bool]:
        if not self.may_hide_failures:
            return self.entries(folder)
        try:
            return self.listing(folder) or self.confirm_empty(folder)
        except FileNotFoundError as missing:
            self._confirm_missing(folder, missing)
            return {}

    def confirm_empty(self, folder: str) -> dict[str, bool]:
        """The entries of a folder whose listing was empty, for a store that may fail that way."""
        return {}

    def _confirm_missing(self, folder: str, error: FileNotFoundError) -> None:
        """Raise unless a folder above can be listed, and lacks the way down to this one."""
        is_root = folder.endswith(("://", ":///")) or not folder.strip("/")
        above, name = split(folder.rstrip("/"))
        try:
            if not is_root and name not in self.checked_entries(above):
                return
        except PermissionError:
            return  # The store is there, and the right to list may start lower down.
        where = "it cannot list even its top folder" if is_root else f"{name} exists"
        raise OSError(f"the store answered that there is no such folder, but {where} ({error})")

    @abstractmethod
    def make_folder(self, folder: str) -> None:
        """Make a folder and its parents."""

    @abstractmethod
    def create(self, path: str, size: int, *, durable: bool) -> AbstractContextManager[Writer]:
        """Write a new file, which others may see before it is complete."""

    @abstractmethod
    def move(self, source: str, target: str, *, replace: bool) -> None:
        """Rename a file. `replace` is asked only of a driver that `replaces_atomically`."""

    @contextlib.contextmanager
    def upload(self, path: str, size: int, *, overwrite: bool, durable: bool) -> Iterator[Writer]:
        folder = split(path)[0]
        entries = self.check_target(path, overwrite=overwrite)
        if not entries:
            self.make_folder(folder)
        for abandoned in filter(remote_temp.is_abandoned, entries):
            self._discard(join(folder, abandoned))
        staged = join(folder, remote_temp.unfinished_name())
        try:
            with self.create(staged, size, durable=durable) as sink:
                yield sink
            self._commit(staged, path, overwrite)
        except BaseException:
            self._discard(staged)
            raise

    def check_target(self, path: str, *, overwrite: bool) -> dict[str, bool]:
        """Raise if `path` may not be written, and return its folder's entries."""
        folder, name = split(path)
        entries = self.entries(folder) if overwrite else self.checked_entries(folder)
        if entries.get(name):
            raise IsADirectoryError(path)
        if not overwrite and name in remote_temp.visible(entries):
            raise FileExistsError(path)
        return entries

    def _discard(self, path: str) -> None:
        self.calls.tidy(lambda: self.delete(path))

    def _commit(self, staged: str, path: str, overwrite: bool) -> None:
        if self.replaces_atomically:
            self.move(staged, path, replace=overwrite)
            return
        folder, name = split(path)
        entries = self.check_target(path, overwrite=overwrite)
        earlier = [join(folder, found) for found in remote_temp.earlier(name, entries)]
        if name in entries:
            earlier.append(join(folder, remote_temp.aside_name(name)))
            self.move(path, earlier[-1], replace=False)
        try:
            self.move(staged, path, replace=False)
        except BaseException as error:
            if isinstance(error, FileExistsError) and overwrite:
                raise OSError("another writer replaced it at the same moment") from None
            if name in entries:
                self.calls.tidy(lambda: self.move(earlier[-1], path, replace=False))
            raise
        for old in earlier:
            remote_temp.remove_or_warn(functools.partial(self.delete, old), "the store")


class ChunkedWriter:
    """Gathers small writes, since each call to the driver costs a thread."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._buffer = io.BytesIO()

    def write(self, data: memoryview | bytes) -> None:
        self._buffer.write(data)
        if self._buffer.tell() >= CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        full, self._buffer = self._buffer, io.BytesIO()
        if full.tell():
            self._send(full.getvalue())
